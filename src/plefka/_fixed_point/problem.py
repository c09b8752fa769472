"""What the loop needs to know about a fixed-point problem."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
from jaxtyping import Array, Bool, Float

from .._arrays import float_dtype


class Point(NamedTuple):
    """One evaluation of a problem."""

    x: Array
    step: Array  # F(x) - x
    weight: Array  # how much each entry of x matters to the output, or one number for all
    output: Array  # what the user wants to know about x
    value: Float[Array, ""]  # an objective that is stationary at every fixed point
    residual: Float[Array, ""]
    saved: Any = None  # whatever the problem would rather not compute again


class AbstractProblem(eqx.Module):
    """A map F whose stable fixed points are wanted. J stands for its Jacobian."""

    is_cheap: ClassVar[bool] = False  # whether F costs less than extrapolating from past steps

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
        """(I - J)⁻¹ rhs, or the same with Jᵀ; NaN if that fails, but zero for a zero `rhs`."""

    @abc.abstractmethod
    def instability(self, point: Point) -> tuple[Bool[Array, ""], Array]:
        """Whether a fixed point is unstable, and if so a direction that leads away."""

    def surrogate(self, x: Array) -> "AbstractProblem | None":
        """A much cheaper problem that agrees with this one at x, if there is one."""
        return None


def default_tolerance(like: Any) -> float:
    """A residual that the array's dtype reaches reliably."""
    return 1e-12 if float_dtype(like).itemsize == 8 else 2e-6
