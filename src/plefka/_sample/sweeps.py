"""Fast heat-bath and mean-field sweeps for spins with a dense coupling matrix."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._support.arrays import once
from .._support.batch_last import batch_last, product
from .._support.noise import Seed, unit_noise
from ..operators._couplings import unit_by_unit
from ..units._spin import spins_from_noise

# With more blocks than this, a loop over the units saves more compilation time than it costs.
_MAX_BLOCKS = 12


def anneal(
    couplings: Float[Array, "n n"],
    biases: Float[Array, "n chains_or_1"],
    states: Float[Array, "n chains"],
    temperatures: Float[Array, " sweeps"],
    seeds: Seed | None,
    *,
    mask: np.ndarray | None = None,
    keep: int = 1,
) -> Float[Array, "keep n chains"]:
    """Sweep the units in index order once per temperature, and return the last `keep` states.

    If `seeds` is given, a unit becomes +1 with probability (1 + tanh(field/T))/2 and -1 otherwise.
    If it is None, the unit takes the mean-field value tanh(field/T). An infinite bias clamps its
    unit.

    `mask` marks the couplings that can be non-zero. If it is given, consecutive units that are not
    coupled are updated together, which gives the same result faster. All the arrays may end in the
    batch axes that `batch_last` adds.
    """
    run = functools.partial(_anneal, mask=mask, keep=keep)
    return batch_last(run, couplings, biases, states, temperatures, seeds)


def _anneal(
    couplings: Float[Array, "n n *batch"],
    biases: Float[Array, "n chains_or_1 *batch"],
    states: Float[Array, "n chains *batch"],
    temperatures: Float[Array, " sweeps *batch"],
    seeds: Seed | None,
    *,
    mask: np.ndarray | None,
    keep: int,
) -> Float[Array, "keep n chains *batch"]:
    blocks = None if mask is None else _independent_blocks(mask)
    # Each member of a batch needs separate states, even if all members start from the same states.
    inputs = [couplings, biases, states, temperatures, *(seeds or ())]
    batch = jnp.broadcast_shapes(*(x.shape[x.ndim - (states.ndim - 2) :] for x in inputs))
    states = jnp.broadcast_to(states, (*states.shape[:2], *batch))

    def local_field(unit: Array, states: Array) -> Array:
        row, bias = (jax.lax.dynamic_slice_in_dim(x, unit, 1) for x in (couplings, biases))
        return product(row, states) + bias

    def sweep(parts: list[Array], setting: list[Array]) -> list[Array]:
        def update(local: Array, units: Any) -> Array:
            mean = jnp.tanh(local * setting[0][None, None])
            if not seeds:
                return mean
            noise = unit_noise((setting[1], setting[2]), units, mean.shape[1], mean.dtype)
            return spins_from_noise(mean, noise)

        if blocks is None or mask is None:
            return [unit_by_unit(parts[0], local_field, update)]
        parts = list(parts)
        for index, block in enumerate(blocks):
            local = biases[block]
            for other, part in zip(blocks, parts, strict=True):
                if mask[block, other].any():
                    local = local + product(couplings[block, other], part)
            new = update(local, np.arange(block.start, block.stop))
            # Without `once`, XLA would draw the noise again for each block that reads these units.
            parts[index] = jnp.broadcast_to(once(new) if seeds else new, parts[index].shape)
        return parts

    def silent(parts: list[Array], setting: list[Array]) -> tuple[list[Array], None]:
        return sweep(parts, setting), None

    def recorded(parts: list[Array], setting: list[Array]) -> tuple[list[Array], Array]:
        parts = sweep(parts, setting)
        return parts, jnp.concatenate(parts)

    parts, settings = [states], [1 / temperatures.astype(states.dtype), *(seeds or ())]
    if blocks is not None:
        # The first block is overwritten before it is read. If it is the only block, no sweep
        # depends on the previous sweep, so only the last `keep` sweeps need to run.
        parts = [jnp.zeros_like(states[blocks[0]]), *(states[block] for block in blocks[1:])]
        if len(blocks) == 1:
            settings = [x[-keep:] for x in settings]
    if keep == 1:
        return jnp.concatenate(jax.lax.scan(silent, parts, settings)[0])[None]
    parts = jax.lax.scan(silent, parts, [x[:-keep] for x in settings])[0]
    return jax.lax.scan(recorded, parts, [x[-keep:] for x in settings])[1]


def random_states(seed: Seed, n: int, chains: int, dtype: np.dtype) -> Array:
    """Return random ±1 spins, of shape `(n, chains)`."""
    noise = unit_noise(seed, np.arange(n), chains, dtype)
    return jnp.where(noise > 0, jnp.ones_like(noise), -1)


def _independent_blocks(mask: np.ndarray) -> list[slice] | None:
    """Split the units into consecutive blocks with no couplings inside any block.

    Return None if that needs more than `_MAX_BLOCKS` blocks.
    """
    starts = [0]
    for unit in range(1, len(mask)):
        if mask[unit, starts[-1] : unit].any():
            starts.append(unit)
    blocks = [slice(a, b) for a, b in zip(starts, [*starts[1:], len(mask)], strict=True)]
    return blocks if len(blocks) <= _MAX_BLOCKS else None
