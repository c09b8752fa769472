"""Which units are clamped, and to which states."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

NEVER = -1e30  # the log-weight of a state that is ruled out; -inf would give 0 · inf


class Clamp(NamedTuple):
    """A clamp, as the methods of units receive it. Both arrays have the shape of the means.

    Attributes:
        mask: True at each entry of the means that is clamped.
        values: The clamped entries' values, and zero at the free entries.
    """

    mask: Bool[Array, " n *d"]
    values: Float[Array, " n *d"]

    def impose(self, means: Array) -> Array:
        """Return the means with the clamped entries set to their values."""
        return jnp.where(self.mask, self.values, means)

    def free(self, x: Array) -> Array:
        """Return x with zeros at the clamped entries."""
        return jnp.where(self.mask, 0, x)

    def for_columns(self) -> "Clamp":
        """Return this clamp with a last axis of one, for arrays that have an axis of chains."""
        return Clamp(self.mask[..., None], self.values[..., None])
