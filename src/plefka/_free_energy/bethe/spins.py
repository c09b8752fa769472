"""Belief propagation between ±1 spins."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Bool, Float

from ..._fixed_point.linear import Operator
from ..._fixed_point.nonsymmetric import solve_affine
from ..._fixed_point.problem import AbstractProblem, Point
from ..._models.clamp import conditioned
from ..._models.model import AbstractModel
from ..._support.arrays import epsilon
from ..._support.batching import only_if
from ..._support.linalg import inverse
from ...units._base import NO_HINT
from ...units._clamp import Clamp
from ...units._spin import log_2cosh, tanh
from ..equations import AbstractEquations, Beliefs
from .hessian import Reduced, reduced_system
from .messages import MessagePassing


def spin_interaction(graph: Any, m: Array) -> Float[Array, ""]:
    """Return the Bethe interaction for spins. Each pair's ⟨sᵢsⱼ⟩ is the root of a quadratic."""
    w, a = graph.edge_couplings(), graph.at_sources(m)
    t, b = jnp.tanh(w), graph.reversed(a)
    root = jnp.sqrt(jnp.maximum((1 - t**2) ** 2 - 4 * t * (a - t * b) * (b - t * a), 0))
    pair = 2 * (t * (1 - a**2 - b**2) + (1 + t**2) * a * b) / (1 + t**2 + root)
    joint = [(1 + x * a + y * b + x * y * pair) / 4 for x in (1, -1) for y in (1, -1)]
    entropy = -sum(xlogy(p, jnp.where(p > 0, p, 1)) for p in joint)
    single = -sum(xlogy(p, jnp.where(p > 0, p, 1)) for p in ((1 + a) / 2, (1 - a) / 2))
    return graph.total(2 * single - entropy - w * pair) / 2


