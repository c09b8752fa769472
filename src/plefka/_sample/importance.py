"""Annealed importance sampling."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._fixed_point.implicit import stop_gradient
from .._models.base import AbstractModel, check_model
from .._models.clamp import Clamp, as_clamp
from .._support.arrays import concrete
from .._support.checks import check_count, check_key, check_temperature
from .._support.memory import check_memory
from .chains import AbstractChains, chains_of
from .noise import Seed, draw_seeds


class SampledLogZ(eqx.Module):
    """The result of `annealed_importance_sampling`.

    Attributes:
        log_z: The estimate, in nats. It errs low more often than high.
        standard_error: Of `log_z`, from the spread of the weights.
        effective_chains: How many chains carry the weight. Under about ten, trust neither figure.
    """

    log_z: Float[Array, ""]
    standard_error: Float[Array, ""]
    effective_chains: Float[Array, ""]


def annealed_importance_sampling(
    model: AbstractModel,
    key: PRNGKeyArray,
    *,
    temperature: ArrayLike = 1.0,
    clamp: tuple[ArrayLike, ArrayLike] | None = None,
    n_chains: int = 128,
    steps: int = 1000,
) -> SampledLogZ:
    """Estimate log Z by sampling, as a check that shares nothing with the free energies.

    Each chain cools from uniform states in `steps` equal steps of 1/T, with a sweep of the heat
    bath at each. The other arguments are those of `solve`. Its derivatives are estimates too.
    """
    check_model(model)
    check_key(key)
    check_temperature(temperature)
    n_chains, steps = check_count(n_chains, "n_chains", 2), check_count(steps, "steps")
    check_memory(4 * n_chains * model.fields.nbytes, f"Running {n_chains:,} chains", "Run fewer.")
    temperature, held = jnp.asarray(temperature, model.fields.dtype), as_clamp(clamp, model)
    result = _estimate(chains_of(model), key, temperature, held, n_chains, steps)
    if concrete(result.log_z) is not None and jnp.isnan(result.log_z):
        model._check()
    return result


@eqx.filter_jit
def _estimate(
    chains: AbstractChains,
    key: PRNGKeyArray,
    temperature: Array,
    clamp: Clamp,
    n_chains: int,
    steps: int,
) -> SampledLogZ:
    live, (chains, cold) = chains, stop_gradient((chains, temperature))
    model, clamp, biases, valid = chains.held(clamp)
    (start_key, key), dtype = jax.random.split(key), cold.dtype

    def step(states: Array, setting: tuple[Array, Seed]) -> tuple[Array, Array]:
        return chains.anneal(biases, states, *setting), model.log_weight(states.T)

    states = chains.start(biases, draw_seeds(start_key), n_chains)
    temperatures = cold * steps / jnp.arange(1, steps + 1, dtype=dtype)[:, None]
    states, visited = jax.lax.scan(step, states, (temperatures, draw_seeds(key, steps, 1)))
    # The weighted last states sample the model, so this zero has the derivative of log Z.
    last = live.held(clamp)[0].log_weight(states.T) / temperature
    log_weights = visited.mean(axis=0) / cold + (last - stop_gradient(last))
    level = model._restricted(jnp.zeros_like(model.fields), clamp)
    uniform = clamp.free(model._local_entropy(level)).sum()
    squares = jnp.sum(jax.nn.softmax(stop_gradient(log_weights)) ** 2)
    figures = (
        uniform + jax.nn.logsumexp(log_weights) - jnp.log(n_chains * 1.0),
        jnp.sqrt(jnp.maximum(n_chains * squares - 1, 0) / (n_chains - 1)),
        1 / squares,
    )
    return SampledLogZ(*(jnp.where(valid & (cold > 0), x, jnp.nan) for x in figures))
