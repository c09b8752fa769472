"""The mean of each missing value given the rest of its row, by enumeration or parallel tempering.

A row is one sample. It contains the index of each unit's state, and -1 for a missing value, which
the code calls a *gap*. A *completion* is one way of filling in all the gaps of a row.
"""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._data.table import distinct_rows
from .._models.model import AbstractModel
from .._sample.chains import for_chains
from .._sample.replica_statistics import MAX_R_HAT
from .._sample.tempering import parallel_tempering
from .._support.arrays import aligned, matmul
from .._support.checks import warn
from .._support.progress import listening, tell
from .._support.threads import map_in_threads
from ..operators import Dense
from ..units._clamp import NEVER, Clamp

_MAX_COMPLETIONS = 2**16  # A row with more completions than this is sampled, not enumerated.
_BLOCK = 64  # the number of completions that are evaluated at once
_CHUNK = 256  # the number of rows that are enumerated in one call
_SAMPLES, _SETS = 16384, 8


def conditional_means(
    model: AbstractModel, rows: Int[np.ndarray, "rows n"], key: PRNGKeyArray
) -> Float[Array, "rows n *q"]:
    """Return the means of the units given each row's observed values. This cannot be traced."""
    first, group = distinct_rows(rows)
    rows, n = rows[first].astype(np.int32), rows.shape[1]
    n_gaps = np.sum(rows < 0, axis=1)
    n_states = model.state_table("reconstruct").log_weights.shape[1]
    is_exact = n_gaps * math.log2(n_states) <= math.log2(_MAX_COMPLETIONS)
    exact, width = np.flatnonzero(is_exact), int(n_gaps.max(where=is_exact, initial=1))
    jobs = [exact[k : k + _CHUNK] for k in range(0, len(exact), _CHUNK)]
    jobs += list(np.flatnonzero(~is_exact)[:, None])
    for_sampling = model if is_exact.all() else for_chains(model)

    def run(job: np.ndarray) -> tuple[Array, Any]:
        if is_exact[job[0]]:
            padded = np.pad(rows[job], [(0, _CHUNK - len(job)), (0, 0)])
            return _enumerated(model, padded, width), 1
        # Rounding up to a power of two lets rows share compiled code.
        size = min(1 << int(n_gaps[job[0]] - 1).bit_length(), n)
        return _sampled(for_sampling, rows[job[0]], size, key, np.asarray(first[job[0]], np.uint32))

    means = np.empty((len(rows), *model.fields.shape), model.fields.dtype)
    r_hats, done = np.empty(len(rows)), 0
    with listening():
        for job, (found, r_hat) in zip(jobs, map_in_threads(run, jobs), strict=True):
            means[job], r_hats[job], done = np.asarray(found)[: len(job)], r_hat, done + len(job)
            tell(f"filling in missing values: {done:,} of {len(rows):,} distinct rows")
    if len(unreliable := np.flatnonzero(~(r_hats[group] <= MAX_R_HAT))):
        warn(
            f"The sampler's independent chains disagree on {len(unreliable):,} of the rows (the "
            f"first has index {unreliable[0]}), so the means for those rows cannot be trusted. For "
            "such a row, run parallel_tempering with more samples and its observed values clamped."
        )
    return jax.device_put(means[group])


def _among_gaps(model: AbstractModel, row: Array, width: int) -> tuple[AbstractModel, Array]:
    """Return a model with the same distribution of the missing values, and its units' indices.

    If the model stores a coupling matrix, the observed values are turned into fields, and only
    `width` units are kept. Any observed units among these have all their terms set to zero, so that
    a state that never occurred in the training data does no harm. Other models are returned
    unchanged.
    """
    if (matrix := model.operator.stored_matrix) is None:
        return model, jnp.arange(len(row))
    kept = jnp.argsort(row)[:width]
    is_gap = row[kept] < 0

    def of_gaps(x: Array) -> Array:
        return jnp.where(aligned(is_gap, x[kept]), x[kept], 0)

    observed = model.state_table("reconstruct").pick(row)  # This is zero at each missing value.
    fields = of_gaps(model.fields + model.pairwise_operator().multiply(observed))
    operator = Dense.of_matrix(jnp.take(matrix[kept], kept, matrix.ndim // 2)).without(~is_gap)
    # Ratings have a row of log-weights for each unit. Spins and categories have no parameters.
    units = jax.tree.map(lambda x: of_gaps(x) if x.ndim == 2 else x, model.units)
    return model.replace(units=units, operator=operator, fields=fields), kept


def _filled(model: AbstractModel, row: Array, kept: Array, means: Array) -> Array:
    """Return the states of a row, with each missing value replaced by its entry in `means`."""
    states = model.state_table("reconstruct").pick(row)
    return jnp.where(aligned(row < 0, states), states.at[kept].set(means), states)


@eqx.filter_jit
def _enumerated(model: AbstractModel, rows: Any, width: int) -> Array:
    """Return exact means for rows with up to `width` missing values, by summing all completions."""

    def one_row(row: Array) -> Array:
        part, kept = _among_gaps(model, row, width)
        table = part.state_table("reconstruct").within(part.units.clamp_from_fields(part.fields))
        known, n_states = row[kept][:, None], table.log_weights.shape[1]
        # A completion's number has one digit per missing value. An observed value has only one
        # choice.
        choices = jnp.where(known < 0, n_states, 1).astype(np.int32)
        ends = jnp.cumprod(choices, axis=0)

        def add_block(block: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            numbers = block * _BLOCK + jnp.arange(_BLOCK, dtype=np.int32)
            digits = jax.lax.rem(jax.lax.div(numbers[None], ends // choices), choices)
            chosen = table.indicators(jnp.where(known < 0, digits, known))
            columns = table.average(chosen)
            logs = jnp.sum(chosen * table.log_weights[..., None], axis=(0, 1))
            logs = jnp.where(numbers < ends[-1, 0], logs + part.coupled_log_weights(columns), NEVER)
            largest = jnp.maximum(sums[0], logs.max())
            weights, shrink = jnp.exp(logs - largest), jnp.exp(sums[0] - largest)
            weighted = matmul(columns.reshape(-1, _BLOCK), weights).reshape(part.fields.shape)
            return largest, shrink * sums[1] + weights.sum(), shrink * sums[2] + weighted

        zero, n_blocks = jnp.zeros_like(part.offset), (ends[-1, 0] - 1) // _BLOCK + 1
        start = zero + NEVER / 2, zero, jnp.zeros_like(part.fields)
        _, total, weighted = jax.lax.fori_loop(np.int32(0), n_blocks, add_block, start)
        return _filled(model, row, kept, weighted / total)

    return jax.lax.map(one_row, rows)


@eqx.filter_jit
def _sampled(
    model: AbstractModel, row: Any, width: int, key: PRNGKeyArray, number: Any
) -> tuple[Array, Array]:
    """Sample a row with up to `width` missing values, and return its means and R-hat.

    The means have a first axis of length one, to match the result of `_enumerated`.
    """
    part, kept = _among_gaps(model, row, width)
    states = part.state_table("reconstruct").pick(row[kept])
    clamp = Clamp(jnp.broadcast_to(aligned(row[kept] >= 0, states), states.shape), states)
    key = jax.random.fold_in(key, number)
    found = parallel_tempering(part, key, _SAMPLES, clamp=clamp, n_ladders=_SETS)
    return _filled(model, row, kept, found.means)[None], found.r_hat
