"""What the loop needs to know about a fixed-point problem."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
from jaxtyping import Array, Bool, Float

from .._support.arrays import float_dtype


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
    """

    x: Array
    step: Array
    weight: Array
    output: Array
    value: Float[Array, ""]
    residual: Float[Array, ""]
    saved: Any = None


class AbstractProblem(eqx.Module):
    """A map F whose stable fixed points are wanted. J stands for its Jacobian."""

    # How many `lagged` steps are worth taking between two tests; 0 if F is so dear that
    # extrapolating from past steps pays from the start.
    stride: ClassVar[int] = 0

    @abc.abstractmethod
    def evaluate(self, x: Array) -> Point:
        """Apply F once."""

    @abc.abstractmethod
    def improves(self, old: Point, new: Point) -> Bool[Array, ""]:
        """Whether a safeguarded rule may move from `old` to `new`."""

    @abc.abstractmethod
    def sweep(self, x: Array) -> Array:
        """Apply F to one entry after another, each seeing the updates before it."""

    @abc.abstractmethod
    def newton_step(self, point: Point) -> Array:
        """Roughly (I - J)⁻¹ step, bent downhill where the curvature is negative."""

    @abc.abstractmethod
    def solve_linear(self, x: Array, rhs: Array, *, transpose: bool) -> Array:
        """(I - J)⁻¹ rhs, or the same with Jᵀ; NaN if that fails."""

    @abc.abstractmethod
    def instability(self, point: Point, needed: Array) -> tuple[Bool[Array, ""], Array]:
        """Whether a fixed point is unstable, and a direction that leads away; if `needed`."""

    def within_validity(self, point: Point, needed: Array) -> Bool[Array, ""]:
        """Whether a fixed point can be believed, as far as the problem can tell; if `needed`."""
        return needed | True

    def is_certain(self, point: Point, needed: Array) -> Bool[Array, ""]:
        """Whether a fixed point is stable and valid. A quicker test may say no to be safe."""
        return ~self.instability(point, needed)[0] & self.within_validity(point, needed)

    def lagged(self, point: Point, before: Array, count: Any) -> tuple[Array, Array]:
        """The state after `count` cheap steps, given the output `before` the point; and its own.

        Even for a count of 0, the point's own step is taken.
        """
        x = point.x + point.step
        return jax.lax.fori_loop(1, count, lambda _, x: x + self.evaluate(x).step, x), before


def default_tolerance(like: Any) -> float:
    """A residual that the array's dtype reaches reliably."""
    return 1e-12 if float_dtype(like).itemsize == 8 else 2e-6
