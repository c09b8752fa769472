"""Minimisation of small smooth problems, and the derivative of any minimiser."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import epsilon, inner, matmul, select
from .._support.linalg import inverse_spd, log_det_spd, solve_dense
from .linear import Operator, solve_spd

_MAX_STEPS = 200


class Quadratic(NamedTuple):
    """The second-order expansion of an objective around a point."""

    value: Float[Array, ""]
    gradient: Float[Array, " size"]
    hessian: Float[Array, "size size"]


def trust_region(
    expand: Callable[[Array], Quadratic], x: Array, tol: ArrayLike, *, ridge: ArrayLike = 0.1
) -> tuple[Array, Quadratic]:
    """Minimise by Levenberg-Marquardt steps until no entry of the gradient exceeds `tol`.

    The ridge lets the method handle Hessians that are numerically singular, as at strong coupling.
    """
    eps = epsilon(x.dtype)

    def unfinished(carry: tuple[Array, Quadratic, Array, Array]) -> Array:
        _, here, _, steps = carry
        return (steps == 0) | ((jnp.max(jnp.abs(here.gradient)) > tol) & (steps <= _MAX_STEPS))

    def advance(carry: tuple[Array, Quadratic, Array, Array]) -> tuple:
        x, here, ridge, steps = carry
        first = steps == 0
        move = jnp.where(first, 0, -solve_dense(here.hessian, here.gradient, ridge))
        there = expand(x + move)
        slope = inner(here.gradient + there.gradient, move) / 2
        change = change_or_estimate(here.value, there.value, slope, x.size**0.5)
        expected = inner(move, here.gradient + matmul(here.hessian, move) / 2)
        factor = jnp.where(change < expected / 2, 0.1, jnp.where(change < expected / 4, 1, 4))
        ridge = jnp.where(first, ridge, jnp.maximum(factor.astype(x.dtype) * ridge, eps))
        return *select(first | (change < 0), (x + move, there), (x, here)), ridge, steps + 1

    # The first step has zero length and evaluates the start, so `expand` is compiled only once.
    zero = jnp.zeros_like(x, shape=())
    unknown = Quadratic(zero, jnp.zeros_like(x), jnp.zeros_like(x, shape=2 * x.shape))
    start = (x, unknown, zero + jnp.asarray(ridge, x.dtype), jnp.zeros_like(zero, int))
    return jax.lax.while_loop(unfinished, advance, start)[:2]


def unit_diagonal(matrix: Array, diagonal: Array) -> Quadratic:
    """Expand tr A - log det A, for A = matrix + diag(diagonal), as a function of `diagonal`.

    The constant tr(matrix) is omitted. At the minimum, A⁻¹ has a unit diagonal.
    """
    whole = matrix + jnp.diag(diagonal)
    inverse = inverse_spd(whole)
    return Quadratic(diagonal.sum() - log_det_spd(whole), 1 - jnp.diagonal(inverse), inverse**2)


def change_or_estimate(old: Array, new: Array, estimate: Array, size: float) -> Array:
    """Return `new - old`, or `estimate` if that difference is within rounding error.

    `size` is the number of terms that were summed to give each value, which sets the rounding
    error.
    """
    noise = 16 * epsilon(old.dtype) * (jnp.abs(old) + size)
    return jnp.where(jnp.abs(new - old) <= noise, estimate, new - old)


def differentiable_minimum(
    gradient: Callable[[Array], Array],
    x: Array,
    solve: Callable[[Operator, Array], Array] = solve_spd,
) -> Array:
    """Attach implicit derivatives to x, an already computed minimum.

    The derivatives are with respect to all arrays that the function `gradient` closes over.
    """

    def masked_solve(hessian: Operator, rhs: Array) -> Array:
        return jnp.where(jnp.all(rhs == 0), 0, solve(hessian, rhs))

    def tangent_solve(hessian: Operator, rhs: Array) -> Array:
        return jax.lax.custom_linear_solve(hessian, rhs, masked_solve, symmetric=True)

    return jax.lax.custom_root(gradient, jax.lax.stop_gradient(x), lambda _, x: x, tangent_solve)
