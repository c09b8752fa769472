"""The linear algebra of Gaussian units with standard deviations σ and couplings W.

With S = diag(σ), their covariance is S² + S²RS², where R = W + WS (I - SWS)⁻¹ SW. R is the sum of
the couplings over all paths, and is called the screened couplings here. Nothing in this module
divides by σ, which is zero for a clamped unit.
"""

from collections.abc import Iterable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._support.arrays import matmul
from ..._support.linalg import inverse_factor


class Screened(eqx.Module):
    """The screened couplings R, stored as `bare` + Σ sign·factorᵀfactor."""

    bare: Float[Array, "n n"] | Float[Array, " n"]  # a matrix, or only its diagonal
    factors: tuple[Float[Array, "rank n"], ...]
    signs: tuple[int, ...] = eqx.field(static=True)
    diagonal: Float[Array, " n"]  # the diagonal of R
    pivots: Float[Array, " n"]  # Their product is the determinant of I - SWS.
    # These flags are all true if I - SWS is positive definite. The other fields are finite even if
    # it is not.
    is_proper: Bool[Array, " n"]

    def times(self, y: Float[Array, " n"]) -> Float[Array, " n"]:
        """Return R @ y."""
        first = self.bare * y if self.bare.ndim == 1 else matmul(self.bare, y)
        return first + sum(sign * matmul(matmul(x, y), x) for sign, x in self._terms())

    def matrix(self) -> Float[Array, "n n"]:
        """Return R in full."""
        first = jnp.diag(self.bare) if self.bare.ndim == 1 else self.bare
        return first + sum(sign * matmul(x.T, x) for sign, x in self._terms())

    def _terms(self) -> Iterable[tuple[int, Array]]:
        return zip(self.signs, self.factors, strict=True)


def screen(couplings: Float[Array, "n n"], deviations: Float[Array, " n"]) -> Screened:
    """Return R for a matrix W with a zero diagonal, in O(n³)."""
    rows = deviations[:, None] * couplings
    root, pivots, is_proper = _factorise(rows * deviations[None])
    paths = matmul(root, rows)
    return Screened(couplings, (paths,), (1,), jnp.sum(paths**2, axis=0), pivots, is_proper)


def screen_low_rank(
    sign: int, patterns: Float[Array, "p n"], deviations: Float[Array, " n"]
) -> Screened:
    """Return R for W = sign·ξᵀξ without its diagonal, in O(p²n) for p < n patterns ξ.

    The Woodbury identity needs each unit's precision to stay positive after it absorbs the diagonal
    of ξᵀξ. This often fails under a sparse prior, but if the Gaussian model can be normalised, it
    fails for at most p units. So the p units with the lowest precision are set aside, and
    factorised as a dense block.
    """
    (p, n), variances = patterns.shape, deviations**2
    missing = -sign * jnp.sum(patterns**2, axis=0)  # Adding this makes the diagonal of W zero.
    precisions = 1 - variances * missing  # in units of 1/σ²
    block = jax.lax.top_k(jax.lax.stop_gradient(-precisions), p)[1].astype(jnp.uint32)
    places = block[:, None] == jnp.arange(n, dtype=block.dtype)[None]
    is_inside, is_positive = places.any(axis=0), precisions > 0
    precisions = jnp.where(is_inside | ~is_positive, 1, precisions)
    gains = 1 / precisions

    weighted = patterns * jnp.where(is_inside, 0, variances * gains)[None]
    root, outer_pivots, outer_is_proper = _factorise(sign * matmul(weighted, patterns.T))
    bare, shielded = missing * gains, matmul(root, patterns) * gains[None]

    # With the other units summed out, the couplings are diag(bare) + sign·shieldedᵀshielded.
    rows = jnp.where(places, bare[None], 0) + sign * matmul(shielded[:, block].T, shielded)
    rows *= deviations[block, None]
    root, pivots, is_proper = _factorise((rows * deviations[None])[:, block])
    paths = matmul(root, rows)
    return Screened(
        bare,
        (shielded, paths),
        (sign, 1),
        bare + jnp.sum(sign * shielded**2 + paths**2, axis=0),
        precisions * jnp.pad(outer_pivots * pivots, (0, n - p), constant_values=1),
        (is_inside | is_positive) & outer_is_proper[0] & is_proper[0],
    )


def _factorise(matrix: Array) -> tuple[Array, Array, Array]:
    """Return F with FᵀF = (I - matrix)⁻¹, the pivots of I - matrix, and whether each is positive.

    If any pivot is not positive, all flags are false, F is zero, and the pivots are 1.
    """
    root = inverse_factor(jnp.eye(len(matrix), dtype=matrix.dtype) - matrix)
    # A strided slice reads the diagonal without compiling a separate kernel.
    diagonal = jax.lax.slice(root.ravel(), (0,), (root.size,), (len(root) + 1,))
    exists = diagonal > 0
    return jnp.where(exists[:, None], root, 0), jnp.where(exists, diagonal, 1) ** -2, exists
