"""Sweeps, one unit after another, of Potts models and of models with triplets."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._models.potts import Potts
from .._models.triplets import TripletIsing
from .._support.arrays import concrete, matmul
from .colouring import ragged_table
from .noise import Seed
from .sweeps import Update, unit_noise


def draw_state(local: Float[Array, "units q chains"], units: Array, seed: Seed) -> Array:
    """For each unit and chain, a state with the probabilities softmax(local)."""
    sums = jnp.cumsum(jnp.exp(local - local.max(axis=1, keepdims=True)), axis=1)
    share = (1 + unit_noise(seed, units, local.shape[2], local.dtype)) / 2
    return jnp.sum(sums < (share * sums[:, -1])[:, None], axis=1, dtype=jnp.int32)


def sweep_potts(
    model: Potts, biases: Array, states: Int[Array, "n chains"], update: Update
) -> Array:
    """It reads q couplings for each pair of units and chain, rather than all q²."""
    n, q = model.fields.shape
    # By symmetry, the couplings of one unit to a given state of another are a contiguous row.
    rows, first = model.couplings.reshape(n * q * n, q), jnp.arange(n, dtype=jnp.int32)[:, None] * q

    def visit(unit: Array, states: Array) -> Array:
        pulls = rows.at[(first + states) * n + unit].get(mode="clip", wrap_negative_indices=False)
        new = update((pulls.sum(axis=0).T + biases[unit])[None], unit[None])
        return states.at[unit].set(new[0].astype(states.dtype))

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(n), visit, states)


def plan_triplets(model: TripletIsing) -> Int[Array, "n most"] | None:
    """Where each spin stands in the flattened triplets; None if they are traced or absent."""
    triplets = concrete(model.triplets)
    if triplets is None or not triplets.size:
        return None
    return ragged_table(triplets.ravel(), np.arange(triplets.size), -1, model.fields.size)[0]


def sweep_triplets(
    model: TripletIsing, places: Array | None, biases: Array, states: Array, update: Update
) -> Array:
    """Without `places`, each spin looks through all the triplets."""
    spins, strengths = model.triplets.ravel(), jnp.repeat(model.strengths, 3)
    second, third = (jnp.roll(model.triplets, shift, axis=1).ravel() for shift in (1, 2))

    def visit(unit: Array, states: Array) -> Array:
        own = jnp.arange(spins.size) if places is None else places[unit]
        weights = jnp.where((own >= 0) & (spins[own] == unit), strengths[own], 0)
        local = matmul(weights, states[second[own]] * states[third[own]])
        local += matmul(model.couplings[unit], states) + biases[unit]
        return states.at[unit].set(update(local[None], unit[None])[0])

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(states)), visit, states)
