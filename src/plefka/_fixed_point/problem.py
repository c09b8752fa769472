"""What the loop needs to know about a fixed-point problem."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .gmres import gmres, linearised

GAIN = 0.85  # cheap steps go on while each leaves at most this fraction of the residual


class Point(NamedTuple):
    """One evaluation of the map F whose fixed point is sought, as an update rule sees it.

    Attributes:
        x: The state: local fields in units of T, or under `Bethe` the messages.
        step: F(x) - x, which is the plain, undamped update.
        weight: How much each entry of x matters to the means, or one number for all.
        output: The means.
        value: The free energy G, which is stationary at every fixed point.
        residual: What `solve` compares with `tol`. NaN ends the solve.
        saved: Whatever the problem would rather not compute again. Its content may change.
        change: How far the plain update would move the means, or None under `Bethe`.
    """

    x: Array
    step: Array
    weight: Array
    output: Array
    value: Float[Array, ""]
    residual: Float[Array, ""]
    saved: Any = None
    change: Any = None


class Verdict(NamedTuple):
    """What the tests of a fixed point found."""

    unstable: Bool[Array, ""]
    valid: Bool[Array, ""]
    escape: Array  # a change of the state that leads away from an unstable point


class AbstractProblem(eqx.Module):
    """A map F whose stable fixed points are wanted. J stands for its Jacobian."""

    # Whether the stable fixed points are the minima of `Point.value` over all states x. A problem
    # for which this is true also provides the members that `Conjugate` lists.
    has_objective: ClassVar[bool] = False
    # The update rule that `Automatic` should use, if neither of its own suits the problem.
    own_rule: ClassVar[Any] = None

    @abc.abstractmethod
    def evaluate(self, x: Array) -> Point:
        """Apply F once."""

    @abc.abstractmethod
    def improves(self, old: Point, new: Point) -> Bool[Array, ""]:
        """Whether a safeguarded rule may move from `old` to `new`."""

    @abc.abstractmethod
    def instability(self, point: Point, needed: Array) -> tuple[Bool[Array, ""], Array]:
        """Whether a fixed point is unstable, and a direction that leads away; if `needed`."""

    def sweep(self, x: Array) -> Array:
        """Apply F to one unit after another, each seeing the updates before it.

        By default, for a state that has no such parts, F is applied to all of it at once.
        """
        return x + self.evaluate(x).step

    def newton_step(self, point: Point) -> Array:
        """Return roughly (I - J)⁻¹ step. A problem with an objective bends it downhill."""
        return gmres(linearised(self, point.x), point.step, jnp.linalg.norm(point.step) / 1000)

    def within_validity(self, point: Point, needed: Array) -> Bool[Array, ""]:
        """Whether a fixed point can be believed, as far as the problem can tell; if `needed`."""
        return needed | True

    def examine(self, point: Point, needed: Array) -> Verdict:
        """Run both tests of a fixed point, if `needed`. Override this to share work among them."""
        unstable, direction = self.instability(point, needed)
        return Verdict(unstable & needed, self.within_validity(point, needed), direction)

    def relaxed(self, flag: Array) -> "AbstractProblem | None":
        """Return an easier problem, whose solution is a good start for this one, if there is any.

        Where `flag` is false the result equals this problem, so one loop can solve either.
        """
        return None

    def finished(self, point: Point) -> Point:
        """Return the point with its value, and whatever else a loop has left out to save time."""
        return point

    def lag(self, point: Point, before: Array) -> Any:
        """Return what a lagged step adds to the plain one, given the output of the step before."""
        return 0
