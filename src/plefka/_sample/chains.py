"""Each family's way to sweep many chains, behind one interface. States are `(n, chains)`."""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from .._batching.layout import laid_out
from .._models.base import AbstractModel
from .._models.clamp import Clamp, absorb_infinite_fields
from .._models.exact_sums import smaller_layer
from .._models.ising import Ising
from .._models.potts import Potts
from .._models.rbm import RBM
from .._models.sparse import SparseIsing
from .._models.triplets import TripletIsing
from .._support.arrays import epsilon, matmul
from .colouring import Blocks, plan_blocks, sweep_graph
from .noise import Seed, draw_seeds
from .sweeps import Update, anneal, heat_bath, random_states, sweep_units
from .unit_sweeps import draw_state, plan_triplets, sweep_potts, sweep_triplets

_MAX_CELLS = 2**25  # of the table from which an RBM is drawn exactly


class AbstractChains(eqx.Module):
    """A model, and whatever it takes to sweep it.

    Biases are the fields with a last axis of one or of the chains. An infinite one holds its unit.
    The defaults are those of ±1 spins.
    """

    model: eqx.AbstractVar[Any]
    invalid: ClassVar[float] = jnp.nan  # what stands for a state that could not be drawn

    @abc.abstractmethod
    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        """Update each unit once, from its local field."""

    def anneal(self, biases: Array, states: Array, temperatures: Array, seeds: Seed) -> Array:
        """One sweep of the heat bath at each temperature."""

        def one(states: Array, setting: tuple[Array, Seed]) -> tuple[Array, None]:
            def update(local: Array, units: Array) -> Array:
                return self.draw(local / setting[0], units, setting[1])

            return self.sweep(biases, states, update), None

        return jax.lax.scan(one, states, (temperatures.astype(biases.dtype), seeds))[0]

    def held(self, clamp: Clamp) -> tuple[Any, Clamp, Array, Bool[Array, ""]]:
        """The model with finite fields, all its clamps, the biases for them, and its validity."""
        model, clamp, valid = absorb_infinite_fields(self.model, clamp)
        biases = jnp.where(clamp.mask, model._held_fields(clamp.values), model.fields)[..., None]
        return model, clamp, biases, jnp.all(valid & model._valid_units())

    def draw(self, local: Array, units: Array, seed: Seed) -> Array:
        """States of independent units in these local fields."""
        return heat_bath(jnp.tanh(local), units, seed)

    def start(self, biases: Array, seed: Seed, count: int, given: Array | None = None) -> Array:
        """The given states, or uniformly random ones, changed to obey the infinite biases."""
        if given is None:
            given = random_states(seed, len(biases), count, biases.dtype)
        return jnp.where(jnp.isinf(biases), jnp.sign(biases), given)

    @property
    def draws_exactly(self) -> bool:
        """Whether `equilibrium` is available, so that no burn-in is needed."""
        return False

    def equilibrium(self, clamp: Clamp, temperature: Array, key: PRNGKeyArray, count: int) -> Array:
        """Independent states of the model itself."""
        raise NotImplementedError

    def descent(self, biases: Array) -> Callable[[Array], Array]:
        """A sweep at zero temperature."""
        # A field that is zero but for rounding counts as zero, or ties could flip for ever.
        lowered = biases - self._rounding()[..., None]
        return lambda states: self.sweep(
            lowered, states, lambda local, _: jnp.where(local == 0, -1, jnp.sign(local))
        )

    def _rounding(self) -> Array:
        sizes = jax.tree.map(jnp.abs, self.model)
        ones = jnp.ones_like(self.model.fields)
        return 2 * epsilon(ones.dtype) * jax.grad(sizes._coupled_weight)(ones)


class _Dense(AbstractChains):
    model: Ising

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        return sweep_units(self.model.couplings, biases, states, update)

    def anneal(self, biases: Array, states: Array, temperatures: Array, seeds: Seed) -> Array:
        arrays = (self.model.couplings, biases, states, temperatures, seeds)
        return laid_out(anneal, *arrays, units=len(states))[0]


class _Coloured(AbstractChains):
    model: SparseIsing
    blocks: Blocks | None

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        return sweep_graph(self.model, self.blocks, biases, states, update)


class _Layers(AbstractChains):
    model: RBM

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        (a, b), units = map(self.model._layers, (biases, jnp.arange(len(states))))
        hidden = update(matmul(self.model.weights.T, states[: len(a)]) + b, units[1])
        return jnp.concatenate([update(matmul(self.model.weights, hidden) + a, units[0]), hidden])

    @property
    def draws_exactly(self) -> bool:
        return 2 ** min(self.model.weights.shape) * self.model.fields.size <= _MAX_CELLS

    def equilibrium(self, clamp: Clamp, temperature: Array, key: PRNGKeyArray, count: int) -> Array:
        model, clamp, biases, _ = self.held(clamp)
        size, log_weights = smaller_layer(model._scaled(1 / temperature), clamp)
        digits, keys = (
            jnp.arange(2**size)[None] >> jnp.arange(size)[:, None] & 1,
            jax.random.split(key),
        )
        chosen = jax.random.choice(
            keys[0], 2**size, (count,), p=jax.nn.softmax(log_weights(digits))
        )
        rest = len(biases) - size
        padding = [
            (0, rest) if len(model.weights) < len(model.hidden_fields) else (rest, 0),
            (0, 0),
        ]
        own = jnp.pad((2 * digits[:, chosen] - 1).astype(biases.dtype), padding)
        local = (model._product(own) + biases) / temperature
        return jnp.where(own == 0, self.draw(local, jnp.arange(len(own)), draw_seeds(keys[1])), own)


class _Triplets(AbstractChains):
    model: TripletIsing
    places: Int[Array, "n most"] | None

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        return sweep_triplets(self.model, self.places, biases, states, update)


class _Categorical(AbstractChains):
    model: Potts
    invalid: ClassVar[float] = -1

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        return sweep_potts(self.model, biases, states, update)

    def draw(self, local: Array, units: Array, seed: Seed) -> Array:
        return draw_state(local, units, seed)

    def start(self, biases: Array, seed: Seed, count: int, given: Array | None = None) -> Array:
        n, q, _ = biases.shape
        allowed = jnp.broadcast_to(jnp.where(jnp.isinf(biases), biases, 0), (n, q, count))
        drawn = draw_state(allowed, jnp.arange(n), seed)
        if given is None:
            return drawn
        return jnp.where(jnp.take_along_axis(allowed, given[:, None], 1)[:, 0] == 0, given, drawn)

    def descent(self, biases: Array) -> Callable[[Array], Array]:
        # The present state wins a tie, and what rounding makes of one.
        fields = jnp.abs(self.model._finite_fields())
        margin = 2 * jnp.max(self._rounding() + 2 * epsilon(fields.dtype) * fields)

        def sweep(states: Array) -> Array:
            present = jax.nn.one_hot(states, biases.shape[1], dtype=biases.dtype, axis=1)
            return self.sweep(biases + margin * present, states, lambda u, _: jnp.argmax(u, axis=1))

        return sweep


@functools.singledispatch
def chains_of(model: AbstractModel) -> AbstractChains:
    """Call this outside `jit`, so that it can plan with whatever is concrete."""
    return _Dense(model.to_dense())


@chains_of.register
def _(model: SparseIsing) -> AbstractChains:
    model._check()
    return _Coloured(model, plan_blocks(model))


@chains_of.register
def _(model: TripletIsing) -> AbstractChains:
    model._check()
    return _Triplets(model, plan_triplets(model))


chains_of.register(RBM, _Layers)
chains_of.register(Potts, _Categorical)
