"""The stationarity conditions of a free energy, as a fixed-point problem."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._fixed_point.linear import Descent, Operator, conjugate_gradients, solve_spd
from .._fixed_point.minimise import change_or_estimate
from .._fixed_point.problem import AbstractProblem, Point
from .._models.base import AbstractModel
from .._models.clamp import Clamp
from .._support.arrays import epsilon, fixed_noise, peak
from .._support.linalg import inverse_spd

# The probe misses an unstable direction only if its overlap with unit noise is below this.
PROBE_TOLERANCE = 1e-3
PROBE_STEPS = 300


def probe(hessian: Operator, start: Array, needed: Array) -> tuple[Bool[Array, ""], Descent]:
    """Whether a scaled Hessian has negative curvature. Zero to rounding is a critical point."""
    descent = conjugate_gradients(hessian, start, PROBE_TOLERANCE, PROBE_STEPS, needed)
    return descent.curvature < -100 * epsilon(start.dtype) * descent.length, descent


class AbstractEquations(AbstractProblem):
    """A free energy bound to a model, a temperature and a clamp.

    The state x is the free energy's own affair. A point's output is the means, and its value G.
    """

    @abc.abstractmethod
    def start(self, means: Array | None) -> Array:
        """A state with about these means, or a cold start."""

    @abc.abstractmethod
    def covariance(self, x: Array) -> Array:
        """The linear-response covariance at a stable fixed point, in the means' shape twice."""

    @abc.abstractmethod
    def local_fields(self, x: Array) -> Array:
        """The fields in which independent units have the means of x, but for the held entries."""

    @abc.abstractmethod
    def hessian(self, x: Array) -> Operator:
        """G's Hessian by the means, between two roots of the covariance of independent units."""

    def finished(self, point: Point) -> Point:
        """The point to report. Where there is a `stride`, this must restore its value."""
        return point


class Spread(NamedTuple):
    """A root S of the covariance SSᵀ of independent units. For spins it is diagonal."""

    deviation: Array
    project: Callable[[Array, Array], Array]

    def __call__(self, y: Array) -> Array:
        return self.deviation * self.project(self.deviation, y)

    def transposed(self, y: Array) -> Array:
        return self.project(self.deviation, self.deviation * y)

    def inside(self, matrix: Array) -> Array:
        """SᵀMS, for a symmetric matrix over the flattened means."""
        scale = jnp.outer(self.deviation, self.deviation)
        return self._projected(scale * jnp.where(scale == 0, 0, matrix))

    def outside(self, matrix: Array) -> Array:
        """SMSᵀ, in the shape of the means twice."""
        scale = jnp.outer(self.deviation, self.deviation)
        return (scale * self._projected(matrix)).reshape(2 * self.deviation.shape)

    def _projected(self, matrix: Array) -> Array:
        def row(y: Array) -> Array:
            return self.project(self.deviation, y.reshape(self.deviation.shape)).ravel()

        return jax.vmap(row, 1, 1)(jax.vmap(row)(matrix))


class Saved(NamedTuple):
    """What a point of `MeanField` keeps."""

    interaction: Array
    reaction: Any = None  # W²v/T², for pairs of spins from order 2


