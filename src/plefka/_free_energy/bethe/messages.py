"""What belief propagation has in common for spins and for categories."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ..._fixed_point.driver import AbstractSolver, Outcome, Plan
from ..._fixed_point.implicit import stop_gradient
from ..._fixed_point.nonsymmetric import stays_near
from ..._fixed_point.problem import Point
from ..._models.model import AbstractModel
from ..._support.arrays import aligned, epsilon
from ...units._clamp import Clamp


def has_entropy(log_z: Array, energy_slope: Array, least: Any = 0) -> Bool[Array, ""]:
    """Return whether log Z, less its derivative by 1/T, reaches `least` to within rounding.

    Frustration can leave a stable fixed point with a negative entropy, and a Z far too high.
    """
    return ~(log_z - energy_slope - least < -1e-3 - 100 * epsilon(log_z.dtype) * jnp.abs(log_z))


class MessagePassing(eqx.Module):
    """A mixin for equations whose state is the field that each arc exerts on its target."""

    model: AbstractModel  # divided by T, with a graph or factors as its operator
    clamp: Clamp

    @abc.abstractmethod
    def evaluate(self, x: Array) -> Point:
        """Send all messages once."""

    @abc.abstractmethod
    def _image(self, x: Array) -> Array:
        """Return the messages that the messages x lead to."""

    @property
    def graph(self) -> Any:
        return self.model.operator

    def run(
        self, solver: AbstractSolver, at_temperature: Callable, x: Array, plan: Plan
    ) -> Outcome:
        return solver._run(self, at_temperature, x, plan)  # type: ignore[arg-type]

    def finished(self, point: Point) -> Point:
        # The loop then has no use for the value, and the compiler drops it from every step.
        return self.evaluate(point.x)._replace(residual=point.residual)

    def improves(self, old: Point, new: Point) -> Bool[Array, ""]:
        return stays_near(old, new)

    def sweep(self, x: Array) -> Array:
        sources = aligned(self.graph.at_sources(jnp.arange(len(self.model.fields))), x)

        def send(unit: Array, x: Array) -> Array:
            return jnp.where(sources == unit, self._image(x), x)

        return jax.lax.fori_loop(0, len(self.model.fields), send, x)

    def _has_entropy(self, x: Array, least: Any = 0) -> Bool[Array, ""]:
        def log_z(scale: Array) -> Array:
            return -dataclasses.replace(self, model=self.model.scaled(scale)).evaluate(x).value

        one = jnp.ones((), x.dtype)
        value, slope = jax.jvp(log_z, (one,), (one,))
        return has_entropy(value, slope, least)

    def _answer(self, x: Array, push: Array) -> Array:
        """Return how the messages change once a change `push` has spread. It has derivatives."""
        frozen, point = stop_gradient((self, x))
        return jax.lax.custom_linear_solve(
            lambda change: change - jax.jvp(self._image, (x,), (change,))[1],
            push,
            lambda _, rhs: frozen.solve_linear(point, rhs, transpose=False),
            lambda _, rhs: frozen.solve_linear(point, rhs, transpose=True),
        )
