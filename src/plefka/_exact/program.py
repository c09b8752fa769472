"""Translation of a graph and an elimination order into a list of instructions, on the host.

Each instruction adds two tables of log-weights, and sums at most one variable out of the result.
All tables are stored in one flat array, so one small loop can run any program, and the compilation
time does not depend on the graph.

A *tile* is a run of consecutive entries, and a result is computed one tile at a time. The
instructions are grouped into *segments*, which reuse the same memory and are recomputed during the
backward pass.
"""

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from .._support.device import sized
from .order import find_order

# Up to this many table entries are kept for the backward pass, rather than recomputed.
_SEGMENT = 2**25
_MAX_ADDRESS = 2**31 - 2**22


class Structure(NamedTuple):
    """The layout of a model's tables, which are stored in sequence, each flattened in C order.

    First comes one row for each variable, padded to the largest number of states. Then comes one
    table for each scope.

    Attributes:
        sides: The number of states of each variable.
        scopes: The variables of each joint table.
        lows: For each variable, the first state that is summed over.
        highs: For each variable, one more than the last state that is summed over.
    """

    sides: tuple[int, ...]
    scopes: tuple[tuple[int, ...], ...]
    lows: tuple[int, ...]
    highs: tuple[int, ...]


class Instructions(NamedTuple):
    """The instructions of a program, as arrays with one row per instruction."""

    variables: Any  # the result's variables, fastest first, padded with the number of variables
    places: Any  # the strides of those variables in the result
    weights: Any  # Entry e of the result reads each input at offset Σ weight · (e // place).
    strides: Any  # the strides of the result's variables in each input
    bases: Any  # the addresses of the two inputs
    slots: Any  # the instruction that computed each input, or -1 for a table of the model
    summed: Any  # the variable that is summed out, or the padding value if there is none
    summed_strides: Any  # the stride of that variable in each input
    summed_count: Any  # the number of states of that variable
    address: Any  # the address of the result
    length: Any  # the length of a tile, which covers all states of the fastest variables
    tiles: Any  # the number of tiles in the result


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class EliminationProgram:
    """The result of `compile_program`. Programs are compared and hashed by identity."""

    structure: Structure
    instructions: Instructions
    # Each row has the start and stop of a forward pass, and the number of backward steps after it.
    schedule: np.ndarray
    tile: int  # the length of the longest tile
    heights: tuple[int, ...]  # each instruction's `summed_count` is rounded up to one of these
    size: int  # the length of the flat array
    work: int  # the number of entries that the schedule visits


@dataclasses.dataclass(eq=False)
class _Table:
    strides: dict[int, int]
    size: int
    address: int = 0
    inputs: tuple["_Table", ...] = ()
    summed: int | None = None
    number: int = -1


@functools.lru_cache(32)
def compile_program(structure: Structure, limit: float) -> EliminationProgram | None:
    """Return an elimination program, or None if no order found visits under `limit` entries.

    The result is also None if the tables would be too large for 32-bit addresses.
    """
    counts = [high - low for low, high in zip(structure.lows, structure.highs, strict=True)]
    inputs, end = _inputs(structure, counts)
    graph: dict[int, set[int]] = {v: set() for v, count in enumerate(counts) if count > 1}
    for table in inputs:
        for v, u in itertools.permutations(table.strides, 2):
            graph[v].add(u)
    if (order := find_order(graph, counts, limit)) is None:
        return None
    tables = _post_order(_tree(inputs, order, counts, _Table({}, 1, end)))
    segments, size = _place(tables, end + 1)
    if size > _MAX_ADDRESS:
        return None
    schedule = [(x[0], x[-1] + 1, 0) for x in segments[:-1]]
    schedule += [(x[0], x[-1] + 1, len(x)) for x in segments[::-1]]
    return _assemble(structure, tables, [*counts, 1], np.array(schedule, np.int32), size)


def _inputs(structure: Structure, counts: list[int]) -> tuple[list[_Table], int]:
    """Return the input tables without their fixed variables, and the first address after them."""
    n, widest = len(counts), max(structure.sides)
    shaped: list[Any] = [((v,), (widest,)) for v in range(n)]
    shaped += [(x, tuple(structure.sides[v] for v in x)) for x in structure.scopes]
    tables, address = [], 0
    for scope, shape in shaped:
        strides = {v: math.prod(shape[k + 1 :]) for k, v in enumerate(scope)}
        first = address + sum(structure.lows[v] * stride for v, stride in strides.items())
        free = {v: stride for v, stride in strides.items() if counts[v] > 1}
        tables.append(_Table(free, math.prod(counts[v] for v in free), first))
        address += math.prod(shape)
    return tables, address


