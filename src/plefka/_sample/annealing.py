"""The likeliest state: exact where elimination fits, and otherwise by simulated annealing."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._exact import elimination
from .._exact.program import Program
from .._fixed_point.implicit import stop_gradient
from .._models.model import AbstractModel
from .._support.noise import draw_seeds
from ..units._clamp import NEVER, Clamp
from .chains import Chains, clamped_chains, for_chains, sweep_seconds
from .hopfield import relaxed

_SECONDS = 30  # the most that an exact answer may take
_CHAINS = 64
_SWEEPS = 100, 3000  # the fewest and the most


def best_state(
    model: AbstractModel, clamp: Clamp, key: PRNGKeyArray, guesses: Array | None = None
) -> tuple[Array, Array, bool]:
    """Return the likeliest state found, whether it is allowed, and whether it is proven the best.

    `guesses` are columns of states. The result of annealing is at least as likely as each.
    """
    model.units.require("states", "ground_state")
    program = elimination.plan(model, clamp)
    if program and program.work * elimination.SECONDS_AN_ENTRY <= _SECONDS:
        return *_eliminated(program, model, clamp), True
    model = for_chains(model)
    sweeps = int(np.clip(_SECONDS / 2 / _CHAINS / sweep_seconds(model), *_SWEEPS))
    return *_annealed(model, clamp, key, guesses, sweeps), False


@eqx.filter_jit
def _eliminated(program: Program, model: AbstractModel, clamp: Clamp) -> tuple[Array, Array]:
    chains, valid = clamped_chains(stop_gradient(model), clamp)
    columns, exists = elimination.states(program, chains.model, chains.clamp, None)
    valid &= exists
    return jnp.where(valid, model.units.as_states(columns)[0], model.units.failed_state), valid


@eqx.filter_jit
def _annealed(
    model: AbstractModel, clamp: Clamp, key: PRNGKeyArray, guesses: Array | None, sweeps: int
) -> tuple[Array, Array]:
    (chains, valid), keys = clamped_chains(stop_gradient(model), clamp), jax.random.split(key)
    model, units = chains.model, chains.model.units
    states = chains.start(draw_seeds(keys[0]), _CHAINS)
    soft = Chains(model.replace(operator=model.operator.softened(model.fields, 1e-6)), chains.clamp)
    temperatures = jnp.geomspace(*_temperature_range(soft.model, states), sweeps)
    states = soft.anneal(states, temperatures, draw_seeds(keys[1], sweeps))
    if guesses is not None:
        guesses = chains.start(draw_seeds(keys[0]), guesses.shape[-1], guesses)
        states = jnp.concatenate([states, guesses], axis=-1)
    states = relaxed(chains, states, valid)
    weights = jnp.nan_to_num(model.column_log_weights(states), nan=-jnp.inf)
    valid &= weights.max() > NEVER / 2
    return jnp.where(valid, units.as_states(states)[jnp.argmax(weights)], units.failed_state), valid


def _temperature_range(model: AbstractModel, states: Array) -> tuple[Array, Array]:
    """Return the first and the last temperature of the annealing.

    They follow from the fields that random `states` induce, and so scale with the couplings.
    """
    inputs = model.state_table("ground_state").logits(
        model.operator.induced_fields(states, states.ndim - 1)
    )
    sizes = jnp.ptp(inputs - inputs.mean(axis=2, keepdims=True), axis=1) / 2
    sizes = jnp.sqrt(jnp.mean(sizes**2, axis=1))
    hot = jnp.where(sizes.max() > 0, sizes.max(), 1)
    return hot, jnp.maximum(jnp.min(jnp.where(sizes > 0, sizes, hot)) / 12, hot / 1e4)
