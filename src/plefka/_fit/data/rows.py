"""Weighted rows of data, and sums over them in chunks."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int8, PyTree

from ..._data.table import distinct_rows
from ..._support.arrays import concrete, matmul, unchecked, without_diagonal
from ..._support.device import sized
from ..._support.linalg import inverse_spd
from .conditionals import Conditionals
from .moments import Moments

# The number of values per chunk: few enough for the cache of a CPU core, or enough to fill a GPU.
_CELLS, _MORE_CELLS = 2**17, 2**24
LARGE = 2e10  # Above this `Rows.cost`, each fit takes minutes.
_MIN_CHUNK_ROWS = 1024  # With fewer rows, the matrix products of a wide table are inefficient.


class Rows(eqx.Module):
    """Weighted samples, stored in chunks of equal size.

    `cells` holds the values, with 0 for a missing value. The chunks are padded with rows of zero
    weight. A fold or a bootstrap resample is the same rows with different weights, so it needs no
    new compilation.
    """

    cells: Int8[Array, "chunks rows n"]
    weights: Float[Array, "chunks rows"]
    complete: bool = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the fields of a model for these rows."""
        return self.cells.shape[-1:]

    @property
    def has_missing_predictors(self) -> bool:
        """A flag that the predictors of a regression may be missing, and so must be sampled."""
        return not self.complete

    @property
    def cost(self) -> float:
        """The number of multiplications in one product of the distinct rows with the couplings."""
        return float(self.weights.size * math.prod(self.shape) ** 2)

    @property
    def counts(self) -> np.ndarray:
        """The weight of each distinct row, as a flat array on the host."""
        return np.asarray(self.weights, float).ravel()

    def reweighted(self, weights: Any) -> Self:
        """Return the same rows with new weights, which must have the same size as the old ones."""
        return dataclasses.replace(self, weights=weights.reshape(self.weights.shape))

    def normalised(self) -> Self:
        """Return the same rows, with weights that sum to 1."""
        return self.reweighted(self.weights / self.weights.sum())

    def centres(self) -> Array:
        """Return the mean or the state frequencies of each column, over its observed values."""
        raise NotImplementedError

    def conditionals(self, couplings: Array, fields: Array, centres: Array) -> Conditionals:
        """Return the model with these parameters, in the form that samples missing values."""
        raise NotImplementedError

    def total(self, term: Callable[[Array, Array], PyTree]) -> PyTree:
        """Sum `term(cells, weights)` over the chunks, with the working memory of one chunk."""

        @jax.checkpoint
        def one(cells: Array, weights: Array) -> PyTree:
            return term(cells.astype(weights.dtype), weights)

        def add(sums: PyTree, chunk: tuple[Array, Array]) -> tuple[PyTree, None]:
            return jax.tree.map(jnp.add, sums, one(*chunk)), None

        if len(self.cells) == 1:
            return one(self.cells[0], self.weights[0])
        zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, self.cells[0], self.weights[0]))
        return jax.lax.scan(add, zero, (self.cells, self.weights))[0]

    def overlaps(self) -> Float[Array, "n n"]:
        """Return, for each pair of columns, the total weight of the rows that observe both."""
        if self.complete:
            return jnp.full(2 * self.cells.shape[-1:], self.weights.sum())
        return self.total(lambda s, w: _gram(observed(s), w))


class Spins(Rows):
    """Rows of ±1."""

    def means(self) -> Float[Array, " n"]:
        """Return the mean of the observed values of each column."""
        sums, counts = self.total(lambda s, w: (matmul(w, s), matmul(w, observed(s))))
        return jnp.clip(sums / jnp.where(counts > 0, counts, 1), -1, 1)

    centres = means

    def activity(self) -> Float[Array, " n+1"]:
        """Return P(K), the fraction of the rows in which K spins are +1."""

        def fractions(spins: Array, weights: Array) -> Array:
            return jax.ops.segment_sum(weights, jnp.sum(spins > 0, axis=1), spins.shape[1] + 1)

        return self.normalised().total(fractions)

    def conditionals(self, couplings: Array, fields: Array, centres: Array) -> Conditionals:
        codes = jnp.array([-1, 1], np.int8)
        values = codes.astype(fields.dtype)
        log_weights = jnp.outer(fields, values)
        return Conditionals(
            couplings[:, None], log_weights, values[:, None], codes, centres[:, None]
        )

    def pairwise_covariance(self, means: Array) -> Float[Array, "n n"]:
        """Return the covariance of each pair, over the rows in which both spins are observed."""
        sums, both = self.total(lambda s, w: _gram(centred(s, means), w)), self.overlaps()
        return without_diagonal(sums / jnp.where(both > 0, both, 1)) + jnp.diag(1 - means**2)

    def filled_covariance(self, means: Array) -> Float[Array, "n n"]:
        """Return the covariance, assuming that each missing value is independent of its row."""
        sums = self.total(lambda s, w: _gram(centred(s, means), w))
        return without_diagonal(sums / self.weights.sum()) + jnp.diag(1 - means**2)

    def sound_covariance(self, means: Array, pairwise: Array) -> Float[Array, "n n"]:
        """Shrink the pairwise covariances until the matrix is positive definite."""
        constant = jnp.diag(means**2 == 1)
        return soundest(pairwise, self.filled_covariance(means), lambda x: x + constant)


def soundest(pairwise: Array, filled: Array, as_matrix: Callable[[Array], Array]) -> Array:
    """Mix `pairwise` with just enough of `filled` to make `as_matrix` of it positive definite.

    Covariances that are estimated from different rows can contradict each other. The covariances in
    `filled` never do, because they treat a missing value as independent of its row.
    """

    def is_sound(fraction: Array) -> Array:
        return jnp.all(
            jnp.isfinite(inverse_spd(as_matrix(fraction * pairwise + (1 - fraction) * filled)))
        )

    fractions = jnp.asarray([1, 0.75, 0.5, 0.25], pairwise.dtype)
    fraction = jnp.max(jnp.where(jax.lax.map(is_sound, fractions), fractions, 0))
    return fraction * pairwise + (1 - fraction) * filled


