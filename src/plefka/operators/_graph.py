"""The operations on directed edges that message passing needs from an operator."""

import abc
from typing import ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._support.arrays import aligned
from ..units._table import StateTable


class AbstractGraph(eqx.Module):
    """A mixin for operators that provides gathers and sums over the directed edges of a graph.

    A directed edge runs from a source unit to a target unit, so each coupled pair has two. In an
    array over the directed edges (`per_edge`), the first two axes index the edges. Such an array
    may include pairs whose coupling is zero. In a block of couplings, the target's axis comes
    first.
    """

    couplings: eqx.AbstractVar[Array]
    entries_a_pair: ClassVar[int] = 1  # The number of times that `couplings` stores each pair.

    @abc.abstractmethod
    def edge_couplings(self) -> Array:
        """Return the coupling of each directed edge."""

    @abc.abstractmethod
    def at_sources(self, x: Array) -> Array:
        """Return for each directed edge the entry of `x` at its source."""

    @abc.abstractmethod
    def into_targets(self, per_edge: Array) -> Array:
        """Return for each unit the sum of `per_edge` over its incoming directed edges."""

    @abc.abstractmethod
    def reversed(self, per_edge: Array) -> Array:
        """Return for each directed edge the entry of the edge in the opposite direction."""

    @abc.abstractmethod
    def by_pair(self, per_edge: Array) -> Array:
        """Return the entry of the directed edge from j to i, for each stored pair (i, j)."""

    @abc.abstractmethod
    def matrix_of(self, per_edge: Array) -> Array:
        """Convert an array over the directed edges to a matrix, with a row for each target."""

    @abc.abstractmethod
    def edge_list(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the coupled pairs, one per row, and their couplings, as NumPy arrays."""

    def at_targets(self, x: Array) -> Array:
        """Return for each directed edge the entry of `x` at its target."""
        return self.reversed(self.at_sources(x))

    def total(self, per_edge: Array) -> Array:
        """Return the sum over all directed edges."""
        return per_edge.sum()

    def with_couplings(self, couplings: Array) -> Self:
        """Return the graph with its `couplings` array replaced."""
        return eqx.tree_at(lambda graph: graph.couplings, self, couplings)

    def with_edge_couplings(self, per_edge: Array) -> Self:
        """Return the graph with new couplings, given per directed edge. They must be symmetric."""
        return self.with_couplings(self.by_pair(per_edge))

    def without(self, units: Bool[Array, " n"]) -> Self:
        """Return the graph with all couplings of the masked `units` set to zero."""
        cut, per_edge = self.at_sources(units) | self.at_targets(units), self.edge_couplings()
        return self.with_edge_couplings(jnp.where(aligned(cut, per_edge), 0, per_edge))

    def edge_tables(self, table: StateTable) -> Array:
        """Return for each directed edge a table of log-weights, by target and source state."""
        per_edge, (n, k) = self.edge_couplings(), table.log_weights.shape
        has_blocks = per_edge.ndim == 4
        if table.states is None and has_blocks:
            return per_edge
        if table.states is None:
            return per_edge[..., None, None] * jnp.eye(k, dtype=per_edge.dtype)[None, None]
        states = table.states.reshape(n, k, -1)
        targets, sources = self.at_targets(states), self.at_sources(states)
        if has_blocks:
            return jnp.einsum(
                "uvad,uvde,uvbe->uvab", targets, per_edge, sources, precision="highest"
            )
        return per_edge[..., None, None] * jnp.sum(
            targets[:, :, :, None] * sources[:, :, None], axis=4
        )

    # Methods of `AbstractOperator` that can be computed from the directed edges.

    def as_graph(self, like: Array) -> Self:
        return self

    def as_matrix(self, like: Array) -> Array:
        return self.matrix_of(self.edge_couplings())

    def highest_log_weight(self, like: Array, table: StateTable) -> Array:
        return self.edge_tables(table).max(axis=(2, 3)).sum() / 2

    def influence(self, like: Array, x: Array) -> Array:
        per_edge = self.edge_couplings()
        sizes = jnp.ptp(per_edge, axis=(2, 3)) / 2 if per_edge.ndim == 4 else jnp.abs(per_edge)
        return self.into_targets(jnp.tanh(sizes) ** 2 * self.at_sources(x))
