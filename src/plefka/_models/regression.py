"""The posterior of a linear regression, as a model."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._support.arrays import (
    as_array,
    cast,
    epsilon,
    float_dtype,
    is_concrete,
    matmul,
    unchecked,
    without_diagonal,
)
from .._support.checks import check_finite, check_instance, check_scalar
from ..operators import AbstractOperator, Dense, NegativeLowRank
from ..units import AbstractUnits
from .model import Model


def linear_regression(
    units: AbstractUnits, design: ArrayLike, observations: ArrayLike, noise_variance: ArrayLike
) -> Model:
    """Return the posterior of the coefficients s in `observations = design @ s + noise`.

    Solve it with `AdaptiveTAP`. At T = 1 its log Z is the log evidence, which is the log of the
    probability density of the observations. So the gradient of `log_z` by `noise_variance`, or by
    the parameters of the units, learns them. There is no intercept: centre the data first.

    Args:
        units: The prior of the coefficients, such as `SpikeAndSlab` or `Gaussian`. Their base
            measure is normalised here, so it need not sum to 1.
        design: A row for each observation, and a column for each coefficient.
        observations: One number for each row.
        noise_variance: The variance of the noise, which is normal and independent between rows.
    """
    check_instance(units, AbstractUnits, "units", "plefka.units.SpikeAndSlab(0.1)")
    matrix, targets = as_array(design, "design"), as_array(observations, "observations")
    if matrix.ndim != 2 or not matrix.size or targets.shape != matrix.shape[:1]:
        raise ValueError(
            f"design has shape {matrix.shape}, and observations {targets.shape}. Pass a row of the "
            "design for each observation, and use jax.vmap for a batch."
        )
    for name, array in ("design", matrix), ("observations", targets):
        check_finite(array, name, "Leave out the rows that have a missing value.")
    check_scalar(noise_variance, "noise_variance", "positive and finite", lambda x: 0 < x < np.inf)
    dtype = float_dtype(design, observations)
    arrays = (cast(x, dtype) for x in (matrix, targets, noise_variance))
    operator, fields, offset, self_couplings = _likelihood(*arrays)
    prior = Model(units, operator, fields)  # which checks the units, and gives them the dtype
    offset = _checked_offset(prior, self_couplings, offset)
    offset -= _log_normaliser(prior.units, fields)
    return Model(prior.units, operator, fields, offset, self_couplings=self_couplings)


def _checked_offset(prior: Model, self_couplings: Array, offset: Array) -> Array:
    """Return the offset, unless the data have so little noise that rounding spoils the posterior.

    Such data raise an error. Under a trace, where nothing can raise, the offset becomes NaN, so
    that `solve` reports `INVALID_INPUT`.
    """
    loses_prior, loses_evidence = _rounding_faults(prior, self_couplings, offset)
    if not is_concrete((loses_prior, loses_evidence)):
        return jnp.where(loses_prior | loses_evidence, jnp.nan, offset)
    if loses_prior:
        fault = "the prior would be lost in rounding"
    elif loses_evidence:
        fault = "rounding could change the log evidence by more than 1"
    else:
        return offset
    remedy = "Use a larger noise_variance."
    if offset.dtype == np.float32:
        remedy = "Call jax.config.update('jax_enable_x64', True), and pass float64 data."
    raise ValueError(
        f"noise_variance is too small for these data in {offset.dtype}: {fault}. {remedy}"
    )


@eqx.filter_jit
def _rounding_faults(prior: Model, self_couplings: Array, offset: Array) -> tuple[Array, Array]:
    """Return whether rounding would lose the prior, and whether it would spoil the log evidence."""
    eps, tails = epsilon(offset.dtype), prior.units.tail_variances(prior.fields, prior.beta)
    precision_ratio = jnp.zeros(()) if tails is None else jnp.max(-self_couplings * tails)
    return 100 * eps * precision_ratio > 1, 16 * eps * jnp.abs(offset) > 1


@eqx.filter_jit
def _likelihood(
    design: Array, observations: Array, noise_variance: Array
) -> tuple[AbstractOperator, Array, Array, Array]:
    """Return the couplings, fields, offset and self-couplings of the log-likelihood."""
    a, y = (x / jnp.sqrt(noise_variance) for x in (design, observations))
    operator: Any = unchecked(NegativeLowRank, a)
    if len(a) >= a.shape[1]:
        product = matmul(a.T, a)
        operator = Dense.of_matrix(without_diagonal(-(product + product.T) / 2))
    offset = -jnp.sum(y**2 + jnp.log(2 * np.pi * noise_variance)) / 2
    return operator, matmul(y, a), offset, -jnp.sum(a**2, axis=0)


@eqx.filter_jit
def _log_normaliser(units: AbstractUnits, like: Array) -> Array:
    return units.log_partitions_at(jnp.zeros_like(like), jnp.ones((), like.dtype)).sum()
