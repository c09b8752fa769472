"""Closed-form fits of an Ising model, which each cost one matrix inverse.

K is the inverse of the covariance matrix, m holds the means, and v = 1 - m². With a mask, K is zero
wherever the mask is false. `METHODS` lists the masks that each method supports.
"""

import jax.numpy as jnp
from jaxtyping import Array

from ..._support.arrays import matmul
from ..data.moments import Moments
from .estimate import Estimate, FitOptions, allowed
from .masks import FOREST, constrained_precision


def independent(moments: Moments, options: FitOptions) -> Estimate:
    """Fit the fields of a model with no couplings."""
    return Estimate(jnp.zeros_like(moments.covariance), jnp.arctanh(moments.means))


def nmf(moments: Moments, options: FitOptions) -> Estimate:
    """Fit by naive mean field, W = -K.

    The fields include the shift from diagonal weights (Kappen and Rodríguez, section 4).
    """
    m, k = moments.means, precision(moments, options)
    couplings = allowed(-k, options)
    diagonal = 1 / (1 - m**2) - jnp.diagonal(k)
    return Estimate(couplings, weiss_fields(couplings, m) - diagonal * m)


def tap(moments: Moments, options: FitOptions) -> Estimate:
    """Fit by TAP, which solves 2mᵢmⱼW² + W + Kᵢⱼ = 0 for each pair.

    The coupling is the root that vanishes with K. If no root is real, it is the vertex of the
    parabola.
    """
    m, k = moments.means, allowed(precision(moments, options), options)
    products = jnp.outer(m, m)
    discriminant = 1 - 8 * products * k
    rootless = discriminant < 0
    root = -2 * k / (1 + jnp.sqrt(jnp.where(rootless, 1, discriminant)))
    couplings = jnp.where(rootless, -1 / (4 * jnp.where(rootless, products, 1)), root)
    return Estimate(couplings, tap_fields(couplings, m), rootless=jnp.sum(rootless) // 2)


def precision(moments: Moments, options: FitOptions) -> Array:
    """Return K, which is NaN if the covariance matrix is singular."""
    return constrained_precision(moments.covariance, options.mask, options.mask_shape)


def weiss_fields(couplings: Array, m: Array) -> Array:
    """Return the fields for which `m` solves the Weiss equations."""
    return jnp.arctanh(m) - matmul(couplings, m)


def tap_fields(couplings: Array, m: Array) -> Array:
    """Return the fields for which `m` solves the TAP equations (Kappen and Rodríguez, eq. 4)."""
    return weiss_fields(couplings, m) + m * matmul(couplings**2, 1 - m**2)


def bethe(moments: Moments, options: FitOptions) -> Estimate:
    """Fit by matching K to the Hessian of the Bethe free energy, which is exact on a tree.

    Each off-diagonal entry of that Hessian comes from the inverse of the 2 × 2 covariance matrix of
    one pair. So Kᵢⱼ determines the covariance c of the pair, and with it the joint distribution and
    the coupling. If the mask has no loops, c is simply the covariance in the data, and the result
    is the maximum-likelihood fit.
    """
    m, c = moments.means, allowed(moments.covariance, options)
    if options.mask_shape != FOREST:
        k, variances = allowed(precision(moments, options), options), jnp.outer(1 - m**2, 1 - m**2)
        c = -2 * k * variances / (1 + jnp.sqrt(1 + 4 * k**2 * variances))
    # Where c would make a joint probability negative, use 90% of the nearest possible value.
    low = -jnp.minimum(jnp.outer(1 + m, 1 + m), jnp.outer(1 - m, 1 - m))
    high = jnp.minimum(jnp.outer(1 + m, 1 - m), jnp.outer(1 - m, 1 + m))
    rootless = (c <= low) | (c >= high)
    couplings, shifts = _isolated_pairs(m, jnp.where(rootless, 0.9 * jnp.clip(c, low, high), c))
    fields = jnp.arctanh(m) + shifts.sum(axis=1)
    return Estimate(allowed(couplings, options), fields, rootless=jnp.sum(rootless) // 2)


def sessak_monasson(moments: Moments, options: FitOptions) -> Estimate:
    """Fit by the small-correlation expansion of Sessak and Monasson.

    The couplings are those of `nmf`, with the contribution of each isolated pair replaced by its
    exact value. The fields are those of the isolated pairs, with a TAP correction for the rest of
    each coupling.
    """
    m, c = moments.means, allowed(moments.covariance, options)
    pairs, shifts = _isolated_pairs(m, c)
    counted_twice = c / (jnp.outer(1 - m**2, 1 - m**2) - c**2)
    couplings = allowed(pairs - precision(moments, options) - counted_twice, options)
    correction = tap_fields(couplings, m) - tap_fields(pairs, m)
    return Estimate(couplings, jnp.arctanh(m) + shifts.sum(axis=1) + correction)


def _isolated_pairs(m: Array, c: Array) -> tuple[Array, Array]:
    """Return the coupling of each isolated pair (i, j), and what the pair adds to field i."""
    both, first, second, neither = (
        jnp.log1p(a * b * c / jnp.outer(1 + a * m, 1 + b * m))
        for a, b in ((1, 1), (1, -1), (-1, 1), (-1, -1))
    )
    return (both - first - second + neither) / 4, (both + first - second - neither) / 4
