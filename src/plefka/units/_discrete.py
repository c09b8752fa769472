"""Units that take one of a few numbers."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import as_array, cast, concrete, float_dtype
from .._support.checks import check_finite
from ._base import AbstractUnits, check_unit_shape
from ._clamp import NEVER


class Binary(AbstractUnits):
    """Units whose states are 0 and 1."""

    def log_partition(self, field: Array, beta: Array) -> Array:
        """Return log(1 + exp(field))."""
        return jax.nn.softplus(field)

    def log_weight(self, state: Array, beta: Array) -> Array:
        """Return zero for both states."""
        return jnp.zeros_like(state)

    @property
    def states(self) -> np.ndarray:
        """The states 0 and 1."""
        return np.array([0.0, 1.0])

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse fields that are not one number for each unit."""
        check_unit_shape(self, shape)


class Discrete(AbstractUnits):
    """Units that take one of k numbers, such as a spin-1, an ordinal answer or a count.

    Args:
        values: The states, of shape `(k,)`. `train` leaves them as they are.
        log_weights: The base measure, of shape `(k,)`, or `(n, k)` if it differs between units.
            It is zero by default. -inf rules a state out, and is kept as -1e30.
    """

    values: Float[Array, " k"]
    log_weights: Float[Array, "*n k"]

    def __init__(self, values: ArrayLike, log_weights: ArrayLike | None = None) -> None:
        dtype, states = float_dtype(values, log_weights), as_array(values, "values")
        weights = np.zeros(states.shape) if log_weights is None else log_weights
        weights = as_array(weights, "log_weights")
        if states.ndim != 1 or not states.size or weights.shape[-1:] != states.shape:
            raise ValueError(
                f"values has shape {states.shape}, and log_weights {weights.shape}. Pass a list "
                "of k values, and k log-weights or a row of k for each unit."
            )
        weights = (np if isinstance(weights, np.ndarray) else jnp).maximum(weights, NEVER)
        check_finite(states, "values", "List the numbers that a unit can take.")
        check_finite(weights, "log_weights", "Use -inf to rule a state out.")
        if (known := concrete(states)) is not None and len(np.unique(known)) < len(known):
            raise ValueError("values holds a number twice. List each once, with its whole weight.")
        self.values, self.log_weights = cast(states, dtype), cast(weights, dtype)

    def log_partition(self, field: Array, beta: Array) -> Array:
        """Return log Σ exp(field·values + beta·log_weights)."""
        field, values, own = self._broadcast(field, beta)
        return jax.nn.logsumexp(field * values + own, axis=-1)

    def log_weight(self, state: Array, beta: Array) -> Array:
        """Return beta times the log-weight of the nearest value."""
        state, values, own = self._broadcast(state, beta)
        nearest = jnp.argmin(jnp.abs(values - state), axis=-1, keepdims=True)
        return jnp.take_along_axis(own, nearest, axis=-1)[..., 0]

    @property
    def states(self) -> Float[Array, " k"]:
        """The values."""
        return self.values

    def _broadcast(self, x: Array, beta: Array) -> Sequence[Array]:
        own = jnp.where(self.log_weights <= NEVER / 2, NEVER, beta * self.log_weights)
        return jnp.broadcast_arrays(jnp.asarray(x)[..., None], self.values, own)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse fields that are not one number for each unit, or do not match the log-weights."""
        check_unit_shape(self, shape)
        if self.log_weights.shape[:-1] not in ((), shape):
            raise ValueError(
                f"log_weights has shape {self.log_weights.shape}. Pass one row, or a row for each "
                f"of the {shape[0]} units."
            )
