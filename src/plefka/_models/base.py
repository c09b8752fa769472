"""What free energies, solvers and samplers need from a model family."""

import abc
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._fixed_point.linear import Operator
from .._support.arrays import by_unit, concrete, fixed_noise, inner, matmul
from .._support.checks import check_instance, check_scalar
from .._support.summary import batch_of, span, summary
from .clamp import Clamp


class AbstractModel(eqx.Module):
    """Any family of models, for annotations and `isinstance`. It is not open to subclassing.

    Means have the shape of `fields`: `(n,)` for spins, and `(n, q)` for Potts units.
    """

    # A family owns its entropy, its activation and its products with the couplings. Every array
    # of a model is linear in the log-weight, unless it holds integers. Local fields and clamps
    # have the shape of the means, and a unit in the local field u has the mean `_activation(u)`.

    couplings: eqx.AbstractVar[Array]
    fields: eqx.AbstractVar[Array]
    offset: eqx.AbstractVar[Array]
    _means_rule: eqx.AbstractClassVar[str]  # what `_are_means` tests, for messages
    _free_energies: ClassVar[str] = "Weiss, TAP, Bethe or Exact"

    def apply(self, x: ArrayLike, power: int = 1) -> Array:
        """`(W**power) @ x` with an elementwise power, however the pair couplings W are stored."""
        model = self._constrained()
        vector = jnp.asarray(x, model.fields.dtype)
        if vector.shape[: model.fields.ndim] != model.fields.shape:
            raise ValueError(f"x has shape {vector.shape}. Put the spins on its first axis.")
        return model._raised(power)._product(vector)

    def log_weight(self, states: ArrayLike) -> Float[Array, "*batch"]:
        """The unnormalised log-probability, or minus the energy, of states of shape `(..., n)`.

        An infinite field adds nothing to a state that obeys it, and -inf to one that does not.
        """
        shape = np.shape(states)
        if shape[-1:] != self.fields.shape[:1]:
            raise ValueError(
                f"states has shape {shape}, but the model has {len(self.fields)} spins. "
                "Put the spins on the last axis."
            )
        columns, (mask, values) = self._as_columns(states), self._pinned()
        broken = jax.lax.collapse(mask[..., None] & (columns != values[..., None]), 0, -1)
        weights = self._constrained()._mean_weight(columns)
        return jnp.where(broken.any(axis=0), -jnp.inf, weights).reshape(shape[:-1])

    @summary
    def __repr__(self) -> str:
        batch = self.offset.shape
        values = f"couplings {span(self.couplings)}, fields {span(self.fields)}"
        return f"{batch_of(batch)}{self._size(len(batch))}, {self.offset.dtype}; {values}"

    def _size(self, batch_axes: int) -> str:
        return f"{self.fields.shape[batch_axes]:,} spins"

    def to_dense(self) -> Any:
        """The same distribution, with its pair couplings in one dense array."""
        return self

    @abc.abstractmethod
    def entropy(self, means: ArrayLike) -> Float[Array, ""]:
        """The entropy of independent units with these means, in nats."""

    # The couplings.

    @abc.abstractmethod
    def _product(self, x: Array) -> Array:
        """W @ x, for x in the shape of the means, with any further axes."""

    def _coupled_weight(self, x: Array) -> Array:
        """The couplings' share of the mean log-weight of independent units with the means x."""
        return jnp.sum(x * self._product(x), axis=range(self.fields.ndim)) / 2

    def _mean_weight(self, columns: Array) -> Float[Array, " count"]:
        """The mean log-weight for each column of means, without infinite fields."""
        linear = jnp.sum(self._finite_fields()[..., None] * columns, axis=range(self.fields.ndim))
        return self._coupled_weight(columns) + linear + self.offset

    @abc.abstractmethod
    def _fluctuation(self, means: Array) -> Float[Array, ""]:
        """The variance of the log-weight of independent units, less its part linear in each."""

    @abc.abstractmethod
    def _feedback(self, means: Array) -> tuple[Operator, Array]:
        """How the couplings pass variance between units, and a unit variance at each.

        The map is symmetric. Plefka's condition is that its spectral radius is below 1.
        """

    @abc.abstractmethod
    def _pair_tables(self, slopes: Array, means: Array) -> Array:
        """The pairs' marginals, from the derivative of log Z by the couplings."""

    def _raised(self, power: int) -> Self:
        """The model with each pair coupling raised to a power."""
        return self._with_couplings(self.couplings if power == 1 else self.couplings**power)

    def _dense_for(self, user: str) -> Any:
        """An `Ising` for a `user` that costs O(n³). A family that has none refuses."""
        raise ValueError(
            f"{user} is defined for pairs of ±1 spins, and this model is a {type(self).__name__}. "
            f"Use {self._free_energies}."
        )

    def _triangles(self, v: Array) -> Array:
        """tr (W diag v)³."""
        w = self._dense_for("An order above 2").couplings
        return inner(v, matmul(w * matmul(w * v[None], w), v))

    def _row_weights(self) -> Array:
        """Weights near 1, random so that no structure of the couplings cancels them."""
        return 1 + fixed_noise(self.fields) / 4

    def _row_sums(self) -> Array:
        return self._product(self._row_weights())

    # Independent units.

    @abc.abstractmethod
    def _activation(self, local: Array) -> Array:
        """The means of independent units in these local fields."""

    @abc.abstractmethod
    def _local_fields(self, means: Array) -> Array:
        """An inverse of `_activation`, kept finite."""

    @abc.abstractmethod
    def _held_fields(self, values: Array) -> Array:
        """The local fields, infinite where need be, that hold entries at a clamp's values."""

    @abc.abstractmethod
    def _local_entropy(self, local: Array) -> Array:
        """Each entry's share of the entropy, accurate where the means saturate."""

    @abc.abstractmethod
    def _deviation(self, local: Array) -> Array:
        """D, such that the units' covariance is DPD for P = `_project(D, ·)`; as accurate."""

    def _project(self, direction: Array, y: Array) -> Array:
        """y, less its part along `direction` within each unit whose means have a fixed sum."""
        return y

    @abc.abstractmethod
    def _are_means(self, means: Any) -> Any:
        """For each unit, whether it can have these means."""

    @abc.abstractmethod
    def _as_columns(self, states: Any) -> Array:
        """States of shape `(..., n)` as means, one state a column."""

    @abc.abstractmethod
    def _as_states(self, value: Any, name: str) -> Array:
        """Check a user's states."""

    @abc.abstractmethod
    def _rounded(self, means: Array) -> Array:
        """Each unit's likeliest state."""

    @abc.abstractmethod
    def _uniform_field(self) -> Array:
        """The change of the fields that the magnetisation answers to."""

    def _ordered(self, sign: Array) -> Array:
        """Local fields that put the units all along the uniform field, or all against it."""
        return 4 * sign * self._uniform_field()

    # Clamps.

    @abc.abstractmethod
    def _clamp(self, mask: Any, values: Any) -> Clamp:
        """A user's clamp of whole units. Concrete bad values are refused."""

    @abc.abstractmethod
    def _pinned(self) -> Clamp:
        """What the infinite fields hold."""

    @abc.abstractmethod
    def _saturated(self, means: Array) -> Clamp:
        """The entries that no finite field gives."""

    @abc.abstractmethod
    def _allows(self, clamp: Clamp) -> Bool[Array, " n"]:
        """For each unit, whether some state obeys the clamp."""

    def _restricted(self, local: Array, clamp: Clamp) -> Array:
        """Local fields in which the free entries take account of the held ones."""
        return local

    def _finite_fields(self) -> Array:
        return jnp.where(jnp.isinf(self.fields), 0, self.fields)

    # The model as a whole.

    def _constrained(self) -> Self:
        """The same model, whose derivatives are projected on the directions that keep it valid."""
        return self

    @abc.abstractmethod
    def _valid_units(self) -> Bool[Array, " n"]:
        """What `_check` tests, as flags that can be traced, and reduced along with others."""

    @abc.abstractmethod
    def _check(self, *, values: bool = True) -> None:
        """Raise `ValueError` for bad shapes and, if asked, for bad concrete values."""

    def _has_sound_fields(self) -> Bool[Array, " n"]:
        return by_unit(~jnp.isnan(self.fields)) & jnp.isfinite(self.offset)

    def _scaled(self, factor: Array) -> Self:
        """The model with its log-weight multiplied by a factor, such as 1/T."""
        return jax.tree.map(lambda x: factor * x if eqx.is_inexact_array(x) else x, self)

    def _with_couplings(self, couplings: Array) -> Self:
        return eqx.tree_at(lambda model: model.couplings, self, couplings)

    def _with_fields(self, fields: Array) -> Self:
        return eqx.tree_at(lambda model: model.fields, self, fields)


