"""Scores that reduce each pair's block of couplings to one number. State 0 is the gap."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._support.arrays import epsilon

# The number of scaling steps per round. After each round the scales are absorbed into the logits,
# so that they cannot overflow.
_STEPS = 8
_MAX_ROUNDS = 1000
NEIGHBOURS = 4  # Residues up to this far apart along the chain are in contact in any fold.


def frobenius(blocks: Float[Array, "... q q"]) -> Float[Array, "..."]:
    """Return the Frobenius norm of each block of couplings, without the gap's row and column.

    The block is first put in the zero-sum gauge of all states, including the gap.
    """
    blocks -= blocks.mean(axis=-1, keepdims=True)
    blocks -= blocks.mean(axis=-2, keepdims=True)
    return jnp.sqrt(jnp.sum(blocks[..., 1:, 1:] ** 2, axis=(-2, -1)))


def direct_information(
    blocks: Float[Array, "... q q"],
    first: Float[Array, "... q"],
    second: Float[Array, "... q"],
) -> Float[Array, "..."]:
    """Return the direct information of each pair in nats, or NaN if the iteration fails.

    This is the mutual information of a model of the pair alone, summed over the letters but not the
    gap. That model has the pair's couplings, and the fields for which its marginals equal the
    frequencies `first` and `second`. The fields are found by alternately scaling the rows and the
    columns of the joint distribution.
    """
    logits = blocks - blocks.max(axis=-1, keepdims=True)
    logits -= logits.max(axis=-2, keepdims=True)
    tol = max(30 * epsilon(blocks.dtype), 1e-10)

    def advance(state: tuple) -> tuple:
        logits, _, rounds = state
        kernel = jnp.exp(logits)

        def scale(_: int, scales: tuple) -> tuple:
            columns = second / jnp.sum(kernel * scales[0][..., None], axis=-2)
            sums = jnp.sum(kernel * columns[..., None, :], axis=-1)
            return first / sums, columns, jnp.abs(scales[0] * sums - first).max(axis=-1)

        start = jnp.ones_like(first), second, first[..., 0]
        rows, columns, error = jax.lax.fori_loop(0, _STEPS, scale, start)
        return logits + jnp.log(rows)[..., None] + jnp.log(columns)[..., None, :], error, rounds + 1

    logits, error, _ = jax.lax.while_loop(
        lambda state: jnp.any(state[1] > tol) & (state[2] < _MAX_ROUNDS),
        advance,
        (logits, jnp.ones_like(first[..., 0]), 0),
    )
    joint = jnp.exp(logits)
    terms = jax.scipy.special.xlogy(joint, joint / (first[..., None] * second[..., None, :]))
    return jnp.where(error <= max(tol, 1e-4), terms[..., 1:, 1:].sum(axis=(-2, -1)), jnp.nan)


def without_average_product(scores: Float[np.ndarray, "n n"]) -> Float[np.ndarray, "n n"]:
    """Apply the average product correction (APC).

    It subtracts from each score the product of its two columns' mean scores, divided by the mean of
    all scores.
    """
    means = scores.sum(axis=1) / max(len(scores) - 1, 1)
    corrected = scores - np.outer(means, means) / (means.mean() or 1)
    np.fill_diagonal(corrected, 0)
    return corrected


def ranked_pairs(scores: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return all pairs i < j as rows, highest score first, and the pairs that are far apart.

    The second result keeps only the pairs whose positions differ by more than `NEIGHBOURS`.
    """
    pairs = np.transpose(np.triu_indices(len(scores), 1))
    pairs = pairs[np.argsort(-scores[tuple(pairs.T)], kind="stable")]
    return pairs, pairs[np.ptp(positions[pairs], axis=1) > NEIGHBOURS]
