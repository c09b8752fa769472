"""The record of which units are clamped, and to which states."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

# The log-weight of a state that is ruled out. It is finite because 0 · inf would give NaN.
NEVER = -1e30


class Clamp(NamedTuple):
    """A clamp, which fixes some units at given values, in the form that methods of units receive.

    Both arrays have the shape of the means. Functions such as `plefka.solve` take a plain
    `(mask, values)` pair, and convert it to this form.

    Attributes:
        mask: True at each clamped entry of the means.
        values: The values of the clamped entries, and zero at the free entries.
    """

    mask: Bool[Array, " n *d"]
    values: Float[Array, " n *d"]

    def impose(self, means: Array) -> Array:
        """Return `means` with the clamped entries replaced by their clamped values."""
        return jnp.where(self.mask, self.values, means)

    def free(self, x: Array) -> Array:
        """Return `x` with the clamped entries set to zero."""
        return jnp.where(self.mask, 0, x)

    def for_columns(self) -> "Clamp":
        """Return the clamp with a last axis of length 1, to broadcast over a batch of states."""
        return Clamp(self.mask[..., None], self.values[..., None])
