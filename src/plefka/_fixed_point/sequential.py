"""Unit-by-unit iteration."""

from .driver import AbstractUpdateRule
from .problem import AbstractProblem, Point


class Sequential(AbstractUpdateRule):
    """Update one unit after another: eq. 3.11 of Peterson and Anderson, asynchronously.

    A step is one sweep in index order. Under `Weiss` no sweep raises the free energy. A sweep
    costs O(n²) under `Weiss` and `TAP`, and n gradients under any other free energy.
    """

    def step(self, problem: AbstractProblem, point: Point, memory: None) -> tuple[Point, None]:
        return problem.evaluate(problem.sweep(point.x)), None
