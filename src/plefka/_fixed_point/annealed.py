"""A solver that anneals, by running another solver at a sequence of temperatures."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import float_dtype
from .._support.checks import check_instance, check_temperatures
from .driver import AbstractSolver, Outcome, Plan
from .problem import AbstractProblem


class Annealed(AbstractSolver):
    """A solver that runs another solver at a sequence of temperatures.

    It runs `solver` at each of `temperatures` in turn, and finally at the temperature given to
    `solve`. Each stage starts where the previous stage ended, and may take up to `max_steps` steps.
    The solution's `steps` is the total over all stages. Its status and history are those of the
    last stage.

    Args:
        solver: The solver to run at each stage, such as `Anderson()`.
        temperatures: The positive temperatures of the stages before the last, usually decreasing.
    """

    solver: AbstractSolver
    temperatures: Float[Array, " stages"]

    def __init__(self, solver: AbstractSolver, temperatures: ArrayLike | Sequence[float]) -> None:
        check_instance(solver, AbstractSolver, "solver", "plefka.Anderson()")
        self.solver = solver
        self.temperatures = jnp.asarray(check_temperatures(temperatures), float_dtype(temperatures))

    def _run(
        self,
        problem: AbstractProblem,
        at_temperature: Callable[[Array], AbstractProblem],
        x: Array,
        plan: Plan,
    ) -> Outcome:
        # Each stage must continue from the previous stage, so restarts are not allowed.
        plan = dataclasses.replace(plan, is_cold=False)

        def stage(x: Array, temperature: Array) -> tuple[Array, Array]:
            warm = self.solver._run(at_temperature(temperature), at_temperature, x, plan)
            return jnp.where(temperature > 0, warm.x, jnp.nan), warm.steps

        x, steps = jax.lax.scan(stage, x, self.temperatures.astype(x.dtype))
        last = self.solver._run(problem, at_temperature, x, plan)
        return last._replace(steps=last.steps + steps.sum(dtype=jnp.int32))
