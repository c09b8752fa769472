"""TAP's lagged steps and a proof of stability, for dense models of a few spins.

The arrays of such a model are too short to fill a processor's vector lanes. These two functions
therefore take any number of batch axes at the end of each array, and `batch_last` puts the axis
of a `vmap` there. `strength` multiplies Onsager's term, as in `SeriesEquations`.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._support.arrays import once
from ..units._clamp import Clamp


def lagged_steps(
    couplings: Float[Array, "n n *batch"],
    beta: Array,
    strength: Array,
    fields: Array,
    clamp: Clamp,
    x: Array,
    before: Array,
    count: Array,
) -> tuple[Array, Array]:
    """Take an even `count` of steps from x. Return the state, and the means of the step before."""
    beta, echo, n = beta[None], (beta * strength)[None], len(x)

    def step(x: Array, before: Array) -> tuple[Array, Array]:
        means = once(clamp.impose(jnp.tanh(x)))
        rows = ((couplings[k], means[None, k]) for k in range(n))
        induced = sum(w * (m - echo * before * w * (1 - m**2)) for w, m in rows)
        return once(clamp.free(beta * (fields + induced))), means

    # Two steps at a time end in the arrays that they began in, which spares XLA a copy of each.
    pairs = count.max() // 2
    carry = tuple(jnp.broadcast_arrays(x, before, couplings[0], echo, fields, *clamp)[:2])
    return jax.lax.fori_loop(0, pairs, lambda _, carry: step(*step(*carry)), carry)


def is_stable(
    couplings: Float[Array, "n n *batch"],
    beta: Array,
    strength: Array,
    means: Array,
    reaction: Array,
) -> Bool[Array, " *batch"]:
    """Return whether the scaled Hessian has a Cholesky factor, and so is positive definite."""
    n, beta, variances = len(means), beta[None], 1 - means**2
    deviations, diagonal = jnp.sqrt(variances), 1 + variances * reaction
    units = jax.lax.broadcasted_iota(jnp.int32, means.shape, 0)

    def add_row(k: Array, factor: Array) -> Array:
        def entry(x: Array, axis: int = 0) -> Array:
            return jax.lax.dynamic_slice_in_dim(x, k, 1, axis, allow_negative_indices=False)

        w = beta * entry(couplings)[0]
        links = (
            entry(deviations) * w * (1 + 2 * strength[None] * w * entry(means) * means) * deviations
        )
        row = jnp.where(units == k, diagonal, -links) - sum(factor * entry(factor, 1))
        row = once(row)
        row = row * jax.lax.rsqrt(entry(row))  # NaN from the first pivot that is not positive
        return jax.lax.dynamic_update_slice_in_dim(factor, row[None], k, 0)

    shapes = (x.shape for x in (couplings[0], beta, strength[None], diagonal))
    factor = jnp.zeros_like(means, shape=(n, *jnp.broadcast_shapes(*shapes)))
    return jax.lax.fori_loop(0, n, add_row, factor)[-1, -1] > 0
