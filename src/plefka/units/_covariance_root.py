"""A root of the covariance of independent units."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._fixed_point.linear import Operator


def _unchanged(y: Array) -> Array:
    return y


class CovarianceRoot(NamedTuple):
    """S = diag(deviation)·mix, with the covariance SSᵀ. Only a vector unit's entries are mixed."""

    deviation: Array
    mix: Operator = _unchanged
    mix_transposed: Operator = _unchanged

    def __call__(self, y: Array) -> Array:
        return self.deviation * self.mix(y)

    def transposed(self, y: Array) -> Array:
        return self.mix_transposed(self.deviation * y)

    def inside(self, matrix: Array) -> Array:
        """SᵀMS, for a symmetric matrix over the flattened means."""
        scale = jnp.outer(self.deviation, self.deviation)
        return self._on_both_sides(self.mix_transposed, scale * jnp.where(scale == 0, 0, matrix))

    def outside(self, matrix: Array) -> Array:
        """SMSᵀ, in the shape of the means twice."""
        scale = jnp.outer(self.deviation, self.deviation)
        return (scale * self._on_both_sides(self.mix, matrix)).reshape(2 * self.deviation.shape)

    def blocks(self) -> Float[Array, "n d d"]:
        """Each vector unit's own S."""
        return blocks_of(self.__call__, self.deviation)

    def _on_both_sides(self, operator: Operator, matrix: Array) -> Array:
        def row(y: Array) -> Array:
            return operator(y.reshape(self.deviation.shape)).ravel()

        return jax.vmap(row, 1, 1)(jax.vmap(row)(matrix))


def blocks_of(operator: Operator, like: Array) -> Array:
    """Each unit's own entry, or `(d, d)` block, of a linear map that keeps the units apart."""
    if like.ndim == 1:
        return operator(jnp.ones_like(like))
    basis = jnp.eye(like.shape[1], dtype=like.dtype)
    return jax.vmap(lambda e: operator(jnp.zeros_like(like) + e[None]), out_axes=-1)(basis)


def times(blocks: Array, y: Array) -> Array:
    """The product of such blocks with an array in the shape of the means."""
    return blocks * y if y.ndim == 1 else jnp.sum(blocks * y[:, None], axis=2)
