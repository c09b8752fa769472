"""Maximum likelihood by persistent chains and natural-gradient steps.

The parameters are one symmetric matrix θ, with log-weight Σᵢ θᵢᵢxᵢ + Σ_{i<j} θᵢⱼxᵢxⱼ for x = s - m,
where m is the data's means. Centring keeps the fields from having to chase the couplings.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._fixed_point.implicit import stop_gradient
from .._fixed_point.linear import conjugate_gradients, largest
from .._fixed_point.minimise import differentiable_minimum
from .._sample.sweeps import anneal
from .._support.arrays import matmul, select, without_diagonal
from .._support.noise import draw_seeds
from . import closed_forms
from .estimate import Estimate, Options
from .moments import Moments, smoothed
from .rows import Rows, centred

_CHAINS, _DRAWS, _BURN_IN = 1024, 32, 8  # a block of samples is _DRAWS sweeps of every chain
_MIN_ROUNDS, _MAX_ROUNDS, _MAX_BLOCKS = 15, 150, 1024
_ASSUMED_SAMPLES = 10_000


class _Visit(NamedTuple):
    theta: Array
    samples: Float[Array, "draws n chains"]  # the last block drawn there
    mismatch: Array  # in sampling errors of the data
    step: Array  # the way on


class _Search(NamedTuple):
    last: _Visit  # the last one accepted
    rate: Array
    blocks: Array
    rounds: Array


def monte_carlo(moments: Moments, options: Options, rows: Rows | None) -> Estimate:
    """Stop once the RMS errors of the means and of the pairs are within `tol` sampling errors."""
    frozen, settings, rows = stop_gradient((moments, options, rows))
    last = _learn(frozen, settings, rows)
    centre, free = frozen.means, _free(options)
    x = _flat(last.samples) - centre[:, None]
    ridge = 0.01 * _variances(_target(frozen, centre), centre, frozen)

    def stationarity(theta: Array) -> Array:
        # Reweighting the last samples gives the model's moments near the solution.
        moved = jnp.where(free, (theta + theta.T) / 2, 0)
        weights = jax.nn.softmax(_log_weights(moved - last.theta, x))
        slope = (
            _averages(x, weights) - _target(moments, centre) + options.l2 * without_diagonal(moved)
        )
        slope += ridge * (moved - last.theta)
        return _pairs_once(jnp.where(free, slope, 0)) + (theta - moved)

    theta = differentiable_minimum(stationarity, last.theta) if options.traced else last.theta
    couplings = without_diagonal(jnp.where(free, (theta + theta.T) / 2, 0))
    fields = jnp.diagonal(theta) - matmul(couplings, centre)
    return Estimate(couplings, fields, last.mismatch <= options.tol, last.mismatch)


def _learn(moments: Moments, options: Options, rows: Rows | None) -> _Visit:
    centre, dtype = moments.means, moments.means.dtype
    data = None
    if rows is not None:
        weights = rows.weights.ravel()
        drawn = jax.random.choice(options.key, len(weights), (_CHAINS * _DRAWS,), p=weights)
        data = centred(rows.cells.reshape(len(weights), -1)[drawn].astype(dtype), centre).T

    def advance(search: _Search) -> _Search:
        last, rate, blocks, rounds = search
        key = jax.random.fold_in(options.key, rounds)
        theta = last.theta + rate * last.step
        new = _visit(theta, last.samples, blocks.astype(jnp.int32), key, moments, options, data)
        # A jump in the mismatch means that chains have run off to a mode that the data lacks.
        # The step is then taken back, unless it was so short that the mode was there before.
        accept = (new.mismatch < 2 * last.mismatch + options.tol) | (rate < 0.05)
        # Far from the answer a rough gradient will do, so samples are added as progress stalls.
        stalled = accept & (new.mismatch > 0.9 * last.mismatch)
        enough = (
            64 * _size(moments) / jnp.maximum(new.mismatch, options.tol) ** 2 / (_CHAINS * _DRAWS)
        )
        blocks = jnp.where(
            stalled, jnp.clip(jnp.minimum(2 * blocks, enough), 1, _MAX_BLOCKS), blocks
        )
        rate = jnp.where(accept, jnp.minimum(1.5 * rate, 0.6), rate / 3)
        return _Search(select(accept, new, last), rate, blocks, rounds + 1)

    def unfinished(search: _Search) -> Array:
        far = search.last.mismatch > options.tol
        return (search.rounds < _MIN_ROUNDS) | (far & (search.rounds < _MAX_ROUNDS))

    # Closed forms overshoot on real data, and chains that run away are slow to return. So the
    # start is a cautious TAP fit, and the chains start from the data's means.
    cautious = closed_forms.tap(smoothed(moments, jnp.asarray(0.01, dtype)), options).couplings / 4
    theta = jnp.where(jnp.isfinite(cautious), cautious, 0) + jnp.diag(jnp.arctanh(centre))
    up = jax.random.uniform(options.key, (centre.size, _CHAINS), dtype, -1, 1) < centre[:, None]
    samples = jnp.broadcast_to(2 * up.astype(dtype) - 1, (_DRAWS, *up.shape))
    first, one = _Visit(theta, samples, jnp.asarray(jnp.inf, dtype), 0 * theta), jnp.ones((), dtype)
    return jax.lax.while_loop(unfinished, advance, _Search(first, one, one, jnp.int32(0))).last


def _visit(
    theta: Array,
    samples: Array,
    blocks: Array,
    key: Array,
    moments: Moments,
    options: Options,
    data: Array | None,
) -> _Visit:
    """Run the chains on at θ, and compare their moments with the data's."""
    centre, dtype, couplings = moments.means, theta.dtype, without_diagonal(theta)
    biases = (jnp.diagonal(theta) - matmul(couplings, centre))[:, None]
    temperatures = jnp.ones(_BURN_IN + _DRAWS, dtype)

    def add_block(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        seeds = draw_seeds(jax.random.fold_in(key, index), len(temperatures))
        samples = anneal(couplings, biases, carry[0][-1], temperatures, seeds, keep=_DRAWS)
        return samples, carry[1] + _averages(_flat(samples) - centre[:, None])

    samples, total = jax.lax.fori_loop(0 * blocks, blocks, add_block, (samples, 0 * theta))
    found, target = total / blocks.astype(dtype), _target(moments, centre)
    slope = jnp.where(_free(options), found - target + options.l2 * couplings, 0)
    variances = _variances(target, centre, moments)
    squares = slope**2 * _size(moments) / variances
    pairs = jnp.sum(without_diagonal(squares)) / jnp.maximum(options.mask.sum(dtype=dtype), 1)
    mismatch = jnp.sqrt(jnp.maximum(jnp.diagonal(squares).mean(), pairs))
    spread = jnp.maximum(variances, _variances(found, centre, moments))
    # The data holds rare bursts that the chains may not reach yet. Without them in the Fisher
    # matrix, a step can make such states overwhelmingly likely.
    x = _flat(samples) - centre[:, None]
    step = _natural_step(slope, x if data is None else jnp.hstack([x, data]), spread, options)
    return _Visit(theta, samples, mismatch, step)


def _natural_step(slope: Array, x: Array, variances: Array, options: Options) -> Array:
    """Minus the slope over the samples' Fisher matrix, cut to where the samples can be trusted."""
    # The ridge stands in for events too rare to be sampled, and keeps their steps below 0.5.
    ridge = 0.1 * variances + 2 * jnp.abs(slope)
    free, scale = _free(options), jax.lax.rsqrt(_pairs_once(variances + ridge + options.l2))

    def fisher(y: Array) -> Array:
        direction = scale * y
        change = _log_weights(direction, x)
        product = _averages(x, (change - change.mean()) / len(change))
        product += options.l2 * without_diagonal(direction) + ridge * direction
        return scale * _pairs_once(jnp.where(free, product, 0))

    rhs = -scale * _pairs_once(slope)
    step = scale * conjugate_gradients(fisher, rhs, 0.05 * jnp.linalg.norm(rhs), 20).solution
    step = (step + step.T) / 2
    change = _log_weights(step, x)
    shift = jnp.maximum(jnp.std(change), largest(change - change.mean()) / 4)
    return step / jnp.maximum(1, shift)


def _flat(samples: Array) -> Float[Array, "n samples"]:
    return samples.swapaxes(0, 1).reshape(samples.shape[1], -1)


def _free(options: Options) -> Array:
    return options.mask | jnp.eye(len(options.mask), dtype=bool)


def _pairs_once(matrix: Array) -> Array:
    """A derivative by the pair, shared between the pair's two entries."""
    return matrix - without_diagonal(matrix) / 2


def _log_weights(theta: Array, x: Array) -> Array:
    return jnp.sum(
        x * (matmul(without_diagonal(theta), x) / 2 + jnp.diagonal(theta)[:, None]), axis=0
    )


def _averages(x: Array, weights: Array | None = None) -> Array:
    """⟨xᵢxⱼ⟩, with ⟨xᵢ⟩ on the diagonal."""
    weighted = x / x.shape[1] if weights is None else x * weights[None]
    return without_diagonal(matmul(weighted, x.T)) + jnp.diag(weighted.sum(axis=1))


def _target(moments: Moments, centre: Array) -> Array:
    shift = moments.means - centre
    return without_diagonal(moments.covariance + jnp.outer(shift, shift)) + jnp.diag(shift)


def _size(moments: Moments) -> Array:
    rows = _ASSUMED_SAMPLES if moments.n_samples is None else moments.n_samples
    return jnp.asarray(rows, moments.means.dtype)


def _variances(averages: Array, m: Array, moments: Moments) -> Array:
    """The variance of each feature, from x² = v - 2mx; at least that of an event seen once."""
    v, c = 1 - m**2, without_diagonal(averages)
    exact = without_diagonal(jnp.outer(v, v) + 4 * jnp.outer(m, m) * c - c**2) + jnp.diag(v)
    once = jnp.outer(1 + jnp.abs(m), 1 + jnp.abs(m)) ** 2 / _size(moments)
    return jnp.maximum(exact, jnp.minimum(once, 1))
