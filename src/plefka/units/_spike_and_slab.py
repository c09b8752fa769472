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
    """A sparse prior: units that are exactly 0 (the spike) or else Gaussian (the slab).

    The prior is the base measure of the units, and is normalised. Its log-weight is
    log(1 - density) at zero, and elsewhere it is log(density) plus the logarithm of the Gaussian
    probability density. A temperature divides both log-weights.

    Args:
        density: The prior probability that a unit is not zero, strictly between 0 and 1. Pass one
            number, or one for each unit.
        variance: The variance of the slab, whose mean is zero. Pass one number, or one for each
            unit.
    """

    density: Float[Array, "*n"]
    variance: Float[Array, "*n"]

    def __init__(self, density: ArrayLike, variance: ArrayLike = 1.0) -> None:
        array, dtype = as_array(density, "density"), float_dtype(density, variance)
        known = concrete(array)
        if known is not None and (wrong := known[~((known > 0) & (known < 1))]).size:
            raise ValueError(
                f"density contains {wrong[0]}, but must be strictly between 0 and 1. For units "
                "that are never zero, use Gaussian."
            )
        self.density, self.variance = cast(array, dtype), cast(as_variance(variance), dtype)

    def log_partition(self, field: Array, beta: Array) -> Array:
        """Return the log partition function of spike plus slab in `field`, with `beta` = 1/T."""
        return self.tilted_log_partition(field, 0, beta)

    def tilted_log_partition(self, field: Array, precision: Any, beta: Array) -> Array:
        """Return `log_partition` with the additional log-weight -`precision`·s²/2.

        `field` is the local field divided by T, and `beta` is 1/T.
        """
        odds, _ = _slab(self.density, self.variance, field, precision, beta)
        return beta * jnp.log1p(-self.density) + _softplus(odds)

    def log_weight(self, state: Array, beta: Array) -> Array:
        """Return `beta` times the log-weight of `state` under the base measure.

        At zero, the weight is the probability of the spike. Elsewhere it is a probability density.
        """
        normal = -(state**2 / self.variance + jnp.log(2 * np.pi * self.variance)) / 2
        slab = jnp.log(self.density) + normal
        return beta * jnp.where(state == 0, jnp.log1p(-self.density), slab)

    def from_noise(self, fields: Array, noise: Array, indices: Any, beta: Array) -> Array:
        """Turn uniform noise into states by inverse transform sampling.

        Low values of the noise give a draw from the slab, and high values give zero.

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
        """Turn uniform noise into states whose slab has an additional precision.

        Args:
            fields: The local fields divided by T, with a row per unit and a column per chain.
            precisions: The coefficient of an additional term -precision·s²/2 in each unit's
                log-weight, already divided by T.
            noise: Random numbers that are uniform on (-1, 1), in the shape of `fields`.
            indices: The index of the unit in each row.
            beta: The inverse temperature 1/T.
        """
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
        """Raise an error if a field is infinite, or a parameter is out of range."""
        _checks.check_fields(self, fields)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise an error unless the fields have shape `(n,)` and match the parameters."""
        check_parameter_shapes(self, shape, density=self.density, variance=self.variance)


def _slab(
    density: Array, variance: Array, field: Array, precision: Any, beta: Array
) -> tuple[Array, Array]:
    """Return the log-odds of the slab against the spike, and the variance of the slab."""
    v = 1 / (beta / variance + precision)
    prior = jnp.log(density / (1 - density)) - jnp.log(2 * np.pi * variance) / 2
    return beta * prior + (v * field**2 + jnp.log(2 * np.pi * v)) / 2, v


# jax.nn.softplus has less accurate derivatives, which take several times as long to compile.
@jax.custom_jvp
def _softplus(x: Array) -> Array:
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


_softplus.defjvps(lambda dx, _, x: jax.nn.sigmoid(x) * dx)
