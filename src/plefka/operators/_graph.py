"""What an operator that stores a coupling for each pair offers to message passing."""

import abc
from typing import ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._support.arrays import aligned
from ..units._table import StateTable


class AbstractGraph(eqx.Module):
    """Gathers and sums over the directed edges of a graph. Mix it into an `AbstractOperator`.

    An arc is a directed edge, from its source unit to its target unit, so each pair has two. An
    array over the arcs has two axes for them, and may hold pairs whose coupling is zero. A block of
    couplings has the target's axis first.
    """

    couplings: eqx.AbstractVar[Array]
    entries_a_pair: ClassVar[int] = 1  # how often `couplings` holds each pair

    @abc.abstractmethod
    def edge_couplings(self) -> Array:
        """Return the coupling of each arc."""

    @abc.abstractmethod
    def at_sources(self, x: Array) -> Array:
        """Return for each arc its source's entry of x."""

    @abc.abstractmethod
    def into_targets(self, per_edge: Array) -> Array:
        """Return for each unit the sum over the arcs that end there."""

    @abc.abstractmethod
    def reversed(self, per_edge: Array) -> Array:
        """Return for each arc the entry of the opposite arc."""

    @abc.abstractmethod
    def by_pair(self, per_edge: Array) -> Array:
        """Return for each pair (i, j) that `couplings` lists the entry of the arc from j to i."""

    @abc.abstractmethod
    def matrix_of(self, per_edge: Array) -> Array:
        """Return an array over the arcs as a matrix, with a row for each target."""

    @abc.abstractmethod
    def edge_list(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each coupled pair once as a row, and its coupling, on the host."""

    def at_targets(self, x: Array) -> Array:
        """Return for each arc its target's entry of x."""
        return self.reversed(self.at_sources(x))

    def total(self, per_edge: Array) -> Array:
        """Return the sum over all arcs."""
        return per_edge.sum()

    def with_couplings(self, couplings: Array) -> Self:
        """Return the same graph with another array in the place of `couplings`."""
        return eqx.tree_at(lambda graph: graph.couplings, self, couplings)

    def with_edge_couplings(self, per_edge: Array) -> Self:
        """Return the same graph with these couplings of the arcs, which must be symmetric."""
        return self.with_couplings(self.by_pair(per_edge))

    def without(self, units: Bool[Array, " n"]) -> Self:
        """Return the same graph with the couplings of these units set to zero."""
        cut, per_edge = self.at_sources(units) | self.at_targets(units), self.edge_couplings()
        return self.with_edge_couplings(jnp.where(aligned(cut, per_edge), 0, per_edge))

    def edge_tables(self, table: StateTable) -> Array:
        """Return for each arc the log-weight of each state of its target and of its source."""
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

    # The methods of an operator that follow from the arcs.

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
