"""The free energy of adaptive TAP."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._fixed_point.anderson import Anderson
from ..._fixed_point.driver import Plan, begin, iterate
from ..._fixed_point.implicit import Root, differentiable, nan_unless, stop_gradient
from ..._fixed_point.problem import Point
from ..._models.model import AbstractModel
from ..._support.arrays import epsilon, inner, peak
from ...units._base import Hint
from ...units._clamp import Clamp
from ..base import AbstractFreeEnergy
from ..equations import AbstractEquations
from ..plefka import check_scalar_pairs
from .equations import Propagation
from .stand_ins import Cavity, StandIns

_MAX_STEPS = 500


class AdaptiveTAP(AbstractFreeEnergy):
    """Expectation propagation: TAP with reactions that suit the couplings at hand.

    Each unit's reaction is chosen so that a Gaussian model with the same couplings has the unit's
    own variance. That suits dense couplings that are not independent, such as Hopfield's or those
    of a `linear_regression`, and is exact for Gaussian units. The units must be scalars, with a
    list of `states` or a `tilted_log_partition`.

    A step costs O(n³), or O(p²n) if the couplings are stored as p < n patterns. The final test of
    stability, and each derivative of the means, cost O(n³) once.
    """

    def interaction(self, model: AbstractModel, m: Float[Array, " n"]) -> Float[Array, ""]:
        """Return the couplings' part of G, at the reactions that suit the means `m`.

        For spins it is -½ mᵀWm + ½ max over V of log det(I + D(V - W)) - tr DV, with D = 1 - m².
        The reactions are found by iteration, and the result is NaN if that fails.
        """
        _check(model)
        m = jnp.asarray(m, model.fields.dtype)
        at = model.replace(_known=None), m, model.hint_for(m)
        coupled = inner(m, model.pairwise_operator().multiply(m)) / 2
        return _matched(at) + model.entropy(m) - coupled

    def is_valid(self, model: AbstractModel, m: Float[Array, " n"]) -> bool:
        """Return True, since Plefka's condition assumes independent couplings and this does not."""
        return True

    def _workspace(self, model: AbstractModel) -> int:
        return model.fields.size**2

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        _check(model)
        return Propagation(model, beta, clamp)


def _check(model: AbstractModel) -> None:
    check_scalar_pairs(model, "AdaptiveTAP")
    model.units.require("tilted_log_partition", "AdaptiveTAP")


class _AtMeans(StandIns):
    """The equations for the stand-ins' σ alone, with the units' means fixed.

    The value is G without its terms in h and in mᵀWm.
    """

    means: Float[Array, " n"]
    hint: Hint

    def __init__(self, at: tuple[AbstractModel, Array, Hint]) -> None:
        model, self.means, hint = at
        super().__init__(model, jnp.ones((), self.means.dtype))
        self.hint = Hint(hint.clamped, hint.fields)  # its fields are not those of tilted units

    def start(self) -> Array:
        """Return a guess of the state."""
        variances = self.model.units.variances_of(self.means, self.base_beta, self.hint)
        return self.first_deviations(variances)[None]

    def deviations(self, x: Array) -> Array:
        return self.free(x[0])

    def free(self, values: Array) -> Array:
        return jnp.where(self.hint.mask(values), 0, values)

    def point(self, x: Array, cavity: Cavity) -> Point:
        m, beta = self.means, self.base_beta
        variances = cavity.tilted.variances_of(m, beta, self.hint)
        widths = jnp.where(variances <= 0, 0, jnp.sqrt(jnp.where(variances <= 0, 1, variances)))
        step = cavity.deviations_for(widths)[None] - x
        value = jnp.sum((cavity.log_dets() + cavity.reactions * m**2) / 2 - cavity.left_out)
        value -= cavity.tilted.entropy_of(m, beta, self.hint)
        residual = peak(step) / jnp.where(peak(widths) == 0, 1, peak(widths))
        return Point(x, step, jnp.ones_like(residual), cavity.reactions, value, residual)


@eqx.filter_jit
def _matched(at: tuple[AbstractModel, Array, Hint]) -> Float[Array, ""]:
    """Return the value of `_AtMeans` at its fixed point, with implicit derivatives."""
    problem: Any = _AtMeans(stop_gradient(at))
    x, eps = problem.start(), epsilon(at[1].dtype)
    plan = Plan(jnp.asarray(16 * eps, x.dtype), jnp.int32(_MAX_STEPS))
    point = iterate(Anderson(), problem, begin(problem, x, plan), plan).point
    found = point.residual <= eps**0.5
    root = differentiable(_AtMeans, at, Root(point.x, point.output, point.value), found)
    return nan_unless(found, root.value)
