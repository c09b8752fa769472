"""The one function that defines an approximation."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._models.base import AbstractModel, check_model, constrained, system_of
from .._support.arrays import as_array, cast, concrete, full_precision, inner
from ..units._clamp import Clamp
from .equations import AbstractEquations, MeanField


class AbstractFreeEnergy(eqx.Module):
    """A Gibbs free energy G(m) = -entropy(m) - h·m - offset + interaction(m).

    Subclass it and write `interaction`; `solve`, `covariance` and all derivatives follow.
    Array fields of the subclass are parameters that can be differentiated and batched.
    """

    @abc.abstractmethod
    def interaction(self, model: Any, m: Float[Array, " n *q"]) -> Float[Array, ""]:
        """The part of G that the couplings add. The model arrives already divided by T.

        For any units on any operator, write it with `model.apply` and `model.variances`.
        """

    def __call__(self, model: AbstractModel, m: ArrayLike) -> Float[Array, ""]:
        """G at the means `m`, in the shape of the fields, at T = 1. At a solution, log Z ≈ -G."""
        check_model(model)
        means = as_means(m, model, "m")
        system = system_of(model := constrained(model))
        mask, values = system.law.pinned(model.fields)
        forbidden = jnp.any(mask & (means != values))
        free = -model.entropy(means) - inner(system.finite_fields, means) - model.offset
        with full_precision():
            return jnp.where(forbidden, jnp.inf, free + self.interaction(model, means))

    def _prepared(self, model: AbstractModel, setting: tuple[Array, Clamp] | None) -> Any:
        """With what must be settled before the model is traced, or once for all of a solve."""
        return self

    def _workspace(self, model: AbstractModel) -> int:
        """Return the size of the largest array that a solve may make besides its state.

        By default that is a copy of the model, which `interaction` gets divided by T.
        """
        return max(np.size(leaf) for leaf in jax.tree.leaves(model))

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        """The stationarity conditions at T = 1/beta. Override to supply faster or other ones."""
        return MeanField(model, beta, clamp, self)


def prepared(
    free_energy: AbstractFreeEnergy,
    model: AbstractModel,
    setting: tuple[Array, Clamp] | None = None,
) -> AbstractFreeEnergy:
    """The free energy, ready for this model at a temperature and clamp, or for its graph alone."""
    return free_energy._prepared(model, setting)


def workspace_of(free_energy: AbstractFreeEnergy, model: AbstractModel) -> int:
    """Return the size of the largest array that a solve may make besides its state."""
    return free_energy._workspace(model)


def equations_of(
    free_energy: AbstractFreeEnergy, model: AbstractModel, beta: Array, clamp: Clamp
) -> AbstractEquations:
    """The free energy's stationarity conditions, for a model with finite fields."""
    return free_energy._equations(model, beta, clamp)


def inherits_interaction(free_energy: AbstractFreeEnergy, owner: type[AbstractFreeEnergy]) -> bool:
    """Whether `owner`'s shortcuts apply: a user's subclass may have another interaction."""
    return type(free_energy).interaction is owner.interaction


def as_means(value: Any, model: AbstractModel, name: str) -> Array:
    """Check a user's means, which may be those of a solution."""
    means = as_array(getattr(value, "means", value), name)
    if means.shape != model.fields.shape:
        raise ValueError(
            f"{name} has shape {means.shape}, but the model's means have shape "
            f"{model.fields.shape}. Pass one mean for each spin, or use jax.vmap for a batch."
        )
    known, law = concrete(means), system_of(model).law
    sound = None if known is None else concrete(law.are_means(known))
    if sound is not None and not sound.all():
        raise ValueError(f"{name} holds {np.asarray(means)[~sound][0]}. Pass {law.means_rule}.")
    return cast(means, model.fields.dtype)
