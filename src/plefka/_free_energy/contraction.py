"""The sum of a diagram over all units, computed by eliminating one vertex at a time.

Eliminating a vertex with one neighbour costs a matrix-vector product, and with two neighbours a
matrix product. If every vertex has at least three neighbours, as in the tetrahedron at order 6, one
vertex is summed by an explicit loop. Each diagram is first written as an expression of nested
tuples, so that the parts that diagrams share are computed once.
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


@eqx.filter_jit  # With `jit`, a solve traces this only once.
def dense_terms(
    order: int, w: Float[Array, "n n"], cumulants: list[Array]
) -> list[Float[Array, ""]]:
    """Return G₃ to G_order for a dense matrix of couplings.

    `cumulants` holds the variances, followed by each higher cumulant divided by the variances.
    """
    known: dict[Expression, Any] = {("couplings",): w, ("cumulants",): cumulants}
    return weighted_sums([_expressions(k) for k in range(3, order + 1)], known, OPERATIONS)


def weighted_sums(
    orders: list[Weighted], known: dict[Expression, Any], operations: dict[str, Any]
) -> list[Float[Array, ""]]:
    """Evaluate each order. `known` holds the inputs, and every computed part is cached in it."""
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
        cost = repeats * n**3 if expression[0] == "join" else 0
        return cost + sum(count(part, repeats) for part in expression[1:])

    return sum(count(x, 1.0) for k in range(3, order + 1) for _, x in _expressions(k))


@functools.cache
def _expressions(order: int) -> Weighted:
    return [
        (float(term.weight), eliminate(vertices_of(term), matrices_of(term.edges)))
        for term in terms(order)
    ]


def vertices_of(term: Term) -> dict[int, Expression]:
    """Return the factor of each vertex of a diagram."""
    return {i: ("polynomial", ("cumulants",), frozenset(c)) for i, c in enumerate(term.vertices)}


def matrices_of(edges: Edges) -> dict[tuple[int, int], Expression]:
    """Return the matrix on each edge of a diagram, in both orientations."""
    return {
        pair: ("power", ("couplings",), power) for a, b, power in edges for pair in ((a, b), (b, a))
    }


def eliminate(vertices: dict[int, Expression], matrices: dict[tuple[int, int], Expression]) -> Any:
    """Return an expression for the sum over `vertices`, given `matrices` in both orientations."""
    around = {a: [b for b in vertices if (a, b) in matrices] for a in vertices}

    def effort(a: int) -> tuple[int, ...]:
        # The simplest parts come first, since other diagrams are the most likely to share them.
        return (
            len(around[a]),
            len(repr(vertices[a])),
            len(repr([matrices[a, b] for b in around[a]])),
        )

    vertex = min(vertices, key=effort)
    if len(around[vertex]) > 2:
        vertex = max(vertices, key=lambda a: len(around[a]))
    factor, neighbours = vertices[vertex], around[vertex]
    rest = {a: value for a, value in vertices.items() if a != vertex}
    kept = {pair: value for pair, value in matrices.items() if vertex not in pair}
    if not neighbours:
        return times(("sum", factor), eliminate(rest, kept) if rest else None)
    if len(neighbours) == 1:
        (a,) = neighbours
        if rest == {a: factor}:
            return ("quadratic", matrices[a, vertex], factor)
        rest[a] = times(rest[a], ("apply", matrices[a, vertex], factor))
    elif len(neighbours) == 2:
        for a, b in neighbours, neighbours[::-1]:
            path = ("join", matrices[a, vertex], factor, matrices[vertex, b])
            kept[a, b] = times(path, kept.get((a, b)))
    else:
        for a in neighbours:
            rest[a] = times(rest[a], ("row", matrices[vertex, a], len(vertices)))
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
