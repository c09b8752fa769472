"""Graph colouring for sweeps: units of one colour share no edge, so they update together."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int

from .._support import device


class Blocks(NamedTuple):
    """Groups of units of one colour, padded to equal size, with their incoming directed edges."""

    units: Int[Array, "blocks width"]  # Padded with n.
    sources: Int[Array, "blocks edges"]  # The source unit of each directed edge.
    slots: Int[Array, "blocks edges"]  # Each edge's target within `units`, padded with the width.
    per_edge: Int[Array, "blocks edges"]  # Each edge's index in the flattened directed edges.


def plan_blocks(pairs: np.ndarray, n: int, ends: np.ndarray | None = None) -> Blocks:
    """Colour a graph and group its units into blocks, so that a sweep costs O(edges).

    `pairs` lists the edges. If the terms to be summed are not the directed edges themselves, as in
    a factor graph, `ends` gives the target unit of each term.
    """
    sources, targets = pairs.T.ravel(), pairs.T[::-1].ravel()
    colours = _colours(targets, sources, n)
    if ends is not None:
        sources = targets = ends
    degrees = np.bincount(targets, minlength=n)
    # A colour with much more than the average work is split into blocks, to limit the padding.
    order = np.argsort(colours, kind="stable")
    work = np.cumsum(degrees[order] + 1) - degrees[order] - 1
    work -= work[np.searchsorted(colours[order], colours[order])]
    mean = (len(targets) + n) / (colours.max() + 1)

    def cut_up(work_per_block: float) -> tuple[np.ndarray, float]:
        """Return each unit's block, and the cost of a sweep over the padded blocks."""
        block = np.empty(n, int)
        pieces = colours[order] * n + (work // work_per_block).astype(int)
        block[order] = np.unique(pieces, return_inverse=True)[1]
        return block, (block.max() + 1) * np.bincount(block, degrees + 1).max()

    # If the colours differ greatly in size, smaller blocks need less padding and are faster on CPU.
    (block, padded), (smaller, less) = cut_up(1.1 * mean), cut_up(0.4 * mean)
    block = smaller if less < 0.85 * padded and not device.is_accelerator() else block
    units, slot = ragged_table(block, np.arange(n), n, block.max() + 1)
    columns = (
        (sources, 0),
        (slot[targets], units.shape[1]),
        (np.arange(len(sources)), 0),
    )
    return Blocks(
        units, *(ragged_table(block[targets], x, pad, len(units))[0] for x, pad in columns)
    )


def ragged_table(
    rows: np.ndarray, values: np.ndarray, padding: int, height: int
) -> tuple[Any, Any]:
    """Arrange `values` in the given `rows` of a padded table. Also return each value's column."""
    order, columns = np.argsort(rows, kind="stable"), np.empty_like(rows)
    columns[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    table = np.full((height, columns.max() + 1), padding, np.int32)
    table[rows, columns] = values
    return table, columns


def _colours(targets: np.ndarray, sources: np.ndarray, n: int) -> np.ndarray:
    """Colour the units with two colours if the graph is bipartite, and otherwise greedily."""
    from scipy.sparse import block_array, csgraph, csr_array

    graph = csr_array((np.ones(len(targets), bool), (targets, sources)), (n, n))
    # A graph is bipartite if, in its bipartite double cover, the two copies of every unit are in
    # different connected components.
    parts = csgraph.connected_components(block_array([[None, graph], [graph, None]]))[1]
    if np.all(parts[:n] != parts[n:]):
        return (parts[:n] > parts[n:]).astype(int)
    colours, starts, neighbours = [-1] * n, graph.indptr.tolist(), graph.indices.tolist()
    for unit in range(n):
        taken = {colours[other] for other in neighbours[starts[unit] : starts[unit + 1]]}
        colours[unit] = next(c for c in range(n) if c not in taken)
    return np.array(colours)
