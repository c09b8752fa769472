"""Which lines of an edge list are edges, and which are comments, titles or its header."""

import re
from collections import Counter
from collections.abc import Iterable

from .._data.cells import PERHAPS_MISSING, meaning, spelled
from .._data.header import numbers_columns
from ._text import Row, split_rows

ENDS = {"source", "target", "from", "to", "i", "j", "u", "v", "src", "dst", "bait", "prey"}
WEIGHTS = {"weight", "coupling", "w", "value", "strength"}
_NODE_WORD = re.compile(r"node|vertex|gene|prot|interactor|item|var|spin|site|unit|neuron|name")
_REMARK = re.compile(r'^((?:[^"\n]|"[^"\n]*+")*?)[ \t]# .*', re.MULTILINE)


def is_number(cell: str) -> bool:
    return type(meaning(cell)) is float


def _is_missing(cell: str) -> bool:
    """Whether a cell spells out that it has no value, as NA does."""
    return bool(cell) and (meaning(cell) is None or meaning(cell) in PERHAPS_MISSING)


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


def without_remarks(text: str, decimal: str | None, comments: bool | None) -> str:
    """Drop the comments at the ends of lines, which start with an unquoted # between blanks.

    One that could be part of a name, as in "a,Item # 2", is refused unless `comments` decides.
    """
    if " # " not in text and "\t# " not in text:
        return text
    plain = _REMARK.sub(lambda line: line[1].rstrip(" \t"), text)
    if comments or split_rows(plain, decimal)[1].endswith("blanks"):
        return plain

    def kept(line: re.Match) -> str:
        start = line[1].rstrip(" \t")
        is_whole = start.endswith(('"', "}")) or is_number(re.split(r"[,;|\t]", start)[-1])
        if is_whole or start.lstrip()[:1] in "#%":
            return start
        if comments is None:
            number = text.count("\n", 0, line.start()) + 1
            raise ValueError(
                f"Line {number} has a # that could start a comment, or be part of a name. Give "
                "--comments if it starts a comment, and --no-comments if it is part of a name."
            )
        return line[0]

    return _REMARK.sub(kept, text)


