"""The default update rule for equations without an objective, such as belief propagation."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from .._support.batching import only_if
from .anderson import Anderson
from .driver import AbstractUpdateRule, Plan, Run, iterate, without
from .problem import GAIN, AbstractProblem, Point

_SLACK = 4  # the factor by which the residual may exceed its lowest value


class PlainThenAnderson(AbstractUpdateRule):
    """An update rule that takes undamped steps while they converge fast, and then Anderson steps.

    The memory is a bound on the residual, and undamped steps continue while the residual is below
    it. The history of `Anderson` is twelve times the size of the state, so the Anderson steps have
    a separate loop, which allocates the history only if it runs.
    """

    _starts_blank: ClassVar[bool] = True

    def init(self, point: Point) -> Array:
        """Start with no bound on the residual."""
        return point.residual

    def step(self, problem: AbstractProblem, point: Point, memory: Array) -> tuple[Point, Array]:
        """Take one plain step, and lower the bound."""
        bound = GAIN * jnp.minimum(memory, _SLACK * point.residual)
        return self._carried(problem.evaluate(point.x + point.step)), bound

    def _carried(self, point: Point) -> Point:
        return without(point, "output", "value")

    def _iterate(self, problem: AbstractProblem, blank: Run, plan: Plan) -> Run:
        run = iterate(self, problem, blank, plan, lambda point, bound: point.residual <= bound)
        has_stalled = (run.point.residual > plan.tol) & (run.steps < plan.max_steps)

        def extrapolated() -> Run:
            rest = run._replace(point=blank.point._replace(x=run.point.x))
            rest = iterate(Anderson(), problem, rest, plan)
            return rest._replace(point=self._carried(rest.point))

        return only_if(has_stalled, extrapolated, otherwise=run)
