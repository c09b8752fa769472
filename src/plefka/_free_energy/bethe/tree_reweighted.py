"""The convex relative of the Bethe free energy (Wainwright, Jaakkola and Willsky 2005)."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._models.model import AbstractModel
from ..._support.arrays import aligned, with_members
from ..._support.checks import warn
from ..._support.device import can_call_back
from ...operators import AbstractOperator
from ...operators._graph import AbstractGraph
from ...units._clamp import Clamp
from ..base import AbstractFreeEnergy
from .free_energy import bethe_interaction, messages_for, on_graph

_MAX_INVERSE = 3000  # units


class TreeReweighted(AbstractFreeEnergy):
    """Bethe, with each pair's mutual information weighed by its chance to be in a spanning tree.

    G is convex, so it has one minimum, and there `log_z` is never below the true one. That holds
    only once `solve` has converged. It is exact on a tree of up to 3,000 units; elsewhere its means
    are usually worse than Bethe's. The units need a list of states, and must be coupled in pairs.
    """

    def interaction(self, model: AbstractModel, m: Float[Array, " n *q"]) -> Float[Array, ""]:
        """Return the pairs' weighted mutual information, minus their mean couplings."""
        model = _on_edges(model)
        graph = _Reweighted.of(model.operator, self._weights(model.operator, len(m)))
        return bethe_interaction(model.replace(operator=graph), m)

    def is_valid(self, model: AbstractModel, m: Float[Array, " n *q"]) -> bool:
        """Return True, since the bound holds at any coupling."""
        return True

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> Any:
        plain = messages_for(_on_edges(model).scaled(beta), clamp)
        graph = _Reweighted.of(plain.graph, self._weights(plain.graph, len(model.fields)))
        return with_members(plain, model=plain.model.replace(operator=graph))

    def _weights(self, graph: Any, n: int) -> Array:
        per_edge = graph.edge_couplings()
        coupled = jnp.any(per_edge != 0, axis=range(2, per_edge.ndim))
        return _edge_probabilities(graph, coupled, n).astype(per_edge.dtype)


class WeightedBethe(TreeReweighted):
    """Bethe with a given weight for each pair's mutual information.

    The weights are data, so one compiled solve serves both `Bethe` and `TreeReweighted`.
    """

    weights: Array | np.ndarray

    @classmethod
    def plain(cls, model: AbstractModel) -> Self:
        """Return the weights of `Bethe`, which are all 1."""
        per_edge = jax.eval_shape(lambda: model.as_graph().edge_couplings())
        return cls(np.ones(per_edge.shape[:2], per_edge.dtype))

    @classmethod
    def of_trees(cls, model: AbstractModel, clamp: Clamp) -> Self:
        """Return the weights of `TreeReweighted`, for a model with finite fields."""
        graph = messages_for(_on_edges(model), clamp).graph
        return cls(TreeReweighted()._weights(graph, len(model.fields)))

    def _weights(self, graph: Any, n: int) -> Array:
        return jnp.asarray(self.weights)


def _on_edges(model: AbstractModel) -> AbstractModel:
    return on_graph(model.replace(operator=model.pairwise_operator()), "TreeReweighted")


class _Reweighted(AbstractGraph, AbstractOperator):
    """A graph whose couplings are divided by their weights, and whose sums over arcs are weighted.

    On it, plain belief propagation is the tree-reweighted one.
    """

    plain: Any
    shares: Array

    @classmethod
    def of(cls, graph: Any, shares: Array) -> Self:
        per_edge = graph.edge_couplings()
        return cls(graph.with_edge_couplings(per_edge / aligned(shares, per_edge)), shares)  # type: ignore[call-arg]

    @property  # type: ignore[misc]
    def couplings(self) -> Array:  # type: ignore[override]
        return self.plain.couplings

    def apply(self, x: Array, power: int = 1) -> Array:
        return self.plain.with_edge_couplings(self._weighed(self.edge_couplings())).multiply(
            x, power
        )

    def scaled(self, factor: Array) -> Self:
        return with_members(self, plain=self.plain.scaled(factor))

    def edge_couplings(self) -> Array:
        return self.plain.edge_couplings()

    def at_sources(self, x: Array) -> Array:
        return self.plain.at_sources(x)

    def into_targets(self, per_edge: Array) -> Array:
        return self.plain.into_targets(self._weighed(per_edge))

    def total(self, per_edge: Array) -> Array:
        return self._weighed(per_edge).sum()

    def reversed(self, per_edge: Array) -> Array:
        return self.plain.reversed(per_edge)

    def by_pair(self, per_edge: Array) -> Array:
        return self.plain.by_pair(per_edge)

    def matrix_of(self, per_edge: Array) -> Array:
        return self.plain.matrix_of(self._weighed(per_edge))

    def edge_list(self) -> tuple[np.ndarray, np.ndarray]:
        return self.plain.edge_list()

    def _weighed(self, per_edge: Array) -> Array:
        return aligned(self.shares, per_edge) * per_edge


def _edge_probabilities(graph: Any, coupled: Array, n: int) -> Array:
    """Return each arc's chance to be in a random forest of the coupled pairs; 1 for the others."""
    if n > _MAX_INVERSE:
        return _in_random_order(graph, coupled)
    if not can_call_back():
        warn(
            "TreeReweighted computes its best edge weights on the CPU, and JAX has no CPU device. "
            "It uses simpler weights, so log_z is still an upper bound, but a looser one. Add cpu "
            "to JAX_PLATFORMS, as in JAX_PLATFORMS=cuda,cpu."
        )
        return _in_random_order(graph, coupled)

    def on_host(*arrays: Array) -> np.ndarray:
        found = _in_uniform_tree(n, *(np.asarray(x).tobytes() for x in arrays))
        return found.reshape(coupled.shape).astype(np.float32)

    units, result = jnp.arange(n, dtype=jnp.int32), jax.ShapeDtypeStruct(coupled.shape, np.float32)
    ends = graph.at_targets(units), graph.at_sources(units)
    return jax.pure_callback(on_host, result, *ends, coupled, vmap_method="sequential")


def _in_random_order(graph: Any, coupled: Array) -> Array:
    """Return the edge probabilities of a random forest that needs only the units' degrees.

    Put the units in a random order, and join each to its first neighbour, if that is earlier.
    """
    chance = 1 / (graph.into_targets(coupled.astype(np.float32)) + 1)
    return jnp.where(coupled, graph.at_targets(chance) + graph.at_sources(chance), 1)


@functools.lru_cache(4)
def _in_uniform_tree(n: int, *arrays: bytes) -> np.ndarray:
    """Return the edge probabilities of a uniform spanning tree: the resistance across each edge.

    The arrays are each arc's target, its source, and whether it is coupled. This needs float64.
    """
    from scipy.sparse import csgraph, csr_array

    coupled = np.frombuffer(arrays[2], bool)
    i, j = (np.frombuffer(x, np.int32)[coupled].clip(0, n - 1) for x in arrays[:2])
    shares, graph = np.ones(len(coupled)), csr_array((np.ones(len(i)), (i, j)), (n, n))
    laplacian = csgraph.laplacian(graph).toarray()
    grounds = np.unique(csgraph.connected_components(graph)[1], return_index=True)[1]
    laplacian[grounds, grounds] += 1
    inverse = np.linalg.inv(laplacian)
    shares[coupled] = (inverse[i, i] + inverse[j, j]) - (inverse[i, j] + inverse[j, i])
    return shares
