"""Belief propagation between Potts units. Messages are (target, source, the target's state)."""

import jax
import jax.numpy as jnp
from jax.nn import log_softmax, logsumexp
from jaxtyping import Array, Bool, Float

from .._fixed_point.implicit import nan_unless, stop_gradient
from .._fixed_point.linear import Operator
from .._fixed_point.minimise import differentiable_minimum
from .._fixed_point.nonsymmetric import approach, solve_affine
from .._fixed_point.problem import Point, default_tolerance
from .._fixed_point.quasi_newton import lbfgs
from .._models.clamp import Clamp
from .._models.potts import Potts
from .._support.arrays import epsilon, fixed_noise, inner, matmul
from .equations import probe
from .messages import AbstractMessages


class PottsMessages(AbstractMessages):
    """Each message sums to zero over its target's states."""

    model: Potts

    @classmethod
    def of(cls, model: Potts, clamp: Clamp) -> "PottsMessages":
        return cls(model, clamp)

    @classmethod
    def interaction(cls, model: Potts, m: Array) -> Float[Array, ""]:
        """Each pair's distribution is its best with these marginals, found from its dual."""

        def dual(x: Array, model: Potts, m: Array) -> Array:
            clamp = model._saturated(m)
            beliefs = model._restricted(model._local_fields(m), clamp)
            # The dual is flat along a constant message, and at a state that cannot occur.
            level = jnp.sum(x * m[:, None], axis=2)
            idle = inner(level, level) + jnp.sum(jnp.where(clamp.mask[:, None], x, 0) ** 2)
            return cls(model, clamp)._pair_sums(beliefs, x) + level.sum() + idle / 2

        frozen, tol = stop_gradient((model, m)), default_tolerance(m)
        start = jnp.zeros_like(m, shape=(len(m), *m.shape))
        found = lbfgs(
            lambda x: jax.value_and_grad(dual)(x, *frozen), start, tol=tol, max_steps=5000
        )
        x = differentiable_minimum(lambda x: jax.grad(dual)(x, model, m), found.x)
        return nan_unless(found.residual <= 100 * tol, -dual(x, model, m))

    def start(self, means: Array | None) -> Array:
        n, q = self.model.fields.shape
        x = jnp.zeros_like(self.model.fields, shape=(n, n, q))
        if means is None:
            return self._image(x)
        local = self.model._restricted(self.model._local_fields(means), self.clamp)
        return self._sent(local, self._sent(local, x))

    def evaluate(self, x: Array) -> Point:
        local = self._local(x)
        step, beliefs = self._sent(local, x) - x, log_softmax(local)
        log_z = logsumexp(local, axis=1).sum() + self._pair_sums(beliefs, x) + self.model.offset
        residual, means = jnp.max(jnp.abs(step)), self.clamp.impose(jnp.exp(beliefs))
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

    def local_fields(self, x: Array) -> Array:
        return self.model.fields + x.sum(axis=1)

    def hessian(self, x: Array) -> Operator:
        # With M a pair's correlations, G's scaled Hessian has I + Σ ((I - MMᵀ)⁻¹ - I) on its
        # diagonal, and -(I - MMᵀ)⁻¹M off it.
        local, eps = self._local(x), epsilon(x.dtype)
        joint = log_softmax(self._pair_weights(log_softmax(local), x), axis=(2, 3))
        roots = (logsumexp(joint, 3, keepdims=True) + logsumexp(joint, 2, keepdims=True)) / 2
        correlations = (1 - eps**0.5) * (jnp.exp(joint - roots) - jnp.exp(roots))
        echoes = _geometric_series(matmul(correlations, correlations.swapaxes(2, 3)))
        own, links = echoes.sum(axis=1), correlations + matmul(echoes, correlations)

        def hessian(y: Array) -> Array:
            return y + jnp.sum(own * y[:, None], axis=2) - jnp.sum(links * y[None, :, None], (1, 3))

        return hessian

    def instability(self, point: Point, needed: Array) -> tuple[Bool[Array, ""], Array]:
        x, local = point.x, self._local(point.x)
        start = fixed_noise(local) + self.model._uniform_field() / 2
        saddle, descent = probe(self.hessian(x), start, needed)
        shift = descent.direction / (self.model._deviation(local) + 0.01)
        return saddle, jax.jvp(lambda u: self._sent(u, x), (local,), (shift,))[1]

    def within_validity(self, point: Point, needed: Array) -> Bool[Array, ""]:
        return self._has_entropy(point.x)

    def covariance(self, x: Array) -> Float[Array, "n q n q"]:
        local = self._local(x)

        def column(push: Array) -> Array:
            push = self.clamp.free(push.reshape(local.shape))
            change = self._answer(x, jax.jvp(lambda u: self._sent(u, x), (local,), (push,))[1])
            return jax.jvp(jax.nn.softmax, (local,), (push + change.sum(axis=1),))[1].ravel()

        matrix = jax.lax.map(column, jnp.eye(local.size, dtype=x.dtype))
        return ((matrix + matrix.T) / 2).reshape(2 * local.shape)

    def _sources(self) -> Array:
        return jnp.arange(len(self.model.fields))[None, :, None]

    def _image(self, x: Array) -> Array:
        return self._sent(self._local(x), x)

    def _local(self, x: Array) -> Array:
        return self.model._restricted(self.local_fields(x), self.clamp)

    def _tables(self) -> Float[Array, "n n q q"]:
        return self.model.couplings.transpose(0, 2, 1, 3)

    def _sent(self, local: Array, x: Array) -> Array:
        cavity = log_softmax(local[None] - x.swapaxes(0, 1))
        messages = logsumexp(self._tables() + cavity[:, :, None], axis=3)
        return messages - messages.mean(axis=2, keepdims=True)

    def _pair_weights(self, beliefs: Array, x: Array) -> Float[Array, "n n q q"]:
        cavity = beliefs[:, None] - x
        return self._tables() + cavity[..., None] + cavity.swapaxes(0, 1)[:, :, None]

    def _pair_sums(self, beliefs: Array, x: Array) -> Array:
        # The second sum is zero, but rounds as the first does for a pair that is not coupled.
        apart = logsumexp(beliefs[:, None, :, None] + beliefs[None, :, None], axis=(2, 3))
        return jnp.sum(logsumexp(self._pair_weights(beliefs, x), axis=(2, 3)) - apart) / 2


def _geometric_series(matrices: Array) -> Array:
    """B + B² + … for each small matrix B, by squaring: LAPACK would take them one at a time."""

    def double(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        total, power = carry
        return total + matmul(power, total), matmul(power, power)

    def unfinished(carry: tuple[Array, Array]) -> Array:
        size = jnp.max(jnp.abs(carry[1]))
        return (size > epsilon(size.dtype) ** 0.5) & (size < 2)

    return jax.lax.while_loop(unfinished, double, (matrices, matrices))[0]
