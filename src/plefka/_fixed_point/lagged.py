"""Approximate message passing."""

from jaxtyping import Array

from .driver import AbstractUpdateRule
from .problem import AbstractProblem, Point


class Lagged(AbstractUpdateRule):
    """Update all units at once, with TAP's Onsager term on the means of the step before.

    This is approximate message passing (Bolthausen 2014). Under any other free energy it is the
    plain, undamped update. There is no safeguard: at strong coupling it may never settle.
    """

    def init(self, point: Point) -> Array:
        """Start with the point's own means in place of those of the step before."""
        return point.output

    def step(self, problem: AbstractProblem, point: Point, memory: Array) -> tuple[Point, Array]:
        """Take one lagged step, at the cost of one evaluation."""
        return problem.evaluate(point.x + point.step + problem.lag(point, memory)), point.output
