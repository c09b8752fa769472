"""The default solver: cheap steps first, and safeguards where they fail."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._support import device
from .anderson import Anderson
from .damped import Damped
from .driver import (
    AbstractSolver,
    AbstractUpdateRule,
    Outcome,
    Plan,
    Run,
    begin,
    iterate,
    settle,
)
from .problem import AbstractProblem, Point

_SLOWEST, _SLACK = 0.85, 4  # what a cheap step may leave of the residual, and the leeway over that


class Lagged(AbstractUpdateRule):
    """Update all units at once, with TAP's Onsager term on the means of the step before.

    This is approximate message passing (Bolthausen 2014). Under any other free energy it is the
    plain, undamped update. There is no safeguard: at strong coupling it may never settle.
    """

    def init(self, point: Point) -> Array:
        """The means of the step before."""
        return point.output

    def step(self, problem: Any, point: Point, memory: Array) -> tuple[Point, Array]:
        """One evaluation."""
        x, memory = problem.lagged(point, memory, 1)
        return problem.evaluate(x), memory


class _Strides(AbstractUpdateRule):
    """Several lagged steps as one. It gives up, with a NaN residual, once they stop gaining."""

    @property
    def _starts_blank(self) -> bool:  # type: ignore[override]
        # The first stride is then empty, and a length that varies costs round trips to the host.
        return not device.is_accelerator()

    def init(self, point: Point) -> tuple[Array, Array, Array]:
        return point.output, _SLACK * point.residual, jnp.int32(0)

    def step(self, problem: Any, point: Point, memory: Any) -> tuple[Point, Any]:
        before, bound, count = memory
        varies = self._starts_blank and problem.stride > 1
        x, before = problem.lagged(point, before, count if varies else problem.stride)
        new, bound = problem.evaluate(x), _SLOWEST**problem.stride * bound
        before = jnp.where(count, before, new.output) if varies else before
        residual = jnp.where(new.residual <= bound, new.residual, jnp.nan)
        memory = before, jnp.minimum(bound, _SLACK * residual), jnp.int32(problem.stride)
        return new._replace(residual=residual), memory


class Automatic(AbstractSolver):
    """The default: `Lagged` steps where they are cheap, and `Anderson` for what they do not settle.

    Unless the cheap steps end at a stable, valid solution, they are discarded and not counted.
    The result is then `Anderson`'s from the same start, so this converges wherever that does.
    Several cheap steps between two tests of the residual count as one. Under `Unrolled` it is
    `Damped()`.
    """

    _falls_back: ClassVar[bool] = True

    def _run(
        self,
        problem: AbstractProblem,
        at_temperature: Callable[[Array], AbstractProblem],
        x: Array,
        plan: Plan,
    ) -> Outcome:
        if plan.unrolled is not None or not problem.stride:
            rule = Anderson() if plan.unrolled is None else Damped()
            return rule._run(problem, at_temperature, x, plan)
        run = _cheap_steps(problem, x, plan)
        settled = run.point.residual <= plan.tol
        doubtful = ~(settled & problem.is_certain(run.point, settled))
        sound = Outcome(run, doubtful & False, doubtful | True)
        if not self._falls_back:
            return sound._replace(provisional=doubtful)
        return jax.lax.cond(
            doubtful, lambda: settle(Anderson(), problem, x, plan, run), lambda: sound
        )


class FirstTier(Automatic):
    """The same for a caller that can look at the outcome, and so compile the rest on demand."""

    _falls_back: ClassVar[bool] = False


def _cheap_steps(problem: AbstractProblem, x: Array, plan: Plan) -> Run:
    blank = begin(problem, x, plan)
    run = iterate(_Strides(), problem, blank, plan)
    # With no use for these, the compiler drops them from every step.
    return run._replace(
        point=run.point._replace(value=blank.point.value, weight=blank.point.weight)
    )
