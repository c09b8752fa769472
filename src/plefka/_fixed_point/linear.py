"""Conjugate gradients that report failure and negative curvature instead of raising."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from .._support.arrays import epsilon, peak, sums, together
from .._support.batching import repeat_while

Operator = Callable[[Array], Array]

_MAX_STEPS = 10_000
# `probe` starts from a noise vector. It can miss an unstable direction only if the overlap of that
# direction with the noise is below this tolerance.
PROBE_TOLERANCE = 1e-3
PROBE_STEPS = 300


class Descent(NamedTuple):
    """The state of conjugate gradients."""

    solution: Any  # None if `solves` is false
    residual: Array
    direction: Array  # if `indefinite`, the direction whose curvature is not positive
    image: Any  # the operator's product with that direction; None if `solves` is true
    steps: Array
    last_size: Float[Array, ""]
    shrinkage: Float[Array, ""]
    curvature: Float[Array, ""]  # the curvature along the last direction
    length: Float[Array, ""]  # the squared length of that direction

    @property
    def squared_norm(self) -> Float[Array, ""]:
        """The square of the residual's norm."""
        return self.shrinkage * self.last_size

    @property
    def indefinite(self) -> Bool[Array, ""]:
        return (self.curvature <= 0) & (self.length > 0)


def conjugate_gradients(
    operator: Operator,
    rhs: Array,
    tol: ArrayLike,
    max_steps: int = _MAX_STEPS,
    needed: Any = True,
    *,
    solves: bool = True,
) -> Descent:
    """Iterate until the residual's 2-norm is at most `tol`, or the curvature is not positive.

    While all curvatures are positive, no component of `rhs` along an eigenvector with a negative
    eigenvalue shrinks. Reaching `tol` thus rules out any such eigenvector whose overlap with `rhs`
    exceeds `tol`, which makes this a test of positive definiteness too. A caller that needs only
    this test passes `solves=False`. If `needed` is false, no step is taken.
    """
    max_steps, floor = min(max_steps, 20 + 10 * rhs.size), 2.0 ** -(jnp.finfo(rhs.dtype).nmant // 2)

    def unfinished(state: Descent) -> Array:
        return (state.squared_norm > tol**2) & ~state.indefinite & (state.steps < max_steps)

    def advance(state: Descent) -> Descent:
        # All inner products are computed together, so that they compile to one kernel. The norm of
        # the next residual must therefore be predicted. If the prediction is so small that it may
        # be rounding error, the search directions are reset.
        residual, direction, image = state.residual, state.direction, operator(state.direction)
        pairs = [(residual, residual), (residual, image), (image, image), (direction, image)]
        size, overlap, change, curvature, length = sums(*(a * b for a, b in pairs), direction**2)
        divisor = jnp.where(curvature <= 0, jnp.inf, curvature)
        shrinkage = 1 - (2 * overlap - size * (change / divisor)) / divisor
        rate, shrinkage = together(size / divisor, jnp.maximum(shrinkage, floor))
        solution = state.solution + rate * direction if solves else None
        residual = residual - rate * image
        onward = residual + jnp.where(shrinkage > floor, shrinkage, 0) * direction
        direction = jnp.where(curvature <= 0, direction, onward)
        return Descent(
            solution,
            residual,
            direction,
            None if solves else image,
            state.steps + 1,
            size,
            shrinkage,
            curvature,
            length,
        )

    zero, one = jnp.zeros_like(rhs), jnp.ones_like(rhs, shape=())
    size = jnp.where(needed, jnp.inf * one, 0)
    start = Descent(
        zero if solves else None,
        rhs,
        rhs,
        None if solves else rhs,
        jnp.zeros_like(one, jnp.int32),
        size,
        one,
        one,
        one,
    )
    return repeat_while(unfinished, advance, start)


def probe(hessian: Operator, start: Array, needed: Array) -> tuple[Bool[Array, ""], Descent]:
    """Test a scaled Hessian for negative curvature that is larger than rounding error."""
    descent = conjugate_gradients(
        hessian, start, PROBE_TOLERANCE, PROBE_STEPS, needed, solves=False
    )
    return descent.curvature < -100 * epsilon(start.dtype) * descent.length, descent


def largest(x: Array) -> Float[Array, ""]:
    """Return the largest magnitude in x, or 1 if x is zero, so that it is safe to divide by."""
    scale = peak(x)
    return jnp.where(scale == 0, 1, scale)


def solve_spd(operator: Operator, rhs: Array) -> Array:
    """Solve a positive definite system, and return NaN if the true residual is not small."""
    # Without rescaling, the squares of a cotangent of 1e-13 would underflow in float32.
    scale = largest(rhs)
    rhs = rhs / scale
    eps = epsilon(rhs.dtype)
    solution = conjugate_gradients(operator, rhs, 4 * eps * jnp.linalg.norm(rhs)).solution
    return jnp.where(peak(operator(solution) - rhs) <= 10 * eps**0.5, scale * solution, jnp.nan)
