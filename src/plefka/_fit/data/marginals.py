"""Exact sums over the missing values in rows of a few spins.

As in enumeration, the spins are split into two halves, and the probabilities of all states form a
matrix with one axis for each half. The states that agree with a row of data form a submatrix. So
their total probability takes one matrix product for a whole block of data.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._exact.enumeration import all_states
from ..._support.arrays import concrete, inner, matmul, without_diagonal
from .rows import Spins

_BLOCK = 128  # rows
_QUICK = 2**30  # This many multiplications take a few tens of milliseconds.


def is_quick(rows: Spins, times: int = 1) -> bool:
    """Return whether `observed_log_likelihood` is fast, even at `times` times the usual work."""
    if rows.complete:
        return True
    cells = concrete(rows.cells)
    count = rows.weights.size if cells is None else np.sum((cells == 0).any(axis=-1))
    return times * int(count) * 2 ** rows.shape[0] <= _QUICK


def observed_log_likelihood(
    theta: Float[Array, "n n"], rows: Spins, potential: Array | None = None
) -> tuple[Array, Array]:
    """Return the mean log-probability of the observed values of each row, and log Z.

    `theta` holds the couplings, with the fields on its diagonal. A K-pairwise model also has a
    `potential`. Each row with a missing value costs 2ⁿ operations.
    """
    n, dtype, rows = len(theta), theta.dtype, rows.normalised()
    couplings, fields, half = without_diagonal(theta), jnp.diagonal(theta), n // 2

    def log_weights(spins: Array, part: slice = slice(None)) -> Array:
        local = matmul(spins, couplings[part, part]) / 2 + fields[None, part]
        return jnp.sum(spins * local, axis=1)

    def of_counts(*parts: Array) -> Any:
        return 0 if potential is None else potential[sum(jnp.sum(x > 0, axis=-1) for x in parts)]

    low, high = (jnp.asarray(all_states(k), dtype) for k in (half, n - half))
    table = matmul(low, matmul(couplings[:half, half:], high.T))
    table += log_weights(low, slice(half))[:, None] + log_weights(high, slice(half, n))[None]
    table += of_counts(low[:, None], high[None])
    log_z = jax.nn.logsumexp(table)
    probabilities = jnp.exp(table - log_z)

    def agreeing(spins: Array, states: Array) -> Array:
        return (matmul(spins, states.T) == jnp.abs(spins).sum(axis=1, keepdims=True)).astype(dtype)

    def summed(spins: Array, weights: Array) -> Array:
        sums = matmul(agreeing(spins[:, :half], low), probabilities)
        sums = jnp.sum(sums * agreeing(spins[:, half:], high), axis=1)
        return inner(weights, jnp.log(jnp.where(weights > 0, sums, 1)))

    def block(part: tuple[Array, ...]) -> Array:
        return jax.lax.cond(part[2].any(), summed, lambda *_: jnp.zeros((), dtype), *part[:2])

    spins, weights = rows.cells.reshape(-1, n).astype(dtype), rows.weights.ravel()
    has_gap = (spins == 0).any(axis=1)
    whole = inner(jnp.where(has_gap, 0, weights), log_weights(spins) + of_counts(spins) - log_z)
    # The incomplete rows go first, so that most blocks of a nearly complete table are skipped.
    wanted = has_gap & (weights > 0)
    order, padding = jnp.argsort(~wanted), (0, -len(spins) % _BLOCK)
    parts = jax.lax.stop_gradient(spins), jnp.where(has_gap, weights, 0), wanted
    blocks = tuple(
        jnp.pad(x[order], [padding] + [(0, 0)] * (x.ndim - 1)).reshape(-1, _BLOCK, *x.shape[1:])
        for x in parts
    )
    return whole + jax.lax.map(jax.checkpoint(block), blocks).sum(), log_z
