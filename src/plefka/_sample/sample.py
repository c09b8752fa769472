"""Drawing states with the heat bath."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, Shaped

from .._fixed_point.implicit import stop_gradient
from .._models.base import AbstractModel, check_model
from .._models.clamp import Clamp, as_clamp
from .._support.arrays import concrete
from .._support.checks import check_count, check_instance, check_key, check_temperature
from .._support.device import sized
from .._support.memory import check_device_memory
from .._support.trace_cache import cached_jit
from .chains import AbstractChains, chains_of
from .noise import draw_seeds
from .schedule import Schedule

_COOLING = np.r_[np.repeat(np.geomspace(4, 1, 25), 4), np.ones(100)]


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
    """Draw states by the heat bath (Gibbs sampling), at O(couplings) a sweep and chain.

    Each chain runs the schedule, and then gives a sample after every `thin` sweeps at
    `temperature`. Row r comes from chain `r % n_chains`. Spins are floats of ±1, and NaN for
    traced invalid input. Potts states are integers from 0, and -1 for such input.

    Args:
        model: The model.
        key: The random key.
        n_samples: How many states to draw.
        temperature: T > 0, at which the samples are taken.
        schedule: The burn-in. By default 100 sweeps that cool from 4T to T, and 100 at T; or
            none if `init` is given, or if an `RBM` is small enough to be drawn exactly.
        clamp: `(mask, values)`, as in `solve`.
        init: Starting states, of shape `(n,)` or `(n_chains, n)`; random by default.
        n_chains: By default, as many as stay in a CPU's cache, or as fill an accelerator.
        thin: The sweeps between a chain's samples.
    """
    check_model(model)
    check_key(key)
    check_temperature(temperature)
    n, dtype = len(model.fields), model.fields.dtype
    n_samples, thin = check_count(n_samples, "n_samples"), check_count(thin, "thin")
    check_device_memory(
        3 * n_samples * n * dtype.itemsize, f"Drawing {n_samples:,} samples", "Draw fewer."
    )
    starts = None if init is None else model._as_states(init, "init")
    if n_chains is None:
        n_chains = min(n_samples, max(64, sized(2**16, 2**24) // model.fields.size))
        if starts is not None and starts.ndim == 2:
            n_chains = len(starts)
    n_chains = check_count(n_chains, "n_chains")
    if starts is not None and starts.shape not in ((n,), (n_chains, n)):
        raise ValueError(f"init has shape {starts.shape}. Pass {(n,)} or {(n_chains, n)}.")
    temperature = jnp.asarray(temperature, dtype)
    chains = chains_of(model)
    if schedule is None:
        cold = init is None and not chains.draws_exactly
        burn_in = temperature * jnp.asarray(_COOLING if cold else [], dtype)
    else:
        check_instance(schedule, Schedule, "schedule", "plefka.Schedule([4, 2, 1], sweeps=10)")
        burn_in = schedule._each_sweep()
    held, sizes = as_clamp(clamp, model), (n_samples, n_chains, thin)
    samples, valid = _sample(chains, key, temperature, burn_in, held, starts, *sizes)
    if concrete(valid) is not None and not valid:
        model._check()
    return samples


@cached_jit
def _sample(
    chains: AbstractChains,
    key: PRNGKeyArray,
    temperature: Array,
    burn_in: Array,
    clamp: Clamp,
    starts: Array | None,
    n_samples: int,
    n_chains: int,
    thin: int,
) -> tuple[Array, Array]:
    chains = stop_gradient(chains)
    _, _, biases, valid = chains.held(clamp)
    valid &= temperature > 0
    n = len(biases)
    start_key, burn_key, draw_key = jax.random.split(key, 3)

    def advance(states: Array, key: PRNGKeyArray, temperatures: Array) -> Array:
        seeds = draw_seeds(key, len(temperatures))
        return chains.anneal(biases, states, temperatures, seeds)

    def draw(states: Array, index: Any) -> tuple[Array, Array]:
        states = advance(states, jax.random.fold_in(draw_key, index), jnp.full(thin, temperature))
        return states, states.T

    if starts is not None:
        valid &= jnp.all(jnp.isfinite(chains.model._as_columns(starts)))
        starts = jnp.broadcast_to(starts, (n_chains, n)).T
    elif not burn_in.size:
        starts = chains.equilibrium(clamp, temperature, start_key, n_chains)
    states = chains.start(biases, draw_seeds(start_key), n_chains, starts)
    states = advance(states, burn_key, burn_in) if burn_in.size else states
    rounds = jax.lax.scan(draw, states, jnp.arange(-(-n_samples // n_chains)))[1]
    return jnp.where(valid, rounds.reshape(-1, n)[:n_samples], chains.invalid), valid
