"""Summing a diagram over all units, one vertex at a time.

A vertex with one neighbour costs a product with a vector, and one with two a matrix product. If
every vertex has three, as in the tetrahedron of order 6, one is looped over. Each diagram is first
written as a nested tuple, so that parts which diagrams share are computed once.
"""

import functools
import math
import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._support.arrays import inner, matmul
from .diagrams import Edges, Term, terms

Expression = tuple  # the name of an operation, then its arguments
Weighted = list[tuple[float, Expression]]  # the sums that make up one order, with their weights


@eqx.filter_jit  # so that a solve traces it once
def dense_terms(
    order: int, w: Float[Array, "n n"], cumulants: list[Array]
) -> list[Float[Array, ""]]:
    """Return G₃ to G_order, from the variances and the ratios of the higher cumulants to them."""
    known: dict[Expression, Any] = {("couplings",): w, ("cumulants",): cumulants}
    return weighted_sums([_expressions(k) for k in range(3, order + 1)], known, OPERATIONS)


def weighted_sums(
    orders: list[Weighted], known: dict[Expression, Any], operations: dict[str, Any]
) -> list[Float[Array, ""]]:
    """Evaluate each order. `known` holds the inputs, and gains every part that is computed."""
    parts = ((weight * _value(x, known, operations) for weight, x in sums) for sums in orders)
    return [functools.reduce(operator.add, each) for each in parts]


def multiplications(order: int, n: int) -> float:
    """Return about how many multiplications `dense_terms` takes."""
    seen: set[Expression] = set()

    def count(expression: Any, repeats: float) -> float:
        if not isinstance(expression, tuple) or expression in seen:
            return 0
        seen.add(expression)
        repeats *= n if expression[0] == "loop" else 1
        own = repeats * n**3 if expression[0] == "join" else 0
        return own + sum(count(part, repeats) for part in expression[1:])

    return sum(count(x, 1.0) for k in range(3, order + 1) for _, x in _expressions(k))


@functools.cache
def _expressions(order: int) -> Weighted:
    return [
        (float(term.weight), eliminate(vertices_of(term), links_of(term.edges)))
        for term in terms(order)
    ]


def vertices_of(term: Term) -> dict[int, Expression]:
    """Return the factor of each vertex of a diagram."""
    return {i: ("polynomial", ("cumulants",), frozenset(c)) for i, c in enumerate(term.vertices)}


def links_of(edges: Edges) -> dict[tuple[int, int], Expression]:
    """Return the matrix on each edge of a diagram, in both orientations."""
    return {
        pair: ("power", ("couplings",), power) for a, b, power in edges for pair in ((a, b), (b, a))
    }


def eliminate(vertices: dict[int, Expression], links: dict[tuple[int, int], Expression]) -> Any:
    """Return the sum over `vertices`. `links` holds each matrix in both orientations."""
    around = {a: [b for b in vertices if (a, b) in links] for a in vertices}

    def effort(a: int) -> tuple[int, ...]:
        # The simplest parts come first, since other diagrams are the most likely to share them.
        return len(around[a]), len(repr(vertices[a])), len(repr([links[a, b] for b in around[a]]))

    vertex = min(vertices, key=effort)
    if len(around[vertex]) > 2:
        vertex = max(vertices, key=lambda a: len(around[a]))
    factor, neighbours = vertices[vertex], around[vertex]
    rest = {a: value for a, value in vertices.items() if a != vertex}
    kept = {pair: value for pair, value in links.items() if vertex not in pair}
    if not neighbours:
        return times(("sum", factor), eliminate(rest, kept) if rest else None)
    if len(neighbours) == 1:
        (a,) = neighbours
        if rest == {a: factor}:
            return ("quadratic", links[a, vertex], factor)
        rest[a] = times(rest[a], ("apply", links[a, vertex], factor))
    elif len(neighbours) == 2:
        for a, b in neighbours, neighbours[::-1]:
            path = ("join", links[a, vertex], factor, links[vertex, b])
            kept[a, b] = times(path, kept.get((a, b)))
    else:
        for a in neighbours:
            rest[a] = times(rest[a], ("row", links[vertex, a], len(vertices)))
        return ("loop", factor, eliminate(rest, kept), len(vertices))
    return eliminate(rest, kept)


def times(first: Expression, second: Expression | None) -> Expression:
    """Return the elementwise product, written the same way for either order of its factors."""
    return first if second is None else ("times", *sorted([first, second], key=repr))


def _value(expression: Any, known: dict[Expression, Array], operations: dict[str, Any]) -> Any:
    if not isinstance(expression, tuple):
        return expression
    if expression not in known:
        name, *parts = expression
        if name == "loop":
            factor, body, label = parts

            @jax.checkpoint
            def one(index: Array) -> Array:
                return _value(body, known | {("index", label): index}, operations)

            weights = _value(factor, known, operations)
            known[expression] = jnp.sum(weights * jax.lax.map(one, jnp.arange(len(weights))))
        elif name == "row":
            known[expression] = _value(parts[0], known, operations)[known["index", parts[1]]]
        else:
            known[expression] = operations[name](*(_value(x, known, operations) for x in parts))
    return known[expression]


def _polynomial(cumulants: list[Array], factor: frozenset) -> Array:
    v, ratios = cumulants[0], dict(enumerate(cumulants[1:], 3))
    return v * sum(
        math.prod(map(ratios.__getitem__, orders), start=c) for orders, c in sorted(factor)
    )


OPERATIONS: dict[str, Any] = {
    "polynomial": _polynomial,
    "power": operator.pow,
    "times": operator.mul,
    "sum": jnp.sum,
    "apply": matmul,
    "quadratic": lambda matrix, x: inner(x, matmul(matrix, x)),
    "join": lambda left, middle, right: matmul(left * middle[None], right),
}
