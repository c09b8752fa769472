"""Adaptive TAP, whose reaction term follows the spectrum of the couplings.

A reaction V is the variance of the field at a unit, in the model without that unit. It adds V s²/2
to the unit's log-weight, which at a fixed mean widens it from v to v/(1 - cV). Here the give c is
v + (κ₄/v - κ₃²/v²)/2. That is exact for two states, where c = 0, and for a Gaussian, where c = v.
For other units it is right to first order in V, and needs nothing but `log_partition`.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._fixed_point.linear import Operator
from .._fixed_point.minimise import trust_region, unit_diagonal
from .._models.model import AbstractModel
from .._support.arrays import epsilon, inner, matmul, select
from .._support.batching import repeat_while
from .._support.linalg import inverse, inverse_spd, log_det, log_det_spd
from ..units._base import are_spins
from ..units._clamp import Clamp
from .base import AbstractFreeEnergy
from .equations import AbstractEquations
from .mean_field import MeanField, Terms
from .plefka import check_scalar_pairs


class AdaptiveTAP(AbstractFreeEnergy):
    """TAP with each unit's reaction chosen so that linear response gives it its own variance.

    It suits dense couplings that are not independent, such as Hopfield's, and is exact for Gaussian
    units. A step costs O(n³).
    """

    def interaction(self, model: AbstractModel, m: Float[Array, " n"]) -> Float[Array, ""]:
        """For spins, -½ mᵀWm + ½ max over V of log det(I + D(V - W)) - tr DV, with D = 1 - m²."""
        check_scalar_pairs(model, "AdaptiveTAP")
        w = model.as_matrix()
        if are_spins(model.units):
            return _interaction(w, m)[0]
        v, r3, r4 = model.units.cumulants_of(m, model.beta, model.hint_for(m), 4)
        give = jnp.maximum(v + (r4 - r3**2) / 2, 0)
        reactions = _yielding_reactions(w, v, give)
        own = inner((v - give) * reactions, _log_ratio(give * reactions))
        return (log_det(_shifted(w, v, reactions, give)) - own - inner(m, matmul(w, m))) / 2

    def is_valid(self, model: AbstractModel, m: Float[Array, " n"]) -> bool:
        """Return True, since Plefka's condition assumes independent couplings and this does not."""
        return True

    def _workspace(self, model: AbstractModel) -> int:
        return model.fields.size**2

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        check_scalar_pairs(model, "AdaptiveTAP")
        kind: type[MeanField] = _Adaptive if are_spins(model.units) else MeanField
        return kind(model, beta, clamp, self, has_limits=False)


class _Adaptive(MeanField):
    """Closed forms for spins, so that a product with the Hessian costs O(n²) once it is built."""

    def interaction_and_field(self, means: Array, x: Array) -> tuple[Array, Array]:
        return _interaction(self._couplings(), means)

    def stiffness_matrix(self, means: Array, x: Array) -> Float[Array, "n n"]:
        w, v = self._couplings(), 1 - means**2
        reactions = _reactions(w, v)
        resolvent, mismatch = _mismatch(w, v, reactions)
        slopes = matmul(inverse(resolvent.T**2), mismatch**2)  # of the reactions, by v
        return w - jnp.diag(reactions) + 2 * jnp.outer(means, means) * slopes

    def _stiffness(self, means: Array, x: Array, saved: Terms | None = None) -> Operator:
        matrix = self.stiffness_matrix(means, x)
        return lambda y: self.clamp.free(matmul(matrix, y))

    def _couplings(self) -> Array:
        return self.beta * self.model.as_matrix()


def _interaction(w: Array, m: Array) -> tuple[Array, Array]:
    """Its value, and minus its gradient."""
    v, direct = 1 - m**2, matmul(w, m)
    reactions = _reactions(w, v)
    reaction = log_det(_shifted(w, v, reactions)) - inner(v, reactions)
    return (reaction - inner(m, direct)) / 2, direct - m * reactions


def _shifted(w: Array, v: Array, reactions: Array, give: Any = 0) -> Array:
    return jnp.diag(1 + (v - give) * reactions) - v[:, None] * w


def _mismatch(w: Array, v: Array, reactions: Array, give: Any = 0) -> tuple[Array, Array]:
    """R = (I + D(V - W) - cV)⁻¹, and (V - W)R, whose diagonal is zero at the right reactions.

    Neither divides by a variance, so both survive clamps.
    """
    resolvent = inverse(_shifted(w, v, reactions, give))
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


@jax.custom_jvp
def _yielding_reactions(w: Array, v: Array, give: Array) -> Array:
    """By Newton's method, from the reactions of units that do not give."""
    root, eps = jnp.sqrt(jnp.maximum(v, 0)), epsilon(v.dtype)

    def examine(reactions: Array) -> tuple[Array, Array, Array]:
        errors, slopes = _errors(w, v, give, reactions)
        precision = jnp.diag(1 + (v - give) * reactions) - jnp.outer(root, root) * w
        size = jnp.linalg.norm(errors) + 0 * log_det_spd(precision)
        return reactions, matmul(inverse(slopes), errors), size

    def advance(carry: tuple) -> tuple:
        here, rate, steps = carry
        there = examine(here[0] - rate * here[1])
        better = there[2] < here[2]
        return select(better, there, here), jnp.where(better, 1, rate / 4), steps + 1

    def unfinished(carry: tuple) -> Array:
        (reactions, _, size), rate, steps = carry
        return (size > 16 * eps * jnp.linalg.norm(reactions)) & (rate > 1e-3) & (steps < 100)

    start = (examine(_reactions(w, root**2)), jnp.ones((), v.dtype), 0)
    reactions, _, size = repeat_while(unfinished, advance, start)[0]
    return jnp.where(size <= eps**0.5 * jnp.linalg.norm(reactions), reactions, jnp.nan)


@_yielding_reactions.defjvp
def _yielding_reactions_jvp(primals: tuple[Array, Array, Array], tangents: tuple) -> tuple:
    reactions = _yielding_reactions(*primals)
    (_, slopes), (moved, _) = jax.jvp(partial(_errors, reactions=reactions), primals, tangents)
    return reactions, -matmul(inverse(slopes), moved)


def _errors(w: Array, v: Array, give: Array, reactions: Array) -> tuple[Array, Array]:
    """How far each reaction is above the variance of its field, and the Jacobian of that."""
    resolvent, mismatch = _mismatch(w, v, reactions, give)
    own = jnp.diagonal(resolvent)
    errors = jnp.diagonal(mismatch) / own
    echoes = (mismatch - errors[:, None] * resolvent) * resolvent.T / own[:, None]
    return errors, jnp.eye(len(v), dtype=v.dtype) - echoes * (v - give)[None]


def _log_ratio(y: Array) -> Array:
    """-log(1 - y)/y, which is smooth through zero."""
    small = jnp.abs(y) < 0.02
    safe = jnp.where(small, 0.5, y)
    return jnp.where(small, sum(y**k / (k + 1) for k in range(10)), -jnp.log1p(-safe) / safe)
