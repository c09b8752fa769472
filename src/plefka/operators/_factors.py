"""The factors of a factor graph: tables of log-weights over any number of categorical units."""

import dataclasses
import functools
import itertools
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._support.arrays import aligned, concrete
from ..units._base import Update
from ..units._clamp import NEVER, Clamp
from ..units._table import StateTable
from ._colouring import plan_blocks
from ._couplings import AbstractCouplings, Scopes

_HARD = 1e6  # The penalty that replaces a log-weight of -inf in a sweep.
_SOFT = 40  # The margin of a softened penalty, in units of T. A weight of e⁻⁴⁰ is negligible.


class FactorLayout(NamedTuple):
    """The index arrays that locate each factor in the flattened, concatenated tables.

    A *slot* is one position in a factor's scope. Scopes are padded to equal length with a dummy
    unit, which has index n and one state.
    """

    units: np.ndarray  # The unit in each slot. This and the next two have shape (slots, factors).
    sides: np.ndarray  # The number of states of that unit.
    strides: np.ndarray
    starts: np.ndarray  # The index of each factor's first entry.
    factors: np.ndarray  # The factor that each entry belongs to.
    states: np.ndarray  # The state of each slot at each entry, of shape (slots, entries).


@functools.lru_cache(16)
def layout_of(cardinalities: tuple[int, ...], scopes: Scopes) -> FactorLayout:
    """Compute the layout of these factors, in NumPy."""
    n, arity = len(cardinalities), max([1, *map(len, scopes)])
    units = np.array([[*x, *[n] * (arity - len(x))] for x in scopes], int).reshape(-1, arity).T
    sides = np.take([*cardinalities, 1], units)
    ends = np.cumprod(sides[::-1], axis=0)[::-1]
    starts, factors = np.cumsum(ends[0]) - ends[0], np.repeat(np.arange(len(scopes)), ends[0])
    strides = ends // sides
    states = (np.arange(len(factors)) - starts[factors]) // strides[:, factors] % sides[:, factors]
    return FactorLayout(
        *(x.astype(np.int32) for x in (units, sides, strides, starts, factors, states))
    )


