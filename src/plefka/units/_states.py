"""The half of a `Law` that deals in states: their weights, clamps and draws."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._support.arrays import aligned, as_array, by_unit, cast, concrete, first_index
from .._support.noise import Seed
from .._support.trees import offers
from ._clamp import NEVER, Clamp
from ._table import Table

# From the local fields of some units, with a last axis of chains, and their numbers, to states.
Update = Callable[[Array, Any], Array]

_MISSING = {
    "log_weight": "the weight of a state: the extra `log_weight`",
    "states": "units with a list of states: the extras `states` and `log_weight`",
    "sample": "a way to draw a state: the extra `log_weight`, with `sample` or `states`",
}


def traced_once(method: Callable) -> Any:
    """A solve calls these methods dozens of times, and tracing them would be most of its start."""
    jitted = eqx.filter_jit(method)
    return lambda *arguments: jitted(*arguments)


class AbstractStates(eqx.Module):
    """Columns are states in the shape of the means, with a last axis that counts them."""

    units: Any
    shape: tuple[int, ...] = eqx.field(static=True)  # of the fields
    beta: Float[Array, ""]
    invalid: ClassVar[float] = jnp.nan  # what stands for a state that could not be drawn

    @abc.abstractmethod
    def means(self, local: Array) -> Array:
        """The means of the units in these local fields."""

    def offers(self, extra: str) -> bool:
        """Whether the units have `log_weight`, `states` or a way to `sample`."""
        ways = {extra, "states"} if extra == "sample" else {extra}
        has = {name for name in _MISSING if offers(self.units, name, "log_partition")}
        return "log_weight" in has and bool(has & ways)

    def require(self, extra: str, user: str) -> None:
        """Refuse a `user` that needs an extra which the units lack."""
        if not self.offers(extra):
            raise ValueError(
                f"{user} needs {_MISSING[extra]}, and {type(self.units).__name__} units have "
                "none. Add that, or use solve with Weiss or TAP, which need only log_partition."
            )

    @traced_once
    def log_weights(self, columns: Array) -> Float[Array, "n count"]:
        """Each unit's own log-weight."""
        return jax.vmap(lambda x: self._each(self.units.log_weight, x), -1, -1)(columns)

    def table(self, part: slice = slice(None)) -> Table | None:
        """The list of states of a run of units, if they have one."""
        if not self.offers("states"):
            return None
        listed = jnp.asarray(self.units.states, self.beta.dtype)
        states = jnp.broadcast_to(listed, (self.shape[0], *listed.shape))
        weights = self.log_weights(jnp.moveaxis(states, 1, -1))
        return Table(states, jnp.where(weights <= NEVER / 2, NEVER, weights)).of(part)

    def listed(self, user: str) -> Table:
        """The list of states, for a `user` that needs one."""
        self.require("states", user)
        return self.table()  # type: ignore[return-value]

    @traced_once
    def are_states(self, columns: Array) -> Bool[Array, "n count"]:
        """Whether each unit can be in these states."""
        table = self.table()
        if table is None:
            return self.log_weights(columns) > NEVER / 2
        same = jnp.isclose(columns, table.pick(table.nearest(columns)), 1e-6, 1e-6)
        return same.reshape(len(same), -1, same.shape[-1]).all(axis=1)

    # States as users give and get them: of shape (..., n) or (..., n, d).

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.shape

    def as_columns(self, states: Any, name: str) -> Array:
        """Check states of the first units, or of all. Traced ones that are none become NaN."""
        self.require("log_weight", f"Giving states in {name}")
        array = cast(as_array(states, name), self.beta.dtype)
        given = array.reshape(-1, *array.shape[array.ndim - len(self.shape) :])
        columns, width = jnp.moveaxis(given, 0, -1), given.shape[1]
        padding = [(0, self.shape[0] - width)] + [(0, 0)] * len(self.shape)
        sound = self.are_states(jnp.pad(columns, padding))[:width]
        if concrete(sound) is not None and (wrong := first_index(~np.asarray(sound))):
            raise ValueError(
                f"{name} holds {given[wrong[::-1]]} for unit {wrong[0]}, which is no state of "
                f"these {type(self.units).__name__} units. Pass values that they can take."
            )
        return jnp.where(sound if given.ndim == 2 else sound[:, None], columns, jnp.nan)

    def as_states(self, columns: Array) -> Array:
        """The inverse of `as_columns`, with a row for each."""
        return jnp.moveaxis(columns, -1, 0)

    # Clamps.

    def clamp(self, mask: Any, values: Any, fields: Any) -> Clamp:
        """A user's clamp of whole units. Concrete bad values are refused."""
        self.require("log_weight", "A clamp")
        if values.shape not in ((), self.shape):
            raise ValueError(f"The clamp's values have shape {values.shape}. Pass {self.shape}.")
        given = jnp.broadcast_to(cast(values, self.beta.dtype), self.shape)
        held = jnp.broadcast_to(aligned(jnp.asarray(mask), given), self.shape)
        clamp = Clamp(held, jnp.where(held, given, 0))
        sound = concrete(self.allows(clamp))
        if sound is not None and (wrong := first_index(~sound)):
            raise ValueError(
                f"Unit {wrong[0]} is clamped to {given[wrong]}, which is no state of these "
                f"{type(self.units).__name__} units. Pass a value that it can take."
            )
        return clamp

    def allows(self, clamp: Clamp) -> Bool[Array, " n"]:
        """For each unit, whether some state obeys the clamp."""
        free = by_unit(~clamp.mask)
        if not self.offers("log_weight"):
            return free
        return free | self.are_states(clamp.values[..., None])[:, 0]

    def held_weights(self, values: Array) -> Float[Array, " n"]:
        """The own log-weights of units that are held at these values."""
        if not self.offers("log_weight"):  # then none is held
            return jnp.zeros_like(values, shape=len(values))
        return self.log_weights(values[..., None])[:, 0]

    def pinned(self, fields: Array) -> Clamp:
        """What infinite fields hold. For most units they are invalid."""
        mask = jnp.isinf(fields)
        return Clamp(mask, jnp.where(mask, jnp.nan, jnp.zeros_like(fields)))

    def restricted(self, local: Array, clamp: Clamp) -> Array:
        """Local fields in which the free entries take account of the held ones."""
        return local

    def held_fields(self, values: Array) -> Array:
        """The local fields that hold entries at these values; NaN if none do."""
        return jnp.full_like(values, jnp.nan)

    # Updates, for sweeps.

    def averager(self) -> Update:
        """Units become their means."""
        return self._on_all_units(jax.vmap(self.means, -1, -1))

    def drawer(self, seed: Seed) -> Update:
        """Units are drawn by the heat bath."""
        if (table := self.table()) is not None:
            return lambda local, units: table.draw(local, units, seed)
        key = jax.random.wrap_key_data(jnp.stack(seed), impl="threefry2x32")

        def draw(local: Array, number: Array) -> Array:
            state = self.units.sample(jax.random.fold_in(key, number), local, self.beta)
            return jnp.asarray(state, local.dtype)

        each = jax.vmap(draw, (-1, 0), -1)
        if self._varies():
            return self._on_all_units(lambda local: each(local, jnp.arange(local.shape[-1])))

        def update(local: Array, units: Array) -> Array:
            chains = jnp.arange(local.shape[-1])
            return jax.vmap(each)(local, units.astype(int)[:, None] * len(chains) + chains[None])

        return update

    def descender(self, present: Array, margin: Array) -> Update:
        """Units take their best states. The present one wins a tie, to within `margin`."""
        table = self.listed("Relaxing to a best state")
        reach = 1 if table.states is None else jnp.max(jnp.abs(table.states)) ** 2
        bonus = 2 * reach * jnp.max(margin) * table.indicators(table.nearest(present))

        def update(local: Array, units: Array) -> Array:
            own = table.of(units)
            return own.pick(jnp.argmax(own.logits(local) + bonus[units], axis=1))

        return update

    def _on_all_units(self, function: Callable[[Array], Array]) -> Update:
        def update(local: Array, units: Array) -> Array:
            whole = jnp.zeros_like(local, shape=(*self.shape, local.shape[-1]))
            return function(whole.at[units].set(local))[units]

        return update

    def _each(self, method: Callable, x: Array) -> Array:
        """A method of one unit, for all of them."""
        each = method if self._varies() else jax.vmap(method, (0, None))
        return jnp.asarray(each(x, self.beta), x.dtype)

    def _varies(self) -> bool:
        """Whether the parameters hold a value for each unit."""
        one = jax.ShapeDtypeStruct(self.shape[1:], self.beta.dtype)
        shape = jax.eval_shape(lambda x: self.units.log_partition(x, self.beta), one).shape
        if shape not in ((), self.shape[:1]):
            raise ValueError(
                f"{type(self.units).__name__}.log_partition gave shape {shape} for a field of "
                f"shape {one.shape}. Return one number, or one for each of the {self.shape[0]} "
                "units if the parameters differ between them."
            )
        return bool(shape)
