"""The search for the most probable state, by variable elimination or simulated annealing."""

import functools
import math
import time
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._exact import elimination
from .._exact.program import EliminationProgram
from .._fixed_point.implicit import stop_gradient
from .._models.model import AbstractModel
from .._support.arrays import epsilon, is_eager
from .._support.memory import check_device_memory
from .._support.noise import Seed, draw_seeds, seeds_at
from .._support.options import option
from .._support.progress import tell
from .._support.threads import map_in_threads, thread_count
from ..units._base import are_spins
from ..units._clamp import NEVER, Clamp
from .chains import Chains, clamped_chains, for_chains, sweep_seconds
from .hopfield import relaxed

MAX_SWEEPS = 2**30  # the most sweeps that can each be given a different seed
_SECONDS = 30  # the longest time that an exact answer may take
_BATCH = 64  # the number of restarts that run as one array
_SWEEPS = 100, 3000  # the range of the default number of sweeps
_PIECE_SECONDS = 2  # the approximate time between chances to report progress or to be interrupted
_GROWTH = 4  # the factor by which each round of a timed search is longer than the last
_THOROUGH = 1000  # From this many sweeps on, a timed search stops if all its restarts agree.
_FREEZING = 0.37  # A unit freezes at about this fraction of the size of its local field.
# These are the spreads of the log-temperature above and below a unit's freezing point. The cold
# side is wider because models with penalties, such as the QUBO of a constrained problem, freeze at
# much lower temperatures than spin glasses do.
_HOT_SPREAD, _COLD_SPREAD = 0.5, 1.0


class Best(NamedTuple):
    """The most probable state that a search found.

    Attributes:
        state: The state, in the form that users receive.
        is_allowed: False if every state that was found has probability zero.
        is_exact: True if variable elimination proved the state optimal. `log_weights` and
            `n_sweeps` are then None.
        log_weights: The log-weight of the final state of each restart.
        n_sweeps: The number of sweeps in each restart.
    """

    state: Array
    is_allowed: Bool[Array, ""]
    is_exact: bool
    log_weights: Any = None
    n_sweeps: int | None = None

    @property
    def n_hits(self) -> int:
        """The number of restarts that reached the highest log-weight, up to rounding."""
        weights = np.asarray(self.log_weights)
        top = weights.max()
        return int(np.sum(weights >= top - 10 * epsilon(weights.dtype) * abs(top)))


def best_state(
    model: AbstractModel,
    clamp: Clamp,
    key: PRNGKeyArray,
    guesses: Array | None = None,
    *,
    n_sweeps: int | None = None,
    n_restarts: int | None = None,
) -> Best:
    """Return the most probable state found, by elimination if that is affordable.

    If `n_sweeps` or `n_restarts` is given, annealing is always used. `guesses` are columns of
    states, and the result is at least as probable as each of them.
    """
    model.units.require("states", "ground_state")
    if n_sweeps is None and n_restarts is None and (exact := _exact(model, clamp, _SECONDS)):
        return exact
    model = for_chains(model)
    if n_sweeps is None:
        n_sweeps = int(np.clip(_SECONDS / 2 / _BATCH / sweep_seconds(model), *_SWEEPS))
    return _annealed(model, clamp, key, guesses, n_sweeps, n_restarts or _BATCH)


