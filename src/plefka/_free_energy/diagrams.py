"""The diagrams of Plefka's expansion at any order, with exact weights.

log Z is a sum over connected multigraphs. Each vertex carries a cumulant κ of a unit, and is summed
over all units without restriction. The Legendre transform to fixed means joins such graphs into
trees at single sites, so it changes only the factors of cut vertices (those whose removal
disconnects a graph). At a cut vertex, the cumulant is replaced by the Legendre transform for that
one site, which is zero at the end of a bridge. The result is a sum over the multigraphs with no
bridge, with a polynomial at each vertex.
"""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from ..units._spin import VARIANCE, cumulant_ratio

Edges = tuple[tuple[int, int, int], ...]
# A polynomial in the ratios κₖ/v of the cumulants to the variance. Each monomial is stored as the
# orders k of its factors, and an integer coefficient.
Polynomial = tuple[tuple[tuple[int, ...], int], ...]
_LETTERS = "ijklpqrstuwxyz"


@dataclass(frozen=True)
class Diagram:
    """One term of Plefka's expansion for spins, as returned by `Plefka.diagrams`.

    To evaluate a diagram, assign a spin to each vertex. An edge between spins i and j gives a
    factor Wᵢⱼ raised to the edge's power, and a vertex gives a polynomial in the mean m of its
    spin. Multiply these factors, sum over all assignments, and multiply by `weight`.

    Attributes:
        weight: The coefficient, as an exact fraction.
        edges: A tuple `(vertex, vertex, power)` for each edge.
        vertices: For each vertex, the integer coefficients of 1, m, m², … in its polynomial.
    """

    weight: Fraction
    edges: Edges
    vertices: tuple[tuple[int, ...], ...]

    def latex(self) -> str:
        """Return the term with its sign as LaTeX source, in which v stands for 1 - m²."""
        letters, size = _LETTERS[: len(self.vertices)], abs(self.weight)
        couplings = [_power(f"W_{{{letters[a]}{letters[b]}}}", p) for a, b, p in self.edges]
        number = rf"\frac{{{size.numerator}}}{{{size.denominator}}}"
        head = [number if size.denominator > 1 else str(size), rf"\sum_{{{letters}}}"]
        sign = "-" if self.weight < 0 else "+"
        return " ".join([sign, *head, *couplings, *map(_factor_latex, self.vertices, letters)])


class Term(NamedTuple):
    """A diagram for any scalar units. A vertex's factor is the variance times its polynomial."""

    weight: Fraction
    edges: Edges
    vertices: tuple[Polynomial, ...]


@functools.cache
def terms(order: int) -> tuple[Term, ...]:
    """Return the terms of G with exactly `order` factors of the couplings, for `order` ≥ 2."""
    import networkx

    found = []
    for graph in _bridgeless(order):
        edges = tuple(sorted((*sorted(pair), p) for *pair, p in graph.edges(data="power")))
        symmetries = sum(1 for _ in _matcher(graph, graph).isomorphisms_iter())
        weight = Fraction(-1, symmetries * math.prod(math.factorial(p) for _, _, p in edges))
        blocks, vertices = [*map(graph.subgraph, networkx.biconnected_components(graph))], []
        for vertex in range(len(graph)):
            first, *rest = (block.degree(vertex, "power") for block in blocks if vertex in block)
            vertices.append(_site_sum(first, tuple(rest)))
        found.append(Term(weight, edges, tuple(vertices)))
    return tuple(sorted(found, key=lambda term: (len(term.vertices), term.edges)))


@functools.cache
def diagrams(order: int) -> tuple[Diagram, ...]:
    """Return the terms of G at this order for spins, whose cumulants are polynomials in m."""
    if order == 1:
        return (Diagram(Fraction(-1, 2), ((0, 1, 1),), ((0, 1), (0, 1))),)
    return tuple(map(_for_spins, terms(order)))


