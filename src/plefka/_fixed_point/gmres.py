"""A matrix-free solver for linear systems that need not be symmetric or definite."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import epsilon, inner, matmul, peak
from .._support.batching import repeat_while
from .linear import Operator, largest

_KEPT, _FEWEST_KEPT, _MOST_ENTRIES = 32, 8, 2**24
_MAX_STEPS = 5_000


class _Search(NamedTuple):
    solution: Array
    residual: Array
    directions: Float[Array, "kept size"]
    # These are the operator's products with the directions. They are orthonormal.
    images: Float[Array, "kept size"]
    trial: Array  # the next direction, before it is made orthogonal to the others
    steps: Array


def gmres(operator: Operator, rhs: Array, tol: ArrayLike, max_steps: int = _MAX_STEPS) -> Array:
    """Iterate until the residual's 2-norm is at most `tol`, and return the best solution found.

    This is the adaptive "simpler GMRES" of Jiránek and Rozložník (2010). It drops its oldest
    direction instead of restarting. That loses little if the operator is similar to a symmetric
    matrix, as the Jacobians of mean-field equations are.
    """
    size, eps = rhs.size, epsilon(rhs.dtype)
    kept = max(1, min(size, _KEPT, max(_FEWEST_KEPT, _MOST_ENTRIES // max(size, 1))))
    max_steps = min(max_steps, 20 + 10 * size)

    def unfinished(state: _Search) -> Array:
        return (inner(state.residual, state.residual) > tol**2) & (state.steps < max_steps)

    def advance(state: _Search) -> _Search:
        solution, residual, directions, images, direction, steps = state
        row = steps % kept
        images = images.at[row].set(0)
        image = operator(direction.reshape(rhs.shape)).ravel()
        whole = jnp.linalg.norm(image)
        first = matmul(images, image)
        image -= matmul(first, images)
        second = matmul(images, image)  # A second pass removes the rounding error of the first.
        image -= matmul(second, images)
        length = jnp.linalg.norm(image)
        is_new = length > 4 * eps * whole
        scale = jnp.where(is_new, 1 / length, 0)
        direction, image = scale * (direction - matmul(first + second, directions)), scale * image
        rate, before = inner(image, residual), jnp.linalg.norm(residual)
        residual -= rate * image
        after = jnp.linalg.norm(residual)
        return _Search(
            solution + rate * direction,
            residual,
            directions.at[row].set(direction),
            images.at[row].set(image),
            # If the residual has hardly changed, it would repeat the last direction.
            jnp.where(after < 0.9 * before, residual, image),
            jnp.where(is_new, steps + 1, max_steps),
        )

    flat, blank = rhs.ravel(), jnp.zeros_like(rhs, shape=(kept, size))
    start = _Search(0 * flat, flat, blank, blank, flat, jnp.zeros_like(rhs, jnp.int32, shape=()))
    return repeat_while(unfinished, advance, start).solution.reshape(rhs.shape)


def solve_general(operator: Operator, rhs: Array, accuracy: Any = None) -> Array:
    """Return operator⁻¹ rhs to a relative `accuracy`, or NaN if the true residual is not small."""
    eps, scale = epsilon(rhs.dtype), largest(rhs)
    rhs = rhs / scale
    tol = (eps**0.75 if accuracy is None else accuracy) * jnp.linalg.norm(rhs)

    def refine(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # The residual that GMRES tracks drifts from the true one, so a second round may be needed.
        solution, residual, rounds = carry
        better = solution + gmres(operator, residual, tol)
        left = rhs - operator(better)
        gains = jnp.linalg.norm(left) < jnp.linalg.norm(residual)
        return jnp.where(gains, better, solution), jnp.where(gains, left, residual), rounds + 1

    solution, residual, _ = repeat_while(
        lambda carry: (jnp.linalg.norm(carry[1]) > 2 * tol) & (carry[2] < 2),
        refine,
        (0 * rhs, rhs, jnp.zeros_like(rhs, jnp.int32, shape=())),
        is_long=True,
    )
    return jnp.where(peak(residual) <= 10 * eps**0.5, scale * solution, jnp.nan)


def linearised(problem: Any, x: Array, *, transpose: bool = False) -> Operator:
    """Return the product with I - J or its transpose, where J is the Jacobian of the map F."""
    forward = jax.linearize(lambda x: -problem.evaluate(x).step, x)[1]
    return (lambda y: jax.linear_transpose(forward, x)(y)[0]) if transpose else forward
