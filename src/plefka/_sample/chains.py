"""Many chains of any model. Their states have the shape of the means, and a last axis of chains."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from .._exact.sums import listed_part, log_weights
from .._models.clamp import IMPOSSIBLE, NO_DISTRIBUTION, has_distribution, with_infinite_fields
from .._models.model import AbstractModel, check_model
from .._support.arrays import epsilon
from .._support.choice import choice_bounds, choose
from .._support.noise import Seed, draw_seeds
from ..units._base import Update, are_spins
from ..units._clamp import Clamp
from .sweeps import anneal

_MAX_CELLS = 2**25  # of the table from which two layers are drawn exactly


class Chains(eqx.Module):
    """A model that is ready for sweeps, with finite fields, and its clamp."""

    model: AbstractModel
    clamp: Clamp  # the same for all chains, or with an axis of them

    def sweep(self, states: Array, update: Update, beta: Any = 1) -> Array:
        """Update each free unit once, from beta times its local field."""
        biases = self.model.fields[..., None]
        return self.model.operator.sweep(biases, states, self._obeying(update, beta))

    def heat_bath(self, seed: Seed, beta: Any = 1) -> Update:
        """Return the update that draws units, with their base measure's log-weight times beta."""
        return self.model.units.heat_bath_update(self.model.fields, beta * self.model.beta, seed)

    def anneal(
        self, states: Array, temperatures: Array, seeds: Seed, base_beta: Array | None = None
    ) -> Array:
        """Run one sweep of the heat bath at each temperature.

        With `base_beta`, the units' base measure keeps that factor, whatever the temperature is.
        """
        model, temperatures = self.model, temperatures.astype(states.dtype)
        if is_dense_ising(model):
            mask, values = self.clamp
            biases = jnp.where(mask, model.units.clamping_fields(values), model.fields)[:, None]
            return anneal(model.as_matrix(), biases, states, temperatures, seeds)[0]

        def one(states: Array, setting: tuple[Array, Seed]) -> tuple[Array, None]:
            beta, seed = 1 / setting[0], setting[1]
            update = self.heat_bath(seed, beta if base_beta is None else base_beta)
            return self.sweep(states, update, beta), None

        return jax.lax.scan(one, states, (temperatures, seeds))[0]

    def start(self, seed: Seed, count: int, given: Array | None = None, beta: Any = 1) -> Array:
        """Return the given states where they obey the clamp, and otherwise draws in no field."""
        fields, (mask, values) = self.model.fields, self._each_chain()
        local = jnp.zeros_like(fields, shape=(*fields.shape, count))
        drawn = self._obeying(self.heat_bath(seed, beta), 1)(local, jnp.arange(len(fields)))
        if given is None:
            return drawn
        broken = jnp.any(mask & (given != values), axis=range(1, fields.ndim), keepdims=True)
        return jnp.where(broken, drawn, given)

    def equilibrium(self, temperature: Array, key: PRNGKeyArray, count: int) -> Array:
        """Independent states of the model itself, if it `draws_exactly`."""
        model, keys = self.model.scaled(1 / temperature), jax.random.split(key)
        listed: Any = listed_part(model)
        digits = listed.digits(jnp.arange(round(2**listed.log2_states), dtype=jnp.int32))
        p = jax.nn.softmax(log_weights(model, self.clamp, listed, digits))
        own = listed.table.pick(digits[:, choose(keys[0], choice_bounds(p), count)])
        states = jnp.zeros_like(own, shape=(*model.fields.shape, count)).at[listed.part].set(own)
        local = model.pairwise_operator().multiply(states) + model.fields[..., None]
        draw = self._obeying(self.heat_bath(draw_seeds(keys[1]), 1 / temperature), 1)
        return draw(local, jnp.arange(len(local))).at[listed.part].set(own)

    def rounding(self) -> Array:
        """How far each local field may be off."""
        sizes, fields = self.model.operator.absolute(), self.model.fields
        inputs = jax.grad(sizes.mean_log_weight)(jnp.ones_like(fields), fields.ndim)
        return (
            2
            * epsilon(fields.dtype)
            * (inputs + (0 if are_spins(self.model.units) else abs(fields)))
        )

    def _obeying(self, update: Update, beta: Any) -> Update:
        def obeying(local: Array, units: Array) -> Array:
            own = Clamp(*(jnp.asarray(x)[units] for x in self._each_chain()))
            return own.impose(update(self.model.units.restrict(beta * local, own), units))

        return obeying

    def _each_chain(self) -> Clamp:
        is_shared = self.clamp.mask.ndim == self.model.fields.ndim
        return self.clamp.for_columns() if is_shared else self.clamp


def for_chains(model: AbstractModel) -> AbstractModel:
    """Call this outside `jit`, so that it can plan with whatever is concrete."""
    model = model.with_valid_tangents()
    model.units.require("sample", "Sampling")
    return model.replace(operator=model.operator.for_sweeps(model.fields))


def held_chains(model: AbstractModel, clamp: Clamp) -> tuple[Chains, Bool[Array, ""]]:
    """Return the chains under a clamp, and whether the clamp and the model are valid."""
    clamp, valid = with_infinite_fields(model, clamp)
    model = model.replace(fields=model.finite_fields)
    valid = jnp.all(valid & jnp.logical_and(*model.validity())) & has_distribution(model, clamp)
    return Chains(model, clamp), valid


def is_dense_ising(model: AbstractModel) -> bool:
    """Return whether the model is spins on a stored matrix, which `sweeps.py` sweeps faster."""
    return model.operator.stored_matrix is not None and are_spins(model.units)


def sweep_seconds(model: AbstractModel) -> float:
    """Very roughly, for one chain on a CPU."""
    by_products = model.operator.stored_matrix is not None or bool(model.operator.stored_layers)
    width = 1 if model.operator.block_shape else math.prod(model.fields.shape[1:])
    terms = (0.15 if by_products else 6) * width * model.product_cost
    return 1e-9 * (terms + 15 * model.fields.size)


def draws_exactly(model: AbstractModel) -> bool:
    """Whether one layer can be summed out and the other listed, so that no burn-in is needed."""
    if len(model.operator.stored_layers) != 1 or (listed := listed_part(model)) is None:
        return False
    return listed.log2_states < 30 and 2**listed.log2_states * model.fields.size <= _MAX_CELLS


def explain_failure(model: AbstractModel, clamp: Clamp) -> None:
    """Raise `ValueError` for a concrete model whose chains were not valid."""
    check_model(model, values=True)
    if not has_distribution(model, with_infinite_fields(model, clamp)[0]):
        raise ValueError(IMPOSSIBLE if model.units.offers("states") else NO_DISTRIBUTION)
