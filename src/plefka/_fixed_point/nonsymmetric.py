"""Linear systems x = Jx + b whose J is not symmetric."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._arrays import epsilon
from .anderson import Anderson, plain_steps
from .driver import iterate
from .linear import Operator, largest
from .problem import Point

_MAX_STEPS = 10_000


def stays_near(old: Point, new: Point) -> Bool[Array, ""]:
    """A safeguard where there is no objective. A residual must be let grow to leave a saddle."""
    return (jnp.linalg.norm(new.step) <= 1.5 * jnp.linalg.norm(old.step)) & (new.residual >= 0)


class _Affine(NamedTuple):
    jacobian: Operator
    rhs: Array

    def evaluate(self, x: Array) -> Point:
        step = self.jacobian(x) + self.rhs - x
        residual = jnp.max(jnp.abs(step), initial=0) / jnp.max(jnp.abs(x), initial=1)
        return Point(x, step, jnp.ones_like(residual), jnp.zeros_like(residual), residual, residual)

    def improves(self, old: Point, new: Point) -> Bool[Array, ""]:
        return stays_near(old, new)


def approach(jacobian: Operator, rhs: Array, tol: float, max_steps: int) -> tuple[Array, Array]:
    """x and its relative residual, by the acceleration that also finds the fixed points."""
    scale = largest(rhs)
    problem: Any = _Affine(jacobian, rhs / scale)
    zero = jnp.zeros_like(scale, jnp.int32)
    limits = (jnp.full_like(scale, tol), zero + max_steps)
    point, _ = iterate(Anderson(4), problem, *plain_steps(problem, problem.rhs, *limits), *limits)
    return scale * point.x, jnp.max(jnp.abs(point.step), initial=0)


def solve_affine(jacobian: Operator, rhs: Array) -> Array:
    """(I - J)⁻¹ rhs to rounding error, or NaN if that is not reached."""
    eps = epsilon(rhs.dtype)
    x, residual = approach(jacobian, rhs, 16 * eps, _MAX_STEPS)
    return jnp.where(residual <= 10 * eps**0.5, x, jnp.nan)
