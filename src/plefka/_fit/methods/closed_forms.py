"""Fits that cost one matrix inverse. K is the inverse covariance, and v = 1 - m²."""

import jax.numpy as jnp
from jaxtyping import Array

from ..._support.arrays import matmul, without_diagonal
from ..._support.linalg import inverse_spd
from ..data.moments import Moments
from .estimate import Estimate, Options, allowed


def independent(moments: Moments, options: Options) -> Estimate:
    """No couplings."""
    return Estimate(jnp.zeros_like(moments.covariance), jnp.arctanh(moments.means))


def nmf(moments: Moments, options: Options) -> Estimate:
    """Weiss with diagonal weights, which shift the fields (Kappen and Rodríguez, section 4)."""
    m, k = moments.means, precision(moments)
    couplings = allowed(-k, options)
    diagonal = 1 / (1 - m**2) - jnp.diagonal(k)
    # A coupling that the mask removes takes its share of the diagonal weight with it.
    removed = without_diagonal(-k) - couplings
    diagonal += jnp.sum(removed * moments.covariance, axis=1) / (1 - m**2)
    return Estimate(couplings, weiss_fields(couplings, m) - diagonal * m)


def tap(moments: Moments, options: Options) -> Estimate:
    """The root of 2mᵢmⱼW² + W + Kᵢⱼ = 0 that vanishes with K, or the vertex if none is real."""
    m, k = moments.means, allowed(precision(moments), options)
    products = jnp.outer(m, m)
    discriminant = 1 - 8 * products * k
    rootless = discriminant < 0
    root = -2 * k / (1 + jnp.sqrt(jnp.where(rootless, 1, discriminant)))
    couplings = jnp.where(rootless, -1 / (4 * jnp.where(rootless, products, 1)), root)
    return Estimate(couplings, tap_fields(couplings, m), rootless=jnp.sum(rootless) // 2)


def precision(moments: Moments) -> Array:
    """K; NaN if the covariance is singular."""
    return inverse_spd(moments.covariance)


def weiss_fields(couplings: Array, m: Array) -> Array:
    """The fields at which `m` solves the Weiss equations."""
    return jnp.arctanh(m) - matmul(couplings, m)


def tap_fields(couplings: Array, m: Array) -> Array:
    """The fields at which `m` solves the TAP equations: eq. 4 of Kappen and Rodríguez."""
    return weiss_fields(couplings, m) + m * matmul(couplings**2, 1 - m**2)


def bethe(moments: Moments, options: Options) -> Estimate:
    """Match K to the Hessian of the Bethe free energy, which is exact on a tree.

    Off its diagonal, that Hessian is the inverse of each pair's own 2 × 2 covariance. So Kᵢⱼ
    fixes the pair's covariance c, and with it the pair's distribution and its coupling.
    """
    m, k = moments.means, allowed(precision(moments), options)
    variances = jnp.outer(1 - m**2, 1 - m**2)
    c = -2 * k * variances / (1 + jnp.sqrt(1 + 4 * k**2 * variances))
    # Where that c would make a joint probability negative, it stops just short of doing so.
    low = -jnp.minimum(jnp.outer(1 + m, 1 + m), jnp.outer(1 - m, 1 - m))
    high = jnp.minimum(jnp.outer(1 + m, 1 - m), jnp.outer(1 - m, 1 + m))
    rootless = (c <= low) | (c >= high)
    couplings, shifts = _isolated_pairs(m, jnp.where(rootless, 0.9 * jnp.clip(c, low, high), c))
    fields = jnp.arctanh(m) + shifts.sum(axis=1)
    return Estimate(allowed(couplings, options), fields, rootless=jnp.sum(rootless) // 2)


def sessak_monasson(moments: Moments, options: Options) -> Estimate:
    """The small-correlation expansion: `nmf`, with each pair's own part replaced by the exact one.

    The fields are those of the isolated pairs, corrected by TAP for the rest of each coupling.
    """
    m, c = moments.means, allowed(moments.covariance, options)
    pairs, shifts = _isolated_pairs(m, c)
    counted_twice = c / (jnp.outer(1 - m**2, 1 - m**2) - c**2)
    couplings = allowed(pairs - precision(moments) - counted_twice, options)
    correction = tap_fields(couplings, m) - tap_fields(pairs, m)
    return Estimate(couplings, jnp.arctanh(m) + shifts.sum(axis=1) + correction)


def _isolated_pairs(m: Array, c: Array) -> tuple[Array, Array]:
    """The coupling of each pair alone with covariance c, and what it adds to its row's field."""
    both, first, second, neither = (
        jnp.log1p(a * b * c / jnp.outer(1 + a * m, 1 + b * m))
        for a, b in ((1, 1), (1, -1), (-1, 1), (-1, -1))
    )
    return (both - first - second + neither) / 4, (both + first - second - neither) / 4
