"""The couplings of the Potts `nmf` fit, for an alignment too wide to hold them several times.

The covariance of the letters is symmetric, so only its lower square tiles are kept, and they are
inverted in place. Every step is a loop over tiles, which takes as long to compile at any width.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Int8

from .._support.arrays import matmul
from .._support.linalg import inverse_spd

_SIDE = 256  # of a tile, at most: enough for an efficient product, and one call to LAPACK


class Tiling(NamedTuple):
    """How n columns of q states, the gap among them, are split into groups of equal width."""

    n: int
    q: int

    @property
    def groups(self) -> int:
        return -(-self.n // (_SIDE // (self.q - 1)))

    @property
    def width(self) -> int:
        return -(-self.n // self.groups)

    @property
    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The two groups of each tile, the later one first."""
        later, earlier = np.tril_indices(self.groups)
        return later.astype(np.int32), earlier.astype(np.int32)

    @property
    def size(self) -> int:
        """The numbers in all tiles."""
        return self.groups * (self.groups + 1) // 2 * (self.width * (self.q - 1)) ** 2

    def grouped(self, columns: np.ndarray) -> np.ndarray:
        """An array with a leading axis of n, padded with zeros and split into the groups."""
        padding = [(0, self.groups * self.width - self.n), (0, 0)]
        return np.pad(columns, padding).reshape(self.groups, self.width, -1)

    def assembled(self, tiles: np.ndarray) -> Float[np.ndarray, "n n"]:
        """A symmetric matrix with a zero diagonal, from tiles of a number for each pair."""
        whole = np.zeros((self.groups, self.width) * 2, tiles.dtype)
        whole[self.pairs[0], :, self.pairs[1]] = tiles
        lower = np.tril(whole.reshape(2 * (self.groups * self.width,))[: self.n, : self.n], -1)
        return lower + lower.T


def covariance(
    tiling: Tiling,
    states: Int8[Array, "groups width rows"],
    weights: Int[Array, " rows"],
    frequencies: Float[Array, "groups width q"],
    pseudocount: Array,
) -> Float[Array, "tiles side side"]:
    """Of the letters, without the gap. Counting pairs takes q² times less work than a product.

    The weights are integers, since long float32 sums lose the digits that the inverse needs.
    """
    q, width = tiling.q, tiling.width
    offsets = q * q * np.arange(width, dtype=np.int32)[:, None]
    spread, dtype = jnp.tile(weights, width), frequencies.dtype
    share = (1 - pseudocount) / weights.sum().astype(dtype)

    def tile(pair: tuple[Array, Array]) -> Array:
        def count(column: Array) -> Array:
            cells = offsets + q * column.astype(jnp.int32)[None] + states[pair[1]]
            zero = jnp.zeros(width * q * q, weights.dtype).at[cells.ravel()]
            return zero.add(spread, mode="promise_in_bounds", wrap_negative_indices=False)

        counts = jax.lax.map(count, states[pair[0]]).reshape(width, width, q, q)[..., 1:, 1:]
        i, j = (group * width + np.arange(width, dtype=np.int32) for group in pair)
        i, j = i[:, None, None, None], j[None, :, None, None]
        ours, theirs = (
            frequencies[pair[0], :, None, 1:, None],
            frequencies[pair[1], None, :, None, 1:],
        )
        same = jnp.eye(q - 1, dtype=dtype)[None, None]
        between = share * counts.astype(dtype) + pseudocount / q**2 - ours * theirs
        block = jnp.where(i == j, ours * (same - theirs), between)
        block = jnp.where(jnp.maximum(i, j) < tiling.n, block, (i == j) * same)
        return block.transpose(0, 2, 1, 3).reshape(width * (q - 1), -1)

    return jax.lax.map(tile, tiling.pairs)


def couplings(tiling: Tiling, tiles: Array) -> Float[Array, "tiles side side"]:
    """2I minus the inverse, by Gauss-Jordan sweeps; NaN unless the matrix is positive definite.

    With P the inverse of a pivot and U its column, less the identity at the pivot, a sweep is
    A - U P Uᵀ throughout. That keeps A symmetric, and adds 2I to a pivot that is not used again.
    """
    later, earlier = map(jnp.asarray, tiling.pairs)
    groups, side = jnp.arange(tiling.groups, dtype=np.int32), tiles.shape[-1]
    identity = jnp.eye(side, dtype=tiles.dtype)

    def sweep(tiles: Array, k: Array) -> tuple[Array, None]:
        high, low = jnp.maximum(groups, k), jnp.minimum(groups, k)
        stored = tiles[high * (high + 1) // 2 + low]
        column = jnp.where((groups < k)[:, None, None], stored.mT, stored)
        inverse = inverse_spd(column[k])
        column = column.at[k].add(-identity)
        gain = matmul(column, inverse)

        def update(t: Array, tiles: Array) -> Array:
            return tiles.at[t].set(tiles[t] - matmul(gain[later[t]], column[earlier[t]].T))

        return jax.lax.fori_loop(0, len(tiles), update, tiles), None

    return jax.lax.scan(sweep, tiles, groups)[0]
