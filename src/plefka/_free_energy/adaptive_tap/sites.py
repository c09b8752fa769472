"""The Gaussian model that approximates the units in adaptive TAP.

Each unit is replaced by a Gaussian site with a standard deviation σ, which is stored in the last
row of the state. The sites and the couplings together form the Gaussian model. A unit's Onsager
coefficient V (`reactions` in the code) is the variance of its field in the Gaussian model without
that unit. The tilted unit is the true unit with V s²/2 added to its log-weight. At a fixed point,
the tilted unit has the same variance as its site has in the Gaussian model (Opper and Winther 2001,
2005).

A state is called proper if the Gaussian model and all tilted units can be normalised.
"""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._fixed_point.implicit import stop_gradient
from ..._fixed_point.nonsymmetric import stays_near
from ..._fixed_point.problem import Point
from ..._models.model import AbstractModel
from ..._support.arrays import epsilon, every, matmul, peak, with_members
from ..._support.linalg import lapack
from ...operators._base import check_dense_size
from ...units._base import AbstractUnits, are_spins
from ...units._self_coupled import self_coupled
from .screening import Screened, screen, screen_low_rank

_IMPROPER = 1e30  # the residual given to an improper state
_SHRINK = 0.25  # At an improper state, a step reduces each σ by this fraction.


class Cavity(NamedTuple):
    """The effect of all the other units on each unit."""

    screened: Screened
    reactions: Float[Array, " n"]  # the Onsager coefficients V
    widening: Float[Array, " n"]  # the variance in the Gaussian model, divided by σ²
    tilted: AbstractUnits
    left_out: Any  # the part of V s²/2 that `tilted` omits, since it is a constant
    is_proper: Bool[Array, ""]  # whether the Gaussian model and all tilted units are normalisable

    def deviations_for(self, tilted: Array) -> Array:
        """Return the σ that gives each unit the deviation `tilted`, with the other sites fixed."""
        return tilted * jax.lax.rsqrt(1 + tilted**2 * self.reactions)

    def log_dets(self) -> Float[Array, " n"]:
        """Return terms that sum to minus the log determinant of the Gaussian correlation matrix."""
        return jnp.log(self.screened.pivots * self.widening)

    def guarded(self, point: Point) -> Point:
        """Return the point, but if its state is improper, with a step that narrows the sites.

        Narrow sites have small Onsager coefficients, so such steps always lead back to a proper
        state.
        """
        x = point.x
        back = jnp.concatenate([jnp.zeros_like(x[:-1]), -_SHRINK * x[-1:]])
        stuck = jnp.where(peak(x[-1] ** 2) > 0, _IMPROPER + 0 * point.residual, jnp.nan)
        return point._replace(
            step=jnp.where(self.is_proper, point.step, back),
            residual=jnp.where(self.is_proper, point.residual, stuck),
        )


