"""The exact Gibbs free energy, by enumeration."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._fixed_point.implicit import nan_unless, stop_gradient
from .._fixed_point.linear import Operator
from .._fixed_point.minimise import Quadratic, differentiable_minimum, trust_region
from .._fixed_point.problem import Point, default_tolerance
from .._models.base import AbstractModel
from .._models.clamp import Clamp
from .._models.exact_sums import exact_local_fields, exact_sums
from .._support.arrays import epsilon, inner, matmul
from .._support.linalg import inverse
from .base import AbstractFreeEnergy
from .equations import AbstractEquations, Spread


class Exact(AbstractFreeEnergy):
    """The true free energy, by summing over all states in chunks.

    The limit is 30 spins for `Ising` and `SparseIsing`, and 2²⁶ states for the other families; of
    an `RBM`, only those of the smaller layer count. `solve` takes no steps. G at other means is
    the Legendre transform of log Z, which costs a sum for each Newton step.
    """

    def interaction(self, model: AbstractModel, m: Float[Array, " n *q"]) -> Float[Array, ""]:
        """The maximum over θ of θ·m - log Z(W, θ), plus the entropy of independent units."""
        clamp = model._saturated(m)
        free = clamp.free(jnp.ones_like(m))
        level = free / jnp.sqrt(jnp.maximum(jnp.sum(free, axis=-1, keepdims=True), 1))

        def idle(theta: Array) -> Array:
            """The part of θ that moves no mean, which is held at zero."""
            theta = theta.reshape(m.shape)
            return (theta - model._project(level, clamp.free(theta))).ravel()

        def expand(model: AbstractModel, target: Array, theta: Array) -> Quadratic:
            fields = (theta - idle(theta)).reshape(m.shape)
            log_z, means, covariance = exact_sums(model._with_fields(fields), clamp)
            gap = (means - target).ravel()
            hessian = covariance().reshape(m.size, m.size) + jax.jacfwd(idle)(theta)
            value = log_z - inner(fields, target) + inner(theta, idle(theta)) / 2
            return Quadratic(value, gap + idle(theta - gap), hessian)

        (frozen, goal), tol = stop_gradient((model, m)), default_tolerance(m)
        start = model._local_fields(goal).ravel()
        theta, found = trust_region(lambda x: expand(frozen, goal, x), start - idle(start), tol)
        theta = differentiable_minimum(lambda theta: expand(model, m, theta).gradient, theta)
        # Held entries have no entropy, but an infinite slope, so they stand at zero instead.
        zero = jnp.zeros_like(m)
        entropy = model.entropy(clamp.free(m)) + model.entropy(stop_gradient(clamp.values))
        entropy -= model.entropy(zero)
        value = entropy + model.offset - expand(model, m, theta).value
        return nan_unless(jnp.max(jnp.abs(found.gradient)) <= 100 * tol, value)

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        if not self._inherits_interaction(Exact):
            return super()._equations(model, beta, clamp)
        model = model._scaled(beta)
        return _Solved(model, clamp, *exact_sums(model, clamp))


class _Solved(AbstractEquations):
    """Equations whose map is constant: the state is the means, and they are known."""

    model: AbstractModel
    clamp: Clamp
    log_z: Float[Array, ""]
    means: Float[Array, " n *q"]
    find_covariance: Callable[[], Array]

    def start(self, means: Array | None) -> Array:
        return self.means

    def evaluate(self, x: Array) -> Point:
        step = self.means - x
        return Point(x, step, jnp.ones_like(x), x, -self.log_z, jnp.max(jnp.abs(step)))

    def improves(self, old: Point, new: Point) -> Bool[Array, ""]:
        return new.residual <= old.residual

    def sweep(self, x: Array) -> Array:
        return self.means

    def newton_step(self, point: Point) -> Array:
        return point.step

    def solve_linear(self, x: Array, rhs: Array, *, transpose: bool) -> Array:
        return rhs

    def instability(self, point: Point, needed: Array) -> tuple[Bool[Array, ""], Array]:
        return needed & False, jnp.ones_like(point.x)

    def local_fields(self, x: Array) -> Array:
        return exact_local_fields(self.model, self.clamp)

    def hessian(self, x: Array) -> Operator:
        # It is the inverse of the scaled covariance. Beside a saturated unit that is rounding.
        local = self.model._restricted(self.local_fields(x), self.clamp)
        deviation = self.clamp.free(self.model._deviation(local))
        known = deviation**2 > epsilon(x.dtype) ** 0.5
        scale = jnp.where(known, 1 / jnp.where(known, deviation, 1), 0)
        spread = Spread(deviation, self.model._project)
        excess = self.find_covariance() - spread.outside(jnp.eye(x.size, dtype=x.dtype))
        excess = excess.reshape(x.size, -1) * jnp.outer(scale, scale)
        matrix = inverse(jnp.eye(x.size, dtype=x.dtype) + excess)
        return lambda y: matmul(matrix, y.ravel()).reshape(x.shape)

    def covariance(self, x: Array) -> Array:
        return self.find_covariance()
