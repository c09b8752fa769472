"""Unit-by-unit iteration."""

from .driver import AbstractUpdateRule
from .problem import AbstractProblem, Point


class Sequential(AbstractUpdateRule):
    """An update rule that updates one unit after another, in index order.

    This is eq. 3.11 of Peterson and Anderson (1987), with asynchronous updates. One step is a sweep
    over all units. Under `Weiss`, a sweep never raises the free energy. A sweep costs O(n²) under
    `Weiss`, and under `TAP` for spins. Otherwise it costs n evaluations of the equations.
    """

    def step(self, problem: AbstractProblem, point: Point, memory: None) -> tuple[Point, None]:
        """Sweep once over the units of `problem` from `point`, and return the next point and None.

        The rule does not use `memory`.
        """
        return problem.evaluate(problem.sweep(point.x)), None
