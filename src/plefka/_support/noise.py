"""Random numbers that are computed inside the update that uses them.

JAX's generator runs as a loop of its own on a CPU, and costs several times the heat bath's
arithmetic. So it only draws a 64-bit seed for each sweep, which keys a hash of the position.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt32

# Two arrays rather than one with an axis of two, which stops XLA from vectorising the hash.
Seed = tuple[UInt32[Array, "..."], UInt32[Array, "..."]]


def draw_seeds(key: PRNGKeyArray, *shape: int) -> Seed:
    """Seeds for `symmetric_uniform`."""
    words = jax.random.bits(key, (2, *shape), jnp.uint32)
    return words[0], words[1]


def derive_seeds(seed: Seed, count: int) -> Seed:
    """Make `count` seeds from each given one, on a new first axis."""
    return seeds_at(seed, np.arange(count).reshape(count, *[1] * seed[0].ndim))


def seeds_at(seed: Seed, numbers: Any) -> Seed:
    """Derive the seeds with these numbers, from positions that no noise is ever drawn at."""
    even = ~(2 * numbers.astype(np.uint32))
    return _hash(seed, even), _hash(seed, even - 1)


def symmetric_uniform(seed: Seed, position: Any, dtype: np.dtype) -> Array:
    """Numbers uniform on (-1, 1), in 2²⁴ steps: one for each seed and position."""
    odd = (_hash(seed, position) >> 7 | 1).astype(jnp.int32) - 2**24
    return odd.astype(dtype) * 2.0**-24


def unit_noise(seed: Seed, units: Any, chains: int, dtype: Any) -> Array:
    """Numbers uniform on (-1, 1), in the shape `(len(units), chains, *shape of the seed)`."""
    # Positions stay below 2³¹, and the units beyond that start again under another seed.
    rank, bits = 2 + seed[0].ndim, 31 - (chains - 1).bit_length()
    units = units.astype(np.uint32).reshape(-1, *[1] * (rank - 1))
    columns = np.arange(chains, dtype=np.uint32).reshape(1, -1, *[1] * (rank - 2))
    first, second = (jax.lax.broadcast_to_rank(word, rank) for word in seed)
    position = (units & np.uint32(2**bits - 1)) * np.uint32(chains) + columns
    seed = first, second ^ (units >> bits) * np.uint32(0x9E3779B9)
    return symmetric_uniform(seed, position, dtype)


def _hash(seed: Seed, position: Any) -> Array:
    first, second = (jax.lax.broadcast_to_rank(word, position.ndim) for word in seed)
    return _mix(_mix(position + first) ^ second)


def _mix(x: Array) -> Array:
    """The finaliser of MurmurHash3: a bijection in which each bit flips half of the others."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16
