"""Classification of the lines of an edge list as edges, comments, titles or a header."""

import re
from collections import Counter
from collections.abc import Iterable

from .._data.cells import PERHAPS_MISSING, meaning, spelled
from .._data.header import numbers_columns
from .._support.options import option
from ._text import Row, split_rows

ENDS = {"source", "target", "from", "to", "i", "j", "u", "v", "src", "dst", "bait", "prey"}
WEIGHTS = {"weight", "coupling", "w", "value", "strength"}
_NODE_WORD = re.compile(r"node|vertex|gene|prot|interactor|item|var|spin|site|unit|neuron|name")
_REMARK = re.compile(r'^((?:[^"\n]|"[^"\n]*+")*?)[ \t]# .*', re.MULTILINE)


def is_number(cell: str) -> bool:
    return type(meaning(cell)) is float


def _is_missing(cell: str) -> bool:
    """Return whether a cell explicitly marks a missing value, as NA does."""
    return bool(cell) and (meaning(cell) is None or meaning(cell) in PERHAPS_MISSING)


def filled(rows: Iterable[Row]) -> list[Row]:
    """Return the rows that are not blank, with their cells as text and no trailing empty cells."""
    lines = []
    for number, cells in rows:
        cells = [repr(cell) if isinstance(cell, float) else spelled(cell) for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            lines.append((number, cells))
    return lines


def without_remarks(text: str, decimal: str | None, comments: bool | None) -> str:
    """Remove end-of-line comments, which start with an unquoted # that has whitespace around it.

    If the # could be part of a name, as in "a,Item # 2", `comments` decides. If `comments` is None,
    such a line raises an error.
    """
    if " # " not in text and "\t# " not in text:
        return text
    plain = _REMARK.sub(lambda line: line[1].rstrip(" \t"), text)
    if comments or split_rows(plain, decimal)[1].endswith("whitespace"):
        return plain

    def kept(line: re.Match) -> str:
        start = line[1].rstrip(" \t")
        is_whole = start.endswith(('"', "}")) or is_number(re.split(r"[,;|\t]", start)[-1])
        if is_whole or start.lstrip()[:1] in "#%":
            return start
        if comments is None:
            number = text.count("\n", 0, line.start()) + 1
            raise ValueError(
                f"Line {number} has a # that could start a comment or be part of a name. Pass "
                f"{option('comments', True)} if it starts a comment, or "
                f"{option('comments', False)} if it is part of a name."
            )
        return line[0]

    return _REMARK.sub(kept, text)


def without_comments(lines: list[Row], text: str, comments: bool | None) -> list[Row]:
    """Remove the lines that start with an unquoted # or %.

    If such a line looks like an edge, as "#metoo,vote" does, `comments` decides. If `comments` is
    None, the line raises an error.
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
                f"Line {edges[0][0]} could be a comment, or an edge from the node "
                f"{edges[0][1][0]!r}. Pass {option('comments', True)} if such lines are comments, "
                f"or {option('comments', False)} if they are edges."
            )
        marked -= {number for number, _ in edges}
    return [line for line in lines if line[0] not in marked]


def _is_marked_edge(cells: list[str], edge: list[str], numbered: bool) -> bool:
    """Return whether a line that starts with # or % could be an edge like the line `edge`."""
    name = cells[0].lstrip("#%")
    if len(cells) != len(edge) or len(cells) < 2 or not name[:1].strip() or name.endswith(":"):
        return False
    if {name.lower(), cells[1].lower()} <= ENDS:
        return False
    if numbered and (name.isdecimal() or not cells[1].isdecimal()):
        return False
    return all(is_number(x) for x, y in zip(cells[2:], edge[2:], strict=True) if is_number(y))


def body(lines: list[Row], header: bool | None, by_whitespace: bool) -> tuple[list[Row], list[Row]]:
    """Return the header of an edge list and its edges, without any titles above them.

    The header is a list of at most one line, which gives the column names or the numbers of nodes
    and edges. `by_whitespace` is true if the lines were split at whitespace. Each word of a title
    is then a cell, so the title can look like an edge.
    """
    counts = Counter(cell for _, cells in lines for cell in cells[:2])
    headers = [k for k, (_, cells) in enumerate(lines[:20]) if _is_header(cells, counts)]
    headers = [0] if lines and _has_default_names(lines, header, by_whitespace) else headers
    start = next((k for k in range(len(lines)) if _is_edge(lines, k)), None)
    if start is not None and header is not False and _is_title(lines[start:], counts, header):
        return body(lines[start + 1 :], None, by_whitespace)
    if header is not False and headers and (start is None or headers[0] <= start):
        start, header = headers[0] + 1, True
    elif header and start is not None:
        start += start == 0 or not _fits_above(lines[start - 1][1], lines[start][1])
    if start is None or start == len(lines):
        raise ValueError(
            "The file is not a saved model, a UAI file, a libDAI file or an edge list. An edge "
            "list needs two nodes on each line, and optionally a weight."
        )
    above, lines = lines[:start], lines[start:]
    nodes = _nodes_of(lines)
    for number, cells in above[: -1 if header else None]:
        is_pair = len(cells) == 2 and not by_whitespace and not any(map(is_number, cells))
        adjoins = is_pair and not header and number + 1 == lines[0][0] and len(lines[0][1]) > 2
        if adjoins or ({*cells[:2]} & nodes and not all(map(str.isdecimal, cells))):
            raise ValueError(
                f"Line {number} starts like an edge, but has no weight. Add a weight, or remove "
                "the line."
            )
    if header or (header is None and above and _fits_above(above[-1][1], lines[0][1])):
        return above[-1:], lines
    if header is None and _could_count(lines):
        raise ValueError(
            f"Line {lines[0][0]} could be an edge, or the numbers of nodes and edges. Pass "
            f"{option('header', True)} if it gives those numbers, or {option('header', False)} if "
            "it is an edge."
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
        f"Line {line[0]}, which holds {', '.join(map(repr, line[1]))}, could be a header or an "
        f"edge. Pass {option('header', True)} if it is a header, or {option('header', False)} if "
        "it is an edge."
    )


def _has_default_names(lines: list[Row], header: bool | None, by_whitespace: bool) -> bool:
    """Return whether the first row is the default header of pandas (0,1,2) or R (V1,V2,V3).

    Raise an error if the row could also be an edge and `header` does not decide.
    """
    (number, first), stem = lines[0], lines[0][1][-1].rstrip("0123456789")
    if len(lines) < 2 or stem not in ("", "V") or not numbers_columns(first):
        return False
    alike = any(x.startswith(stem) and x[len(stem) :].isdecimal() for x in _nodes_of(lines[1:]))
    if not first[0] or not alike or (stem and len(first) > 2):
        return True
    # pandas writes its header on line 1. Most whitespace-separated edge lists start with "0 1", so
    # in those files the row is taken as an edge.
    if header is None and (stem or (number == 1 and not by_whitespace)):
        raise _header_or_edge(lines[0])
    return False


def _is_title(lines: list[Row], counts: Counter, header: bool | None) -> bool:
    """Return whether the first line is a title that looks like an edge, such as "Study of 2024"."""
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
            f"Line {number} is separated from the lines below it, and could be a title or an edge. "
            f"Pass {option('header', True)} if it is a title, or {option('header', False)} if it "
            "is an edge."
        )
    return False


