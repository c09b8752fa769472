"""Sweeps over a graph, in which units of one colour share no edge and so move at once."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int

from .._support.device import is_accelerator


class Blocks(NamedTuple):
    """Groups of units of one colour, padded to one size, with the arcs that end in each."""

    units: Int[Array, "blocks width"]  # padded with n
    sources: Int[Array, "blocks arcs"]
    slots: Int[Array, "blocks arcs"]  # each arc's target, as a place in `units`; padded with width
    per_edge: Int[Array, "blocks arcs"]  # as places in the flattened arcs


def plan_blocks(pairs: np.ndarray, n: int, ends: np.ndarray | None = None) -> Blocks:
    """Blocks that cost O(edges) a sweep. `ends` gives the targets of other terms than the arcs."""
    sources, targets = pairs.T.ravel(), pairs.T[::-1].ravel()
    colours = _colours(targets, sources, n)
    if ends is not None:
        sources = targets = ends
    degrees = np.bincount(targets, minlength=n)
    # A colour with more than its share of the work is cut up, which bounds the padding.
    order = np.argsort(colours, kind="stable")
    work = np.cumsum(degrees[order] + 1) - degrees[order] - 1
    work -= work[np.searchsorted(colours[order], colours[order])]
    mean = (len(targets) + n) / (colours.max() + 1)

    def cut_up(share: float) -> tuple[np.ndarray, float]:
        """Return each unit's block, and the work of a sweep once the blocks are padded."""
        block = np.empty(n, int)
        pieces = colours[order] * n + (work // share).astype(int)
        block[order] = np.unique(pieces, return_inverse=True)[1]
        return block, (block.max() + 1) * np.bincount(block, degrees + 1).max()

    # Colours of very different sizes need less padding in smaller blocks, which a CPU repays.
    (block, padded), (smaller, less) = cut_up(1.1 * mean), cut_up(0.4 * mean)
    block = smaller if less < 0.85 * padded and not is_accelerator() else block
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
    """The values laid out in their rows, and the column that each got."""
    order, columns = np.argsort(rows, kind="stable"), np.empty_like(rows)
    columns[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    table = np.full((height, columns.max() + 1), padding, np.int32)
    table[rows, columns] = values
    return table, columns


def _colours(targets: np.ndarray, sources: np.ndarray, n: int) -> np.ndarray:
    """Two colours if they suffice, and otherwise the lowest free one for each unit in turn."""
    from scipy.sparse import block_array, csgraph, csr_array

    graph = csr_array((np.ones(len(targets), bool), (targets, sources)), (n, n))
    # With no odd cycle, the two copies of a unit fall apart in the graph's double cover.
    parts = csgraph.connected_components(block_array([[None, graph], [graph, None]]))[1]
    if np.all(parts[:n] != parts[n:]):
        return (parts[:n] > parts[n:]).astype(int)
    colours, starts, neighbours = [-1] * n, graph.indptr.tolist(), graph.indices.tolist()
    for unit in range(n):
        taken = {colours[other] for other in neighbours[starts[unit] : starts[unit + 1]]}
        colours[unit] = next(c for c in range(n) if c not in taken)
    return np.array(colours)
