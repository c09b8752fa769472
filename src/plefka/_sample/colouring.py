"""Sweeps over a graph, in which spins of one colour share no edge and so move at once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .._models.sparse import SparseIsing
from .._support.arrays import concrete, fixed_noise
from .sweeps import Update


class Blocks(NamedTuple):
    """Groups of spins of one colour, padded to one size, with the arcs that end in each."""

    units: Int[Array, "blocks width"]  # padded with n
    sources: Int[Array, "blocks arcs"]
    slots: Int[Array, "blocks arcs"]  # each arc's target, as a place in `units`; padded with width
    edges: Int[Array, "blocks arcs"]


def plan_blocks(model: SparseIsing) -> Blocks | None:
    """Blocks that cost O(edges) a sweep; None if the edges are traced, or there are none."""
    pairs, n = concrete(model.edges), model.fields.size
    if pairs is None or not pairs.size:
        return None
    targets, sources = pairs.T.ravel(), pairs.T[::-1].ravel()
    colours, degrees = _colours(targets, sources, n), np.bincount(targets, minlength=n)
    # A colour with more than its share of the work is cut up, which bounds the padding.
    order = np.argsort(colours, kind="stable")
    work = np.cumsum(degrees[order] + 1) - degrees[order] - 1
    work -= work[np.searchsorted(colours[order], colours[order])]
    share = 1.1 * (len(targets) + n) / (colours.max() + 1)
    block = np.empty(n, int)
    block[order] = np.unique(colours[order] * n + (work // share).astype(int), return_inverse=True)[
        1
    ]
    units, slot = ragged_table(block, np.arange(n), n, block.max() + 1)
    columns = (
        (sources, 0),
        (slot[targets], units.shape[1]),
        (np.tile(np.arange(len(pairs)), 2), 0),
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
    """Two colours if they suffice, and otherwise the lowest free one for each spin in turn."""
    from scipy.sparse import block_array, csgraph, csr_array

    graph = csr_array((np.ones(len(targets), bool), (targets, sources)), (n, n))
    # With no odd cycle, the two copies of a spin fall apart in the graph's double cover.
    parts = csgraph.connected_components(block_array([[None, graph], [graph, None]]))[1]
    if np.all(parts[:n] != parts[n:]):
        return (parts[:n] > parts[n:]).astype(int)
    colours, starts, neighbours = [-1] * n, graph.indptr.tolist(), graph.indices.tolist()
    for unit in range(n):
        taken = {colours[other] for other in neighbours[starts[unit] : starts[unit + 1]]}
        colours[unit] = next(c for c in range(n) if c not in taken)
    return np.array(colours)


def sweep_graph(
    model: SparseIsing, blocks: Blocks | None, biases: Array, states: Array, update: Update
) -> Array:
    """One sweep of `(n, chains)` states."""
    if blocks is None:
        return _sweep_unplanned(model, biases, states, update)

    def visit(states: Array, block: Blocks) -> tuple[Array, None]:
        pulls = model.couplings[block.edges][:, None] * states[block.sources]
        local = jax.ops.segment_sum(pulls, block.slots, len(block.units)) + biases[block.units]
        return states.at[block.units].set(update(local, block.units), mode="drop"), None

    return jax.lax.scan(visit, states, blocks)[0]


def _sweep_unplanned(model: SparseIsing, biases: Array, states: Array, update: Update) -> Array:
    """In rounds of O(edges): a spin moves once no neighbour of a higher rank is still waiting."""
    units = jnp.arange(model.fields.size)
    ranks = model._at_sources(jnp.argsort(fixed_noise(model.fields)))
    outranks = ranks > model._reversed(ranks)

    def advance(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        states, waiting = carry
        blocked = model._into_targets((outranks & model._at_sources(waiting)).astype(jnp.int32)) > 0
        moved = update(model._product(states) + biases, units)
        return jnp.where((waiting & ~blocked)[:, None], moved, states), waiting & blocked

    return jax.lax.while_loop(lambda carry: carry[1].any(), advance, (states, units >= 0))[0]
