"""Scalar units with a finite set of states."""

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
        """Return log(1 + exp(`field`)). It does not depend on `beta`."""
        return jax.nn.softplus(field)

    def log_weight(self, state: Array, beta: Array) -> Array:
        """Return zero for any `state` and any `beta`: the base measure is uniform."""
        return jnp.zeros_like(state)

    @property
    def states(self) -> np.ndarray:
        """The states 0 and 1."""
        return np.array([0.0, 1.0])

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise an error unless the fields have shape `(n,)`."""
        check_unit_shape(self, shape)


class Discrete(AbstractUnits):
    """Units that each take one of k numerical values, such as spin-1 units, ratings or counts.

    Args:
        values: The states, of shape `(k,)`. `train` does not change them.
        log_weights: The log-weights of the states under the base measure, that is, before any field
            or coupling acts. They have shape `(k,)`, or `(n, k)` if they differ between units. They
            are zero by default. A log-weight of -inf rules a state out, and is stored as -1e30.
    """

    values: Float[Array, " k"]
    log_weights: Float[Array, "*n k"]

    def __init__(self, values: ArrayLike, log_weights: ArrayLike | None = None) -> None:
        dtype, states = float_dtype(values, log_weights), as_array(values, "values")
        weights = np.zeros(states.shape) if log_weights is None else log_weights
        weights = as_array(weights, "log_weights")
        if states.ndim != 1 or not states.size or weights.shape[-1:] != states.shape:
            raise ValueError(
                f"values has shape {states.shape}, and log_weights has shape {weights.shape}. "
                "Pass k values, and either k log-weights or an array of shape (n, k)."
            )
        weights = (np if isinstance(weights, np.ndarray) else jnp).maximum(weights, NEVER)
        check_finite(states, "values", "List the numbers that a unit can take.")
        check_finite(weights, "log_weights", "Use -inf to rule a state out.")
        if (known := concrete(states)) is not None and len(np.unique(known)) < len(known):
            raise ValueError(
                "values contains a duplicate. List each value once, with its total weight."
            )
        self.values, self.log_weights = cast(states, dtype), cast(weights, dtype)

    def log_partition(self, field: Array, beta: Array) -> Array:
        """Return log Σ exp(`field`·values + `beta`·log_weights) over the k states."""
        field, values, base = self._broadcast(field, beta)
        return jax.nn.logsumexp(field * values + base, axis=-1)

    def log_weight(self, state: Array, beta: Array) -> Array:
        """Return `beta` times the log-weight of the value that is nearest to `state`."""
        state, values, base = self._broadcast(state, beta)
        nearest = jnp.argmin(jnp.abs(values - state), axis=-1, keepdims=True)
        return jnp.take_along_axis(base, nearest, axis=-1)[..., 0]

    @property
    def states(self) -> Float[Array, " k"]:
        """The k states, which are the same as `values`."""
        return self.values

    def _broadcast(self, x: Array, beta: Array) -> Sequence[Array]:
        base = jnp.where(self.log_weights <= NEVER / 2, NEVER, beta * self.log_weights)
        return jnp.broadcast_arrays(jnp.asarray(x)[..., None], self.values, base)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise an error unless the fields have shape `(n,)` and match the log-weights."""
        check_unit_shape(self, shape)
        if self.log_weights.shape[:-1] not in ((), shape):
            raise ValueError(
                f"log_weights has shape {self.log_weights.shape}. Pass one row, or a row for each "
                f"of the {shape[0]} units."
            )
