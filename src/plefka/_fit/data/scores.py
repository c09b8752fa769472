"""Ordinal rows, whose states are ratings on a numerical scale."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._support.arrays import matmul
from .conditionals import Conditionals
from .states import States


class Scores(States):
    """Rows of ratings: states with numerical values that are the same in every column."""

    values: Float[Array, " k"]

    @property
    def cost(self) -> float:
        return float(self.weights.size * len(self.levels) ** 2)

    def deviations(self, frequencies: Array) -> Float[Array, "n k"]:
        """Return the value of each level, minus the mean of each column."""
        return self.values[None] - matmul(frequencies, self.values)[:, None]

    def conditionals(self, couplings: Array, fields: Array, centres: Array) -> Conditionals:
        codes, values = jnp.arange(1, len(self.values) + 1, dtype=np.int8), self.values[:, None]
        return Conditionals(couplings[:, None], fields, values, codes, matmul(centres, values))
