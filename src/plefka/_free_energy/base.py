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
    """A Gibbs free energy G(m) = -entropy(m) - h·m - offset + interaction(m).

    Subclass it and write `interaction`; `solve`, `covariance` and all derivatives follow. Override
    `is_valid` too, if Plefka's condition is not the limit of your approximation. Array fields of
    the subclass are parameters that can be differentiated and batched.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        closed_forms = ("_equations", "_prepared", "_workspace", "_toward_weiss")
        drop_inherited(cls, AbstractFreeEnergy, "is_valid", closed_forms)
        drop_inherited(cls, AbstractFreeEnergy, "interaction", (*closed_forms, "is_valid"))

    @abc.abstractmethod
    def interaction(self, model: Any, m: Float[Array, " n *q"]) -> Float[Array, ""]:
        """Return the part of G that the couplings add. The model arrives already divided by T.

        For any units on any operator, write it with `model.apply` and `model.variances`. The
        parameters of `model.units` are not divided; their methods take 1/T, which is `model.beta`.
        """

    def is_valid(self, model: Any, m: Float[Array, " n *q"]) -> Bool[ArrayLike, ""]:
        """Return whether the approximation can be trusted at the means `m` of a solution.

        If not, `solve` gives `Status.OUTSIDE_VALIDITY`. The model arrives already divided by T. The
        default is Plefka's condition: for scalar units with variances v, the spectral radius of
        diag(v) W² diag(v) must be below 1. Return True if your approximation always holds.
        """
        units, hint, m = model.units, model.hint_for(m), jnp.asarray(m, model.fields.dtype)
        clamp = units.saturated(m, hint)
        fields = units.restrict(units.fields_for(m, model.beta, hint), clamp)
        return meets_plefka_condition(model, m, units.covariance_root(fields, model.beta, clamp))

    def __call__(
        self, model: AbstractModel, m: ArrayLike, *, temperature: ArrayLike = 1.0
    ) -> Float[Array, ""]:
        """Return G at the means `m`, in units of the temperature. At a solution, log Z ≈ -G."""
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
        """Precompute what must be static under `jit`, such as an order of elimination.

        `conditions` are the temperature and the clamp of a solve, if they are known.
        """
        return self

    def _workspace(self, model: AbstractModel) -> int:
        """Return the size of the largest array that a solve may make besides its state.

        By default that is a copy of the model, which `interaction` gets divided by T.
        """
        return max(np.size(leaf) for leaf in jax.tree.leaves(model))

    def _toward_weiss(self, model: AbstractModel, m: Array, strength: Array) -> Float[Array, ""]:
        """Return `interaction` if `strength` is 1, and only its first-order term if it is 0."""
        first = -model.operator.estimated_log_weight(m)
        return strength * self.interaction(model, m) + (1 - strength) * first


def as_means(value: Any, model: AbstractModel, name: str) -> Array:
    """Check a user's means, which may be given as a solution, and return them as an array."""
    means = as_array(getattr(value, "means", value), name)
    if means.shape != model.fields.shape:
        raise ValueError(
            f"{name} has shape {means.shape}, but the model's means have shape "
            f"{model.fields.shape}. Pass one mean for each spin, or use jax.vmap for a batch."
        )
    known, units = concrete(means), model.units
    valid = None if known is None else concrete(units.are_means(known, model.beta))
    if valid is not None and not valid.all():
        raise ValueError(f"{name} holds {np.asarray(means)[~valid][0]}. Pass {units.means_rule}.")
    return cast(means, model.fields.dtype)