def best_state_within(
    seconds: float, model: AbstractModel, clamp: Clamp, key: PRNGKeyArray, n_restarts: int | None
) -> Best:
    """Return the most probable state that can be found in about this many seconds.

    The result is exact if elimination fits in that time and `n_restarts` is None. Otherwise the
    function anneals in rounds of increasing length, and the last round uses the remaining time.
    Compilation is not counted. By default there is one batch of restarts per thread.
    """
    if n_restarts is None and (exact := _exact(model, clamp, seconds)):
        return exact
    n_restarts = n_restarts or _BATCH * thread_count()
    anneal = functools.partial(_annealed, for_chains(model), clamp, key, None)
    # The first round is mostly compilation, so it is not used to predict the time of later rounds.
    best, n_sweeps = jax.device_get(anneal(_GROWTH, n_restarts)), _GROWTH**2
    deadline = time.monotonic() + seconds
    while (start := time.monotonic()) < deadline:
        found = jax.device_get(anneal(n_sweeps, n_restarts))
        best = max(found, best, key=lambda x: x.log_weights.max())
        now = time.monotonic()
        affordable = int(min(n_sweeps * (deadline - now) / (now - start), MAX_SWEEPS))
        all_agree = n_sweeps >= _THOROUGH and found.n_hits == len(found.log_weights)
        if all_agree or affordable <= n_sweeps:
            break
        has_time_for_two = affordable > (_GROWTH + _GROWTH**2) * n_sweeps
        n_sweeps = _GROWTH * n_sweeps if has_time_for_two else affordable
    return best


def _exact(model: AbstractModel, clamp: Clamp, seconds: float) -> Best | None:
    """Return the best state by elimination, or None if that would take more than `seconds`."""
    program = elimination.plan(model, clamp)
    if program is None or program.work * elimination.SECONDS_PER_ENTRY > seconds:
        return None
    return Best(*_eliminated(program, model, clamp), is_exact=True)


@eqx.filter_jit
def _eliminated(
    program: EliminationProgram, model: AbstractModel, clamp: Clamp
) -> tuple[Array, Array]:
    chains, valid = clamped_chains(stop_gradient(model), clamp)
    columns, exists = elimination.states(program, chains.model, chains.clamp, None)
    valid &= exists
    return jnp.where(valid, model.units.as_states(columns)[0], model.units.failed_state), valid


class _Cooling(NamedTuple):
    """The chains to anneal, and their cooling schedule."""

    chains: Chains
    temperatures: Float[Array, " levels"]  # in decreasing order
    elapsed: Float[Array, " levels"]  # the fraction of the sweeps that run above each temperature


def _annealed(
    model: AbstractModel,
    clamp: Clamp,
    key: PRNGKeyArray,
    guesses: Array | None,
    n_sweeps: int,
    n_restarts: int,
) -> Best:
    """Anneal whole batches of restarts in parallel. The model must come from `for_chains`."""
    width, n_batches = min(n_restarts, _BATCH), math.ceil(n_restarts / _BATCH)
    size = 2.0 * model.fields.size * model.fields.dtype.itemsize
    remedy = f"Lower {option('n_restarts')}."
    check_device_memory(n_restarts * size, f"Annealing with {n_restarts:,} restarts", remedy)
    cooling, threads = _cooling(model, clamp), thread_count(width * size)
    batches = [_start(cooling.chains, key, np.uint32(k), width) for k in range(n_batches)]
    piece = math.ceil(_PIECE_SECONDS / width / sweep_seconds(model)) if is_eager() else n_sweeps
    for first in range(0, n_sweeps, piece):
        tell(f"simulated annealing: sweep {first + 1:,} of {n_sweeps:,}")
        counts = np.array([first, min(first + piece, n_sweeps), n_sweeps], np.int32)
        cool = functools.partial(_cool, cooling, counts)
        batches = jax.block_until_ready([*map_in_threads(cool, batches, threads=threads)])
    finish = functools.partial(_finish, model, clamp, guesses)
    ends = [*map_in_threads(finish, batches, threads=threads)]
    state, is_allowed, log_weights = _best_of(ends)
    return Best(state, is_allowed, False, log_weights, n_sweeps)


