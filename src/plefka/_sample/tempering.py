"""The public interface to parallel tempering."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Shaped

from .._fixed_point.implicit import stop_gradient
from .._models.clamp import as_clamp
from .._models.model import AbstractModel, check_model
from .._support.arrays import aligned, concrete
from .._support.checks import check_count, check_key, check_temperature, warn
from .._support.options import in_command, option
from .._support.summary import batch_of, span, summary
from ..units._clamp import Clamp
from .chains import clamped_chains, explain_failure, for_chains
from .replica_exchange import ReplicaExchange, check_replica_memory, default_n_temperatures
from .replica_statistics import MAX_R_HAT, Replicas


class Tempering(eqx.Module):
    """The result of `parallel_tempering`: samples, estimates and convergence diagnostics.

    Parallel tempering runs `n_ladders` independent sets of replicas, each with one replica per
    temperature. The standard errors are computed from the spread between these sets.

    Attributes:
        samples: The sampled states, one per row, in the same form as `sample` returns. Row r comes
            from set `r % n_ladders`. In a `FactorGraph`, a sampled state that has zero probability
            is replaced by a row of -1, and is excluded from the estimates.
        means: The mean of each unit, with the same shape as `model.fields`.
        means_error: The standard error of each mean.
        log_z: The estimate of log Z, in nats.
        log_z_error: The standard error of `log_z`.
        r_hat: The split R-hat convergence statistic, which is computed for each unit and for the
            log-weight. This is the largest of those values. A value above 1.1 means that the sets
            of replicas disagree, and that none of the results can be trusted.
        temperatures: The tuned temperatures, from infinity down to the requested temperature.
        swap_rates: The acceptance rate of swaps between each pair of neighbouring temperatures. If
            these rates are near zero, use more temperatures by raising `n_rungs`.
    """

    samples: Shaped[Array, "n_samples n"]
    means: Float[Array, " n *q"]
    means_error: Float[Array, " n *q"]
    log_z: Float[Array, ""]
    log_z_error: Float[Array, ""]
    r_hat: Float[Array, ""]
    temperatures: Float[Array, " temperatures"]
    swap_rates: Float[Array, " temperatures-1"]

    @summary
    def __repr__(self) -> str:
        return (
            f"{batch_of(self.log_z.shape)}log Z {span(self.log_z)} ± {span(self.log_z_error)}, "
            f"means {span(self.means)}, R-hat {span(self.r_hat)}, "
            f"swap rates {span(self.swap_rates)}"
        )


def parallel_tempering(
    model: AbstractModel,
    key: PRNGKeyArray,
    n_samples: int = 8192,
    *,
    temperature: ArrayLike = 1.0,
    clamp: tuple[ArrayLike, ArrayLike] | None = None,
    init: ArrayLike | None = None,
    n_rungs: int | None = None,
    n_ladders: int = 16,
) -> Tempering:
    """Use parallel tempering to sample a model that has several modes, and to estimate log Z.

    Replicas of the model run at a range of temperatures and swap their states. The hot replicas
    cross the barriers between modes, so the coldest replica visits each mode with its correct
    weight. The temperatures are tuned automatically during a burn-in, which lasts at least half as
    long as the sampling, and at least 800 sweeps. A sample is then taken every four sweeps.

    Several independent sets of replicas provide the standard errors, and the function warns if the
    sets disagree. The errors cannot reveal a mode that no replica has found, which can happen at a
    first-order transition. If you know such modes, pass a state from each of them as `init`.

    Args:
        model: The model, such as an `Ising`.
        key: The random key.
        n_samples: The number of states to draw, in total over all sets of replicas.
        temperature: The temperature T > 0 of the coldest replica, which gives the samples.
        clamp: A pair `(mask, values)` that fixes the units where `mask` is true, as in `solve`.
        init: Starting states for the first few sets of replicas, with one row per set. The other
            sets start at random.
        n_rungs: The number of temperatures, at least 2. The default grows with the square root of
            the number of units, from 12 to 64.
        n_ladders: The number of independent sets of replicas, at least 2.

    Returns:
        A `Tempering` with the samples, the means and log Z, their errors, and diagnostics.
    """
    check_model(model)
    check_key(key)
    check_temperature(temperature)
    model, clamped = for_chains(model), as_clamp(clamp, model)
    n_temperatures = default_n_temperatures(model) if n_rungs is None else n_rungs
    n_temperatures = check_count(n_temperatures, "n_rungs", 2)
    n_samples, n_sets = check_count(n_samples, "n_samples"), check_count(n_ladders, "n_ladders", 2)
    check_replica_memory(model, n_temperatures * n_sets, n_samples)
    starts, shape = None, model.state_shape
    if init is not None:
        if np.shape(init)[1:] != shape or np.shape(init)[0] > n_sets:
            raise ValueError(
                f"init has shape {np.shape(init)}. Pass up to {n_sets} rows of shape {shape}."
            )
        starts = model.units.as_columns(init, model.fields, "init")
    temperature = jnp.asarray(temperature, model.fields.dtype)
    found = _temper(model, key, temperature, clamped, starts, n_samples, n_temperatures, n_sets)
    if (r_hat := concrete(found.r_hat)) is not None and not r_hat <= MAX_R_HAT:
        explain_failure(model, clamped)
        remedy = option("n_samples") if in_command() else "n_samples or n_rungs"
        warn(
            "The results of parallel tempering cannot be trusted, because its independent sets of "
            f"replicas disagree: R-hat is {r_hat:.3g}, but should be at most {MAX_R_HAT}. Raise "
            f"{remedy}."
        )
    return found


@eqx.filter_jit
def _temper(
    model: AbstractModel,
    key: PRNGKeyArray,
    temperature: Array,
    clamp: Clamp,
    starts: Array | None,
    n_samples: int,
    n_temperatures: int,
    n_sets: int,
) -> Tempering:
    model, temperature = stop_gradient((model, temperature))
    chains, valid = clamped_chains(model, clamp)
    valid &= (temperature > 0) & (starts is None or jnp.all(jnp.isfinite(starts)))

    def samples_of(replicas: Replicas) -> Array:
        states = model.units.as_states(replicas.coldest_states)
        usable = jnp.broadcast_to(valid & model.operator.obeys(replicas.coldest_states), n_sets)
        return jnp.where(aligned(usable, states), states, model.units.failed_state)

    def if_valid(figure: Array) -> Array:
        return jnp.where(valid, figure, jnp.nan)

    betas, found, samples = ReplicaExchange.of(chains, temperature).sample(
        key, n_samples, samples_of, n_temperatures=n_temperatures, n_sets=n_sets, init=starts
    )
    return Tempering(
        samples=jax.lax.collapse(samples, 0, 2)[:n_samples],
        means=if_valid(found.means),
        means_error=if_valid(found.means_error),
        log_z=if_valid(found.log_z),
        log_z_error=if_valid(found.log_z_error),
        r_hat=if_valid(found.r_hat),
        temperatures=if_valid(temperature / betas),
        swap_rates=if_valid(found.swap_rates),
    )
