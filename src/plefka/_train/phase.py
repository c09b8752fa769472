"""A phase of learning: the network that is left once its first units are clamped to patterns."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._models.ising import Ising
from .._sample.lanes import MAX_UNROLLED, in_lanes, lane_product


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
        biases += in_lanes(lane_product, rows[:, :held], patterns)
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
    states, kernel = (
        statistics.states,
        functools.partial(_products, first=n_inputs, n_visible=n_visible),
    )
    sums = in_lanes(kernel, states, patterns, weights / len(states))
    if statistics.covariances is None:
        return sums
    order = np.r_[n_visible : len(patterns) + states.shape[1], len(patterns) : n_visible]
    extra = jnp.sum(statistics.covariances * weights[:, None, None], axis=0)
    return sums.at[np.ix_(order - n_inputs, order)].add(extra)


def _products(states: Array, patterns: Array, weights: Array, first: int, n_visible: int) -> Array:
    lanes = max(x.shape[-1] for x in (states, patterns, weights))
    states, patterns = (jnp.broadcast_to(x, (*x.shape[:-1], lanes)) for x in (states, patterns))
    states = all_units(states, patterns, n_visible)
    left = states[:, first:] * weights[None, None]
    right = jnp.pad(states, [(0, 0), (0, 1), (0, 0), (0, 0)], constant_values=1)
    if max(left.shape[1:3]) > MAX_UNROLLED or lanes == 1:
        return jnp.einsum("dipl,djpl->ijl", left, right, precision="highest")

    # A batch of tiny matrix products is slow, and so is a reduction. This loop stays in the lanes.
    def add(sums: Array, draw: tuple[Array, Array]) -> tuple[Array, None]:
        return sums + lane_product(draw[0], draw[1].swapaxes(0, 1)), None

    zeros = jnp.zeros((left.shape[1], right.shape[1], lanes), states.dtype)
    return jax.lax.scan(add, zeros, (left, right))[0]
