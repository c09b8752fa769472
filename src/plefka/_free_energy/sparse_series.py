"""Summing the diagrams of orders 3 and 4 over a sparse graph, with no matrix of all pairs.

Up to repeated edges, each of these diagrams is a tree, a triangle or a square. A tree is summed by
products with the couplings. A cycle whose vertices fall on distinct units lies along one of the
graph's listed loops. Opposite corners of a square can also fall on the same unit, which folds the
square into a tree.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._models.model import AbstractModel
from .._support.arrays import as_indices, concrete, inner
from ..operators import AbstractOperator, Sparse
from ..operators._loops import Loops, short_loops
from .contraction import (
    OPERATIONS,
    Expression,
    Weighted,
    eliminate,
    links_of,
    times,
    vertices_of,
    weighted_sums,
)
from .diagrams import Edges, terms

MAX_SPARSE_ORDER = 4  # order 5 has pentagons, which are not listed
# A matrix of up to this many units is as quick, and one compiled solve then serves every graph.
_FEW_UNITS = 32
_MULTIPLICATIONS_A_LOOP = 150  # within a matrix product, this many take as long as one loop does
_PADDING = 256  # loops come in multiples of this, so that similar graphs share a compiled solve


class GraphLoops(eqx.Module):
    """The short loops of a graph, each as the arcs that lead around it.

    An arc is given by its place in the flattened `Sparse.arcs()`. Places past the end are padding.
    """

    edges: Int[Array, "E 2"]  # of the graph, to notice a model with other edges
    per_edge: dict[int, Int[Array, "length loops"]]  # by the loops' length, for those that occur

    def check_graph(self, graph: Sparse) -> None:
        """Refuse a graph that is known to have other edges."""
        own, given = concrete(self.edges), concrete(graph.edges)
        are_known = own is not None and given is not None
        if self.edges.shape != graph.edges.shape or (are_known and np.any(own != given)):
            raise ValueError(
                "This Plefka was planned for other edges. Call for_graph again, on this model."
            )


def sparse_graph(model: AbstractModel) -> Sparse | None:
    """Return the couplings as a list of edges, or None unless they are a sparse graph."""
    operator = model.operator
    if not model.is_pairwise or operator.couples_all_pairs or operator.stored_layers:
        return None
    return graph if isinstance(graph := model.as_graph(), Sparse) else None


def list_loops(model: AbstractModel, order: int, *, matrix_fits: bool) -> GraphLoops | None:
    """List the loops for order 3 or 4. Return None if they are unknown, or a matrix is faster.

    Too many loops are an error only where no matrix can take their place.
    """
    n = len(model.fields)
    if model.fields.ndim > 1 or n <= _FEW_UNITS:
        return None
    with jax.ensure_compile_time_eval():  # edges that follow from a shape are known under jit
        graph = sparse_graph(model)
    if graph is None or (edges := concrete(graph.edges)) is None:
        return None
    graph.check_values()
    limit = n**3 / _MULTIPLICATIONS_A_LOOP
    try:
        found = short_loops(edges, f"Order {order} on this graph", "Use TAP or Bethe.", limit=limit)
    except ValueError:
        if matrix_fits:
            return None
        raise
    by_length = zip(range(3, order + 1), found, strict=False)
    per_edge = {length: _arcs(edges, loops) for length, loops in by_length if len(loops.edges)}
    return GraphLoops(graph.edges, per_edge)


def _arcs(edges: np.ndarray, loops: Loops) -> Array:
    places = loops.edges + len(edges) * (edges[loops.edges, 0] != loops.units)
    padding = [(0, 0), (0, -len(places) % _PADDING)]
    return as_indices(np.pad(places.T, padding, constant_values=edges.size))


@eqx.filter_jit  # so that a solve traces it once
def sparse_terms(
    order: int, couplings: AbstractOperator, loops: GraphLoops | None, cumulants: list[Array]
) -> list[Float[Array, ""]]:
    """Return G₃ to G_order, or NaN if the loops are those of another graph.

    With `loops`, the couplings are a `Sparse`. Without, they are any operator that has no loop of
    up to `order` units.
    """
    per_edge = {} if loops is None else loops.per_edge
    known: dict[Expression, Any] = {("couplings",): couplings, ("cumulants",): cumulants}
    known |= {("arcs", size, k): row for size in per_edge for k, row in enumerate(per_edge[size])}
    orders = [_expressions(k, frozenset(per_edge)) for k in range(3, order + 1)]
    found = weighted_sums(orders, known, _OPERATIONS)
    if loops is None:
        return found
    is_same = jnp.array_equal(loops.edges, couplings.edges)  # type: ignore[attr-defined]
    return [term * jnp.where(is_same, jnp.ones_like(term), jnp.nan) for term in found]


@functools.cache
def _expressions(order: int, lengths: frozenset[int]) -> Weighted:
    """Return the sums that make up one order, on a graph whose loops have these lengths."""
    total: dict[Expression, Fraction] = defaultdict(Fraction)
    for term in terms(order):
        vertices, edges = vertices_of(term), term.edges
        if len(edges) < len(vertices):
            parts = [(1, eliminate(vertices, links_of(edges)))]
        else:
            parts = [*_folded(vertices, edges)]
            if len(edges) in lengths:
                parts += _along_loops(vertices, edges)
        for sign, expression in parts:
            total[expression] += sign * term.weight
    return [(float(weight), expression) for expression, weight in total.items()]


def _along_loops(vertices: dict[int, Expression], edges: Edges) -> Iterator[tuple[int, Expression]]:
    """Yield the sum over the listed loops, for each way to lay a cycle along a loop."""
    links, length = links_of(edges), len(edges)
    for ring in itertools.permutations(vertices):
        steps = [*itertools.pairwise((*ring, ring[0]))]
        if all(step in links for step in steps):
            factors = (
                ("at", ("leaving", vertices[a], links[a, b]), ("arcs", length, k))
                for k, (a, b) in enumerate(steps)
            )
            yield 1, ("sum", functools.reduce(times, factors))


def _folded(vertices: dict[int, Expression], edges: Edges) -> Iterator[tuple[int, Expression]]:
    """Yield the part of a cycle's sum in which vertices share a unit, by inclusion and exclusion.

    Neighbours never share one, since W has a zero diagonal. That leaves a square's diagonals.
    """
    links = links_of(edges)
    diagonals = [pair for pair in itertools.combinations(vertices, 2) if pair not in links]
    for count in range(1, len(diagonals) + 1):
        for chosen in itertools.combinations(diagonals, count):
            onto, kept = {b: a for a, b in chosen}, dict(vertices)
            for a, b in chosen:
                kept[a] = times(kept[a], kept.pop(b))
            powers: Counter[tuple[int, int]] = Counter()
            for a, b, power in edges:
                a, b = onto.get(a, a), onto.get(b, b)
                powers[min(a, b), max(a, b)] += power
            tree = tuple((a, b, power) for (a, b), power in powers.items())
            yield -((-1) ** count), eliminate(kept, links_of(tree))


def _quadratic(couplings: AbstractOperator, x: Array) -> Float[Array, ""]:
    """Return xᵀWx. Summed over edges, it and its gradient together cost only one product."""
    if not isinstance(couplings, Sparse):
        return inner(x, couplings.multiply(x))
    first, second = couplings.at_sources(x)
    return 2 * inner(couplings.couplings, first * second)


_OPERATIONS = OPERATIONS | {
    "power": lambda couplings, power: couplings.raised(power),
    "apply": lambda couplings, x: couplings.multiply(x),
    "quadratic": _quadratic,
    # For each arc, its coupling times the factor of the unit that it leaves.
    "leaving": lambda factor, graph: (graph.at_sources(factor) * graph.edge_couplings()).ravel(),
    "at": lambda values, places: values.at[places].get(
        mode="fill", fill_value=0, wrap_negative_indices=False
    ),
}
