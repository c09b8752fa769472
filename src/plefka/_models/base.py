"""What free energies, solvers and samplers need from a model family."""

import abc
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from .._arrays import fixed_noise
from .._checks import check_instance


class AbstractModel(eqx.Module):
    """A family owns its entropy, its activation and its products with the couplings.

    Every array of a model is linear in the log-weight, unless it holds integers. Local fields
    are dimensionless: a unit in the local field u has the mean `_activation(u)`.
    """

    couplings: eqx.AbstractVar[Array]
    fields: eqx.AbstractVar[Array]
    offset: eqx.AbstractVar[Array]

    def apply(self, x: ArrayLike, power: int = 1) -> Array:
        """`(W**power) @ x` with an elementwise power, however the couplings W are stored."""
        model = self._constrained()
        vector = jnp.asarray(x, model.fields.dtype)
        if vector.shape[:1] != model.fields.shape[:1]:
            raise ValueError(f"x has shape {vector.shape}. Put the spins on its first axis.")
        return model._raised(power)._product(vector)

    @abc.abstractmethod
    def to_dense(self) -> Any:
        """The same distribution, with its couplings in one dense array."""

    @abc.abstractmethod
    def entropy(self, means: ArrayLike) -> Float[Array, ""]:
        """The entropy of independent units with these means, in nats."""

    @abc.abstractmethod
    def log_weight(self, states: ArrayLike) -> Array:
        """The unnormalised log-probability (minus the energy) of each state."""

    @abc.abstractmethod
    def _product(self, x: Array) -> Array:
        """W @ x."""

    @abc.abstractmethod
    def _row_product(self, unit: Array, x: Array) -> Array:
        """(W @ x)[unit], at the cost of one row."""

    @abc.abstractmethod
    def _raised(self, power: int) -> Self:
        """The model with each coupling raised to a power."""

    @abc.abstractmethod
    def _without(self, units: Bool[Array, " n"]) -> Self:
        """The model with the couplings of these units set to zero."""

    @abc.abstractmethod
    def _constrained(self) -> Self:
        """The same model, whose derivatives are projected on the directions that keep it valid."""

    @abc.abstractmethod
    def _activation(self, local: Array) -> Array:
        """The means of independent units in these local fields."""

    @abc.abstractmethod
    def _local_fields(self, means: Array) -> Array:
        """The inverse of `_activation`, kept finite."""

    @abc.abstractmethod
    def _deviation(self, local: Array) -> Array:
        """The standard deviations of independent units, accurate where the means saturate."""

    @abc.abstractmethod
    def _local_entropy(self, local: Array) -> Array:
        """The entropy of each independent unit, accurate where the means saturate."""

    @abc.abstractmethod
    def _is_valid(self) -> Bool[Array, ""]:
        """What `_check` tests, as a value that can be traced."""

    @abc.abstractmethod
    def _check(self, *, values: bool = True) -> None:
        """Raise `ValueError` for bad shapes and, if asked, for bad concrete values."""

    def _dense_for(self, user: str) -> Any:
        """`to_dense` for a `user` that costs O(n³). A family made for large sizes refuses."""
        return self.to_dense()

    def _row_weights(self) -> Array:
        """Weights near 1, random so that no structure of the couplings cancels them."""
        return 1 + fixed_noise(self.fields) / 4

    def _row_sums(self) -> Array:
        return self._product(self._row_weights())

    def _scaled(self, factor: Array) -> Self:
        """The model with its log-weight multiplied by a factor, such as 1/T."""
        return jax.tree.map(lambda x: factor * x if eqx.is_inexact_array(x) else x, self)

    def _with_couplings(self, couplings: Array) -> Self:
        return eqx.tree_at(lambda model: model.couplings, self, couplings)

    def _with_fields(self, fields: Array) -> Self:
        return eqx.tree_at(lambda model: model.fields, self, fields)


def check_model(model: AbstractModel, *, values: bool = False) -> None:
    """Refuse what is not one model."""
    check_instance(model, AbstractModel, "model", "plefka.Ising(couplings, fields)")
    model._check(values=values)
