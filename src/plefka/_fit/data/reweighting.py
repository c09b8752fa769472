"""Sequence weights, which make a cluster of nearly identical sequences count as one."""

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

# The sequences per block, on a CPU and on an accelerator. The distances between two small blocks
# stay in the cache of a core.
_BLOCK, _LARGE_BLOCK = 256, 8192
_ON_HOST = 3e8  # NumPy compares this many words in the time that XLA takes to compile.


def sequence_weights(alignment: Alignment, *, identity: float = 0.8) -> Float[np.ndarray, " rows"]:
    """Compute weights that correct for clusters of similar sequences in an alignment.

    The weight of a sequence is one over the number of sequences that are similar to it, including
    itself. The time is O(sequences² · n) and the memory is O(sequences · n), for n columns.

    Args:
        alignment: An alignment, as returned by `io.read_alignment`.
        identity: Two sequences are similar if they agree in at least this fraction of all the
            columns. A gap counts as a letter.

    Returns:
        One weight per sequence. The weights sum to the effective number of sequences.
    """
    check_instance(alignment, Alignment, "alignment", "plefka.io.read_alignment(path)")
    check_scalar(identity, "identity", "a fraction from 0 to 1, such as 0.8", lambda x: 0 <= x <= 1)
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
    """Cluster the sequences greedily, and return the number of the cluster of each sequence.

    A sequence joins the first cluster whose founding sequence it matches in at least the fraction
    `identity` of the columns. The time is O(sequences · families · n).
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
    """Count the sequences within the Hamming distance `furthest` of each sequence.

    Each word holds one bit of the states of 32 columns, so these are compared all at once.
    """

    def add_word(distances: Array, words: tuple[Array, Array]) -> tuple[Array, None]:
        differ = jnp.zeros_like(distances)
        for ours, theirs in zip(*words, strict=True):
            differ |= ours[:, None] ^ theirs[None]
        return distances + jax.lax.population_count(differ), None

    def add_pair(counts: Array, pair: Array) -> tuple[Array, None]:
        i, j = pair
        zero = jnp.zeros(2 * copies.shape[1:], blocks.dtype)
        near = jax.lax.scan(add_word, zero, (blocks[i], blocks[j]))[0].astype(jnp.int32) <= furthest
        for_i = jnp.where(near, copies[j][None], 0).sum(axis=1, dtype=counts.dtype)
        for_j = jnp.where(near & (i != j), copies[i][:, None], 0).sum(axis=0, dtype=counts.dtype)
        return counts.at[i].add(for_i).at[j].add(for_j), None

    pairs = np.transpose(np.tril_indices(len(blocks))).astype(np.int32)
    return (jax.lax.scan(add_pair, jnp.zeros_like(copies), jnp.asarray(pairs))[0],)
