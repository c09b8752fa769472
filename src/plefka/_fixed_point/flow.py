"""The continuous dynamics dx/dt = F(x) - x."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import select
from .._support.checks import check_scalar
from .driver import AbstractUpdateRule
from .problem import AbstractProblem, Point

_MAX_BEND = 0.5


class Flow(AbstractUpdateRule):
    """Follow the circuit dynamics of the local fields: eq. 3.13 of Peterson and Anderson.

    Integrates by Heun's method, at two evaluations a step. The time step is at most
    `step_size`, and shrinks wherever the velocity changes by more than half within a step.
    """

    step_size: Float[Array, ""]

    def __init__(self, step_size: ArrayLike = 0.5) -> None:
        check_scalar(step_size, "step_size", "positive and finite", lambda s: 0 < s < np.inf)
        self.step_size = jnp.asarray(step_size, float)

    def init(self, point: Point) -> Array:
        return self.step_size.astype(point.x.dtype)

    def step(self, problem: AbstractProblem, point: Point, memory: Array) -> tuple[Point, Array]:
        bend = problem.evaluate(point.x + memory * point.step).step - point.step
        trial = problem.evaluate(point.x + memory * (point.step + bend / 2))
        smooth = jnp.linalg.norm(bend) <= _MAX_BEND * jnp.linalg.norm(point.step)
        longer = jnp.minimum(1.1 * memory, self.init(point))
        return select(smooth, (trial, longer), (point, memory / 2))
