"""The base class of all free energies."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._models.model import AbstractModel, check_model
from .._support.arrays import as_array, cast, concrete, full_precision, inner
from .._support.checks import check_temperature
from .._support.overrides import drop_inherited
from ..units._clamp import Clamp
from .equations import AbstractEquations
from .fluctuations import meets_plefka_condition
from .mean_field import MeanField


class AbstractFreeEnergy(eqx.Module):
    """The base class of Gibbs free energies, G(m) = -entropy(m) - h·m - offset + interaction(m).

    Here m holds the means of the units and h the fields, and the entropy is that of independent
    units. G is in units of the temperature T, so h, the offset and the couplings are divided by T.

    To define a custom approximation, subclass it and implement `interaction`. Then `solve`,
    `covariance` and all derivatives work with it. By default, a solution counts as valid only if it
    meets Plefka's condition of weak coupling. Override `is_valid` to change that. Array attributes
    of the subclass are parameters that can be differentiated and batched.

    Examples:
        This free energy scales the Onsager term, so strength 0 is `Weiss` and 1 is `TAP`.

        >>> class ScaledTAP(pf.AbstractFreeEnergy):
        ...     strength: jax.Array
        ...
        ...     def interaction(self, model, m):
        ...         v = model.variances(m)
        ...         onsager = v @ model.apply(v, power=2) / 4
        ...         return -m @ model.apply(m) / 2 - self.strength * onsager
        >>> model = pf.Ising([[0.0, 0.4], [0.4, 0.0]])
        >>> for strength in (0.0, 1.0):
        ...     print(f"{pf.solve(model, ScaledTAP(jnp.array(strength))).log_z:.2f}")
        1.39
        1.47
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        closed_forms = ("_equations", "_prepared", "_workspace", "_toward_weiss")
        drop_inherited(cls, AbstractFreeEnergy, "is_valid", closed_forms)
        drop_inherited(cls, AbstractFreeEnergy, "interaction", (*closed_forms, "is_valid"))

    @abc.abstractmethod
    def interaction(self, model: Any, m: Float[Array, " n *q"]) -> Float[Array, ""]:
        """Return the part of the free energy G that comes from the couplings.

        To support any units and any operator, write it with `model.apply` and `model.variances`.

        Args:
            model: The model, with its couplings and fields already divided by the temperature T.
                The parameters of `model.units` are not divided. Instead, the methods of the units
                take 1/T as an argument, which is available as `model.beta`.
            m: The means, in the shape of the fields.

        Returns:
            A scalar, in units of the temperature.
        """

    def is_valid(self, model: Any, m: Float[Array, " n *q"]) -> Bool[ArrayLike, ""]:
        """Return whether the approximation can be trusted at the means of a solution.

        If it cannot, `solve` reports `Status.OUTSIDE_VALIDITY`. The default test is Plefka's
        condition. For scalar units with variances v, it requires the spectral radius of
        diag(v) W² diag(v) to be below 1, where W² holds the squared couplings. Override this method
        to return True if your approximation always holds.

        Args:
            model: The model, with its couplings and fields already divided by the temperature.
            m: The means, in the shape of the fields.

        Returns:
            A boolean scalar.
        """
        units, hint, m = model.units, model.hint_for(m), jnp.asarray(m, model.fields.dtype)
        clamp = units.saturated(m, hint)
        fields = units.restrict(units.fields_for(m, model.beta, hint), clamp)
        return meets_plefka_condition(model, m, units.covariance_root(fields, model.beta, clamp))

    def __call__(
        self, model: AbstractModel, m: ArrayLike, *, temperature: ArrayLike = 1.0
    ) -> Float[Array, ""]:
        """Evaluate the free energy G at the given means.

        Args:
            model: The model.
            m: The means, in the shape of the fields, or a `Solution`.
            temperature: The temperature T > 0.

        Returns:
            The value of G in units of the temperature. At a solution, log Z ≈ -G.
        """
        check_model(model)
        check_temperature(temperature)
        means, given = as_means(m, model, "m"), jnp.asarray(temperature, model.fields.dtype)
        mask, values = model.units.clamp_from_fields(model.fields)
        finite = model.with_valid_tangents().with_fields(model.finite_fields)
        scaled = finite.scaled(jnp.where(given > 0, 1 / given, jnp.nan))
        free = -scaled.entropy(means) - inner(scaled.fields, means) - scaled.offset
        with full_precision():
            total = free + self.interaction(scaled, means)
        return jnp.where(jnp.any(mask & (means != values)), jnp.inf, total)

    # The built-in free energies override the methods below with closed forms.

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        """Return the stationarity conditions at T = 1/beta, for a model with finite fields."""
        return MeanField(model, beta, clamp, self, has_limits=True)

    def _prepared(self, model: AbstractModel, conditions: tuple[Array, Clamp] | None = None) -> Any:
        """Precompute the structure that must be static under `jit`, such as an elimination order.

        `conditions` holds the temperature and the clamp of a solve, if they are known.
        """
        return self

    def _workspace(self, model: AbstractModel) -> int:
        """Return the size of the largest array that a solve may allocate, apart from its state.

        By default this is the largest array of the model, because `interaction` receives a copy of
        the model that is divided by T.
        """
        return max(np.size(leaf) for leaf in jax.tree.leaves(model))

    def _toward_weiss(self, model: AbstractModel, m: Array, strength: Array) -> Float[Array, ""]:
        """Return `interaction` if `strength` is 1, and only its first-order term if it is 0.

        For other strengths, interpolate linearly between the two.
        """
        first = -model.operator.estimated_log_weight(m)
        return strength * self.interaction(model, m) + (1 - strength) * first


def as_means(value: Any, model: AbstractModel, name: str) -> Array:
    """Check means given by the user, as an array or a solution, and return them as an array."""
    means = as_array(getattr(value, "means", value), name)
    if means.shape != model.fields.shape:
        raise ValueError(
            f"{name} has shape {means.shape}, but the model's means have shape "
            f"{model.fields.shape}. Pass one mean for each spin, or use jax.vmap for a batch."
        )
    known, units = concrete(means), model.units
    valid = None if known is None else concrete(units.are_means(known, model.beta))
    if valid is not None and not valid.all():
        raise ValueError(
            f"{name} contains {np.asarray(means)[~valid][0]}. Pass {units.means_rule}."
        )
    return cast(means, model.fields.dtype)
