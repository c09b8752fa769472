"""Each family's way to sweep many chains, behind one interface. States are `(n, chains)`."""

import abc
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._models.base import AbstractModel
from .._models.clamp import Clamp, absorb_infinite_fields
from .._models.ising import Ising
from .._models.sparse import SparseIsing
from .colouring import Blocks, plan_blocks, sweep_graph
from .noise import Seed
from .sweeps import Update, anneal, heat_bath, sweep_units


class AbstractChains(eqx.Module):
    """A model, and whatever it takes to sweep it. An infinite bias holds its unit."""

    model: eqx.AbstractVar[Any]

    @abc.abstractmethod
    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        """Update each unit once, from its local field."""

    def anneal(self, biases: Array, states: Array, temperatures: Array, seeds: Seed) -> Array:
        """One sweep of the heat bath at each temperature."""

        def one(states: Array, setting: tuple[Array, Seed]) -> tuple[Array, None]:
            def update(local: Array, units: Array) -> Array:
                return heat_bath(jnp.tanh(local / setting[0]), units, setting[1])

            return self.sweep(biases, states, update), None

        return jax.lax.scan(one, states, (temperatures.astype(states.dtype), seeds))[0]

    def held(self, clamp: Clamp) -> tuple[Any, Clamp, Array, Bool[Array, ""]]:
        """The model with finite fields, all its clamps, the biases for them, and its validity."""
        model, clamp, valid = absorb_infinite_fields(self.model, clamp)
        biases = jnp.where(clamp.mask, clamp.values * jnp.inf, model.fields)[:, None]
        return model, clamp, biases, valid & model._is_valid()


class _Dense(AbstractChains):
    model: Ising

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        def in_one_lane(local: Array, units: Array) -> Array:
            return update(local[..., 0], units)[..., None]

        couplings = self.model.couplings[..., None]
        return sweep_units(couplings, biases[..., None], states[..., None], in_one_lane)[..., 0]

    def anneal(self, biases: Array, states: Array, temperatures: Array, seeds: Seed) -> Array:
        return anneal(self.model.couplings, biases, states, temperatures, seeds)[0]


class _Coloured(AbstractChains):
    model: SparseIsing
    blocks: Blocks | None

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        return sweep_graph(self.model, self.blocks, biases, states, update)


@functools.singledispatch
def chains_of(model: AbstractModel) -> AbstractChains:
    """Call this outside `jit`, so that it can plan with whatever is concrete."""
    return _Dense(model.to_dense())


@chains_of.register
def _(model: SparseIsing) -> AbstractChains:
    model._check()
    return _Coloured(model, plan_blocks(model))
