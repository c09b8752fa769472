"""Categorical rows as indicators of their states, and the moments of those."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._support.arrays import matmul
from .conditionals import Conditionals
from .rows import Rows


class States(Rows):
    """Rows of states, counted from 1, and which states each column has."""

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
        """1 at each cell's state, and all 0 for a missing cell. Rows are last, for speed."""
        states = np.arange(1, self.levels.shape[1] + 1, dtype=np.int8)
        return (chunk.T[:, None] == states[None, :, None]).astype(self.weights.dtype)

    def frequencies(self) -> Float[Array, "n q"]:
        """Of the states among each column's observed cells; uniform if it has none."""
        counts = self.total(lambda chunk, weights: matmul(self.indicators(chunk), weights))
        totals = counts.sum(axis=1, keepdims=True)
        return jnp.where(totals > 0, counts / jnp.where(totals > 0, totals, 1), self.uniform)

    centres = frequencies

    def conditionals(self, couplings: Array, fields: Array, centres: Array) -> Conditionals:
        n, q = fields.shape
        features, codes = jnp.eye(q, dtype=fields.dtype), jnp.arange(1, q + 1, dtype=np.int8)
        return Conditionals(couplings.reshape(n, q, -1), fields, features, codes, centres)

    def products(self, frequencies: Array) -> Float[Array, "n q n q"]:
        """The covariance of different columns' indicators, if missing cells were independent."""

        def gram(chunk: Array, weights: Array) -> Array:
            x = centred(self.indicators(chunk), frequencies)
            return matmul(x * weights[None], x.T)

        return (self.total(gram) / self.weights.sum()).reshape(2 * frequencies.shape)

    def smoothed(self, frequencies: Array, pseudocount: Array) -> Float[Array, "n q"]:
        """The frequencies with the uniform distribution mixed in."""
        return (1 - pseudocount) * frequencies + pseudocount * self.uniform


def centred(indicators: Array, frequencies: Array) -> Float[Array, "n*q rows"]:
    """Indicators less their means; a missing cell counts as its column's frequencies."""
    seen = indicators.sum(axis=1, keepdims=True)
    return (indicators - seen * frequencies[..., None]).reshape(frequencies.size, -1)


def zero_sum(x: Array, possible: Bool[Array, "n q"]) -> Array:
    """An array of shape `(..., n, q)`, less its mean over the possible states, and 0 at others."""
    kept = jnp.broadcast_to(possible, x.shape)
    x = jnp.where(kept, x, 0)
    count = jnp.expand_dims(possible.sum(axis=1, dtype=x.dtype), range(x.ndim - 2))
    return jnp.where(kept, x - (x.sum(axis=-1) / count)[..., None], 0)


def allowed(couplings: Array, possible: Array, mask: Array) -> Float[Array, "n q n q"]:
    """The projection onto symmetric couplings in the zero-sum gauge, within the mask."""
    both = zero_sum(zero_sum(couplings, possible).transpose(2, 3, 0, 1), possible)
    return jnp.where(mask[:, None, :, None], (both + both.transpose(2, 3, 0, 1)) / 2, 0)


def apply(couplings: Array, x: Float[Array, "n q"]) -> Float[Array, "n q"]:
    """Σⱼ Wᵢⱼ xⱼ."""
    return matmul(couplings.reshape(x.size, x.size), x.ravel()).reshape(x.shape)


def log_where_possible(frequencies: Array) -> Array:
    """The logarithm, and 0 for a state that never occurs."""
    return jnp.log(jnp.where(frequencies > 0, frequencies, 1))


def outer(x: Float[Array, "n q"]) -> Float[Array, "n q n q"]:
    """The product of every two entries."""
    return x[:, :, None, None] * x[None, None]
