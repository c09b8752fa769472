"""The triangles and squares of a graph, listed on the host.

Units are ranked by their degree, and each loop is found from its unit of highest rank, through
paths of two edges that stay below that rank (Chiba and Nishizeki 1985). A path whose ends are
coupled closes a triangle, and two paths with the same ends close a square. The ranking keeps the
paths few where a graph has hubs.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from .._support.memory import check_memory

_BYTES_A_PATH = 80  # the peak while the paths are sorted


class Loops(NamedTuple):
    """Loops of one length, each listed once."""

    units: Int[np.ndarray, "loops length"]  # in cyclic order
    edges: Int[np.ndarray, "loops length"]  # edge k joins unit k to the next, cyclically


def short_loops(
    edges: np.ndarray, job: str, remedy: str, *, bytes_a_loop: float = 128, limit: float = np.inf
) -> tuple[Loops, Loops]:
    """Return all triangles and all squares of a graph. A square may have chords.

    Args:
        edges: Unit numbers of shape `(E, 2)`. Each pair appears once, in either order.
        job: What needs the loops, as the subject of an error message.
        remedy: The sentence that ends an error message.
        bytes_a_loop: The memory that the job needs for each loop. Listing one takes about 128.
        limit: The most loops that the job accepts.

    Raises:
        ValueError: If the loops are more than `limit`, or would not fit in memory. They are counted
            before they are listed.
    """

    def check(count: float) -> None:
        if count > limit:
            raise ValueError(
                f"{job} is limited to {limit:,.0f} loops of three or four units, and this graph "
                f"has at least {count:,.0f}. {remedy}"
            )
        check_memory(count * bytes_a_loop, job, remedy)

    edges = np.asarray(edges, np.int64).reshape(-1, 2)
    by_rank = np.argsort(np.bincount(edges.ravel(), minlength=1), kind="stable")
    n, ranks = len(by_rank), np.argsort(by_rank)[edges]
    # Both directions of each edge, sorted by source and then by target.
    keys = np.concatenate([ranks @ (n, 1), ranks @ (1, n)])
    order = np.argsort(keys)
    keys, edge_of = keys[order], order % max(len(edges), 1)
    sources, targets = np.divmod(keys, n)

    # A path goes down one arc, and on along any arc that ends below the path's first unit.
    down = np.flatnonzero(targets < sources)
    starts = np.searchsorted(keys, targets[down] * n)
    counts = np.searchsorted(keys, targets[down] * n + sources[down]) - starts
    # The paths from the unit of rank r have at most r ends, which bounds its squares from below.
    paths = np.bincount(sources[down], counts, n)
    check(float(np.sum(paths * np.maximum(paths / np.maximum(np.arange(n), 1) - 1, 0)) // 2))
    check_memory(_BYTES_A_PATH * float(counts.sum()), job, remedy)
    owners, second = ranges(starts, counts)
    first = down[owners]
    ends = sources[first] * n + targets[second]
    order = np.argsort(ends, kind="stable")
    first, second, ends = first[order], second[order], ends[order]

    closing = np.minimum(np.searchsorted(keys, ends), len(keys) - 1)
    closed = (keys[closing] == ends) & (targets[second] < targets[first])
    places = np.arange(len(ends))
    partners = np.searchsorted(ends, ends, side="right") - places - 1
    check(float(closed.sum() + partners.sum()))
    one, other = ranges(places + 1, partners)

    def loops(units: list[np.ndarray], per_edge: list[np.ndarray]) -> Loops:
        return Loops(
            by_rank[np.stack(units, axis=1)].astype(np.int32),
            edge_of[np.stack(per_edge, axis=1)].astype(np.int32),
        )

    a, b = first[closed], second[closed]
    triangles = loops([sources[a], targets[a], targets[b]], [a, b, closing[closed]])
    a, b, c, d = first[one], second[one], second[other], first[other]
    return triangles, loops([sources[a], targets[a], targets[b], targets[d]], [a, b, c, d])


def ranges(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate the ranges with these starts and lengths. Return each entry's range and value."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (starts - np.cumsum(counts) + counts)[owners]
