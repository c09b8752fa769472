"""Exact sums over all states of an Ising or a K-pairwise model, computed in chunks.

The spins are split into a low half and a high half. The log-weights of all states then form a
table, with a row for each state of the high half and a column for each state of the low half. The
table is one matrix product, and the moments are matrix products too. Each state therefore costs
O(n) rather than O(n²), and only one block of rows is in memory at a time.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._models.k_pairwise import potential_of, without_potential
from .._models.model import AbstractModel
from .._support.arrays import inner, matmul, without_diagonal
from .._support.device import sized
from .._support.options import in_command, option

MAX_SPINS = 30
_CHUNK, _LARGE_CHUNK = 2**18, 2**22  # the number of states per chunk
# A block describes some rows of the table, which are states of the high half. For each row it has
# the fields induced on the low half, the log-weight of the high half alone, and the number of +1
# spins if the model has a potential on that number.
_Block = tuple[Array, Array, Array | None]


def check_enumerable(n: int, limit: int = MAX_SPINS, instead: str = "Use plefka.TAP()") -> None:
    """Raise an error if there are too many spins to enumerate.

    `instead` begins the last sentence of the message, which suggests an alternative.
    """
    if n > limit:
        raise ValueError(
            f"Exact enumeration of {n} spins would visit 2^{n} states, but the limit is {limit} "
            f"spins. {instead}, or fewer spins."
        )


def too_wide_message() -> str:
    """Return the sentences that say why elimination was not used, and what to use instead.

    The last sentence has no full stop, so that the caller can continue it.
    """
    cause = (
        "Variable elimination is not possible either, because the graph's treewidth is too large "
        "for the available time or memory"
    )
    if in_command():
        return f"{cause}. Use {option('method', 'auto')}"
    return (
        f"{cause}, or is traced. If it is traced, call Exact.for_graph(model) outside jit and use "
        "the result. Otherwise use plefka.infer, or an approximation such as plefka.TAP()"
    )


def all_states(n: int) -> np.ndarray:
    """Return the 2ⁿ states of n spins as rows. Spin i is -1 where bit i of the row index is 1."""
    return 1 - 2 * (np.arange(2**n)[:, None] >> np.arange(n) & 1)


def log_partition(model: AbstractModel) -> Float[Array, ""]:
    """Return log Z."""
    return _log_sum(*_table(model)) + _baseline(model)


def product_moments(model: AbstractModel, subsets: np.ndarray) -> tuple[Float[Array, ""], Array]:
    """Return log Z, and the mean product of the spins in each subset, given as a bit mask."""
    table, blocks = _table(model)
    high_products, low_products, places = _factors(model, subsets)

    @jax.checkpoint
    def chunk(block: _Block) -> tuple[Array, Array, Array]:
        log_weights = table(block)
        largest = jax.lax.stop_gradient(log_weights.max())
        weights = jnp.exp(log_weights - largest)
        return largest, weights.sum(), matmul(weights, low_products)

    maxima, totals, partial = jax.lax.map(chunk, blocks)
    scales = jnp.exp(maxima - maxima.max())
    total = inner(scales, totals)
    partial = (partial * (scales / total)[:, None, None]).reshape(len(high_products), -1)
    moments = matmul(high_products.T, partial)[places]
    return jnp.log(total) + maxima.max() + _baseline(model), moments


def exact_moments(
    model: AbstractModel,
) -> tuple[Float[Array, ""], Float[Array, " n"], Float[Array, "n n"]]:
    """Return log Z, the means and the covariance matrix."""
    check_enumerable(model.fields.size)
    bits = 1 << np.arange(model.fields.size)
    log_z, moments = product_moments(model, bits[:, None] | bits[None])
    means = jnp.diagonal(moments)
    pairs = without_diagonal(moments) + jnp.eye(len(bits), dtype=means.dtype)
    return log_z, means, pairs - jnp.outer(means, means)


def activity_and_products(
    model: AbstractModel, subsets: np.ndarray, wanted: Bool[ArrayLike, ""]
) -> tuple[Float[Array, ""], Array, Array]:
    """Return log Z, the distribution of the number of +1 spins, and each subset's mean product.

    The last two results are computed only if `wanted` is true, and are zeros otherwise. A caller
    that needs only log Z can therefore reuse the same compiled program. The subsets are bit masks.
    """
    (table, blocks), n, dtype = _table(model), model.fields.size, model.fields.dtype
    log_sum = _log_sum(table, blocks)

    def averages() -> tuple[Array, Array]:
        high_products, low_products, places = _factors(model, subsets)
        low, high = (np.sum(all_states(k) > 0, axis=1) for k in (n // 2, n - n // 2))
        features = jnp.hstack([low_products, np.eye(n // 2 + 1, dtype=dtype)[low]])
        sums = jax.lax.map(lambda block: matmul(jnp.exp(table(block) - log_sum), features), blocks)
        partial, by_count = jnp.split(sums.reshape(len(high), -1), [low_products.shape[1]], axis=1)
        counts = high[:, None] + np.arange(n // 2 + 1)[None]
        activity = jax.ops.segment_sum(by_count.ravel(), counts.ravel(), n + 1)
        total = activity.sum()  # This differs from 1 by the rounding error of `log_sum`.
        return activity / total, matmul(high_products.T, partial)[places] / total

    zeros = np.zeros(n + 1, dtype), np.zeros(subsets.shape, dtype)
    activity, products = jax.lax.cond(wanted, averages, lambda: zeros)
    return log_sum + _baseline(model), activity, products


def log_odds(model: AbstractModel) -> Float[Array, " n"]:
    """Return log p(+1) - log p(-1) for each spin, summed in log space so it never saturates."""
    table, blocks = _table(model)

    @jax.checkpoint
    def chunk(block: _Block) -> tuple[Array, Array]:
        log_weights = table(block)
        return jax.nn.logsumexp(log_weights, axis=0), jax.nn.logsumexp(log_weights, axis=1)

    def of_half(log_weights: Array) -> Array:
        signs = all_states(len(log_weights).bit_length() - 1).T
        sides = (jnp.where(signs == s, log_weights[None], -jnp.inf) for s in (1, -1))
        return jnp.subtract(*(jax.nn.logsumexp(side, axis=1) for side in sides))

    low, high = jax.lax.map(chunk, blocks)
    return jnp.concatenate([of_half(jax.nn.logsumexp(low, axis=0)), of_half(high.ravel())])


def _heights(model: AbstractModel) -> Array:
    """Return the constant that is subtracted from each field's term in the log-weight.

    Without it, a huge field would cause the other terms to be lost in rounding.
    """
    return jax.lax.stop_gradient(jnp.abs(model.fields))


def _baseline(model: AbstractModel) -> Array:
    """Return the constant that the table omits from every log-weight."""
    return _heights(model).sum() + model.offset


def _log_sum(table: Callable[[_Block], Array], blocks: _Block) -> Float[Array, ""]:
    """Return the logarithm of the sum of the table's weights."""
    chunk = jax.checkpoint(lambda block: jax.nn.logsumexp(table(block)))
    return jax.nn.logsumexp(jax.lax.map(chunk, blocks))


