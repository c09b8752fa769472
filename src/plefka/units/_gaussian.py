"""Real-valued units with a Gaussian base measure."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._support.arrays import as_array, cast, concrete, float_dtype
from . import _checks
from ._base import AbstractUnits, Hint, check_unit_shape


class Gaussian(AbstractUnits):
    """Real-valued units whose base measure has the unnormalised log-weight -s²/(2·variance).

    The base measure weights a unit's states before any field or coupling acts. A model with these
    units can be normalised only if diag(1/variance) - W is positive definite. Otherwise `solve`
    reports `Status.NO_DISTRIBUTION`.

    Args:
        variance: The variance of the base measure: one positive number, or one for each unit.
    """

    variance: Float[Array, "*n"]

    def __init__(self, variance: ArrayLike = 1.0) -> None:
        self.variance = cast(as_variance(variance), float_dtype(variance))

    def log_partition(self, field: Array, beta: Array) -> Array:
        """Return ½ v·`field`² + ½ log 2πv, where v = variance/`beta`."""
        return self.tilted_log_partition(field, 0, beta)

    def tilted_log_partition(self, field: Array, precision: Any, beta: Array) -> Array:
        """Return ½ v·`field`² + ½ log 2πv, where 1/v = `beta`/variance + `precision`."""
        v = self.variance / (beta + precision * self.variance)
        return (v * field**2 + jnp.log(2 * np.pi * v)) / 2

    def log_weight(self, state: Array, beta: Array) -> Array:
        """Return -`beta`·`state`²/(2·variance)."""
        return -beta * state**2 / (2 * self.variance)

    def sample(self, key: PRNGKeyArray, field: Array, beta: Array) -> Array:
        """Use `key` to draw a state with mean v·`field` and variance v = variance/`beta`."""
        v = self.variance / beta
        mean = v * field
        return mean + jnp.sqrt(v) * jax.random.normal(key, mean.shape, mean.dtype)

    def from_noise(self, fields: Array, noise: Array, indices: Any, beta: Array) -> Array:
        """Turn uniform noise into Gaussian states, by inverse transform sampling.

        Args:
            fields: The local fields divided by T, with a row per unit and a column per chain.
            noise: Random numbers that are uniform on (-1, 1), in the shape of `fields`.
            indices: The index of the unit in each row.
            beta: The inverse temperature 1/T.
        """
        return self.tilted_from_noise(fields, 0, noise, indices, beta)

    def tilted_from_noise(
        self, fields: Array, precisions: Any, noise: Array, indices: Any, beta: Array
    ) -> Array:
        """Turn uniform noise into Gaussian states that have an additional precision.

        Args:
            fields: The local fields divided by T, with a row per unit and a column per chain.
            precisions: The coefficient of an additional term -precision·s²/2 in each unit's
                log-weight, already divided by T.
            noise: Random numbers that are uniform on (-1, 1), in the shape of `fields`.
            indices: The index of the unit in each row.
            beta: The inverse temperature 1/T.
        """
        variance = for_rows(self.variance, indices)
        v = variance / (beta + precisions * variance)
        return v * fields + jnp.sqrt(2 * v) * jax.lax.erf_inv(noise)

    def tail_variances(self, like: Array, beta: Array) -> Array:
        """Return variance/beta for each unit, because the variance does not depend on the field."""
        return jnp.broadcast_to(self.variance / beta, like.shape)

    def fields_for(self, means: Array, beta: Array, hint: Hint) -> Array:
        """Return beta·means/variance."""
        return jnp.where(hint.mask(means), 0, means / self.tail_variances(means, beta))

    def are_means(self, means: Any, beta: Array) -> Any:
        """Return whether each mean is finite."""
        return abs(means) < np.inf

    def check_fields(self, fields: Array) -> None:
        """Raise an error if a field is infinite, or a parameter is out of range."""
        _checks.check_fields(self, fields)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise an error unless the fields have shape `(n,)` and match the variances."""
        check_parameter_shapes(self, shape, variance=self.variance)


def as_variance(variance: ArrayLike) -> Any:
    """Return variances as an array, after checking that concrete ones are positive and finite."""
    array = as_array(variance, "variance")
    known = concrete(array)
    if known is not None and (wrong := known[~((known > 0) & (known < np.inf))]).size:
        raise ValueError(f"variance contains {wrong[0]}. Make it positive and finite.")
    return array


def for_rows(parameter: Array, indices: Any) -> Array:
    """Return a parameter of the units at `indices` as a column, or unchanged if it is a scalar."""
    return parameter[indices, None] if parameter.ndim else parameter


def check_parameter_shapes(units: AbstractUnits, shape: tuple[int, ...], **arrays: Array) -> None:
    """Raise an error unless the fields have shape `(n,)`, and each parameter `()` or `(n,)`."""
    check_unit_shape(units, shape)
    for name, array in arrays.items():
        if array.shape not in ((), shape):
            raise ValueError(
                f"{name} has shape {array.shape}. Pass one number, or one for each of the "
                f"{shape[0]} units."
            )
