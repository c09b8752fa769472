"""Rows in time order, stored as pairs of consecutive rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from ..._support.arrays import matmul
from .conditionals import Conditionals
from .rows import Rows, Spins, centred, observed


class TransitionMoments(NamedTuple):
    """The moments of transitions."""

    before: Array  # the means of the earlier rows
    after: Array  # the means of the later rows
    covariance: Array  # the covariance of the earlier rows
    delayed: Array  # the covariance of the later rows with the earlier rows
    seen: Array  # for each spin, the fraction of transitions in which its later value is observed


class Transitions(Rows):
    """Pairs of consecutive rows of n spins, stored side by side with the earlier row first.

    The later spins are independent given the earlier row, so a missing later value simply drops out
    of the likelihood. A transition whose earlier row has a missing value gets zero weight. The
    distribution of that value depends on still earlier rows, which a transition does not include.
    """

    @property
    def has_missing_predictors(self) -> bool:
        return False

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.cells.shape[-1] // 2,)

    @property
    def later(self) -> Spins:
        """The later row of each transition."""
        return Spins(self.cells[..., self.shape[0] :], self.weights, self.complete)

    def centres(self) -> Array:
        return self.later.means()

    def conditionals(self, couplings: Array, fields: Array, centres: Array) -> Conditionals:
        n, both = len(fields), Spins(self.cells, self.weights, self.complete)
        forward = jnp.pad(couplings, [(n, 0), (0, n)])  # Only later values are ever sampled.
        return both.conditionals(forward, jnp.pad(fields, (n, 0)), jnp.pad(centres, (n, 0)))

    def later_weights(self, spins: Array, weights: Array) -> Array:
        """Return the weights of a chunk per row, or per later value if any value is missing."""
        return weights if self.complete else weights[:, None] * observed(spins[:, self.shape[0] :])

    def moments(self, pseudocount: Array) -> TransitionMoments:
        """Return the moments, with uniform transitions mixed in. The weights must sum to 1."""
        n, kept = self.shape[0], 1 - pseudocount
        seen = jnp.ones(2 * n, self.weights.dtype)
        if not self.complete:
            seen = self.total(lambda s, w: matmul(w, observed(s)))
        divisors = jnp.where(seen > 0, seen, 1)
        means = self.total(lambda s, w: matmul(w, s)) / divisors

        def products(spins: Array, weights: Array) -> Array:
            x = spins - means[None] if self.complete else centred(spins, means)
            return matmul(x.T, weights[:, None] * x[:, :n])

        extra = kept * jnp.outer(means, means[:n]) + jnp.eye(2 * n, n, dtype=means.dtype)
        both = kept * self.total(products) / divisors[:, None] + pseudocount * extra
        return TransitionMoments(kept * means[:n], kept * means[n:], both[:n], both[n:], seen[n:])
