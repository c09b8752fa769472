"""A NumPy search for the triangles and squares (loops of three and four units) of a graph.

The method is that of Chiba and Nishizeki (1985). Units are ranked by degree. Each loop is found
from its highest-ranked unit, through paths of two edges that stay below that rank. A path whose
ends are coupled closes a triangle, and two paths with the same ends close a square. The ranking
keeps the number of paths small in a graph with hubs.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from .._support.memory import check_memory

_BYTES_PER_PATH = 80  # The peak memory use, which is reached while the paths are sorted.


class Loops(NamedTuple):
    """Loops of one length, each listed once."""

    units: Int[np.ndarray, "loops length"]  # The units of each loop, in cyclic order.
    edges: Int[np.ndarray, "loops length"]  # Edge k joins unit k to the next unit of the loop.


def short_loops(
    edges: np.ndarray, job: str, remedy: str, *, bytes_per_loop: float = 128, limit: float = np.inf
) -> tuple[Loops, Loops]:
    """Return all triangles and all squares of a graph. A square may have chords.

    Args:
        edges: Unit indices of shape `(E, 2)`. Each pair appears once, in either order.
        job: The name of the computation that needs the loops, as the subject of an error message.
        remedy: The sentence that ends an error message.
        bytes_per_loop: The memory that the job needs per loop. Listing a loop takes about 128
            bytes.
        limit: The largest number of loops that the job accepts.

    Raises:
        ValueError: If there are more than `limit` loops, or they would not fit in memory. The loops
            are counted before they are listed.
    """

    def check(count: float) -> None:
        if count > limit:
            raise ValueError(
                f"{job} is limited to {limit:,.0f} loops of three or four units, and this graph "
                f"has at least {count:,.0f}. {remedy}"
            )
        check_memory(count * bytes_per_loop, job, remedy)

    edges = np.asarray(edges, np.int64).reshape(-1, 2)
    by_rank = np.argsort(np.bincount(edges.ravel(), minlength=1), kind="stable")
    n, ranks = len(by_rank), np.argsort(by_rank)[edges]
    # List both directions of each edge, sorted by source and then by target.
    keys = np.concatenate([ranks @ (n, 1), ranks @ (1, n)])
    order = np.argsort(keys)
    keys, edge_of = keys[order], order % max(len(edges), 1)
    sources, targets = np.divmod(keys, n)

    # A path follows one directed edge down in rank, and then any edge that ends below its start.
    down = np.flatnonzero(targets < sources)
    starts = np.searchsorted(keys, targets[down] * n)
    counts = np.searchsorted(keys, targets[down] * n + sources[down]) - starts
    # Paths from the unit of rank r can end at only r units, which gives a lower bound on the number
    # of squares.
    paths = np.bincount(sources[down], counts, n)
    check(float(np.sum(paths * np.maximum(paths / np.maximum(np.arange(n), 1) - 1, 0)) // 2))
    check_memory(_BYTES_PER_PATH * float(counts.sum()), job, remedy)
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
    """Concatenate ranges of these starts and lengths. Return each entry's range index and value."""
    range_of = np.repeat(np.arange(len(counts)), counts)
    return range_of, np.arange(len(range_of)) + (starts - np.cumsum(counts) + counts)[range_of]
