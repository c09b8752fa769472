"""Thermodynamic quantities from parallel-tempering samples, reweighted to each temperature."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from .._fixed_point.implicit import stop_gradient
from .._models.model import AbstractModel
from .._sample.chains import Chains, clamped_chains
from .._sample.replica_exchange import (
    ReplicaExchange,
    check_replica_memory,
    default_n_temperatures,
)
from .._sample.replica_statistics import MAX_R_HAT, Replicas
from .._solve.status import Status
from ..units._base import uniform_field
from ..units._clamp import NEVER, Clamp

_SETS = 16
_MIN_EFFECTIVE_SAMPLES = 100


@eqx.filter_jit
def sampled(
    model: AbstractModel, temperatures: Array, clamp: Clamp, key: PRNGKeyArray, n_samples: int
) -> tuple[Array, ...]:
    """Return the fields of `Thermodynamics` from `log_z` to `status`, estimated by sampling."""
    check_replica_memory(model, default_n_temperatures(model) * _SETS)
    model, temperatures = stop_gradient((model, temperatures))
    chains, valid = clamped_chains(model, clamp)
    if model.units.offers("states"):
        *figures, reliable = _from_one_run(chains, temperatures, key, n_samples)
    else:
        # The base measure of these units is not tempered, so a hotter replica is not the model at a
        # higher temperature. Each temperature therefore needs a separate run.
        runs = temperatures[:, None], jax.random.split(key, len(temperatures))
        found = jax.lax.map(lambda run: _from_one_run(chains, run[0], run[1], n_samples), runs)
        *figures, reliable = map(jnp.ravel, found)
    valid &= jnp.all(temperatures > 0)
    status = jnp.where(reliable, Status.CONVERGED.value, Status.OUT_OF_STEPS.value)
    status = jnp.where(valid, status, Status.INVALID_INPUT.value).astype(jnp.int32)
    return *(jnp.where(valid, x, jnp.nan) for x in figures), status


def _from_one_run(
    chains: Chains, temperatures: Array, key: PRNGKeyArray, n_samples: int
) -> tuple[Array, ...]:
    """Run parallel tempering down to the lowest temperature, and reweight to each temperature.

    Return the fields of `Thermodynamics` from `log_z` to `susceptibility`, followed by a flag for
    each temperature that says whether they are reliable.
    """
    lowest = temperatures.min()
    sampler = ReplicaExchange.of(chains, lowest)
    model = sampler.coldest.model
    uniform = uniform_field(model.fields)[..., None]

    def observe(replicas: Replicas) -> Array:
        columns = jax.lax.collapse(replicas.states, model.fields.ndim)
        magnetisations = jnp.sum(uniform * columns, axis=range(model.fields.ndim))
        penalties = jnp.where(model.operator.obeys(columns), 0 * magnetisations, NEVER)
        tempered, whole = replicas.log_weights.ravel(), model.column_log_weights(columns)
        return jnp.stack([tempered, whole, magnetisations, penalties])

    betas, summary, observed = sampler.sample(
        key, n_samples, observe, n_temperatures=default_n_temperatures(model), n_sets=_SETS
    )
    # Each sample has four values: the part of its log-weight that beta multiplies, its whole
    # log-weight at the lowest temperature, its magnetisation, and a penalty that is NEVER if a
    # factor forbids the state.
    tempered, whole, magnetisations, penalties = observed.swapaxes(0, 1).reshape(4, -1)
    # The pooled samples of all replicas are a sample from the mixture of their distributions
    # (Shirts and Chodera 2008).
    terms = betas[:, None] * tempered[None] - summary.log_z_at_betas[:, None]
    log_density = jax.nn.logsumexp(terms, axis=0) + jnp.log(1.0 * len(tempered) / len(betas))

    def at(t: Array) -> tuple[Array, ...]:
        logits = lowest / t * tempered - log_density + penalties
        p, log_z = jax.nn.softmax(logits), jax.nn.logsumexp(logits)
        energy, magnetisation = -lowest * jnp.sum(p * whole), jnp.sum(p * magnetisations)
        capacity = jnp.sum(p * (lowest * whole + energy) ** 2) / t**2
        susceptibility = jnp.sum(p * (magnetisations - magnetisation) ** 2) / t
        reliable = (summary.r_hat <= MAX_R_HAT) & (_MIN_EFFECTIVE_SAMPLES * jnp.sum(p**2) <= 1)
        return log_z, energy, log_z + energy / t, capacity, magnetisation, susceptibility, reliable

    return jax.lax.map(at, temperatures)
