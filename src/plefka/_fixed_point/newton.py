"""Newton's method with a line search."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._support.arrays import select
from .driver import AbstractUpdateRule
from .problem import AbstractProblem, Point

_SHORTEST = 1e-9


class Newton(AbstractUpdateRule):
    """Newton's method, with each step halved until it lowers the free energy.

    Each step solves the linearised equations iteratively, by conjugate gradients under `Weiss`,
    `TAP` and `Plefka`, so the Hessian is not formed. The method takes few steps, but each costs
    many evaluations of the equations. It is a good choice close to a transition.
    """

    _can_unroll: ClassVar[bool] = False

    def step(self, problem: AbstractProblem, point: Point, memory: None) -> tuple[Point, None]:
        """Take one Newton step of `problem` from `point`, and return the next point and None.

        The rule does not use `memory`. If no step length is accepted, the next point is `point`.
        """
        direction = problem.newton_step(point)

        def shorten(carry: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
            length = carry[1]
            trial = problem.evaluate(point.x + length * direction)
            return trial, length / 2, problem.improves(point, trial)

        trial, _, accepted = jax.lax.while_loop(
            lambda carry: ~carry[2] & (carry[1] > _SHORTEST),
            shorten,
            (point, jnp.ones_like(point.residual), jnp.zeros_like(point.residual, bool)),
        )
        return select(accepted, trial, point), None
