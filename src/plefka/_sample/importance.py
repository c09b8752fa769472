"""Annealed importance sampling."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._fixed_point.implicit import stop_gradient
from .._models.clamp import as_clamp
from .._models.model import AbstractModel, check_model
from .._support.arrays import concrete
from .._support.checks import check_count, check_key, check_temperature, warn
from .._support.memory import check_memory
from .._support.noise import Seed, draw_seeds
from .._support.options import in_command
from .._support.summary import batch_of, span, summary
from ..units._clamp import Clamp
from .chains import Chains, clamped_chains, explain_failure, for_chains


class SampledLogZ(eqx.Module):
    """The result of `annealed_importance_sampling`: an estimate of log Z and its error.

    Attributes:
        log_z: The estimate of log Z, in nats. It is more often too low than too high.
        standard_error: The standard error of `log_z`, from the spread of the importance weights.
        effective_chains: The effective sample size of the importance weights. If it is below about
            ten, neither `log_z` nor `standard_error` can be trusted.
    """

    log_z: Float[Array, ""]
    standard_error: Float[Array, ""]
    effective_chains: Float[Array, ""]

    @summary
    def __repr__(self) -> str:
        return (
            f"{batch_of(self.log_z.shape)}log Z {span(self.log_z)} ± {span(self.standard_error)}, "
            f"from {span(self.effective_chains)} effective chains"
        )


def annealed_importance_sampling(
    model: AbstractModel,
    key: PRNGKeyArray,
    *,
    temperature: ArrayLike = 1.0,
    clamp: tuple[ArrayLike, ArrayLike] | None = None,
    n_chains: int = 128,
    steps: int = 1000,
) -> SampledLogZ:
    """Estimate log Z by annealed importance sampling.

    The estimate uses no free energy, so it is an independent check on the mean-field
    approximations. Each chain starts from a sample of the model without its couplings and fields.
    The couplings and fields are then turned on in equal steps, with one heat-bath sweep at each
    step. The derivatives of `log_z` are Monte Carlo estimates too.

    Args:
        model: The model, such as an `Ising`.
        key: The random key.
        temperature: The temperature T > 0, by which the log-weight is divided.
        clamp: A pair `(mask, values)` that fixes the units where `mask` is true, as in `solve`.
        n_chains: The number of independent chains, at least 2.
        steps: The number of annealing steps.

    Returns:
        A `SampledLogZ` with the estimate, its standard error and the effective number of chains.
    """
    check_model(model)
    check_key(key)
    check_temperature(temperature)
    n_chains, steps = check_count(n_chains, "n_chains", 2), check_count(steps, "steps")
    job = f"Annealed importance sampling with {n_chains:,} chains"
    remedy = "Use a smaller model." if in_command() else "Lower n_chains."
    check_memory(4 * n_chains * model.fields.nbytes, job, remedy)
    temperature, clamped = jnp.asarray(temperature, model.fields.dtype), as_clamp(clamp, model)
    result = _estimate(for_chains(model), key, temperature, clamped, n_chains, steps)
    if concrete(result.log_z) is not None and jnp.isnan(result.log_z):
        explain_failure(model, clamped)
        warn(
            "Annealed importance sampling could not estimate log Z, because no chain ended in a "
            "state with non-zero probability."
            + ("" if in_command() else " Raise steps, or use plefka.infer.")
        )
    return result


@eqx.filter_jit
def _estimate(
    model: AbstractModel,
    key: PRNGKeyArray,
    temperature: Array,
    clamp: Clamp,
    n_chains: int,
    steps: int,
) -> SampledLogZ:
    (chains, valid), cold = clamped_chains(stop_gradient(model), clamp), stop_gradient(temperature)
    hard = chains.model
    chains = Chains(hard.replace(operator=hard.operator.softened(hard.fields, cold)), chains.clamp)
    (start_key, key), beta = jax.random.split(key), 1 / cold

    def step(states: Array, setting: tuple[Array, Seed]) -> tuple[Array, Array]:
        return chains.anneal(states, *setting, beta), chains.model.coupled_log_weights(states)

    states = chains.start(draw_seeds(start_key), n_chains, beta=beta)
    temperatures = cold * steps / jnp.arange(1, steps + 1, dtype=cold.dtype)[:, None]
    states, visited = jax.lax.scan(step, states, (temperatures, draw_seeds(key, steps, 1)))
    # The last states, with their weights, are samples of the model. So adding the zero
    # `last - stop_gradient(last)` to their log-weights gives log Z its derivatives.
    last = (
        model.replace(fields=model.finite_fields).scaled(1 / temperature).column_log_weights(states)
    )
    log_weights = visited.mean(axis=0) / cold + (last - stop_gradient(last))
    log_weights = jnp.where(hard.operator.obeys(states), log_weights, -jnp.inf)
    independent_log_z = hard.units.clamped_log_partitions(
        jnp.zeros_like(model.fields), beta * hard.beta, chains.clamp
    ).sum()
    squares = jnp.sum(jax.nn.softmax(stop_gradient(log_weights)) ** 2)
    figures = (
        independent_log_z + jax.nn.logsumexp(log_weights) - jnp.log(n_chains * 1.0),
        jnp.sqrt(jnp.maximum(n_chains * squares - 1, 0) / (n_chains - 1)),
        1 / squares,
    )
    return SampledLogZ(
        *(jnp.where(valid & (cold > 0) & (figures[0] > -jnp.inf), x, jnp.nan) for x in figures)
    )
