"""The sums of the diagrams of orders 3 and 4 on a sparse graph, without a dense matrix.

Up to repeated edges, each of these diagrams is a tree, a triangle or a square. A tree is summed by
products with the couplings. A cycle whose vertices are distinct units is summed over a list of the
graph's loops. Opposite corners of a square can also be the same unit, which folds the square into a
tree.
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
    matrices_of,
    times,
    vertices_of,
    weighted_sums,
)
from .diagrams import Edges, terms

MAX_SPARSE_ORDER = 4  # Order 5 would need a list of the pentagons.
# Up to this many units, a dense matrix is as fast, and one compiled solve works for every graph.
_FEW_UNITS = 32
# Summing one loop takes as long as this many multiplications in a matrix product.
_MULTIPLICATIONS_PER_LOOP = 150
# The list of loops is padded to a multiple of this, so that similar graphs share a compiled solve.
_PADDING = 256


class GraphLoops(eqx.Module):
    """The triangles and squares of a graph, each given by the directed edges that lead around it.

    A directed edge is an index into the flattened `Sparse.edge_couplings()`. Indices past the end
    are padding.
    """

    edges: Int[Array, "E 2"]  # the graph's edges, kept to detect a model with other edges
    per_edge: dict[int, Int[Array, "length loops"]]  # keyed by the loop lengths that occur

    def check_graph(self, graph: Sparse) -> None:
        """Raise an error if the graph is known to have other edges than those of these loops."""
        listed, given = concrete(self.edges), concrete(graph.edges)
        are_known = listed is not None and given is not None
        if self.edges.shape != graph.edges.shape or (are_known and np.any(listed != given)):
            raise ValueError(
                "This Plefka was prepared for other edges. Call for_graph again with this model."
            )


def sparse_graph(model: AbstractModel) -> Sparse | None:
    """Return the couplings as a `Sparse` operator, or None if they are not a sparse graph."""
    operator = model.operator
    if not model.is_pairwise or operator.couples_all_pairs or operator.stored_layers:
        return None
    return graph if isinstance(graph := model.as_graph(), Sparse) else None


def list_loops(model: AbstractModel, order: int, *, matrix_fits: bool) -> GraphLoops | None:
    """List the loops for order 3 or 4. Return None if the edges are traced or a matrix is faster.

    A graph with too many loops raises an error only if a dense matrix is too expensive as well.
    """
    n = len(model.fields)
    if model.fields.ndim > 1 or n <= _FEW_UNITS:
        return None
    # This keeps edges that depend only on a shape, such as a lattice's, concrete under `jit`.
    with jax.ensure_compile_time_eval():
        graph = sparse_graph(model)
    if graph is None or (edges := concrete(graph.edges)) is None:
        return None
    graph.check_values()
    limit = n**3 / _MULTIPLICATIONS_PER_LOOP
    try:
        found = short_loops(edges, f"Order {order} on this graph", "Use TAP or Bethe.", limit=limit)
    except ValueError:
        if matrix_fits:
            return None
        raise
    by_length = zip(range(3, order + 1), found, strict=False)
    per_edge = {
        length: _directed_edges(edges, loops) for length, loops in by_length if len(loops.edges)
    }
    return GraphLoops(graph.edges, per_edge)


def _directed_edges(edges: np.ndarray, loops: Loops) -> Array:
    places = loops.edges + len(edges) * (edges[loops.edges, 0] != loops.units)
    padding = [(0, 0), (0, -len(places) % _PADDING)]
    return as_indices(np.pad(places.T, padding, constant_values=edges.size))


@eqx.filter_jit  # With `jit`, a solve traces this only once.
def sparse_terms(
    order: int, couplings: AbstractOperator, loops: GraphLoops | None, cumulants: list[Array]
) -> list[Float[Array, ""]]:
    """Return G₃ to G_order, or NaN if the loops belong to another graph.

    If `loops` is given, the couplings must be a `Sparse` operator. Otherwise they may be any
    operator whose graph has no loop of `order` or fewer units.
    """
    per_edge = {} if loops is None else loops.per_edge
    known: dict[Expression, Any] = {("couplings",): couplings, ("cumulants",): cumulants}
    known |= {("edges", size, k): row for size in per_edge for k, row in enumerate(per_edge[size])}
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
            parts = [(1, eliminate(vertices, matrices_of(edges)))]
        else:
            parts = [*_folded(vertices, edges)]
            if len(edges) in lengths:
                parts += _along_loops(vertices, edges)
        for sign, expression in parts:
            total[expression] += sign * term.weight
    return [(float(weight), expression) for expression, weight in total.items()]


def _along_loops(vertices: dict[int, Expression], edges: Edges) -> Iterator[tuple[int, Expression]]:
    """Yield the sum over the listed loops, once for each way to map the cycle onto a loop."""
    matrices, length = matrices_of(edges), len(edges)
    for ring in itertools.permutations(vertices):
        steps = [*itertools.pairwise((*ring, ring[0]))]
        if all(step in matrices for step in steps):
            factors = (
                ("at", ("leaving", vertices[a], matrices[a, b]), ("edges", length, k))
                for k, (a, b) in enumerate(steps)
            )
            yield 1, ("sum", functools.reduce(times, factors))


def _folded(vertices: dict[int, Expression], edges: Edges) -> Iterator[tuple[int, Expression]]:
    """Yield the terms of a cycle's sum in which two vertices coincide, by inclusion-exclusion.

    Neighbouring vertices never coincide, because W has a zero diagonal. So only the opposite
    corners of a square can.
    """
    matrices = matrices_of(edges)
    diagonals = [pair for pair in itertools.combinations(vertices, 2) if pair not in matrices]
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
            yield -((-1) ** count), eliminate(kept, matrices_of(tree))


def _quadratic(couplings: AbstractOperator, x: Array) -> Float[Array, ""]:
    """Return xᵀWx. As a sum over edges, the value and its gradient together cost one product."""
    if not isinstance(couplings, Sparse):
        return inner(x, couplings.multiply(x))
    first, second = couplings.at_sources(x)
    return 2 * inner(couplings.couplings, first * second)


_OPERATIONS = OPERATIONS | {
    "power": lambda couplings, power: couplings.raised(power),
    "apply": lambda couplings, x: couplings.multiply(x),
    "quadratic": _quadratic,
    # For each directed edge, this is its coupling times the factor of its source unit.
    "leaving": lambda factor, graph: (graph.at_sources(factor) * graph.edge_couplings()).ravel(),
    "at": lambda values, places: values.at[places].get(
        mode="fill", fill_value=0, wrap_negative_indices=False
    ),
}