def _tree(inputs: list[_Table], order: list[int], counts: list[int], zero: _Table) -> _Table:
    """Build the tree of operations, which adds each variable's tables in pairs, smallest first."""
    rank, buckets = {v: k for k, v in enumerate(order)}, defaultdict(list)

    def file(table: _Table) -> None:
        buckets[min(table.strides, key=rank.__getitem__, default=None)].append(table)

    def joined(a: _Table, b: _Table, summed: int | None = None) -> _Table:
        strides, size = {}, 1
        for v in sorted({*a.strides, *b.strides} - {summed}, key=rank.__getitem__, reverse=True):
            strides[v], size = size, size * counts[v]
        return _Table(strides, size, 0, (a, b), summed)

    for table in inputs:
        file(table)
    for v in [*order, None]:
        tables = buckets.pop(v)
        while len(tables) > 2:
            tables.sort(key=lambda table: -table.size)
            merged = []
            for _ in range(max(1, len(tables) // 16)):
                a = tables.pop()
                b = min(tables[:-16:-1], key=lambda b: len(a.strides | b.strides))
                tables.pop(len(tables) - 1 - tables[:-16:-1].index(b))
                merged.append(joined(a, b))
            tables += merged
        file(joined(tables[0], tables[1] if len(tables) > 1 else zero, v))
    return buckets[None][0]


def _post_order(root: _Table) -> list[_Table]:
    """Number and return the computed tables, in an order where each follows its inputs."""
    found, waiting = [], [root]
    while waiting:
        found.append(table := waiting.pop())
        waiting += sorted((x for x in table.inputs if x.inputs), key=lambda x: -x.size)
    for number, table in enumerate(found := found[::-1]):
        table.number = number
    return found


def _place(tables: list[_Table], start: int) -> tuple[list[list[int]], int]:
    """Assign an address to each table, and return the segments and the total size.

    All segments reuse the same addresses, except for results that a later segment reads.
    """
    sizes = [table.size for table in tables]
    room = max(_SEGMENT, math.isqrt(sum(sizes) * max(sizes)))
    # Segments are filled from the end, because only the last segment is never recomputed.
    owners = (np.cumsum(sizes[::-1])[::-1] - 1) // room
    segments = [[*x] for _, x in itertools.groupby(range(len(tables)), owners.__getitem__)]
    read = (x for y in tables for x in y.inputs if x.inputs and owners[x.number] > owners[y.number])
    kept = dict.fromkeys([*read, tables[-1]])
    for table in kept:
        table.address, start = start, start + table.size
    end = start
    for segment in segments:
        address = start
        for table in (tables[k] for k in segment if tables[k] not in kept):
            table.address, address = address, address + table.size
        end = max(end, address)
    return segments, end


def _assemble(
    structure: Structure, tables: list[_Table], counts: list[int], schedule: np.ndarray, size: int
) -> EliminationProgram:
    n, width = len(counts) - 1, max(1, *(len(table.strides) for table in tables))
    listed = [[*table.strides, *[n] * (width - len(table.strides))] for table in tables]
    summed = [n if table.summed is None else table.summed for table in tables]
    strides = np.array(
        [
            [[x.strides.get(v, 0) for v in (*variables, last)] for x in table.inputs]
            for table, variables, last in zip(tables, listed, summed, strict=True)
        ]
    )
    sides, summed_counts = np.take(counts, listed), np.take(counts, summed)
    ends, weights = np.cumprod(sides, axis=1), strides[..., :-1].copy()
    weights[..., 1:] -= (sides[:, None] * strides[..., :-1])[..., :-1]
    visits = 2 + (np.arange(len(tables)) < schedule[:, 0].max())

    def lengths(tile: int) -> np.ndarray:
        return np.where(ends <= tile, ends, 1).max(axis=1)

    # Each kernel launch is counted as a fixed number of entries.
    def work(tile: int, heights: list[int]) -> int:
        rows = np.take(heights, np.searchsorted(heights, summed_counts))
        each = ends[:, -1] // lengths(tile) * (tile * rows + sized(500, 200_000)) + 4 * tile
        return int(visits @ each)

    heights = np.unique(summed_counts).tolist()
    tiles = np.unique(ends.clip(max=sized(2**11, 2**20))).tolist()
    tile = min(tiles, key=lambda tile: work(tile, heights))
    # Each height is one more loop to compile, so drop those that save less than about 10%.
    for height in heights[:-1]:
        fewer = [x for x in heights if x != height]
        heights = fewer if work(tile, fewer) < 1.1 * work(tile, heights) else heights
    bases, slots = np.array([[(x.address, x.number) for x in y.inputs] for y in tables]).T.mT
    columns = (
        *(listed, ends // sides, weights, strides[..., :-1], bases, slots),
        *(summed, strides[..., -1], summed_counts, [table.address for table in tables]),
        *(lengths(tile), ends[:, -1] // lengths(tile)),
    )
    instructions = Instructions(*(np.asarray(x).astype(np.int32) for x in columns))
    figures = (tile, tuple(heights), size + tile, work(tile, heights))
    return EliminationProgram(structure, instructions, schedule, *figures)
