"""Units with a list of states."""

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

_FEW = 8  # states, over which a reduction is written out, so that it needs no kernel of its own


class StateTable(NamedTuple):
    """Each unit's k states, and the log-weights of its base measure.

    The arrays that its methods take may have a last axis of chains.
    """

    states: Any  # (n, k) or (n, k, d); None if they are the indicators of k categories
    log_weights: Float[Array, "n k"]

    def of(self, units: Any) -> "StateTable":
        """Return the rows of these units."""
        return jax.tree.map(lambda x: x[units], self)

    def within(self, clamp: Clamp) -> "StateTable":
        """Return the table with the states that break a clamp ruled out."""
        if self.states is None:
            broken = clamp.mask & (clamp.values == 0)
        else:
            held = clamp.mask.reshape(len(clamp.mask), -1)[:, :1]
            broken = held & (self.indicators(self.nearest(clamp.values)) == 0)
        return self._replace(log_weights=jnp.where(broken, NEVER, self.log_weights))

    def logits(self, local: Array) -> Float[Array, "n k *chains"]:
        """Return each state's log-weight in these local fields."""
        linear = local if self.states is None else self._over_entries(jnp.multiply, local)
        return aligned(self.log_weights, linear) + linear

    def log_partitions(self, local: Array) -> Float[Array, " n *chains"]:
        """Return the log of the sum of the states' weights in these local fields."""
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
        """Return 1 at the states with these indices, and 0 at the others."""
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
        # Measured from the means themselves, derivatives keep their digits in saturation.
        centre = jax.lax.stop_gradient(_over_states(jnp.add, states * p))
        return centre + _over_states(jnp.add, (states - centre[:, None]) * p)

    def greedy_update(self, present: Array, margin: Array) -> Callable[[Array, Array], Array]:
        """Return the update that picks each unit's likeliest state, with ties left as they are."""
        reach = 1 if self.states is None else jnp.max(jnp.abs(self.states)) ** 2
        bonus = 2 * reach * jnp.max(margin) * self.indicators(self.nearest(present))

        def update(fields: Array, indices: Array) -> Array:
            own = self.of(indices)
            return own.pick(jnp.argmax(own.logits(fields) + bonus[indices], axis=1))

        return update

    def draw(self, local: Array, units: Array, seed: Seed, betas: Array | None = None) -> Array:
        """Draw a state for each of `units` in each chain. `betas` temper the base measure."""
        table = self.of(units)
        logits, own = table.logits(local), table.log_weights[..., None]
        if betas is not None:
            logits += jnp.where(own <= NEVER / 2, 0, (betas[None, None] - 1) * own)
        weights = jnp.exp(logits - logits.max(axis=1, keepdims=True))
        # Rounding can make the sums rise at a state of weight zero, which must never be drawn.
        sums = jnp.where(weights > 0, jnp.cumsum(weights, axis=1), 0)
        share = (1 + unit_noise(seed, units, local.shape[-1], local.dtype)) / 2
        reached, count = sums >= (share * sums.max(axis=1))[:, None], sums.shape[1]
        numbers = jnp.arange(count, dtype=jnp.int32)[None, :, None]
        return table.pick(jnp.min(jnp.where(reached, numbers, count - 1), axis=1))

    def cumulants(self, local: Float[Array, " n"], order: int) -> list[Array]:
        """Return κ₂ to κ_order of scalar units, from their central moments."""
        p = jax.nn.softmax(self.logits(local), axis=1)
        centred = self.states - self.average(p)[:, None]
        moments = {k: jnp.sum(p * centred**k, axis=1) for k in range(2, order + 1)}
        found: dict[int, Array] = {}
        for k, moment in moments.items():
            lower = (math.comb(k - 1, j - 1) * found[j] * moments[k - j] for j in range(2, k - 1))
            found[k] = moment - sum(lower)
        return [*found.values()]

    def _weights(self, local: Array) -> tuple[Array, Array]:
        """Return the states' weights over that of the likeliest, and the log of that one."""
        logits = self.logits(local)
        highest = _over_states(jnp.maximum, jax.lax.stop_gradient(logits))
        return jnp.exp(logits - highest[:, None]), highest

    def _over_entries(self, function: Any, x: Array) -> Array:
        """Return function(state, x) for each state, summed over a unit's entries."""
        terms = function(aligned(self.states, x[:, None]), x[:, None])
        return terms if self.states.ndim == 2 else terms.sum(axis=2)


def _over_states(operation: Any, x: Array) -> Array:
    """Reduce the second axis of x by `jnp.add` or `jnp.maximum`."""
    if x.shape[1] > _FEW:
        return operation.reduce(x, axis=1)
    return functools.reduce(operation, jnp.unstack(x, axis=1))
