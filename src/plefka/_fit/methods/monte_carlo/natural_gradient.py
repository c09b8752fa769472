"""The natural-gradient step of Boltzmann learning, with a Fisher matrix estimated from states."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ...._fixed_point.linear import conjugate_gradients, largest
from ...._support.arrays import inner
from ...._support.choice import choice_bounds, choose
from ...data.rows import Rows
from .draws import CHAINS, Block, as_cells
from .features import Cells, Features, Vector

# The Fisher matrix uses this many samples per row of data, and at least this many draws per chain.
_SAMPLES_PER_ROW, _FEWEST_DRAWS = 8, 4


class Weighted(NamedTuple):
    """States with weights that sum to 1."""

    cells: Cells
    weights: Float[Array, " count"]


def some_rows(features: Features, rows: Rows, key: PRNGKeyArray) -> Weighted:
    """Return all distinct rows, or a random sample if they outnumber one block of samples."""
    weights = rows.normalised().weights.ravel()
    cells, count = rows.cells.reshape(len(weights), -1), CHAINS * features.effort.draws
    if len(cells) > count:
        cells = cells[choose(key, choice_bounds(weights), count)]
        weights = jnp.full(count, 1 / count, weights.dtype)
    return Weighted(cells.astype(weights.dtype).T, weights)


def fisher_states(samples: Block, data: Weighted | None, data_weight: float) -> Weighted:
    """Return the states that estimate the Fisher matrix: samples from the model, and data.

    The data contains rare bursts of activity that the chains may not have reached yet. Without
    them, a step can make such states overwhelmingly likely. The number of states affects the cost
    of a step but not the final fit, so the samples are thinned if the table is small.
    """
    draws = len(samples)
    wanted = draws if data is None else _SAMPLES_PER_ROW * len(data.weights) // CHAINS
    cells = as_cells(samples[:: draws // np.clip(wanted, _FEWEST_DRAWS, draws)])
    weights = jnp.full(cells.shape[1], 1 / cells.shape[1], cells.dtype)
    if data is None:
        return Weighted(cells, weights)
    weights = jnp.hstack([(1 - data_weight) * weights, data_weight * data.weights])
    return Weighted(jnp.hstack([cells, data.cells]), weights)


def natural_step(features: Features, slope: Vector, states: Weighted, variances: Vector) -> Vector:
    """Return the natural-gradient step, shortened so that no state's probability changes much."""
    ridge, free = features.ridge(slope, variances), features.free
    scale = jnp.where(free, jax.lax.rsqrt(variances + ridge + features.options.l2), 0)
    encoded, weights = features.encode(states.cells), states.weights

    def changes(direction: Vector) -> Array:
        """Return how much each state's log-probability rises along a direction."""
        change = features.log_weights(direction, encoded)
        return jnp.where(weights > 0, change - inner(weights, change), 0)

    def fisher(y: Vector) -> Vector:
        direction = scale * y
        product = features.averages(encoded, weights * changes(direction))
        return scale * (product + features.penalty_slope(direction) + ridge * direction)

    rhs, limit = -scale * slope, features.effort.solver_steps
    step = scale * conjugate_gradients(fisher, rhs, 0.05 * jnp.linalg.norm(rhs), limit).solution
    change = changes(step)
    shift = jnp.maximum(
        jnp.sqrt(inner(weights, change**2)), largest(change) / features.effort.reach
    )
    return step / jnp.maximum(1, shift)
