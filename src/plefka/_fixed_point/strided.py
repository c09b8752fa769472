"""Anderson acceleration of several plain updates at a time, for a map that contracts slowly."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .anderson import Anderson
from .driver import AbstractUpdateRule, without
from .problem import AbstractProblem, Point

STRIDE = 8  # the number of plain updates between two extrapolations


class _Repeated(NamedTuple):
    """A problem whose map is F applied `STRIDE` times. Its residual is still that of one update."""

    problem: AbstractProblem

    def evaluate(self, x: Array) -> Point:
        def update(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            move, residual = carry
            point = self.problem.evaluate(x + move)
            return move + point.step, jnp.where(k == 0, point.residual, residual)

        one = jnp.ones_like(x, shape=())
        step, residual = jax.lax.fori_loop(0, STRIDE, update, (jnp.zeros_like(x), one))
        return without(Point(x, step, one, one, one, residual), "output", "value")

    def improves(self, old: Point, new: Point) -> Bool[Array, ""]:
        return self.problem.improves(old, new)


class Strided(AbstractUpdateRule):
    """An update rule that applies Anderson acceleration to runs of `STRIDE` plain updates.

    This needs about as many evaluations as accelerating single updates, but reads the Anderson
    history only once per run. Its points have no value until they are passed to the problem's
    `finished`.
    """

    _starts_blank: ClassVar[bool] = True
    _can_unroll: ClassVar[bool] = False

    def init(self, point: Point) -> Any:
        """Start with an empty history."""
        return Anderson().init(point)

    def step(self, problem: AbstractProblem, point: Point, memory: Any) -> tuple[Point, Any]:
        """Take one Anderson step on the repeated map."""
        repeated: Any = _Repeated(problem)
        return Anderson().step(repeated, point, memory)

    def _carried(self, point: Point) -> Point:
        return without(point, "output", "value")
