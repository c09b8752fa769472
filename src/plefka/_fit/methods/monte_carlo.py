"""Maximum likelihood by tempered chains and natural-gradient steps.

The parameters are one symmetric matrix θ, with log-weight Σᵢ θᵢᵢxᵢ + Σ_{i<j} θᵢⱼxᵢxⱼ for x = s - m,
where m is the data's means. Centring keeps the fields from having to chase the couplings.

Where cells are missing, the moments to match are those of chains that are clamped to the observed
cells of each row. They move with θ, and the fit is that of the observed cells' likelihood.
"""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._fixed_point.implicit import stop_gradient
from ..._fixed_point.linear import conjugate_gradients, largest
from ..._fixed_point.minimise import differentiable_minimum
from ..._models.ising import Ising
from ..._sample.chains import Chains
from ..._sample.replica_exchange import ReplicaExchange
from ..._sample.replica_statistics import Replicas
from ..._sample.sweeps import anneal
from ..._support.arrays import aligned, inner, matmul, select, without_diagonal
from ..._support.choice import choice_bounds, choose
from ..._support.noise import draw_seeds
from ..._support.progress import tell_traced
from ...units._clamp import Clamp
from ..data.conditionals import Conditionals
from ..data.moments import Moments, smoothed
from ..data.rows import Spins, centred
from . import closed_forms, imputation
from .estimate import Estimate, Options, allowed

_CHAINS, _DRAWS, _BURN_IN = 1024, 32, 4  # a block of samples is _DRAWS sweeps of every chain
# A block's chains start from the coldest replica of each set, after each of a few rounds.
_TEMPERATURES, _SETS, _TEMPERING_ROUNDS = 8, 64, 4
_TUNING_RATE = 0.01  # the temperatures keep following the model as it changes
_GROUPS = 8  # of chains that share no set of replicas, whose spread gives the noise
_MIN_ROUNDS, _MAX_ROUNDS, _MAX_BLOCKS = 12, 150, 1024
_FISHER_SAMPLES, _FEWEST_DRAWS = 8, 4  # for each distinct row; sweeps that give them
_ASSUMED_SAMPLES = 10_000
_CLAMPED_SWEEPS = 8, 512  # in a round, at a tolerance of 1 and at most
_SETTLING = 2  # further sweeps, which let the clamped chains follow a step
_LEAST_SHARE = 0.1  # of a feature's variance that is taken to be observed


class _Visit(NamedTuple):
    theta: Array
    replicas: Replicas
    samples: Float[Array, "draws n chains"]  # the last block drawn there
    mismatch: Array  # in sampling errors of the data
    noise: Array  # what the chains' own sampling error makes of that
    step: Array  # the way on
    target: Array  # the averages that the model must match
    cells: Array | None  # the states of the clamped chains, if cells are missing

    @property
    def residual(self) -> Array:
        """A mismatch far below its own noise is luck."""
        return jnp.maximum(self.mismatch, 1.4 * self.noise)


class _Weighted(NamedTuple):
    """Centred states, with weights that sum to 1."""

    x: Float[Array, "n states"]
    weights: Float[Array, " states"]


class _Search(NamedTuple):
    last: _Visit  # the last one accepted
    rate: Array
    blocks: Array
    rounds: Array


def monte_carlo(moments: Moments, options: Options, rows: Spins | None) -> Estimate:
    """Stop once the RMS errors of the means and of the pairs are within `tol` sampling errors."""
    frozen, settings, rows = stop_gradient((moments, options, rows))
    # The chains' own noise is far above the rounding of float32, in which they run twice as fast.
    last = _in_dtype(_learn(*_in_dtype((frozen, settings, rows), np.float32)), frozen.means.dtype)
    centre, free = frozen.means, _free(options)
    x = _flat(last.samples) - centre[:, None]
    ridge = 0.01 * _variances(_target(frozen, centre), centre, frozen)

    def stationarity(theta: Array) -> Array:
        # Reweighting the last samples gives the model's moments near the solution.
        moved = jnp.where(free, (theta + theta.T) / 2, 0)
        weights = jax.nn.softmax(_log_weights(moved - last.theta, x))
        target = last.target + _target(moments, centre) - _target(frozen, centre)
        slope = _averages(x, weights) - target + options.l2 * without_diagonal(moved)
        slope += ridge * (moved - last.theta)
        return _pairs_once(jnp.where(free, slope, 0)) + (theta - moved)

    theta = differentiable_minimum(stationarity, last.theta) if options.traced else last.theta
    couplings = without_diagonal(jnp.where(free, (theta + theta.T) / 2, 0))
    fields = jnp.diagonal(theta) - matmul(couplings, centre)
    return Estimate(couplings, fields, last.residual <= options.tol, last.residual)


