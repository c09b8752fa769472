"""The course of the means and covariances."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._models.kinetic_ising import KineticIsing, check_chain, fields_in_time
from .._support.arrays import as_array, cast, concrete
from .._support.checks import check_count
from .._support.memory import check_device_memory
from .._support.summary import batch_of, span, summary
from .steps import Dynamics, dynamics_for


class Evolution(eqx.Module):
    """The result of `evolve`. Entry t of each array is for the state after t + 1 steps.

    Attributes:
        means: Of shape `(n_steps, n)`.
        covariances: At equal times, of shape `(n_steps, n, n)`; or None.
        delayed_covariances: Entry `[t, i, j]` is of spin i with spin j one step before; or None.
    """

    means: Float[Array, "n_steps n"]
    covariances: Float[Array, "n_steps n n"] | Any
    delayed_covariances: Float[Array, "n_steps n n"] | Any

    @summary
    def __repr__(self) -> str:
        *batch, steps, n = self.means.shape
        last = span(self.means[..., -1, :])
        return f"{batch_of(tuple(batch))}{steps:,} steps of {n:,} spins; last means {last}"


def evolve(
    chain: KineticIsing,
    means: ArrayLike,
    n_steps: int,
    *,
    method: str = "gaussian",
    covariances: bool = True,
) -> Evolution:
    """Follow a kinetic model's statistics in time, from independent spins with these means.

    Args:
        chain: The model.
        means: Of shape `(n,)`, or one number for all.
        n_steps: How many steps to take.
        method: "weiss", "tap", "gaussian", which takes each spin's field as Gaussian, or for up to
            14 spins "exact". All but the last assume that Jᵢⱼ and Jⱼᵢ are unrelated.
        covariances: Whether to follow them too, at O(n³) a step in place of O(n²).
    """
    check_chain(chain)
    n_steps, n = check_count(n_steps, "n_steps"), len(chain.couplings)
    dynamics = dynamics_for(method, n, bool(covariances))
    size = n_steps * n * (1 + 2.0 * n * covariances) * chain.couplings.dtype.itemsize
    check_device_memory(size, f"Keeping {n_steps:,} steps", "Pass covariances=False.")
    return _evolve(chain, as_start(means, chain, "means"), n_steps, dynamics)


def as_start(means: Any, chain: KineticIsing, name: str) -> Array:
    """A user's means, which are NaN if they are traced and out of range."""
    array, n = as_array(means, name), len(chain.couplings)
    known = concrete(array)
    if array.shape not in ((), (n,)) or (known is not None and not np.all(np.abs(known) <= 1)):
        raise ValueError(f"{name} must be a number from -1 to 1 for each of the {n} spins.")
    array = jnp.broadcast_to(cast(array, chain.couplings.dtype), (n,))
    return array if known is not None else jnp.where(jnp.abs(array) <= 1, array, jnp.nan)


@eqx.filter_jit
def _evolve(chain: KineticIsing, means: Array, n_steps: int, dynamics: Dynamics) -> Evolution:
    @jax.checkpoint
    def step(state: Array, fields: Array) -> tuple[Array, Any]:
        return dynamics.step(chain.couplings, fields, state)

    return Evolution(*jax.lax.scan(step, dynamics.start(means), fields_in_time(chain, n_steps))[1])
