"""Damped synchronous iteration."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._support.checks import check_scalar
from .driver import AbstractUpdateRule
from .problem import AbstractProblem, Point


class Damped(AbstractUpdateRule):
    """Update all local fields at once, keeping the fraction `damping` of the old ones.

    A step costs one evaluation. `damping=0` is eq. 3.11 of Peterson and Anderson, updated
    synchronously. There is no safeguard: too little damping oscillates until the steps run out.
    """

    damping: Float[Array, ""]

    def __init__(self, damping: ArrayLike = 0.5) -> None:
        check_scalar(damping, "damping", "at least 0 and below 1", lambda d: 0 <= d < 1)
        self.damping = jnp.asarray(damping, float)

    def step(self, problem: AbstractProblem, point: Point, memory: None) -> tuple[Point, None]:
        rate = 1 - self.damping.astype(point.x.dtype)
        return problem.evaluate(point.x + rate * point.step), None
