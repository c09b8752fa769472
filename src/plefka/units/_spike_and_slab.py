"""Real-valued units that are often exactly zero."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import as_array, cast, concrete, epsilon, float_dtype
from . import _checks
from ._base import AbstractUnits
from ._gaussian import as_variance, check_parameter_shapes, for_rows


class SpikeAndSlab(AbstractUnits):
    """Units that are 0 with probability 1 - density, and otherwise normal: a sparse prior.

    The base measure is normalised. Its log-weight is log(1 - density) at zero, and elsewhere
    log(density) plus the log of the normal density. A temperature divides both.

    Args:
        density: The probability of not being zero: one number, or one for each unit.
        variance: The variance of a unit that is not zero, in the same form. Its mean is zero.
    """

    density: Float[Array, "*n"]
    variance: Float[Array, "*n"]

    def __init__(self, density: ArrayLike, variance: ArrayLike = 1.0) -> None:
        array, dtype = as_array(density, "density"), float_dtype(density, variance)
        known = concrete(array)
        if known is not None and (wrong := known[~((known > 0) & (known < 1))]).size:
            raise ValueError(
                f"density holds {wrong[0]}. Make it above 0 and below 1; units that are never "
                "zero are Gaussian."
            )
        self.density, self.variance = cast(array, dtype), cast(as_variance(variance), dtype)

    def log_partition(self, field: Array, beta: Array) -> Array:
        """Return the log of the spike's weight plus the integral over the slab."""
        return self.tilted_log_partition(field, 0, beta)

    def tilted_log_partition(self, field: Array, precision: Any, beta: Array) -> Array:
        """Return `log_partition` with `precision` added to that of the slab."""
        odds, _ = _slab(self.density, self.variance, field, precision, beta)
        return beta * jnp.log1p(-self.density) + _softplus(odds)

    def log_weight(self, state: Array, beta: Array) -> Array:
        """Return beta times the log of the probability of zero, or of the density elsewhere."""
        normal = -(state**2 / self.variance + jnp.log(2 * np.pi * self.variance)) / 2
        slab = jnp.log(self.density) + normal
        return beta * jnp.where(state == 0, jnp.log1p(-self.density), slab)

    def from_noise(self, fields: Array, noise: Array, indices: Any, beta: Array) -> Array:
        """Return states by the inverse of their distribution function, with the slab first."""
        return self.tilted_from_noise(fields, 0, noise, indices, beta)

    def tilted_from_noise(
        self, fields: Array, precisions: Any, noise: Array, indices: Any, beta: Array
    ) -> Array:
        """Return states as `from_noise` does, with `precisions` added to that of the slab."""
        density, variance = (for_rows(x, indices) for x in (self.density, self.variance))
        odds, v = _slab(density, variance, fields, precisions, beta)
        within, edge = (1 + noise) / jax.nn.sigmoid(odds) - 1, 1 - epsilon(noise.dtype) / 2
        normal = v * fields + jnp.sqrt(2 * v) * jax.lax.erf_inv(jnp.clip(within, -edge, edge))
        return jnp.where(within >= 1, 0, normal)

    def tail_variances(self, like: Array, beta: Array) -> Array:
        """Return variance/beta for each unit, since a strong field selects the slab."""
        return jnp.broadcast_to(self.variance / beta, like.shape)

    def are_means(self, means: Any, beta: Array) -> Any:
        """Return whether each mean is finite."""
        return abs(means) < np.inf

    def check_fields(self, fields: Array) -> None:
        """Refuse infinite fields, and parameters that are out of range."""
        _checks.check_fields(self, fields)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse fields that are not one number for each unit, or do not match the parameters."""
        check_parameter_shapes(self, shape, density=self.density, variance=self.variance)


def _slab(
    density: Array, variance: Array, field: Array, precision: Any, beta: Array
) -> tuple[Array, Array]:
    """Return the log of the odds of the slab against the spike, and the slab's variance."""
    v = 1 / (beta / variance + precision)
    prior = jnp.log(density / (1 - density)) - jnp.log(2 * np.pi * variance) / 2
    return beta * prior + (v * field**2 + jnp.log(2 * np.pi * v)) / 2, v


# The derivatives of jax.nn.softplus round more coarsely, and take several times as long to compile.
@jax.custom_jvp
def _softplus(x: Array) -> Array:
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


_softplus.defjvps(lambda dx, _, x: jax.nn.sigmoid(x) * dx)
