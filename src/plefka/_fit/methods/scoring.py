"""The log-pseudolikelihood of the observed cells, for every kind of data. Runs eagerly.

Each observed cell is scored given the other observed cells of its row. Scoring it beside filled-in
cells would favour the model that fills them best, and not the true one. If the gaps are drawn from
the model given all the observed cells, then 1/p(cell | the others) is the mean over those draws of
1/p(cell | the completed row).
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._support.arrays import concrete
from ..._support.noise import Seed, derive_seeds, draw_seeds
from ..data.conditionals import Conditionals
from ..data.rows import Fold, Rows, in_chunks
from .imputation import copies_for

_BURN_IN, _SWEEPS = 4, 12


def pseudo_score(couplings: Array, fields: Array, fold: Fold, potential: Any = None) -> float:
    """Return the mean of Σᵢ log p(xᵢ | the other observed cells) over the held-out rows."""
    rows = fold.test
    if not rows.complete and (cells := concrete(rows.cells)) is not None:
        # Sweeps are costly, so the rows that are not held out are dropped first.
        kept, dtype = rows.counts > 0, rows.weights.dtype
        held = in_chunks(
            cells.reshape(len(kept), -1)[kept], rows.counts[kept], dtype, complete=False
        )
        rows = dataclasses.replace(rows, cells=held[0], weights=held[1])
    return float(_mean(couplings, fields, fold.centres, rows, copies_for(rows), potential))


@eqx.filter_jit
def _mean(
    couplings: Array, fields: Array, centres: Array, rows: Rows, copies: int, potential: Any
) -> Array:
    scores = log_pseudolikelihoods(couplings, fields, centres, rows, copies, potential)
    return jnp.average(jnp.where(rows.weights > 0, scores, 0), weights=rows.weights)


@eqx.filter_jit
def log_pseudolikelihoods(
    couplings: Array, fields: Array, centres: Any, rows: Rows, copies: int, potential: Any = None
) -> Float[Array, "chunks rows"]:
    """Return that sum for each row, from an even number of chains for each if cells are missing.

    Every model is scored with the same random numbers, so most noise cancels between them.
    """
    model = rows.conditionals(couplings, fields, centres)._replace(potential=potential)
    if rows.complete:
        return jax.lax.map(lambda cells: model.log_probabilities(cells).sum(axis=1), rows.cells)
    seeds = draw_seeds(jax.random.key(0), len(rows.cells))
    return jax.lax.map(lambda chunk: _with_gaps(model, copies, *chunk), (rows.cells, seeds))


def _with_gaps(model: Conditionals, copies: int, cells: Array, seed: Seed) -> Array:
    known = jnp.tile(cells, (copies, 1))

    def advance(carry: tuple[Array, Array], step: tuple[Seed, Any]) -> tuple[tuple, None]:
        filled = model.sweep(known, carry[0], step[0])
        surprises = jnp.where(step[1], -model.log_probabilities(filled), -jnp.inf)
        return (filled, jnp.logaddexp(carry[1], surprises)), None

    steps = derive_seeds(seed, _BURN_IN + _SWEEPS), np.arange(_BURN_IN + _SWEEPS) >= _BURN_IN
    nothing = jnp.full(known.shape, -jnp.inf, model.log_weights.dtype)
    sums = jax.lax.scan(advance, (known, nothing), steps)[0][1].reshape(2, -1, *cells.shape)
    halves = jax.nn.logsumexp(sums, axis=1) - float(np.log(_SWEEPS * copies / 2))
    whole = jnp.logaddexp(*halves) - float(np.log(2))
    # The logarithm of a mean is biased by one over the number of draws. The halves have twice the
    # bias, by which the jackknife removes it.
    surprises = jnp.where(jnp.isfinite(whole), 2 * whole - halves.mean(axis=0), whole)
    return -jnp.sum(jnp.where(cells != 0, surprises, 0), axis=1)
