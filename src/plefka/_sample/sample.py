"""Drawing states with the heat bath."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, Shaped

from .._fixed_point.implicit import stop_gradient
from .._models.base import AbstractModel, check_model, system_of
from .._models.clamp import as_clamp
from .._models.system import System
from .._support.arrays import concrete
from .._support.checks import check_count, check_instance, check_key, check_temperature
from .._support.device import sized
from .._support.memory import check_device_memory
from .._support.noise import draw_seeds
from .._support.trace_cache import cached_jit
from ..units._clamp import Clamp
from .chains import draws_exactly, explain_failure, for_chains, held_chains
from .schedule import Schedule, each_sweep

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
    `temperature`. Row r comes from chain `r % n_chains`. States are floats, and NaN for
    traced invalid input. Categories are integers from 0, and -1 for such input. Other vector units
    add a last axis.

    Args:
        model: The model.
        key: The random key.
        n_samples: How many states to draw.
        temperature: T > 0, at which the samples are taken.
        schedule: The burn-in. By default 100 sweeps that cool from 4T to T, and 100 at T; or
            none if `init` is given, or if one of two layers is small enough to be drawn exactly.
        clamp: `(mask, values)`, as in `solve`.
        init: Starting states, of shape `(n,)` or `(n_chains, n)`; random by default.
        n_chains: By default, as many as stay in a CPU's cache, or as fill an accelerator.
        thin: The sweeps between a chain's samples.
    """
    check_model(model)
    check_key(key)
    check_temperature(temperature)
    n, dtype = math.prod(system_of(model).law.state_shape), model.fields.dtype
    n_samples, thin = check_count(n_samples, "n_samples"), check_count(thin, "thin")
    check_device_memory(
        3 * n_samples * n * dtype.itemsize, f"Drawing {n_samples:,} samples", "Draw fewer."
    )
    system = for_chains(model)
    starts, shape = None, system.law.state_shape
    is_batch = init is not None and np.ndim(init) > len(shape)
    if n_chains is None and is_batch:
        n_chains = np.shape(init)[0]  # type: ignore[arg-type]
    elif n_chains is None:
        n_chains = min(n_samples, max(64, sized(2**16, 2**24) // model.fields.size))
    n_chains = check_count(n_chains, "n_chains")
    if init is not None:
        if np.shape(init) not in (shape, (n_chains, *shape)):
            raise ValueError(
                f"init has shape {np.shape(init)}. Pass {shape} or {(n_chains, *shape)}."
            )
        starts = system.law.as_columns(init, "init")
    temperature = jnp.asarray(temperature, dtype)
    if schedule is None:
        cold = init is None and not draws_exactly(system)
        burn_in = temperature * jnp.asarray(_COOLING if cold else [], dtype)
    else:
        check_instance(schedule, Schedule, "schedule", "plefka.Schedule([4, 2, 1], sweeps=10)")
        burn_in = each_sweep(schedule)
    held, sizes = as_clamp(clamp, model), (n_samples, n_chains, thin)
    samples, valid = _sample(system, key, temperature, burn_in, held, starts, *sizes)
    if concrete(valid) is not None and not valid:
        explain_failure(model, held)
    return samples


@cached_jit
def _sample(
    system: System,
    key: PRNGKeyArray,
    temperature: Array,
    burn_in: Array,
    clamp: Clamp,
    starts: Array | None,
    n_samples: int,
    n_chains: int,
    thin: int,
) -> tuple[Array, Array]:
    chains, valid = held_chains(stop_gradient(system), clamp)
    valid &= temperature > 0
    law, (start_key, burn_key, draw_key) = chains.system.law, jax.random.split(key, 3)

    def advance(states: Array, key: PRNGKeyArray, temperatures: Array) -> Array:
        return chains.anneal(states, temperatures, draw_seeds(key, len(temperatures)))

    def draw(states: Array, index: Any) -> tuple[Array, Array]:
        states = advance(states, jax.random.fold_in(draw_key, index), jnp.full(thin, temperature))
        return states, law.as_states(states)

    if starts is not None:
        valid &= jnp.all(jnp.isfinite(starts))
    elif not burn_in.size:
        starts = chains.equilibrium(temperature, start_key, n_chains)
    states = chains.start(law, draw_seeds(start_key), n_chains, starts)
    states = advance(states, burn_key, burn_in) if burn_in.size else states
    rounds = jax.lax.scan(draw, states, jnp.arange(-(-n_samples // n_chains)))[1]
    return jnp.where(valid, jax.lax.collapse(rounds, 0, 2)[:n_samples], law.invalid), valid