class SpinMessages(MessagePassing, AbstractProblem, AbstractEquations):
    """Belief propagation for spins, with one number per directed edge.

    In `model`, the couplings to clamped spins have been removed and turned into fields.
    """

    @classmethod
    def of(cls, model: AbstractModel, clamp: Clamp) -> "SpinMessages":
        return cls(conditioned(model.replace(operator=model.operator.for_loops()), clamp), clamp)

    def start(self, means: Array | None) -> Array:
        if means is None:
            return self._sent(self.graph.at_sources(self.model.fields))
        local = self.graph.at_sources(self.model.units.fields_for(means, self.model.beta, NO_HINT))
        x = jnp.zeros_like(local)
        # Approximate the messages with which each pair, taken alone, would have these means.
        for _ in range(2):
            x = self._sent(local - self.graph.reversed(x))
        return x

    def evaluate(self, x: Array) -> Point:
        graph, (local, cavity) = self.graph, self._fields(x)
        image, w, at_source = self._sent(cavity), graph.edge_couplings(), graph.at_sources(local)
        step = image - x
        # The terms are grouped so that each line is exactly zero for an uncoupled pair, which
        # therefore adds no rounding error.
        pairs = (log_2cosh(cavity + w) + log_2cosh(cavity - w)) / 2 - log_2cosh(at_source)
        pairs += log_2cosh(at_source + graph.reversed(step)) - log_2cosh(at_source)
        log_z = jnp.sum(log_2cosh(local)) + graph.total(pairs) / 2 + self.model.offset
        # The second term propagates NaN from the local fields, even if there are no edges.
        residual = jnp.max(jnp.abs(step), initial=0) + 0 * jnp.sum(local)
        means = self.clamp.impose(tanh(local))
        return Point(x, step, jnp.ones_like(residual), means, -log_z, residual)

    def newton_step(self, point: Point) -> Array:
        return self._reduced(point.x).invert(point.step)

    def solve_linear(self, x: Array, rhs: Array, *, transpose: bool) -> Array:
        reduced = self._reduced(x)

        def jacobian(change: Array) -> Array:
            return reduced.gains * self._cavity(self.graph.into_targets(change), change)

        def oriented(operator: Operator) -> Operator:
            return (lambda y: jax.linear_transpose(operator, x)(y)[0]) if transpose else operator

        return solve_affine(oriented(jacobian), rhs, oriented(reduced.invert))

    def beliefs(self, x: Array) -> Beliefs:
        return Beliefs(self._fields(x)[0])

    def hessian(self, x: Array) -> Operator:
        reduced = self._reduced(x)
        return lambda y: reduced.hessian(y / reduced.scale) / reduced.scale

    def instability(self, point: Point, needed: Array) -> tuple[Bool[Array, ""], Array]:
        return self._reduced(point.x).instability(needed)

    def within_validity(self, point: Point, needed: Array) -> Bool[Array, ""]:
        # A pair's mutual information is at most tanh² W, which often proves the entropy positive.
        bit = jnp.log(2 * jnp.ones_like(point.residual))
        # `_has_entropy` counts an entropy of log 2 for each clamped spin, as if it were free.
        clamped_entropy = bit * self.clamp.mask.sum(dtype=bit.dtype)
        # a lower bound on the entropy of independent spins
        single = bit * jnp.sum(1 - point.output**2)
        certain = single >= jnp.sum(jnp.tanh(self.graph.edge_couplings()) ** 2) / 2
        return only_if(
            needed & ~certain,
            lambda: self._has_entropy(point.x, clamped_entropy),
            otherwise=needed | True,
        )

    def covariance(self, x: Array) -> Float[Array, "n n"]:
        # Eliminating the messages pair by pair leaves an n × n system. That system is
        # ill-conditioned if a pair is almost perfectly correlated. In that case, each column is
        # found by solving the linearised message equations instead.
        graph, gains = self.graph, self._gains(x)
        slack = 1 - gains * graph.reversed(gains)
        benign = jnp.all(slack > epsilon(x.dtype) ** 0.25)

        def by_inverse() -> Array:
            off_diagonal = jnp.where(benign, gains, 0) / jnp.where(benign, slack, 1)
            diagonal = 1 + graph.into_targets(off_diagonal * graph.reversed(gains))
            return inverse(jnp.diag(diagonal) - graph.matrix_of(off_diagonal))

        def by_messages() -> Array:
            def column(push: Array) -> Array:
                # `vmap` runs both branches of the `cond`, so make this one trivial when it is
                # unused.
                sent = jnp.where(benign, 0, gains * graph.at_sources(push))
                return push + graph.into_targets(self._propagate(x, sent))

            return jax.lax.map(column, jnp.eye(self.model.fields.size, dtype=x.dtype)).T

        variances = self.clamp.free(self._deviations(x)) ** 2
        matrix = variances[:, None] * jax.lax.cond(benign, by_inverse, by_messages)
        return (matrix + matrix.T) / 2

    def _cavity(self, local: Array, x: Array) -> Array:
        return self.graph.at_sources(local) - self.graph.reversed(x)

    def _fields(self, x: Array) -> tuple[Array, Array]:
        """Return each spin's local field, and the cavity field at each directed edge's source."""
        local = self.model.fields + self.graph.into_targets(x)
        return local, self._cavity(local, x)

    def _sent(self, cavity: Array) -> Array:
        return _message(self.graph.edge_couplings(), cavity)

    def _image(self, x: Array) -> Array:
        return self._sent(self._fields(x)[1])

    def _deviations(self, x: Array) -> Array:
        return self.model.units.deviations_at(self._fields(x)[0], self.model.beta)

    def _reduced(self, x: Array) -> Reduced:
        deviation = self._deviations(x)
        return reduced_system(self.graph, self._gains(x), deviation)

    def _gains(self, x: Array) -> Array:
        """Return the derivative of each message with respect to its cavity field."""
        cavity = self._fields(x)[1]
        return jax.jvp(self._sent, (cavity,), (jnp.ones_like(cavity),))[1]


@jax.custom_jvp
def _message(w: Array, cavity: Array) -> Array:
    """Return arctanh(tanh w · tanh cavity), in a form that stays finite for large arguments."""
    a, b = jnp.abs(w), jnp.abs(cavity)
    ratio = (1 + jnp.exp(-2 * (a + b))) / (1 + jnp.exp(-2 * jnp.abs(a - b)))
    size = jnp.minimum(a, b) + jnp.log(ratio) / 2
    return jnp.where((w < 0) == (cavity < 0), size, -size)


@_message.defjvp
def _message_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    (w, cavity), (dw, d_cavity) = primals, tangents
    plus, minus = tanh(cavity + w), tanh(cavity - w)
    return _message(w, cavity), (plus + minus) / 2 * dw + (plus - minus) / 2 * d_cavity
