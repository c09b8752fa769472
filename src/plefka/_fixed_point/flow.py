"""An update rule that integrates the continuous dynamics dx/dt = F(x) - x."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import select
from .._support.checks import check_scalar
from .driver import AbstractUpdateRule
from .problem import AbstractProblem, Point

_MAX_BEND = 0.5


class Flow(AbstractUpdateRule):
    """An update rule that integrates the continuous dynamics dx/dt = F(x) - x of the local fields.

    Here x holds the local fields, and x = F(x) are the mean-field equations. These are the circuit
    dynamics of Peterson and Anderson (1987), eq. 3.13. The integrator is Heun's method, which
    evaluates F twice per step. The time step is halved whenever the velocity changes by more than
    half of its size within one step.

    Args:
        step_size: The largest time step, which is also the first.
    """

    step_size: Float[Array, ""]

    def __init__(self, step_size: ArrayLike = 0.5) -> None:
        check_scalar(step_size, "step_size", "positive and finite", lambda s: 0 < s < np.inf)
        self.step_size = jnp.asarray(step_size, float)

    def init(self, point: Point) -> Array:
        """Return the initial memory, which is the time step `step_size` in the dtype of `point`."""
        return self.step_size.astype(point.x.dtype)

    def step(self, problem: AbstractProblem, point: Point, memory: Array) -> tuple[Point, Array]:
        """Take one Heun step of `problem` from `point`, and return the next point and time step.

        `memory` is the current time step. A rejected step returns `point` and half the time step.
        """
        bend = problem.evaluate(point.x + memory * point.step).step - point.step
        trial = problem.evaluate(point.x + memory * (point.step + bend / 2))
        smooth = jnp.linalg.norm(bend) <= _MAX_BEND * jnp.linalg.norm(point.step)
        longer = jnp.minimum(1.1 * memory, self.init(point))
        return select(smooth, (trial, longer), (point, memory / 2))
