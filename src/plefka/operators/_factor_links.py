"""Tables over any number of categorical units, flattened one after another."""

import dataclasses
import functools
import itertools
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._support.arrays import aligned
from ..units._clamp import NEVER, Clamp
from ..units._states import Update
from ..units._table import Table
from ._colouring import plan_blocks
from ._links import Links, Scopes

_HARD, _SOFT = 1e6, 40  # what stands for -inf in a sweep; and where e⁻⁴⁰ is as good as zero


class Layout(NamedTuple):
    """A slot is a place in a factor's scope. Those past its end hold the unit n, with one state."""

    units: np.ndarray  # (slots, factors), as are the next two
    sides: np.ndarray
    strides: np.ndarray
    starts: np.ndarray  # each factor's first entry
    factors: np.ndarray  # each entry's factor
    states: np.ndarray  # (slots, entries)


@functools.lru_cache(16)
def layout_of(cardinalities: tuple[int, ...], scopes: Scopes) -> Layout:
    """Where everything is, on the host."""
    n, arity = len(cardinalities), max([1, *map(len, scopes)])
    units = np.array([[*x, *[n] * (arity - len(x))] for x in scopes], int).reshape(-1, arity).T
    sides = np.take([*cardinalities, 1], units)
    ends = np.cumprod(sides[::-1], axis=0)[::-1]
    starts, factors = np.cumsum(ends[0]) - ends[0], np.repeat(np.arange(len(scopes)), ends[0])
    strides = ends // sides
    states = (np.arange(len(factors)) - starts[factors]) // strides[:, factors] % sides[:, factors]
    return Layout(*(x.astype(np.int32) for x in (units, sides, strides, starts, factors, states)))


