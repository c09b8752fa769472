"""Random numbers that are computed inside the kernel that uses them.

On a CPU, JAX's generator runs as a separate loop, and costs several times as much as the arithmetic
of a heat-bath update. So JAX's generator only draws a 64-bit seed for each sweep. Each random
number is then a hash of that seed and of the number's position.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt32

# A seed is a pair of arrays, because an axis of length two would stop XLA from vectorising the
# hash.
Seed = tuple[UInt32[Array, "..."], UInt32[Array, "..."]]


def draw_seeds(key: PRNGKeyArray, *shape: int) -> Seed:
    """Draw an array of seeds of the given shape, for `symmetric_uniform` and `unit_noise`."""
    words = jax.random.bits(key, (2, *shape), jnp.uint32)
    return words[0], words[1]


def derive_seeds(seed: Seed, count: int) -> Seed:
    """Derive `count` new seeds from each given seed, along a new first axis."""
    return seeds_at(seed, np.arange(count).reshape(count, *[1] * seed[0].ndim))


def seeds_at(seed: Seed, numbers: Any) -> Seed:
    """Derive a new seed for each of the `numbers`, by hashing positions that noise never uses."""
    even = ~(2 * numbers.astype(np.uint32))
    return _hash(seed, even), _hash(seed, even - 1)


def symmetric_uniform(seed: Seed, position: Any, dtype: np.dtype) -> Array:
    """Return one number for each seed and position, uniform on (-1, 1) with 2²⁴ possible values."""
    odd = (_hash(seed, position) >> 7 | 1).astype(jnp.int32) - 2**24
    return odd.astype(dtype) * 2.0**-24


def unit_noise(seed: Seed, units: Any, chains: int, dtype: Any) -> Array:
    """Return numbers uniform on (-1, 1), of shape `(len(units), chains, *shape of the seed)`."""
    # Positions must stay below 2³¹. Units that would exceed this reuse positions with another seed.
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
    """Apply MurmurHash3's finaliser, a bijection in which each bit affects half of the output."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16
