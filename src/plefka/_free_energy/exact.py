"""The exact Gibbs free energy, by enumeration."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._arrays import inner
from .._fixed_point.implicit import nan_unless, stop_gradient
from .._fixed_point.minimise import Quadratic, differentiable_minimum, trust_region
from .._fixed_point.problem import Point, default_tolerance
from .._models.base import AbstractModel
from .._models.clamp import Clamp, conditioned
from .._models.enumeration import check_enumerable, exact_moments
from .._models.ising import Ising
from .base import AbstractFreeEnergy
from .equations import AbstractEquations


class Exact(AbstractFreeEnergy):
    """The true free energy, by summing over all 2ⁿ states in chunks. The limit is 30 spins.

    `solve` takes no steps, and gives the true means and log Z. G at other means is the Legendre
    transform of log Z, which costs a sum for each Newton step.
    """

    def interaction(self, model: AbstractModel, m: Float[Array, " n"]) -> Float[Array, ""]:
        """The maximum over θ of θ·m - log Z(W, θ), plus the entropy of independent spins."""
        check_enumerable(m.size)
        held = jnp.abs(m) >= 1
        clamp = Clamp(held, jnp.where(held, jnp.sign(m), 0))
        dense = model.to_dense()
        free, target = conditioned(dense._with_fields(jnp.zeros_like(m)), clamp), clamp.free(m)

        def expand(free: Ising, target: Array, theta: Array) -> Quadratic:
            log_z, means, covariance = exact_moments(free._with_fields(free.fields + theta))
            return Quadratic(log_z - inner(theta, target), means - target, covariance)

        (frozen, goal), tol = stop_gradient((free, target)), default_tolerance(m)
        start = dense._local_fields(goal)
        theta, found = trust_region(lambda theta: expand(frozen, goal, theta), start, tol)
        theta = differentiable_minimum(lambda theta: expand(free, target, theta).gradient, theta)
        value = dense.entropy(target) - jnp.log(2.0) * held.sum(dtype=m.dtype) + dense.offset
        value -= expand(free, target, theta).value
        return nan_unless(jnp.max(jnp.abs(found.gradient)) <= 100 * tol, value)

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        if not self._inherits_interaction(Exact):
            return super()._equations(model, beta, clamp)
        check_enumerable(model.fields.size)
        log_z, means, covariance = exact_moments(conditioned(model.to_dense()._scaled(beta), clamp))
        held = clamp.mask[:, None] | clamp.mask[None]
        return _Solved(clamp.impose(means), log_z, jnp.where(held, 0, covariance))


class _Solved(AbstractEquations):
    """Equations whose map is constant: the state is the means, and they are known."""

    means: Float[Array, " n"]
    log_z: Float[Array, ""]
    known_covariance: Float[Array, "n n"]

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

    def instability(self, point: Point) -> tuple[Bool[Array, ""], Array]:
        return jnp.asarray(False), jnp.ones_like(point.x)

    def covariance(self, x: Array) -> Float[Array, "n n"]:
        return self.known_covariance
