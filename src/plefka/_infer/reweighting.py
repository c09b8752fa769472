"""Thermodynamics from one run of parallel tempering."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from .._fixed_point.implicit import stop_gradient
from .._models.model import AbstractModel
from .._sample import ladder
from .._sample.chains import held_chains
from .._sample.tempering import MIXED, burn_in_and_run, check_room
from .._solve.status import Status
from .._support.noise import draw_seeds
from ..units._base import uniform_field
from ..units._clamp import NEVER, Clamp

_LADDERS, _LEAST = 16, 100  # effective samples


@eqx.filter_jit
def sampled(
    model: AbstractModel, temperatures: Array, clamp: Clamp, key: PRNGKeyArray, n_samples: int
) -> tuple[Array, ...]:
    """The fields of `Thermodynamics`, from `log_z` on."""
    check_room(model, ladder.default_rungs(model) * _LADDERS)
    (chains, valid), temperatures = (
        held_chains(stop_gradient(model), clamp),
        stop_gradient(temperatures),
    )

    def group(temperatures: Array, key: PRNGKeyArray) -> tuple[Array, ...]:
        return _reweighted(
            ladder.Tempered.of(chains, temperatures.min()), temperatures, key, n_samples
        )

    if model.units.offers("states"):
        *figures, mixed = group(temperatures, key)
    else:  # the rungs all have the own weights of the coldest, and so are no other temperatures
        each = (temperatures[:, None], jax.random.split(key, len(temperatures)))
        *figures, mixed = map(jnp.ravel, jax.lax.map(lambda x: group(*x), each))
    valid &= jnp.all(temperatures > 0)
    status = jnp.where(mixed, Status.CONVERGED.value, Status.OUT_OF_STEPS.value)
    status = jnp.where(valid, status, Status.INVALID_INPUT.value).astype(jnp.int32)
    return *(jnp.where(valid, x, jnp.nan) for x in figures), status


def _reweighted(
    tempered: ladder.Tempered, temperatures: Array, key: PRNGKeyArray, n_samples: int
) -> tuple[Array, ...]:
    model, keys, coldest = tempered.model, jax.random.split(key), temperatures.min()
    uniform = uniform_field(model.fields)[..., None]

    def look(ladders: ladder.Ladders, weights: Array) -> Array:
        flat = jax.lax.collapse(ladders.states, model.fields.ndim)
        total = jnp.sum(uniform * flat, axis=range(model.fields.ndim))
        allowed = jnp.where(model.operator.obeys(flat), 0 * total, NEVER)
        return jnp.stack([weights.ravel(), model.column_log_weights(flat), total, allowed])

    ladders = tempered.start(draw_seeds(keys[0]), ladder.default_rungs(model), _LADDERS, None)
    rounds = -(-n_samples // _LADDERS)
    ladders, found, seen = burn_in_and_run(tempered, ladders, keys[1], rounds, look)
    weights, whole, totals, allowed = seen.swapaxes(0, 1).reshape(4, -1)
    # All rungs' samples are one sample of their mixture (Shirts and Chodera 2008).
    terms = ladders.strengths[:, None] * weights[None] - found.rungs_log_z[:, None]
    density = jax.nn.logsumexp(terms, axis=0) + jnp.log(1.0 * len(weights) / len(terms))

    def at(t: Array) -> tuple[Array, ...]:
        logits = coldest / t * weights - density + allowed
        p, log_z = jax.nn.softmax(logits), jax.nn.logsumexp(logits)
        energy, magnetisation = -coldest * jnp.sum(p * whole), jnp.sum(p * totals)
        capacity = jnp.sum(p * (coldest * whole + energy) ** 2) / t**2
        susceptibility = jnp.sum(p * (totals - magnetisation) ** 2) / t
        mixed = (found.r_hat <= MIXED) & (_LEAST * jnp.sum(p**2) <= 1)
        return log_z, energy, log_z + energy / t, capacity, magnetisation, susceptibility, mixed

    return jax.lax.map(at, temperatures)
