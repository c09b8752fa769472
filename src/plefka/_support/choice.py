"""Drawing indices by weight, so that one of weight zero is never drawn.

XLA adds up a cumulative sum in a tree, so in floating point it can rise or fall at a term of zero.
A search of such sums, as in `jax.random.choice`, sometimes ends there. Sums of integers are exact.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

_TOTAL = 2**30  # of the rounded weights, which leaves room for rounding up in 32 bits
_FEW = 256  # bounds, which are compared all at once faster than a loop can search them


def choice_bounds(weights: Float[Array, " n"]) -> Int[Array, " n"]:
    """Return the cumulative sums of the weights, each rounded to a billionth of their total."""
    weights = jax.lax.stop_gradient(weights)
    return jnp.cumsum(jnp.rint(weights / weights.sum() * _TOTAL).astype(jnp.int32), dtype=jnp.int32)


def choose(key: PRNGKeyArray, bounds: Int[Array, " n"], count: int) -> Int[Array, " count"]:
    """Draw indices with replacement, by the weights of which these are the `choice_bounds`."""
    if len(bounds) <= _FEW:
        marks = jnp.ceil(bounds[-1].astype(float) * (1 - jax.random.uniform(key, (count,))))
        marks = jnp.clip(marks.astype(jnp.int32), 1, bounds[-1])
        return jnp.sum(bounds[None] < marks[:, None], axis=1, dtype=jnp.int32)
    # A float32 has too few values to give each of millions of indices its share.
    marks = jax.random.randint(key, (count,), 0, bounds[-1], jnp.int32)
    return jnp.searchsorted(bounds, marks, side="right")
