"""Fits that cost one matrix inverse. K is the inverse covariance, and v = 1 - m².

Under a mask, K is zero where the mask is false. The table of methods says which masks each takes.
"""

import jax.numpy as jnp
from jaxtyping import Array

from ..._support.arrays import matmul
from ..data.moments import Moments
from .estimate import Estimate, FitOptions, allowed
from .masks import FOREST, constrained_precision


def independent(moments: Moments, options: FitOptions) -> Estimate:
    """No couplings."""
    return Estimate(jnp.zeros_like(moments.covariance), jnp.arctanh(moments.means))


def nmf(moments: Moments, options: FitOptions) -> Estimate:
    """Weiss with diagonal weights, which shift the fields (Kappen and Rodríguez, section 4)."""
    m, k = moments.means, precision(moments, options)
    couplings = allowed(-k, options)
    diagonal = 1 / (1 - m**2) - jnp.diagonal(k)
    return Estimate(couplings, weiss_fields(couplings, m) - diagonal * m)


def tap(moments: Moments, options: FitOptions) -> Estimate:
    """The root of 2mᵢmⱼW² + W + Kᵢⱼ = 0 that vanishes with K, or the vertex if none is real."""
    m, k = moments.means, allowed(precision(moments, options), options)
    products = jnp.outer(m, m)
    discriminant = 1 - 8 * products * k
    rootless = discriminant < 0
    root = -2 * k / (1 + jnp.sqrt(jnp.where(rootless, 1, discriminant)))
    couplings = jnp.where(rootless, -1 / (4 * jnp.where(rootless, products, 1)), root)
    return Estimate(couplings, tap_fields(couplings, m), rootless=jnp.sum(rootless) // 2)


def precision(moments: Moments, options: FitOptions) -> Array:
    """K; NaN if the covariance is singular."""
    return constrained_precision(moments.covariance, options.mask, options.mask_shape)


def weiss_fields(couplings: Array, m: Array) -> Array:
    """The fields at which `m` solves the Weiss equations."""
    return jnp.arctanh(m) - matmul(couplings, m)


def tap_fields(couplings: Array, m: Array) -> Array:
    """The fields at which `m` solves the TAP equations: eq. 4 of Kappen and Rodríguez."""
    return weiss_fields(couplings, m) + m * matmul(couplings**2, 1 - m**2)


def bethe(moments: Moments, options: FitOptions) -> Estimate:
    """Match K to the Hessian of the Bethe free energy, which is exact on a tree.

    Off its diagonal, that Hessian is the inverse of each pair's own 2 × 2 covariance. So Kᵢⱼ
    fixes the pair's covariance c, and with it the pair's distribution and its coupling. If the
    mask has no loop, c is simply the data's covariance, and the fit is that of maximum likelihood.
    """
    m, c = moments.means, allowed(moments.covariance, options)
    if options.mask_shape != FOREST:
        k, variances = allowed(precision(moments, options), options), jnp.outer(1 - m**2, 1 - m**2)
        c = -2 * k * variances / (1 + jnp.sqrt(1 + 4 * k**2 * variances))
    # Where that c would make a joint probability negative, it stops just short of doing so.
    low = -jnp.minimum(jnp.outer(1 + m, 1 + m), jnp.outer(1 - m, 1 - m))
    high = jnp.minimum(jnp.outer(1 + m, 1 - m), jnp.outer(1 - m, 1 + m))
    rootless = (c <= low) | (c >= high)
    couplings, shifts = _isolated_pairs(m, jnp.where(rootless, 0.9 * jnp.clip(c, low, high), c))
    fields = jnp.arctanh(m) + shifts.sum(axis=1)
    return Estimate(allowed(couplings, options), fields, rootless=jnp.sum(rootless) // 2)


def sessak_monasson(moments: Moments, options: FitOptions) -> Estimate:
    """The small-correlation expansion: `nmf`, with each pair's own part replaced by the exact one.

    The fields are those of the isolated pairs, corrected by TAP for the rest of each coupling.
    """
    m, c = moments.means, allowed(moments.covariance, options)
    pairs, shifts = _isolated_pairs(m, c)
    counted_twice = c / (jnp.outer(1 - m**2, 1 - m**2) - c**2)
    couplings = allowed(pairs - precision(moments, options) - counted_twice, options)
    correction = tap_fields(couplings, m) - tap_fields(pairs, m)
    return Estimate(couplings, jnp.arctanh(m) + shifts.sum(axis=1) + correction)


def _isolated_pairs(m: Array, c: Array) -> tuple[Array, Array]:
    """The coupling of each pair alone with covariance c, and what it adds to its row's field."""
    both, first, second, neither = (
        jnp.log1p(a * b * c / jnp.outer(1 + a * m, 1 + b * m))
        for a, b in ((1, 1), (1, -1), (-1, 1), (-1, -1))
    )
    return (both - first - second + neither) / 4, (both + first - second - neither) / 4