def _fits_above(cells: list[str], edge: list[str]) -> bool:
    """Return whether a line above the edges holds counts or column names, rather than a title."""
    counts = len(cells) > 1 and all(map(str.isdecimal, cells))
    return counts or len({*cells}) == len(edge) > 2


def _could_count(lines: list[Row]) -> bool:
    """Return whether the first line could give the numbers of nodes and edges."""
    first, nodes = lines[0][1], _nodes_of(lines[1:])
    if not all(map(str.isdecimal, [*first, *nodes])) or not nodes or len({*first[:-1]}) > 1:
        return False
    size, top = int(first[0]), max(map(int, nodes))
    return int(first[-1]) == len(lines) - 1 and top + ("0" in nodes) <= size


def _is_edge(lines: list[Row], index: int) -> bool:
    """Return whether the row at `index` resembles the edges below it, rather than a title."""
    cells, last = lines[index][1], lines[-1][1]
    numeric = [*map(is_number, cells)]
    if len(cells) == 2 == len(last):
        below = [cell for _, row in lines[index + 1 : index + 20] for cell in row]
        return all(numeric) or not below or not all(map(str.isdecimal, below))
    has_weight = any(numeric[2:]) or (len(cells) == len(last) and _is_missing(cells[-1]))
    return len(cells) > 2 and (has_weight or numeric[0])


def _is_header(cells: list[str], counts: Counter) -> bool:
    """Return whether a row names columns rather than nodes, as source,target and gene1,gene2 do."""
    if len(cells) < 2 or any(counts[x] > 1 or is_number(x) for x in cells):
        return False
    names, pair = [cell.lower() for cell in cells], pair_of(cells)
    paired = bool(pair) and sum(x.startswith(cells[pair[0]][:-1]) for x in counts) <= 2
    # The nodes BRCA1,BRCA2 also differ only in their last character. So such a pair is a header
    # only if it contains a word such as "gene", or if the row names a third column.
    paired = paired and (bool(_NODE_WORD.search(names[pair[0]])) or _names_a_column(cells[2:]))
    return paired or len({*names} & ENDS) == 2 or bool({*names} & WEIGHTS)


def _names_a_column(cells: list[str]) -> bool:
    return any(cell and not _is_missing(cell) for cell in cells)


def pair_of(names: list[str]) -> list[int]:
    """Return the two columns whose names differ only in their last character.

    Names of up to three characters are ignored. The result is empty unless there is exactly one
    such pair.
    """
    stems = [name[:-1] if len(name) > 3 else k for k, name in enumerate(names)]
    matching = [k for k, stem in enumerate(stems) if stems.count(stem) == 2]
    return matching if len(matching) == 2 else []
