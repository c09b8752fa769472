"""What a mask means to a closed form, which reads its couplings off an inverse covariance.

Zeroing the forbidden couplings afterwards would leave the others too weak, since they were fitted
beside the forbidden ones. The constrained problem has to be solved, and that depends on the mask.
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

# The shapes of a mask. GROUPS are coupled fully within, and not at all between.
COMPLETE, GROUPS, FOREST, GENERAL = "complete", "groups", "forest", "general"
_MAX_STEPS, _MAX_INNER_STEPS = 500, 100


def shape_of(mask: Any) -> str:
    """Classify a mask that is false on its diagonal. Nothing is known of a traced one."""
    if (known := concrete(mask)) is None:
        return GENERAL
    n, edges = len(known), np.count_nonzero(known) // 2
    if edges == n * (n - 1) // 2:
        return COMPLETE
    from scipy.sparse.csgraph import connected_components  # slow to import

    sizes = np.bincount(connected_components(known)[1])
    if edges == np.sum(sizes * (sizes - 1) // 2):
        return GROUPS
    return FOREST if edges == n - len(sizes) else GENERAL


def constrained_precision(
    covariance: Float[Array, "n n"], mask: Bool[Array, "n n"], shape: str
) -> Float[Array, "n n"]:
    """Return the K that is zero off the mask, and whose inverse equals the covariance on it.

    The diagonal counts as part of the mask. K is NaN if it does not exist, or was not found.
    """
    if shape == COMPLETE:
        return inverse_spd(covariance)
    free = mask | np.eye(len(mask), dtype=bool)
    if shape == GROUPS:
        return inverse_spd(jnp.where(free, covariance, 0))
    scale = jnp.sqrt(jnp.outer(covariance.diagonal(), covariance.diagonal()))
    return _selected(covariance / scale, free) / scale


def _selected(correlation: Array, free: Array) -> Array:
    """Dempster's covariance selection: minimise tr(KC) - log det K over the free entries of K.

    The function is self-concordant, so a Newton step that is divided by one plus its length in the
    Hessian's norm always descends, and keeps K positive definite.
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
