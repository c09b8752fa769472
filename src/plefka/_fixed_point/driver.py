"""The loop that every update rule runs in."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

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

    # Whether `_step` can evaluate the start, from a point with a zero step and an infinite
    # residual. The problem is then compiled once rather than twice.
    _starts_blank: ClassVar[bool] = False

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

        blank = _blank(problem, x)
        x, steps = self._head_start(problem, x, tol, max_steps)
        zero = jnp.zeros_like(steps)
        return jax.lax.while_loop(again, attempt, (Outcome(blank, steps, zero > 0), x, zero))[0]


def _blank(problem: AbstractProblem, x: Array) -> Point:
    shapes = jax.eval_shape(lambda: problem.evaluate(x))
    blank = jax.tree.map(lambda like: jnp.zeros_like(x, like.dtype, like.shape), shapes)
    return blank._replace(x=x, residual=blank.residual + jnp.inf)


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
        return ((point.residual > tol) & (steps < max_steps)) | (steps < first)

    def advance(carry: tuple[Point, Any, Array]) -> tuple[Point, Any, Array]:
        point, memory, steps = carry
        return *rule._step(problem, point, memory), steps + 1

    # A cheap problem has mostly been solved by its head start, and then takes no step here.
    first, blank = steps, rule._starts_blank and not problem.is_cheap
    point, steps = (_blank(problem, x), steps - 1) if blank else (problem.evaluate(x), steps)
    point, _, steps = jax.lax.while_loop(unfinished, advance, (point, rule._init(point), steps))
    return point, steps
