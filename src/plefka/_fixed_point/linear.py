"""Conjugate gradients that report failure and negative curvature instead of raising."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from .._arrays import epsilon, inner

Operator = Callable[[Array], Array]

_MAX_STEPS = 10_000


class Descent(NamedTuple):
    """The state of conjugate gradients."""

    solution: Array
    residual: Array
    size: Float[Array, ""]  # the square of its norm
    direction: Array  # once `indefinite` is set, the direction whose curvature is not positive
    indefinite: Bool[Array, ""]
    steps: Array


def conjugate_gradients(
    operator: Operator, rhs: Array, tol: ArrayLike, max_steps: int = _MAX_STEPS
) -> Descent:
    """Iterate until the residual's 2-norm is at most `tol`, or the curvature is not positive.

    While all curvatures are positive, no component of `rhs` along an eigenvector with a negative
    eigenvalue shrinks. Reaching `tol` thus rules out any such eigenvector whose overlap with
    `rhs` exceeds `tol`, which makes this a test of positive definiteness too.
    """
    max_steps = min(max_steps, 20 + 10 * rhs.size)

    def unfinished(state: Descent) -> Array:
        return (state.size > tol**2) & ~state.indefinite & (state.steps < max_steps)

    def advance(state: Descent) -> Descent:
        image = operator(state.direction)
        curvature = inner(state.direction, image)
        indefinite = curvature <= 0
        length = jnp.where(indefinite, 0, state.size / curvature)
        residual = state.residual - length * image
        size = inner(residual, residual)
        direction = residual + size / state.size * state.direction
        return Descent(
            state.solution + length * state.direction,
            residual,
            size,
            jnp.where(indefinite, state.direction, direction),
            indefinite,
            state.steps + 1,
        )

    zero = jnp.zeros_like(rhs, jnp.int32, shape=())
    start = Descent(jnp.zeros_like(rhs), rhs, inner(rhs, rhs), rhs, zero > 0, zero)
    return jax.lax.while_loop(unfinished, advance, start)


def largest(x: Array) -> Float[Array, ""]:
    """The largest magnitude in x, or 1 if x is zero: a safe divisor."""
    scale = jnp.max(jnp.abs(x), initial=0)
    return jnp.where(scale == 0, 1, scale)


def solve_spd(operator: Operator, rhs: Array) -> Array:
    """operator⁻¹ rhs to rounding error, or NaN if the true residual is not small."""
    scale = largest(rhs)  # squares of a cotangent of 1e-13 would underflow in float32
    rhs = rhs / scale
    size, eps = jnp.linalg.norm(rhs), epsilon(rhs.dtype)
    solution = conjugate_gradients(operator, rhs, 4 * eps * size).solution
    solved = jnp.linalg.norm(operator(solution) - rhs) <= 10 * eps**0.5 * size
    return jnp.where(solved, scale * solution, jnp.nan)
