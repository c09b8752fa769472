"""Potts fits that cost at most one matrix inverse. p are the frequencies, and C the covariance."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._fixed_point.implicit import stop_gradient
from ..._support.arrays import epsilon
from ..._support.linalg import inverse_spd
from ..method import Estimate, Options
from .states import States, allowed, apply, log_where_possible, outer


def independent(data: States, frequencies: Array, options: Options) -> Estimate:
    """No couplings."""
    p = data.smoothed(frequencies, options.pseudocount)
    return Estimate(jnp.zeros(2 * p.shape, p.dtype), log_where_possible(p))


def nmf(data: States, frequencies: Array, options: Options) -> Estimate:
    """W = -C⁻¹, without each column's commonest state, whose indicator follows from the others.

    As for spins, the fields have diagonal weights: Dᵢ = -Σⱼ Wᵢⱼ Cⱼᵢ Cᵢᵢ⁻¹ adds
    ½ (x - p)ᵀ Dᵢ (x - p) to the log-weight of the state whose indicator is x.
    """
    pseudocount, p = options.pseudocount, data.smoothed(frequencies, options.pseudocount)
    (n, q), shift = p.shape, frequencies - data.uniform
    between = data.products(frequencies) + pseudocount * outer(shift)
    within = p[:, :, None] * (jnp.eye(q, dtype=p.dtype)[None] - p[:, None])
    itself = np.eye(n, dtype=bool)[:, None, :, None]
    covariance = jnp.where(itself, within[:, :, None], (1 - pseudocount) * between)

    kept = ((p > 0) & (np.arange(q)[None] != p.argmax(axis=1, keepdims=True))).ravel()
    identity = jnp.eye(p.size, dtype=p.dtype)
    reduced = jnp.where(kept[:, None] & kept[None], covariance.reshape(p.size, -1), identity)
    precision = inverse_spd(stop_gradient(reduced))
    regular = jnp.all(jnp.diagonal(precision) * jnp.diagonal(reduced) < 0.01 / epsilon(p.dtype))
    if options.traced:  # a singular member's NaN must not reach the gradient of shared options
        precision = inverse_spd(jnp.where(regular, reduced, identity))

    couplings = allowed(-precision.reshape(n, q, n, q), p > 0, options.mask)
    relative = couplings - jnp.sum(couplings * p[:, :, None, None], axis=1, keepdims=True)
    reaction = jnp.sum(relative * covariance, axis=(2, 3)) / jnp.where(p > 0, 2 * p, 1)
    fields = log_where_possible(p) - apply(couplings, p) - reaction
    return Estimate(couplings, jnp.where(regular, fields, jnp.nan))
