"""Weights under which a crowd of near-identical sequences counts as one."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from ..._data.alignment import Alignment
from ..._data.table import distinct_rows
from ..._support.checks import check_instance, check_scalar
from ..._support.device import sized

_BLOCK, _LARGE_BLOCK = 256, 8192  # sequences; two small blocks' distances stay in a core's cache
_ON_HOST = 3e8  # comparisons of words that NumPy makes in the time that XLA takes to compile


def sequence_weights(alignment: Alignment, *, identity: float = 0.8) -> Float[np.ndarray, " rows"]:
    """For each sequence, one over the number that are at least `identity` like it, itself included.

    Identity is the share of all columns that agree, gaps too. The weights add up to the effective
    number of sequences. Time is O(sequences² · n), and memory O(sequences · n).
    """
    check_instance(alignment, Alignment, "alignment", "plefka.io.read_alignment(path)")
    check_scalar(identity, "identity", "a share from 0 to 1, such as 0.8", lambda x: 0 <= x <= 1)
    first, group = distinct_rows(alignment.states)
    count, n = len(first), alignment.states.shape[1]
    block = sized(_BLOCK, min(_LARGE_BLOCK, count))
    states = np.pad(alignment.states[first], [(0, -count % block), (0, -n % 32)])
    copies = np.pad(np.bincount(group), (0, -count % block)).astype(np.int32).reshape(-1, block)
    bits = range((len(alignment.coding[0]) - 1).bit_length())
    planes = np.stack([np.packbits(states >> bit & 1, axis=1).view(np.uint32) for bit in bits])
    blocks = planes.reshape(len(bits), *copies.shape, -1).transpose(1, 3, 0, 2)
    furthest = np.array(n - math.ceil(round(float(identity) * n, 4)), np.int32)
    if planes.size * len(states) <= _ON_HOST:
        counts = _count_on_host(np.ascontiguousarray(blocks), copies, furthest)
    else:
        counts = np.asarray(_count_neighbours(*jax.device_put((blocks, copies, furthest)))[0])
    return 1 / counts.ravel()[group]


def families(states: np.ndarray, identity: float = 0.8) -> np.ndarray:
    """Number the groups of relatives. Each sequence joins the first founder that is this like it.

    Time is O(sequences · families · n).
    """
    numbers, left = np.zeros(len(states), int), np.arange(len(states))
    least = math.ceil(round(identity * states.shape[1], 4))
    while len(left):
        others = np.count_nonzero(states == states[0], axis=1) < least
        left, states = left[others], states[others]
        numbers[left] += 1
    return numbers


def _count_on_host(blocks: np.ndarray, copies: np.ndarray, furthest: np.ndarray) -> np.ndarray:
    counts = np.zeros_like(copies)
    for i, j in zip(*np.tril_indices(len(blocks)), strict=True):
        distances = np.zeros(2 * copies.shape[1:], np.int32)
        for ours, theirs in zip(blocks[i], blocks[j], strict=True):
            distances += np.bitwise_count(np.bitwise_or.reduce(ours[..., None] ^ theirs[:, None]))
        near = distances <= furthest
        counts[i] += near @ copies[j]
        counts[j] += (i != j) * copies[i] @ near
    return counts


@eqx.filter_jit
def _count_neighbours(
    blocks: UInt32[Array, "blocks words bits block"], copies: Array, furthest: Array
) -> tuple[Array]:
    """A word holds one bit of the states of 32 columns, which are thus compared all at once."""

    def add_word(distances: Array, words: tuple[Array, Array]) -> tuple[Array, None]:
        differ = jnp.zeros_like(distances)
        for ours, theirs in zip(*words, strict=True):
            differ |= ours[:, None] ^ theirs[None]
        return distances + jax.lax.population_count(differ), None

    def add_pair(counts: Array, pair: Array) -> tuple[Array, None]:
        i, j = pair
        zero = jnp.zeros(2 * copies.shape[1:], blocks.dtype)
        near = jax.lax.scan(add_word, zero, (blocks[i], blocks[j]))[0].astype(jnp.int32) <= furthest
        own = jnp.where(near, copies[j][None], 0).sum(axis=1, dtype=counts.dtype)
        other = jnp.where(near & (i != j), copies[i][:, None], 0).sum(axis=0, dtype=counts.dtype)
        return counts.at[i].add(own).at[j].add(other), None

    pairs = np.transpose(np.tril_indices(len(blocks))).astype(np.int32)
    return (jax.lax.scan(add_pair, jnp.zeros_like(copies), jnp.asarray(pairs))[0],)
