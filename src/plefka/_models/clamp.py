"""Units held at a state, by request or by an infinite field."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._support.arrays import as_array, by_unit, inner, is_eager


class Clamp(NamedTuple):
    """Which entries of the means are held, and at what. `values` is zero at the free ones."""

    mask: Bool[Array, " n *q"]
    values: Float[Array, " n *q"]

    def impose(self, means: Array) -> Array:
        """The means, with the held entries at their values."""
        return jnp.where(self.mask, self.values, means)

    def free(self, x: Array) -> Array:
        """x, with zeros at the held entries."""
        return jnp.where(self.mask, 0, x)


def as_clamp(clamp: Any, model: Any) -> Clamp:
    """Check a user's `(mask, values)`. None holds nothing."""
    shape, dtype = model.fields.shape, model.fields.dtype
    if clamp is None and is_eager():  # from the host, which compiles nothing
        return Clamp(*jax.device_put((np.zeros(shape, bool), np.zeros(shape, dtype))))
    if clamp is None:
        # Under jit these would be constants, which XLA takes seconds to fold for a large model.
        return jax.lax.optimization_barrier(Clamp(jnp.zeros(shape, bool), jnp.zeros(shape, dtype)))
    if isinstance(clamp, Clamp):
        return clamp
    if not isinstance(clamp, tuple | list) or len(clamp) != 2:
        raise ValueError("clamp must be a pair. Pass clamp=(mask, values), each of shape (n,).")
    mask, values = as_array(clamp[0], "the clamp's mask"), as_array(clamp[1], "the clamp's values")
    if mask.shape != shape[:1] or values.shape not in (shape, shape[:1], ()):
        raise ValueError(
            f"clamp has a mask of shape {mask.shape} and values of shape {values.shape}, but the "
            f"model needs shape {shape[:1]}. Give each spin an entry; values of free ones are "
            "ignored."
        )
    if mask.dtype != bool:
        raise ValueError(
            f"The clamp's mask has dtype {mask.dtype}. Pass booleans, True at each clamped spin."
        )
    return model._clamp(mask, values)


def conditioned(model: Any, clamp: Clamp) -> Any:
    """A model of pairs of spins with the same Z as the clamped one, its held spins isolated."""
    pull = model._product(clamp.values)
    constant = inner(clamp.values, pull / 2 + model.fields)
    constant -= math.log(2) * jnp.sum(clamp.mask, dtype=pull.dtype)
    free = model._without(clamp.mask)._with_fields(clamp.free(model.fields + pull))
    return eqx.tree_at(lambda model: model.offset, free, model.offset + constant)


def absorb_infinite_fields(model: Any, clamp: Clamp) -> tuple[Any, Clamp, Bool[Array, " n"]]:
    """Turn infinite fields into clamps and drop their h·s terms; say where the clamp is valid."""
    pinned = model._pinned()
    agree = by_unit(~(pinned.mask & clamp.mask) | (pinned.values == clamp.values))
    merged = Clamp(clamp.mask | pinned.mask, pinned.impose(clamp.values))
    return model._with_fields(model._finite_fields()), merged, agree & model._allows(merged)