@dataclasses.dataclass(frozen=True)
class Fold:
    """A split of the rows into a training part and a held-out part, by two sets of weights."""

    train: Any
    test: Any

    @functools.cached_property
    def centres(self) -> Array:
        """The means or frequencies of the training part."""
        return self.moments.means if isinstance(self.train, Spins) else centres_of(self.train)

    @functools.cached_property
    def moments(self) -> Moments:
        """The moments of the training part, which must be binary."""
        return moments_of(self.train)

    @functools.cached_property
    def test_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The means and pairwise covariances of the held-out spins, in float64 on the host."""
        means, pairwise, *_ = jax.device_get(_moment_arrays(self.test))
        return np.asarray(means, float), np.asarray(pairwise, float)


@eqx.filter_jit
def centres_of(rows: Rows) -> Array:
    """Return `rows.centres()`, compiled."""
    return rows.centres()


_compiled_overlaps = eqx.filter_jit(Rows.overlaps)


def overlaps(rows: Rows) -> np.ndarray:
    """Return `rows.overlaps()` on the host."""
    if rows.complete:
        return np.full(2 * rows.shape[:1], rows.counts.sum())
    return np.asarray(_compiled_overlaps(rows), float)


def moments_of(data: Rows | Moments) -> Moments:
    """Return the moments of binary data, which is given as `Spins` or as `Moments`."""
    if isinstance(data, Moments):
        return data
    assert isinstance(data, Spins)
    means, pairwise, shrunk, count = _moment_arrays(data)
    return unchecked(Moments, means, pairwise if shrunk is None else shrunk, count)


@eqx.filter_jit
def _moment_arrays(rows: Spins) -> tuple[Array, Array, Array | None, Array]:
    """Return the means, the pairwise covariance, its shrunk form and the number of rows.

    The shrunk form is None if no value is missing.
    """
    means = rows.means()
    pairwise = rows.pairwise_covariance(means)
    shrunk = None if rows.complete else rows.sound_covariance(means, pairwise)
    return means, pairwise, shrunk, rows.weights.sum()


@eqx.filter_jit
def filled_moments(rows: Spins) -> Moments:
    """Return the moments, assuming that each missing value is independent of its row.

    These are always the moments of some distribution, so they are a safe start for a fit of the
    observed values.
    """
    means = rows.means()
    return unchecked(Moments, means, rows.filled_covariance(means), rows.weights.sum())


def _gram(x: Array, weights: Array) -> Array:
    return matmul((x * weights[:, None]).T, x)


def observed(spins: Array) -> Array:
    """Return 1 for each observed value, and 0 for each missing value."""
    return (spins != 0).astype(spins.dtype)


def centred(spins: Array, means: Array) -> Array:
    """Subtract the means from the spins. A missing value becomes zero."""
    return spins - observed(spins) * means[None]


def pack(cells: Any, weights: Any, dtype: Any) -> tuple[tuple[Array, Array, bool], Any]:
    """Return the attributes of `Rows` for an `(N, n)` table, and the index of each row in them.

    Concrete rows that are duplicates are merged, so they have the same index.
    """
    known = concrete(cells)
    if known is None:
        parts = in_chunks(cells, weights, dtype, complete=False)
        position, chunk = np.divmod(np.arange(len(cells)), len(parts[1]))
        return parts, chunk * parts[1].shape[1] + position
    first, group = _distinct(known)
    if concrete(weights) is None:
        weights = jax.ops.segment_sum(weights, group, len(first))
    else:
        weights = np.bincount(group, np.asarray(weights), len(first))
    return in_chunks(known[first], weights, dtype, complete=bool(known.all())), group


def in_chunks(cells: Any, weights: Any, dtype: Any, *, complete: bool) -> tuple[Array, Array, bool]:
    """Split rows into padded chunks, and return the attributes of `Rows`.

    Rows on the host stay in order. Other rows go to the chunks in turn, so that each device holds a
    part of every chunk.
    """
    count, n = cells.shape
    # Rounding the count up lets tables of about the same size share compiled code.
    grain = 1 << max(6, count.bit_length() - 4)
    padded = -(-count // grain) * grain
    chunks = -(-padded // max(_MIN_CHUNK_ROWS, sized(_CELLS, _MORE_CELLS) // n))
    size, dealt = -(-padded // chunks), not isinstance(cells, np.ndarray)
    size = -(-size // 64) * 64 if dealt else size

    def chunked(x: Any, dtype: Any) -> Array:
        library: Any = np if isinstance(x, np.ndarray) else jnp
        x = library.pad(x.astype(dtype), [(0, chunks * size - count)] + [(0, 0)] * (x.ndim - 1))
        if dealt:
            return jnp.asarray(x.reshape(size, chunks, *x.shape[1:]).swapaxes(0, 1))
        return jax.device_put(x.reshape(chunks, size, *x.shape[1:]))

    # Traced floats stay floats, so that they can be differentiated.
    traced_floats = jnp.issubdtype(cells.dtype, jnp.floating)
    return chunked(cells, dtype if traced_floats else np.int8), chunked(weights, dtype), complete


def _distinct(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `distinct_rows(cells)`, packing each value into one or two bits if possible."""
    if cells.max() > 1:
        return distinct_rows(cells)
    bits = [np.packbits(cells > 0, axis=1)]
    if not cells.all():
        bits.append(np.packbits(cells == 0, axis=1))
    return distinct_rows(np.hstack(bits))
