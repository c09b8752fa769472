"""Units on the real line."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._support.arrays import as_array, cast, concrete, float_dtype
from .._support.noise import Seed, unit_noise
from ._base import AbstractUnits
from ._law import Law
from ._states import Update


class Gaussian(AbstractUnits):
    """Any real s, with own(s) = -s²/(2·variance), which is not normalised.

    `variance` is one number, or one for each unit. The model has a distribution only while
    diag(1/variance) - W is positive definite; otherwise `solve` gives `Status.NO_DISTRIBUTION`.
    """

    variance: Float[Array, "*n"]

    def __init__(self, variance: ArrayLike = 1.0) -> None:
        array = as_array(variance, "variance")
        known = concrete(array)
        if known is not None and (wrong := known[~((known > 0) & (known < np.inf))]).size:
            raise ValueError(f"variance holds {wrong[0]}. Make it positive and finite.")
        self.variance = cast(array, float_dtype(variance))

    def log_partition(self, field: Array, beta: Array) -> Array:
        """½ v·field² + ½ log 2πv, with v = variance/beta."""
        v = self.variance / beta
        return (v * field**2 + jnp.log(2 * np.pi * v)) / 2

    def log_weight(self, state: Array, beta: Array) -> Array:
        """-beta·s²/(2·variance)."""
        return -beta * state**2 / (2 * self.variance)

    def sample(self, key: PRNGKeyArray, field: Array, beta: Array) -> Array:
        """A normal number of mean v·field and variance v."""
        v = self.variance / beta
        mean = v * field
        return mean + jnp.sqrt(v) * jax.random.normal(key, mean.shape, mean.dtype)

    def _law(self, shape: tuple[int, ...], beta: Any) -> Law:
        return _GaussianLaw(self, shape, beta)

    def _check(self, shape: tuple[int, ...]) -> None:
        self._check_shape(shape)
        if self.variance.shape not in ((), shape):
            raise ValueError(
                f"variance has shape {self.variance.shape}. Pass one number, or one for each of "
                f"the {shape[0]} units."
            )


class _GaussianLaw(Law):
    def tail_variances(self) -> Array:
        return jnp.broadcast_to(self.units.variance / self.beta, self.shape)

    def fields_of(self, means: Array) -> Array:
        return jnp.where(self._is_held(means), 0, means / self.tail_variances())

    def are_means(self, means: Any) -> Any:
        return abs(means) < np.inf

    def drawer(self, seed: Seed) -> Update:
        def update(local: Array, units: Array) -> Array:
            v = self.tail_variances()[units, None]
            noise = jax.lax.erf_inv(unit_noise(seed, units, local.shape[1], local.dtype))
            return v * local + jnp.sqrt(2 * v) * noise

        return update
