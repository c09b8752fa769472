"""The parts of belief propagation that are common to spins and categorical units."""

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
    """Return whether the entropy is at least `least`, to within rounding error.

    The entropy is `log_z - energy_slope`, where `energy_slope` is β times the derivative of log Z
    with respect to β = 1/T. Frustration can produce a stable fixed point with a negative entropy,
    whose estimate of Z is far too high.
    """
    return ~(log_z - energy_slope - least < -1e-3 - 100 * epsilon(log_z.dtype) * jnp.abs(log_z))


class MessagePassing(eqx.Module):
    """A mixin for equations whose state is one message per directed edge.

    A message is the field that the edge's source exerts on its target.
    """

    model: AbstractModel  # divided by T, with a graph or factors as its operator
    clamp: Clamp

    @abc.abstractmethod
    def evaluate(self, x: Array) -> Point:
        """Send all messages once."""

    @abc.abstractmethod
    def _image(self, x: Array) -> Array:
        """Return F(x), the messages after one update of the messages x."""

    @property
    def graph(self) -> Any:
        return self.model.operator

    def run(
        self, solver: AbstractSolver, at_temperature: Callable, x: Array, plan: Plan
    ) -> Outcome:
        return solver._run(self, at_temperature, x, plan)  # type: ignore[arg-type]

    def finished(self, point: Point) -> Point:
        # Because the value is recomputed here, the loop does not need it, and the compiler removes
        # it from every step.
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

    def _propagate(self, x: Array, push: Array) -> Array:
        """Return (I - J)⁻¹ push, the linear response of the messages. It can be differentiated."""
        frozen, point = stop_gradient((self, x))
        return jax.lax.custom_linear_solve(
            lambda change: change - jax.jvp(self._image, (x,), (change,))[1],
            push,
            lambda _, rhs: frozen.solve_linear(point, rhs, transpose=False),
            lambda _, rhs: frozen.solve_linear(point, rhs, transpose=True),
        )