def _for_spins(term: Term) -> Diagram:
    weight, vertices = term.weight, []
    for vertex in term.vertices:
        products = (
            functools.reduce(polynomial.polymul, map(cumulant_ratio, orders), c * VARIANCE)
            for orders, c in vertex
        )
        factor = [int(c) for c in functools.reduce(polynomial.polyadd, products)]
        content = math.gcd(*factor) * (1 if next(filter(None, factor)) > 0 else -1)
        weight *= content
        vertices.append(tuple(c // content for c in factor))
    return Diagram(weight, term.edges, tuple(vertices))


@functools.cache
def _bridgeless(size: int) -> list[Any]:
    """Return the connected multigraphs that have `size` edges and no bridge.

    Each is built from a smaller such graph by adding an ear: a path between two existing vertices.
    """
    import networkx

    if size == 0:
        return [networkx.empty_graph(1)]
    classes: dict[tuple, list] = defaultdict(list)
    for length in range(1, size + 1):
        for base in _bridgeless(size - length):
            for start, end in itertools.combinations_with_replacement(base, 2):
                if start == end and length == 1:
                    continue
                graph, path = base.copy(), [start, *range(len(base), len(base) + length - 1), end]
                for a, b in itertools.pairwise(path):
                    graph.add_edge(a, b, power=graph.get_edge_data(a, b, {}).get("power", 0) + 1)
                alike = classes[_fingerprint(graph)]
                if not any(_matcher(graph, other).is_isomorphic() for other in alike):
                    alike.append(graph)
    return [graph for alike in classes.values() for graph in alike]


def _fingerprint(graph: Any) -> tuple:
    around = (sorted((e["power"], len(graph[b])) for b, e in graph[a].items()) for a in graph)
    return tuple(sorted(map(tuple, around)))


def _matcher(first: Any, second: Any) -> Any:
    from networkx.algorithms.isomorphism import GraphMatcher

    return GraphMatcher(first, second, edge_match=lambda a, b: a["power"] == b["power"])


@functools.cache
def _site_sum(legs: int, blocks: tuple[int, ...]) -> Polynomial:
    """Return κ/v for a vertex with `legs` legs, where `blocks` lists the degrees of other blocks.

    A block is a biconnected component that contains the vertex. Each other block either adds its
    legs to the cumulant directly, or belongs to a group that adds a single leg. That leg is the
    shift of the field that keeps the mean fixed. The shift is minus this same sum for one leg,
    without the term that contains the shift itself.
    """
    total: Counter[tuple[int, ...]] = Counter()
    for direct, *groups in _partitions((legs, *blocks)):
        if sum(direct) > 1 or len(groups) > 1:
            for shifts in itertools.product(*(_site_sum(1, tuple(sorted(x))) for x in groups)):
                orders = [sum(direct) + len(groups), *(k for orders, _ in shifts for k in orders)]
                total[tuple(sorted(k for k in orders if k > 2))] += math.prod(-c for _, c in shifts)
    return tuple(sorted(item for item in total.items() if item[1]))


def _partitions(items: tuple[int, ...]) -> Iterator[list[tuple[int, ...]]]:
    """Yield each partition of the items into groups, with the first item's group first."""
    if len(items) == 1:
        yield [items]
        return
    for groups in _partitions(items[:-1]):
        yield [*groups, items[-1:]]
        for i, group in enumerate(groups):
            yield [*groups[:i], group + items[-1:], *groups[i + 1 :]]


def _power(base: str, power: int) -> str:
    return {0: "", 1: base}.get(power, f"{base}^{{{power}}}")


def _factor_latex(coefficients: tuple[int, ...], letter: str) -> str:
    rest, variances = np.array(coefficients, float), 0
    while len(rest) > 2 and not (split := polynomial.polydiv(rest, [1, 0, -1]))[1].any():
        rest, variances = split[0], variances + 1
    lowest, mean = int(np.flatnonzero(rest)[0]), f"m_{letter}"
    terms = [f"{c:+.0f}{_power(mean, k)}" for k, c in enumerate(rest[lowest:]) if c]
    bracket = f"({''.join(terms)[1:]})" if len(terms) > 1 else ""
    return " ".join(filter(None, [_power(f"v_{letter}", variances), _power(mean, lowest), bracket]))
