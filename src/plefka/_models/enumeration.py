"""Exact sums over all states of an Ising model, in chunks.

The spins are split in two halves. The log-weights of all states then form a table, with one
half's states as rows and the other's as columns, that is one matrix product; so are the moments.
A state costs O(n) rather than O(n²), and only a block of rows exists at a time.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._support.arrays import inner, matmul, without_diagonal
from .._support.device import sized
from .ising import Ising
from .system import System

MAX_SPINS = 30
WIDE = (
    "Nor can it be summed by elimination: its graph is too wide for the time or the memory, or is "
    "traced, which Exact.for_graph avoids. Use"
)
_CHUNK, _LARGE_CHUNK = 2**18, 2**22  # states


def check_enumerable(n: int, limit: int = MAX_SPINS, instead: str = "Use plefka.TAP()") -> None:
    """Refuse a sum that would take too long."""
    if n > limit:
        raise ValueError(
            f"Exact enumeration of {n} spins would visit 2^{n} states, and the limit is {limit} "
            f"spins. {instead}, or fewer spins."
        )


def all_states(n: int) -> np.ndarray:
    """The 2ⁿ states of n spins as rows; bit i of a row's index is set where spin i is -1."""
    return 1 - 2 * (np.arange(2**n)[:, None] >> np.arange(n) & 1)


def log_partition(model: Ising | System) -> Float[Array, ""]:
    """log Z."""
    table, blocks = _table(model)
    chunk = jax.checkpoint(lambda rows: jax.nn.logsumexp(table(rows)))
    return jax.nn.logsumexp(jax.lax.map(chunk, blocks)) + _heights(model).sum() + model.offset


def product_moments(model: Ising | System, subsets: np.ndarray) -> tuple[Float[Array, ""], Array]:
    """log Z, and the mean product of the spins in each subset, given as bit masks."""
    table, blocks = _table(model)
    n, dtype = model.fields.size, model.fields.dtype
    half = n // 2
    low, low_index = np.unique(subsets % 2**half, return_inverse=True)
    high, high_index = np.unique(subsets >> half, return_inverse=True)
    low_products, high_products = _products(half, low, dtype), _products(n - half, high, dtype)

    @jax.checkpoint
    def chunk(rows: Array) -> tuple[Array, Array, Array]:
        log_weights = table(rows)
        peak = jax.lax.stop_gradient(log_weights.max())
        weights = jnp.exp(log_weights - peak)
        return peak, weights.sum(), matmul(weights, low_products)

    peaks, totals, partial = jax.lax.map(chunk, blocks)
    scales = jnp.exp(peaks - peaks.max())
    total = inner(scales, totals)
    partial = (partial * (scales / total)[:, None, None]).reshape(-1, len(low))
    moments = matmul(high_products.T, partial)[high_index, low_index]
    return jnp.log(total) + peaks.max() + _heights(model).sum() + model.offset, moments


def exact_moments(
    model: Ising | System,
) -> tuple[Float[Array, ""], Float[Array, " n"], Float[Array, "n n"]]:
    """log Z, the means and the covariance."""
    check_enumerable(model.fields.size)
    bits = 1 << np.arange(model.fields.size)
    log_z, moments = product_moments(model, bits[:, None] | bits[None])
    means = jnp.diagonal(moments)
    pairs = without_diagonal(moments) + jnp.eye(len(bits), dtype=means.dtype)
    return log_z, means, pairs - jnp.outer(means, means)


def activity_and_triplets(model: Ising, triplets: np.ndarray) -> tuple[Array, Array]:
    """The chance of each count of spins at +1, and the mean product of each triplet."""
    (table, blocks), n = _table(model), model.fields.size
    log_z, products = product_moments(model, np.r_[0, np.sum(1 << triplets, axis=1)])
    low, high = (np.sum(all_states(k) > 0, axis=1) for k in (n // 2, n - n // 2))
    by_count = jnp.asarray(np.eye(n // 2 + 1)[low], log_z.dtype)
    shift = log_z - _heights(model).sum() - model.offset
    shares = jax.lax.map(lambda rows: matmul(jnp.exp(table(rows) - shift), by_count), blocks)
    counts = high[:, None] + np.arange(n // 2 + 1)[None]
    return jax.ops.segment_sum(shares.ravel(), counts.ravel(), n + 1), products[1:]


def log_odds(model: Ising | System) -> Float[Array, " n"]:
    """log p(+1) - log p(-1) for each spin. All sums are of logarithms, so none saturates."""
    table, blocks = _table(model)

    @jax.checkpoint
    def chunk(rows: Array) -> tuple[Array, Array]:
        log_weights = table(rows)
        return jax.nn.logsumexp(log_weights, axis=0), jax.nn.logsumexp(log_weights, axis=1)

    def of_half(log_weights: Array) -> Array:
        signs = all_states(len(log_weights).bit_length() - 1).T
        sides = (jnp.where(signs == s, log_weights[None], -jnp.inf) for s in (1, -1))
        return jnp.subtract(*(jax.nn.logsumexp(side, axis=1) for side in sides))

    low, high = jax.lax.map(chunk, blocks)
    return jnp.concatenate([of_half(jax.nn.logsumexp(low, axis=0)), of_half(high.ravel())])


def _heights(model: Ising | System) -> Array:
    """What each field's term is lowered by, so that a huge one takes no digits from the others."""
    return jax.lax.stop_gradient(jnp.abs(model.fields))


def _products(n: int, subsets: np.ndarray, dtype: np.dtype) -> Array:
    """For each state of n spins (rows), the product of the spins in each subset (columns)."""
    shared = jnp.arange(2**n, dtype=jnp.int32)[:, None] & jnp.asarray(subsets, jnp.int32)[None]
    return (1 - 2 * (jax.lax.population_count(shared) & 1)).astype(dtype)


def _table(model: Ising | System) -> tuple[Callable[[Array], Array], Array]:
    """A function from row numbers to those rows of log-weights, and the row numbers in blocks."""
    n, dtype = model.fields.size, model.fields.dtype
    check_enumerable(n)
    half, couplings = n // 2, model.couplings

    def side(part: slice, size: int) -> tuple[Array, Array]:
        states = _products(size, 1 << np.arange(size), dtype)
        own = states * model.fields[None, part] - _heights(model)[None, part]
        return states, jnp.sum(states * matmul(states, couplings[part, part]) / 2 + own, axis=1)

    low, low_weights = side(slice(half), half)
    high, high_weights = side(slice(half, n), n - half)
    induced = matmul(high, couplings[half:, :half])

    def table(rows: Array) -> Array:
        return matmul(induced[rows], low.T) + high_weights[rows, None] + low_weights[None]

    return table, jnp.arange(len(high)).reshape(
        -1, min(len(high), sized(_CHUNK, _LARGE_CHUNK) // len(low))
    )
