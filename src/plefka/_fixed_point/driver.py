"""The loop that runs every update rule, and tests the final point for stability and validity."""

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
    """The residual and the free energy at each step of a solve.

    Entry k holds the value after step k + 1. Entries after the last step are NaN.

    Attributes:
        residuals: The residuals, with shape `(max_steps,)`.
        free_energies: The values of the free energy G, with shape `(max_steps,)`.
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
    """The options of a solver loop: when it stops, and what it records."""

    tol: Float[Array, ""]
    max_steps: Int[Array, ""]
    # This is true if the user gave no starting point, in which case the solver may restart.
    is_cold: Any = False
    recorded: int | None = eqx.field(static=True, default=None)  # the length of the history
    # If this is set, the loop takes exactly this many steps, regardless of `tol`.
    unrolled: int | None = eqx.field(static=True, default=None)


class Run(NamedTuple):
    """The state of a solver loop: its current point, step count and history."""

    point: Point
    steps: Int[Array, ""]
    history: History | None


class Outcome(NamedTuple):
    """The final point of a solver, with the results of the stability and validity tests."""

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
        """Build an outcome from a finished run and the results of its tests."""
        point, steps, history = run
        return cls(
            point.x, point.output, point.value, point.residual, steps, history, unstable, valid
        )


class AbstractSolver(eqx.Module):
    """The base class of all methods that find a fixed point."""

    @abc.abstractmethod
    def _run(
        self,
        problem: AbstractProblem,
        at_temperature: Callable[[Array], AbstractProblem],
        x: Array,
        plan: Plan,
    ) -> Outcome:
        """Solve `problem` starting from x. This is differentiated only if the plan is unrolled."""


class AbstractUpdateRule(AbstractSolver):
    """The base class of solvers that repeat one step until the residual is small.

    To define a custom solver, subclass it and implement `step`. Also implement `init` if the rule
    keeps a memory between steps. The base class provides the loop, the stability test, status
    codes, batching and derivatives. Array attributes of the subclass can be batched with `vmap`,
    and differentiated under `Unrolled`.

    Examples:
        This rule adds momentum to a damped update. Its memory is the previous move.

        >>> class Momentum(pf.AbstractUpdateRule):
        ...     def init(self, point):
        ...         return jnp.zeros_like(point.x)
        ...
        ...     def step(self, problem, point, memory):
        ...         move = 0.5 * point.step + 0.3 * memory
        ...         return problem.evaluate(point.x + move), move
        >>> model = pf.Ising([[0.0, 0.2], [0.2, 0.0]], [0.5, 0.0])
        >>> solution = pf.solve(model, solver=Momentum())
        >>> print(solution.converged, f"{solution.means[1]:.2f}")
        True 0.09
    """

    # This is true if `step` can evaluate the starting point itself, when it is given a placeholder
    # point with a zero step and an infinite residual. The problem's `evaluate` is then compiled
    # once instead of twice.
    _starts_blank: ClassVar[bool] = False
    _can_unroll: ClassVar[bool] = True

    def init(self, point: Point) -> Any:
        """Return the rule's initial memory.

        Args:
            point: The `Point` at which the iteration starts.

        Returns:
            Any pytree of arrays, which is passed to the first call of `step`. The default is None.
        """
        return None

    @abc.abstractmethod
    def step(self, problem: Any, point: Point, memory: Any) -> tuple[Point, Any]:
        """Take one step of the iteration.

        Args:
            problem: The equations to solve. `problem.evaluate(x)` returns the `Point` at any state
                `x`.
            point: The current `Point`.
            memory: The memory returned by the previous step, or by `init` for the first step.

        Returns:
            A pair of the next point and the new memory. The memory must keep its structure, shapes
                and dtypes. To reject a trial step, return `point` as the next point.
        """

    def _carried(self, point: Point) -> Point:
        """Return the point with None for each part that the next step does not read."""
        return point

    def _iterate(self, problem: AbstractProblem, blank: Run, plan: Plan) -> Run:
        """Take steps from an unevaluated starting point until the plan says to stop."""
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

    result: Outcome  # the best outcome so far
    start: Array  # the state from which the next run starts
    steps: Int[Array, ""]
    history: History | None
    escapes: Int[Array, ""]  # the number of saddle points escaped in this stage
    stage: Int[Array, ""]


# `settle` solves the problem, then if necessary the relaxed problem, and then the problem a second
# time. A stage ends at a stable point, or when it runs out of steps or escapes. Most solves go
# straight from _FIRST to _DONE.
_FIRST, _RELAXED, _SECOND, _DONE = np.arange(4, dtype=np.int32)


def settle(
    rule: AbstractUpdateRule,
    problem: AbstractProblem,
    x: Array,
    plan: Plan,
    *,
    may_restart: Any = False,
) -> Outcome:
    """Run the rule from x and test the final point. At a saddle point, perturb it and run again.

    If `may_restart` is true and the approximation is not valid at the final point, solve the
    relaxed problem and start once more from its solution. The second result replaces the first only
    if it is stable and valid. All runs share one loop, so the rule and the tests are compiled once.
    """
    blank = begin(problem, x, plan)

    def attempt(state: _Attempts) -> _Attempts:
        stage = state.stage
        relaxed = None if may_restart is False else problem.relaxed(stage == _RELAXED)
        current = problem if relaxed is None else relaxed
        # In a batch, finished members go through the loop until all have finished. Starting them at
        # NaN ends their runs at once.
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
    """Return a run that starts at x, which is not yet evaluated. Only `evaluate` is required."""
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
    """Continue a run from `begin` until the plan says to stop, or until `goes_on` is false."""
    first = run.steps

    def unfinished(carry: tuple[Run, Any]) -> Array:
        (point, steps, _), memory = carry
        # NaN ends the loop too, so callers must test `residual <= tol` for success.
        # An infinite residual marks an unevaluated point, which needs a step even if `tol` is
        # infinite.
        falls_short = (point.residual > plan.tol) | (point.residual == jnp.inf)
        return falls_short & (steps < plan.max_steps) & goes_on(point, memory)

    def advance(carry: tuple[Run, Any]) -> tuple[Run, Any]:
        (point, steps, history), memory = carry
        point, memory = _step(rule, problem, point, memory)
        if plan.recorded:
            # The evaluation of the starting point gets an index out of range, and so is not
            # recorded.
            place = jnp.where(steps < first, plan.recorded, steps)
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
            f"The safeguards of {type(rule).__name__} accept or reject each step, and that choice "
            "has no derivative. With Unrolled, use Damped, Lagged, Sequential, Flow or a custom "
            "update rule."
        )

    def advance(carry: tuple[Point, Any], _: None) -> tuple[tuple[Point, Any], History | None]:
        point, memory = _step(rule, problem, *carry)
        return (point, memory), None if plan.recorded is None else _entry(point)

    point = problem.evaluate(x)
    (point, _), history = jax.lax.scan(advance, (point, rule.init(point)), length=plan.unrolled)
    return Run(point, plan.max_steps, history)


def _step(rule: AbstractUpdateRule, problem: AbstractProblem, *before: Any) -> tuple[Point, Any]:
    """Call the rule's `step`, check the shapes of its result, and restore the original dtypes."""
    after = rule.step(problem, *before)
    old, new = (jax.tree.map(jnp.shape, x) for x in (before, after))
    if jax.tree.flatten(old) != jax.tree.flatten(new):
        raise ValueError(
            f"{type(rule).__name__}.step must return (point, memory). The point must come from "
            "problem.evaluate, and the memory must have the same structure and shapes as the "
            "result of init, which is None by default. "
            f"It was given the shapes {old}, and returned {new}."
        )
    return jax.tree.map(lambda a, b: jnp.asarray(b, jnp.result_type(a)), before, after)


def without(point: Point, *names: str) -> Point:
    """Return the point with the named parts set to None, so that a loop need not carry them."""
    return point._replace(**dict.fromkeys(names))  # type: ignore[arg-type]


def _entry(point: Point) -> History:
    return History(point.residual, point.value)
