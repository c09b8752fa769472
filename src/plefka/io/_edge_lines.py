"""Which lines of an edge list are edges, and which are comments, titles or its header."""

import re
from collections import Counter
from collections.abc import Iterable

from .._data.cells import meaning, spelled
from .._data.table import listed
from ._text import Row

ENDS = {"source", "target", "from", "to", "i", "j", "u", "v", "src", "dst", "bait", "prey"}
WEIGHTS = {"weight", "coupling", "w", "value", "strength"}


def is_number(cell: str) -> bool:
    return type(meaning(cell)) is float


def filled(rows: Iterable[Row]) -> list[Row]:
    """The rows that are not blank, as text."""
    lines = []
    for number, cells in rows:
        cells = [repr(cell) if isinstance(cell, float) else spelled(cell) for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            lines.append((number, cells))
    return lines


def without_comments(lines: list[Row], text: str) -> tuple[list[Row], list[Row]]:
    """The other rows, and the comments. A name such as #metoo is quoted, or a second node too."""
    raw, seconds = text.split("\n"), {cells[1] for _, cells in lines if len(cells) > 1}
    kept: list[Row] = []
    comments: list[Row] = []
    for number, cells in lines:
        is_name = len(cells) > 1 and (raw[number - 1][:1] == '"' or cells[0] in seconds)
        is_comment = cells[0].startswith(("#", "%")) and not (is_name and cells[0].strip("#%"))
        (comments if is_comment else kept).append((number, cells))
    return kept, comments


def doubts(lines: list[Row], comments: list[Row], guessed: bool) -> str:
    """For the reading: lines of named nodes that were taken one way, and could be meant another."""
    counts, said = Counter(cell for _, cells in lines for cell in cells[:2]), []
    (number, first), named = lines[0], not all(map(str.isdecimal, counts))
    if guessed and named and len(first) == 2 and counts[first[0]] == counts[first[1]] == 1:
        said.append(f"line {number} is an edge, unless you give --header")
    like = (k for k, x in comments if len(x) == len(first) and x[0][1:] and x[1] in counts)
    if named and (numbers := [*map(str, like)]):
        said.append(f"line {listed(numbers)} is a comment, unless you quote its first name")
    return f" ({'; '.join(said)})" if said else ""


def body(lines: list[Row], header: bool | None) -> tuple[list[Row], list[Row]]:
    """The header or the line of counts, if there is one; and the rows of edges."""
    counts = Counter(cell for _, cells in lines for cell in cells[:2])
    headers = [k for k, (_, cells) in enumerate(lines[:20]) if _is_header(cells, counts)]
    headers = [0] if lines and _numbers_columns(lines) else headers
    start = next((k for k in range(len(lines)) if _is_edge(lines, k)), None)
    if start is not None and header is not False and _is_title(lines[start:], counts, header):
        return body(lines[start + 1 :], None)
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


def _numbers_columns(lines: list[Row]) -> bool:
    """Whether the first row is pandas' 0,1,2 or R's V1,V2,V3, and no nodes are named like that."""
    first = lines[0][1]
    cells, nodes = first[not first[0] :], (x for _, row in lines[1:] for x in row[:2])
    for stem, start in ("", 0), ("V", 1):
        if cells == [f"{stem}{k + start}" for k in range(max(len(cells), 2))]:
            alike = any(re.fullmatch(stem + r"\d+", x) for x in nodes)
            return len(lines) > 1 and (not first[0] or not alike)
    return False


def _is_title(lines: list[Row], counts: Counter, header: bool | None) -> bool:
    """Whether a first line such as "Study of 2024" only looks like an edge."""
    (number, cells), rest = lines[0], [row for _, row in lines[1:]]
    if len(rest) < 2 or len(cells) < 3 or any(counts[x] > 1 or is_number(x) for x in cells[:2]):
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
    numeric = [*map(is_number, cells)]
    if len(cells) == 2 == len(last):
        below = [cell for _, row in lines[index + 1 : index + 20] for cell in row]
        return all(numeric) or not below or not all(map(str.isdecimal, below))
    return len(cells) > 2 and (any(numeric[2:]) or all(numeric[:2]) or is_number(cells[0]))


def _is_header(cells: list[str], counts: Counter) -> bool:
    """Whether a row names columns, as source,target and gene1,gene2 do, and no nodes."""
    if len(cells) < 2 or any(counts[x] > 1 or is_number(x) for x in cells):
        return False
    names, pair = [cell.lower() for cell in cells], pair_of(cells)
    paired = bool(pair) and sum(x.startswith(cells[pair[0]][:-1]) for x in counts) <= 2
    return paired or len({*names} & ENDS) == 2 or bool({*names} & WEIGHTS)


def pair_of(names: list[str]) -> list[int]:
    """The only two columns whose names differ just in their last character, or none."""
    stems = [name[:-1] if len(name) > 3 else k for k, name in enumerate(names)]
    twins = [k for k, stem in enumerate(stems) if stems.count(stem) == 2]
    return twins if len(twins) == 2 else []
