"""The Bethe free energy, and belief propagation."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Bool, Float

from .._arrays import epsilon
from .._fixed_point.implicit import stop_gradient
from .._fixed_point.linear import Operator
from .._fixed_point.nonsymmetric import solve_affine, stays_near
from .._fixed_point.problem import Point
from .._linalg import inverse
from .._models.base import AbstractModel
from .._models.binary import log_2cosh, tanh
from .._models.clamp import Clamp, conditioned
from .._models.spins import AbstractSpinModel
from .base import AbstractFreeEnergy
from .bethe_hessian import Reduced, reduced_system
from .equations import AbstractEquations


class Bethe(AbstractFreeEnergy):
    """Each coupled pair is treated exactly, so the whole is exact on a tree.

    `solve` passes messages in the log domain, at O(edges) a step, and its residual is the largest
    change of a message. With strong, frustrated loops the messages may never settle, or
    settle at a negative entropy, which `solve` flags.
    """

    def interaction(self, model: AbstractSpinModel, m: Float[Array, " n"]) -> Float[Array, ""]:
        """The sum over pairs of their mutual information minus Wᵢⱼ⟨sᵢsⱼ⟩."""
        w, a = model._arcs(), model._at_sources(m)
        t, b = jnp.tanh(w), model._reversed(a)
        root = jnp.sqrt(jnp.maximum((1 - t**2) ** 2 - 4 * t * (a - t * b) * (b - t * a), 0))
        pair = 2 * (t * (1 - a**2 - b**2) + (1 + t**2) * a * b) / (1 + t**2 + root)
        joint = [(1 + x * a + y * b + x * y * pair) / 4 for x in (1, -1) for y in (1, -1)]
        entropy = -sum(xlogy(p, jnp.where(p > 0, p, 1)) for p in joint)
        single = -sum(xlogy(p, jnp.where(p > 0, p, 1)) for p in ((1 + a) / 2, (1 - a) / 2))
        return jnp.sum(2 * single - entropy - w * pair) / 2

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        if not self._inherits_interaction(Bethe):
            return super()._equations(model, beta, clamp)
        return _Messages(conditioned(model._scaled(beta), clamp), clamp)


class _Messages(AbstractEquations):
    """The state holds, for each arc, the field that its source exerts on its target."""

    model: AbstractSpinModel  # at T = 1, with the held spins cut off
    clamp: Clamp
    is_cheap: ClassVar[bool] = True

    def start(self, means: Array | None) -> Array:
        if means is None:
            return self._sent(self.model._at_sources(self.model.fields))
        local = self.model._at_sources(self.model._local_fields(means))
        x = jnp.zeros_like(local)
        for _ in range(2):  # each pair's cavity fields, as if it alone had to give these means
            x = self._sent(local - self.model._reversed(x))
        return x

    def evaluate(self, x: Array) -> Point:
        model, (local, cavity) = self.model, self._fields(x)
        image, w, at_source = self._sent(cavity), model._arcs(), model._at_sources(local)
        step = image - x
        # Each bracket is exactly zero for a pair that is not coupled, so none adds rounding.
        pairs = (log_2cosh(cavity + w) + log_2cosh(cavity - w)) / 2 - log_2cosh(at_source)
        pairs += log_2cosh(at_source + model._reversed(step)) - log_2cosh(at_source)
        log_z = jnp.sum(log_2cosh(local)) + jnp.sum(pairs) / 2 + model.offset
        residual = jnp.max(jnp.abs(step), initial=0) + 0 * jnp.sum(local)  # NaN shows
        means = self.clamp.impose(tanh(local))
        return Point(x, step, jnp.ones_like(residual), means, -log_z, residual)

    def finished(self, point: Point) -> Point:
        # The loop then has no use for the value, and the compiler drops it from every step.
        return self.evaluate(point.x)

    def improves(self, old: Point, new: Point) -> Bool[Array, ""]:
        return stays_near(old, new)

    def sweep(self, x: Array) -> Array:
        sources = self.model._at_sources(jnp.arange(self.model.fields.size))

        def send(unit: Array, x: Array) -> Array:
            return jnp.where(sources == unit, self._image(x), x)

        return jax.lax.fori_loop(0, self.model.fields.size, send, x)

    def newton_step(self, point: Point) -> Array:
        return self._reduced(point.x).invert(point.step)

    def solve_linear(self, x: Array, rhs: Array, *, transpose: bool) -> Array:
        reduced = self._reduced(x)

        def jacobian(change: Array) -> Array:
            return reduced.gains * self._cavity(self.model._into_targets(change), change)

        def oriented(operator: Operator) -> Operator:
            return (lambda y: jax.linear_transpose(operator, x)(y)[0]) if transpose else operator

        return solve_affine(oriented(jacobian), rhs, oriented(reduced.invert))

    def instability(self, point: Point) -> tuple[Bool[Array, ""], Array]:
        return self._reduced(point.x).instability()

    def within_validity(self, point: Point) -> Bool[Array, ""]:
        # Frustration can leave a stable fixed point whose entropy is negative, and whose log Z
        # is far too high. A pair's mutual information is at most tanh² W, which often settles it.
        def at_scale(scale: Array) -> Array:
            return -_Messages(self.model._scaled(scale), self.clamp).evaluate(point.x).value

        def is_sound() -> Array:
            log_z, energy = jax.jvp(at_scale, (one,), (one,))
            held = jnp.log(2 * one) * self.clamp.mask.sum(dtype=one.dtype)  # counted as if free
            slack = 1e-3 + 100 * epsilon(one.dtype) * jnp.abs(log_z)
            return ~(log_z - energy - held < -slack)

        one = jnp.ones_like(point.residual)
        single = jnp.sum(1 - point.output**2) * jnp.log(2 * one)  # at most the spins' entropy
        certain = single >= jnp.sum(jnp.tanh(self.model._arcs()) ** 2) / 2
        return jax.lax.cond(certain, lambda: certain, is_sound)

    def covariance(self, x: Array) -> Float[Array, "n n"]:
        # Eliminating the messages pair by pair leaves an n × n system. A pair that is nearly
        # locked makes it ill-conditioned, and then each column is solved among the messages.
        model, gains = self.model, self._gains(x)
        slack = 1 - gains * model._reversed(gains)
        benign = jnp.all(slack > epsilon(x.dtype) ** 0.25)

        def by_inverse() -> Array:
            links = jnp.where(benign, gains, 0) / jnp.where(benign, slack, 1)
            diagonal = 1 + model._into_targets(links * model._reversed(gains))
            return inverse(jnp.diag(diagonal) - model._matrix(links))

        def by_messages() -> Array:
            frozen, point = stop_gradient((self, x))

            def column(push: Array) -> Array:
                change = jax.lax.custom_linear_solve(
                    lambda u: u - gains * self._cavity(model._into_targets(u), u),
                    jnp.where(benign, 0, gains * model._at_sources(push)),  # vmap runs both
                    lambda _, rhs: frozen.solve_linear(point, rhs, transpose=False),
                    lambda _, rhs: frozen.solve_linear(point, rhs, transpose=True),
                )
                return push + model._into_targets(change)

            return jax.lax.map(column, jnp.eye(model.fields.size, dtype=x.dtype)).T

        variances = self.clamp.free(model._deviation(self._fields(x)[0])) ** 2
        matrix = variances[:, None] * jax.lax.cond(benign, by_inverse, by_messages)
        return (matrix + matrix.T) / 2

    def _cavity(self, local: Array, x: Array) -> Array:
        return self.model._at_sources(local) - self.model._reversed(x)

    def _fields(self, x: Array) -> tuple[Array, Array]:
        """Each spin's local field; and for each arc, its source's without its target."""
        local = self.model.fields + self.model._into_targets(x)
        return local, self._cavity(local, x)

    def _sent(self, cavity: Array) -> Array:
        return _message(self.model._arcs(), cavity)

    def _image(self, x: Array) -> Array:
        return self._sent(self._fields(x)[1])

    def _reduced(self, x: Array) -> Reduced:
        deviation = self.model._deviation(self._fields(x)[0])
        return reduced_system(self.model, self._gains(x), deviation)

    def _gains(self, x: Array) -> Array:
        """The derivative of each message by its cavity field."""
        cavity = self._fields(x)[1]
        return jax.jvp(self._sent, (cavity,), (jnp.ones_like(cavity),))[1]


@jax.custom_jvp
def _message(w: Array, cavity: Array) -> Array:
    """arctanh(tanh w · tanh cavity), finite however large they are."""
    a, b = jnp.abs(w), jnp.abs(cavity)
    ratio = (1 + jnp.exp(-2 * (a + b))) / (1 + jnp.exp(-2 * jnp.abs(a - b)))
    size = jnp.minimum(a, b) + jnp.log(ratio) / 2
    return jnp.where((w < 0) == (cavity < 0), size, -size)


@_message.defjvp
def _message_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    (w, cavity), (dw, d_cavity) = primals, tangents
    plus, minus = tanh(cavity + w), tanh(cavity - w)
    return _message(w, cavity), (plus + minus) / 2 * dw + (plus - minus) / 2 * d_cavity
