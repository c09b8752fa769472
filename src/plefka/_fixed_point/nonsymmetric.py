"""Solvers for linear systems x = Jx + b in which J is not symmetric."""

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
    """Return whether to accept a move in a problem that has no objective.

    The step may grow by up to half, because it has to grow when the iteration leaves a saddle
    point.
    """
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
    """Solve x = Jx + rhs by plain steps, then by iterative refinement, then by Anderson steps.

    Each method runs only if the previous methods did not reach `tol`. Plain steps diverge if J has
    a large eigenvalue. Refinement uses `rough_inverse`, an approximate inverse of I - J, and fails
    through rounding if that matrix is ill-conditioned.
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
    """Take undamped steps for as long as each cuts the residual by a quarter on average."""

    def advance(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        x, bound, _ = carry
        point = problem.evaluate(x)
        bound = jnp.where(bound == jnp.inf, 2 * point.residual, 0.75 * bound)
        onward = (point.residual > tol) & (point.residual <= bound)
        return jnp.where(onward, x + point.step, x), bound, onward

    start: tuple[Array, ...] = (x, tol + jnp.inf, tol >= 0)
    return repeat_while(lambda carry: carry[-1], advance, start)[0]


def solve_affine(jacobian: Operator, rhs: Array, rough_inverse: Operator) -> Array:
    """Return (I - J)⁻¹ rhs to within rounding error, or NaN if the iteration fails."""
    eps, scale = epsilon(rhs.dtype), largest(rhs)
    point = approach(jacobian, rhs / scale, rough_inverse, 16 * eps)
    solved = jnp.max(jnp.abs(point.step), initial=0) <= 10 * eps**0.5
    return jnp.where(solved, scale * point.x, jnp.nan)


def solve_by_runs(operator: Operator, rhs: Array) -> Array:
    """Return operator⁻¹ rhs by the `Strided` rule, or NaN if the iteration fails.

    Use this when the plain updates x += rhs - operator(x) converge slowly.
    """
    eps, scale = epsilon(rhs.dtype), largest(rhs)
    problem: Any = _Affine(lambda x: x - operator(x), rhs / scale)
    plan = Plan(jnp.full_like(scale, eps**0.8), jnp.full_like(scale, _MAX_RUNS, jnp.int32))
    point = iterate(Strided(), problem, begin(problem, rhs / scale, plan), plan).point
    solved = jnp.max(jnp.abs(point.step), initial=0) <= 100 * eps**0.5
    return jnp.where(solved, scale * point.x, jnp.nan)
