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
from .sites import Cavity, GaussianSites

_MAX_STEPS = 500


class AdaptiveTAP(AbstractFreeEnergy):
    """Adaptive TAP, or expectation propagation, which fits the Onsager terms to the couplings.

    Each unit's Onsager term is chosen so that the unit has the same variance as in a Gaussian model
    with the same couplings. This works well for dense couplings that are not independent of each
    other, such as those of a Hopfield network or a `linear_regression`. It is exact for Gaussian
    units. The units must be scalars, and must define `states` or `tilted_log_partition`.

    A step costs O(n³), or O(p²n) if the operator is a `LowRank` or `NegativeLowRank` with p < n
    patterns. The final stability test costs O(n³), and so does each derivative of the means.
    """

    def interaction(self, model: AbstractModel, m: Float[Array, " n"]) -> Float[Array, ""]:
        """Return the adaptive TAP interaction at the means `m`.

        The couplings and fields of `model` must already be divided by the temperature.

        For spins it is -½ mᵀWm + ½ max over V of (log det(I + D(V - W)) - tr DV), where V and
        D = 1 - m² are diagonal matrices. The Onsager coefficients V are found by iteration, and the
        result is NaN if that fails.
        """
        _check(model)
        m = jnp.asarray(m, model.fields.dtype)
        at = model.replace(_known=None), m, model.hint_for(m)
        coupled = inner(m, model.pairwise_operator().multiply(m)) / 2
        return _matched(at) + model.entropy(m) - coupled

    def is_valid(self, model: AbstractModel, m: Float[Array, " n"]) -> bool:
        """Return True for any `model` and means `m`.

        Plefka's condition does not apply, because it assumes independent couplings and adaptive TAP
        does not.
        """
        return True

    def _workspace(self, model: AbstractModel) -> int:
        return model.fields.size**2

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        _check(model)
        return Propagation(model, beta, clamp)


def _check(model: AbstractModel) -> None:
    check_scalar_pairs(model, "AdaptiveTAP")
    model.units.require("tilted_log_partition", "AdaptiveTAP")


class _AtMeans(GaussianSites):
    """The equations for the standard deviations σ of the sites, with the units' means fixed.

    The value of a point is G without its terms in h and in mᵀWm.
    """

    means: Float[Array, " n"]
    hint: Hint

    def __init__(self, at: tuple[AbstractModel, Array, Hint]) -> None:
        model, self.means, hint = at
        super().__init__(model, jnp.ones((), self.means.dtype))
        # Drop `is_exact`, because the hint's fields are not exact for the tilted units.
        self.hint = Hint(hint.clamped, hint.fields)

    def start(self) -> Array:
        """Return an initial guess for the state."""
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
