"""A square root of the covariance matrix of independent units."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._fixed_point.linear import Operator
from .._support.linalg import small_roots


def _unchanged(y: Array) -> Array:
    return y


class CovarianceRoot(NamedTuple):
    """A matrix S = diag(deviation)·mix such that SSᵀ is the covariance of independent units.

    `mix` is a linear map that combines the entries within each vector unit. For scalar units it is
    the identity.
    """

    deviation: Array
    mix: Operator = _unchanged
    mix_transposed: Operator = _unchanged

    @classmethod
    def of_blocks(cls, deviation: Array, covariances: Float[Array, "n d d"]) -> "CovarianceRoot":
        """Return the root for vector units with these standard deviations and covariances."""
        scale = deviation[:, :, None] * deviation[:, None]
        correlations = jnp.where(scale > 0, covariances, 0) / jnp.where(scale > 0, scale, 1)
        diagonal = jnp.eye(deviation.shape[1], dtype=bool)[None]
        roots = small_roots(jnp.where(diagonal, 1, correlations))
        return cls(deviation, lambda y: times(roots, y), lambda y: times(roots.mT, y))

    def __call__(self, y: Array) -> Array:
        return self.deviation * self.mix(y)

    def transposed(self, y: Array) -> Array:
        return self.mix_transposed(self.deviation * y)

    def inside(self, matrix: Array) -> Array:
        """Return SᵀMS, where M is a symmetric matrix over the flattened means."""
        scale = jnp.outer(self.deviation, self.deviation)
        return self._on_both_sides(self.mix_transposed, scale * jnp.where(scale == 0, 0, matrix))

    def outside(self, matrix: Array) -> Array:
        """Return SMSᵀ, with the shape `means.shape + means.shape`."""
        scale = jnp.outer(self.deviation, self.deviation)
        return (scale * self._on_both_sides(self.mix, matrix)).reshape(2 * self.deviation.shape)

    def blocks(self) -> Float[Array, "n d d"]:
        """Return the block of S that belongs to each vector unit."""
        return blocks_of(self.__call__, self.deviation)

    def _on_both_sides(self, operator: Operator, matrix: Array) -> Array:
        def row(y: Array) -> Array:
            return operator(y.reshape(self.deviation.shape)).ravel()

        return jax.vmap(row, 1, 1)(jax.vmap(row)(matrix))


def blocks_of(operator: Operator, like: Array) -> Array:
    """Return the diagonal entries or `(d, d)` blocks of a linear map that acts unit by unit."""
    if like.ndim == 1:
        return operator(jnp.ones_like(like))
    basis = jnp.eye(like.shape[1], dtype=like.dtype)
    return jax.vmap(lambda e: operator(jnp.zeros_like(like) + e[None]), out_axes=-1)(basis)


def times(blocks: Array, y: Array) -> Array:
    """Multiply each unit's part of `y` by that unit's scalar or matrix in `blocks`."""
    return blocks * y if y.ndim == 1 else jnp.sum(blocks * y[:, None], axis=2)