def _in_dtype(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, tree)


def _learn(moments: Moments, options: Options, rows: Spins | None) -> _Visit:
    centre, dtype = moments.means, moments.means.dtype
    data = None if rows is None else _some_rows(rows, centre, options.key)
    gaps = None if rows is None or rows.complete else imputation.repeated(rows, options.copies)
    # A step covers only the observed share of the way, so gaps call for more rounds.
    seen = 1 if gaps is None else jnp.mean(gaps.overlaps()) / gaps.weights.sum()
    fewest = _MIN_ROUNDS / jnp.maximum(seen**2, _LEAST_SHARE) - 0.5

    def advance(search: _Search) -> _Search:
        last, rate, blocks, rounds = search
        key, is_offer = jax.random.fold_in(options.key, rounds), (rounds == 1) & is_warm
        theta = jnp.where(is_offer, offered, last.theta + rate * last.step)
        new = _visit(theta, last, blocks.astype(jnp.int32), key, moments, options, data, gaps)
        if options.tells:
            tell_traced("monte-carlo round {:.0f}: {:.3g} sampling errors", rounds, new.residual)
        # A jump in the mismatch means that chains have run off to a mode that the data lacks.
        # The step is then taken back, unless it was so short that the mode was there before.
        accept = (new.mismatch < 2 * (last.mismatch + last.noise) + options.tol) | (rate < 0.05)
        accept = jnp.where(is_offer, new.mismatch < last.mismatch, accept)
        # Far from the answer a rough gradient will do, so samples are added as the noise shows.
        wanted = blocks * (2 * new.noise / jnp.maximum(new.mismatch, options.tol)) ** 2
        wanted = jnp.clip(wanted, jnp.maximum(blocks / 2, 1), jnp.minimum(2 * blocks, _MAX_BLOCKS))
        rate = jnp.where(accept | is_offer, jnp.minimum(1.5 * rate, 0.6), rate / 3)
        return _Search(
            select(accept, new, last), rate, jnp.where(accept, wanted, blocks), rounds + 1
        )

    def unfinished(search: _Search) -> Array:
        far = search.last.residual > options.tol
        return (search.rounds < fewest) | (far & (search.rounds < _MAX_ROUNDS))

    # Closed forms overshoot on real data, and chains that run away are slow to return. So the
    # start is a cautious TAP fit, and a given one is taken only if it proves better.
    cautious = closed_forms.tap(smoothed(moments, jnp.asarray(0.01, dtype)), options).couplings / 4
    theta = jnp.where(jnp.isfinite(cautious), cautious, 0) + jnp.diag(jnp.arctanh(centre))
    given = allowed(options.start.couplings, options)
    offered = given + jnp.diag(options.start.fields + matmul(given, centre))
    is_warm, sampler = jnp.any(given != 0), _sampler(*_couplings_and_fields(theta, centre), centre)
    replicas = sampler.start(draw_seeds(options.key), _TEMPERATURES, _SETS)
    samples, one = jnp.zeros((_DRAWS, centre.size, _CHAINS), dtype), jnp.ones((), dtype)
    cells = None if gaps is None else gaps.cells
    first = _Visit(theta, replicas, samples, jnp.inf * one, 0 * one, 0 * theta, 0 * theta, cells)
    return jax.lax.while_loop(unfinished, advance, _Search(first, one, one, jnp.int32(0))).last


def _some_rows(rows: Spins, centre: Array, key: Array) -> _Weighted:
    """Return all distinct rows or, if they outnumber a block of samples, so many drawn ones."""
    weights = rows.normalised().weights.ravel()
    cells, count = rows.cells.reshape(len(weights), -1), _CHAINS * _DRAWS
    if len(cells) > count:
        cells = cells[choose(key, choice_bounds(weights), count)]
        weights = jnp.full(count, 1 / count, weights.dtype)
    return _Weighted(centred(cells.astype(centre.dtype), centre).T, weights)


