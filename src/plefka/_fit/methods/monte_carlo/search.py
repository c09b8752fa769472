"""The loop of Boltzmann learning, which is the same for every family of models.

Each step samples the model, compares the averages of its features with the averages in the data,
and moves the parameters θ along the natural gradient.

If values are missing, the target averages come from chains that are clamped to the observed values
of each row. The target then changes with θ, and the fit maximises the likelihood of the observed
values.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ...._fixed_point.implicit import stop_gradient
from ...._fixed_point.minimise import differentiable_minimum
from ...._sample.replica_statistics import Replicas
from ...._support.arrays import select
from ...._support.progress import tell_step
from ...data.rows import Rows
from .. import imputation
from ..estimate import Estimate
from . import draws
from .features import Features, Vector
from .natural_gradient import Weighted, fisher_states, natural_step, some_rows

_MIN_STEPS, _MAX_BLOCKS = 12, 1024
_MOST_SLOWING = 10  # Missing values multiply the minimum number of steps by at most this.
_PROGRESS = "Monte Carlo step {step}: the moments are {residual:.3g} standard errors from the data"


class _Visit(NamedTuple):
    """The results of sampling at one value of the parameters."""

    theta: Vector
    replicas: Replicas
    samples: draws.Block  # the last block that was drawn
    mismatch: Array  # the distance of the model's averages from the target, in standard errors
    noise: Array  # the mismatch that the Monte Carlo error alone would cause
    step: Vector  # the natural-gradient step from here
    target: Vector  # the averages that the model must match
    cells: Any  # the states of the clamped chains, or None if no value is missing

    @property
    def residual(self) -> Array:
        """The mismatch, with the Monte Carlo error as a floor, as it cannot be known below that."""
        return jnp.maximum(self.mismatch, 1.4 * self.noise)


class _Search(NamedTuple):
    last: _Visit  # the last accepted visit
    rate: Array
    blocks: Array
    steps: Array


def learn(features: Features, rows: Rows | None) -> Estimate:
    """Find a model whose averages are within `tol` standard errors of the averages in the data."""
    options, (frozen, rows) = features.options, stop_gradient((features, rows))
    # The chains run twice as fast in float32, whose rounding is far below the Monte Carlo error.
    last = _in_dtype(_search(*_in_dtype((frozen, rows), np.float32)), frozen.centre.dtype)
    theta = _with_derivatives(features, last) if options.traced else last.theta
    found = features.estimate(jnp.where(features.free, theta, 0))
    return found._replace(converged=last.residual <= options.tol, residual=last.residual)


def _with_derivatives(features: Features, last: _Visit) -> Vector:
    """Return the last θ, with its derivatives with respect to the data and the penalty."""
    frozen, free = stop_gradient(features), features.free
    states = frozen.encode(draws.as_cells(last.samples))
    ridge = 0.01 * frozen.variances(frozen.target)

    def stationarity(theta: Vector) -> Vector:
        # Reweighting the last samples gives the model's averages near the solution.
        move = jnp.where(free, theta - last.theta, 0)
        found = frozen.averages(states, jax.nn.softmax(frozen.log_weights(move, states)))
        slope = found - (last.target + features.target - frozen.target) + ridge * move
        return jnp.where(free, slope + features.penalty_slope(last.theta + move), theta)

    return differentiable_minimum(stationarity, last.theta)


def _in_dtype(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, tree)


def _search(features: Features, rows: Rows | None) -> _Visit:
    options = features.options
    data = None if rows is None else some_rows(features, rows, options.key)
    gaps = None if rows is None or rows.complete else imputation.repeated(rows, options.copies)
    # With missing values, a step is shortened by the observed fraction, so more steps are needed.
    seen = 1 if gaps is None else jnp.mean(gaps.overlaps()) / gaps.weights.sum()
    fewest = _MIN_STEPS / jnp.maximum(seen**2, 1 / _MOST_SLOWING) - 0.5
    # A warm start is tried in the second step, and is accepted only if its mismatch is smaller.
    cautious, given = (jnp.where(features.free, x, 0) for x in features.starts())
    is_warm = jnp.any(options.start.couplings != 0)

    def advance(search: _Search) -> _Search:
        last, rate, blocks, steps = search
        key, is_offer = jax.random.fold_in(options.key, steps), (steps == 1) & is_warm
        theta = jnp.where(is_offer, given, last.theta + rate * last.step)
        new = _visit(features, theta, last, blocks.astype(jnp.int32), key, data, gaps)
        if options.tells:
            tell_step(_PROGRESS, new.residual, options.tol)
        # A jump in the mismatch means that the chains have found a mode that the data lacks. The
        # step is then undone, unless it was so short that the mode must have existed before.
        accept = (new.mismatch < 2 * (last.mismatch + last.noise) + options.tol) | (rate < 0.05)
        accept |= not features.effort.takes_back
        accept = jnp.where(is_offer, new.mismatch < last.mismatch, accept)
        # Far from the solution a rough gradient is enough, so add samples only as noise matters.
        wanted = blocks * (2 * new.noise / jnp.maximum(new.mismatch, options.tol)) ** 2
        wanted = jnp.clip(wanted, jnp.maximum(blocks / 2, 1), jnp.minimum(2 * blocks, _MAX_BLOCKS))
        rate = jnp.where(accept | is_offer, jnp.minimum(1.5 * rate, 0.6), rate / 3)
        return _Search(
            select(accept, new, last), rate, jnp.where(accept, wanted, blocks), steps + 1
        )

    def unfinished(search: _Search) -> Array:
        far = search.last.residual > options.tol
        return (search.steps < fewest) | (far & (search.steps < features.effort.max_steps))

    one, zeros = jnp.ones((), cautious.dtype), jnp.zeros_like(cautious)
    first = _Visit(
        cautious,
        draws.first_replicas(features, cautious, options.key),
        draws.empty_block(features),
        mismatch=jnp.inf * one,
        noise=0 * one,
        step=zeros,
        target=zeros,
        cells=None if gaps is None else gaps.cells,
    )
    return jax.lax.while_loop(unfinished, advance, _Search(first, one, one, jnp.int32(0))).last


def _visit(
    features: Features,
    theta: Vector,
    last: _Visit,
    blocks: Array,
    key: PRNGKeyArray,
    data: Weighted | None,
    gaps: Rows | None,
) -> _Visit:
    """Continue the chains at θ, and compare their averages with the averages in the data."""
    replicas, samples, groups = draws.model_averages(features, theta, last.replicas, blocks, key)
    target, cells = features.target, last.cells
    unobserved: Any = 0
    if gaps is not None:
        key = jax.random.fold_in(key, 2**30)
        target, unobserved, cells = draws.clamped_averages(features, theta, gaps, cells, key)
    found, variances = groups.mean(axis=0), features.variances(target)
    slope = jnp.where(features.free, found - target + features.penalty_slope(theta), 0)
    observed = features.observed_variances(variances, unobserved)
    deviations = jax.vmap(features.in_errors, (0, None))(groups - found[None], observed)
    noise = jnp.sqrt(jnp.mean(deviations**2) / (draws.GROUPS - 1))
    spread = jnp.maximum(variances, features.variances(found))
    states = fisher_states(samples, data, features.effort.data_weight)
    step = natural_step(features, slope, states, spread)
    mismatch = features.in_errors(slope, observed)
    return _Visit(theta, replicas, samples, mismatch, noise, step, target, cells)
