"""Damped synchronous iteration."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._support.checks import check_scalar
from .driver import AbstractUpdateRule
from .problem import AbstractProblem, Point


class Damped(AbstractUpdateRule):
    """An update rule that updates all units at once, with damping.

    To solve the equations x = F(x), it repeats x ← damping·x + (1 - damping)·F(x). Each step
    evaluates F once. With `damping=0` it is eq. 3.11 of Peterson and Anderson (1987), with
    synchronous updates. There is no safeguard, so with too little damping the iteration oscillates
    until it runs out of steps.

    Args:
        damping: The fraction of the old state to keep. It must be at least 0 and below 1.
    """

    damping: Float[Array, ""]

    def __init__(self, damping: ArrayLike = 0.5) -> None:
        check_scalar(damping, "damping", "at least 0 and below 1", lambda d: 0 <= d < 1)
        self.damping = jnp.asarray(damping, float)

    def step(self, problem: AbstractProblem, point: Point, memory: None) -> tuple[Point, None]:
        """Take one damped step of `problem` from `point`, and return the next point and None.

        The rule does not use `memory`.
        """
        rate = 1 - self.damping.astype(point.x.dtype)
        return problem.evaluate(point.x + rate * point.step), None
