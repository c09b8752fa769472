"""Linear systems x = Jx + b whose J is not symmetric."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._arrays import epsilon, select
from .anderson import Anderson, plain_steps
from .driver import iterate
from .linear import Operator, largest
from .problem import Point

_MAX_STEPS, _ROUNDS = 10_000, 8


def stays_near(old: Point, new: Point) -> Bool[Array, ""]:
    """A safeguard where there is no objective. A residual must be let grow to leave a saddle."""
    return (jnp.linalg.norm(new.step) <= 1.5 * jnp.linalg.norm(old.step)) & (new.residual >= 0)


class _Affine(NamedTuple):
    jacobian: Operator
    rhs: Array
    is_cheap: bool = False

    def evaluate(self, x: Array) -> Point:
        step = self.jacobian(x) + self.rhs - x
        residual = jnp.max(jnp.abs(step), initial=0) / jnp.max(jnp.abs(x), initial=1)
        return Point(x, step, jnp.ones_like(residual), jnp.zeros_like(residual), residual, residual)

    def improves(self, old: Point, new: Point) -> Bool[Array, ""]:
        return stays_near(old, new)


def approach(jacobian: Operator, rhs: Array, rough_inverse: Operator, tol: float) -> Point:
    """Plain steps while they converge, then refinement by `rough_inverse`, then extrapolation.

    Plain steps diverge where J has a large eigenvalue, and a rough inverse of I - J is lost in
    rounding where that is ill-conditioned. Each way runs only if those before it fall short.
    """
    problem: Any = _Affine(jacobian, rhs)
    zero, goal = jnp.zeros_like(rhs, jnp.int32, shape=()), jnp.full_like(rhs, tol, shape=())
    point = problem.evaluate(plain_steps(problem, rhs, goal, zero + _MAX_STEPS)[0])

    def refine(carry: tuple[Point, Array]) -> tuple[Point, Array]:
        old, rounds = carry
        new = problem.evaluate(old.x + rough_inverse(old.step))
        return select(new.residual < old.residual, (new, rounds + 1), (old, rounds + _ROUNDS))

    point, _ = jax.lax.while_loop(
        lambda carry: (carry[0].residual > goal) & (carry[1] < _ROUNDS), refine, (point, zero)
    )
    steps = jnp.where(point.residual > 10 * goal, zero + _MAX_STEPS, 0)
    last, _ = iterate(Anderson(4), problem, point.x, zero, goal, steps)
    return select(last.residual < point.residual, last, point)


def solve_affine(jacobian: Operator, rhs: Array, rough_inverse: Operator) -> Array:
    """(I - J)⁻¹ rhs to rounding error, or NaN if that is not reached."""
    eps, scale = epsilon(rhs.dtype), largest(rhs)
    point = approach(jacobian, rhs / scale, rough_inverse, 16 * eps)
    solved = jnp.max(jnp.abs(point.step), initial=0) <= 10 * eps**0.5
    return jnp.where(solved, scale * point.x, jnp.nan)