class FactorLinks(Links):
    """An array over the slots stands where a graph has one over its arcs."""

    values: Float[Array, " entries"]  # finite
    zeros: Bool[Array, " entries"]  # the entries that cannot occur
    cardinalities: tuple[int, ...] = eqx.field(static=True)
    factor_scopes: Scopes = eqx.field(static=True)
    is_soft: bool = eqx.field(static=True, default=False)  # whether `values` has their penalty
    is_pairwise: ClassVar[bool] = False

    @property
    def layout(self) -> Layout:
        return layout_of(self.cardinalities, self.factor_scopes)

    @property
    def size(self) -> int:
        return self.layout.states.size

    def _refuse(self, *_: Any) -> NoReturn:
        raise ValueError(
            "This is defined for couplings, and a FactorGraph has tables. Use Exact, Bethe, Weiss "
            "or infer."
        )

    product = raised = graph = at_means = _refuse  # type: ignore[assignment]

    def scaled(self, factor: Array) -> Self:
        return dataclasses.replace(self, values=factor * self.values)

    def softened(self, fields: Array, temperature: Any = 1) -> Self:
        # It outweighs all that a factor's units could gain from their other terms.
        slots = jnp.broadcast_to(self._ranges(), self.layout.units.shape)
        stakes = self.at_targets(self.into_targets(slots) + jnp.ptp(fields, axis=1)).sum(axis=0)
        penalties = jax.lax.stop_gradient(_SOFT * temperature + stakes)
        values = jnp.where(self.zeros, -penalties[self.layout.factors], self.values)
        return dataclasses.replace(self, values=values, is_soft=True)

    def weight(self, x: Array, axes: int) -> Array:
        chances = self._chances(x)
        total = jnp.sum(aligned(self.values, chances) * chances, axis=0)
        return jnp.where(jnp.any(aligned(self.zeros, chances) & (chances > 0), 0), -jnp.inf, total)

    def state_weight(self, columns: Array, axes: int) -> Array:
        return self._hardened(-NEVER)[self._places(_numbers(columns))].sum(axis=0)

    def obeys(self, columns: Array) -> Array:
        return ~self.zeros[self._places(_numbers(columns))].any(axis=0)

    def induced(self, columns: Array, axes: int) -> Array:
        slots = np.arange(self.layout.units.size)
        inputs = self._inputs(slots, _numbers(columns))
        return self.into_targets(inputs.reshape(*self.layout.units.shape, *inputs.shape[1:]))

    def allows(self, clamp: Clamp) -> Bool[Array, ""]:
        chances = self._chances(1.0 * (~clamp.mask | (clamp.values > 0)))
        return jnp.all(self.by_factor(jax.ops.segment_max, jnp.where(self.zeros, 0, chances)) > 0)

    def row_sums(self, fields: Array) -> Array:
        sizes = self.by_factor(jax.ops.segment_max, jnp.abs(self.softened(fields).values))
        return self.into_targets(jnp.broadcast_to(sizes, self.layout.units.shape))

    def influence(self, like: Array, x: Array) -> Array:
        is_rigid, ends = self.by_factor(jax.ops.segment_max, self.zeros), self.at_targets(x)
        strengths = jnp.where(is_rigid, 1, jnp.tanh(self._ranges() / 2) ** 2)
        return self.into_targets(strengths[None] * (ends.sum(axis=0, keepdims=True) - ends))

    def ceiling(self, like: Array, table: Table) -> Array:
        return self.by_factor(jax.ops.segment_max, self._hardened(-NEVER)).sum()

    def scopes(self, like: Array) -> Scopes:
        return self.factor_scopes

    def sides(self, table: Table) -> tuple[int, ...]:
        return self.cardinalities

    def tables(self, like: Array, table: Table, scopes: Scopes) -> Array:
        return self._hardened(-NEVER)

    def left_out(self, like: Array, scopes: Scopes) -> Any:
        return 0 if scopes == self.factor_scopes else jnp.nan

    def for_messages(self, like: Array) -> Self:
        return self

    def for_sweeps(self, like: Array) -> Self:
        return self

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        def visit(numbers: Array, block: Any) -> tuple[Array, None]:
            inputs = self._inputs(block.arcs, numbers)
            local = jax.ops.segment_sum(inputs, block.slots, len(block.units)) + biases[block.units]
            drawn = jnp.argmax(update(local, block.units), axis=1).astype(numbers.dtype)
            return numbers.at[block.units].set(drawn, mode="drop"), None

        blocks = _blocks(self.cardinalities, self.factor_scopes)
        numbers = jax.lax.scan(visit, _numbers(states), blocks)[0]
        return jax.nn.one_hot(numbers, states.shape[1], dtype=states.dtype, axis=1)

    def at_targets(self, x: Array) -> Array:
        """For each slot, its unit's entry of x; past a scope's end, zero or True."""
        return jnp.concatenate([x, jnp.full_like(x[:1], x.dtype == bool)])[self.layout.units]

    at_sources = at_targets

    def into_targets(self, slots: Array) -> Array:
        """For each unit, the sum over its slots."""
        flat = jax.lax.collapse(slots, 0, 2)
        return jax.ops.segment_sum(flat, self.layout.units.ravel(), len(self.cardinalities))

    def total(self, slots: Array) -> Array:
        return slots.sum()

    def by_factor(self, reduce: Any, entries: Array) -> Array:
        """A segment reduction over each factor's entries."""
        return reduce(entries, self.layout.factors, len(self.factor_scopes), True)

    def _ranges(self) -> Array:
        top, bottom = (self.by_factor(jax.ops.segment_max, s * self.values) for s in (1, -1))
        return top + bottom

    def _hardened(self, penalty: float) -> Array:
        return self.values if self.is_soft else jnp.where(self.zeros, -penalty, self.values)

    def _chances(self, x: Array) -> Array:
        """Each entry's probability, for independent units."""
        layout, padded = self.layout, jnp.concatenate([x, jnp.ones_like(x[:1])])
        return functools.reduce(
            jnp.multiply, padded[layout.units[:, layout.factors], layout.states]
        )

    def _places(self, numbers: Array, factors: Any = slice(None)) -> Array:
        """The entry of each of these factors that each column of states picks."""
        units, sides, strides, starts = (jnp.asarray(x)[..., factors] for x in self.layout[:4])
        states = jnp.minimum(numbers.at[units].get(mode="clip"), sides[..., None] - 1)
        return starts[:, None] + jnp.sum(strides[..., None] * states, axis=0, dtype=jnp.int32)

    def _inputs(self, slots: Any, numbers: Array) -> Float[Array, "slots q chains"]:
        """What each of these slots' factors gives to each state of its unit."""
        unit, side, stride = (jnp.asarray(x).ravel()[slots][:, None] for x in self.layout[:3])
        own = jnp.minimum(numbers.at[unit[:, 0]].get(mode="clip"), side - 1)
        first = self._places(numbers, slots % max(len(self.factor_scopes), 1)) - stride * own
        steps = stride * jnp.minimum(np.arange(max(self.cardinalities))[None], side - 1)
        return self._hardened(_HARD)[first[:, None] + steps[..., None]]


def _numbers(columns: Array) -> Array:
    return jnp.argmax(columns, axis=1).astype(jnp.int32)


@functools.lru_cache(16)
def _blocks(cardinalities: tuple[int, ...], scopes: Scopes) -> Any:
    pairs = np.array([pair for x in scopes for pair in itertools.combinations(x, 2)], int)
    units, n = layout_of(cardinalities, scopes).units.ravel(), len(cardinalities)
    blocks = plan_blocks(pairs.reshape(-1, 2), n, units[units < n])
    return blocks._replace(arcs=np.flatnonzero(units < n)[blocks.arcs])
