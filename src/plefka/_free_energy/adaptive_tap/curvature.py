"""The Hessian of the adaptive TAP free energy, with respect to the means m and variances v.

G is the sum of a term for each tilted unit, -½ mᵀWm, and a function of v whose gradient is -V/2.
(`sites.py` defines V and the tilted units.) A change of a unit's tilt has two coordinates y and z,
with dm = √v·y and dv = skew·dm + √(2·slack)·z. It adds y² + z² to the quadratic form. The couplings
add dmᵀ(V - W)dm - ½ dvᵀT dv, where T is the Jacobian of V with respect to v.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._fixed_point.linear import Operator, probe
from ..._support.arrays import epsilon, fixed_noise, matmul, without_diagonal
from ..._support.linalg import inverse, inverse_spd
from .screening import Screened, screen
from .sites import Cavity


class Curvature(NamedTuple):
    """The parts of the Hessian at one state."""

    deviations: Float[Array, " n"]  # √v
    skew: Float[Array, " n"]  # the third cumulant divided by v
    slack: Float[Array, " n"]  # ∂v/∂V at a fixed mean; it is zero for units of two states
    cavity: Cavity
    feedback: Screened  # -T
    induced: Operator  # the product with W

    @classmethod
    def of(
        cls,
        moments: Callable,
        fields: Array,
        cavity: Cavity,
        site_deviations: Array,
        induced: Operator,
    ) -> "Curvature":
        """Build the Hessian's parts at a state.

        `moments(fields, reactions)` must return the means and standard deviations of the tilted
        units.
        """
        (_, deviations), change = jax.linearize(moments, fields, cavity.reactions)
        ones, zeros = jnp.ones_like(fields), jnp.zeros_like(fields)
        (_, by_field), (shift, by_reaction) = change(ones, zeros), change(zeros, ones)
        skew = 2 * by_field / _divisor(deviations)
        slack = 2 * deviations * by_reaction - skew * shift
        # T = (Γ⁻¹ + v²)⁻¹, where Γᵢⱼ is the square of covarianceᵢⱼ/(vᵢvⱼ) for i ≠ j, and Γᵢᵢ = 0.
        scaled = cavity.screened.matrix() / jnp.outer(cavity.widening, cavity.widening)
        feedback = screen(-without_diagonal(scaled**2), site_deviations**2 * cavity.widening)
        return cls(deviations, skew, slack, cavity, feedback, induced)

    def instability(self, needed: Array) -> tuple[Bool[Array, ""], Float[Array, "2 n"]]:
        """Return whether some change (y, z) lowers G, and the corresponding change of the state."""
        z_scale = jnp.sqrt(2 * jnp.maximum(self.slack, 0))

        def changes(yz: Array) -> tuple[Array, Array]:
            dm = self.deviations * yz[0]
            return dm, self.skew * dm + z_scale * yz[1]

        def hessian(yz: Array) -> Array:
            dm, dv = changes(yz)
            by_v = self.feedback.times(dv) / 2
            by_m = self.cavity.reactions * dm - self.induced(dm) + self.skew * by_v
            return yz + jnp.stack([self.deviations * by_m, z_scale * by_v])

        # The uniform part makes a ferromagnet leave its saddle point as a single domain.
        noise = fixed_noise(jnp.stack([z_scale, z_scale])).at[0].add(0.5)
        unstable, descent = probe(hessian, noise, needed)
        dm, dv = changes(descent.direction - descent.image)
        widths = dv / (2 * _divisor(self.deviations) * self.cavity.widening**1.5)
        return unstable, jnp.stack([dm, widths])

    def covariance(self) -> Float[Array, "n n"]:
        """Return the inverse of the Hessian of G with respect to the means."""
        scale = jnp.outer(self.deviations, self.deviations)
        return scale * inverse_spd(self.hessian(self.deviations))

    def hessian(self, scale: Float[Array, " n"]) -> Float[Array, "n n"]:
        """Return the Hessian in the means, with V eliminated, times `scale` on both sides."""
        identity, slopes = jnp.eye(len(scale), dtype=scale.dtype), -self.feedback.matrix()
        slopes = matmul(inverse(identity - slopes * self.slack[None]), slopes)
        matrix = jnp.diag(self.cavity.reactions) - jax.vmap(self.induced)(identity)
        matrix -= jnp.outer(self.skew, self.skew) * slopes / 2
        ratios = jnp.where(_counts(self.deviations), scale / _divisor(self.deviations), 1)
        return jnp.diag(ratios**2) + jnp.outer(scale, scale) * matrix


def _counts(deviations: Array) -> Array:
    """Return whether each standard deviation is large enough to divide by."""
    return deviations > epsilon(deviations.dtype) ** 1.5


def _divisor(deviations: Array) -> Array:
    return jnp.where(_counts(deviations), deviations, 1)