def check_model(model: AbstractModel, *, values: bool = False) -> None:
    """Refuse what is not one model."""
    if isinstance(getattr(model, "model", None), AbstractModel):
        raise ValueError(f"model is a {type(model).__name__}. Pass its .model.")
    check_instance(model, AbstractModel, "model", "plefka.Ising(couplings, fields)")
    model._check(values=values)


def check_fields(fields: Any, offset: Any, name: str = "fields") -> None:
    """Refuse concrete NaN fields, and an offset that is not one finite number."""
    check_scalar(offset, "offset", "finite", np.isfinite)
    known = concrete(fields)
    for index in () if known is None else np.argwhere(np.isnan(known))[:1]:
        raise ValueError(
            f"{name}{index.tolist()} is NaN. Use 0 for no field, or ±inf to clamp a spin."
        )


def check_finite(couplings: Any, name: str = "couplings") -> None:
    """Refuse concrete couplings that are NaN or infinite."""
    known = concrete(couplings)
    if known is not None and not np.isfinite(known).all():
        index = np.argwhere(~np.isfinite(known))[0]
        raise ValueError(
            f"{name}{index.tolist()} is {'NaN' if np.isnan(known[tuple(index)]) else 'infinite'}, "
            f"but {name} must be finite. Use 0 for units that are not coupled."
        )
