"""Weighted random choice that never draws an index whose weight is zero.

XLA computes a cumulative sum as a tree, so in floating point the sum can rise or fall at a term
that is zero. `jax.random.choice` searches such sums, and so sometimes lands on that term. This
module rounds the weights to integers, whose sums are exact.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

# The weights are scaled to this total, which leaves room in an int32 for rounding up.
_TOTAL = 2**30
_FEW = 256  # Up to this many bounds, comparing with all of them is faster than a binary search.


def choice_bounds(weights: Float[Array, " n"]) -> Int[Array, " n"]:
    """Return the cumulative sums of the weights, scaled to a total of about 2³⁰ and rounded."""
    weights = jax.lax.stop_gradient(weights)
    return jnp.cumsum(jnp.rint(weights / weights.sum() * _TOTAL).astype(jnp.int32), dtype=jnp.int32)


def choose(key: PRNGKeyArray, bounds: Int[Array, " n"], count: int) -> Int[Array, " count"]:
    """Draw `count` indices with replacement, given `bounds = choice_bounds(weights)`."""
    if len(bounds) <= _FEW:
        marks = jnp.ceil(bounds[-1].astype(float) * (1 - jax.random.uniform(key, (count,))))
        marks = jnp.clip(marks.astype(jnp.int32), 1, bounds[-1])
        return jnp.sum(bounds[None] < marks[:, None], axis=1, dtype=jnp.int32)
    # A float32 is too coarse to give millions of indices their correct probabilities.
    marks = jax.random.randint(key, (count,), 0, bounds[-1], jnp.int32)
    return jnp.searchsorted(bounds, marks, side="right")
