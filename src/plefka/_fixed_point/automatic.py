"""The default solver, and its update rule for equations whose solutions minimise G."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._support.arrays import once, select, sums, together
from .._support.batching import only_if, times_to_run
from .damped import Damped
from .driver import AbstractSolver, AbstractUpdateRule, Outcome, Plan, settle, without
from .plain import PlainThenAnderson
from .problem import GAIN, AbstractProblem, Point

_FIRST_LENGTH, _LONGEST, _SHORTEST = 0.7, 1.5, 1e-6  # of a trial, in units of the direction
# The sizes of a state whose sums are never skipped, since the branch would take long to compile
# and save little. Smaller states come in wide batches, where the sums take longer.
_MIDDLING = range(17, 2**12)


class Automatic(AbstractSolver):
    """The default solver: cheap steps while they gain quickly, and then safeguarded ones.

    The cheap steps are those of `Lagged`. The safeguarded steps are nonlinear conjugate gradients
    on the free energy, or under `Bethe` those of `Anderson`. If a solve without `init` stops
    outside the validity of Plefka's expansion, it starts once more from the solution under `Weiss`.
    Under `AdaptiveTAP` this solver is `Anderson()`, and under `Unrolled` it is `Damped()`.
    """

    def _run(
        self,
        problem: AbstractProblem,
        at_temperature: Callable[[Array], AbstractProblem],
        x: Array,
        plan: Plan,
    ) -> Outcome:
        if plan.unrolled is not None:
            return Damped()._run(problem, at_temperature, x, plan)
        rule = Conjugate() if problem.has_objective else PlainThenAnderson()
        return settle(problem.own_rule or rule, problem, x, plan, may_restart=plan.is_cold)


class _Line(NamedTuple):
    """The line along which the next trial lies, at `base + length * direction`."""

    base: Array  # the predicted minimum along the last line; it has not been evaluated
    base_step: Array  # the predicted F(x) - x there
    direction: Array
    length: Float[Array, ""]
    slope: Float[Array, ""]  # the inner product of `direction` and `base_step`
    norm: Float[Array, ""]  # the inner product of `base_step` with itself
    best_norm: Float[Array, ""]  # the same for the last accepted step; zero if that was lagged
    is_lagged: Bool[Array, ""]  # whether lagged steps carry on from the trial


class Conjugate(AbstractUpdateRule):
    """Take lagged steps while they gain quickly, and conjugate-gradient steps from then on.

    A step costs one evaluation, as it needs no line search: the secant between the base of a line
    and the trial on it predicts the minimum along the line, and that prediction is the base of the
    next line. A trial that raises G is rejected, and the next one is shorter.

    The direction of steepest descent is `Point.step`, in the inner product that the units'
    variances define. `Point.change` is close to the step times those variances, so it gives all
    the inner products. The problem also provides `rises`, `stride` and `lagged_steps`.
    """

    _starts_blank: ClassVar[bool] = True

    def init(self, point: Point) -> _Line:
        """Start with a line of no length, so that the first trial is the starting point."""
        nowhere, zero = jnp.zeros_like(point.x), jnp.zeros_like(point.residual)
        return _Line(point.x, nowhere, nowhere, zero, zero, zero, zero, is_lagged=zero > 0)

    def step(self, problem: Any, point: Point, memory: _Line) -> tuple[Point, _Line]:
        """Evaluate one trial, and choose the next line."""
        line, is_first = memory, point.residual == jnp.inf
        x, before = line.base + line.length * line.direction, point.output
        if problem.stride:
            count = times_to_run(line.is_lagged) * (problem.stride - 1)
            ahead, before = problem.lagged_steps(point, x, count)
            x = jnp.where(line.is_lagged, ahead, x)
        trial = problem.evaluate(x := once(x))
        was_lagged = is_first | line.is_lagged
        gains = trial.residual < GAIN**problem.stride * point.residual
        is_lagged = was_lagged & gains & (problem.stride > 0)
        slope, overlap, norm, *rises = _measure(problem, point, trial, line, needed=~is_lagged)
        descends = (jnp.maximum(*rises) <= 0) & (trial.residual < jnp.inf)
        # Lagged steps that fail may be chaotic, and then rounding would choose the minimum.
        has_shrunk = is_lagged | (trial.residual < point.residual / 2)
        is_accepted = is_first | jnp.where(line.is_lagged, has_shrunk, descends)

        # The minimum along the line is predicted at this multiple of the way to the trial.
        has_slope, is_convex = ~was_lagged & (line.norm > 0), line.slope > slope
        reach = jnp.where(is_convex, jnp.clip(line.slope / (line.slope - slope), 0.05, 3), 2)
        reach = jnp.where(has_slope, reach, 1)
        length = jnp.where(
            is_accepted,
            jnp.clip(reach * line.length, _SHORTEST, _LONGEST),
            jnp.minimum(reach, 0.5) * line.length,
        )
        length = jnp.where(was_lagged, jnp.where(is_lagged, 1, _FIRST_LENGTH), length)

        # Polak and Ribière's momentum, with the new base's inner products found by interpolation.
        with_base = line.norm + reach * (overlap - line.norm)
        new_norm = with_base + reach * (overlap + reach * (norm - overlap) - with_base)
        has_momentum = is_accepted & has_slope & is_convex
        momentum = jnp.where(has_momentum, jnp.clip((new_norm - with_base) / line.norm, 0, 2), 0)
        new_slope = new_norm + momentum * (line.slope + reach * (slope - line.slope))
        new_norm, new_slope = select(is_accepted, (new_norm, new_slope), 2 * (line.best_norm,))
        best_norm = jnp.where(is_accepted, jnp.where(is_lagged, 0, norm), line.best_norm)

        is_accepted, is_lagged, reach, momentum, length, slope, norm, best_norm = together(
            is_accepted, is_lagged, reach, momentum, length, new_slope, new_norm, best_norm
        )
        base = jnp.where(is_accepted, line.base + reach * (x - line.base), point.x)
        base_step = line.base_step + reach * (trial.step - line.base_step)
        base_step = jnp.where(is_accepted, base_step, point.step)
        lag = jnp.where(is_lagged & ~is_first, problem.lag(trial, before), 0)
        direction = base_step + momentum * line.direction + lag
        best = select(is_accepted, self._carried(trial), point)
        return best, _Line(base, base_step, direction, length, slope, norm, best_norm, is_lagged)

    def _carried(self, point: Point) -> Point:
        return without(point, "weight", "value", "change")


def _measure(problem: Any, point: Point, trial: Point, line: _Line, *, needed: Array) -> list:
    """Return the trial's inner products with the direction, the base and itself, then `rises`.

    Unless they are `needed`, zeros may stand in for them.
    """

    def compute() -> list[Array]:
        products = (y * trial.change for y in (line.direction, line.base_step, trial.step))
        # Computed inside the sums, the entropy's logarithms would not be vectorised.
        return list(sums(*products, *together(*problem.rises(point, trial))))

    if trial.x.size in _MIDDLING:
        return compute()
    return only_if(needed, compute, otherwise=5 * [jnp.zeros_like(trial.residual)])
