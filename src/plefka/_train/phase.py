"""A phase of learning: the network that is left once its first units are clamped to patterns."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._models.ising import Ising
from .._support.arrays import matmul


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
    biases = jnp.broadcast_to(free(model.fields)[:, None], (len(order), patterns.shape[1]))
    if held:
        biases += matmul(rows[:, :held], patterns)
    return Phase(free(rows.T), biases, None if links is None else links[np.ix_(order, order)])


def all_units(states: Array, patterns: Array, n_visible: int) -> Array:
    """The states of every unit, in the model's order: (draws, n, patterns)."""
    hidden = states.shape[1] - (n_visible - len(patterns))
    held = jnp.broadcast_to(patterns, (len(states), *patterns.shape))
    return jnp.concatenate([held, states[:, hidden:], states[:, :hidden]], axis=1)


def averages(
    statistics: Statistics, patterns: Array, n_inputs: int, n_visible: int, weights: Array
) -> Float[Array, "n-inputs n+1"]:
    """Σ weight·⟨sᵢsⱼ⟩ over the patterns for each i that is no input; the last column is ⟨sᵢ⟩."""
    states = statistics.states

    def add(sums: Array, draw: Array) -> tuple[Array, None]:
        units = all_units(draw[None], patterns, n_visible)[0]
        right = jnp.pad(units, [(0, 1), (0, 0)], constant_values=1)
        return sums + matmul(units[n_inputs:] * (weights / len(states))[None], right.T), None

    n = len(patterns) + states.shape[1]
    sums = jax.lax.scan(add, jnp.zeros_like(states, shape=(n - n_inputs, n + 1)), states)[0]
    if statistics.covariances is None:
        return sums
    order = np.r_[n_visible:n, len(patterns) : n_visible]
    extra = jnp.sum(statistics.covariances * weights[:, None, None], axis=0)
    return sums.at[np.ix_(order - n_inputs, order)].add(extra)
