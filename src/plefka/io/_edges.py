"""Weighted edge lists."""

import math
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._data.cells import meaning, tidy
from .._memory import check_memory
from .._models.sparse import SparseIsing
from ._text import Row

_ENDS = {"source", "target", "from", "to", "i", "j", "u", "v", "node1", "node2"}
_WEIGHTS = {"weight", "coupling", "w", "value"}


def read_edges(rows: Iterable[Row]) -> tuple[SparseIsing, tuple[str, ...]]:
    """Rows of two nodes and a weight, which is 1 if absent. A node joined to itself has a field."""
    lines, size = _body(rows)
    weights: dict[tuple[str, str], float] = {}
    for number, cells in lines:
        weight = 1.0 if len(cells) == 2 else meaning(cells[2])
        if type(weight) is not float or not math.isfinite(weight):
            raise ValueError(f"Line {number} has the weight {cells[2]!r}. Make it a finite number.")
        first, second = sorted(map(_name, cells[:2]))
        if weights.setdefault((first, second), weight) != weight:
            raise ValueError(
                f"Line {number} repeats the edge between {first!r} and {second!r} with another "
                "weight. List each pair once, or twice with the same weight."
            )
    names = _nodes([*dict.fromkeys(_name(cell) for _, cells in lines for cell in cells[:2])], size)
    place = {name: i for i, name in enumerate(names)}
    pairs = np.array([(place[a], place[b]) for a, b in weights]).reshape(-1, 2).astype(int)
    values, loops = np.array([*weights.values()]), pairs[:, 0] == pairs[:, 1]
    fields = np.bincount(pairs[loops, 0], values[loops], len(names))
    return SparseIsing(pairs[~loops], values[~loops], fields.astype(float)), tuple(names)


def _body(rows: Iterable[Row]) -> tuple[list[Row], int | None]:
    """The rows of edges, at one width; and the number of nodes, if a first line states it."""
    lines, matrix_market = [], False
    for number, cells in rows:
        cells = [tidy(cell) for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        matrix_market |= bool(cells) and cells[0].startswith("%%MatrixMarket")
        if cells and not cells[0].startswith(("#", "%")):
            lines.append((number, cells))
    starts = (
        k
        for k, (_, cells) in enumerate(lines)
        if (k and _is_header(lines[k - 1][1])) or _is_edge(cells, lines[-1][1])
    )
    start = next(starts, None)
    if start is None:
        raise ValueError(
            "It is no saved model, UAI file, libDAI file or edge list. For an edge list, write two "
            "nodes and a weight on each line."
        )
    above, lines, size = lines[:start], lines[start:], None
    nodes = {cell for _, cells in lines for cell in cells[:2]}
    for number, cells in above:
        if {*cells[:2]} & nodes and not all(map(str.isdecimal, cells)):
            raise ValueError(f"Line {number} starts like an edge, but has no weight. Give it one.")
    if matrix_market:
        above, lines = lines[:1], lines[1:]
    if above and all(cell.isdecimal() for cell in above[-1][1]) and len(above[-1][1]) > 1:
        size, count = int(above[-1][1][0]), int(above[-1][1][-1])
        if count != len(lines):
            raise ValueError(
                f"Line {above[-1][0]} announces {count:,} edges, but {len(lines):,} follow. Copy "
                "the file again, or correct that line."
            )
    elif above and (_is_header(above[-1][1]) or len({*above[-1][1]}) == len(lines[0][1]) > 2):
        lines = _in_order(above[-1][1], lines)
    elif len(lines[0][1]) > 3:
        raise ValueError(f"Line {lines[0][0]} has over three cells. Give two nodes and a weight.")
    for number, cells in lines:
        if len(cells) != len(lines[0][1]) or not all(cells[:2]):
            raise ValueError(
                f"Line {number} lacks a cell or has one too many. Give each edge two nodes, and a "
                "weight on every line or on none."
            )
    return lines, size


def _is_edge(cells: list[str], last: list[str]) -> bool:
    """Whether a row is like the last one, rather than a title or a header."""
    numeric = [[type(meaning(cell)) is float for cell in row] for row in (cells, last)]
    if len(cells) < 2 or _is_header(cells):
        return False
    if len(cells) == 2:
        return len(last) == 2 and (any(numeric[0]) or not all(numeric[1]))
    return any(numeric[0][2:]) or all(numeric[0][:2])


def _is_header(cells: list[str]) -> bool:
    names = {cell.lower() for cell in cells}
    is_words = not any(type(meaning(cell)) is float for cell in cells)
    return is_words and (len(names & _ENDS) == 2 or (len(cells) > 1 and bool(names & _WEIGHTS)))


def _in_order(header: list[str], lines: list[Row]) -> list[Row]:
    """The rows with their two nodes and weight first, where a header says which those are."""
    names = [name.lower() for name in header]
    weights = [k for k, name in enumerate(names) if name in _WEIGHTS]
    others = [k for k, name in enumerate(names) if name and k not in weights[:1]]
    ends = [k for k in others if names[k] in _ENDS]
    ends = ends if len(ends) == 2 else others[:2]
    order = [*ends, *weights[:1], *(k for k in others if k not in ends)][:3]
    if len(ends) < 2:
        raise ValueError("The header names no two columns of nodes. Name them source and target.")
    for number, cells in lines:
        if not max(order) < len(cells) <= len(names):
            raise ValueError(
                f"Line {number} has {len(cells)} cells under a header of {len(names)}. Give each "
                "edge two nodes and a weight."
            )
    return [(number, [cells[k] for k in order]) for number, cells in lines]


def _name(cell: str) -> str:
    """A node's name, without a spreadsheet's guard, and one spelling for each whole number."""
    cell = unicodedata.normalize("NFC", cell)
    value: Any = meaning(cell)
    if type(value) is float and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return cell[1:] if cell[:2] in ("'=", "'+", "'-", "'@") else cell


def _nodes(seen: list[str], size: int | None) -> list[str]:
    """Numbered nodes in their order, and named ones as they first appear."""
    numbered = all(name.isdecimal() for name in seen)
    if size is None:
        return sorted(seen, key=int) if numbered else seen
    first = 0 if "0" in seen else 1
    if not numbered or max(map(int, seen), default=0) >= first + size:
        raise ValueError(f"The first line announces {size:,} nodes. Number them from 1 to that.")
    check_memory(200 * size, f"A graph of {size:,} nodes", "Correct the count on its first line.")
    return [str(k) for k in range(first, first + size)]
