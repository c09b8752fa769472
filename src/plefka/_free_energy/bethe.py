"""The Bethe free energy, and belief propagation."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Bool, Float

from .._arrays import epsilon, fixed_noise, inner
from .._fixed_point.implicit import stop_gradient
from .._fixed_point.linear import conjugate_gradients
from .._fixed_point.nonsymmetric import approach, solve_affine, stays_near
from .._fixed_point.problem import Point
from .._models.base import AbstractModel
from .._models.clamp import Clamp, conditioned
from .._models.spins import AbstractSpinModel, log_2cosh, tanh
from .base import AbstractFreeEnergy
from .equations import PROBE_STEPS, PROBE_TOLERANCE, AbstractEquations


class Bethe(AbstractFreeEnergy):
    """Each coupled pair is treated exactly, so the whole is exact on a tree.

    `solve` passes messages in the log domain, at O(edges) a step, and its residual is the largest
    change of a message. With strong, frustrated loops the messages may never settle.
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
        return approach(jax.linearize(self._image, point.x)[1], point.step, 0.01, 50)[0]

    def solve_linear(self, x: Array, rhs: Array, *, transpose: bool) -> Array:
        model, gains = self.model, self._gains(x)

        def forward(change: Array) -> Array:
            return gains * self._cavity(model._into_targets(change), change)

        def backward(change: Array) -> Array:
            sent = model._reversed(gains * change)
            return model._reversed(model._at_sources(model._into_targets(sent))) - sent

        return solve_affine(backward if transpose else forward, rhs)

    def instability(self, point: Point) -> tuple[Bool[Array, ""], Array]:
        # G's Hessian by the means, scaled by their deviations, depends only on each pair's
        # correlation coefficient ρ. The clip keeps rounding from passing for negative curvature.
        model, gains = self.model, self._gains(point.x)
        size = jnp.sqrt(jnp.maximum(gains * model._reversed(gains), 0))
        rho = jnp.sign(gains) * jnp.minimum(size, 1 - epsilon(size.dtype) ** 0.5)
        links = rho / (1 - rho**2)
        diagonal = 1 + model._into_targets(rho * links)

        dominant = jnp.all(model._into_targets(jnp.abs(links)) < diagonal)
        scale = jax.lax.rsqrt(diagonal)  # a unit diagonal saves the probe some steps
        links *= model._at_sources(scale) * model._reversed(model._at_sources(scale))

        def hessian(y: Array) -> Array:
            return y - model._into_targets(links * model._at_sources(y))

        start = jnp.where(dominant, 0, fixed_noise(diagonal) + 0.5)
        probe = conjugate_gradients(hessian, start, PROBE_TOLERANCE, PROBE_STEPS)
        y = probe.direction
        saddle = inner(y, hessian(y)) < -100 * epsilon(y.dtype) * inner(y, y)
        away = scale * y / (model._deviation(self._fields(point.x)[0]) + 0.01)
        return probe.indefinite & saddle, gains * model._at_sources(away)

    def covariance(self, x: Array) -> Float[Array, "n n"]:
        # Eliminating the messages pair by pair leaves an n × n system. A pair that is nearly
        # locked makes it ill-conditioned, and then each column is solved among the messages.
        model, gains = self.model, self._gains(x)
        slack = 1 - gains * model._reversed(gains)
        benign = jnp.all(slack > epsilon(x.dtype) ** 0.25)

        def by_inverse() -> Array:
            links = jnp.where(benign, gains, 0) / jnp.where(benign, slack, 1)
            diagonal = 1 + model._into_targets(links * model._reversed(gains))
            return jnp.linalg.inv(jnp.diag(diagonal) - model._matrix(links))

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
