"""What belief propagation has in common for spins and for categories."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._fixed_point.implicit import stop_gradient
from .._fixed_point.nonsymmetric import stays_near
from .._fixed_point.problem import Point
from .._models.system import System
from .._support.arrays import aligned, epsilon
from ..operators._links import Graph
from ..units._clamp import Clamp
from .equations import AbstractEquations


class AbstractMessages(AbstractEquations):
    """The state holds, for each arc, the field that its source exerts on its target."""

    system: System  # divided by T
    clamp: Clamp

    @abc.abstractmethod
    def _image(self, x: Array) -> Array:
        """The messages that these ones lead to."""

    @property
    def graph(self) -> Graph:
        return self.system.graph

    def finished(self, point: Point) -> Point:
        # The loop then has no use for the value, and the compiler drops it from every step.
        return self.evaluate(point.x)._replace(residual=point.residual)

    def improves(self, old: Point, new: Point) -> Bool[Array, ""]:
        return stays_near(old, new)

    def sweep(self, x: Array) -> Array:
        sources = aligned(self.graph.at_sources(jnp.arange(len(self.system.fields))), x)

        def send(unit: Array, x: Array) -> Array:
            return jnp.where(sources == unit, self._image(x), x)

        return jax.lax.fori_loop(0, len(self.system.fields), send, x)

    def _has_entropy(self, x: Array, least: Any = 0) -> Bool[Array, ""]:
        """Frustration can leave a stable fixed point with a negative entropy and far too high Z."""

        def log_z(scale: Array) -> Array:
            return -dataclasses.replace(self, system=self.system.scaled(scale)).evaluate(x).value

        one = jnp.ones((), x.dtype)
        value, energy = jax.jvp(log_z, (one,), (one,))
        return ~(value - energy - least < -1e-3 - 100 * epsilon(x.dtype) * jnp.abs(value))

    def _answer(self, x: Array, push: Array) -> Array:
        """The change of the messages once a change `push` of them has spread; differentiable."""
        frozen, point = stop_gradient((self, x))
        return jax.lax.custom_linear_solve(
            lambda change: change - jax.jvp(self._image, (x,), (change,))[1],
            push,
            lambda _, rhs: frozen.solve_linear(point, rhs, transpose=False),
            lambda _, rhs: frozen.solve_linear(point, rhs, transpose=True),
        )
