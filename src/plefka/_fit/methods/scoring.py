"""The log-pseudolikelihood of the observed values, for every kind of data. Runs eagerly.

Each observed value is scored given the other observed values in its row. Conditioning on imputed
values too would favour the model that imputes best, rather than the true model. Instead, the
missing values are sampled from the model given all the observed values. Then 1/p(value | the other
observed values) is the mean, over those samples, of 1/p(value | the rest of the completed row).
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
    """Return the mean of Σᵢ log p(xᵢ | the other observed values) over the held-out rows."""
    rows = fold.test
    if not rows.complete and (cells := concrete(rows.cells)) is not None:
        # Sweeps are costly, so the rows that are not held out are dropped first.
        kept, dtype = rows.counts > 0, rows.weights.dtype
        held_out = in_chunks(
            cells.reshape(len(kept), -1)[kept], rows.counts[kept], dtype, complete=False
        )
        rows = dataclasses.replace(rows, cells=held_out[0], weights=held_out[1])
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
    """Return Σᵢ log p(xᵢ | the other observed values) for each row.

    If values are missing, each row runs `copies` chains, which must be an even number. Every model
    is scored with the same random numbers, so most of the noise cancels when models are compared.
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
    # The logarithm of a mean has a bias proportional to one over the number of draws. Each half of
    # the draws has twice that bias, which lets the jackknife remove it.
    surprises = jnp.where(jnp.isfinite(whole), 2 * whole - halves.mean(axis=0), whole)
    return -jnp.sum(jnp.where(cells != 0, surprises, 0), axis=1)