@eqx.filter_jit
def _cooling(model: AbstractModel, clamp: Clamp) -> _Cooling:
    """Build a schedule that spends its sweeps at the temperatures where the units freeze.

    Each unit contributes a distribution of temperatures around its estimated freezing temperature.
    The schedule therefore follows the scale of the couplings, even if that scale differs between
    units.
    """
    chains, _ = clamped_chains(stop_gradient(model), clamp)
    model, clamp = chains.model, chains.clamp
    model = model.replace(operator=model.operator.softened(model.fields, 1e-6))
    sizes = _field_sizes(Chains(model, clamp))
    largest = jnp.where(sizes.max() > 0, sizes.max(), 1)
    is_coupled = sizes > 1e-5 * largest  # Smaller sizes may be only rounding error.
    centres = jnp.log(_FREEZING * jnp.where(is_coupled, sizes / largest, 1))
    logs = jnp.linspace(centres.max() + 4 * _HOT_SPREAD, centres.min() - 3 * _COLD_SPREAD, 512)
    below = centres[None] - logs[:, None]
    hotter = ndtr(jnp.where(below > 0, below / _COLD_SPREAD, below / _HOT_SPREAD))
    elapsed = jnp.sum(hotter, axis=1, where=is_coupled[None]) / jnp.maximum(is_coupled.sum(), 1)
    cooling = _Cooling(Chains(model.scaled(1 / largest), clamp), jnp.exp(logs), elapsed)
    if are_spins(model.units) and model.operator.stored_couplings is not None:
        # Single precision is several times faster, and `_finish` returns to the model's dtype.
        floats, rest = eqx.partition(cooling, eqx.is_inexact_array)
        return eqx.combine(jax.tree.map(lambda x: x.astype(np.float32), floats), rest)
    return cooling


def _field_sizes(chains: Chains) -> Float[Array, " n"]:
    """Return how much the local field of each unit varies when the other units are random."""
    model, states = chains.model, chains.start(draw_seeds(jax.random.key(0)), _BATCH)
    fields = model.operator.induced_fields(states, states.ndim - 1)
    logits = model.state_table("ground_state").logits(fields)
    sizes = jnp.ptp(logits - logits.mean(axis=2, keepdims=True), axis=1) / 2
    return jnp.sqrt(jnp.mean(sizes**2, axis=1))


@eqx.filter_jit
def _start(chains: Chains, key: PRNGKeyArray, number: Any, width: int) -> tuple[Array, Seed]:
    """Return random starting states for batch `number`, and the seed for its sweeps."""
    first, second = draw_seeds(jax.random.fold_in(key, number), 2)
    return chains.start((first[0], second[0]), width), (first[1], second[1])


@eqx.filter_jit
def _cool(cooling: _Cooling, counts: Any, batch: tuple[Array, Seed]) -> tuple[Array, Seed]:
    """Run the sweeps from `counts[0]` to just before `counts[1]`, out of `counts[2]` in total."""
    (first, last, n_sweeps), (states, seed) = counts, batch

    def sweep(number: Array, states: Array) -> Array:
        elapsed = (number.astype(states.dtype) + 0.5) / n_sweeps.astype(states.dtype)
        reached = jnp.where(cooling.elapsed <= elapsed, cooling.temperatures, jnp.inf)
        temperature = reached.min(initial=cooling.temperatures[0])
        return cooling.chains.anneal(states, temperature[None], seeds_at(seed, number[None]))

    return jax.lax.fori_loop(first, last, sweep, states), seed


@eqx.filter_jit
def _finish(
    model: AbstractModel, clamp: Clamp, guesses: Array | None, batch: tuple[Array, Seed]
) -> tuple[Array, Array]:
    """Relax a batch and the guesses to local minima. Return the best state and all log-weights."""
    chains, valid = clamped_chains(stop_gradient(model), clamp)
    model, (states, seed) = chains.model, batch
    states = states.astype(model.fields.dtype)
    if guesses is not None:
        guesses = chains.start(seed, guesses.shape[-1], guesses)
        states = jnp.concatenate([states, guesses], axis=-1)
    states = relaxed(chains, states, valid)
    weights = model.column_log_weights(states)
    weights = jnp.where(valid & (weights > NEVER / 2), weights, -jnp.inf)
    best = model.units.as_states(states)[jnp.argmax(weights)]
    return jnp.where(weights.max() > -jnp.inf, best, model.units.failed_state), weights


@jax.jit
def _best_of(ends: list[tuple[Array, Array]]) -> tuple[Array, Array, Array]:
    states, weights = map(jnp.stack, zip(*ends, strict=True))
    return states[weights.max(axis=1).argmax()], weights.max() > -jnp.inf, weights.ravel()
