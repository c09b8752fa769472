"""The expectation propagation equations, which `solve` iterates under adaptive TAP."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._fixed_point.anderson import Anderson
from ..._fixed_point.driver import AbstractSolver, Outcome, Plan
from ..._fixed_point.implicit import stop_gradient
from ..._fixed_point.linear import Operator, conjugate_gradients, largest
from ..._fixed_point.problem import AbstractProblem, Point
from ..._models.model import AbstractModel, tolerance_for
from ..._support.arrays import epsilon, inner, matmul, peak
from ...units._base import Hint, are_spins
from ...units._clamp import Clamp
from ...units._self_coupled import self_couplings_of
from ..equations import AbstractEquations, Beliefs
from .curvature import Curvature
from .sites import Cavity, GaussianSites

_NARROWING = 0.6  # One step shrinks a unit's standard deviation to no less than this fraction.
# At the default tolerance, the error of a small unit is at most this fraction of its resolution.
_LARGEST_ERROR = 0.01


class Propagation(GaussianSites, AbstractProblem, AbstractEquations):
    """The equations of expectation propagation.

    The state has two rows: the means μ of the Gaussian model, and the standard deviations σ of the
    sites. A tilted unit has the field h + Wμ - Vμ, and at a fixed point its mean is μ. The usual
    choice of state, the precisions and fields of the sites, would be infinite for a clamped or
    saturated unit.
    """

    clamp: Clamp
    # A unit's resolution is roughly how far it can move while the other units are fixed.
    resolutions: Float[Array, " n"]
    tolerance: Float[Array, ""]  # the default tolerance
    hessian_is_smooth: ClassVar[bool] = True
    # A step is so expensive that it is not worth trying plain steps first.
    default_rule: ClassVar[Any] = Anderson()

    def __init__(self, model: AbstractModel, beta: Array, clamp: Clamp) -> None:
        super().__init__(model, beta)
        self.clamp = clamp
        model, beta, base_beta = stop_gradient((model, beta, self.base_beta))
        variances = 1 / (1 + jnp.maximum(-base_beta * model.self_couplings, 0))
        if (tails := model.units.tail_variances(model.fields, base_beta)) is not None:
            variances = jnp.where(tails > 0, tails, variances)
        self.resolutions, self.tolerance = jnp.sqrt(variances), tolerance_for(model, 1 / beta)

    def start(self, means: Array | None) -> Array:
        units, beta, local = self.model.units, self.base_beta, self.beta * self.model.fields
        if means is not None:
            local += self._induced(self.clamp.impose(means))
        elif self_couplings_of(units, local) is not None:
            return self._start_from_prior()
        deviations = self.first_deviations(self.free(units.deviations_at(local, beta)) ** 2)
        return self._state(units.means_at(local, beta) if means is None else means, deviations)

    def run(
        self, solver: AbstractSolver, at_temperature: Callable, x: Array, plan: Plan
    ) -> Outcome:
        return solver._run(self, at_temperature, x, plan)

    def deviations(self, x: Array) -> Array:
        return self.free(x[1])

    def free(self, values: Array) -> Array:
        return self.clamp.free(values)

    def point(self, x: Array, cavity: Cavity) -> Point:
        units, beta = cavity.tilted, self.base_beta
        centres, deviations = self.clamp.impose(x[0]), self.deviations(x)
        fields = self._cavity_fields(x, cavity)
        means = self.clamp.impose(units.means_at(fields, beta))

        # Update the means first, and compute the variances in the resulting fields. If both are
        # updated at once, the iteration spirals away from many solutions of a sparse regression.
        shift = (means - centres) / cavity.widening
        spread = cavity.screened.times(shift)
        later = fields + self.free(spread - cavity.screened.diagonal * shift) / cavity.widening
        widths = self.free(units.deviations_at(later, beta))
        # If a unit's variance shrank faster than the means converge, it could freeze at a wrong
        # value.
        present = jnp.abs(deviations) * cavity.widening**0.5
        narrowest = _NARROWING * jnp.minimum(present, peak(widths))
        wanted = cavity.deviations_for(jnp.maximum(widths, narrowest))
        image = self._state(centres + shift + deviations**2 * spread, wanted)

        log_partitions = units.clamped_log_partitions(fields, beta, self.clamp) + cavity.left_out
        direct = self.beta * self.model.fields + self._induced(centres) / 2
        coupled = centres * (direct - fields - cavity.reactions * centres / 2)
        value = (
            jnp.sum(cavity.log_dets() / 2 - log_partitions - coupled)
            - self.beta * self.model.offset
        )

        gaps = jnp.maximum(jnp.abs(means - centres), jnp.abs(widths - present))
        residual = peak(gaps / self._scales(means, widths), image[0] + value)
        weight = jnp.broadcast_to(1 / self.resolutions[None], x.shape)
        return Point(x, image - x, weight, means, value, residual, cavity.screened)

    def sweep(self, x: Array) -> Array:
        def update(unit: Array, x: Array) -> Array:
            return x.at[:, unit].add(self.evaluate(x).step[:, unit])

        return jax.lax.fori_loop(0, x.shape[1], update, x)

    def newton_step(self, point: Point) -> Array:
        move = self.solve_linear(point.x, point.step, transpose=False)
        return jnp.where(inner(move, point.step) > 0, move, point.step)

    def instability(self, point: Point, needed: Array) -> tuple[Bool[Array, ""], Array]:
        cavity = self.cavity_of(point.x, point.saved)
        unstable, direction = self._curvature(point.x, cavity).instability(needed)
        return unstable, jax.vmap(self.free)(direction)

    def beliefs(self, x: Array) -> Beliefs:
        units, beta, centres = self.model.units, self.base_beta, self.clamp.impose(x[0])
        weiss = self.free(self.beta * self.model.fields + self._induced(centres))
        hint = Hint(self.clamp.mask, stop_gradient(weiss))
        if not units.offers("states"):
            return Beliefs(units.fields_for(centres, beta, hint))
        cavity = self.cavity(x)
        fields = self._cavity_fields(x, cavity)
        if are_spins(units):
            return Beliefs(fields)
        table: Any = cavity.tilted.state_table(fields, beta)
        local = units.fields_for(table.means(fields), beta, hint)
        return Beliefs(local, table.within(self.clamp).logits(fields))

    def covariance(self, x: Array) -> Float[Array, "n n"]:
        return self._curvature(x, self.cavity(x)).covariance()

    def hessian(self, x: Array) -> Operator:
        untilted = self.model.units.deviations_at(self.beliefs(x).local_fields, self.base_beta)
        matrix = self._curvature(x, self.cavity(x)).hessian(self.free(untilted))
        return lambda y: matmul(matrix, y)

    def _start_from_prior(self) -> Array:
        """Return a start whose sites have the moments of the units without their self-couplings.

        Negative self-couplings usually come from a likelihood, as the couplings do, and the Onsager
        coefficients later offset them. Including the self-couplings alone would make the initial
        variances far too small.
        """
        reactions = jnp.maximum(-self.base_beta * self.model.self_couplings, 0)
        prior, zeros = self.tilted(reactions), jnp.zeros_like(reactions)
        means = self.clamp.impose(prior.means_at(zeros, self.base_beta))
        widths = self.free(prior.deviations_at(zeros, self.base_beta))
        widths *= jax.lax.rsqrt(1 + widths**2 * reactions)
        # The first row must be the Gaussian model's means, which takes a linear solve.
        push = widths * (self.beta * self.model.fields + self._induced(means) - reactions * means)
        scale = largest(stop_gradient(push))
        frozen, rhs, fixed = stop_gradient((self, push / scale, widths))
        # The tolerance is tight because the cavity fields magnify this error when noise is low.
        tol = epsilon(rhs.dtype)
        move = conjugate_gradients(lambda y: y - fixed * frozen._induced(fixed * y), rhs, tol)
        return self._state(means + widths * scale * move.solution, widths)

    def _scales(self, means: Array, widths: Array) -> Float[Array, " n"]:
        """Return the scale by which each unit's error is divided to give the residual.

        Units may have different scales, so each unit's size is measured relative to its resolution.
        The largest unit determines the rounding error of all units, so it sets a common scale. That
        scale is capped, so that a large unit cannot hide an error that matters in a small unit.
        """
        sizes = jnp.maximum(jnp.abs(self.free(means)), widths)
        if (table := self.model.units.state_table(means, self.base_beta)) is not None:
            # A discrete unit that is almost always in the state 0 has tiny moments, so take its
            # scale from its states.
            sizes = jnp.maximum(sizes, jnp.minimum(jnp.abs(table.states).max(axis=1), 1))
        common = jnp.minimum(largest(sizes / self.resolutions), _LARGEST_ERROR / self.tolerance)
        return jnp.maximum(sizes, common * self.resolutions)

    def _state(self, centres: Array, deviations: Array) -> Array:
        return jnp.stack([self.clamp.impose(centres), self.free(deviations)])

    def _induced(self, centres: Array) -> Array:
        return self.beta * self.model.pairwise_operator().multiply(centres)

    def _cavity_fields(self, x: Array, cavity: Cavity) -> Array:
        """Return the fields on the tilted units."""
        centres = self.clamp.impose(x[0])
        direct = self.beta * self.model.fields + self._induced(centres)
        return self.free(direct - cavity.reactions * centres)

    def _curvature(self, x: Array, cavity: Cavity) -> Curvature:
        def moments(fields: Array, reactions: Array) -> tuple[Array, Array]:
            units, beta = self.tilted(reactions), self.base_beta
            return units.means_at(fields, beta), self.free(units.deviations_at(fields, beta))

        fields = self._cavity_fields(x, cavity)
        return Curvature.of(moments, fields, cavity, self.deviations(x), self._induced)
