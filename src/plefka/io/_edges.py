"""The reader of edge lists, which finds the columns of the nodes and of the weights."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._data.cells import meaning
from .._data.columns import ID_NAME
from .._data.grid import Grid
from .._data.numbers import check_marks, with_mark
from .._data.table import listed
from .._support.memory import check_memory
from .._support.options import option
from ._edge_lines import (
    ENDS,
    WEIGHTS,
    body,
    filled,
    is_number,
    pair_of,
    without_comments,
    without_remarks,
)
from ._graph import Edge, Graph, node_names
from ._text import Row, split_rows

_NO_WEIGHTS = {"", "id", "index", "key", "label", "type", "time", "timestamp", "year"}
_ATTRIBUTE = re.compile(r"'([^']+)': (?:np\.\w+\()?([^,})]+)")
_DICTIONARY = re.compile(r"([ ,;\t])(\{.*\})[ \t]*$", re.MULTILINE)
_LINE_COST = 600  # peak bytes of memory per line, including building the model


class EdgeOptions(NamedTuple):
    """The arguments of `read_model` that describe the layout of an edge list."""

    columns: Sequence[str] | None
    header: bool | None
    decimal: str | None
    comments: bool | None


def read_edges(text: str, layout: EdgeOptions) -> Graph:
    """Parse an edge list, in which each row has two nodes and a weight that defaults to 1."""
    count = text.count("\n") + 1
    check_memory(
        _LINE_COST * count + 8 * len(text), f"Reading a list of {count:,} edges", "Use fewer edges."
    )
    names: list[str] | None = None
    text = without_remarks(text, layout.decimal, layout.comments)
    if re.search(r"^p +(edge|col) ", text, re.MULTILINE):  # DIMACS
        text = re.sub(r"^(c\b.*|p +\w+ +|e +)", "", text, flags=re.MULTILINE)
        layout = layout._replace(header=True)
    if dictionaries := [entries for _, entries in _DICTIONARY.findall(text)]:
        text, names = _with_attributes(text, dictionaries)
    rows, split = split_rows(text, layout.decimal)
    kept = without_comments(filled(rows), text, layout.comments)
    above, lines = body(kept, layout.header, by_whitespace=split.endswith("whitespace"))
    last, size = above[-1][1] if above else [], None
    if len(last) > 1 and all(map(str.isdecimal, last)) and last[0] != "0":
        size, count = int(last[0]), int(last[-1])
        split += f"; line {above[-1][0]} gives the numbers of nodes and edges"
        if count != len(lines):
            raise ValueError(
                f"Line {above[-1][0]} says that there are {count:,} edges, but {len(lines):,} "
                "follow. Copy the file again, or correct that line."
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
                f"Line {number} has too few or too many cells. Each edge needs two nodes, and "
                "either every edge or none must have a weight."
            )
    first, second, *weight = (repr(grid.labels[k]) for k in order)
    weights = f"weights in column {weight[0]}" if weight else "a weight of 1 on every edge"
    how = f"an edge list ({split}) with nodes in columns {first} and {second}, and {weights}"
    if weight and layout.decimal is None:
        check_marks({cells[order[2]] for _, cells in lines}, grid.labels[order[2]])
    nodes = node_names({cells[k] for _, cells in lines for k in order[:2]})
    # If the file states the number of nodes, they are numbers, so 01 is the same node as 1.
    if size is not None:
        nodes = {cell: str(int(x)) if x.isdecimal() else x for cell, x in nodes.items()}
    edges = [_edge(at, [cells[k] for k in order], nodes, layout.decimal) for at, cells in lines]
    heading = (names[order[2]] if names else "") if weight else None
    return Graph(edges, size, how, heading)


def _edge(number: int, cells: list[str], nodes: dict[str, str], decimal: str | None) -> Edge:
    written = cells[2] if len(cells) > 2 else 1.0
    weight = meaning(written if decimal is None else with_mark(written, decimal))
    if type(weight) is not float or not math.isfinite(weight):
        raise ValueError(
            f"Line {number} has the weight {cells[2]!r}, which is not a finite number. Correct it, "
            f"or choose other columns with the {option('columns')} option."
        )
    for cell in cells[:2]:
        if len(words := cell.split()) > 1 and all(map(is_number, words)):
            raise ValueError(
                f"Line {number} has the node {cell!r}, which looks like several cells. Use the "
                "same separator on every line, and remove any title that contains a different one."
            )
    return Edge(f"Line {number}", nodes[cells[0]], nodes[cells[1]], weight)


def _with_attributes(text: str, dictionaries: list[str]) -> tuple[str, list[str]]:
    """Turn the attribute dictionary that networkx writes after each edge into numeric columns.

    Return the new text and the names of its columns.
    """
    pairs = (pair for entries in {*dictionaries} for pair in _ATTRIBUTE.findall(entries))
    keys = sorted({key for key, value in pairs if key == "weight" or is_number(value)})

    def cells(entries: re.Match) -> str:
        found = {"weight": "1"} | dict(_ATTRIBUTE.findall(entries[0]))
        return "".join(entries[1] + found.get(key, "absent").replace(" ", "") for key in keys)

    return _DICTIONARY.sub(cells, text), ["source", "target", *keys]


def _order(grid: Grid, lines: list[Row], columns: Sequence[str] | None) -> list[int]:
    """Return the indices of the two node columns, followed by the weight column if there is one."""
    if columns is not None:
        order = grid.choose(columns, ()).cells[0].tolist()
        if len(order) not in (2, 3):
            raise ValueError(
                f"The {option('columns')} option names {len(order)} columns, but an edge needs 2 "
                f"or 3. {_how_to_choose()}"
            )
        return order
    names = [name.lower() for name in grid.names or ()]
    weights = [k for k, name in enumerate(names) if name in WEIGHTS]
    rest = [k for k in range(len(grid.labels)) if k not in weights]
    rest = [k for k in rest if not names or names[k] not in _NO_WEIGHTS]
    ends = [k for k in rest if names and re.split(r"[ _.]", names[k])[0] in ENDS]
    if len(ends) == 3 and {"i", "j"} - {*names}:  # Without a column named i, J is the coupling.
        ends = [k for k in ends if names[k] != "j"]
    ends = ends if len(ends) == 2 else pair_of(names)
    if not ends and sum(map(bool, names or grid.labels)) <= 3:
        ends = rest[:2]
        cells = (meaning(row[k]) for _, row in lines for k in ends if k < len(row))
        if odd := next((x for x in cells if type(x) is float and (x % 1 or x < 0)), None):
            raise ValueError(
                f"The value {odd:g} is in a column of nodes, but looks like a weight. "
                f"{_how_to_choose()}"
            )
    others = [k for k in rest if k not in ends and not ID_NAME.fullmatch(grid.labels[k])]
    weights = weights or others
    if len(ends) < 2 or len(weights) > 1:
        unclear = "nodes" if len(ends) < 2 else "weights"
        raise ValueError(
            f"It is not clear which of the columns {listed(grid.labels, 8)} hold the {unclear}. "
            + _how_to_choose()
        )
    return [*ends, *weights]


def _how_to_choose() -> str:
    return (
        f"Use the {option('columns')} option to name the two columns of nodes, followed by the "
        "column of weights if there is one."
    )