class MeanField(AbstractEquations):
    """u = h/T + pull(m) with m = activation(u), where pull is minus the interaction's gradient.

    The state is the local fields u rather than the means: any u is allowed, so extrapolation
    needs no clipping, and nothing is lost where the means round to ±1. With K the Jacobian of
    the pull and S the `Spread`, all linear algebra uses the symmetric operator I - SᵀKS,
    which is G's Hessian scaled to stay finite. Held entries have u = 0 and S = 0.
    """

    model: AbstractModel
    beta: Float[Array, ""]
    clamp: Clamp
    free_energy: Any

    def interaction_and_pull(self, means: Array) -> tuple[Array, Array]:
        """The interaction, or each unit's share of it, and minus its gradient.

        Closed forms override this and the next two.
        """
        model = self.model._scaled(self.beta)
        value, gradient = jax.value_and_grad(lambda m: self.free_energy.interaction(model, m))(
            means
        )
        return value, -gradient

    def unit_pull(self, means: Array, unit: Array) -> Array:
        """One entry of the pull."""
        return self.interaction_and_pull(means)[1][unit]

    def stiffness_matrix(self, means: Array) -> Float[Array, "n n"]:
        """K in full, a few rows at a time: from order 3, each row needs n² memory."""
        n = means.size
        basis = jnp.eye(n, dtype=means.dtype).reshape(n, *means.shape)
        rows = jax.lax.map(self._stiffness(means), basis, batch_size=max(1, 2**22 // n**2))
        return rows.reshape(n, n)

    def start(self, means: Array | None) -> Array:
        if means is None:
            return self.clamp.free(self.beta * self.model.fields)
        return self.clamp.free(self.model._local_fields(means))

    def evaluate(self, x: Array) -> Point:
        means = self._means(x)
        interaction, pull = self.interaction_and_pull(means)
        image = self.clamp.free(self.beta * self.model.fields + pull)
        step, value = image - x, self._value(x, means, interaction)
        fixed_x, fixed_step = jax.lax.stop_gradient((x, step))
        change = jax.lax.stop_gradient(jnp.abs(self._means(image) - means))
        residual = peak(change, step if self.stride else step + value)  # cheap steps need no value
        # The second term notices a unit that is saturated on the wrong side.
        weight = self._deviation(fixed_x) + jnp.sqrt(change / (1 + jnp.abs(fixed_step)))
        return Point(x, step, weight, means, value, residual, self._saved(means, interaction))

    def finished(self, point: Point) -> Point:
        if not self.stride:
            return point
        return point._replace(value=self._value(point.x, point.output, point.saved.interaction))

    def local_fields(self, x: Array) -> Array:
        return x

    def hessian(self, x: Array) -> Operator:
        return self._linearised(x)[2]

    def improves(self, old: Point, new: Point) -> Bool[Array, ""]:
        # G's gradient by x is -SSᵀ·step, so the trapezoid rule estimates G's change.
        spreads = ((self._spread(point.x), point.step) for point in (old, new))
        slopes = sum(spread(spread.transposed(step)) for spread, step in spreads)
        estimate = -jnp.sum(slopes * (new.x - old.x)) / 2
        change = change_or_estimate(old.value, new.value, estimate, old.x.size)
        return (change <= 0) & jnp.isfinite(new.residual + new.value)

    def sweep(self, x: Array) -> Array:
        def update(unit: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            x, means = carry
            own = Clamp(self.clamp.mask[unit], self.clamp.values[unit])
            local = own.free(self.beta * self.model.fields[unit] + self.unit_pull(means, unit))
            mean = own.impose(self.model._activation(self.model._restricted(local, own)))
            return x.at[unit].set(local), means.at[unit].set(mean)

        return jax.lax.fori_loop(0, len(x), update, (x, self._means(x)))[0]

    def newton_step(self, point: Point) -> Array:
        spread, stiffness, hessian = self._linearised(point.x)
        rhs = spread.transposed(point.step)
        forcing = jnp.clip(point.residual, epsilon(rhs.dtype) ** 0.5, 0.1)
        descent = conjugate_gradients(hessian, rhs, forcing * jnp.linalg.norm(rhs))
        return point.step + stiffness(spread(descent.solution))

    def solve_linear(self, x: Array, rhs: Array, *, transpose: bool) -> Array:
        # J = KSSᵀ, and (I - J)⁻¹ = I + KS (I - SᵀKS)⁻¹ Sᵀ.
        spread, stiffness, hessian = self._linearised(x)
        if transpose:
            rest = spread(solve_spd(hessian, spread.transposed(stiffness(rhs))))
        else:
            rest = stiffness(spread(solve_spd(hessian, spread.transposed(rhs))))
        return rhs + rest

    def instability(self, point: Point, needed: Array) -> tuple[Bool[Array, ""], Array]:
        spread, _, hessian = self._linearised(point.x, point.saved)
        saddle, descent = probe(hessian, self._noise(point.x), needed)
        # For the direction d this is KSd, but for saturated units, which follow the others.
        away = descent.direction - descent.image
        return saddle, away / (spread.deviation + epsilon(away.dtype) ** 0.5)

    def covariance(self, x: Array) -> Array:
        spread = self._spread(x)
        scaled = spread.inside(self.stiffness_matrix(self._means(x)))
        return spread.outside(inverse_spd(jnp.eye(x.size, dtype=x.dtype) - scaled))

    def _value(self, x: Array, means: Array, interaction: Array) -> Float[Array, ""]:
        entropy = self.model._local_entropy(self.model._restricted(x, self.clamp))
        own = self.clamp.free(entropy) + self.beta * self.model.fields * means
        total = jnp.sum(interaction - own) if interaction.ndim else interaction - jnp.sum(own)
        return total - self.beta * self.model.offset

    def _saved(self, means: Array, interaction: Array) -> Saved:
        return Saved(interaction)

    def _means(self, x: Array) -> Array:
        return self.clamp.impose(self.model._activation(self.model._restricted(x, self.clamp)))

    def _deviation(self, x: Array) -> Array:
        return self.clamp.free(self.model._deviation(self.model._restricted(x, self.clamp)))

    def _spread(self, x: Array) -> Spread:
        return Spread(self._deviation(x), self.model._project)

    def _noise(self, x: Array) -> Array:
        # The uniform part makes a ferromagnet leave its saddle as one domain.
        return self.clamp.free(fixed_noise(x) + self.model._uniform_field() / 2)

    def _stiffness(self, means: Array, saved: Saved | None = None) -> Operator:
        """x ↦ Kx, on the free entries."""
        return jax.linearize(lambda m: self.clamp.free(self.interaction_and_pull(m)[1]), means)[1]

    def _linearised(
        self, x: Array, saved: Saved | None = None
    ) -> tuple[Spread, Operator, Operator]:
        """S, K and I - SᵀKS."""
        spread, stiffness = self._spread(x), self._stiffness(self._means(x), saved)
        return spread, stiffness, lambda y: y - spread.transposed(stiffness(spread(y)))
