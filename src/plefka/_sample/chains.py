"""Many chains of any model. Their states have the shape of the means, and a last axis of chains."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from .._models.base import AbstractModel, check_model, constrained, system_of
from .._models.clamp import with_infinite_fields
from .._models.exact_sums import listed_part, log_weights
from .._models.system import IMPOSSIBLE, NO_DISTRIBUTION, System
from .._support.arrays import epsilon
from .._support.choice import choice_bounds, choose
from .._support.noise import Seed, draw_seeds
from ..units._clamp import Clamp
from ..units._law import Law
from ..units._states import Update
from .sweeps import anneal

_MAX_CELLS = 2**25  # of the table from which two layers are drawn exactly


class Chains(eqx.Module):
    """A system that can be swept, with finite fields, and what is held."""

    system: System
    clamp: Clamp  # the same for all chains, or with an axis of them

    def sweep(self, states: Array, update: Update, beta: Any = 1) -> Array:
        """Update each free unit once, from beta times its local field."""
        biases = self.system.fields[..., None]
        return self.system.links.sweep(biases, states, self._obeying(update, beta))

    def anneal(
        self, states: Array, temperatures: Array, seeds: Seed, law: Law | None = None
    ) -> Array:
        """One sweep of the heat bath at each temperature. A given `law` stays at its own."""
        system, temperatures = self.system, temperatures.astype(states.dtype)
        if system.is_dense and system.law.is_spin:
            mask, values = self.clamp
            biases = jnp.where(mask, system.law.held_fields(values), system.fields)[:, None]
            return anneal(system.couplings, biases, states, temperatures, seeds)[0]

        def one(states: Array, setting: tuple[Array, Seed]) -> tuple[Array, None]:
            beta, seed = 1 / setting[0], setting[1]
            return self.sweep(states, (law or system.law.tempered(beta)).drawer(seed), beta), None

        return jax.lax.scan(one, states, (temperatures, seeds))[0]

    def start(self, law: Law, seed: Seed, count: int, given: Array | None = None) -> Array:
        """The given states where they obey the clamp, and otherwise draws in no field."""
        fields, (mask, values) = self.system.fields, self._each_chain()
        local = jnp.zeros_like(fields, shape=(*fields.shape, count))
        drawn = self._obeying(law.drawer(seed), 1)(local, jnp.arange(len(fields)))
        if given is None:
            return drawn
        broken = jnp.any(mask & (given != values), axis=range(1, fields.ndim), keepdims=True)
        return jnp.where(broken, drawn, given)

    def equilibrium(self, temperature: Array, key: PRNGKeyArray, count: int) -> Array:
        """Independent states of the model itself, if it `draws_exactly`."""
        system, keys = self.system.scaled(1 / temperature), jax.random.split(key)
        listed: Any = listed_part(system)
        digits = listed.digits(jnp.arange(round(2**listed.log2_states), dtype=jnp.int32))
        p = jax.nn.softmax(log_weights(system, self.clamp, listed, digits))
        own = listed.table.pick(digits[:, choose(keys[0], choice_bounds(p), count)])
        states = jnp.zeros_like(own, shape=(*system.fields.shape, count)).at[listed.part].set(own)
        local = system.links.product(states) + system.fields[..., None]
        draw = self._obeying(system.law.drawer(draw_seeds(keys[1])), 1)
        return draw(local, jnp.arange(len(local))).at[listed.part].set(own)

    def rounding(self) -> Array:
        """How far each local field may be off."""
        sizes, fields = jax.tree.map(jnp.abs, self.system.links), self.system.fields
        inputs = jax.grad(sizes.weight)(jnp.ones_like(fields), fields.ndim)
        return (
            2 * epsilon(fields.dtype) * (inputs + (0 if self.system.law.is_spin else abs(fields)))
        )

    def _obeying(self, update: Update, beta: Any) -> Update:
        def obeying(local: Array, units: Array) -> Array:
            own = Clamp(*(jnp.asarray(x)[units] for x in self._each_chain()))
            return own.impose(update(self.system.law.restricted(beta * local, own), units))

        return obeying

    def _each_chain(self) -> Clamp:
        is_shared = self.clamp.mask.ndim == self.system.fields.ndim
        return self.clamp.for_columns() if is_shared else self.clamp


def for_chains(model: AbstractModel) -> System:
    """Call this outside `jit`, so that it can plan with whatever is concrete."""
    system = system_of(constrained(model))
    system.law.require("sample", "Sampling")
    return system.replace(links=system.links.for_sweeps(system.fields))


def held_chains(system: System, clamp: Clamp) -> tuple[Chains, Bool[Array, ""]]:
    """The chains under a clamp, and whether that and the system are valid."""
    clamp, valid = with_infinite_fields(system, clamp)
    system = system.replace(fields=system.finite_fields)
    valid = jnp.all(valid & system.valid_units()) & system.has_distribution(clamp)
    return Chains(system, clamp), valid


def sweep_seconds(system: System) -> float:
    """Very roughly, for one chain on a CPU."""
    by_products = system.is_dense or bool(system.links.layers)
    width = 1 if system.links.has_blocks else math.prod(system.fields.shape[1:])
    terms = (0.15 if by_products else 6) * width * system.links.size
    return 1e-9 * (terms + 15 * system.fields.size)


def draws_exactly(system: System) -> bool:
    """Whether one layer can be summed out and the other listed, so that no burn-in is needed."""
    if len(system.links.layers) != 1 or (listed := listed_part(system)) is None:
        return False
    return listed.log2_states < 30 and 2**listed.log2_states * system.fields.size <= _MAX_CELLS


def explain_failure(model: AbstractModel, clamp: Clamp) -> None:
    """Raise `ValueError` for a concrete model whose chains were not valid."""
    check_model(model, values=True)
    system = system_of(model)
    if not system.has_distribution(with_infinite_fields(system, clamp)[0]):
        raise ValueError(IMPOSSIBLE if system.law.offers("states") else NO_DISTRIBUTION)
