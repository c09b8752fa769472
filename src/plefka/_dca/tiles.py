"""The couplings of a naive mean-field Potts fit, computed with little memory.

For a wide alignment, several copies of the couplings would not fit in memory. The covariance matrix
of the letters is symmetric, so only the square tiles of its lower triangle are stored, and the
matrix is inverted in place. Every step is a loop over tiles, so the compilation time does not
depend on the width of the alignment.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Int8

from .._support.arrays import matmul
from .._support.linalg import inverse_spd

# The largest side of a tile. It is large enough for an efficient matrix product, and small enough
# to invert a tile with a single LAPACK call.
_SIDE = 256


class Tiling(NamedTuple):
    """A division of n columns into groups of equal width. Each has q states, including the gap.

    A tile is the block of a matrix that belongs to one pair of groups.
    """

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
        """The row group and the column group of each tile in the lower triangle."""
        later, earlier = np.tril_indices(self.groups)
        return later.astype(np.int32), earlier.astype(np.int32)

    @property
    def size(self) -> int:
        """The total number of entries in all tiles."""
        return self.groups * (self.groups + 1) // 2 * (self.width * (self.q - 1)) ** 2

    def grouped(self, columns: np.ndarray) -> np.ndarray:
        """Pad an array's leading axis of length n with zeros, and split that axis into groups."""
        padding = [(0, self.groups * self.width - self.n), (0, 0)]
        return np.pad(columns, padding).reshape(self.groups, self.width, -1)

    def assembled(self, tiles: np.ndarray) -> Float[np.ndarray, "n n"]:
        """Assemble tiles of one number per pair into a symmetric matrix with a zero diagonal."""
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
    """Return the tiles of the covariance matrix of the letters, without the gap state.

    Counting the pairs of letters takes q² times less work than a product of one-hot matrices. The
    weights are integers, because long float32 sums would lose digits that the inverse needs.
    """
    q, width = tiling.q, tiling.width
    offsets = q * q * np.arange(width, dtype=np.int32)[:, None]
    spread, dtype = jnp.tile(weights, width), frequencies.dtype
    scale = (1 - pseudocount) / weights.sum().astype(dtype)

    def tile(pair: tuple[Array, Array]) -> Array:
        def count(column: Array) -> Array:
            cells = offsets + q * column.astype(jnp.int32)[None] + states[pair[1]]
            zero = jnp.zeros(width * q * q, weights.dtype).at[cells.ravel()]
            return zero.add(spread, mode="promise_in_bounds", wrap_negative_indices=False)

        counts = jax.lax.map(count, states[pair[0]]).reshape(width, width, q, q)[..., 1:, 1:]
        i, j = (group * width + np.arange(width, dtype=np.int32) for group in pair)
        i, j = i[:, None, None, None], j[None, :, None, None]
        first, second = (
            frequencies[pair[0], :, None, 1:, None],
            frequencies[pair[1], None, :, None, 1:],
        )
        same = jnp.eye(q - 1, dtype=dtype)[None, None]
        between = scale * counts.astype(dtype) + pseudocount / q**2 - first * second
        block = jnp.where(i == j, first * (same - second), between)
        block = jnp.where(jnp.maximum(i, j) < tiling.n, block, (i == j) * same)
        return block.transpose(0, 2, 1, 3).reshape(width * (q - 1), -1)

    return jax.lax.map(tile, tiling.pairs)


def couplings(tiling: Tiling, tiles: Array) -> Float[Array, "tiles side side"]:
    """Return the tiles of 2I - A⁻¹, given the tiles of a symmetric matrix A.

    Off the diagonal, these are the mean-field couplings. The result is NaN unless A is positive
    definite.

    The method is Gauss-Jordan elimination, with one sweep per diagonal tile (the pivot). Let P be
    the inverse of the pivot, and U the pivot's column of tiles with the identity subtracted from
    the pivot. A sweep replaces the whole of A by A - U P Uᵀ. This keeps A symmetric, and leaves an
    extra 2I in the pivot, which no later sweep depends on.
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
