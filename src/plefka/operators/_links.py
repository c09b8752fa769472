"""The couplings, as the algorithms use them."""

import abc
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._support.arrays import aligned, fixed_noise
from ..units._clamp import Clamp
from ..units._states import Update
from ..units._table import Table

Scopes = tuple[tuple[int, ...], ...]  # the units of each term of the log-weight
MAX_TERMS = 40  # for each unit; a denser graph is too wide to eliminate


class Links(eqx.Module):
    """An operator bound to its units. Arrays have the means' shape, and then any further axes."""

    is_pairwise: ClassVar[bool] = True
    is_directed: ClassVar[bool] = False  # whether Z is 1, and data is of the last units
    stores_zeros: ClassVar[bool] = False  # whether its `scopes` leave out couplings that could move

    @property
    def has_blocks(self) -> bool:
        """Whether each pair has a block, rather than one number that multiplies sᵢ·sⱼ."""
        return False

    @property
    def layers(self) -> tuple[Array, ...]:
        """If units are coupled only to the next layer and the last, the matrices between them."""
        return ()

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """About how many multiplications a product takes."""

    @abc.abstractmethod
    def product(self, x: Array) -> Array:
        """W @ x."""

    @abc.abstractmethod
    def raised(self, power: int) -> "Links":
        """With each pair's coupling raised to a power."""

    def for_loops(self) -> "Links":
        """Return the same couplings, with whatever each product would otherwise compute again."""
        return self

    @abc.abstractmethod
    def scaled(self, factor: Array) -> "Links":
        """With every coupling multiplied by a factor."""

    @abc.abstractmethod
    def graph(self, like: Array) -> "Graph":
        """The same couplings, pair by pair, in the dtype of `like`."""

    def matrix(self, like: Array) -> Array:
        """W itself."""
        return self.graph(like).matrix(like)

    def weight(self, x: Array, axes: int) -> Array:
        """The mean log-weight of independent units, whose means are on so many first axes of x."""
        return jnp.sum(x * self.product(x), axis=range(axes)) / 2

    def estimated_weight(self, means: Array) -> Array:
        """The same for one set of means. Where `weight` has to be a bound, this comes nearer."""
        return self.weight(means, means.ndim)

    def state_weight(self, columns: Array, axes: int) -> Array:
        """The same for columns of states, which may be quicker. NEVER stands for -inf."""
        return self.weight(columns, axes)

    def induced(self, columns: Array, axes: int) -> Array:
        """For columns of states, the field at each unit from the others."""
        return jax.grad(lambda x: self.weight(x, axes).sum())(columns)

    def influence(self, like: Array, x: Array) -> Array:
        """About tanh²(W) @ x, for a number at each unit."""
        return self.graph(like).influence(like, x)

    def row_product(self, unit: Array, x: Array) -> Array:
        """(W @ x)[unit]."""
        return self.product(x)[unit]

    def at_means(self, means: Array) -> "Links":
        """The pair couplings that act between the fluctuations about these means."""
        return self

    def variance_beyond_pairs(self, means: Array) -> Any:
        """What terms of more than two units add to the variance of the log-weight."""
        return 0

    def row_weights(self, fields: Array) -> Array:
        """Weights near 1, random so that no structure of the couplings cancels them."""
        return 1 + fixed_noise(fields if self.has_blocks or fields.ndim == 1 else fields[:, 0]) / 4

    def row_sums(self, fields: Array) -> Array:
        return self.product(self.row_weights(fields))

    def valid_units(self, fields: Array) -> Bool[Array, " n"]:
        """What the operator's checks test, as flags that can be traced."""
        return jnp.isfinite(self.row_sums(fields))

    # Only tables can forbid a combination of states.

    def allows(self, clamp: Clamp) -> Any:
        """False if some term alone shows that no state obeys the clamp."""
        return True

    def obeys(self, columns: Array) -> Any:
        """For each column of states, whether it is allowed, softened or not."""
        return True

    def softened(self, fields: Array, temperature: Any = 1) -> "Links":
        """With a finite penalty for what is forbidden, so that hot chains can pass through it."""
        return self

    # As tables, for units with a list of states.

    def scopes(self, like: Array) -> Scopes | None:
        """On the host; None if they are traced, or too many."""
        return self.graph(like).scopes(like)

    def sides(self, table: Table) -> tuple[int, ...]:
        """How many states of each unit the tables have."""
        n, k = table.log_weights.shape
        return (k,) * n

    def tables(self, like: Array, table: Table, scopes: Scopes) -> Array:
        """Those of these scopes, flattened one after another."""
        return self.graph(like).tables(like, table, scopes)

    def left_out(self, like: Array, scopes: Scopes) -> Any:
        """Zero, or NaN if these scopes miss a term. So are its derivatives."""
        return self.graph(like).left_out(like, scopes)

    def ceiling(self, like: Array, table: Table) -> Array:
        """The sum of each term's highest value."""
        return self.graph(like).ceiling(like, table)

    def for_messages(self, like: Array) -> "Links":
        """Links that belief propagation runs on."""
        return self.graph(like)

    def for_sweeps(self, like: Array) -> "Links":
        """Links that have `sweep`. Call it outside `jit`, to plan with whatever is concrete."""
        return self.graph(like).for_sweeps(like)

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        """Update each unit of many chains once, from its bias plus the field of the others."""
        raise NotImplementedError


