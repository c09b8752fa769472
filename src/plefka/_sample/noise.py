"""Random numbers that are computed inside the update that uses them.

JAX's generator runs as a loop of its own on a CPU, and costs several times the heat bath's
arithmetic. So it only draws a 64-bit seed for each sweep, which keys a hash of the position.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt32


def draw_seeds(key: PRNGKeyArray, *shape: int) -> UInt32[Array, "*shape 2"]:
    """Seeds for `symmetric_uniform`."""
    return jax.random.bits(key, (*shape, 2), jnp.uint32)


def derive_seeds(seed: UInt32[Array, "2"], count: int) -> UInt32[Array, "count 2"]:
    """More seeds from one, at positions that `symmetric_uniform` never reaches."""
    return _hash(seed, ~jnp.arange(2 * count, dtype=jnp.uint32)).reshape(count, 2)


def symmetric_uniform(seed: UInt32[Array, "2 ..."], position: Array, dtype: np.dtype) -> Array:
    """Numbers uniform on (-1, 1), in 2²⁴ steps: one for each seed and position."""
    odd = (_hash(seed, position) >> 7 | 1).astype(jnp.int32) - 2**24
    return odd.astype(dtype) / 2**24


def _hash(seed: Array, position: Array) -> Array:
    return _mix(_mix(position + seed[0]) ^ seed[1])


def _mix(x: Array) -> Array:
    """The finaliser of MurmurHash3: a bijection in which each bit flips half of the others."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16
