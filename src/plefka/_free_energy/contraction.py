"""Summing a diagram over all units, one vertex at a time.

A vertex with one neighbour costs a product with a vector, and one with two a matrix product. If
every vertex has three, as in the tetrahedron of order 6, one is looped over. Each diagram is first
written as a nested tuple, so that parts which diagrams share are computed once.
"""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._support.arrays import matmul
from .diagrams import terms

Expression = tuple  # the name of an operation, then its arguments


def order_term(order: int, w: Float[Array, "n n"], cumulants: list[Array]) -> Float[Array, ""]:
    """G at one order, from the variances and the ratios of the higher cumulants to them."""
    known: dict[Expression, Any] = {("couplings",): w, ("cumulants",): cumulants}
    sums = jnp.stack([_value(expression, known) for expression in _expressions(order)])
    return jnp.sum(sums * np.array([float(term.weight) for term in terms(order)], w.dtype))


def multiplications(order: int, n: int) -> float:
    """About how many it takes to compute G at one order."""
    seen: set[Expression] = set()

    def count(expression: Any, repeats: float) -> float:
        if not isinstance(expression, tuple) or expression in seen:
            return 0
        seen.add(expression)
        repeats *= n if expression[0] == "loop" else 1
        own = repeats * n**3 if expression[0] == "join" else 0
        return own + sum(count(part, repeats) for part in expression[1:])

    return sum(count(expression, 1.0) for expression in _expressions(order))


@functools.cache
def _expressions(order: int) -> list[Expression]:
    return [
        _eliminate(
            {
                i: ("polynomial", ("cumulants",), frozenset(c))
                for i, c in enumerate(diagram.vertices)
            },
            {
                pair: ("power", ("couplings",), power)
                for a, b, power in diagram.edges
                for pair in ((a, b), (b, a))
            },
        )
        for diagram in terms(order)
    ]


def _eliminate(vertices: dict[int, Expression], links: dict[tuple[int, int], Expression]) -> Any:
    """The sum over `vertices`. `links` holds each matrix in both orientations."""
    around = {a: [b for b in vertices if (a, b) in links] for a in vertices}
    vertex = min(vertices, key=lambda a: (len(around[a]), len(repr(vertices[a]))))
    if len(around[vertex]) > 2:
        vertex = max(vertices, key=lambda a: len(around[a]))
    factor, neighbours = vertices[vertex], around[vertex]
    rest = {a: value for a, value in vertices.items() if a != vertex}
    kept = {pair: value for pair, value in links.items() if vertex not in pair}
    if not neighbours:
        return _times(("sum", factor), _eliminate(rest, kept) if rest else None)
    if len(neighbours) == 1:
        (a,) = neighbours
        rest[a] = _times(rest[a], ("apply", links[a, vertex], factor))
    elif len(neighbours) == 2:
        for a, b in neighbours, neighbours[::-1]:
            path = ("join", links[a, vertex], factor, links[vertex, b])
            kept[a, b] = _times(path, kept.get((a, b)))
    else:
        for a in neighbours:
            rest[a] = _times(rest[a], ("row", links[vertex, a], len(vertices)))
        return ("loop", factor, _eliminate(rest, kept), len(vertices))
    return _eliminate(rest, kept)


def _times(first: Expression, second: Expression | None) -> Expression:
    return first if second is None else ("times", *sorted([first, second], key=repr))


def _value(expression: Any, known: dict[Expression, Array]) -> Any:
    if not isinstance(expression, tuple):
        return expression
    if expression not in known:
        name, *parts = expression
        if name == "loop":
            factor, body, label = parts

            @jax.checkpoint
            def one(index: Array) -> Array:
                return _value(body, known | {("index", label): index})

            weights = _value(factor, known)
            known[expression] = jnp.sum(weights * jax.lax.map(one, jnp.arange(len(weights))))
        elif name == "row":
            known[expression] = _value(parts[0], known)[known["index", parts[1]]]
        else:
            known[expression] = _OPERATIONS[name](*(_value(part, known) for part in parts))
    return known[expression]


def _polynomial(cumulants: list[Array], factor: frozenset) -> Array:
    v, ratios = cumulants[0], dict(enumerate(cumulants[1:], 3))
    return v * sum(
        math.prod(map(ratios.__getitem__, orders), start=c) for orders, c in sorted(factor)
    )


_OPERATIONS: dict[str, Any] = {
    "polynomial": _polynomial,
    "power": operator.pow,
    "times": operator.mul,
    "sum": jnp.sum,
    "apply": matmul,
    "join": lambda left, middle, right: matmul(left * middle[None], right),
}
