"""Approximate message passing."""

from jaxtyping import Array

from .driver import AbstractUpdateRule
from .problem import AbstractProblem, Point


class Lagged(AbstractUpdateRule):
    """The update rule of approximate message passing (Bolthausen 2014).

    All units are updated at once, and the Onsager term of `TAP` for spins uses the means of the
    previous step. For any other free energy or units, this is the plain, undamped update. There is
    no safeguard, so at strong coupling it may never converge.
    """

    def init(self, point: Point) -> Array:
        """Return the initial memory, in which the means at `point` act as the previous means."""
        return point.output

    def step(self, problem: AbstractProblem, point: Point, memory: Array) -> tuple[Point, Array]:
        """Take one step of `problem` from `point`, and return the next point and the new memory.

        `memory` holds the means of the previous step. A step evaluates the equations once.
        """
        return problem.evaluate(point.x + point.step + problem.lag(point, memory)), point.output