class Factors(AbstractCouplings):
    """The tables of log-weights of a factor graph, flattened and concatenated.

    A *zero* is an entry of weight zero, which forbids its combination of states. For message
    passing, this class has the methods of `AbstractGraph`, with slots (see `FactorLayout`) in place
    of directed edges.
    """

    tables: Float[Array, " entries"]  # A zero is stored as NEVER, until `softened` replaces it.
    cardinalities: tuple[int, ...] = eqx.field(static=True)
    scopes: Scopes = eqx.field(static=True)
    penalised: Bool[Array, " entries"] | None = None  # The mask of the zeros, once softened.
    beyond_pairs: ClassVar[tuple[str, str]] = (
        "this model is a factor graph",
        "Exact, Bethe, Weiss or infer",
    )

    @property
    def factor_scopes(self) -> Scopes:
        """The scopes, or the scope of one constant dummy factor if there are no factors.

        The dummy is needed because a gather from an empty array fails.
        """
        return self.scopes or ((0,),)

    @property
    def zeros(self) -> Bool[Array, " entries"]:
        """A mask of the entries that have zero weight."""
        return self._entries() <= NEVER / 2 if self.penalised is None else self.penalised

    @property
    def values(self) -> Float[Array, " entries"]:
        """The entries, made finite: a zero becomes its penalty if softened, and otherwise 0."""
        return jnp.where(self.zeros, 0, self._entries()) if self.penalised is None else self.tables

    @property
    def layout(self) -> FactorLayout:
        return layout_of(self.cardinalities, self.factor_scopes)

    def product_cost(self, n: int) -> int:
        return self.layout.states.size

    def scaled(self, factor: Array) -> Self:
        return self._with_values(factor * self.values)

    def absolute(self) -> Self:
        return self._with_values(jnp.abs(self.values))

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if shape != (len(self.cardinalities), max(self.cardinalities)):
            raise ValueError(
                f"fields has shape {shape}, which does not match the cardinalities. Use jax.vmap "
                "for a batch."
            )

    def check_values(self) -> None:
        check_entries(self.tables, "tables")

    def softened(self, fields: Array, temperature: Any = 1) -> Self:
        # Each penalty exceeds the most that the factor's units could gain from their other terms.
        slots = jnp.broadcast_to(self._ranges(), self.layout.units.shape)
        stakes = self.at_targets(self.into_targets(slots) + jnp.ptp(fields, axis=1)).sum(axis=0)
        penalties = jax.lax.stop_gradient(_SOFT * temperature + stakes)
        values = jnp.where(self.zeros, -penalties[self.layout.factors], self.values)
        return dataclasses.replace(self, tables=values, penalised=self.zeros)

    def mean_log_weight(self, x: Array, axes: int) -> Array:
        chances = self._chances(x)
        total = jnp.sum(aligned(self.values, chances) * chances, axis=0)
        return jnp.where(jnp.any(aligned(self.zeros, chances) & (chances > 0), 0), -jnp.inf, total)

    def state_log_weight(self, columns: Array, axes: int) -> Array:
        return self._hardened(-NEVER)[self._places(_numbers(columns))].sum(axis=0)

    def obeys(self, columns: Array) -> Array:
        return ~self.zeros[self._places(_numbers(columns))].any(axis=0)

    def induced_fields(self, columns: Array, axes: int) -> Array:
        slots = np.arange(self.layout.units.size)
        inputs = self._inputs(slots, _numbers(columns))
        return self.into_targets(inputs.reshape(*self.layout.units.shape, *inputs.shape[1:]))

    def allows(self, clamp: Clamp) -> Bool[Array, ""]:
        chances = self._chances(1.0 * (~clamp.mask | (clamp.values > 0)))
        return jnp.all(self.by_factor(jax.ops.segment_max, jnp.where(self.zeros, 0, chances)) > 0)

    def row_sums(self, like: Array) -> Array:
        sizes = self.by_factor(jax.ops.segment_max, jnp.abs(self.softened(like).values))
        return self.into_targets(jnp.broadcast_to(sizes, self.layout.units.shape))

    def influence(self, like: Array, x: Array) -> Array:
        is_rigid, ends = self.by_factor(jax.ops.segment_max, self.zeros), self.at_targets(x)
        strengths = jnp.where(is_rigid, 1, jnp.tanh(self._ranges() / 2) ** 2)
        return self.into_targets(strengths[None] * (ends.sum(axis=0, keepdims=True) - ends))

    def highest_log_weight(self, like: Array, table: StateTable) -> Array:
        return self.by_factor(jax.ops.segment_max, self._hardened(-NEVER)).sum()

    def state_counts(self, table: StateTable) -> tuple[int, ...]:
        return self.cardinalities

    def as_tables(self, like: Array) -> Self:
        return self

    def term_scopes(self, like: Array) -> Scopes:
        return self.factor_scopes

    def log_tables(self, like: Array, table: StateTable, scopes: Scopes) -> Array:
        return self._hardened(-NEVER)

    def left_out(self, like: Array, scopes: Scopes) -> Any:
        return 0 if scopes == self.factor_scopes else jnp.nan

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        def visit(numbers: Array, block: Any) -> tuple[Array, None]:
            inputs = self._inputs(block.per_edge, numbers)
            local = jax.ops.segment_sum(inputs, block.slots, len(block.units)) + biases[block.units]
            drawn = jnp.argmax(update(local, block.units), axis=1).astype(numbers.dtype)
            return numbers.at[block.units].set(drawn, mode="drop"), None

        blocks = _blocks(self.cardinalities, self.factor_scopes)
        numbers = jax.lax.scan(visit, _numbers(states), blocks)[0]
        return jax.nn.one_hot(numbers, states.shape[1], dtype=states.dtype, axis=1)

    def at_targets(self, x: Array) -> Array:
        """Return for each slot its unit's entry of `x`. Padding slots get zero, or True."""
        return jnp.concatenate([x, jnp.full_like(x[:1], x.dtype == bool)])[self.layout.units]

    at_sources = at_targets

    def into_targets(self, slots: Array) -> Array:
        """Return for each unit the sum over its slots."""
        flat = jax.lax.collapse(slots, 0, 2)
        return jax.ops.segment_sum(flat, self.layout.units.ravel(), len(self.cardinalities))

    def total(self, slots: Array) -> Array:
        return slots.sum()

    def by_factor(self, reduce: Any, entries: Array) -> Array:
        """Apply a segment reduction, such as `segment_max`, to each factor's entries."""
        return reduce(entries, self.layout.factors, len(self.factor_scopes), True)

    def _ranges(self) -> Array:
        top, bottom = (self.by_factor(jax.ops.segment_max, s * self.values) for s in (1, -1))
        return top + bottom

    def _hardened(self, penalty: float) -> Array:
        """Return the entries with log-weight `-penalty` at the zeros, unless already softened."""
        if self.penalised is not None:
            return self.tables
        return jnp.where(self.zeros, -penalty, self._entries())

    def _entries(self) -> Array:
        is_empty = not self.tables.size
        return jnp.zeros(self.cardinalities[0], self.tables.dtype) if is_empty else self.tables

    def _with_values(self, values: Array) -> Self:
        tables = jnp.where(self.zeros, NEVER, values) if self.penalised is None else values
        return dataclasses.replace(self, tables=tables)

    def _chances(self, x: Array) -> Array:
        """Return the probability of each entry, for independent units with means `x`."""
        layout, padded = self.layout, jnp.concatenate([x, jnp.ones_like(x[:1])])
        return functools.reduce(
            jnp.multiply, padded[layout.units[:, layout.factors], layout.states]
        )

    def _places(self, numbers: Array, factors: Any = slice(None)) -> Array:
        """Return the index of the entry that each column of states selects in each factor."""
        units, sides, strides, starts = (jnp.asarray(x)[..., factors] for x in self.layout[:4])
        states = jnp.minimum(numbers.at[units].get(mode="clip"), sides[..., None] - 1)
        return starts[:, None] + jnp.sum(strides[..., None] * states, axis=0, dtype=jnp.int32)

    def _inputs(self, slots: Any, numbers: Array) -> Float[Array, "slots q chains"]:
        """Return the log-weight that each slot's factor gives to each state of the slot's unit."""
        unit, side, stride = (jnp.asarray(x).ravel()[slots][:, None] for x in self.layout[:3])
        state = jnp.minimum(numbers.at[unit[:, 0]].get(mode="clip"), side - 1)
        first = self._places(numbers, slots % max(len(self.factor_scopes), 1)) - stride * state
        steps = stride * jnp.minimum(np.arange(max(self.cardinalities))[None], side - 1)
        return self._hardened(_HARD)[first[:, None] + steps[..., None]]


def check_entries(table: Any, name: str) -> None:
    """Raise an error if a concrete table of log-weights contains NaN or +inf."""
    if (known := concrete(table)) is not None and not np.all(known < np.inf):
        raise ValueError(
            f"{name} contains NaN or +inf. Pass log-weights, with -inf for a weight of zero."
        )


def _numbers(columns: Array) -> Array:
    return jnp.argmax(columns, axis=1).astype(jnp.int32)


@functools.lru_cache(16)
def _blocks(cardinalities: tuple[int, ...], scopes: Scopes) -> Any:
    pairs = np.array([pair for x in scopes for pair in itertools.combinations(x, 2)], int)
    units, n = layout_of(cardinalities, scopes).units.ravel(), len(cardinalities)
    blocks = plan_blocks(pairs.reshape(-1, 2), n, units[units < n])
    return blocks._replace(per_edge=np.flatnonzero(units < n)[blocks.per_edge])
