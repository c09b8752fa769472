"""Deciding, column by column, which cells are which state, and which columns are no variables."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .cells import PERHAPS_MISSING, Value, meaning, spelled
from .coding import ID_NAME, Column, check_size, final_notes, reason_to_leave_out
from .grid import Grid, is_sparse
from .table import CategoricalTable, listed

MAX_LEVELS = 64
_FEW = 10  # levels that a small table may well show only once or twice each
_SAMPLE = 300


def categorise(
    grid: Grid, *, missing: Sequence[str] = (), strict: bool = False
) -> CategoricalTable:
    """The grid as states. Id and text columns are left out with a note, or refused if `strict`."""
    check_size(*grid.cells.shape)
    absent = {(type(value), value) for value in map(meaning, missing)}
    columns, notes = [], []
    for index, name in enumerate(grid.labels):
        column = _read(grid, index, name, absent)
        reason = _reason_to_leave_out(column, strict)
        if reason is None:
            _check_levels(column)
            columns.append(column)
        elif strict:
            raise ValueError(f"Column {name} {reason}. Remove it.")
        elif column.levels or (grid.names and grid.names[index]):
            notes.append(f"Left out column {name!r}, which {reason}.")
    if not columns:
        raise ValueError(
            f"No column holds categorical data. {' '.join(notes[:3])} Give each variable a column "
            "of a few values that recur."
        )
    states = np.stack([_states(column) for column in columns], axis=1)
    names, more = final_notes([column.name for column in columns], states < 0)
    coding = tuple(tuple(map(column.label, column.levels)) for column in columns)
    notes += [note for column in columns for note in _doubts(column)]
    lone = [
        f"{labels[state]!r} in {name!r}"
        for name, labels, column in zip(names, coding, states.T, strict=True)
        for state in np.flatnonzero(np.bincount(column[column >= 0]) == 1)
    ]
    if lone and len(states) > 2 * _FEW:
        notes.append(f"Some levels occur once, as a typo or a total would: {listed(lone)}.")
    return CategoricalTable(states, names, coding, (*notes, *more))


def categorise_together(grid: Grid) -> CategoricalTable:
    """A matrix of numbers as states, with one sorted set of levels for all of its columns."""
    check_size(*grid.cells.shape)
    cells = grid.cells.toarray() if is_sparse(grid.cells) else grid.cells
    levels, gaps = np.unique(cells), np.isnan(cells)
    levels = levels[~np.isnan(levels)]
    if len(levels) > MAX_LEVELS:
        raise ValueError(
            f"The array holds {len(levels):,} different values, and the limit is {MAX_LEVELS} "
            "levels. Bin them, or pass a DataFrame, whose columns each have levels of their own."
        )
    for index in np.flatnonzero(gaps.all(axis=0))[:1]:
        raise ValueError(f"Column {index + 1} is empty. Remove it.")
    states = np.where(gaps, -1, np.searchsorted(levels, cells)).astype(np.int8)
    names, notes = final_notes(grid.labels, gaps)
    coding = (tuple(map(spelled, levels.tolist())),) * len(names)
    return CategoricalTable(states, names, coding, tuple(notes))


def starts_with_names(grid: Grid) -> bool:
    """Whether a first row of words is a header: most of them are none of their column's labels."""
    if grid.names is not None or grid.vocabulary is None or len(grid.cells) < 3:
        return False
    votes = []
    for codes in grid.cells[:_SAMPLE, :_SAMPLE].T:
        first, *rest = (meaning(grid.vocabulary[code]) for code in codes)
        if first is not None and len(set(rest)) < len(rest):
            votes.append(isinstance(first, str) and first not in rest)
    return 2 * sum(votes) > len(votes)


def _read(grid: Grid, index: int, name: str, absent: set[tuple[type, Value]]) -> Column:
    cells, which = grid.column(index)
    values = [None if (type(v), v) in absent else v for v in map(meaning, cells)]
    others = [v for v in values if v is not None and v not in PERHAPS_MISSING]
    words = [_word(cell) for cell, v in zip(cells, values, strict=True) if isinstance(v, bool)]
    letters = {word for word in words if len(word) == 1}
    # Among other labels "none" is a level, and N and F are no two spellings of false.
    if not any(isinstance(v, str) for v in others) and not (
        letters & {*"yn"} and letters & {*"tf"}
    ):
        values = [None if v in PERHAPS_MISSING else v for v in values]
    else:
        values = [
            _word(c) if isinstance(v, bool) else v for c, v in zip(cells, values, strict=True)
        ]
    order = (grid.orders or {}).get(name, ())
    ranks = {key: rank for rank, cell in enumerate(order) for key in (meaning(cell), _word(cell))}
    return Column(name, cells, values, which, ranks)


def _word(cell: Any) -> str:
    return spelled(cell).casefold()


def _is_scattered(column: Column) -> bool:
    """Whether its values hardly recur."""
    levels = len(column.levels)
    present = int(np.array([v is not None for v in column.values])[column.which].sum())
    return levels > max(present / 2, _FEW) or (levels == present > 2 and not column.is_numeric)


def _reason_to_leave_out(column: Column, strict: bool) -> str | None:
    count = len(column.levels)
    if count == 0 or (not strict and (column.is_numeric or count == 1)):
        return reason_to_leave_out(column, None, strict)
    if not strict and count > 2 and (ID_NAME.fullmatch(column.name) or _is_scattered(column)):
        return f"holds ids or free text ({count:,} different values)"
    return None


def _check_levels(column: Column) -> None:
    levels = column.levels
    if len(levels) > MAX_LEVELS or (column.is_numeric and _is_scattered(column)):
        why = f"the limit is {MAX_LEVELS}" if len(levels) > MAX_LEVELS else "they hardly recur"
        raise ValueError(
            f"Column {column.name!r} has {len(levels):,} different values "
            f"({listed([*map(column.label, levels[:3]), '...'])}), and {why}. Group them into a "
            "few levels, or leave the column out with --exclude."
        )


def _states(column: Column) -> np.ndarray:
    places = {level: state for state, level in enumerate(column.levels)}
    return np.array([places.get(value, -1) for value in column.values], np.int8)[column.which]


def _doubts(column: Column) -> Iterator[str]:
    """Notes on levels that follow the rules, but may not be what was meant."""
    words = [level for level in column.levels if isinstance(level, str)]
    if 0 < len(words) <= len(column.levels) / 2:
        yield (
            f"Column {column.name!r} has {listed([repr(column.label(x)) for x in words])} among "
            "its numbers, as a level. If that means no answer, name it with --missing."
        )
    for word in words:
        forms = {spelled(c) for c, v in zip(column.cells, column.values, strict=True) if v == word}
        if len(forms) > 1:
            yield (
                f"In column {column.name!r}, {listed(sorted(map(repr, forms)))} are one level. If "
                "they differ, rename them by more than letter case."
            )
