"""Safeguarded Anderson acceleration."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arrays import epsilon, inner, matmul, select
from .._checks import check_count
from .._linalg import lapack
from .driver import AbstractUpdateRule, iterate
from .problem import AbstractProblem, Point


class _History(NamedTuple):
    moves: Float[Array, "history size"]  # differences of x, newest first; zero where unused
    changes: Float[Array, "history size"]  # the matching differences of F(x) - x
    mixing: Float[Array, ""]  # the length of the plain step


class Anderson(AbstractUpdateRule):
    """Extrapolate from the last `history` steps, and keep only moves that lower the free energy.

    The default solver; a step costs one evaluation. A rejected move clears the history, and a
    rejected plain step is halved, so it converges wherever some damping would.
    """

    history: int = eqx.field(static=True)

    def __init__(self, history: int = 6) -> None:
        self.history = check_count(history, "history")

    def _init(self, point: Point) -> _History:
        empty = jnp.zeros_like(point.x, shape=(self.history, point.x.size))
        return _History(empty, empty, jnp.full_like(point.residual, 0.8))

    def _step(
        self, problem: AbstractProblem, point: Point, memory: _History
    ) -> tuple[Point, _History]:
        move = _extrapolate(point, memory)
        trial = problem.evaluate(point.x + move)
        extended = _History(
            _push(memory.moves, move),
            _push(memory.changes, trial.step - point.step),
            jnp.minimum(1.1 * memory.mixing, 1),
        )
        was_plain = jnp.all(memory.moves[0] == 0)
        mixing = jnp.where(was_plain, memory.mixing / 2, memory.mixing)
        cleared = self._init(point)._replace(mixing=mixing)
        return select(problem.improves(point, trial), (trial, extended), (point, cleared))

    def _head_start(
        self, problem: AbstractProblem, x: Array, tol: Array, max_steps: Array
    ) -> tuple[Array, Array]:
        """Solve one surrogate after another, for as long as each cuts the true residual."""
        if problem.is_cheap:
            return plain_steps(problem, x, tol, max_steps)
        if problem.surrogate(x) is None:
            return super()._head_start(problem, x, tol, max_steps)

        def refresh(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            x, steps, previous, _ = carry
            cheap = problem.surrogate(x)
            assert cheap is not None
            residual = cheap.evaluate(x).residual
            goal = jnp.maximum(residual / 50, tol / 2)
            point, steps = iterate(self, cheap, x, steps, goal, max_steps // 2)
            return point.x, steps, residual, (goal > tol / 2) & (residual < previous / 3)

        zero = jnp.zeros_like(max_steps)
        start: tuple[Array, ...] = (x, zero, jnp.full_like(tol, jnp.inf), zero == 0)
        x, steps, _, _ = jax.lax.while_loop(lambda carry: carry[-1], refresh, start)
        return x, steps


def plain_steps(
    problem: AbstractProblem, x: Array, tol: Array, max_steps: Array
) -> tuple[Array, Array]:
    """Undamped steps, for as long as they cut the residual by a quarter each on average."""

    def advance(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        x, steps, _, bound = carry
        point = problem.evaluate(x)
        bound = jnp.where(steps == 0, 2 * point.residual, 0.75 * bound)
        onward = (point.residual > tol) & (point.residual <= bound) & (steps < max_steps)
        return jnp.where(onward, x + point.step, x), steps + onward, onward, bound

    zero = jnp.zeros_like(max_steps)
    start: tuple[Array, ...] = (x, zero, zero == 0, tol)
    x, steps, _, _ = jax.lax.while_loop(lambda carry: carry[2], advance, start)
    return x, steps


def _push(rows: Array, newest: Array) -> Array:
    return jnp.concatenate([newest.ravel()[None], rows[:-1]])


def _extrapolate(point: Point, memory: _History) -> Array:
    """The plain step from the mixture of past points that has the least weighted residual."""
    weight, step = point.weight.ravel(), point.step.ravel()
    basis = memory.changes * weight[None]
    norms = jnp.linalg.norm(basis, axis=1)
    norms = jnp.where(norms > 0, norms, 1)
    basis = basis / norms[:, None]
    ridge = 100 * epsilon(step.dtype) * jnp.eye(len(basis), dtype=step.dtype)
    gram, overlaps = matmul(basis, basis.T) + ridge, matmul(basis, weight * step)
    mixture = lapack(lambda a, b: jnp.linalg.solve(a, b), gram, overlaps) / norms
    plain = memory.mixing * (step - matmul(mixture, memory.changes))
    leap = -matmul(mixture, memory.moves)
    # Extrapolation heads for saddles as readily as for minima; then the way on is backwards.
    uphill = inner(weight**2 * step, plain + leap) < 0
    return jnp.where(uphill, -plain - leap, plain + leap).reshape(point.x.shape)
