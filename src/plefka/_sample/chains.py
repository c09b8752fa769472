"""Markov chains for any model, with many chains updated at once.

The states are stored as columns: an array with the shape of the means, plus a last axis of chains.
"""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from .._exact.sums import listed_part, log_weights
from .._models.clamp import IMPOSSIBLE, NO_DISTRIBUTION, has_distribution, with_infinite_fields
from .._models.k_pairwise import without_potential
from .._models.model import AbstractModel, check_model
from .._support.arrays import epsilon
from .._support.choice import choice_bounds, choose
from .._support.noise import Seed, draw_seeds
from ..units._base import Update, are_spins
from ..units._clamp import Clamp
from .sweeps import anneal

# This limits the entries of the table of states that is used to sample two layers exactly.
_MAX_CELLS = 2**25


class Chains(eqx.Module):
    """A model and its clamp, with the moves that update Markov chains of its states.

    The model must come from `for_chains` and have finite fields. `clamped_chains` moves infinite
    fields into the clamp. This class stores no states; its methods take them and return them.
    """

    model: AbstractModel
    clamp: Clamp  # either shared by all chains, or with a last axis of chains

    def sweep(self, states: Array, update: Update, beta: Any = 1) -> Array:
        """Update each free unit once, using its local field multiplied by `beta`."""
        biases = self.model.fields[..., None]
        return self.model.operator.sweep(biases, states, self._with_clamp(update, beta))

    def heat_bath(self, seed: Seed, beta: Any = 1) -> Update:
        """Return the heat-bath update, with the log of the base measure multiplied by `beta`."""
        return self.model.units.heat_bath_update(self.model.fields, beta * self.model.beta, seed)

    def anneal(
        self, states: Array, temperatures: Array, seeds: Seed, base_beta: Array | None = None
    ) -> Array:
        """Run one heat-bath sweep at each temperature.

        If `base_beta` is given, it multiplies the log of the units' base measure at every
        temperature.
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

    def start(
        self,
        seed: Seed,
        count: int,
        given: Array | None = None,
        beta: Any = 1,
        fields: Array | None = None,
    ) -> Array:
        """Return `count` starting states, which are taken from `given` or drawn at random.

        A unit keeps its `given` state unless that contradicts the clamp. The other units are drawn
        independently in `fields`, which are zero by default. `beta` multiplies the log of their
        base measure.
        """
        like, (mask, values) = self.model.fields, self._clamp_of_columns()
        local = jnp.zeros_like(like, shape=(*like.shape, count))
        if fields is not None:
            local += fields[..., None]
        drawn = self._with_clamp(self.heat_bath(seed, beta), 1)(local, jnp.arange(len(like)))
        if given is None:
            return drawn
        broken = jnp.any(mask & (given != values), axis=range(1, like.ndim), keepdims=True)
        return jnp.where(broken, drawn, given)

    def equilibrium(self, temperature: Array, key: PRNGKeyArray, count: int) -> Array:
        """Draw independent, exact samples of a model for which `draws_exactly` is true.

        One layer is drawn by enumerating all its states. The other layer is then drawn
        conditionally.
        """
        model, keys = self.model.scaled(1 / temperature), jax.random.split(key)
        listed: Any = listed_part(model)
        digits = listed.digits(jnp.arange(round(2**listed.log2_states), dtype=jnp.int32))
        p = jax.nn.softmax(log_weights(model, self.clamp, listed, digits))
        layer = listed.table.pick(digits[:, choose(keys[0], choice_bounds(p), count)])
        states = jnp.zeros_like(layer, shape=(*model.fields.shape, count))
        states = states.at[listed.part].set(layer)
        local = model.pairwise_operator().multiply(states) + model.fields[..., None]
        draw = self._with_clamp(self.heat_bath(draw_seeds(keys[1]), 1 / temperature), 1)
        return draw(local, jnp.arange(len(local))).at[listed.part].set(layer)

    def rounding(self) -> Array:
        """Return a bound on the rounding error of each unit's local field."""
        sizes, fields = self.model.operator.absolute(), self.model.fields
        inputs = jax.grad(sizes.mean_log_weight)(jnp.ones_like(fields), fields.ndim)
        return 2 * epsilon(fields.dtype) * (inputs + abs(fields))

    def _with_clamp(self, update: Update, beta: Any) -> Update:
        """Wrap an update so that it receives `beta` times the local fields, and obeys the clamp."""

        def clamped_update(local: Array, indices: Array) -> Array:
            clamp = Clamp(*(jnp.asarray(x)[indices] for x in self._clamp_of_columns()))
            return clamp.impose(update(self.model.units.restrict(beta * local, clamp), indices))

        return clamped_update

    def _clamp_of_columns(self) -> Clamp:
        """Return the clamp with a last axis of chains, whose length is one if it is shared."""
        is_shared = self.clamp.mask.ndim == self.model.fields.ndim
        return self.clamp.for_columns() if is_shared else self.clamp


def for_chains(model: AbstractModel) -> AbstractModel:
    """Prepare a model's operator for sweeps, and check that its units can be sampled.

    Call this outside `jit`. A concrete graph lets the operator find which units to update together.
    """
    model = model.with_valid_tangents()
    model.units.require("sample", "Sampling")
    return model.replace(operator=model.operator.for_sweeps(model.fields))


def clamped_chains(model: AbstractModel, clamp: Clamp) -> tuple[Chains, Bool[Array, ""]]:
    """Return the `Chains` of a clamped model, and whether the clamp and the model are valid."""
    clamp, valid = with_infinite_fields(model, clamp)
    model = model.replace(fields=model.finite_fields)
    valid = jnp.all(valid & jnp.logical_and(*model.validity())) & has_distribution(model, clamp)
    return Chains(model, clamp), valid


def is_dense_ising(model: AbstractModel) -> bool:
    """Return whether the model has spins and a stored matrix, so that `sweeps.py` applies."""
    return model.operator.stored_matrix is not None and are_spins(model.units)


def sweep_seconds(model: AbstractModel) -> float:
    """Estimate, very roughly, how many seconds one sweep of one chain takes on a CPU."""
    operator = without_potential(model).operator  # A count potential adds little to the cost.
    by_products = operator.stored_matrix is not None or bool(operator.stored_layers)
    width = 1 if model.operator.block_shape else math.prod(model.fields.shape[1:])
    terms = (0.15 if by_products else 6) * width * model.product_cost
    return 1e-9 * (terms + 15 * model.fields.size)


def draws_exactly(model: AbstractModel) -> bool:
    """Return whether the model has two layers, one of which is small enough to enumerate."""
    if len(model.operator.stored_layers) != 1 or (listed := listed_part(model)) is None:
        return False
    return listed.log2_states < 30 and 2**listed.log2_states * model.fields.size <= _MAX_CELLS


def explain_failure(model: AbstractModel, clamp: Clamp) -> None:
    """Raise `ValueError` with the cause, if a concrete model is invalid or has no distribution."""
    check_model(model, values=True)
    if not has_distribution(model, with_infinite_fields(model, clamp)[0]):
        raise ValueError(IMPOSSIBLE if model.units.offers("states") else NO_DISTRIBUTION)
