"""Edge lists: which lines are edges, and which cells are their nodes and weights."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .._data.cells import meaning, spelled
from .._data.columns import ID_NAME
from .._data.grid import Grid
from .._data.numbers import check_marks
from .._data.table import listed
from ._graph import Edge, Graph, node_name
from ._text import Row, split_rows

_ENDS = {"source", "target", "from", "to", "i", "j", "u", "v", "src", "dst"}
_WEIGHTS = {"weight", "coupling", "w", "value", "strength"}
_NO_WEIGHTS = {"", "id", "index", "key", "label", "type", "time", "timestamp", "year"}
_ATTRIBUTE = re.compile(r"'([^']+)': (?:np\.\w+\()?([^,})]+)")
_CHOOSE = "Name the two columns of nodes, and then the weight's if there is one, with --columns."


class Layout(NamedTuple):
    """The options of `read_model` that say where the edges are."""

    columns: Sequence[str] | None
    header: bool | None
    decimal: str | None


def read_edges(text: str, layout: Layout) -> Graph:
    """Rows of two nodes and a weight, which is 1 if absent."""
    if text.lstrip()[:1] in ("{", "<", "*"):
        raise ValueError("It is JSON, XML or Pajek, which are not read. Write an edge list.")
    names: list[str] | None = None
    text = re.sub(r"[ \t]+# .*", "", text)
    if re.search(r"^p +(edge|col) ", text, re.MULTILINE):  # DIMACS
        text = re.sub(r"^(c\b.*|p +\w+ +|e +)", "", text, flags=re.MULTILINE)
        layout = layout._replace(header=True)
    if dictionaries := re.findall(r" (\{.*\})[ \t]*$", text, re.MULTILINE):
        text, names = _with_attributes(text, dictionaries)
    rows, split = split_rows(text, layout.decimal)
    above, lines = _body(_filled(rows), layout.header)
    last, size = above[-1][1] if above else [], None
    if len(last) > 1 and all(map(str.isdecimal, last)):
        size, count = int(last[0]), int(last[-1])
        split += f", under a line of counts on line {above[-1][0]}"
        if count != len(lines):
            raise ValueError(
                f"Line {above[-1][0]} announces {count:,} edges, but {len(lines):,} follow. Copy "
                "the file again, or correct that line."
            )
    elif names is None and len(last) > 1:
        names = last
    width = len(names or lines[0][1])
    grid = Grid(np.arange(width)[None], names=names)
    order = _order(grid, lines, layout.columns)
    for number, cells in lines:
        even = max(order) < len(cells) <= width if names else len(cells) == width
        if not even or not all(cells[k] for k in order[:2]):
            raise ValueError(
                f"Line {number} lacks a cell or has one too many. Give each edge two nodes, and a "
                "weight on every line or on none."
            )
    first, second, *weight = (repr(grid.labels[k]) for k in order)
    weights = f"weights from {weight[0]}" if weight else "every weight 1"
    how = f"an edge list, {split}, with nodes from columns {first} and {second}, and {weights}"
    if weight and layout.decimal is None:
        check_marks({cells[order[2]] for _, cells in lines}, grid.labels[order[2]])
    return Graph([_edge(number, [cells[k] for k in order]) for number, cells in lines], size, how)


def _edge(number: int, cells: list[str]) -> Edge:
    weight = 1.0 if len(cells) == 2 else meaning(cells[2])
    if type(weight) is not float or not math.isfinite(weight):
        raise ValueError(
            f"Line {number} has the weight {cells[2]!r}. Make it a finite number, or choose the "
            "columns with --columns."
        )
    for cell in cells[:2]:
        if len(words := cell.split()) > 1 and all(map(_is_number, words)):
            raise ValueError(
                f"Line {number} has the node {cell!r}, which looks like several cells. Use one "
                "separator throughout, and no title that holds another."
            )
    return Edge(f"Line {number}", node_name(cells[0]), node_name(cells[1]), weight)


def _with_attributes(text: str, dictionaries: list[str]) -> tuple[str, list[str]]:
    """The numbers in the dictionary that networkx writes after each edge, as named columns."""
    pairs = (pair for entries in {*dictionaries} for pair in _ATTRIBUTE.findall(entries))
    keys = sorted({key for key, value in pairs if key == "weight" or _is_number(value)})

    def cells(entries: re.Match) -> str:
        found = {"weight": "1"} | dict(_ATTRIBUTE.findall(entries[0]))
        return "".join(" " + found.get(key, "absent").replace(" ", "") for key in keys)

    return re.sub(r" \{.*\}[ \t]*$", cells, text, flags=re.MULTILINE), ["source", "target", *keys]


def _is_number(cell: str) -> bool:
    return type(meaning(cell)) is float


def _filled(rows: Iterable[Row]) -> list[Row]:
    """The rows that are neither blank nor comments, as text."""
    lines = []
    for number, cells in rows:
        cells = [repr(cell) if isinstance(cell, float) else spelled(cell) for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not cells[0].startswith(("#", "%")):
            lines.append((number, cells))
    return lines


def _body(lines: list[Row], header: bool | None) -> tuple[list[Row], list[Row]]:
    """The header or the line of counts, if there is one; and the rows of edges."""
    counts = Counter(cell for _, cells in lines for cell in cells[:2])
    headers = [k for k, (_, cells) in enumerate(lines[:20]) if _is_header(cells, counts)]
    start = next((k for k in range(len(lines)) if _is_edge(lines, k)), None)
    if start is not None and header is not False and _is_title(lines[start:], counts, header):
        return _body(lines[start + 1 :], None)
    if header is not False and headers and (start is None or headers[0] <= start):
        start, header = headers[0] + 1, True
    elif header and start is not None:
        start += start == 0 or not _fits_above(lines[start - 1][1], lines[start][1])
    if start is None or start == len(lines):
        raise ValueError(
            "It is no saved model, UAI file, libDAI file or edge list. For an edge list, write two "
            "nodes and a weight on each line."
        )
    above, lines = lines[:start], lines[start:]
    nodes = {cell for _, cells in lines for cell in cells[:2]}
    for number, cells in above[: -1 if header else None]:
        if {*cells[:2]} & nodes and not all(map(str.isdecimal, cells)):
            raise ValueError(f"Line {number} starts like an edge, but has no weight. Give it one.")
    if header or (header is None and above and _fits_above(above[-1][1], lines[0][1])):
        return above[-1:], lines
    if header is None and _could_count(lines):
        raise ValueError(
            f"Line {lines[0][0]} could be an edge, or the numbers of nodes and edges. Give "
            "--header if it is the numbers, and --no-header if it is an edge."
        )
    return [], lines


def _is_title(lines: list[Row], counts: Counter, header: bool | None) -> bool:
    """Whether a first line such as "Study of 2024" only looks like an edge."""
    (number, cells), rest = lines[0], [row for _, row in lines[1:]]
    if len(rest) < 2 or len(cells) < 3 or any(counts[x] > 1 or _is_number(x) for x in cells[:2]):
        return False
    numbered = all(x.isdecimal() for row in rest for x in row[:2])
    if header or numbered or _is_header(rest[0], counts):
        return True
    if lines[1][0] > number + 1 and lines[-1][0] - lines[1][0] < 2 * len(rest) - 2:
        raise ValueError(
            f"Line {number} stands apart, and could be a title or an edge. Give --header if it is "
            "a title, and --no-header if it is an edge."
        )
    return False


def _fits_above(cells: list[str], edge: list[str]) -> bool:
    """Whether a line that is no edge counts the edges or names their columns, and is no title."""
    counts = len(cells) > 1 and all(map(str.isdecimal, cells))
    return counts or len({*cells}) == len(edge) > 2


def _could_count(lines: list[Row]) -> bool:
    first, nodes = lines[0][1], {cell for _, cells in lines[1:] for cell in cells[:2]}
    if not all(map(str.isdecimal, [*first, *nodes])) or not nodes or len({*first[:-1]}) > 1:
        return False
    size, top = int(first[0]), max(map(int, nodes))
    return int(first[-1]) == len(lines) - 1 and top + ("0" in nodes) <= size


def _is_edge(lines: list[Row], index: int) -> bool:
    """Whether a row is like those below it, rather than a title."""
    cells, last = lines[index][1], lines[-1][1]
    numeric = [*map(_is_number, cells)]
    if len(cells) == 2 == len(last):
        below = [cell for _, row in lines[index + 1 : index + 20] for cell in row]
        return all(numeric) or not below or not all(map(str.isdecimal, below))
    return len(cells) > 2 and (any(numeric[2:]) or all(numeric[:2]) or _is_number(cells[0]))


def _is_header(cells: list[str], counts: Counter) -> bool:
    """Whether a row names columns, as source,target and gene1,gene2 do, and no nodes."""
    if len(cells) < 2 or any(counts[x] > 1 or _is_number(x) for x in cells):
        return False
    names, pair = [cell.lower() for cell in cells], _pair(cells)
    paired = bool(pair) and sum(x.startswith(cells[pair[0]][:-1]) for x in counts) <= 2
    return paired or len({*names} & _ENDS) == 2 or bool({*names} & _WEIGHTS)


def _pair(names: list[str]) -> list[int]:
    """The only two columns whose names differ just in their last character, or none."""
    stems = [name[:-1] if len(name) > 3 else k for k, name in enumerate(names)]
    twins = [k for k, stem in enumerate(stems) if stems.count(stem) == 2]
    return twins if len(twins) == 2 else []


def _order(grid: Grid, lines: list[Row], columns: Sequence[str] | None) -> list[int]:
    """The columns of the two nodes, and that of the weight if there is one."""
    if columns is not None:
        order = grid.choose(columns, ()).cells[0].tolist()
        if len(order) not in (2, 3):
            raise ValueError(f"--columns names {len(order)} columns. {_CHOOSE}")
        return order
    names = [name.lower() for name in grid.names or ()]
    weights = [k for k, name in enumerate(names) if name in _WEIGHTS]
    rest = [k for k in range(len(grid.labels)) if k not in weights]
    rest = [k for k in rest if not names or names[k] not in _NO_WEIGHTS]
    ends = [k for k in rest if names and re.split(r"[ _.]", names[k])[0] in _ENDS]
    if len(ends) == 3 and {"i", "j"} - {*names}:  # J is then a coupling
        ends = [k for k in ends if names[k] != "j"]
    ends = ends if len(ends) == 2 else _pair(names)
    if not ends and sum(map(bool, names or grid.labels)) <= 3:
        ends = rest[:2]
        cells = (meaning(row[k]) for _, row in lines for k in ends if k < len(row))
        if odd := next((x for x in cells if type(x) is float and (x % 1 or x < 0)), None):
            raise ValueError(f"{odd:g} would be a node, but looks like a weight. {_CHOOSE}")
    others = [k for k in rest if k not in ends and not ID_NAME.fullmatch(grid.labels[k])]
    weights = weights or others
    if len(ends) < 2 or len(weights) > 1:
        doubt = "nodes" if len(ends) < 2 else "weights"
        raise ValueError(
            f"It is not clear which of the columns {listed(grid.labels, 8)} hold the {doubt}. "
            + _CHOOSE
        )
    return [*ends, *weights]
