"""Adaptive TAP, whose reaction term follows the spectrum of the couplings."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._fixed_point.linear import Operator
from .._fixed_point.minimise import trust_region, unit_diagonal
from .._models.base import AbstractModel
from .._models.clamp import Clamp
from .._support.arrays import epsilon, inner, matmul
from .._support.linalg import inverse, inverse_spd, log_det
from .base import AbstractFreeEnergy
from .equations import AbstractEquations, MeanField, Saved


class AdaptiveTAP(AbstractFreeEnergy):
    """TAP with each spin's reaction chosen so that linear response gives it the variance 1 - m².

    It suits dense couplings that are not independent, such as Hopfield's. A step costs O(n³).
    """

    def interaction(self, model: AbstractModel, m: Float[Array, " n"]) -> Float[Array, ""]:
        """-½ mᵀWm + ½ max over reactions V of log det(I + D(V - W)) - tr DV, with D = 1 - m²."""
        return _interaction(model._dense_for("AdaptiveTAP").couplings, m)[0]

    def _needs_dense(self) -> bool:
        return True

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        kind = _Adaptive if self._inherits_interaction(AdaptiveTAP) else MeanField
        return kind(model._dense_for("AdaptiveTAP"), beta, clamp, self)


class _Adaptive(MeanField):
    """Closed forms, so that a product with the Hessian costs O(n²) once it is built."""

    def interaction_and_pull(self, means: Array) -> tuple[Array, Array]:
        return _interaction(self._couplings(), means)

    def stiffness_matrix(self, means: Array) -> Float[Array, "n n"]:
        w, v = self._couplings(), 1 - means**2
        reactions = _reactions(w, v)
        resolvent, mismatch = _mismatch(w, v, reactions)
        slopes = matmul(inverse(resolvent.T**2), mismatch**2)  # of the reactions, by v
        return w - jnp.diag(reactions) + 2 * jnp.outer(means, means) * slopes

    def _stiffness(self, means: Array, saved: Saved | None = None) -> Operator:
        matrix = self.stiffness_matrix(means)
        return lambda y: self.clamp.free(matmul(matrix, y))

    def _couplings(self) -> Array:
        return self.beta * self.model.to_dense().couplings


def _interaction(w: Array, m: Array) -> tuple[Array, Array]:
    """Its value, and minus its gradient."""
    v, direct = 1 - m**2, matmul(w, m)
    reactions = _reactions(w, v)
    reaction = log_det(_shifted(w, v, reactions)) - inner(v, reactions)
    return (reaction - inner(m, direct)) / 2, direct - m * reactions


def _shifted(w: Array, v: Array, reactions: Array) -> Array:
    return jnp.diag(1 + v * reactions) - v[:, None] * w


def _mismatch(w: Array, v: Array, reactions: Array) -> tuple[Array, Array]:
    """R = (I + D(V - W))⁻¹, and (V - W)R, whose diagonal is zero at the right reactions.

    Neither divides by a variance, so both survive clamps.
    """
    resolvent = inverse(_shifted(w, v, reactions))
    return resolvent, matmul(jnp.diag(reactions) - w, resolvent)


@jax.custom_jvp
def _reactions(w: Array, v: Array) -> Array:
    # In units of √v the problem is convex, and is that of a Gaussian with unit variances.
    scaled = w * jnp.sqrt(v)[None]
    links = jnp.sqrt(v)[:, None] * scaled
    like_tap, safe = 1 + jnp.sum(links**2, axis=1), 1 + jnp.sum(jnp.abs(links), axis=1)
    start = jnp.where(jnp.isfinite(unit_diagonal(-links, like_tap).value), like_tap, safe)
    tol = 16 * epsilon(v.dtype) * jnp.max(safe)
    diagonal, found = trust_region(lambda x: unit_diagonal(-links, x), start, tol, ridge=1e-3)
    # A reaction is the variance of the field at its spin, in the Gaussian without that spin.
    covariance = inverse_spd(jnp.diag(diagonal) - links)
    echo = matmul(scaled, covariance)
    reactions = jnp.sum(echo * scaled, axis=1) - jnp.diagonal(echo) ** 2 / jnp.diagonal(covariance)
    return jnp.where(jnp.max(jnp.abs(found.gradient)) <= 100 * tol, reactions, jnp.nan)


@_reactions.defjvp
def _reactions_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    reactions = _reactions(*primals)
    (resolvent, _), (_, moved) = jax.jvp(lambda w, v: _mismatch(w, v, reactions), primals, tangents)
    return reactions, -matmul(inverse(resolvent.T**2), jnp.diagonal(moved))
