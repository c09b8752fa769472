"""Couplings on the edges of a graph."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from .._support.arrays import aligned, concrete, fixed_noise
from .._support.memory import check_device_memory
from ..units._states import Update
from ..units._table import Table
from ._colouring import Blocks, plan_blocks
from ._dense_links import DenseLinks
from ._groups import Groups
from ._links import MAX_TERMS, Graph, Scopes

EDGES = Groups(2, "edges", "couplings")
# From so many neighbours, a sweep is quicker by a matrix, while an arc costs so many entries.
_CROWDED, _GATHER = 16, 25


class SparseLinks(Graph):
    """The arcs are (2, edges): first those from an edge's first unit."""

    edges: Int[Array, "E 2"]
    couplings: Array
    n: int = eqx.field(static=True)
    blocks: Blocks | None = None  # the plan of a sweep
    targets: Int[Array, " arcs"] | None = None  # of the arcs, once they are listed for a loop

    @property
    def has_blocks(self) -> bool:
        return self.couplings.ndim == 3

    def product(self, x: Array) -> Array:
        return self.into_targets(self._inputs(self.arcs(), self.at_sources(x)))

    def row_product(self, unit: Array, x: Array) -> Array:
        terms = self._inputs(self.arcs(), self.at_sources(x))
        own = aligned(self.reversed(self.edges.T) == unit, terms)
        return jnp.sum(jnp.where(own, terms, 0), axis=(0, 1))

    def valid_units(self, fields: Array) -> Bool[Array, ""]:
        return EDGES.are_valid(self.edges, self.couplings, self.n)

    def scopes(self, like: Array) -> Scopes | None:
        if len(self.edges) > MAX_TERMS * self.n or (edges := concrete(self.edges)) is None:
            return None
        EDGES.check_values(edges, self.couplings, self.n)
        return tuple(map(tuple, edges.tolist()))

    def tables(self, like: Array, table: Table, scopes: Scopes) -> Array:
        if len(scopes) != len(self.edges):
            raise ValueError("This Exact was planned for other edges. Call Exact.for_graph again.")
        return self.by_pair(self.arc_tables(table)).ravel()

    def left_out(self, like: Array, scopes: Scopes) -> Array:
        same = jnp.array_equal(self.edges, np.array(scopes, np.int32).reshape(-1, 2))
        return jnp.where(same, jnp.zeros((), like.dtype), jnp.nan)

    def for_sweeps(self, like: Array) -> Graph:
        edges = concrete(self.edges)
        if edges is None or not edges.size:
            return self
        EDGES.check_values(edges, self.couplings, self.n)
        if edges.size >= self.n * max(_CROWDED, self.n / _GATHER) and not self.has_blocks:
            return DenseLinks(self.matrix(like))
        return dataclasses.replace(self, blocks=plan_blocks(edges, self.n))

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        if self.blocks is None:
            return self._sweep_unplanned(biases, states, update)
        weights = jax.lax.collapse(self.arcs(), 0, 2)

        def visit(states: Array, block: Blocks) -> tuple[Array, None]:
            inputs = self._inputs(weights[block.arcs][None], states[block.sources][None])[0]
            local = jax.ops.segment_sum(inputs, block.slots, len(block.units)) + biases[block.units]
            return states.at[block.units].set(update(local, block.units), mode="drop"), None

        return jax.lax.scan(visit, states, self.blocks)[0]

    def arcs(self) -> Array:
        if self.has_blocks:
            return jnp.stack([self.couplings.mT, self.couplings])
        return jnp.broadcast_to(self.couplings, (2, len(self.couplings)))

    def at_sources(self, x: Array) -> Array:
        return x.at[self.edges.T].get(mode="clip", wrap_negative_indices=False)

    def into_targets(self, arcs: Array) -> Array:
        sums = jnp.zeros_like(arcs, shape=(self.n, *arcs.shape[2:]))
        # In one dimension, XLA need not transpose the arcs at each use.
        targets, flat = self.for_loops().targets, jax.lax.collapse(arcs, 0, 2)
        return sums.at[targets].add(flat, wrap_negative_indices=False)

    def for_loops(self) -> "SparseLinks":
        if self.targets is not None:
            return self
        return dataclasses.replace(self, targets=self.reversed(self.edges.T).ravel())

    def reversed(self, arcs: Array) -> Array:
        return arcs[::-1]

    def by_pair(self, arcs: Array) -> Array:
        return arcs[1]

    def as_matrix(self, arcs: Array) -> Array:
        check_dense_size(shape := (self.n, self.n, *arcs.shape[2:]), arcs.dtype)
        matrix = jnp.zeros(shape, arcs.dtype).at[self.edges.T[::-1], self.edges.T].add(arcs)
        return matrix.swapaxes(1, 2) if matrix.ndim == 4 else matrix

    def edge_list(self) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.edges), np.asarray(self.couplings)

    def _inputs(self, arcs: Array, sources: Array) -> Array:
        if not self.has_blocks:
            return aligned(arcs, sources) * sources
        return jnp.sum(aligned(arcs, sources[:, :, None]) * sources[:, :, None], axis=3)

    def _sweep_unplanned(self, biases: Array, states: Array, update: Update) -> Array:
        """In rounds of O(edges): a unit moves once no neighbour of a higher rank is waiting."""
        units = jnp.arange(self.n)
        ranks = self.at_sources(jnp.argsort(fixed_noise(jnp.zeros(self.n))))
        outranks = ranks > self.reversed(ranks)

        def advance(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            states, waiting = carry
            blocked = self.into_targets((outranks & self.at_sources(waiting)).astype(jnp.int32)) > 0
            moved = update(self.product(states) + biases, units)
            return jnp.where(aligned(waiting & ~blocked, moved), moved, states), waiting & blocked

        return jax.lax.while_loop(lambda carry: carry[1].any(), advance, (states, units >= 0))[0]


def check_dense_size(shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse to form a matrix of all pairs that would not fit."""
    check_device_memory(
        3.0 * np.prod(shape, dtype=float) * dtype.itemsize,
        f"A dense matrix for {shape[0]:,} units",
        "Keep to Weiss, TAP and response, which need only products. Bethe and the sampler need "
        "no matrix if the operator has edges, or the extra `pairs`.",
    )
