"""The loop that every update rule runs in."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .linear import largest
from .problem import AbstractProblem, Point

_MAX_ESCAPES = 4
_KICK = 0.25


class Outcome(NamedTuple):
    """Where the loop ended."""

    point: Point
    steps: Int[Array, ""]
    unstable: Bool[Array, ""]


class AbstractSolver(eqx.Module):
    """A way to find a fixed point."""

    @abc.abstractmethod
    def _run(
        self,
        problem: AbstractProblem,
        at_temperature: Callable[[Array], AbstractProblem],
        x: Array,
        tol: Float[Array, ""],
        max_steps: Int[Array, ""],
    ) -> Outcome:
        """Solve `problem` from x. Never differentiated: see `implicit.py`."""


class AbstractUpdateRule(AbstractSolver):
    """A solver that repeats one step until the residual is small."""

    def _init(self, point: Point) -> Any:
        """The rule's own memory."""
        return None

    @abc.abstractmethod
    def _step(self, problem: AbstractProblem, point: Point, memory: Any) -> tuple[Point, Any]:
        """The next point, which may be the same one if a trial was rejected."""

    def _head_start(
        self, problem: AbstractProblem, x: Array, tol: Array, max_steps: Array
    ) -> tuple[Array, Array]:
        """A better start than x, and the steps that it took."""
        return x, jnp.zeros_like(max_steps)

    def _run(
        self,
        problem: AbstractProblem,
        at_temperature: Callable[[Array], AbstractProblem],
        x: Array,
        tol: Float[Array, ""],
        max_steps: Int[Array, ""],
    ) -> Outcome:
        # A symmetric start can sit on a saddle, where no rule moves. So a point that proves
        # unstable is kicked downhill, and the iteration is taken up again.
        def attempt(carry: tuple[Outcome, Array, Array]) -> tuple[Outcome, Array, Array]:
            last, start, attempts = carry
            point, steps = iterate(self, problem, start, last.steps, tol, max_steps)
            unstable, direction = problem.instability(point)
            unstable &= point.residual <= tol
            kick = _KICK * direction / largest(direction)
            return Outcome(point, steps, unstable), point.x + kick, attempts + 1

        def again(carry: tuple[Outcome, Array, Array]) -> Array:
            last, _, attempts = carry
            escape = last.unstable & (attempts <= _MAX_ESCAPES) & (last.steps < max_steps)
            return (attempts == 0) | escape

        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: problem.evaluate(x)))
        x, steps = self._head_start(problem, x, tol, max_steps)
        zero = jnp.zeros_like(steps)
        return jax.lax.while_loop(again, attempt, (Outcome(blank, steps, zero > 0), x, zero))[0]


def iterate(
    rule: AbstractUpdateRule,
    problem: AbstractProblem,
    x: Array,
    steps: Array,
    tol: Array,
    max_steps: Array,
) -> tuple[Point, Array]:
    """Step from x until the residual meets `tol`, or the count `steps` reaches `max_steps`."""

    def unfinished(carry: tuple[Point, Any, Array]) -> Array:
        point, _, steps = carry
        # NaN ends the loop too, so callers must test `residual <= tol` for success.
        return (point.residual > tol) & (steps < max_steps)

    def advance(carry: tuple[Point, Any, Array]) -> tuple[Point, Any, Array]:
        point, memory, steps = carry
        return *rule._step(problem, point, memory), steps + 1

    point = problem.evaluate(x)
    point, _, steps = jax.lax.while_loop(unfinished, advance, (point, rule._init(point), steps))
    return point, steps
