"""Units held at a state, by request or by an infinite field."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._support.arrays import as_array, by_unit, inner, is_eager
from ..units._clamp import Clamp
from .base import AbstractModel, system_of
from .system import System


def as_clamp(clamp: Any, model: AbstractModel) -> Clamp:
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
    return system_of(model).law.clamp(mask, values, model.fields)


def conditioned(model: AbstractModel | System, clamp: Clamp) -> System:
    """Pairs of spins with the same Z as the clamped ones, in which the held spins are isolated."""
    system = system_of(model)
    induced = system.links.product(clamp.values)
    constant = inner(clamp.values, induced / 2 + system.fields)
    constant -= math.log(2) * jnp.sum(clamp.mask, dtype=induced.dtype)
    free = (system.graph.without(clamp.mask), clamp.free(system.fields + induced))
    return System(system.law, *free, system.offset + constant)


def with_infinite_fields(system: System, clamp: Clamp) -> tuple[Clamp, Bool[Array, " n"]]:
    """The clamp with what infinite fields hold, and where it is valid. Drop their h·s terms."""
    pinned = system.law.pinned(system.fields)
    agree = by_unit(~(pinned.mask & clamp.mask) | (pinned.values == clamp.values))
    merged = Clamp(clamp.mask | pinned.mask, pinned.impose(clamp.values))
    return merged, agree & system.law.allows(merged)
