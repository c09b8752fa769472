"""Expectation propagation: the equations that `solve` iterates under adaptive TAP."""

from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._fixed_point.driver import AbstractSolver, Outcome, Plan
from ..._fixed_point.implicit import stop_gradient
from ..._fixed_point.linear import Operator
from ..._fixed_point.problem import AbstractProblem, Point
from ..._models.model import AbstractModel
from ..._support.arrays import inner, matmul, peak
from ...units._base import Hint, are_spins
from ...units._clamp import Clamp
from ...units._self_coupled import self_couplings_of
from ..equations import AbstractEquations, Beliefs
from .curvature import Curvature
from .stand_ins import Cavity, StandIns


class Propagation(StandIns, AbstractProblem, AbstractEquations):
    """The state has two rows: the means μ of the Gaussian model, and the stand-ins' σ.

    A tilted unit is in the field h + Wμ - Vμ, and at a fixed point its mean is μ. The usual state,
    which is the stand-ins' precisions and fields, is infinite at a clamped or saturated unit.
    """

    clamp: Clamp
    hessian_is_smooth: ClassVar[bool] = True
    has_cheap_steps: ClassVar[bool] = False

    def __init__(self, model: AbstractModel, beta: Array, clamp: Clamp) -> None:
        super().__init__(model, beta)
        self.clamp = clamp

    def start(self, means: Array | None) -> Array:
        units, beta, local = self.model.units, self.base_beta, self.beta * self.model.fields
        if means is not None:
            local = units.fields_for(means, beta, Hint(self.clamp.mask))
        elif self_couplings_of(units, local) is not None:
            return self._start_from_prior()
        means, variances = units.means_at(local, beta), units.deviations_at(local, beta) ** 2
        return self._state(means, self.first_deviations(self.free(variances)))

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
        induced = self._induced(centres)
        fields = self._cavity_fields(centres, induced, cavity)
        means = self.clamp.impose(units.means_at(fields, beta))

        # The means move first, and the variances are those in the fields that result. If both
        # move at once, the steps spiral away from many solutions of a sparse regression.
        own = (means - centres) / cavity.widening
        spread = cavity.screened.times(own)
        later = fields + self.free(spread - cavity.screened.diagonal * own) / cavity.widening
        widths = self.free(units.deviations_at(later, beta))
        image = self._state(centres + own + deviations**2 * spread, cavity.deviations_for(widths))

        log_z = units.clamped_log_partitions(fields, beta, self.clamp) + cavity.left_out
        log_z += centres * (cavity.reactions * centres - induced) / 2
        log_z += self.beta * self.model.fields * (centres - self.free(centres))
        log_z += jnp.where(self.clamp.mask, induced * centres, 0)
        value = cavity.log_det() / 2 - jnp.sum(log_z) - self.beta * self.model.offset

        gaps = jnp.stack([means - centres, widths - jnp.abs(deviations) * cavity.widening**0.5])
        scale = jnp.maximum(self.model.units.scale_of(means), peak(widths))
        residual = peak(gaps / scale, image + value)
        return Point(x, image - x, jnp.ones_like(residual), means, value, residual)

    def sweep(self, x: Array) -> Array:
        def update(unit: Array, x: Array) -> Array:
            return x.at[:, unit].add(self.evaluate(x).step[:, unit])

        return jax.lax.fori_loop(0, x.shape[1], update, x)

    def newton_step(self, point: Point) -> Array:
        move = self.solve_linear(point.x, point.step, transpose=False)
        return jnp.where(inner(move, point.step) > 0, move, point.step)

    def instability(self, point: Point, needed: Array) -> tuple[Bool[Array, ""], Array]:
        unstable, direction = self._curvature(point.x).instability(needed)
        return unstable, jax.vmap(self.free)(direction)

    def beliefs(self, x: Array) -> Beliefs:
        cavity, fields = self._tilted_at(x)
        units, beta = self.model.units, self.base_beta
        if are_spins(units):
            return Beliefs(fields)
        means = self.clamp.impose(cavity.tilted.means_at(fields, beta))
        near = stop_gradient(self.free(fields + cavity.reactions * means))
        local = units.fields_for(means, beta, Hint(self.clamp.mask, near))
        table = cavity.tilted.state_table(fields, beta)
        return Beliefs(local, None if table is None else table.within(self.clamp).logits(fields))

    def covariance(self, x: Array) -> Float[Array, "n n"]:
        return self._curvature(x).covariance()

    def hessian(self, x: Array) -> Operator:
        untilted = self.model.units.deviations_at(self.beliefs(x).local_fields, self.base_beta)
        matrix = self._curvature(x).hessian(self.free(untilted))
        return lambda y: matmul(matrix, y)

    def _start_from_prior(self) -> Array:
        """Start with stand-ins that have the moments of the units without their self-couplings.

        Negative self-couplings usually belong to a likelihood, as the couplings do. With them but
        without the reactions that offset them, the units would start far too sure of themselves.
        """
        reactions = jnp.maximum(-self.base_beta * self.model.self_couplings, 0)
        prior, zeros = self.tilted(reactions), jnp.zeros_like(reactions)
        means = self.clamp.impose(prior.means_at(zeros, self.base_beta))
        variances = self.free(prior.deviations_at(zeros, self.base_beta)) ** 2
        variances /= 1 + variances * reactions
        x = self._state(means, jnp.sqrt(variances))
        own = variances * (self.beta * self.model.fields + self._induced(means) - reactions * means)
        return x.at[0].add(own + variances * self.screened(x).times(own))

    def _state(self, centres: Array, deviations: Array) -> Array:
        return jnp.stack([self.clamp.impose(centres), self.free(deviations)])

    def _induced(self, centres: Array) -> Array:
        return self.beta * self.model.pairwise_operator().multiply(centres)

    def _cavity_fields(self, centres: Array, induced: Array, cavity: Cavity) -> Array:
        return self.free(self.beta * self.model.fields + induced - cavity.reactions * centres)

    def _tilted_at(self, x: Array) -> tuple[Cavity, Array]:
        """Return the cavity of a state, and the fields on its tilted units."""
        cavity, centres = self.cavity(x), self.clamp.impose(x[0])
        return cavity, self._cavity_fields(centres, self._induced(centres), cavity)

    def _curvature(self, x: Array) -> Curvature:
        cavity, fields = self._tilted_at(x)

        def moments(fields: Array, reactions: Array) -> tuple[Array, Array]:
            units, beta = self.tilted(reactions), self.base_beta
            return units.means_at(fields, beta), self.free(units.deviations_at(fields, beta))

        return Curvature.of(moments, fields, cavity, self.deviations(x), self._induced)
