"""Monte Carlo simulation of a kinetic Ising model."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._models.kinetic_ising import KineticIsing, check_chain, fields_in_time
from .._support.arrays import matmul
from .._support.checks import as_spins, check_count, check_key
from .._support.memory import check_device_memory
from .._support.noise import Seed, draw_seeds, unit_noise
from .._support.options import in_command, option
from ..units._spin import spins_from_noise


def simulate(
    chain: KineticIsing, key: PRNGKeyArray, n_steps: int, *, init: ArrayLike | None = None
) -> Float[Array, "n_steps n"]:
    """Simulate one trajectory of a kinetic Ising model.

    To sample the stationary state, discard the first rows as burn-in. For several trajectories, use
    `jax.vmap` over keys.

    Args:
        chain: The `KineticIsing` model.
        key: A JAX random key.
        n_steps: The number of time steps.
        init: The initial state, as ±1 values of shape `(n,)`. The default is a random state.

    Returns:
        The ±1 states, of shape `(n_steps, n)`. Row t is the state after t + 1 steps.
    """
    check_chain(chain)
    check_key(key)
    n_steps, n = check_count(n_steps, "n_steps"), len(chain.couplings)
    size = 2.0 * n_steps * n * chain.couplings.dtype.itemsize
    remedy = f"Lower {option('n_samples')}." if in_command() else "Simulate fewer steps at a time."
    check_device_memory(size, f"Storing {n_steps:,} steps", remedy)
    start = None if init is None else as_spins(init, "init", chain.couplings.dtype)
    if start is not None and start.shape != (n,):
        raise ValueError(f"init has shape {start.shape}. Pass one state of {n} spins.")
    return _simulate(chain, key, n_steps, start)


@eqx.filter_jit
def _simulate(chain: KineticIsing, key: PRNGKeyArray, n_steps: int, start: Array | None) -> Array:
    (first, key), units = jax.random.split(key), np.arange(len(chain.couplings))
    if start is None:
        start = jax.random.rademacher(first, units.shape, chain.couplings.dtype)

    def step(spins: Array, setting: tuple[Array, Seed]) -> tuple[Array, Array]:
        means = jnp.tanh(matmul(chain.couplings, spins) + setting[0])
        noise = unit_noise(setting[1], units, 1, means.dtype)[:, 0]
        return (spins_from_noise(means, noise),) * 2

    return jax.lax.scan(step, start, (fields_in_time(chain, n_steps), draw_seeds(key, n_steps)))[1]
