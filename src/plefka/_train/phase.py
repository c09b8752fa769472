"""A phase of learning: the network that is left once its first units are clamped to patterns."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._arrays import matmul
from .._models.ising import Ising


class Phase(NamedTuple):
    """The free units in the order of their updates: hidden ones first, then outputs."""

    couplings: Float[Array, "free free"]
    biases: Float[Array, "free patterns"]  # the fields, and the pull of the clamped units
    links: np.ndarray | None  # which couplings can be non-zero, if that is known


class Statistics(NamedTuple):
    """What an estimator measured in a phase."""

    states: Float[Array, "draws free patterns"]  # samples, or one draw that is the means
    covariances: Float[Array, "patterns free free"] | None = None  # to add to their products
    solved: Bool[Array, " patterns"] | bool = True


def clamped(model: Ising, patterns: Array, n_visible: int, links: np.ndarray | None) -> Phase:
    """The phase in which the first units are held at `patterns`, of shape (held, patterns)."""
    held = len(patterns)
    order = np.r_[n_visible : model.fields.size, held:n_visible]

    def free(array: Array) -> Array:
        return jnp.concatenate([array[n_visible:], array[held:n_visible]])

    rows = free(model.couplings)
    biases = free(model.fields)[:, None] + matmul(rows[:, :held], patterns)
    return Phase(free(rows.T), biases, None if links is None else links[np.ix_(order, order)])


def all_units(statistics: Statistics, patterns: Array, n_visible: int) -> Array:
    """The states of every unit, in the model's order: (draws, n, patterns)."""
    states = statistics.states
    hidden = states.shape[1] - (n_visible - len(patterns))
    held = jnp.broadcast_to(patterns, (len(states), *patterns.shape))
    return jnp.concatenate([held, states[:, hidden:], states[:, :hidden]], axis=1)


def averages(
    statistics: Statistics, patterns: Array, n_visible: int, weights: Array
) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """Σ weight·⟨sᵢ⟩ and Σ weight·⟨sᵢsⱼ⟩ over the patterns."""
    states = all_units(statistics, patterns, n_visible)
    weighted = states * weights[None, None] / len(states)
    pairs = jnp.einsum("dip,djp->ij", weighted, states, precision="highest")
    if statistics.covariances is not None:
        held = len(patterns)
        order = np.r_[n_visible : len(pairs), held:n_visible]
        extra = jnp.sum(statistics.covariances * weights[:, None, None], axis=0)
        pairs = pairs.at[np.ix_(order, order)].add(extra)
    return weighted.sum(axis=(0, 2)), pairs
