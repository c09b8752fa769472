"""Maximum likelihood by persistent chains and natural-gradient steps.

The parameters are one symmetric matrix θ, with log-weight Σᵢ θᵢᵢxᵢ + Σ_{i<j} θᵢⱼxᵢxⱼ for x = s - m,
where m is the data's means. Centring keeps the fields from having to chase the couplings.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arrays import matmul, without_diagonal
from .._fixed_point.implicit import stop_gradient
from .._fixed_point.linear import conjugate_gradients, largest
from .._fixed_point.minimise import differentiable_minimum
from .._sample.noise import draw_seeds
from .._sample.sweeps import anneal
from . import closed_forms
from .method import Estimate, Options
from .moments import Moments, smoothed

_CHAINS, _DRAWS, _BURN_IN = 1024, 32, 16  # a block of samples is _DRAWS sweeps of every chain
_MIN_ROUNDS, _MAX_ROUNDS, _MAX_BLOCKS = 15, 150, 1024
_ASSUMED_SAMPLES = 10_000


class _Round(NamedTuple):
    theta: Array  # where the next round samples
    tried: Array  # where this one did
    samples: Float[Array, "draws n chains"]  # its last block
    mismatch: Array  # in sampling errors of the data
    rate: Array
    count: Array


def monte_carlo(moments: Moments, options: Options) -> Estimate:
    """Stop once the RMS errors of the means and of the pairs are within `tol` sampling errors."""
    frozen, settings = stop_gradient((moments, options))
    last = _learn(frozen, settings)
    centre, free = frozen.means, _free(options)
    x = _flat(last.samples) - centre[:, None]
    ridge = 0.01 * _variances(_target(frozen, centre), centre, frozen)

    def stationarity(theta: Array) -> Array:
        # Reweighting the last samples gives the model's moments near the solution.
        moved = jnp.where(free, (theta + theta.T) / 2, 0)
        weights = jax.nn.softmax(_log_weights(moved - last.tried, x))
        slope = (
            _averages(x, weights) - _target(moments, centre) + options.l2 * without_diagonal(moved)
        )
        slope += ridge * (moved - last.tried)
        return _pairs_once(jnp.where(free, slope, 0)) + (theta - moved)

    theta = differentiable_minimum(stationarity, last.tried)
    couplings = without_diagonal(jnp.where(free, (theta + theta.T) / 2, 0))
    fields = jnp.diagonal(theta) - matmul(couplings, centre)
    return Estimate(couplings, fields, last.mismatch <= options.tol, last.mismatch)


def _learn(moments: Moments, options: Options) -> _Round:
    centre, free, dtype = moments.means, _free(options), moments.means.dtype
    n, target = centre.size, _target(moments, centre)
    variances, rows = _variances(target, centre, moments), _rows(moments)
    identity = jnp.eye(n, dtype=bool)

    def advance(last: _Round) -> _Round:
        couplings, key = without_diagonal(last.theta), jax.random.fold_in(options.key, last.count)
        biases = (jnp.diagonal(last.theta) - matmul(couplings, centre))[:, None]

        def sweeps(samples: Array, index: Array, count: int, keep: int) -> Array:
            seeds = draw_seeds(jax.random.fold_in(key, index), count)
            return anneal(couplings, biases, samples[-1], jnp.ones(count, dtype), seeds, keep=keep)

        def add_block(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            samples = sweeps(carry[0], index + 1, _BURN_IN // 4 + _DRAWS, _DRAWS)
            return samples, carry[1] + _averages(_flat(samples) - centre[:, None])

        # Far from the answer a rough gradient will do, so the samples grow as the mismatch falls.
        wanted = 12 * rows / jnp.maximum(last.mismatch, options.tol) ** 2 / (_CHAINS * _DRAWS)
        blocks = jnp.clip(jnp.ceil(wanted), 1, _MAX_BLOCKS).astype(jnp.int32)
        settled = jnp.broadcast_to(
            sweeps(last.samples, 0 * blocks, _BURN_IN, 1), last.samples.shape
        )
        samples, total = jax.lax.fori_loop(0 * blocks, blocks, add_block, (settled, 0 * target))
        found = total / blocks.astype(dtype)
        slope = jnp.where(free, found - target + options.l2 * couplings, 0)
        squares = slope**2 * rows / variances
        pairs = jnp.sum(without_diagonal(squares)) / jnp.maximum(
            jnp.sum(free & ~identity, dtype=dtype), 1
        )
        mismatch = jnp.sqrt(jnp.maximum(jnp.diagonal(squares).mean(), pairs))
        spread = jnp.maximum(variances, _variances(found, centre, moments))
        step = _natural_step(slope, _flat(samples) - centre[:, None], spread, options)
        rate = jnp.where(
            mismatch > 1.5 * last.mismatch, last.rate / 2, jnp.minimum(1.2 * last.rate, 0.7)
        )
        return _Round(last.theta + rate * step, last.theta, samples, mismatch, rate, last.count + 1)

    def unfinished(last: _Round) -> Array:
        return (last.count < _MIN_ROUNDS) | (
            (last.mismatch > options.tol) & (last.count < _MAX_ROUNDS)
        )

    # Closed forms overshoot on real data, and chains that run away are slow to return. So the
    # start is a cautious TAP fit, and the chains start from the data's means.
    cautious = closed_forms.tap(smoothed(moments, jnp.asarray(0.01, dtype)), options).couplings / 4
    theta = jnp.where(jnp.isfinite(cautious), cautious, 0) + jnp.diag(jnp.arctanh(centre))
    up = jax.random.uniform(options.key, (n, _CHAINS), dtype, -1, 1) < centre[:, None]
    samples = jnp.broadcast_to(2 * up.astype(dtype) - 1, (_DRAWS, n, _CHAINS))
    start = _Round(
        theta, theta, samples, jnp.asarray(jnp.inf, dtype), jnp.asarray(0.5, dtype), jnp.int32(0)
    )
    return jax.lax.while_loop(unfinished, advance, start)


def _natural_step(slope: Array, x: Array, variances: Array, options: Options) -> Array:
    """Minus the slope over the samples' Fisher matrix, cut to where those samples can be trusted."""
    free, scale = _free(options), jax.lax.rsqrt(_pairs_once(variances + options.l2))

    def fisher(y: Array) -> Array:
        direction = scale * y
        change = _log_weights(direction, x)
        product = _averages(x, (change - change.mean()) / len(change))
        product += options.l2 * without_diagonal(direction)
        return scale * _pairs_once(jnp.where(free, product, 0)) + 0.1 * y

    rhs = -scale * _pairs_once(slope)
    step = scale * conjugate_gradients(fisher, rhs, 0.05 * jnp.linalg.norm(rhs), 20).solution
    step = (step + step.T) / 2
    shift = jnp.std(_log_weights(step, x))
    return step / jnp.maximum(1, jnp.maximum(shift, largest(without_diagonal(step)) / 0.2))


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


def _rows(moments: Moments) -> Array:
    rows = _ASSUMED_SAMPLES if moments.n_samples is None else moments.n_samples
    return jnp.asarray(rows, moments.means.dtype)


def _variances(averages: Array, m: Array, moments: Moments) -> Array:
    """The variance of each feature, from x² = v - 2mx; at least that of an event seen once."""
    v, c = 1 - m**2, without_diagonal(averages)
    exact = without_diagonal(jnp.outer(v, v) + 4 * jnp.outer(m, m) * c - c**2) + jnp.diag(v)
    once = jnp.outer(1 + jnp.abs(m), 1 + jnp.abs(m)) ** 2 / _rows(moments)
    return jnp.maximum(exact, jnp.minimum(once, 1))
