"""Rows in time order, as pairs of a row and the next."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from ..._support.arrays import matmul
from .rows import Rows, Spins


class Lagged(NamedTuple):
    """The moments of transitions."""

    before: Array  # the means
    after: Array
    covariance: Array  # of the earlier rows
    delayed: Array  # of the later with the earlier


class Transitions(Rows):
    """Two rows of n spins side by side, the earlier one first. One with a gap has no weight."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.cells.shape[-1] // 2,)

    @property
    def later(self) -> Spins:
        """The row that each transition leads to."""
        return Spins(self.cells[..., self.shape[0] :], self.weights, complete=True)

    def centres(self) -> Array:
        return self.later.means()

    def moments(self, pseudocount: Array) -> Lagged:
        """Return the moments, with a share of uniform transitions. The weights must sum to 1."""
        n, means, kept = self.shape[0], self.total(lambda s, w: matmul(w, s)), 1 - pseudocount

        def products(spins: Array, weights: Array) -> Array:
            centred = spins - means[None]
            return matmul(centred.T, weights[:, None] * centred[:, :n])

        extra = kept * jnp.outer(means, means[:n]) + jnp.eye(2 * n, n, dtype=means.dtype)
        both = kept * self.total(products) + pseudocount * extra
        return Lagged(kept * means[:n], kept * means[n:], both[:n], both[n:])
