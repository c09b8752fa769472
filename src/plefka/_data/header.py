"""Detection of whether the first row of a table is a header or data."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .cells import is_box, is_datum, is_filled, meaning, spelled
from .grid import Grid

_SAMPLE = 300  # the number of rows and of columns that are examined


def numbers_columns(cells: Sequence[Any], start: int = 0) -> bool:
    """Return whether a row is the default header of pandas (0, 1, 2) or R (V1, V2, V3).

    Empty cells, such as the one above an index, are ignored. Whether such a row could also be data
    depends on the type of file, so the caller decides that.
    """
    values = [value for value in map(meaning, cells) if value is not None]
    by_pandas = all(type(x) is float and x == k for k, x in enumerate(values, start))
    return len(values) > 1 and (by_pandas or all(x == f"v{k}" for k, x in enumerate(values, 1)))


def with_header(grid: Grid, header: bool | None) -> Grid:
    """Use the first row as the column names, if `header` is true or a header is detected.

    Detection is used only if `header` is None.
    """
    sample = grid.rows(_SAMPLE, _SAMPLE)
    if not (_is_header(sample) if header is None else header):
        return grid
    (names,) = grid.rows(1)
    # Files that were concatenated repeat their header, so drop every copy of it.
    kept = np.flatnonzero((grid.cells != grid.cells[0]).any(axis=1))
    ticks = all(is_box(map(meaning, column)) for column in zip(*sample[1:], strict=True))
    if (ticks and len(sample) > 2) or not any(isinstance(meaning(name), str) for name in names):
        kept = np.arange(1, len(grid.cells))
    lines = None if grid.lines is None else [grid.lines[row] for row in kept.tolist()]
    row_names = grid.row_names and [grid.row_names[row] for row in kept.tolist()]
    names = ["" if name is None else spelled(name) for name in names]
    return replace(grid, cells=grid.cells[kept], names=names, lines=lines, row_names=row_names)


def _is_header(sample: list[list]) -> bool:
    """Return whether the first row is unlike the rest in at least half the informative columns."""
    first = [meaning(cell) for cell in sample[0]]
    filled = [value for value in first if value is not None]
    if len(filled) > 2 and (numbers_columns(sample[0]) or numbers_columns(sample[0], 1)):
        below = {meaning(cell) for row in sample[1:] for cell in row[1:]}
        if filled[-1] not in below or len(below - {None}) <= 2:
            return True
    if len(sample) == 1:
        return any(isinstance(value, str) for value in first)
    index = [meaning(row[0]) for row in sample[1:6]]
    named = len(index) > 3 and len({*first}) == len(first)
    numbered = first[0] is None and index == [*range(len(index))]
    if numbered and (named or first[1:] == [0] or numbers_columns(sample[0])):
        return True  # pandas writes no heading above its row numbers.
    used = [any(map(is_filled, column)) for column in zip(*sample[1:], strict=True)]
    gaps = None in itertools.compress(first[1:], used[1:])
    votes, weak_votes = [], []
    for j, value in enumerate(first):
        rest = {meaning(row[j]) for row in sample[1:] if row != sample[0]} - {None}
        column = [row[j] for row in sample[1:]]
        if isinstance(value, str) and rest == {value} and not all(map(is_filled, column)):
            # A tick box may use its column name as its mark. If so, no other column has that mark.
            votes.append(first.count(value) == 1 and not gaps)
            continue
        if value is None or not rest:
            continue
        word = isinstance(value, str) and value not in rest and len(rest) > 2
        if type(value) not in map(type, rest) or (word and sum(map(is_datum, rest)) >= 2):
            votes.append(True)
        elif len(rest) <= 2:
            unseen = value not in rest and not isinstance(value, bool)
            unseen &= isinstance(value, str) or (value % 1 == 0 and len(sample) > 3)
            elsewhere = any(value == meaning(cell) for row in sample[1:20] for cell in row)
            votes.append(unseen and (len(rest) == 2 or (isinstance(value, str) and not elsewhere)))
        elif not isinstance(value, str):
            votes.append(False)
        elif len(rest) < len(column):
            # In a column of many recurring words, a new word may be a heading or just a rare
            # answer.
            weak_votes.append(word)
    if not votes:
        return 2 * sum(weak_votes) > len(weak_votes)
    return 2 * sum(votes) >= len(votes)
