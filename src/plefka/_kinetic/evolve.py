"""The time evolution of the means and covariances of a kinetic Ising model."""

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
    """The result of `evolve`: the statistics of the spins at each time step.

    Entry t of each array describes the state after t + 1 steps.

    Attributes:
        means: The mean of each spin, of shape `(n_steps, n)`.
        covariances: The equal-time covariances, of shape `(n_steps, n, n)`. None if `evolve` was
            called with `covariances=False`.
        delayed_covariances: The covariances at a lag of one step, in the same shape, or None. Entry
            `[t, i, j]` is the covariance of spin i with spin j one step earlier.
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
    """Compute how the means and covariances of a kinetic Ising model evolve in time.

    The evolution starts from independent spins with the given means.

    Args:
        chain: The `KineticIsing` model.
        means: The initial means, of shape `(n,)`, or one number for all spins.
        n_steps: The number of time steps.
        method: How each step is computed. `"weiss"` is naive mean field, and `"tap"` adds the
            Onsager term. `"gaussian"` treats the field on each spin as Gaussian. These three assume
            that the couplings Jᵢⱼ and Jⱼᵢ are uncorrelated. `"exact"` evolves the whole
            distribution, for up to 14 spins.
        covariances: Whether to compute the covariances as well as the means. A mean-field step then
            costs O(n³) instead of O(n²).

    Returns:
        An `Evolution` with the statistics after each step.
    """
    check_chain(chain)
    n_steps, n = check_count(n_steps, "n_steps"), len(chain.couplings)
    dynamics = dynamics_for(method, n, bool(covariances))
    size = n_steps * n * (1 + 2.0 * n * covariances) * chain.couplings.dtype.itemsize
    check_device_memory(
        size, f"Storing {n_steps:,} steps", "Lower n_steps, or pass covariances=False."
    )
    return _evolve(chain, as_start(means, chain, "means"), n_steps, dynamics)


def as_start(means: Any, chain: KineticIsing, name: str) -> Array:
    """Check a user's initial means and return them as `(n,)`. Invalid traced means become NaN."""
    array, n = as_array(means, name), len(chain.couplings)
    known = concrete(array)
    if array.shape not in ((), (n,)) or (known is not None and not np.all(np.abs(known) <= 1)):
        raise ValueError(
            f"{name} must be one number from -1 to 1, or one such number for each of the {n} spins."
        )
    array = jnp.broadcast_to(cast(array, chain.couplings.dtype), (n,))
    return array if known is not None else jnp.where(jnp.abs(array) <= 1, array, jnp.nan)


@eqx.filter_jit
def _evolve(chain: KineticIsing, means: Array, n_steps: int, dynamics: Dynamics) -> Evolution:
    @jax.checkpoint
    def step(state: Array, fields: Array) -> tuple[Array, Any]:
        return dynamics.step(chain.couplings, fields, state)

    return Evolution(*jax.lax.scan(step, dynamics.start(means), fields_in_time(chain, n_steps))[1])