def _factors(model: AbstractModel, subsets: np.ndarray) -> tuple[Array, Array, tuple]:
    """Split the product over each subset into a factor from each half of the spins.

    Return a matrix for the high half, a matrix for the low half, and the column of each subset in
    those two matrices. Each matrix has a row per state of its half, and a column per distinct
    factor.
    """
    n, dtype = model.fields.size, model.fields.dtype
    half = n // 2
    low, low_index = np.unique(subsets % 2**half, return_inverse=True)
    high, high_index = np.unique(subsets >> half, return_inverse=True)
    return _products(n - half, high, dtype), _products(half, low, dtype), (high_index, low_index)


def _products(n: int, subsets: np.ndarray, dtype: np.dtype) -> Array:
    """Return the product of the spins in each subset (columns) for each state of n spins (rows)."""
    shared = jnp.arange(2**n, dtype=jnp.int32)[:, None] & jnp.asarray(subsets, jnp.int32)[None]
    return (1 - 2 * (jax.lax.population_count(shared) & 1)).astype(dtype)


def _table(model: AbstractModel) -> tuple[Callable[[_Block], Array], _Block]:
    """Return a function that computes a block's rows of log-weights, and the stacked blocks."""
    n, dtype = model.fields.size, model.fields.dtype
    check_enumerable(n)
    half = n // 2
    # Each row is a state of one half, padded with zeros, so that one product handles both halves.
    low, high = all_states(half).astype(dtype), all_states(n - half).astype(dtype)
    states = np.vstack([np.pad(low, [(0, 0), (0, n - half)]), np.pad(high, [(0, 0), (half, 0)])])
    induced = matmul(jnp.asarray(states), without_potential(model).as_matrix())
    field_terms = states * model.fields[None] - jnp.abs(states) * _heights(model)[None]
    weights = jnp.sum(states * induced / 2 + field_terms, axis=1)
    potential, counts = potential_of(model), np.asarray((states > 0).sum(axis=1), np.int32)

    def table(block: _Block) -> Array:
        pairs = matmul(block[0], jnp.asarray(low.T)) + block[1][:, None] + weights[None, : len(low)]
        if potential is None or block[2] is None:
            return pairs
        return pairs + potential[block[2][:, None] + counts[None, : len(low)]]

    rows = min(len(high), sized(_CHUNK, _LARGE_CHUNK) // len(low))
    shape = len(high) // rows, rows
    return table, (
        induced[len(low) :, :half].reshape(*shape, half),
        weights[len(low) :].reshape(shape),
        None if potential is None else jnp.asarray(counts[len(low) :].reshape(shape)),
    )
