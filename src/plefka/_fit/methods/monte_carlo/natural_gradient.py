"""The step of Boltzmann learning: the gradient, divided by the Fisher matrix of some states."""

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

_SAMPLES_PER_ROW, _FEWEST_DRAWS = 8, 4  # for the Fisher matrix; the draws that give them


class Weighted(NamedTuple):
    """States with weights that sum to 1."""

    cells: Cells
    weights: Float[Array, " count"]


def some_rows(features: Features, rows: Rows, key: PRNGKeyArray) -> Weighted:
    """Return all distinct rows or, if they outnumber a block of samples, so many drawn ones."""
    weights = rows.normalised().weights.ravel()
    cells, count = rows.cells.reshape(len(weights), -1), CHAINS * features.effort.draws
    if len(cells) > count:
        cells = cells[choose(key, choice_bounds(weights), count)]
        weights = jnp.full(count, 1 / count, weights.dtype)
    return Weighted(cells.astype(weights.dtype).T, weights)


def fisher_states(samples: Block, data: Weighted | None, data_share: float) -> Weighted:
    """Return the states whose Fisher matrix shapes a step: the chains' and the data's.

    The data holds rare bursts that the chains may not reach yet. Without them, a step can make such
    states overwhelmingly likely. These states set a step's cost but not where the fit ends, so the
    chains are thinned if the table is small.
    """
    draws = len(samples)
    wanted = draws if data is None else _SAMPLES_PER_ROW * len(data.weights) // CHAINS
    cells = as_cells(samples[:: draws // np.clip(wanted, _FEWEST_DRAWS, draws)])
    weights = jnp.full(cells.shape[1], 1 / cells.shape[1], cells.dtype)
    if data is None:
        return Weighted(cells, weights)
    weights = jnp.hstack([(1 - data_share) * weights, data_share * data.weights])
    return Weighted(jnp.hstack([cells, data.cells]), weights)


def natural_step(features: Features, slope: Vector, states: Weighted, variances: Vector) -> Vector:
    """Return minus the slope over the states' Fisher matrix, cut to where they can be trusted."""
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
