"""The posterior distribution of a Bayesian linear regression, expressed as a model."""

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
    """Build a model of the posterior of s in `observations = design @ s + noise`.

    Solve the model with `AdaptiveTAP`. At T = 1, its log Z is the log evidence: the logarithm of
    the probability density of the observations. So you can learn `noise_variance` and the
    parameters of the prior by following the gradient of `log_z`. There is no intercept, so centre
    the data first.

    Args:
        units: The prior of the coefficients, such as `SpikeAndSlab` or `Gaussian`. The prior need
            not be normalised, because this function normalises it.
        design: The design matrix, with a row for each observation and a column for each
            coefficient.
        observations: The observed values, one for each row of `design`.
        noise_variance: The variance of the noise, which is Gaussian and independent between
            observations.

    Returns:
        A `Model` whose units are the coefficients. Its means are the posterior means.

    Raises:
        ValueError: If the input is invalid, or if `noise_variance` is so small that rounding would
            spoil the posterior in this dtype.

    Examples:
        Recover the coefficients (1, 0, -2) under a sparse prior:

        >>> rng = np.random.default_rng(0)
        >>> design = rng.normal(size=(50, 3))
        >>> observations = design @ np.array([1.0, 0.0, -2.0]) + 0.1 * rng.normal(size=50)
        >>> model = pf.linear_regression(pf.units.SpikeAndSlab(0.5), design, observations, 0.01)
        >>> means = pf.solve(model, pf.AdaptiveTAP()).means
        >>> print(f"{means[0]:.1f} {abs(means[1]):.1f} {means[2]:.1f}")
        1.0 0.0 -2.0
    """
    check_instance(units, AbstractUnits, "units", "plefka.units.SpikeAndSlab(0.1)")
    matrix, targets = as_array(design, "design"), as_array(observations, "observations")
    if matrix.ndim != 2 or not matrix.size or targets.shape != matrix.shape[:1]:
        raise ValueError(
            f"design has shape {matrix.shape}, and observations has shape {targets.shape}. Pass a "
            "row of the design for each observation, and use jax.vmap for a batch."
        )
    for name, array in ("design", matrix), ("observations", targets):
        check_finite(array, name, "Leave out the rows that have a missing value.")
    check_scalar(noise_variance, "noise_variance", "positive and finite", lambda x: 0 < x < np.inf)
    dtype = float_dtype(design, observations)
    arrays = (cast(x, dtype) for x in (matrix, targets, noise_variance))
    operator, fields, offset, self_couplings = _likelihood(*arrays)
    prior = Model(units, operator, fields)  # This checks the units, and casts them to the dtype.
    offset = _checked_offset(prior, self_couplings, offset)
    offset -= _log_normaliser(prior.units, fields)
    return Model(prior.units, operator, fields, offset, self_couplings=self_couplings)


def _checked_offset(prior: Model, self_couplings: Array, offset: Array) -> Array:
    """Return the offset, after checking that the noise is not too small for the precision.

    With too little noise, rounding spoils the posterior. Concrete data then raise an error. For
    traced data the offset becomes NaN instead, so that `solve` reports `INVALID_INPUT`.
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
