"""The operator that stores couplings as a list of edges."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._support.arrays import (
    aligned,
    as_indices,
    cast,
    concrete,
    fixed_noise,
    float_dtype,
    unchecked,
    with_members,
)
from .._support.checks import check_count
from ..units._base import Update
from ..units._table import StateTable
from ._base import AbstractOperator, as_operand, check_dense_size, check_size
from ._colouring import Blocks, plan_blocks
from ._couplings import MAX_TERMS, Scopes
from ._dense import Dense
from ._graph import AbstractGraph
from ._groups import Groups

EDGES = Groups(2, "edges", "couplings")
# A sweep is faster with a dense matrix once the mean degree reaches both _CROWDED and n / _GATHER.
# A gather along one directed edge costs about as much as _GATHER entries of the matrix.
_CROWDED, _GATHER = 16, 12


class Sparse(AbstractGraph, AbstractOperator):
    """Couplings on the edges of a graph, stored in O(edges) memory.

    The edges are an integer array, so use `equinox.filter_grad` to differentiate with respect to
    the whole operator.

    Args:
        edges: The two units of each edge, numbered from 0, of shape `(E, 2)`. Each pair appears
            once, in either order.
        couplings: The coupling of each edge, of shape `(E,)`, or one number for all edges. For
            vector units it can have shape `(E, q, q)`, with a block for each edge. The rows of a
            block belong to the first unit of its edge.
        n: The number of units.
    """

    edges: Int[Array, "E 2"]
    couplings: Float[Array, " E *q_q"]
    n: int = eqx.field(static=True)
    # `for_sweeps` caches the colouring here, and `for_loops` the target of each directed edge.
    _blocks: Blocks | None = eqx.field(default=None, init=False, kw_only=True, repr=False)
    _targets: Array | None = eqx.field(default=None, init=False, kw_only=True, repr=False)

    def __init__(self, edges: ArrayLike, couplings: ArrayLike, n: int) -> None:
        self.n = check_count(n, "n")
        pairs, weights = EDGES.read(edges, couplings, blocks=True)
        EDGES.check_values(pairs, weights, self.n)
        self.edges, self._blocks, self._targets = as_indices(pairs), None, None
        self.couplings = EDGES.unless_repeated(self.edges, cast(weights, float_dtype(couplings)))

    @staticmethod
    def of_pairs(edges: Any, couplings: Any, like: Array) -> "Sparse":
        """Build the operator from the result of an operator's `pairs` method."""
        pairs, weights = EDGES.read(edges, couplings, blocks=True)
        pairs = as_indices(pairs)
        weights = EDGES.unless_repeated(pairs, jnp.asarray(weights, like.dtype))
        return unchecked(Sparse, pairs, weights, len(like))

    def apply(self, x: ArrayLike, power: int = 1) -> Array:
        """Return `(W**power) @ x`, where `power` is applied to each coupling separately.

        `x` has the units on its first axis, and may have any further axes.
        """
        return Sparse.multiply(self, as_operand(self, x), power)

    def multiply(self, x: Array, power: int = 1) -> Array:
        per_edge = self.edge_couplings() if power == 1 else self.edge_couplings() ** power
        return self.into_targets(self._inputs(per_edge, self.at_sources(x)))

    def multiply_row(self, unit: Array, x: Array) -> Array:
        terms = self._inputs(self.edge_couplings(), self.at_sources(x))
        incoming = aligned(self.reversed(self.edges.T) == unit, terms)
        return jnp.sum(jnp.where(incoming, terms, 0), axis=(0, 1))

    def raised(self, power: int) -> Self:
        return self if power == 1 else self.with_couplings(self.couplings**power)

    def scaled(self, factor: Array) -> Self:
        return self.with_couplings(factor * self.couplings)

    @property
    def block_shape(self) -> tuple[int, ...]:
        return self.couplings.shape[2:]

    @property
    def stored_couplings(self) -> Array:
        return self.couplings

    @property
    def couples_all_pairs(self) -> bool:
        return False

    def product_cost(self, n: int) -> int:
        return self.couplings.size

    def check_shape(self, shape: tuple[int, ...]) -> None:
        EDGES.check_shapes(self.edges, self.couplings, blocks=True)
        check_size(self, self.n, shape)

    def check_values(self) -> None:
        EDGES.check_values(self.edges, self.couplings, self.n)

    def are_valid(self, like: Array) -> Bool[Array, ""]:
        return EDGES.are_valid(self.edges, self.couplings, self.n)

    def for_loops(self) -> Self:
        return with_members(self, _targets=self._edge_targets())

    def for_sweeps(self, like: Array) -> AbstractOperator:
        edges = concrete(self.edges)
        if edges is None or not edges.size:
            return self
        EDGES.check_values(edges, self.couplings, self.n)
        if edges.size >= self.n * max(_CROWDED, self.n / _GATHER) and not self.block_shape:
            return Dense.of_matrix(self.as_matrix(like))
        return with_members(self, _blocks=plan_blocks(edges, self.n))

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        if self._blocks is None:
            return self._sweep_unplanned(biases, states, update)
        weights = jax.lax.collapse(self.edge_couplings(), 0, 2)

        def visit(states: Array, block: Blocks) -> tuple[Array, None]:
            inputs = self._inputs(weights[block.per_edge][None], states[block.sources][None])[0]
            local = jax.ops.segment_sum(inputs, block.slots, len(block.units)) + biases[block.units]
            return states.at[block.units].set(update(local, block.units), mode="drop"), None

        return jax.lax.scan(visit, states, self._blocks)[0]

    # The methods of `AbstractGraph`. An array over the directed edges has shape (2, edges). Row 0
    # runs from the first unit of each edge to the second, and row 1 runs the other way.

    def edge_couplings(self) -> Array:
        if self.block_shape:
            return jnp.stack([self.couplings.mT, self.couplings])
        return jnp.broadcast_to(self.couplings, (2, len(self.couplings)))

    def at_sources(self, x: Array) -> Array:
        return x.at[self.edges.T].get(mode="clip", wrap_negative_indices=False)

    def into_targets(self, per_edge: Array) -> Array:
        sums = jnp.zeros_like(per_edge, shape=(self.n, *per_edge.shape[2:]))
        # With a flat array of indices, XLA does not have to transpose the edges at each use.
        targets, flat = self._edge_targets(), jax.lax.collapse(per_edge, 0, 2)
        return sums.at[targets].add(flat, wrap_negative_indices=False)

    def reversed(self, per_edge: Array) -> Array:
        return per_edge[::-1]

    def by_pair(self, per_edge: Array) -> Array:
        return per_edge[1]

    def matrix_of(self, per_edge: Array) -> Array:
        check_dense_size(shape := (self.n, self.n, *per_edge.shape[2:]), per_edge.dtype)
        matrix = jnp.zeros(shape, per_edge.dtype).at[self.edges.T[::-1], self.edges.T].add(per_edge)
        return matrix.swapaxes(1, 2) if matrix.ndim == 4 else matrix

    def edge_list(self) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.edges), np.asarray(self.couplings)

    # The methods of `Tables`, for variable elimination.

    def term_scopes(self, like: Array) -> Scopes | None:
        """Return the edges, or None if they are traced or too many."""
        if len(self.edges) > MAX_TERMS * self.n or (edges := concrete(self.edges)) is None:
            return None
        EDGES.check_values(edges, self.couplings, self.n)
        return tuple(map(tuple, edges.tolist()))

    def log_tables(self, like: Array, table: StateTable, scopes: Scopes) -> Array:
        """Return the log-weight table of each edge, flattened and concatenated."""
        if len(scopes) != len(self.edges):
            raise ValueError(
                "This Exact was prepared for other edges. Call Exact.for_graph on this model."
            )
        return self.by_pair(self.edge_tables(table)).ravel()

    def left_out(self, like: Array, scopes: Scopes) -> Array:
        """Return zero if the scopes are these edges, and otherwise NaN."""
        same = jnp.array_equal(self.edges, np.array(scopes, np.int32).reshape(-1, 2))
        return jnp.where(same, jnp.zeros((), like.dtype), jnp.nan)

    def _edge_targets(self) -> Array:
        return self.reversed(self.edges.T).ravel() if self._targets is None else self._targets

    def _inputs(self, per_edge: Array, sources: Array) -> Array:
        if not self.block_shape:
            return aligned(per_edge, sources) * sources
        return jnp.sum(aligned(per_edge, sources[:, :, None]) * sources[:, :, None], axis=3)

    def _sweep_unplanned(self, biases: Array, states: Array, update: Update) -> Array:
        """Sweep without a precomputed colouring, in rounds that each cost O(edges).

        The units have a fixed random ranking. A unit is updated once all its neighbours of higher
        rank have been updated.
        """
        units = jnp.arange(self.n)
        ranks = self.at_sources(jnp.argsort(fixed_noise(jnp.zeros(self.n))))
        outranks = ranks > self.reversed(ranks)

        def advance(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            states, waiting = carry
            blocked = self.into_targets((outranks & self.at_sources(waiting)).astype(jnp.int32)) > 0
            moved = update(self.multiply(states) + biases, units)
            return jnp.where(aligned(waiting & ~blocked, moved), moved, states), waiting & blocked

        return jax.lax.while_loop(lambda carry: carry[1].any(), advance, (states, units >= 0))[0]
