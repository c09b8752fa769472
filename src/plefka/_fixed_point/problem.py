"""The interface between a fixed-point problem and the loop that solves it."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .gmres import gmres, linearised

# Cheap steps continue as long as each shrinks the residual to at most this fraction of its size.
GAIN = 0.85


class Point(NamedTuple):
    """One evaluation of the map F in the equation x = F(x), as passed to an update rule.

    Attributes:
        x: The solver's state. For most free energies this is the local fields divided by T. Under
            `Bethe` it is the messages.
        step: The change F(x) - x that one undamped update would make.
        weight: A weight for each entry of `x`, which measures how strongly that entry affects the
            means. It may be a single number for all entries.
        output: The means.
        value: The free energy G, which is stationary at every fixed point.
        residual: The number that `solve` compares with `tol`. A NaN residual ends the solve.
        saved: Intermediate results that the problem caches. Their content may change between
            versions.
        change: The change of the means under one undamped update. It is None under `Bethe`,
            `TreeReweighted`, `Kikuchi` and `AdaptiveTAP`.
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
    """The results of testing a fixed point for stability and validity."""

    unstable: Bool[Array, ""]
    valid: Bool[Array, ""]
    escape: Array  # a change of the state that leads away from an unstable point


class AbstractProblem(eqx.Module):
    """A map F whose stable fixed points are to be found. J denotes the Jacobian of F.

    Methods that take a flag `needed` may skip their work when the flag is false.
    """

    # This is true if the stable fixed points are the minima of `Point.value` over all states x.
    # Such a problem must also provide the members that are listed in the docstring of `Conjugate`.
    has_objective: ClassVar[bool] = False
    # If this is set, `Automatic` uses it as the update rule instead of choosing one.
    default_rule: ClassVar[Any] = None

    @abc.abstractmethod
    def evaluate(self, x: Array) -> Point:
        """Apply F once."""

    @abc.abstractmethod
    def improves(self, old: Point, new: Point) -> Bool[Array, ""]:
        """Return whether a safeguarded update rule should accept the move from `old` to `new`."""

    @abc.abstractmethod
    def instability(self, point: Point, needed: Array) -> tuple[Bool[Array, ""], Array]:
        """Return whether a fixed point is unstable, and a direction that leads away from it."""

    def sweep(self, x: Array) -> Array:
        """Apply F to one unit after another, so that each update uses the results of earlier ones.

        The default is for a state that is not divided into units, and applies F to the whole state.
        """
        return x + self.evaluate(x).step

    def newton_step(self, point: Point) -> Array:
        """Return approximately (I - J)⁻¹ `point.step`, which is the step of Newton's method.

        A problem with an objective modifies the step so that it points downhill.
        """
        return gmres(linearised(self, point.x), point.step, jnp.linalg.norm(point.step) / 1000)

    def within_validity(self, point: Point, needed: Array) -> Bool[Array, ""]:
        """Return whether the approximation holds at a fixed point. By default it always does."""
        return needed | True

    def examine(self, point: Point, needed: Array) -> Verdict:
        """Test a fixed point for stability and validity. Override this to share their work."""
        unstable, direction = self.instability(point, needed)
        return Verdict(unstable & needed, self.within_validity(point, needed), direction)

    def relaxed(self, flag: Array) -> "AbstractProblem | None":
        """Return an easier problem whose solution is a good start, or None if there is none.

        If `flag` is false, the returned problem is equivalent to this one, so that one compiled
        loop can solve either.
        """
        return None

    def finished(self, point: Point) -> Point:
        """Return the point with its value and other parts that the loop skipped to save time."""
        return point

    def lag(self, point: Point, before: Array) -> Any:
        """Return the correction that `Lagged` adds to the plain step, given the previous means."""
        return 0