class Graph(Links):
    """Couplings that are stored for each pair.

    An arc is a pair in one direction, from its source to its target. An array over the arcs has two
    axes for them, and may hold pairs whose coupling is zero. A block has the target's axis first.
    """

    couplings: eqx.AbstractVar[Array]
    entries_a_pair: ClassVar[int] = 1  # in `couplings`

    @property
    def size(self) -> int:
        return self.couplings.size

    def raised(self, power: int) -> Self:
        return self if power == 1 else self.with_couplings(self.couplings**power)

    def scaled(self, factor: Array) -> Self:
        return self.with_couplings(factor * self.couplings)

    def graph(self, like: Array) -> Self:
        return self

    def with_couplings(self, couplings: Array) -> Self:
        return eqx.tree_at(lambda graph: graph.couplings, self, couplings)

    def with_arcs(self, arcs: Array) -> Self:
        """With these couplings, which must be symmetric."""
        return self.with_couplings(self.like_couplings(arcs))

    def at_targets(self, x: Array) -> Array:
        """For each arc, its target's entry of x."""
        return self.reversed(self.at_sources(x))

    def total(self, arcs: Array) -> Array:
        """The sum over all arcs."""
        return arcs.sum()

    def arc_tables(self, table: Table) -> Array:
        """For each arc, the log-weight of each state of its target and each of its source."""
        arcs, (n, k) = self.arcs(), table.log_weights.shape
        if table.states is None and self.has_blocks:
            return arcs
        if table.states is None:
            return arcs[..., None, None] * jnp.eye(k, dtype=arcs.dtype)[None, None]
        states = table.states.reshape(n, k, -1)
        targets, sources = self.at_targets(states), self.at_sources(states)
        if self.has_blocks:
            return jnp.einsum("uvad,uvde,uvbe->uvab", targets, arcs, sources, precision="highest")
        return arcs[..., None, None] * jnp.sum(targets[:, :, :, None] * sources[:, :, None], axis=4)

    def ceiling(self, like: Array, table: Table) -> Array:
        return self.arc_tables(table).max(axis=(2, 3)).sum() / 2

    def influence(self, like: Array, x: Array) -> Array:
        sizes = jnp.ptp(self.arcs(), axis=(2, 3)) / 2 if self.has_blocks else jnp.abs(self.arcs())
        return self.into_targets(jnp.tanh(sizes) ** 2 * self.at_sources(x))

    def without(self, units: Bool[Array, " n"]) -> Self:
        """With the couplings of these units set to zero."""
        cut, arcs = self.at_sources(units) | self.at_targets(units), self.arcs()
        return self.with_arcs(jnp.where(aligned(cut, arcs), 0, arcs))

    @abc.abstractmethod
    def arcs(self) -> Array:
        """The coupling of each arc."""

    @abc.abstractmethod
    def at_sources(self, x: Array) -> Array:
        """For each arc, its source's entry of x."""

    @abc.abstractmethod
    def into_targets(self, arcs: Array) -> Array:
        """For each unit, the sum over the arcs that end there."""

    @abc.abstractmethod
    def reversed(self, arcs: Array) -> Array:
        """For each arc, the entry of the opposite one."""

    @abc.abstractmethod
    def by_pair(self, arcs: Array) -> Array:
        """For each pair (i, j) that `couplings` lists, the entry of the arc from j to i."""

    def like_couplings(self, arcs: Array) -> Array:
        """The same, with a block's axes where `couplings` has them."""
        return self.by_pair(arcs)

    @abc.abstractmethod
    def as_matrix(self, arcs: Array) -> Array:
        """The arcs as a matrix, with a row for each target."""

    def matrix(self, like: Array) -> Array:
        return self.as_matrix(self.arcs())

    @abc.abstractmethod
    def edge_list(self) -> tuple[np.ndarray, np.ndarray]:
        """On the host: each coupled pair once as a row, and its coupling."""


def unit_by_unit(states: Array, local_field: Any, update: Update) -> Array:
    """A sweep in index order. `local_field(unit, states)` keeps a first axis of one."""

    def visit(unit: Array, states: Array) -> Array:
        new = update(local_field(unit, states), unit[None])
        return jax.lax.dynamic_update_slice_in_dim(states, new, unit, 0)

    return jax.lax.fori_loop(np.uint32(0), np.uint32(len(states)), visit, states)