def _fisher_states(samples: Array, centre: Array, data: _Weighted | None) -> _Weighted:
    """Return the states whose Fisher matrix shapes a step: half the chains', and half the data's.

    The data holds rare bursts that the chains may not reach yet. Without them, a step can make such
    states overwhelmingly likely. These states set a step's cost but not where the fit ends, so the
    chains are thinned if the table is small.
    """
    wanted = _DRAWS if data is None else _FISHER_SAMPLES * len(data.weights) // _CHAINS
    x = _flat(samples[:: _DRAWS // np.clip(wanted, _FEWEST_DRAWS, _DRAWS)]) - centre[:, None]
    weights = jnp.full(x.shape[1], 1 / x.shape[1], x.dtype)
    if data is None:
        return _Weighted(x, weights)
    return _Weighted(jnp.hstack([x, data.x]), jnp.hstack([weights, data.weights]) / 2)


def _couplings_and_fields(theta: Array, centre: Array) -> tuple[Array, Array]:
    """Convert θ to the parameters of an `Ising` model, whose spins are not centred."""
    couplings = without_diagonal(theta)
    return couplings, jnp.diagonal(theta) - matmul(couplings, centre)


def _sampler(couplings: Array, fields: Array, centre: Array) -> ReplicaExchange:
    """Return the sampler whose hottest replicas are independent spins with the data's means."""
    model = Ising.of_arrays(couplings, fields, 0 * fields[0])
    unclamped = Clamp(jnp.zeros(fields.shape, bool), jnp.zeros_like(fields))
    return ReplicaExchange.of(Chains(model, unclamped), reference_fields=jnp.arctanh(centre))


def _block(
    couplings: Array, fields: Array, centre: Array, replicas: Replicas, key: Array
) -> tuple[Replicas, Array]:
    """Draw a block of samples, and return the new replicas and the samples.

    They come from short chains that start on tempered states, and so weigh each mode rightly.
    """
    keys = jax.random.split(key, 3)

    def flipped(states: Array, fields: Array, key: Array) -> Array:
        """Offer each chain a flip of all its spins, which crosses between a magnet's two modes."""
        gain = -2 * jnp.sum(aligned(fields, states) * states, axis=0, keepdims=True)
        turns = jax.random.uniform(key, gain.shape, gain.dtype) < jax.nn.sigmoid(gain)
        return jnp.where(turns, -states, states)

    replicas, _, coldest = _sampler(couplings, fields, centre).run(
        replicas,
        draw_seeds(keys[0], _TEMPERING_ROUNDS),
        jnp.full(_TEMPERING_ROUNDS, _TUNING_RATE, fields.dtype),
        lambda replicas: replicas.coldest_states,
        with_totals=False,
    )
    starts = jnp.tile(_flat(coldest), _CHAINS // (_TEMPERING_ROUNDS * _SETS))
    temperatures, seeds = jnp.ones(_BURN_IN + _DRAWS), draw_seeds(keys[1], _BURN_IN + _DRAWS)
    starts = flipped(starts, fields, keys[2])
    samples = anneal(couplings, fields[:, None], starts, temperatures, seeds, keep=_DRAWS)
    # Each set's coldest replica goes on from the end of a chain that started from it.
    states = replicas.states.at[:, -1].set(samples[-1, :, -_SETS:])
    return replicas._replace(states=states), samples


def _visit(
    theta: Array,
    last: _Visit,
    blocks: Array,
    key: Array,
    moments: Moments,
    options: Options,
    data: _Weighted | None,
    gaps: Spins | None,
) -> _Visit:
    """Run the chains on at θ, and compare their moments with the data's."""
    centre, dtype = moments.means, theta.dtype
    couplings, fields = _couplings_and_fields(theta, centre)

    def add_block(index: Array, carry: tuple) -> tuple:
        replicas, samples = _block(
            couplings, fields, centre, carry[0], jax.random.fold_in(key, index)
        )
        x = samples.reshape(_DRAWS, len(centre), -1, _GROUPS, _SETS // _GROUPS)
        x = x.transpose(3, 1, 0, 2, 4).reshape(_GROUPS, len(centre), -1) - centre[None, :, None]
        # The first block only lets the replicas settle at the new parameters.
        return replicas, samples, carry[2] + jnp.where(index > 0, jax.vmap(_averages)(x), 0)

    start = (last.replicas, last.samples, jnp.zeros_like(theta, shape=(_GROUPS, *theta.shape)))
    replicas, samples, totals = jax.lax.fori_loop(0 * blocks, blocks + 1, add_block, start)
    groups, target, cells = totals / blocks.astype(dtype), _target(moments, centre), last.cells
    unseen: Any = 0
    if gaps is not None:
        model, key = gaps.conditionals(couplings, fields, centre), jax.random.fold_in(key, 2**30)
        target, unseen, cells = _clamped(model, gaps, cells, key, options)
    found = groups.mean(axis=0)
    slope = jnp.where(_free(options), found - target + options.l2 * couplings, 0)
    variances = _variances(target, centre, moments)
    # What the observed cells leave open adds nothing to the slope, or to its sampling error.
    seen = jnp.clip(variances - unseen, _LEAST_SHARE * variances, variances)

    def in_errors(squares: Array) -> Array:
        squares = jnp.where(_free(options), squares * _size(moments) / seen, 0)
        pairs = jnp.sum(without_diagonal(squares)) / jnp.maximum(options.mask.sum(dtype=dtype), 1)
        return jnp.sqrt(jnp.maximum(jnp.diagonal(squares).mean(), pairs))

    errors = in_errors(slope**2), in_errors(jnp.var(groups, axis=0, ddof=1) / _GROUPS)
    spread = jnp.maximum(variances, _variances(found, centre, moments))
    step = _natural_step(slope, _fisher_states(samples, centre, data), spread, options)
    return _Visit(theta, replicas, samples, *errors, step, target, cells)


def _clamped(
    model: Conditionals, rows: Spins, cells: Any, key: Array, options: Options
) -> tuple[Array, Array, Array]:
    """Run on the chains that fill the gaps.

    Returns the rows' `_averages`, the variance of each within a row, and the chains' new states.
    """
    centre, rows = model.centres[:, 0], rows.normalised()

    def centred_cells(cells: Array) -> Array:
        return cells.astype(centre.dtype) - centre[None, None]

    def averages(x: Array) -> Array:
        chunks = dataclasses.replace(rows, cells=x)
        return chunks.total(lambda x, weights: _averages(x.T, weights))

    def add_sweep(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        cells = imputation.drawn(model, rows, carry[1], jax.random.fold_in(key, number), 1)
        return carry[0] + jnp.where(number >= _SETTLING, averages(centred_cells(cells)), 0), cells

    has_gaps = jnp.any((rows.cells == 0) & (rows.weights[..., None] > 0))
    sweeps = jnp.clip(_CLAMPED_SWEEPS[0] / options.tol**2, *_CLAMPED_SWEEPS).astype(jnp.int32)
    sweeps = jnp.where(has_gaps, sweeps, 1)
    zero, first = jnp.zeros(2 * centre.shape, centre.dtype), jnp.where(has_gaps, 0, _SETTLING)
    before = centred_cells(cells)
    total, cells = jax.lax.fori_loop(
        first.astype(jnp.int32), _SETTLING + sweeps, add_sweep, (zero, cells)
    )
    after = centred_cells(cells)
    within = averages(after**2) - averages(before * after)
    # The uniform rows of a pseudocount have these averages about the centre.
    uniform = without_diagonal(jnp.outer(centre, centre)) - jnp.diag(centre)
    share = options.pseudocount
    return (1 - share) * total / sweeps.astype(total.dtype) + share * uniform, within, cells


def _natural_step(slope: Array, states: _Weighted, variances: Array, options: Options) -> Array:
    """Minus the slope over the samples' Fisher matrix, cut to where the samples can be trusted."""
    # The ridge stands in for events too rare to be sampled, and keeps their steps below 0.5.
    ridge = 0.1 * variances + 2 * jnp.abs(slope)
    free, scale = _free(options), jax.lax.rsqrt(_pairs_once(variances + ridge + options.l2))

    x, weights = states

    def changes(direction: Array) -> Array:
        """Return how much each state's log-probability rises along a direction."""
        change = _log_weights(direction, x)
        return jnp.where(weights > 0, change - inner(weights, change), 0)

    def fisher(y: Array) -> Array:
        direction = scale * y
        product = _averages(x, weights * changes(direction))
        product += options.l2 * without_diagonal(direction) + ridge * direction
        return scale * _pairs_once(jnp.where(free, product, 0))

    rhs = -scale * _pairs_once(slope)
    step = scale * conjugate_gradients(fisher, rhs, 0.05 * jnp.linalg.norm(rhs), 20).solution
    step = (step + step.T) / 2
    change = changes(step)
    shift = jnp.maximum(jnp.sqrt(inner(weights, change**2)), largest(change) / 4)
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
