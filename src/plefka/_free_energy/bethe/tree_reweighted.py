"""The tree-reweighted free energy (Wainwright, Jaakkola and Willsky 2005)."""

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

# Up to this many units, the edge weights come from inverting the graph's Laplacian.
_MAX_INVERSE = 3000


class TreeReweighted(AbstractFreeEnergy):
    """The tree-reweighted free energy, a convex variant of `Bethe` that bounds log Z from above.

    Each pair's mutual information is weighted by the probability that its edge is in a random
    spanning tree. The free energy is convex, so it has a single minimum. Once `solve` has
    converged, `log_z` is an upper bound on the true value.

    The result is exact on a tree of up to 3,000 units. Larger models use cheaper edge weights,
    which loosen the bound. On graphs with loops, the means are usually less accurate than those of
    `Bethe`. The units must have a finite list of states, and must be coupled in pairs.
    """

    def interaction(self, model: AbstractModel, m: Float[Array, " n *q"]) -> Float[Array, ""]:
        """Return the reweighted interaction at the means `m`.

        The couplings and fields of `model` must already be divided by the temperature.

        This is the sum over coupled pairs of their weighted mutual information plus their mean
        coupling energy.
        """
        model = _on_edges(model)
        graph = _Reweighted.of(model.operator, self._weights(model.operator, len(m)))
        return bethe_interaction(model.replace(operator=graph), m)

    def is_valid(self, model: AbstractModel, m: Float[Array, " n *q"]) -> bool:
        """Return True for any `model` and means `m`, because the bound holds at any coupling."""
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
    """The Bethe free energy with a given weight on each pair's mutual information.

    The weights are an array field, so `Bethe` and `TreeReweighted` can share one compiled solve.
    """

    weights: Array | np.ndarray

    @classmethod
    def plain(cls, model: AbstractModel) -> Self:
        """Return the free energy with all weights 1, which is equivalent to `Bethe`."""
        per_edge = jax.eval_shape(lambda: model.as_graph().edge_couplings())
        return cls(np.ones(per_edge.shape[:2], per_edge.dtype))

    @classmethod
    def of_trees(cls, model: AbstractModel, clamp: Clamp) -> Self:
        """Return the equivalent of `TreeReweighted`, for a model with finite fields."""
        graph = messages_for(_on_edges(model), clamp).graph
        return cls(TreeReweighted()._weights(graph, len(model.fields)))

    def _weights(self, graph: Any, n: int) -> Array:
        return jnp.asarray(self.weights)


def _on_edges(model: AbstractModel) -> AbstractModel:
    return on_graph(model.replace(operator=model.pairwise_operator()), "TreeReweighted")


class _Reweighted(AbstractGraph, AbstractOperator):
    """A graph with couplings divided by the edge weights, and with weighted sums over edges.

    Ordinary belief propagation on this graph is tree-reweighted belief propagation on the original.
    """

    plain: Any
    weights: Array

    @classmethod
    def of(cls, graph: Any, weights: Array) -> Self:
        per_edge = graph.edge_couplings()
        return cls(graph.with_edge_couplings(per_edge / aligned(weights, per_edge)), weights)  # type: ignore[call-arg]

    @property  # type: ignore[misc]
    def couplings(self) -> Array:  # type: ignore[override]
        return self.plain.couplings

    def apply(self, x: Array, power: int = 1) -> Array:
        return self.plain.with_edge_couplings(self._weighted(self.edge_couplings())).multiply(
            x, power
        )

    def scaled(self, factor: Array) -> Self:
        return with_members(self, plain=self.plain.scaled(factor))

    def edge_couplings(self) -> Array:
        return self.plain.edge_couplings()

    def at_sources(self, x: Array) -> Array:
        return self.plain.at_sources(x)

    def into_targets(self, per_edge: Array) -> Array:
        return self.plain.into_targets(self._weighted(per_edge))

    def total(self, per_edge: Array) -> Array:
        return self._weighted(per_edge).sum()

    def reversed(self, per_edge: Array) -> Array:
        return self.plain.reversed(per_edge)

    def by_pair(self, per_edge: Array) -> Array:
        return self.plain.by_pair(per_edge)

    def matrix_of(self, per_edge: Array) -> Array:
        return self.plain.matrix_of(self._weighted(per_edge))

    def edge_list(self) -> tuple[np.ndarray, np.ndarray]:
        return self.plain.edge_list()

    def _weighted(self, per_edge: Array) -> Array:
        return aligned(self.weights, per_edge) * per_edge


def _edge_probabilities(graph: Any, coupled: Array, n: int) -> Array:
    """Return the probability that each directed edge is in a random forest of the coupled pairs.

    Uncoupled pairs get the value 1.
    """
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
    """Return the edge probabilities of a random forest, computed from the degrees alone.

    The forest is made by putting the units in a random order, and joining each unit to its earliest
    neighbour, if that neighbour comes before it.
    """
    chance = 1 / (graph.into_targets(coupled.astype(np.float32)) + 1)
    return jnp.where(coupled, graph.at_targets(chance) + graph.at_sources(chance), 1)


@functools.lru_cache(4)
def _in_uniform_tree(n: int, *arrays: bytes) -> np.ndarray:
    """Return the edge probabilities of a uniform spanning tree, which are effective resistances.

    For each directed edge, the three arrays give its target, its source, and whether it is coupled.
    The computation needs float64, so it uses NumPy.
    """
    from scipy.sparse import csgraph, csr_array

    coupled = np.frombuffer(arrays[2], bool)
    i, j = (np.frombuffer(x, np.int32)[coupled].clip(0, n - 1) for x in arrays[:2])
    weights, graph = np.ones(len(coupled)), csr_array((np.ones(len(i)), (i, j)), (n, n))
    laplacian = csgraph.laplacian(graph).toarray()
    grounds = np.unique(csgraph.connected_components(graph)[1], return_index=True)[1]
    laplacian[grounds, grounds] += 1
    inverse = np.linalg.inv(laplacian)
    weights[coupled] = (inverse[i, i] + inverse[j, j]) - (inverse[i, j] + inverse[j, i])
    return weights
