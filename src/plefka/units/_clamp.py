"""Units held at a state."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

NEVER = -1e30  # the log-weight of a state that is ruled out; -inf would give 0 · inf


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

    def for_columns(self) -> "Clamp":
        """The same for arrays with a last axis of chains."""
        return Clamp(self.mask[..., None], self.values[..., None])
