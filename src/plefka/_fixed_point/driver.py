"""The loop that every update rule runs in, and the tests of where it stops."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._batching.layout import laid_out
from .._support.arrays import select
from .._support.device import repeat_while
from .implicit import stop_gradient
from .linear import largest
from .problem import AbstractProblem, Point

_MAX_ESCAPES = 4
_KICK = 0.25


class History(eqx.Module):
    """The course of a solve. Entry k holds what step k + 1 reached, and is NaN after the last.

    Attributes:
        residuals: Of shape `(max_steps,)`.
        free_energies: G, in the same shape.
    """

    residuals: Float[Array, " max_steps"]
    free_energies: Float[Array, " max_steps"]


class Plan(eqx.Module):
    """When a loop ends, and what it keeps."""

    tol: Float[Array, ""]
    max_steps: Int[Array, ""]
    recorded: int | None = eqx.field(static=True, default=None)  # the length of the history
    unrolled: int | None = eqx.field(static=True, default=None)  # steps to take whatever `tol` is


class Run(NamedTuple):
    """How far a loop has come."""

    point: Point
    steps: Int[Array, ""]
    history: History | None


class Outcome(NamedTuple):
    """Where a solver ended, and what that point is worth."""

    run: Run
    unstable: Bool[Array, ""]
    valid: Bool[Array, ""]
    provisional: Any = None  # whether a first tier has left the answer to the next


class AbstractSolver(eqx.Module):
    """A way to find a fixed point."""

    @abc.abstractmethod
    def _run(
        self,
        problem: AbstractProblem,
        at_temperature: Callable[[Array], AbstractProblem],
        x: Array,
        plan: Plan,
    ) -> Outcome:
        """Solve `problem` from x. Differentiated only if the plan is unrolled."""


class AbstractUpdateRule(AbstractSolver):
    """A solver that repeats one step until the residual is small. Subclass it and write `step`.

    The loop, the test of stability, the statuses, batching and derivatives come with it. Array
    fields of the subclass can be batched, and under `Unrolled` differentiated.
    """

    # Whether `step` can evaluate the start, from a point with a zero step and an infinite
    # residual. The problem is then compiled once rather than twice.
    _starts_blank: ClassVar[bool] = False
    _can_unroll: ClassVar[bool] = True

    def init(self, point: Point) -> Any:
        """The rule's memory at the first point: any pytree of arrays, and None by default."""
        return None

    @abc.abstractmethod
    def step(self, problem: Any, point: Point, memory: Any) -> tuple[Point, Any]:
        """The next point, and the memory with its shapes and dtypes unchanged.

        `problem.evaluate(x)` gives the `Point` at any state x. To reject a trial, return `point`.
        """

    def _run(
        self,
        problem: AbstractProblem,
        at_temperature: Callable[[Array], AbstractProblem],
        x: Array,
        plan: Plan,
    ) -> Outcome:
        if plan.unrolled is None:
            return settle(self, problem, x, plan)
        run = _unroll(self, problem, x, plan)
        return Outcome(run, *laid_out(judge, *stop_gradient((problem, run.point, plan.tol)))[:2])


def run_solver(solver: AbstractSolver, *arguments: Any) -> Outcome:
    """Solve a problem from x, with the arguments of `AbstractSolver._run`."""
    return solver._run(*arguments)


def judge(problem: AbstractProblem, point: Point, tol: Array) -> tuple[Array, Array, Array]:
    """Whether a point is a saddle, whether it is valid, and the way down from a saddle."""
    settled = point.residual <= tol
    unstable, direction = problem.instability(point, settled)
    return unstable & settled, problem.within_validity(point, settled), direction


