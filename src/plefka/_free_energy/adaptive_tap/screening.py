"""The linear algebra of Gaussian units with standard deviations σ, under couplings W.

With S = diag(σ), their covariance is S² + S²RS², where R = W + WS (I - SWS)⁻¹ SW holds the
couplings summed over all paths. Nothing here divides by σ, which is zero at a clamped unit.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._support.arrays import matmul
from ..._support.linalg import inverse_factor


class Screened(NamedTuple):
    """The matrix R, stored as `bare` + Σ sign·factorᵀfactor."""

    bare: Float[Array, "n n"] | Float[Array, " n"]  # a matrix, or only its diagonal
    factors: tuple[tuple[int, Float[Array, "rank n"]], ...]  # each with its sign
    diagonal: Float[Array, " n"]  # of R
    log_det: Float[Array, ""]  # of I - SWS
    is_proper: Bool[Array, ""]  # whether I - SWS is positive definite; if not, the rest is finite

    def times(self, y: Float[Array, " n"]) -> Float[Array, " n"]:
        """Return R @ y."""
        first = self.bare * y if self.bare.ndim == 1 else matmul(self.bare, y)
        return first + sum(sign * matmul(matmul(x, y), x) for sign, x in self.factors)

    def matrix(self) -> Float[Array, "n n"]:
        """Return R in full."""
        first = jnp.diag(self.bare) if self.bare.ndim == 1 else self.bare
        return first + sum(sign * matmul(x.T, x) for sign, x in self.factors)


def screen(couplings: Float[Array, "n n"], deviations: Float[Array, " n"]) -> Screened:
    """Return R for a matrix W with a zero diagonal, in O(n³)."""
    rows = deviations[:, None] * couplings
    root, log_det, is_proper = _factorise(rows * deviations[None])
    paths = matmul(root, rows)
    return Screened(couplings, ((1, paths),), jnp.sum(paths**2, axis=0), log_det, is_proper)


def screen_low_rank(
    sign: int, patterns: Float[Array, "p n"], deviations: Float[Array, " n"]
) -> Screened:
    """Return R for W = sign·ξᵀξ without its diagonal, in O(p²n) for p < n patterns ξ.

    Woodbury's identity needs each unit to have a positive precision once the diagonal of ξᵀξ is
    taken from it. That often fails under a sparse prior, but for at most p units if the Gaussian
    is proper. So the p units of least precision are set aside, and factorised as a dense block.
    """
    (p, n), variances = patterns.shape, deviations**2
    missing = -sign * jnp.sum(patterns**2, axis=0)  # what makes the diagonal of W zero
    precisions = 1 - variances * missing  # in units of 1/σ²
    _, block = jax.lax.top_k(jax.lax.stop_gradient(-precisions), p)
    is_outside = jnp.ones(n, bool).at[block].set(False)
    are_positive = jnp.all(~is_outside | (precisions > 0))
    precisions = jnp.where(is_outside & are_positive, precisions, 1)

    weighted = patterns * jnp.where(is_outside, variances / precisions, 0)[None]
    root, outer_log_det, outer_is_proper = _factorise(sign * matmul(weighted, patterns.T))
    bare, shielded = missing / precisions, matmul(root, patterns) / precisions[None]

    # With the other units summed out, the couplings are diag(bare) + sign·shieldedᵀshielded.
    own = jnp.where(block[:, None] == jnp.arange(n, dtype=block.dtype)[None], bare[None], 0)
    rows = deviations[block, None] * (own + sign * matmul(shielded[:, block].T, shielded))
    root, log_det, is_proper = _factorise(rows[:, block] * deviations[None, block])
    paths = matmul(root, rows)
    return Screened(
        bare,
        ((sign, shielded), (1, paths)),
        bare + jnp.sum(sign * shielded**2 + paths**2, axis=0),
        jnp.sum(jnp.log(precisions)) + outer_log_det + log_det,
        are_positive & outer_is_proper & is_proper,
    )


def _factorise(matrix: Array) -> tuple[Array, Array, Array]:
    """Return F with FᵀF = (I - matrix)⁻¹, log det(I - matrix), and whether F exists.

    If it does not, the first two are zero.
    """
    root = inverse_factor(jnp.eye(len(matrix), dtype=matrix.dtype) - matrix)
    exists = root[-1, -1] > 0  # a failed factorisation is NaN throughout
    log_det = -2 * jnp.sum(jnp.log(jnp.where(exists, jnp.diagonal(root), 1)))
    return jnp.where(exists, root, 0), log_det, exists
