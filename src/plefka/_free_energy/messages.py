"""What belief propagation has in common for spins and for Potts units."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._fixed_point.implicit import stop_gradient
from .._fixed_point.nonsymmetric import stays_near
from .._fixed_point.problem import Point
from .._models.clamp import Clamp
from .._support.arrays import epsilon
from .equations import AbstractEquations


class AbstractMessages(AbstractEquations):
    """The state holds, for each arc, the field that its source exerts on its target."""

    model: Any  # at T = 1
    clamp: Clamp
    stride: ClassVar[int] = 1

    @abc.abstractmethod
    def _image(self, x: Array) -> Array:
        """The messages that these ones lead to."""

    @abc.abstractmethod
    def _sources(self) -> Array:
        """The number of each message's source."""

    def finished(self, point: Point) -> Point:
        # The loop then has no use for the value, and the compiler drops it from every step.
        return self.evaluate(point.x)._replace(residual=point.residual)

    def improves(self, old: Point, new: Point) -> Bool[Array, ""]:
        return stays_near(old, new)

    def sweep(self, x: Array) -> Array:
        def send(unit: Array, x: Array) -> Array:
            return jnp.where(self._sources() == unit, self._image(x), x)

        return jax.lax.fori_loop(0, len(self.model.fields), send, x)

    def _has_entropy(self, x: Array, least: Any = 0) -> Bool[Array, ""]:
        """Frustration can leave a stable fixed point with a negative entropy and far too high Z."""

        def log_z(scale: Array) -> Array:
            return -self._with_model(self.model._scaled(scale)).evaluate(x).value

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

    def _with_model(self, model: Any) -> "AbstractMessages":
        return eqx.tree_at(lambda messages: messages.model, self, model)