def settle(
    rule: AbstractUpdateRule,
    problem: AbstractProblem,
    x: Array,
    plan: Plan,
    shortcut: Run | None = None,
) -> Outcome:
    """Iterate from x to a stable point, unless `shortcut` has ended at a stable and valid one.

    A symmetric start can sit on a saddle, where no rule moves. So a point that proves unstable
    is kicked downhill, and the iteration is taken up again.
    """
    blank = begin(problem, x, plan)

    def attempt(carry: tuple[Outcome, Array, Array, Array]) -> tuple[Outcome, Array, Array, Array]:
        last, start, number, _ = carry  # the shortcut is attempt -1
        done = select(number == 0, blank[1:], last.run[1:])
        run = iterate(rule, problem, Run(blank.point._replace(x=start), *done), plan)
        unstable, valid, direction = judge(problem, run.point, plan.tol)
        escape = unstable & (number < _MAX_ESCAPES) & (run.steps < plan.max_steps)
        kicked = run.point.x + _KICK * direction / largest(direction)
        start, again = select(number < 0, (x, unstable | ~valid), (kicked, escape))
        return Outcome(run, unstable, valid), start, number + 1, again

    first, yes = shortcut or blank, blank.steps == 0
    arrived = first.point.residual <= plan.tol
    carry = (
        Outcome(first, yes, yes),
        jnp.where(arrived, first.point.x, x),
        blank.steps - arrived,
        yes,
    )
    return jax.lax.while_loop(lambda carry: carry[-1], attempt, carry)[0]


def begin(problem: AbstractProblem, x: Array, plan: Plan) -> Run:
    """A run that stands at x, and has yet to evaluate it."""
    shapes = jax.eval_shape(lambda: problem.evaluate(x))
    point = jax.tree.map(lambda like: jnp.zeros_like(x, like.dtype, like.shape), shapes)
    blank = jnp.full_like(x, jnp.nan, shape=(plan.recorded or 0,))
    history = None if plan.recorded is None else History(blank, blank)
    steps = jnp.zeros_like(x, jnp.int32, shape=())
    return Run(point._replace(x=x, residual=point.residual + jnp.inf), steps, history)


def iterate(rule: AbstractUpdateRule, problem: AbstractProblem, run: Run, plan: Plan) -> Run:
    """Take a run on from `begin` until its residual or its count of steps meets the plan's."""
    first = run.steps

    def unfinished(carry: tuple[Run, Any]) -> Array:
        point, steps, _ = carry[0]
        # NaN ends the loop too, so callers must test `residual <= tol` for success.
        return ((point.residual > plan.tol) & (steps < plan.max_steps)) | (steps < first)

    def advance(carry: tuple[Run, Any]) -> tuple[Run, Any]:
        (point, steps, history), memory = carry
        point, memory = _step(rule, problem, point, memory)
        if plan.recorded:
            place, entry = jnp.where(steps < first, plan.recorded, steps), _entry(point)
            history = jax.tree.map(lambda a, b: a.at[place].set(b, mode="drop"), history, entry)
        return Run(point, steps + 1, history), memory

    if rule._starts_blank:
        run = run._replace(steps=first - 1)
    else:
        run = run._replace(point=problem.evaluate(run.point.x))
    return repeat_while(unfinished, advance, (run, rule.init(run.point)))[0]


def _unroll(rule: AbstractUpdateRule, problem: AbstractProblem, x: Array, plan: Plan) -> Run:
    if not rule._can_unroll:
        raise ValueError(
            f"The safeguards of {type(rule).__name__} make choices that have no derivative. Under "
            "Unrolled, use Damped, Lagged, Sequential, Flow or a rule of your own."
        )

    def advance(carry: tuple[Point, Any], _: None) -> tuple[tuple[Point, Any], History | None]:
        point, memory = _step(rule, problem, *carry)
        return (point, memory), None if plan.recorded is None else _entry(point)

    point = problem.evaluate(x)
    (point, _), history = jax.lax.scan(advance, (point, rule.init(point)), length=plan.unrolled)
    return Run(point, plan.max_steps, history)


def _step(rule: AbstractUpdateRule, problem: AbstractProblem, *before: Any) -> tuple[Point, Any]:
    """The rule's step, in the dtypes that it was given."""
    after = rule.step(problem, *before)
    old, new = (jax.tree.map(jnp.shape, x) for x in (before, after))
    if jax.tree.flatten(old) != jax.tree.flatten(new):
        raise ValueError(
            f"{type(rule).__name__}.step must return (point, memory): a Point from "
            "problem.evaluate, and a memory like the one from init, which is None by default. "
            f"It was given the shapes {old}, and returned {new}."
        )
    return jax.tree.map(lambda a, b: jnp.asarray(b, jnp.result_type(a)), before, after)


def _entry(point: Point) -> History:
    return History(point.residual, point.value)
