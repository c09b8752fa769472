"""The exact Gibbs free energy, by enumeration."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._fixed_point.implicit import nan_unless, stop_gradient
from .._fixed_point.linear import Operator
from .._fixed_point.minimise import Quadratic, differentiable_minimum, trust_region
from .._fixed_point.problem import Point, default_tolerance
from .._models.base import AbstractModel, system_of
from .._models.exact_sums import exact_log_marginals, exact_sums
from .._models.system import System
from .._support.arrays import inner
from ..units._clamp import NEVER, Clamp
from .base import AbstractFreeEnergy, inherits_interaction
from .equations import AbstractEquations, Beliefs, has_own_marginals, hessian_from_covariance


class Exact(AbstractFreeEnergy):
    """The true free energy, by summing over all states in chunks.

    The limit is 30 spins in pairs, and otherwise 2²⁶ states. Of two layers, only the smaller needs
    a list of states, and only its states count. `solve` takes no steps. G at other means is the
    Legendre transform of log Z, which costs a sum for each Newton step.
    """

    def interaction(self, model: AbstractModel, m: Float[Array, " n *q"]) -> Float[Array, ""]:
        """The maximum over θ of θ·m - log Z(W, θ), plus the entropy of independent units."""
        system = system_of(model)
        law, clamp = system.law, system.law.saturated(m)
        free = clamp.free(jnp.ones_like(m))
        level = free / jnp.sqrt(jnp.maximum(jnp.sum(free, axis=-1, keepdims=True), 1))

        def idle(theta: Array) -> Array:
            """The part of θ that moves no mean, which is held at zero."""
            theta = theta.reshape(m.shape)
            return (theta - law.project(level, clamp.free(theta))).ravel()

        def expand(system: System, target: Array, theta: Array) -> Quadratic:
            fields = (theta - idle(theta)).reshape(m.shape)
            log_z, means, covariance = exact_sums(system.replace(fields=fields), clamp)
            gap = (means - target).ravel()
            hessian = covariance().reshape(m.size, m.size) + jax.jacfwd(idle)(theta)
            value = log_z - inner(fields, target) + inner(theta, idle(theta)) / 2
            return Quadratic(value, gap + idle(theta - gap), hessian)

        (frozen, goal), tol = stop_gradient((system, m)), default_tolerance(m)
        start = frozen.law.fields_of(goal).ravel()
        theta, found = trust_region(lambda x: expand(frozen, goal, x), start - idle(start), tol)
        theta = differentiable_minimum(lambda theta: expand(system, m, theta).gradient, theta)
        entropy = law.around(clamp.mask).entropy(m)
        value = entropy + system.offset - expand(system, m, theta).value
        return nan_unless(jnp.max(jnp.abs(found.gradient)) <= 100 * tol, value)

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        if not inherits_interaction(self, Exact):
            return super()._equations(model, beta, clamp)
        system = system_of(model).scaled(beta)
        return _Solved(system, clamp, *exact_sums(system, clamp))


class _Solved(AbstractEquations):
    """Equations whose map is constant: the state is the means, and they are known."""

    system: System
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

    def beliefs(self, x: Array) -> Beliefs:
        law = self.system.law.around(self.clamp.mask)
        if not law.offers("states"):
            return Beliefs(law.fields_of(x))
        logits = exact_log_marginals(self.system, self.clamp, self.means)
        if has_own_marginals(law):
            ruled_out = law.listed("Exact").within(self.clamp).log_weights <= NEVER / 2
            return Beliefs(law.fields_of(x), jnp.where(ruled_out, NEVER, logits))
        return Beliefs((logits[:, 1] - logits[:, 0]) / 2 if law.is_spin else logits)

    def hessian(self, x: Array) -> Operator:
        local = self.beliefs(x).local_fields
        return hessian_from_covariance(self.system.law, self.clamp, local, self.find_covariance())

    def covariance(self, x: Array) -> Array:
        return self.find_covariance()
