"""Masks for the closed forms, which compute their couplings from an inverse covariance matrix.

Setting the forbidden couplings to zero afterwards would leave the other couplings too weak, because
they were fitted together with the forbidden ones. So the constrained problem must be solved, by a
method that depends on the structure of the mask.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._fixed_point.implicit import stop_gradient
from ..._fixed_point.minimise import differentiable_minimum
from ..._support.arrays import concrete, epsilon, inner, matmul
from ..._support.linalg import inverse_spd

# The structures of a mask. GROUPS means fully coupled groups with no couplings between them.
COMPLETE, GROUPS, FOREST, GENERAL = "complete", "groups", "forest", "general"
_MAX_STEPS, _MAX_INNER_STEPS = 500, 100


def shape_of(mask: Any) -> str:
    """Classify a mask whose diagonal is false. A traced mask counts as `GENERAL`."""
    if (known := concrete(mask)) is None:
        return GENERAL
    n, edges = len(known), np.count_nonzero(known) // 2
    if edges == n * (n - 1) // 2:
        return COMPLETE
    from scipy.sparse.csgraph import connected_components  # This is slow to import.

    sizes = np.bincount(connected_components(known)[1])
    if edges == np.sum(sizes * (sizes - 1) // 2):
        return GROUPS
    return FOREST if edges == n - len(sizes) else GENERAL


def constrained_precision(
    covariance: Float[Array, "n n"], mask: Bool[Array, "n n"], shape: str
) -> Float[Array, "n n"]:
    """Return the precision matrix K that is zero outside the mask.

    The inverse of K equals the covariance on the mask and on the diagonal. K is NaN if it does not
    exist, or was not found.
    """
    if shape == COMPLETE:
        return inverse_spd(covariance)
    free = mask | np.eye(len(mask), dtype=bool)
    if shape == GROUPS:
        return inverse_spd(jnp.where(free, covariance, 0))
    scale = jnp.sqrt(jnp.outer(covariance.diagonal(), covariance.diagonal()))
    return _selected(covariance / scale, free) / scale


def _selected(correlation: Array, free: Array) -> Array:
    """Minimise tr(KC) - log det K over the free entries of K (Dempster's covariance selection).

    The function is self-concordant. So a Newton step always descends and keeps K positive definite,
    if it is divided by one plus its length in the norm of the Hessian.
    """

    def project(matrix: Array) -> Array:
        return jnp.where(free, (matrix + matrix.T) / 2, 0)

    def sandwich(outer: Array) -> Any:
        return lambda middle: project(matmul(outer, matmul(middle, outer)))

    def is_solved(k: Array, inverse: Array) -> Array:
        rounding = 8 * epsilon(k.dtype) * len(k) ** 0.5 * k.diagonal().max()
        return jnp.abs(project(target - inverse)).max() <= rounding

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        k, inverse, steps = state
        slope = project(target - inverse)
        # Without a mask, the preconditioner would be the Hessian's exact inverse.
        move, _ = jax.scipy.sparse.linalg.cg(
            sandwich(inverse), -slope, tol=0.01, maxiter=_MAX_INNER_STEPS, M=sandwich(k)
        )
        k += move / (1 + jnp.sqrt(jnp.abs(inner(move, slope))))
        return k, inverse_spd(k), steps + 1

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        k, inverse, steps = state
        return ~is_solved(k, inverse) & jnp.isfinite(inverse).all() & (steps < _MAX_STEPS)

    def stationarity(k: Array) -> Array:
        return project(correlation - inverse_spd(project(k))) + (k - project(k))

    target = stop_gradient(correlation)
    identity = jnp.zeros_like(target) + jnp.eye(len(target), dtype=target.dtype)
    k, inverse, _ = jax.lax.while_loop(unfinished, advance, (identity, identity, jnp.int32(0)))
    solved = is_solved(k, inverse)
    k = differentiable_minimum(stationarity, jnp.where(solved, k, identity))
    return jnp.where(solved, project(k), jnp.nan)
