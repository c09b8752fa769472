"""Computations for units that have a finite list of states."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._support.arrays import aligned
from .._support.noise import Seed, unit_noise
from ._clamp import NEVER, Clamp

# A reduction over at most this many states is unrolled, so that it needs no separate kernel.
_FEW = 8


class StateTable(NamedTuple):
    """The k states of each unit, and their log-weights under the base measure.

    The array arguments of the methods may have an additional last axis for the Markov chains.
    """

    states: Any  # Shape (n, k) or (n, k, d), or None for the one-hot vectors of k categories.
    log_weights: Float[Array, "n k"]

    def of(self, units: Any) -> "StateTable":
        """Return the table of only the units that `units` indexes."""
        return jax.tree.map(lambda x: x[units], self)

    def within(self, clamp: Clamp) -> "StateTable":
        """Return the table with the states that violate the clamp ruled out."""
        if self.states is None:
            broken = clamp.mask & (clamp.values == 0)
        else:
            clamped = clamp.mask.reshape(len(clamp.mask), -1)[:, :1]
            broken = clamped & (self.indicators(self.nearest(clamp.values)) == 0)
        return self._replace(log_weights=jnp.where(broken, NEVER, self.log_weights))

    def logits(self, local: Array) -> Float[Array, "n k *chains"]:
        """Return each state's log-weight in these local fields."""
        linear = local if self.states is None else self._over_entries(jnp.multiply, local)
        return aligned(self.log_weights, linear) + linear

    def log_partitions(self, local: Array) -> Float[Array, " n *chains"]:
        """Return each unit's log partition function in these local fields."""
        weights, highest = self._weights(local)
        return highest + jnp.log(_over_states(jnp.add, weights))

    def nearest(self, means: Array) -> Int[Array, " n *chains"]:
        """Return the index of the state that is nearest to each unit's mean."""
        if self.states is None:
            return jnp.argmax(means, axis=1)
        distances = self._over_entries(lambda s, m: (s - m) ** 2, means)
        allowed = aligned(self.log_weights > NEVER / 2, distances)
        return jnp.argmin(jnp.where(allowed, distances, jnp.inf), axis=1)

    def distance_outside(self, means: Float[Array, " n"]) -> Float[Array, " n"]:
        """Return how far the mean of each scalar unit lies outside the range of its states."""
        gaps, allowed = self.states - means[:, None], self.log_weights > NEVER / 2
        above, below = (
            _over_states(jnp.maximum, jnp.where(allowed, x, -jnp.inf)) for x in (gaps, -gaps)
        )
        return jnp.maximum(-jnp.minimum(above, below), 0)

    def indicators(self, numbers: Array) -> Float[Array, "n k *chains"]:
        """Return the one-hot encoding of these state indices."""
        k, dtype = self.log_weights.shape[1], self.log_weights.dtype
        return jax.nn.one_hot(numbers, k, dtype=dtype, axis=1)

    def average(self, p: Float[Array, "n k *chains"]) -> Array:
        """Return the means under these probabilities of the states."""
        if self.states is None:
            return p
        p = p if self.states.ndim == 2 else p[:, :, None]
        return jnp.sum(aligned(self.states, p) * p, axis=1)

    def pick(self, numbers: Array) -> Array:
        """Return the states with these indices."""
        return self.average(self.indicators(numbers))

    def means(self, fields: Array) -> Array:
        """Return the means in these local fields."""
        weights, _ = self._weights(fields)
        p = weights / _over_states(jnp.add, weights)[:, None]
        p = p if self.states.ndim == 2 else p[:, :, None]
        states = aligned(self.states, p)
        # Centring the states on the means keeps the derivatives accurate when a mean saturates.
        centre = jax.lax.stop_gradient(_over_states(jnp.add, states * p))
        return centre + _over_states(jnp.add, (states - centre[:, None]) * p)

    def greedy_update(self, present: Array, margin: Array) -> Callable[[Array, Array], Array]:
        """Return the update that picks each unit's most probable state. Ties keep `present`."""
        reach = 1 if self.states is None else jnp.max(jnp.abs(self.states)) ** 2
        bonus = 2 * reach * jnp.max(margin) * self.indicators(self.nearest(present))

        def update(fields: Array, indices: Array) -> Array:
            table = self.of(indices)
            return table.pick(jnp.argmax(table.logits(fields) + bonus[indices], axis=1))

        return update

    def draw(self, local: Array, units: Array, seed: Seed, betas: Array | None = None) -> Array:
        """Draw a state for each of `units` in each chain.

        `betas`, if given, multiplies the log-weights of the base measure by a factor for each
        chain.
        """
        table = self.of(units)
        logits, base = table.logits(local), table.log_weights[..., None]
        if betas is not None:
            logits += jnp.where(base <= NEVER / 2, 0, (betas[None, None] - 1) * base)
        weights = jnp.exp(logits - logits.max(axis=1, keepdims=True))
        # Rounding can increase the cumulative sum at a state of zero weight, which must never be
        # drawn.
        sums = jnp.where(weights > 0, jnp.cumsum(weights, axis=1), 0)
        uniform = (1 + unit_noise(seed, units, local.shape[-1], local.dtype)) / 2
        reached, count = sums >= (uniform * sums.max(axis=1))[:, None], sums.shape[1]
        numbers = jnp.arange(count, dtype=jnp.int32)[None, :, None]
        return table.pick(jnp.min(jnp.where(reached, numbers, count - 1), axis=1))

    def cumulants(self, local: Float[Array, " n"], order: int) -> list[Array]:
        """Return the cumulants κ₂ to κ_order of scalar units, from their central moments."""
        p = jax.nn.softmax(self.logits(local), axis=1)
        centred = self.states - self.average(p)[:, None]
        moments = {k: jnp.sum(p * centred**k, axis=1) for k in range(2, order + 1)}
        found: dict[int, Array] = {}
        for k, moment in moments.items():
            lower = (math.comb(k - 1, j - 1) * found[j] * moments[k - j] for j in range(2, k - 1))
            found[k] = moment - sum(lower)
        return [*found.values()]

    def _weights(self, local: Array) -> tuple[Array, Array]:
        """Return the state weights divided by the largest weight, and the log of the largest."""
        logits = self.logits(local)
        highest = _over_states(jnp.maximum, jax.lax.stop_gradient(logits))
        return jnp.exp(logits - highest[:, None]), highest

    def _over_entries(self, function: Any, x: Array) -> Array:
        """Return function(state, x) for each state, summed over a unit's entries."""
        terms = function(aligned(self.states, x[:, None]), x[:, None])
        return terms if self.states.ndim == 2 else terms.sum(axis=2)


def _over_states(operation: Any, x: Array) -> Array:
    """Reduce axis 1 of `x` with `operation`, which is `jnp.add` or `jnp.maximum`."""
    if x.shape[1] > _FEW:
        return operation.reduce(x, axis=1)
    return functools.reduce(operation, jnp.unstack(x, axis=1))
