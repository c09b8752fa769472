"""Belief propagation between categorical units."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import log_softmax, logsumexp
from jaxtyping import Array, Bool, Float

from ..._fixed_point.implicit import nan_unless, stop_gradient
from ..._fixed_point.linear import Operator, probe
from ..._fixed_point.minimise import differentiable_minimum
from ..._fixed_point.nonsymmetric import approach, solve_affine
from ..._fixed_point.problem import AbstractProblem, Point
from ..._fixed_point.quasi_newton import lbfgs
from ..._support.arrays import default_tolerance, epsilon, fixed_noise, inner, matmul
from ...units._base import NO_HINT, uniform_field
from ..equations import AbstractEquations, Beliefs
from .messages import MessagePassing


class CategoryMessages(MessagePassing, AbstractProblem, AbstractEquations):
    """The equations of belief propagation for categorical units.

    The message on each directed edge has one entry per state of its target, and these sum to zero.
    """

    def start(self, means: Array | None) -> Array:
        x, units = jnp.zeros_like(self.graph.at_sources(self.model.fields)), self.model.units
        if means is None:
            return self._image(x)
        local = units.restrict(units.fields_for(means, self.model.beta, NO_HINT), self.clamp)
        return self._sent(local, self._sent(local, x))

    def evaluate(self, x: Array) -> Point:
        local = self._local(x)
        step, beliefs = self._sent(local, x) - x, log_softmax(local)
        log_z = logsumexp(local, axis=1).sum() + self._pair_sums(beliefs, x) + self.model.offset
        residual, means = jnp.max(jnp.abs(step), initial=0), self.clamp.impose(jnp.exp(beliefs))
        return Point(x, step, jnp.ones_like(residual), means, -log_z, residual)

    def newton_step(self, point: Point) -> Array:
        tol = 16 * epsilon(point.x.dtype)
        return approach(jax.linearize(self._image, point.x)[1], point.step, lambda y: y, tol).x

    def solve_linear(self, x: Array, rhs: Array, *, transpose: bool) -> Array:
        jacobian: Operator = jax.linearize(self._image, x)[1]
        backwards = jax.linear_transpose(jacobian, x)
        return solve_affine(
            (lambda y: backwards(y)[0]) if transpose else jacobian, rhs, lambda y: y
        )

    def beliefs(self, x: Array) -> Beliefs:
        return Beliefs(self.model.fields + self.graph.into_targets(x))

    def hessian(self, x: Array) -> Operator:
        return self._hessian(x)

    def _hessian(self, x: Array) -> Operator:
        # Let M be the matrix of correlations of a pair. The scaled Hessian of G has the diagonal
        # blocks I + Σ ((I - MMᵀ)⁻¹ - I), and the off-diagonal blocks -(I - MMᵀ)⁻¹M.
        local, eps = self._local(x), epsilon(x.dtype)
        joint = log_softmax(self._pair_weights(log_softmax(local), x), axis=(2, 3))
        roots = (logsumexp(joint, 3, keepdims=True) + logsumexp(joint, 2, keepdims=True)) / 2
        correlations = (1 - eps**0.5) * (jnp.exp(joint - roots) - jnp.exp(roots))
        series = _geometric_series(matmul(correlations, correlations.swapaxes(2, 3)))
        diagonal, off_diagonal = (
            self.graph.into_targets(series),
            correlations + matmul(series, correlations),
        )

        def hessian(y: Array) -> Array:
            inputs = jnp.sum(off_diagonal * self.graph.at_sources(y)[:, :, None], axis=3)
            return y + jnp.sum(diagonal * y[:, None], axis=2) - self.graph.into_targets(inputs)

        return hessian

    def instability(self, point: Point, needed: Array) -> tuple[Bool[Array, ""], Array]:
        x, local = point.x, self._local(point.x)
        start = fixed_noise(local) + uniform_field(local) / 2
        saddle, descent = probe(self._hessian(x), start, needed)
        shift = descent.direction / (self.model.units.deviations_at(local, self.model.beta) + 0.01)
        return saddle, jax.jvp(lambda u: self._sent(u, x), (local,), (shift,))[1]

    def within_validity(self, point: Point, needed: Array) -> Bool[Array, ""]:
        return self._has_entropy(point.x)

    def covariance(self, x: Array) -> Float[Array, "n q n q"]:
        local = self._local(x)

        def column(push: Array) -> Array:
            push = self.clamp.free(push.reshape(local.shape))
            change = self._propagate(x, jax.jvp(lambda u: self._sent(u, x), (local,), (push,))[1])
            moved = push + self.graph.into_targets(change)
            return jax.jvp(jax.nn.softmax, (local,), (moved,))[1].ravel()

        matrix = jax.lax.map(column, jnp.eye(local.size, dtype=x.dtype))
        return ((matrix + matrix.T) / 2).reshape(2 * local.shape)

    def _image(self, x: Array) -> Array:
        return self._sent(self._local(x), x)

    def _local(self, x: Array) -> Array:
        local = self.model.fields + self.graph.into_targets(x)
        return self.model.units.restrict(local, self.clamp)

    def _tables(self) -> Float[Array, "*edges q q"]:
        return self.graph.edge_tables(self.model.state_table("Bethe"))

    def _sent(self, local: Array, x: Array) -> Array:
        cavity = log_softmax(self.graph.at_sources(local) - self.graph.reversed(x))
        messages = logsumexp(self._tables() + cavity[:, :, None], axis=3)
        return messages - messages.mean(axis=2, keepdims=True)

    def _pair_weights(self, beliefs: Array, x: Array) -> Float[Array, "*edges q q"]:
        cavity = self.graph.at_targets(beliefs) - x
        return self._tables() + cavity[..., None] + self.graph.reversed(cavity)[:, :, None]

    def _pair_sums(self, beliefs: Array, x: Array) -> Array:
        # `apart` is zero in exact arithmetic. For an uncoupled pair it has the same rounding error
        # as the pair's sum, so subtracting it cancels that error.
        targets, sources = self.graph.at_targets(beliefs), self.graph.at_sources(beliefs)
        apart = logsumexp(targets[..., None] + sources[:, :, None], axis=(2, 3))
        return self.graph.total(logsumexp(self._pair_weights(beliefs, x), (2, 3)) - apart) / 2


def category_interaction(
    messages_class: type[CategoryMessages], model: Any, m: Array
) -> Float[Array, ""]:
    """Return the Bethe interaction, finding each pair's distribution from the dual problem."""

    def dual(x: Array, model: Any, m: Array) -> Array:
        messages = messages_class(model, clamp := model.units.saturated(m, NO_HINT))
        beliefs = model.units.restrict(model.units.fields_for(m, model.beta, NO_HINT), clamp)
        # The dual does not change if a constant is added to a message, and does not depend on the
        # entries of impossible states. A quadratic penalty removes these flat directions.
        level = jnp.sum(x * messages.graph.at_targets(m), axis=2)
        idle = inner(level, level) + jnp.sum(
            jnp.where(messages.graph.at_targets(clamp.mask), x, 0) ** 2
        )
        return messages._pair_sums(beliefs, x) + messages.graph.total(level) + idle / 2

    frozen, tol = stop_gradient((model, m)), default_tolerance(m)
    start = jnp.zeros_like(model.operator.at_sources(frozen[1]))
    found = lbfgs(lambda x: jax.value_and_grad(dual)(x, *frozen), start, tol=tol, max_steps=5000)
    x = differentiable_minimum(lambda x: jax.grad(dual)(x, model, m), found.x)
    return nan_unless(found.residual <= 100 * tol, -dual(x, model, m))


def _geometric_series(matrices: Array) -> Array:
    """Return B + B² + … for each small matrix B.

    This uses repeated squaring, because LAPACK would invert the matrices one at a time.
    """

    def double(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        total, power = carry
        return total + matmul(power, total), matmul(power, power)

    def unfinished(carry: tuple[Array, Array]) -> Array:
        size = jnp.max(jnp.abs(carry[1]), initial=0)
        return (size > epsilon(size.dtype) ** 0.5) & (size < 2)

    return jax.lax.while_loop(unfinished, double, (matrices, matrices))[0]
