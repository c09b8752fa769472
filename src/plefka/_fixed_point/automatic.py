"""The default solver, and its update rule for equations whose solutions minimise an objective."""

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

# These are the lengths of trial steps, as multiples of the search direction.
_FIRST_LENGTH, _LONGEST, _SHORTEST = 0.7, 1.5, 1e-6
# For states of these sizes, `_measure` always computes its sums, because a branch that skips them
# would take long to compile and save little. Smaller states usually come in large batches, where
# the sums take longer.
_MEDIUM_SIZES = range(17, 2**12)


class Automatic(AbstractSolver):
    """The default solver, which starts with cheap steps and changes to safer ones if needed.

    The cheap steps are those of `Lagged`, and continue as long as the residual falls quickly. The
    safer steps use nonlinear conjugate gradients on the free energy, or `Anderson` under `Bethe`.
    If a solve without `init` ends where Plefka's expansion is not valid, the solver starts once
    more from the solution of `Weiss`.

    Under `AdaptiveTAP` this solver is `Anderson()`. Under `Kikuchi` it takes several undamped
    updates between one Anderson extrapolation and the next. With `adjoint=Unrolled()` it is
    `Damped()`.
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
        return settle(problem.default_rule or rule, problem, x, plan, may_restart=plan.is_cold)


class _Line(NamedTuple):
    """The line along which the next trial lies, at `base + length * direction`."""

    base: Array  # the predicted minimum along the last line; it has not been evaluated
    base_step: Array  # the predicted F(x) - x there
    direction: Array
    length: Float[Array, ""]
    slope: Float[Array, ""]  # the inner product of `direction` and `base_step`
    norm: Float[Array, ""]  # the inner product of `base_step` with itself
    # This is the squared norm of the last accepted step, or zero if that was a lagged step.
    best_norm: Float[Array, ""]
    is_lagged: Bool[Array, ""]  # whether lagged steps continue from the trial point


class Conjugate(AbstractUpdateRule):
    """An update rule that takes lagged steps while they converge fast, then conjugate gradients.

    A step evaluates the equations once, because there is no line search. Instead, the secant
    between the base of a line and the trial point on it predicts the minimum along the line, and
    that prediction is the base of the next line. A trial that raises the free energy G is rejected,
    and the next trial is shorter.

    `Point.step` is the direction of steepest descent in the inner product weighted by the variances
    of the units. `Point.change` is approximately the step times those variances, so all the inner
    products can be computed from it. The problem must also provide `rises`, `n_lagged` and
    `lagged_steps`.
    """

    _starts_blank: ClassVar[bool] = True

    def init(self, point: Point) -> _Line:
        """Start with a line of zero length, so that the first trial is the starting point."""
        nowhere, zero = jnp.zeros_like(point.x), jnp.zeros_like(point.residual)
        return _Line(point.x, nowhere, nowhere, zero, zero, zero, zero, is_lagged=zero > 0)

    def step(self, problem: Any, point: Point, memory: _Line) -> tuple[Point, _Line]:
        """Evaluate one trial, and choose the next line."""
        line, is_first = memory, point.residual == jnp.inf
        x, before = line.base + line.length * line.direction, point.output
        if problem.n_lagged:
            count = times_to_run(line.is_lagged) * (problem.n_lagged - 1)
            ahead, before = problem.lagged_steps(point, x, count)
            x = jnp.where(line.is_lagged, ahead, x)
        trial = problem.evaluate(x := once(x))
        was_lagged = is_first | line.is_lagged
        gains = trial.residual < GAIN**problem.n_lagged * point.residual
        is_lagged = was_lagged & gains & (problem.n_lagged > 0)
        slope, overlap, norm, *rises = _measure(problem, point, trial, line, needed=~is_lagged)
        descends = (jnp.maximum(*rises) <= 0) & (trial.residual < jnp.inf)
        # Lagged steps that do not converge may be chaotic, and rounding errors would then decide
        # which minimum is found. So they are kept only if they clearly shrank the residual.
        has_shrunk = is_lagged | (trial.residual < point.residual / 2)
        is_accepted = is_first | jnp.where(line.is_lagged, has_shrunk, descends)

        # `reach` locates the predicted minimum along the line: 0 is the base, and 1 is the trial.
        has_slope, is_convex = ~was_lagged & (line.norm > 0), line.slope > slope
        reach = jnp.where(is_convex, jnp.clip(line.slope / (line.slope - slope), 0.05, 3), 2)
        reach = jnp.where(has_slope, reach, 1)
        length = jnp.where(
            is_accepted,
            jnp.clip(reach * line.length, _SHORTEST, _LONGEST),
            jnp.minimum(reach, 0.5) * line.length,
        )
        length = jnp.where(was_lagged, jnp.where(is_lagged, 1, _FIRST_LENGTH), length)

        # This is the Polak-Ribière momentum. The inner products at the new base are interpolated.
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
    """Return three inner products of the trial's step, followed by the two sums of `rises`.

    The inner products are with the search direction, with the step at the base, and with itself. If
    `needed` is false, the results may be zeros.
    """

    def compute() -> list[Array]:
        products = (y * trial.change for y in (line.direction, line.base_step, trial.step))
        # `together` computes the logarithms in the entropy first. Inside the sums, they would not
        # be vectorised.
        return list(sums(*products, *together(*problem.rises(point, trial))))

    if trial.x.size in _MEDIUM_SIZES:
        return compute()
    return only_if(needed, compute, otherwise=5 * [jnp.zeros_like(trial.residual)])
