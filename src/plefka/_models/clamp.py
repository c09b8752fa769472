"""Spins held at ±1, by request or by an infinite field."""

import math
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._arrays import as_array, concrete, inner
from .base import AbstractModel

Model = TypeVar("Model", bound=AbstractModel)


class Clamp(NamedTuple):
    """Which units are held, and at what. `values` is zero at the free ones."""

    mask: Bool[Array, " n"]
    values: Float[Array, " n"]

    def impose(self, means: Array) -> Array:
        """The means, with the held units at their values."""
        return jnp.where(self.mask, self.values, means)

    def free(self, x: Array) -> Array:
        """x, with zeros at the held units."""
        return jnp.where(self.mask, 0, x)


def as_clamp(clamp: Any, model: AbstractModel) -> Clamp:
    """Check a user's `(mask, values)`. None holds nothing."""
    shape, dtype = model.fields.shape, model.fields.dtype
    if clamp is None:
        # Under jit these would be constants, which XLA takes seconds to fold for a large model.
        return jax.lax.optimization_barrier(Clamp(jnp.zeros(shape, bool), jnp.zeros(shape, dtype)))
    if not isinstance(clamp, tuple | list) or len(clamp) != 2:
        raise ValueError("clamp must be a pair. Pass clamp=(mask, values), each of shape (n,).")
    mask, values = as_array(clamp[0], "the clamp's mask"), as_array(clamp[1], "the clamp's values")
    if mask.shape != shape or values.shape not in (shape, ()):
        raise ValueError(
            f"clamp has a mask of shape {mask.shape} and values of shape {values.shape}, but the "
            f"model needs shape {shape}. Give each spin an entry; values of free ones are ignored."
        )
    if mask.dtype != bool:
        raise ValueError(
            f"The clamp's mask has dtype {mask.dtype}. Pass booleans, True at each clamped spin."
        )
    _check_values(concrete(mask), concrete(values), concrete(model.fields))
    return Clamp(jnp.asarray(mask), jnp.where(mask, jnp.asarray(values, dtype), 0))


def _check_values(mask: Any, values: Any, fields: Any) -> None:
    if mask is None or values is None:
        return
    values = np.broadcast_to(values, mask.shape).astype(float)
    for i in np.flatnonzero(mask & (np.abs(values) != 1))[:1]:
        raise ValueError(
            f"Spin {i} is clamped to {values[i]:g}, but a spin is +1 or -1. "
            "Convert 0/1 values x with 2 * x - 1."
        )
    if fields is not None:
        for i in np.flatnonzero(mask & np.isinf(fields) & (np.sign(fields) != values))[:1]:
            raise ValueError(
                f"Spin {i} is clamped to {values[i]:g} against its field of {fields[i]}. "
                "Remove the clamp or make the field finite."
            )


def conditioned(model: Any, clamp: Clamp) -> Any:
    """A model with the same Z as the clamped one, in which the held spins are isolated."""
    pull = model._product(clamp.values)
    constant = inner(clamp.values, pull / 2 + model.fields)
    constant -= math.log(2) * jnp.sum(clamp.mask, dtype=pull.dtype)
    free = model._without(clamp.mask)._with_fields(clamp.free(model.fields + pull))
    return eqx.tree_at(lambda model: model.offset, free, model.offset + constant)


def absorb_infinite_fields(model: Model, clamp: Clamp) -> tuple[Model, Clamp, Bool[Array, ""]]:
    """Turn infinite fields into clamps and drop their h·s terms; say if the clamp is valid."""
    pinned, side = jnp.isinf(model.fields), jnp.sign(model.fields)
    allowed = jnp.where(pinned, clamp.values == side, jnp.abs(clamp.values) == 1)
    merged = Clamp(clamp.mask | pinned, jnp.where(pinned, side, clamp.values))
    finite = model._with_fields(jnp.where(pinned, 0, model.fields))
    return finite, merged, jnp.all(allowed | ~clamp.mask)
