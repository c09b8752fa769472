"""Categorical rows, the indicators of their states, and the moments of those indicators."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._support.arrays import matmul
from .conditionals import Conditionals
from .rows import Rows


class States(Rows):
    """Rows of states that are numbered from 1, and a mask of the states that each column has."""

    levels: Bool[Array, "n q"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.levels.shape

    @property
    def uniform(self) -> Float[Array, "n q"]:
        """The distribution that a pseudocount mixes in."""
        levels = self.levels.astype(self.weights.dtype)
        return levels / levels.sum(axis=1, keepdims=True)

    def indicators(self, chunk: Array) -> Float[Array, "n q rows"]:
        """Return one-hot indicators, all zero for a missing value. Rows are last, for speed."""
        states = np.arange(1, self.levels.shape[1] + 1, dtype=np.int8)
        return (chunk.T[:, None] == states[None, :, None]).astype(self.weights.dtype)

    def frequencies(self) -> Float[Array, "n q"]:
        """Return the state frequencies of each column, or uniform ones if it is never observed."""
        counts = self.total(lambda chunk, weights: matmul(self.indicators(chunk), weights))
        totals = counts.sum(axis=1, keepdims=True)
        return jnp.where(totals > 0, counts / jnp.where(totals > 0, totals, 1), self.uniform)

    centres = frequencies

    def conditionals(self, couplings: Array, fields: Array, centres: Array) -> Conditionals:
        n, q = fields.shape
        features, codes = jnp.eye(q, dtype=fields.dtype), jnp.arange(1, q + 1, dtype=np.int8)
        return Conditionals(couplings.reshape(n, q, -1), fields, features, codes, centres)

    def products(self, frequencies: Array) -> Float[Array, "n q n q"]:
        """Return the covariance of the indicators, treating missing values as independent.

        Only the blocks between different columns are meaningful.
        """

        def gram(chunk: Array, weights: Array) -> Array:
            x = centred(self.indicators(chunk), frequencies)
            return matmul(x * weights[None], x.T)

        return (self.total(gram) / self.weights.sum()).reshape(2 * frequencies.shape)

    def smoothed(self, frequencies: Array, pseudocount: Array) -> Float[Array, "n q"]:
        """Return the frequencies with the uniform distribution mixed in."""
        return (1 - pseudocount) * frequencies + pseudocount * self.uniform


def centred(indicators: Array, frequencies: Array) -> Float[Array, "n*q rows"]:
    """Subtract the frequencies from the indicators. A missing value becomes zero."""
    seen = indicators.sum(axis=1, keepdims=True)
    return (indicators - seen * frequencies[..., None]).reshape(frequencies.size, -1)


def zero_sum(x: Array, possible: Bool[Array, "n q"]) -> Array:
    """Centre an array of shape `(..., n, q)` over the possible states, and zero the others."""
    kept = jnp.broadcast_to(possible, x.shape)
    x = jnp.where(kept, x, 0)
    count = jnp.expand_dims(possible.sum(axis=1, dtype=x.dtype), range(x.ndim - 2))
    return jnp.where(kept, x - (x.sum(axis=-1) / count)[..., None], 0)


def allowed(couplings: Array, possible: Array, mask: Array) -> Float[Array, "n q n q"]:
    """Project onto the symmetric couplings in the zero-sum gauge that the mask allows."""
    both = zero_sum(zero_sum(couplings, possible).transpose(2, 3, 0, 1), possible)
    return jnp.where(mask[:, None, :, None], (both + both.transpose(2, 3, 0, 1)) / 2, 0)


def apply(couplings: Array, x: Float[Array, "n q"]) -> Float[Array, "n q"]:
    """Return Σⱼ Wᵢⱼ xⱼ for each column i."""
    return matmul(couplings.reshape(x.size, x.size), x.ravel()).reshape(x.shape)


def log_where_possible(frequencies: Array) -> Array:
    """Return the logarithm of each frequency, or 0 for a state that never occurs."""
    return jnp.log(jnp.where(frequencies > 0, frequencies, 1))


def outer(x: Float[Array, "n q"]) -> Float[Array, "n q n q"]:
    """Return the outer product of `x` with itself."""
    return x[:, :, None, None] * x[None, None]
