"""The loop that every update rule runs in, and the tests of where it stops."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._support.arrays import select
from .._support.batching import in_chunks, repeat_while
from .._support.summary import batch_of, span, summary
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

    @summary
    def __repr__(self) -> str:
        steps = np.sum(~np.isnan(self.residuals), axis=-1, keepdims=True)
        is_last = np.arange(1, self.residuals.shape[-1] + 1) == steps
        residual, value = (np.asarray(x)[is_last] for x in (self.residuals, self.free_energies))
        return (
            f"{batch_of(steps.shape[:-1])}{span(steps)} steps; last residual {span(residual)}, "
            f"last free energy {span(value)}"
        )


class Plan(eqx.Module):
    """When a loop ends, and what it keeps."""

    tol: Float[Array, ""]
    max_steps: Int[Array, ""]
    is_cold: Any = False  # whether the user gave no start, so that the solver may try another
    recorded: int | None = eqx.field(static=True, default=None)  # the length of the history
    unrolled: int | None = eqx.field(static=True, default=None)  # steps to take whatever `tol` is


class Run(NamedTuple):
    """How far a loop has come."""

    point: Point
    steps: Int[Array, ""]
    history: History | None


class Outcome(NamedTuple):
    """Where a solver ended, and what the tests of that point found."""

    x: Array
    output: Array
    value: Float[Array, ""]
    residual: Float[Array, ""]
    steps: Int[Array, ""]
    history: History | None
    unstable: Bool[Array, ""]
    valid: Bool[Array, ""]

    @classmethod
    def of(cls, run: Run, *, unstable: Array, valid: Array) -> "Outcome":
        """Keep what callers need of a finished run."""
        point, steps, history = run
        return cls(
            point.x, point.output, point.value, point.residual, steps, history, unstable, valid
        )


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

    def _carried(self, point: Point) -> Point:
        """Return the point with None for each part that the next step does not read."""
        return point

    def _iterate(self, problem: AbstractProblem, blank: Run, plan: Plan) -> Run:
        """Take steps from a start that has not been evaluated, until the plan is met."""
        return iterate(self, problem, blank, plan)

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
        frozen, point = stop_gradient((problem, run.point))
        verdict = in_chunks(frozen.examine, point, point.residual <= plan.tol)
        return Outcome.of(run, unstable=verdict.unstable, valid=verdict.valid)


class _Attempts(NamedTuple):
    """The state of `settle` between two runs of the rule."""

    result: Outcome  # what to return if no later run does better
    start: Array  # the state from which the next run starts
    steps: Int[Array, ""]
    history: History | None
    escapes: Int[Array, ""]  # how many saddles this stage has left
    stage: Int[Array, ""]


# A stage ends at a stable point, or when it gives up. Most solves go from the first to the last.
_FIRST, _RELAXED, _SECOND, _DONE = np.arange(4, dtype=np.int32)


def settle(
    rule: AbstractUpdateRule,
    problem: AbstractProblem,
    x: Array,
    plan: Plan,
    *,
    may_restart: Any = False,
) -> Outcome:
    """Run the rule from x, test where it stops, and push it off any saddle to run again.

    If it `may_restart` and stops outside validity, it solves the relaxed problem and starts once
    more from that solution. The second result replaces the first only if it is stable and valid.
    Every run goes through the same loop, so the rule and the tests are compiled once.
    """
    blank = begin(problem, x, plan)

    def attempt(state: _Attempts) -> _Attempts:
        stage = state.stage
        relaxed = None if may_restart is False else problem.relaxed(stage == _RELAXED)
        current = problem if relaxed is None else relaxed
        # In a batch, a member that is done waits for the others. NaN ends its run at once.
        start = jnp.where(stage == _DONE, jnp.nan, state.start)
        run = Run(blank.point._replace(x=start), state.steps, state.history)
        run = rule._iterate(current, run, plan)
        run = run._replace(point=current.finished(run.point))
        settled, has_steps = run.point.residual <= plan.tol, run.steps < plan.max_steps
        unstable, valid, direction = current.examine(run.point, settled)

        escapes = unstable & (state.escapes < _MAX_ESCAPES) & has_steps
        is_stable = settled & ~unstable
        restarts = (relaxed is not None) & may_restart & is_stable & ~valid & has_steps
        next_stage = jnp.where((stage == _FIRST) & ~restarts, _DONE, stage + 1)
        is_better = (stage == _FIRST) | ((stage == _SECOND) & is_stable & valid)
        return _Attempts(
            result=select(is_better, Outcome.of(run, unstable=unstable, valid=valid), state.result),
            start=run.point.x + jnp.where(escapes, _KICK * direction / largest(direction), 0),
            steps=run.steps,
            history=run.history,
            escapes=jnp.where(escapes, state.escapes + 1, 0),
            stage=jnp.where(escapes, stage, next_stage),
        )

    zero = blank.steps
    nothing = Outcome.of(blank, unstable=zero > 0, valid=zero > 0)
    first = _Attempts(nothing, x, zero, blank.history, escapes=zero, stage=zero + _FIRST)
    return repeat_while(lambda state: state.stage != _DONE, attempt, first, is_long=True).result


def begin(problem: Any, x: Array, plan: Plan) -> Run:
    """Return a run that stands at x, and has yet to evaluate it. It needs only `evaluate`."""
    shapes = jax.eval_shape(lambda: problem.evaluate(x))
    point = jax.tree.map(lambda like: jnp.zeros_like(x, like.dtype, like.shape), shapes)
    blank = jnp.full_like(x, jnp.nan, shape=(plan.recorded or 0,))
    history = None if plan.recorded is None else History(blank, blank)
    steps = jnp.zeros_like(x, jnp.int32, shape=())
    return Run(point._replace(x=x, residual=point.residual + jnp.inf), steps, history)


def iterate(
    rule: AbstractUpdateRule,
    problem: AbstractProblem,
    run: Run,
    plan: Plan,
    goes_on: Callable[[Point, Any], Any] = lambda point, memory: True,
) -> Run:
    """Take a run on from `begin` until it meets the plan, or `goes_on` is false."""
    first = run.steps

    def unfinished(carry: tuple[Run, Any]) -> Array:
        (point, steps, _), memory = carry
        # NaN ends the loop too, so callers must test `residual <= tol` for success.
        falls_short = (point.residual > plan.tol) | (point.residual == jnp.inf)  # whatever `tol` is
        return falls_short & (steps < plan.max_steps) & goes_on(point, memory)

    def advance(carry: tuple[Run, Any]) -> tuple[Run, Any]:
        (point, steps, history), memory = carry
        point, memory = _step(rule, problem, point, memory)
        if plan.recorded:
            place = jnp.where(steps < first, plan.recorded, steps)  # the start is not recorded
            entry = _entry(problem.finished(point))
            history = jax.tree.map(lambda a, b: a.at[place].set(b, mode="drop"), history, entry)
        return Run(point, steps + 1, history), memory

    if rule._starts_blank:
        run = run._replace(steps=first - 1)
    else:
        run = run._replace(point=problem.evaluate(run.point.x))
    carry = run._replace(point=rule._carried(run.point)), rule.init(run.point)
    return repeat_while(unfinished, advance, carry)[0]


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


def without(point: Point, *names: str) -> Point:
    """Return the point with None for these parts, so that a loop need not carry them."""
    return point._replace(**dict.fromkeys(names))  # type: ignore[arg-type]


def _entry(point: Point) -> History:
    return History(point.residual, point.value)
