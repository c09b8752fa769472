"""Anderson's steps on several plain updates at a time, for a map that contracts slowly."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .anderson import Anderson
from .driver import AbstractUpdateRule, without
from .problem import AbstractProblem, Point

STRIDE = 8  # plain updates in a run


class _Repeated(NamedTuple):
    """A problem whose map is F applied several times. Its residual is still that of F."""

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
    """Extrapolate from runs of plain updates. Only the problem's `finished` gives a value.

    This needs about as many evaluations as extrapolating from single updates, and reads Anderson's
    history only once for each run.
    """

    _starts_blank: ClassVar[bool] = True
    _can_unroll: ClassVar[bool] = False

    def init(self, point: Point) -> Any:
        """Start with an empty history."""
        return Anderson().init(point)

    def step(self, problem: AbstractProblem, point: Point, memory: Any) -> tuple[Point, Any]:
        """Take one of Anderson's steps."""
        repeated: Any = _Repeated(problem)
        return Anderson().step(repeated, point, memory)

    def _carried(self, point: Point) -> Point:
        return without(point, "output", "value")
