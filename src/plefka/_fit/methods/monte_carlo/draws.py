"""Sampling for Boltzmann learning, from the model and for the missing values of the data."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ...._sample.replica_exchange import ReplicaExchange
from ...._sample.replica_statistics import Replicas
from ...._support.noise import draw_seeds
from ...data.rows import Rows
from .. import imputation
from .features import Cells, Features, Vector

Block = Float[Array, "draws n chains"]  # states in the coding of `Rows.cells`

CHAINS = 1024
GROUPS = 8  # These groups of chains share no replicas, so their spread measures the noise.
_BURN_IN = 4  # sweeps
# A block's chains start from the coldest replica of each set, after each of a few rounds.
_TEMPERATURES, _SETS, _TEMPERING_ROUNDS = 8, 64, 4
_TUNING_RATE = 0.01  # The temperatures keep adapting as the model changes.
_CLAMPED_SWEEPS = 8, 512  # the sweeps per step at a tolerance of 1, and the upper limit
_SETTLING = 2  # These extra sweeps let the clamped chains settle after a step.


def first_replicas(features: Features, theta: Vector, key: PRNGKeyArray) -> Replicas:
    """Return replicas of independent units that have the means of the data."""
    return _sampler(features, theta).start(draw_seeds(key), _TEMPERATURES, _SETS)


def model_averages(
    features: Features, theta: Vector, replicas: Replicas, blocks: Array, key: PRNGKeyArray
) -> tuple[Replicas, Block, Float[Array, "groups features"]]:
    """Draw `blocks` blocks of samples from the model at θ.

    The results are the new replicas, the last block, and the averages of each group of chains.
    """
    sampler, n, draws = _sampler(features, theta), len(features.centre), features.effort.draws
    count = draws * CHAINS // GROUPS
    weights = jnp.full(count, 1 / count, theta.dtype)

    def add_block(index: Array, carry: tuple) -> tuple:
        replicas, samples = _block(features, sampler, carry[0], jax.random.fold_in(key, index))
        cells = samples.reshape(draws, n, -1, GROUPS, _SETS // GROUPS)
        cells = cells.transpose(3, 1, 0, 2, 4).reshape(GROUPS, n, -1)
        sums = jax.lax.map(lambda x: features.averages(features.encode(x), weights), cells)
        # The first block only lets the replicas settle at the new parameters.
        return replicas, samples, carry[2] + jnp.where(index > 0, sums, 0)

    start = replicas, empty_block(features), jnp.zeros_like(theta, shape=(GROUPS, len(theta)))
    replicas, samples, totals = jax.lax.fori_loop(0 * blocks, blocks + 1, add_block, start)
    return replicas, samples, totals / blocks.astype(theta.dtype)


def empty_block(features: Features) -> Block:
    """Return zeros in the shape of a block of samples."""
    shape = features.effort.draws, len(features.centre), CHAINS
    return jnp.zeros_like(features.centre, shape=shape)


def as_cells(samples: Block) -> Cells:
    """Return the states of a block as a matrix, with one state per column."""
    return samples.swapaxes(0, 1).reshape(samples.shape[1], -1)


def _sampler(features: Features, theta: Vector) -> ReplicaExchange:
    """Return a sampler whose hottest replicas are independent units with the means of the data."""
    return ReplicaExchange.of(features.chains(theta), reference_fields=features.independent_fields)


def _block(
    features: Features, sampler: ReplicaExchange, replicas: Replicas, key: PRNGKeyArray
) -> tuple[Replicas, Block]:
    """Draw a block of samples, and return the new replicas and the samples.

    The samples come from short chains that start from the states of parallel tempering, so each
    mode gets its correct weight.
    """
    keys, chains, dtype = jax.random.split(key, 3), sampler.coldest, replicas.betas.dtype
    replicas, _, coldest = sampler.run(
        replicas,
        draw_seeds(keys[0], _TEMPERING_ROUNDS),
        jnp.full(_TEMPERING_ROUNDS, _TUNING_RATE, dtype),
        lambda replicas: replicas.coldest_states,
        with_totals=False,
    )
    starts = jax.lax.collapse(jnp.moveaxis(coldest, 0, -2), coldest.ndim - 2)
    starts = jnp.tile(starts, CHAINS // (_TEMPERING_ROUNDS * _SETS))
    draws, thin = features.effort.draws, features.effort.thin

    def draw(columns: Array, seeds: Any) -> tuple[Array, Cells]:
        columns = chains.anneal(columns, jnp.ones(thin), seeds)
        return columns, features.as_cells(columns)

    seeds = draw_seeds(keys[1], -(-_BURN_IN // thin) + draws, thin)
    ends, samples = jax.lax.scan(draw, features.jumped(chains, starts, keys[2]), seeds)
    # The coldest replica of each set continues from the end of a chain that started from it.
    states = replicas.states.at[..., -1, :].set(ends[..., -_SETS:])
    return replicas._replace(states=states), samples[-draws:]


def clamped_averages(
    features: Features, theta: Vector, rows: Rows, cells: Array, key: PRNGKeyArray
) -> tuple[Vector, Vector, Array]:
    """Continue the chains that are clamped to the observed values of each row.

    The results are the feature averages over the completed rows, the variance of each feature
    within a row, and the new states of the chains.
    """
    model, rows, options = features.conditionals(theta, rows), rows.normalised(), features.options

    def add_sweep(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        cells = imputation.drawn(model, rows, carry[1], jax.random.fold_in(key, number), 1)
        averages = features.row_averages(rows, cells)
        return carry[0] + jnp.where(number >= _SETTLING, averages, 0), cells

    has_gaps = jnp.any((rows.cells == 0) & (rows.weights[..., None] > 0))
    sweeps = jnp.clip(_CLAMPED_SWEEPS[0] / options.tol**2, *_CLAMPED_SWEEPS).astype(jnp.int32)
    sweeps, first = jnp.where(has_gaps, sweeps, 1), jnp.where(has_gaps, 0, _SETTLING)
    total, after = jax.lax.fori_loop(
        first.astype(jnp.int32), _SETTLING + sweeps, add_sweep, (jnp.zeros_like(theta), cells)
    )
    pseudocount, averages = options.pseudocount, total / sweeps.astype(total.dtype)
    target = (1 - pseudocount) * averages + pseudocount * features.uniform_averages
    return target, features.unobserved(rows, cells, after), after
