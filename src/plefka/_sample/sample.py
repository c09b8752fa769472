"""The `sample` function, which draws states from a model."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Shaped

from .._exact import elimination
from .._exact.program import EliminationProgram
from .._fixed_point.implicit import stop_gradient
from .._models.clamp import IMPOSSIBLE, as_clamp
from .._models.model import AbstractModel, check_model
from .._support.arrays import aligned, concrete
from .._support.checks import check_count, check_instance, check_key, check_temperature, warn
from .._support.device import on_each_device, sized
from .._support.memory import check_device_memory
from .._support.noise import draw_seeds
from .._support.options import in_command
from ..units._clamp import Clamp
from .chains import clamped_chains, draws_exactly, explain_failure, for_chains, sweep_seconds
from .replica_exchange import SWEEPS_PER_ROUND, TUNING_ROUNDS, default_n_temperatures
from .schedule import Schedule, each_sweep
from .tempering import parallel_tempering

# The default burn-in, in units of T, has a first part that cools and a second that stays at T.
_COOLING = np.stack([np.repeat(np.geomspace(4, 1, 25), 4), np.ones(100)])
_CHEAP = 2**22  # the most table entries that elimination may visit for exact samples
_TEMPERING_SETS, _TEMPERING_SECONDS = 64, 30


def sample(
    model: AbstractModel,
    key: PRNGKeyArray,
    n_samples: int,
    *,
    temperature: ArrayLike = 1.0,
    schedule: Schedule | None = None,
    clamp: tuple[ArrayLike, ArrayLike] | None = None,
    init: ArrayLike | None = None,
    n_chains: int | None = None,
    thin: int = 10,
) -> Shaped[Array, "n_samples n"]:
    """Draw samples from a model: exactly if that is cheap, and otherwise by Gibbs sampling.

    If neither `schedule` nor `init` is given, the samples are exact and independent in two cases:
    when the graph has a small enough treewidth for variable elimination, and when the model is a
    `BeliefNetwork` with no clamp at T = 1. The exception is a two-layer model, such as an `RBM`, in
    which one layer is small enough to enumerate. It is sampled by Markov chains as described below,
    but the chains start from exact samples.

    Otherwise several Markov chains run the heat bath (Gibbs sampling). Each chain runs the burn-in
    schedule, and then gives one sample after every `thin` sweeps. A sweep updates each free unit
    once, and its cost is proportional to the number of couplings.

    If the default burn-in leaves the chains stuck in different modes, the samples are drawn by
    `parallel_tempering` instead. If that would take more than about half a minute, or if `n_chains`
    is given, the function warns and returns the samples of the stuck chains.

    Args:
        model: The model, such as an `Ising`.
        key: The random key.
        n_samples: The number of states to draw.
        temperature: The temperature T > 0 at which the samples are drawn.
        schedule: A `Schedule` for the burn-in. The default is 100 sweeps that cool from 4T to T,
            and then 100 sweeps at T. By default there is no burn-in if `init` is given, or if the
            chains start from exact samples.
        clamp: A pair `(mask, values)` that fixes the units where `mask` is true, as in `solve`.
        init: The starting states, of shape `(n,)` or `(n_chains, n)`. They are random by default.
        n_chains: The number of Markov chains. The default is one per row of `init`, or else as many
            as fit in a CPU's cache or fill an accelerator.
        thin: The number of sweeps between two samples of the same chain.

    Returns:
        An array of shape `(n_samples, n)` with one state per row. With Gibbs sampling, row r comes
            from chain `r % n_chains`. States are floats, except for categories, which are integers
            from 0. For units whose state is a vector, the array has a further last axis. A row is
            NaN, or -1 for categories, if the input was invalid under `jit` or `vmap`, or if its
            chain found no state with non-zero probability.

    Examples:
        Two spins with a coupling of 0.7 have a correlation of tanh(0.7), which is about 0.6.

        >>> model = pf.Ising(jnp.array([[0.0, 0.7], [0.7, 0.0]]))
        >>> states = pf.sample(model, jax.random.key(0), 10_000)
        >>> states.shape
        (10000, 2)
        >>> print(f"{np.mean(states[:, 0] * states[:, 1]):.1f}")
        0.6
    """
    check_model(model)
    check_key(key)
    check_temperature(temperature)
    n, dtype = math.prod(model.state_shape), model.fields.dtype
    n_samples, thin = check_count(n_samples, "n_samples"), check_count(thin, "thin")
    check_device_memory(
        3 * n_samples * n * dtype.itemsize, f"Drawing {n_samples:,} samples", "Draw fewer samples."
    )
    ready = for_chains(model)
    starts, shape, may_temper = None, ready.state_shape, n_chains is None
    is_batch = init is not None and np.ndim(init) > len(shape)
    if n_chains is None and is_batch:
        n_chains = np.shape(init)[0]  # type: ignore[arg-type]
    elif n_chains is None:
        n_chains = min(n_samples, max(64, sized(2**16, 2**24) // model.fields.size))
    n_chains = check_count(n_chains, "n_chains")
    if init is not None:
        if np.shape(init) not in (shape, (n_chains, *shape)):
            raise ValueError(
                f"init has shape {np.shape(init)}. Pass one state of shape {shape}, or one state "
                f"per chain with shape {(n_chains, *shape)}."
            )
        starts = ready.units.as_columns(init, ready.fields, "init")
    at_one = concrete(temperature) == 1
    temperature, clamped = jnp.asarray(temperature, dtype), as_clamp(clamp, model)
    cold = schedule is None and init is None and not draws_exactly(ready)
    if cold and clamp is None and at_one and model.normalised_operator is not None:
        check_model(model, values=True)
        return _ancestral(ready, key, n_samples)
    if cold and (program := elimination.plan(model, clamped, _CHEAP)):
        samples, valid = _exact(program, model, key, temperature, clamped, n_samples)
        if concrete(valid) is not None and not valid:
            explain_failure(model, clamped)
            raise ValueError(IMPOSSIBLE)
        return samples
    if schedule is None:
        burn_in = temperature * jnp.asarray(_COOLING if cold else np.zeros((0, 0)), dtype)
    else:
        check_instance(schedule, Schedule, "schedule", "plefka.Schedule([4, 2, 1], sweeps=10)")
        burn_in = each_sweep(schedule)[None]
    sizes = (n_samples, n_chains, thin)
    samples, valid, stuck, lost = _sample(ready, key, temperature, burn_in, clamped, starts, *sizes)
    if concrete(valid) is not None and not valid:
        explain_failure(model, clamped)
    elif concrete(lost):
        warn(
            "Some chains found no state with non-zero probability, so their samples are rows of -1."
            + ("" if in_command() else " Use parallel_tempering instead.")
        )
    elif cold and concrete(stuck):
        # Tempering gives one sample per round, so keep every `step`th to thin by at least `thin`
        # sweeps.
        sets, step = _TEMPERING_SETS, math.ceil(thin / SWEEPS_PER_ROUND)
        rounds = step * math.ceil(n_samples / sets)
        sweeps = 2 * max(rounds, TUNING_ROUNDS) * SWEEPS_PER_ROUND
        seconds = sweeps * sets * default_n_temperatures(ready) * sweep_seconds(ready)
        if may_temper and seconds <= _TEMPERING_SECONDS:
            drawn = parallel_tempering(
                model, key, rounds * sets, temperature=temperature, clamp=clamp, n_ladders=sets
            ).samples
            kept = drawn.reshape(-1, step, sets, *drawn.shape[1:])[:, -1]
            return jax.lax.collapse(kept, 0, 2)[:n_samples]
        remedy = "Use parallel_tempering instead."
        if in_command():
            remedy = "Parallel tempering was not used, because it would take too long."
        warn(
            "The Markov chains disagree: they are stuck in different modes, so the samples may "
            f"give the modes the wrong weights. {remedy}"
        )
    return samples


@eqx.filter_jit
def _ancestral(model: Any, key: Array, count: int) -> Array:
    return jnp.where(model.passes_checks(), model.operator.ancestral(key, count).T, jnp.nan)


@eqx.filter_jit
@on_each_device
def _exact(
    program: EliminationProgram,
    model: AbstractModel,
    key: Array,
    temperature: Array,
    clamp: Clamp,
    count: int,
) -> tuple[Array, Array]:
    chains, valid = clamped_chains(stop_gradient(model), clamp)
    scaled = chains.model.scaled(1 / stop_gradient(temperature))
    columns, exists = elimination.states(program, scaled, chains.clamp, key, count)
    valid &= exists & (temperature > 0)
    return jnp.where(valid, model.units.as_states(columns), model.units.failed_state), valid


@eqx.filter_jit
@on_each_device
def _sample(
    model: AbstractModel,
    key: PRNGKeyArray,
    temperature: Array,
    burn_in: Float[Array, "parts sweeps"],
    clamp: Clamp,
    starts: Array | None,
    n_samples: int,
    n_chains: int,
    thin: int,
) -> tuple[Array, ...]:
    """Run the heat bath, and return the samples and three flags.

    The flags say whether the input is valid, whether the chains are stuck in different modes, and
    whether a factor forbids the state of some chain.
    """
    chains, valid = clamped_chains(stop_gradient(model), clamp)
    valid &= temperature > 0
    units, (start_key, burn_key, draw_key) = model.units, jax.random.split(key, 3)

    def advance(states: Array, key: PRNGKeyArray, temperatures: Array) -> Array:
        return chains.anneal(states, temperatures, draw_seeds(key, len(temperatures)))

    def burn(carry: tuple[Array, Array], part: tuple[Array, Array]) -> tuple[Any, None]:
        return (advance(carry[0], *part), carry[0]), None

    def draw(states: Array, index: Any) -> tuple[Array, Any]:
        states = advance(states, jax.random.fold_in(draw_key, index), jnp.full(thin, temperature))
        rows = units.as_states(states)
        allowed = jnp.full(n_chains, chains.model.operator.obeys(states))
        rows = jnp.where(aligned(valid & allowed, rows), rows, units.failed_state)
        return states, (rows, allowed.all())

    if starts is not None:
        valid &= jnp.all(jnp.isfinite(starts))
    elif not burn_in.size:
        starts = chains.equilibrium(temperature, start_key, n_chains)
    states = earlier = chains.start(draw_seeds(start_key), n_chains, starts)
    if burn_in.size:
        parts = (jax.random.split(burn_key, len(burn_in)), burn_in)
        states, earlier = jax.lax.scan(burn, (states, earlier), parts)[0]
    states, (rounds, allowed) = jax.lax.scan(draw, states, jnp.arange(-(-n_samples // n_chains)))
    samples = jax.lax.collapse(rounds, 0, 2)[:n_samples]
    return samples, valid, _are_stuck(earlier, states), valid & ~allowed.all()


def _are_stuck(earlier: Array, later: Array) -> Array:
    """Return whether, across the chains, some unit's later state still tracks its earlier state."""
    # Subtracting the first chain makes a clamped unit exactly zero, with no rounding error.
    a, b = (x - x[..., :1] for x in (earlier, later))
    a, b = (x - x.mean(axis=-1, keepdims=True) for x in (a, b))
    covariance, variance = jnp.sum(a * b, axis=-1), jnp.sum(a**2 + b**2, axis=-1) / 2
    noise = jnp.sqrt(jnp.sum((a * b) ** 2, axis=-1))
    return jnp.any((covariance > variance / 2) & (covariance > 4 * noise))