def without_comments(lines: list[Row], text: str, comments: bool | None) -> list[Row]:
    """Drop the lines that start with an unquoted # or %.

    One that looks like an edge, as "#metoo,vote" does, is refused unless `comments` decides.
    """
    raw = text.split("\n")
    marked = {
        number
        for number, cells in lines
        if cells[0].startswith(("#", "%"))
        and not (raw[number - 1][:1] == '"' and len(cells) > 1 and cells[0].strip("#%"))
    }
    if marked and not comments:
        plain = [cells for number, cells in lines if number not in marked] or [lines[-1][1]]
        numbered = all(x.isdecimal() for cells in plain[len(plain) // 2 :] for x in cells[:2])
        edges = [x for x in lines if x[0] in marked and _is_marked_edge(x[1], plain[-1], numbered)]
        if edges and comments is None:
            raise ValueError(
                f"Line {edges[0][0]} could be a comment, or an edge from {edges[0][1][0]!r}. Give "
                "--comments if such lines are comments, and --no-comments if they are edges."
            )
        marked -= {number for number, _ in edges}
    return [line for line in lines if line[0] not in marked]


def _is_marked_edge(cells: list[str], edge: list[str], numbered: bool) -> bool:
    """Whether a line that starts with # or % has the shape of `edge`, and starts with a name."""
    name = cells[0].lstrip("#%")
    if len(cells) != len(edge) or len(cells) < 2 or not name[:1].strip() or name.endswith(":"):
        return False
    if {name.lower(), cells[1].lower()} <= ENDS:
        return False
    if numbered and (name.isdecimal() or not cells[1].isdecimal()):
        return False
    return all(is_number(x) for x, y in zip(cells[2:], edge[2:], strict=True) if is_number(y))


def body(lines: list[Row], header: bool | None, blanks: bool) -> tuple[list[Row], list[Row]]:
    """Return the header or the line of counts, if there is one, and the rows of edges.

    `blanks` says that the lines were split at blanks, so that a title has cells too.
    """
    counts = Counter(cell for _, cells in lines for cell in cells[:2])
    headers = [k for k, (_, cells) in enumerate(lines[:20]) if _is_header(cells, counts)]
    headers = [0] if lines and _has_default_names(lines, header, blanks) else headers
    start = next((k for k in range(len(lines)) if _is_edge(lines, k)), None)
    if start is not None and header is not False and _is_title(lines[start:], counts, header):
        return body(lines[start + 1 :], None, blanks)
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
    nodes = _nodes_of(lines)
    for number, cells in above[: -1 if header else None]:
        is_pair = len(cells) == 2 and not blanks and not any(map(is_number, cells))
        adjoins = is_pair and not header and number + 1 == lines[0][0] and len(lines[0][1]) > 2
        if adjoins or ({*cells[:2]} & nodes and not all(map(str.isdecimal, cells))):
            raise ValueError(
                f"Line {number} starts like an edge, but has no weight. Give it one, or remove it."
            )
    if header or (header is None and above and _fits_above(above[-1][1], lines[0][1])):
        return above[-1:], lines
    if header is None and _could_count(lines):
        raise ValueError(
            f"Line {lines[0][0]} could be an edge, or the numbers of nodes and edges. Give "
            "--header if it is the numbers, and --no-header if it is an edge."
        )
    first = lines[0][1]
    is_alone = len(first) == 2 and len(lines) > 1 and not {*first} & _nodes_of(lines[1:])
    if header is None and is_alone and first[0] != first[1] and not any(map(is_number, first)):
        raise _header_or_edge(lines[0])
    return [], lines


def _nodes_of(lines: list[Row]) -> set[str]:
    return {cell for _, cells in lines for cell in cells[:2]}


def _header_or_edge(line: Row) -> ValueError:
    return ValueError(
        f"Line {line[0]} ({', '.join(line[1])}) could be a header or an edge. Give --header if it "
        "is a header, and --no-header if it is an edge."
    )


def _has_default_names(lines: list[Row], header: bool | None, blanks: bool) -> bool:
    """Whether the first row is pandas' 0,1,2 or R's V1,V2,V3. Refuse one that could be an edge."""
    (number, first), stem = lines[0], lines[0][1][-1].rstrip("0123456789")
    if len(lines) < 2 or stem not in ("", "V") or not numbers_columns(first):
        return False
    alike = any(x.startswith(stem) and x[len(stem) :].isdecimal() for x in _nodes_of(lines[1:]))
    if not first[0] or not alike or (stem and len(first) > 2):
        return True
    # pandas puts nothing above its header, and "0 1" with a blank is how most edge lists start.
    if header is None and (stem or (number == 1 and not blanks)):
        raise _header_or_edge(lines[0])
    return False


def _is_title(lines: list[Row], counts: Counter, header: bool | None) -> bool:
    """Whether a first line such as "Study of 2024" only looks like an edge."""
    (number, cells), rest = lines[0], [row for _, row in lines[1:]]
    if len(rest) < 2 or len(cells) < 3 or any(counts[x] > 1 or is_number(x) for x in cells[:2]):
        return False
    if not header and _is_missing(cells[-1]):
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
    first, nodes = lines[0][1], _nodes_of(lines[1:])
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
    has_weight = any(numeric[2:]) or (len(cells) == len(last) and _is_missing(cells[-1]))
    return len(cells) > 2 and (has_weight or numeric[0])


def _is_header(cells: list[str], counts: Counter) -> bool:
    """Whether a row names columns, as source,target and gene1,gene2 do, and no nodes."""
    if len(cells) < 2 or any(counts[x] > 1 or is_number(x) for x in cells):
        return False
    names, pair = [cell.lower() for cell in cells], pair_of(cells)
    paired = bool(pair) and sum(x.startswith(cells[pair[0]][:-1]) for x in counts) <= 2
    # BRCA1,BRCA2 is such a pair too, so it needs a word for a node or the name of a third column.
    paired = paired and (bool(_NODE_WORD.search(names[pair[0]])) or _names_a_column(cells[2:]))
    return paired or len({*names} & ENDS) == 2 or bool({*names} & WEIGHTS)


def _names_a_column(cells: list[str]) -> bool:
    return any(cell and not _is_missing(cell) for cell in cells)


def pair_of(names: list[str]) -> list[int]:
    """The only two columns whose names differ just in their last character, or none."""
    stems = [name[:-1] if len(name) > 3 else k for k, name in enumerate(names)]
    twins = [k for k, stem in enumerate(stems) if stems.count(stem) == 2]
    return twins if len(twins) == 2 else []
