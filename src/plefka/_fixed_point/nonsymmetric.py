"""Linear systems x = Jx + b whose J is not symmetric."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._support.arrays import epsilon, select
from .._support.batching import only_if, repeat_while
from .anderson import Anderson
from .driver import Plan, begin, iterate
from .linear import Operator, largest
from .problem import Point
from .strided import Strided

_MAX_STEPS, _ROUNDS, _MAX_RUNS = 10_000, 8, 1000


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


def approach(jacobian: Operator, rhs: Array, rough_inverse: Operator, tol: float) -> Point:
    """Plain steps while they converge, then refinement by `rough_inverse`, then extrapolation.

    Plain steps diverge where J has a large eigenvalue, and a rough inverse of I - J is lost in
    rounding where that is ill-conditioned. Each way runs only if those before it fall short.
    """
    problem: Any = _Affine(jacobian, rhs)
    zero, goal = jnp.zeros_like(rhs, jnp.int32, shape=()), jnp.full_like(rhs, tol, shape=())
    point = problem.evaluate(_plain_steps(problem, rhs, goal))

    def refine(carry: tuple[Point, Array]) -> tuple[Point, Array]:
        old, rounds = carry
        new = problem.evaluate(old.x + rough_inverse(old.step))
        return select(new.residual < old.residual, (new, rounds + 1), (old, rounds + _ROUNDS))

    point, _ = jax.lax.while_loop(
        lambda carry: (carry[0].residual > goal) & (carry[1] < _ROUNDS), refine, (point, zero)
    )

    falls_short = point.residual > 10 * goal

    def extrapolated() -> Point:
        plan = Plan(goal, jnp.where(falls_short, _MAX_STEPS, zero))
        last = iterate(Anderson(4), problem, begin(problem, point.x, plan), plan).point
        return select(last.residual < point.residual, last, point)

    return only_if(falls_short, extrapolated, otherwise=point)


def _plain_steps(problem: _Affine, x: Array, tol: Array) -> Array:
    """Undamped steps, for as long as they cut the residual by a quarter each on average."""

    def advance(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        x, bound, _ = carry
        point = problem.evaluate(x)
        bound = jnp.where(bound == jnp.inf, 2 * point.residual, 0.75 * bound)
        onward = (point.residual > tol) & (point.residual <= bound)
        return jnp.where(onward, x + point.step, x), bound, onward

    start: tuple[Array, ...] = (x, tol + jnp.inf, tol >= 0)
    return repeat_while(lambda carry: carry[-1], advance, start)[0]


def solve_affine(jacobian: Operator, rhs: Array, rough_inverse: Operator) -> Array:
    """(I - J)⁻¹ rhs to rounding error, or NaN if that is not reached."""
    eps, scale = epsilon(rhs.dtype), largest(rhs)
    point = approach(jacobian, rhs / scale, rough_inverse, 16 * eps)
    solved = jnp.max(jnp.abs(point.step), initial=0) <= 10 * eps**0.5
    return jnp.where(solved, scale * point.x, jnp.nan)


def solve_by_runs(operator: Operator, rhs: Array) -> Array:
    """Return operator⁻¹ rhs or NaN, where the plain updates x += rhs - operator(x) gain slowly."""
    eps, scale = epsilon(rhs.dtype), largest(rhs)
    problem: Any = _Affine(lambda x: x - operator(x), rhs / scale)
    plan = Plan(jnp.full_like(scale, eps**0.8), jnp.full_like(scale, _MAX_RUNS, jnp.int32))
    point = iterate(Strided(), problem, begin(problem, rhs / scale, plan), plan).point
    solved = jnp.max(jnp.abs(point.step), initial=0) <= 100 * eps**0.5
    return jnp.where(solved, scale * point.x, jnp.nan)
