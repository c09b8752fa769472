"""Detection of the titles, header, body and footnotes in a text file or a spreadsheet."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from .._data.cells import is_box, is_datum, is_filled, meaning, tidy
from .._data.grid import Grid, intern
from .._data.header import with_header
from ._text import Row

_SAMPLE = 300


def find_table(rows: Iterable[Row], header: bool | None, transpose: bool) -> tuple[Grid, list[str]]:
    """Return the table in these rows as a grid, with notes on the lines that were skipped."""
    empty: list[Row] = []
    remaining = _filled(rows, empty)
    head = list(itertools.islice(remaining, _SAMPLE))
    if not head:
        raise ValueError("The file is empty. It must hold a table with a row for each sample.")
    plain = [cells for _, cells in head if not _is_comment(cells)] or [head[-1][1]]
    width = Counter(len(cells) for cells in reversed(plain)).most_common(1)[0][0]
    values = Counter(meaning(cell) for _, cells in head for cell in cells)
    start = _first_table_row(head, width, values)
    notes = [f"Skipped line {number}, which is above the table." for number, _ in head[:start]]
    number, first = head[start]
    while _is_subheading(head, start + 1, values):
        line, headings = head.pop(start + 1)
        values.subtract(map(meaning, headings))
        notes.append(f"Skipped line {line}, which is a further row of headings.")
    if _is_comment(first) and tidy(first[0]) != "#":
        first = [tidy(first[0]).removeprefix("# "), *first[1:]]
    elif _is_comment(first) and len(first) == width + 1:
        first = first[1:]
    if len(first) == width - 1 and 2 * sum(map(is_datum, first)) < len(first):
        rows_below = [cells for _, cells in head[start + 1 :] if len(cells) == width]
        if not any(is_filled(cells[-1]) for cells in rows_below):
            first = [*first, ""]
        elif len({cells[0] for cells in rows_below}) == len(rows_below):
            first = ["", *first]  # R writes no heading above its row names.

    lines: list[int] = []
    body = itertools.chain([(number, first)], head[start + 1 :], remaining)
    even = _even(body, width, values, lines, notes)
    codes, vocabulary = intern(itertools.chain.from_iterable(even))
    cells = codes.reshape(-1, width)
    if transpose:
        return Grid(cells, vocabulary), notes  # The header is detected after transposing.
    grid = with_header(Grid(cells, vocabulary, lines=lines), header)
    unticked = [at for at, row in empty if len(row) == width > 1 and at > number]
    if unticked and all(is_box(map(meaning, grid.column(j)[0])) for j in range(width)):
        notes.append(
            f"Every column looks like a tick box, so {len(unticked):,} rows of empty cells were "
            "kept as samples with nothing ticked."
        )
        blanks = np.full((len(unticked), width), len(vocabulary), cells.dtype)
        order = np.argsort(places := [*(grid.lines or ()), *unticked])
        cells = np.vstack([grid.cells, blanks])[order]
        grid = Grid(cells, [*vocabulary, ""], grid.names, sorted(places))
    return grid, notes


def _filled(rows: Iterable[Row], empty: list[Row]) -> Iterator[Row]:
    """Yield the rows that are not blank, and append the blank rows to `empty`."""
    for row in rows:
        if any(map(is_filled, row[1])):
            yield row
        else:
            empty.append(row)


def _is_subheading(head: list[Row], index: int, values: Counter) -> bool:
    """Return whether the row at `index` is a further row of headings.

    Such a row consists of words that do not occur in the data, above columns whose values recur.
    """
    if index >= len(head) - 1:
        return False
    current, last = ([meaning(x) for x in head[k][1] if is_filled(x)] for k in (index, -1))
    above = [meaning(x) for x in head[index - 1][1] if is_filled(x)]
    counts = Counter(current + above)
    if not all(isinstance(x, str) for x in counts):
        return False
    # A heading may also be an answer in a different column, as "IP Address" is in Qualtrics files.
    answers = {x for x in counts if values[x] > counts[x]}
    placed = {(j, meaning(x)) for k in (index - 1, index) for j, x in enumerate(head[k][1])}
    below = ((j, meaning(x)) for _, cells in head[index + 1 :] for j, x in enumerate(cells))
    new = 4 * len(answers) < len(counts) and not any(x[1] in answers and x in placed for x in below)
    recurs = sum(not isinstance(x, str) or values[x] > 2 for x in last) > len(last) / 2
    return new and recurs and len(current) >= max(len(above) - 1, 2)


def _is_comment(cells: list) -> bool:
    return isinstance(cells[0], str) and cells[0][:1] == "#" and meaning(cells[0]) is not None


def _is_prose(cells: list, values: Counter) -> bool:
    """Return whether a row starts with text and holds none of the table's common values."""
    meanings = [meaning(cell) for cell in cells if is_filled(cell)]
    usual = any(x in (0, 1, -1) or values[x] > 2 for x in meanings)
    return isinstance(meanings[0], str) and not usual


