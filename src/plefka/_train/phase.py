"""The dense network of spins that is left once its first units are clamped to patterns."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._models.system import System
from .._support.arrays import matmul


class Phase(NamedTuple):
    """The free units in the order of their updates: hidden ones first, then outputs."""

    couplings: Float[Array, "free free"]
    biases: Float[Array, "free patterns"]  # the fields, and the induced field of the clamped units
    links: np.ndarray | None  # which couplings can be non-zero, if that is known


def clamped(system: System, patterns: Array, n_visible: int, links: np.ndarray | None) -> Phase:
    """The phase in which the first units are held at `patterns`, of shape (held, patterns)."""
    held = len(patterns)
    order = np.r_[n_visible : system.fields.size, held:n_visible]

    def free(array: Array) -> Array:
        return jnp.concatenate([array[n_visible:], array[held:n_visible]])

    rows = free(system.couplings)
    biases = jnp.broadcast_to(free(system.fields)[:, None], (len(order), patterns.shape[1]))
    if held:
        biases += matmul(rows[:, :held], patterns)
    return Phase(free(rows.T), biases, None if links is None else links[np.ix_(order, order)])


def all_units(states: Array, patterns: Array, n_visible: int) -> Array:
    """The states of every unit, in the model's order: (draws, n, patterns)."""
    hidden = states.shape[1] - (n_visible - len(patterns))
    held = jnp.broadcast_to(patterns, (len(states), *patterns.shape))
    return jnp.concatenate([held, states[:, hidden:], states[:, :hidden]], axis=1)