class GaussianSites(eqx.Module):
    """A mixin for equations in which the last row of the state is the σ of the sites."""

    model: AbstractModel
    beta: Float[Array, ""]
    couplings: Array  # This is W/T, or if `sign` is set, the patterns of W divided by √T.
    sign: int | None = eqx.field(static=True)

    def __init__(self, model: AbstractModel, beta: Array) -> None:
        self.model, self.beta = model, beta
        self.sign, patterns = model.pairwise_operator().stored_patterns or (None, None)
        if patterns is not None and len(patterns) < len(model.fields):
            # The stability test forms an n × n matrix even for patterns.
            check_dense_size(2 * model.fields.shape, beta.dtype)
            # The square root has no derivative at zero.
            root = jnp.sqrt(jnp.where(beta > 0, beta, 1))
            self.couplings = jnp.where(beta > 0, root, 0) * patterns
        else:
            self.sign, self.couplings = None, beta * model.as_matrix()

    @property
    def base_beta(self) -> Array:
        """The inverse temperature that multiplies the log of the units' base measure."""
        return self.beta * self.model.beta

    @abc.abstractmethod
    def point(self, x: Array, cavity: Cavity) -> Point:
        """Apply F once at a proper state, given its cavity."""

    @abc.abstractmethod
    def deviations(self, x: Array) -> Float[Array, " n"]:
        """Return the σ of a state, with zero at clamped units."""

    def evaluate(self, x: Array) -> Point:
        cavity = self.cavity(x)
        return cavity.guarded(self.point(x, cavity))

    def improves(self, old: Point, new: Point) -> Bool[Array, ""]:
        weighted = (point._replace(step=new.weight * point.step) for point in (old, new))
        is_near = (new.residual < _IMPROPER) & stays_near(*weighted)
        # If the residual is only rounding error, so is the step, and comparing steps means nothing.
        is_rounding = new.residual < 100 * epsilon(new.x.dtype)
        return is_near | is_rounding | (old.residual >= _IMPROPER)

    def solve_linear(self, x: Array, rhs: Array, *, transpose: bool) -> Array:
        # At a fixed point, the only derivative of R that matters is that of its diagonal. It has a
        # closed form, so the Jacobian does not need a factorisation for each column.
        screened, variances = self.screened(x), self.deviations(x) ** 2
        slopes = screened.matrix() ** 2

        def step(y: Array) -> Array:
            diagonal = screened.diagonal + matmul(slopes, self.deviations(y) ** 2 - variances)
            cavity = self.cavity_of(y, with_members(screened, diagonal=diagonal))
            return cavity.guarded(self.point(y, cavity)).step

        matrix = -jax.jacfwd(step)(x).reshape(x.size, x.size)
        found = lapack(jnp.linalg.solve, matrix.T if transpose else matrix, rhs.ravel())
        return found.reshape(x.shape)

    def screened(self, x: Array) -> Screened:
        """Factorise the Gaussian model of a state."""
        if self.sign is None:
            return screen(self.couplings, self.deviations(x))
        return screen_low_rank(self.sign, self.couplings, self.deviations(x))

    def cavity(self, x: Array) -> Cavity:
        """Return the cavity of a state. Its Onsager coefficients are zero for an improper state."""
        return self.cavity_of(x, self.screened(x))

    def tilted(self, reactions: Array) -> AbstractUnits:
        """Return the units with V s²/2 added to their log-weight, up to a constant."""
        units, beta = self.model.units, self.base_beta
        if are_spins(units):
            return units
        return self_coupled(units, reactions / jnp.where(beta > 0, beta, 1))

    def first_deviations(self, variances: Array) -> Array:
        """Guess σ for units that have these variances before they are tilted."""
        squares = self.beta**2 * self.model.pairwise_operator().multiply(variances, 2)
        reactions = jnp.maximum(squares, -self.base_beta * self.model.self_couplings)
        return jnp.sqrt(variances / (1 + variances * jnp.maximum(reactions, 0)))

    def free(self, values: Array) -> Array:
        """Return the values with zeros at the clamped units."""
        return values

    def cavity_of(self, x: Array, screened: Screened) -> Cavity:
        """Return the cavity of a state whose Gaussian model has been factorised."""
        widening = 1 + self.deviations(x) ** 2 * screened.diagonal
        reactions = self.free(screened.diagonal / widening)
        # `widening` can be negative only through rounding error.
        exists = screened.is_proper & (widening > 0)
        if not self.model.units.offers("states"):
            units, beta = stop_gradient((self.tilted(reactions), self.base_beta))
            exists &= jnp.isfinite(units.log_partitions_at(jnp.zeros_like(reactions), beta))
        is_proper = every(exists)
        reactions, widening = jnp.where(is_proper, reactions, 0), jnp.where(is_proper, widening, 1)
        left_out = reactions / 2 if are_spins(self.model.units) else 0
        return Cavity(screened, reactions, widening, self.tilted(reactions), left_out, is_proper)