def _first_table_row(head: list[Row], width: int, values: Counter) -> int:
    """Return the index of the header, or of the first row of data if there is no header."""

    def is_data(index: int) -> bool:
        cells = head[index][1]
        meanings = [meaning(cell) for cell in cells if is_filled(cell)]
        usual = [not isinstance(x, str) or values[x] > 2 for x in meanings]
        # Half of the cells in a title such as "Exported, 2024" are numbers. It is recognised by
        # being shorter than the data rows, or by having the header below it.
        below = [_repeats_nothing(row, values, width - 1) for _, row in head[index + 1 : index + 2]]
        title = not usual[0] and len(meanings) < width and (len(cells) != width or any(below))
        return not _is_comment(cells) and not title and 2 * sum(usual) >= len(usual)

    first = next(filter(is_data, range(len(head))), None)
    if first is None:
        return next((i for i, (_, cells) in enumerate(head) if len(cells) == width), 0)
    used = len({j for _, cells in head[first:] for j, cell in enumerate(cells) if is_filled(cell)})
    # In a small table, a data row can look like headings. So take the first row of full width as
    # the header.
    for index, (_, cells) in enumerate(head[:first]):
        filled = sum(map(is_filled, cells)) - (cells[0] == "#" and len(cells) in (2, width + 1))
        full = (
            width - 1 <= len(cells) <= width + 1 and max(used - 1, min(used, 2)) <= filled <= width
        )
        below = head[index + 1][1]
        # If there are several rows of headings, the first one names the columns, unless it only
        # groups them.
        stacked = head[index + 1][0] == head[index][0] + 1 and len({*cells}) == len(cells) == width
        outdone = index + 1 < first and (
            _is_comment(cells)
            or (_repeats_nothing(below, values, used) and not (stacked and filled >= used))
        )
        # A title such as "Study of 2024" has several cells when it is split at whitespace. It is
        # recognised by the gap between it and the table.
        apart = head[index + 1][0] > head[index][0] + 1 and len(cells) > 2
        outdone |= apart and sum(map(is_datum, cells)) == 1 and is_datum(cells[-1])
        if full and not outdone and (filled >= used or not _is_comment(cells)):
            return index
    return first


def _repeats_nothing(cells: list, values: Counter, used: int) -> bool:
    """Return whether a row is full of words that occur nowhere else, as a header is."""
    meanings = [meaning(cell) for cell in cells if is_filled(cell)]
    return len(meanings) >= used and all(isinstance(x, str) and values[x] == 1 for x in meanings)


def _even(
    rows: Iterable[Row], width: int, values: Counter, lines: list[int], notes: list[str]
) -> Iterator[list]:
    """Yield the rows without comments and footnotes, and check that each has `width` cells.

    The line number of each row is appended to `lines`.
    """
    footnotes: list[Row] = []
    for number, cells in rows:
        if lines and len(cells) != width and _is_comment(cells):
            continue
        if len(cells) > width and not any(map(is_filled, cells[width:])):
            cells = cells[:width]
        lone = width > 2 and not is_filled(cells[-1]) and " " in tidy(str(cells[0]))
        if lines and (len(cells) != width or lone) and _is_prose(cells, values):
            footnotes.append((number, cells))
            continue
        for row in [*footnotes, (number, cells)]:
            if len(row[1]) != width:
                raise ValueError(
                    f"Line {row[0]} has {len(row[1])} cells, but the other rows have {width}. Give "
                    "every row the same number of cells, and write a missing value as NA."
                )
            lines.append(row[0])
            yield row[1]
        footnotes.clear()
    notes += [f"Skipped line {number}, which is below the table." for number, _ in footnotes]
