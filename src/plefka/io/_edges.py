"""Weighted edge lists."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._data.cells import meaning, tidy
from .._models.sparse import SparseIsing
from .._support.memory import check_memory
from ._text import Row, split_rows

_ENDS = {"source", "target", "from", "to", "i", "j", "u", "v", "node1", "node2"}
_WEIGHTS = {"weight", "coupling", "w", "value"}
_NO_WEIGHTS = {"id", "index", "key", "label", "type", "time", "timestamp", "year"}


def read_edges(text: str) -> tuple[SparseIsing, tuple[str, ...]]:
    """Rows of two nodes and a weight, which is 1 if absent. A node joined to itself has a field."""
    if text.lstrip()[:1] in ("{", "<") or re.match(r"%%MatrixMarket.*(skew|complex|array)", text):
        raise ValueError(
            "It is JSON, XML or a kind of matrix that is not read. Write an edge list."
        )
    text = re.sub(r" \{.*\}$", _weight_attribute, text, flags=re.MULTILINE)
    lines, size = _body(split_rows(re.sub(r"[ \t]+# .*", "", text)))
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


def _weight_attribute(attributes: re.Match) -> str:
    """The weight in the dictionary that networkx writes after each edge."""
    weight = re.search(r"'weight': (?:np\.\w+\()?([^,})]+)", attributes[0])
    return f" {weight[1] if weight else 1}"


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
    counts = Counter(cell for _, cells in lines for cell in cells[:2])
    headers = [k for k, (_, cells) in enumerate(lines[:20]) if _is_header(cells, counts)]
    edges = (k for k in range(len(lines)) if _is_edge(lines, k))
    start = next(edges, None)
    named = bool(headers) and (start is None or headers[0] <= start)
    if named:
        start = headers[0] + 1 if headers[0] + 1 < len(lines) else None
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
    elif named or (above and len({*above[-1][1]}) == len(lines[0][1]) > 2):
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


def _is_edge(lines: list[Row], index: int) -> bool:
    """Whether a row is like those below it, rather than a title."""
    cells, last = lines[index][1], lines[-1][1]
    numeric = [type(meaning(cell)) is float for cell in cells]
    if len(cells) == 2 == len(last):
        below = [cell for _, row in lines[index + 1 : index + 20] for cell in row]
        return any(numeric) or not below or not all(map(str.isdecimal, below))
    return len(cells) > 2 and (any(numeric[2:]) or all(numeric[:2]))


def _is_header(cells: list[str], counts: Counter) -> bool:
    """Whether a row names columns, as source,target and gene1,gene2 do, and no nodes."""
    if len(cells) < 2 or any(counts[x] > 1 or type(meaning(x)) is float for x in cells):
        return False
    names, stem = {cell.lower() for cell in cells}, cells[0][:-1]
    paired = (
        len(stem) > 2 and cells[1][:-1] == stem and sum(x.startswith(stem) for x in counts) == 2
    )
    return paired or len(names & _ENDS) == 2 or bool(names & _WEIGHTS)


def _in_order(header: list[str], lines: list[Row]) -> list[Row]:
    """The rows with their two nodes and weight first, where a header says which those are."""
    names = [name.lower() for name in header]
    weights = [k for k, name in enumerate(names) if name in _WEIGHTS]
    others = [k for k, name in enumerate(names) if name and k not in weights[:1]]
    ends = [k for k in others if names[k] in _ENDS]
    ends = ends if len(ends) == 2 else others[:2]
    rest = [k for k in others if k not in ends and names[k] not in _NO_WEIGHTS]
    order = [*ends, *weights[:1], *rest][:3]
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
