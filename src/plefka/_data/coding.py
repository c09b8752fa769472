"""Coding of a table's columns as ±1 spins or as the states of categories."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from .._support.options import option
from .cells import PERHAPS_MISSING, Value, as_name, meaning, spelled
from .codes import check_codes
from .columns import FEW, MAX_LEVELS, Column, check_size, read_columns
from .grid import Grid, is_sparse
from .names import distinct
from .table import BLANK, CategoricalTable, Coding, Table, listed, table_option

AnyTable = TypeVar("AnyTable", Table, CategoricalTable)


def encode(
    grid: Grid,
    *,
    threshold: float | None = None,
    missing: Sequence[str] = (),
    positive: Sequence[str] = (),
    strict: bool = False,
) -> Table:
    """Code the grid as spins.

    Columns of IDs or free text are left out with a note, or raise an error if `strict` is true.
    """
    check_size(*grid.cells.shape)
    plain = not (missing or positive or grid.vocabulary is not None or grid.orders)
    if plain and (quick := _plain_numbers(grid, threshold)):
        return _finished(Table, quick[0], grid.labels, [quick[1]] * len(grid.labels))
    columns, notes = read_columns(grid, missing, strict, threshold=threshold)
    numeric = [column for column in columns if column.is_numeric]
    numbers = [dict.fromkeys(column.levels, "") for column in numeric]
    check_codes([column.name for column in numeric], numbers, ratings=False)
    columns = _preferring(positive, columns) if positive else columns
    pairs = Counter(tuple(c.levels) for c in columns if len(c.levels) == 2)
    spins, coding = zip(*(_spins(column, threshold, pairs) for column in columns), strict=True)
    notes += _notes_on_spins(columns, threshold, pairs)
    return _finished(Table, np.stack(spins, axis=1), [c.name for c in columns], coding, notes)


def categorise(
    grid: Grid, *, missing: Sequence[str] = (), strict: bool = False
) -> CategoricalTable:
    """Code the grid as states, with a separate set of levels for each column."""
    check_size(*grid.cells.shape)
    columns, notes = read_columns(grid, missing, strict, categorical=True)
    states, names = np.stack([*map(_states, columns)], axis=1), [c.name for c in columns]
    coding = [tuple(map(column.label, column.levels)) for column in columns]
    notes += [note for column in columns for note in _notes_on_levels(column)]
    lone = [
        f"{labels[state]!r} in {name!r}"
        for name, labels, column in zip(distinct(names), coding, states.T, strict=True)
        for state in np.flatnonzero(np.bincount(column[column >= 0]) == 1)
    ]
    if lone and len(states) > 2 * FEW:
        notes.append(f"Some levels occur only once, and may be typos or totals: {listed(lone)}.")
    table = _finished(CategoricalTable, states, names, coding, notes)
    scores = [{c.label(x): c.scores[x] for x in c.levels if x in c.scores} for c in columns]
    return replace(table, _scores=tuple(scores))


def categorise_together(grid: Grid) -> CategoricalTable:
    """Code a matrix of numbers as states, with the same sorted levels for every column."""
    check_size(*grid.cells.shape)
    cells = grid.cells.toarray() if is_sparse(grid.cells) else grid.cells
    levels, gaps = np.unique(cells), np.isnan(cells)
    levels = levels[~np.isnan(levels)]
    if len(levels) > MAX_LEVELS:
        raise ValueError(
            f"The array holds {len(levels):,} different values, but the limit is {MAX_LEVELS} "
            "levels. Group the values into bins, or pass a DataFrame, in which each column has "
            "separate levels."
        )
    if (empty := gaps.all(axis=0)).any():
        raise ValueError(f"Column {empty.argmax() + 1} is empty. Remove it.")
    states = np.where(gaps, -1, np.searchsorted(levels, cells)).astype(np.int8)
    coding = [tuple(map(spelled, levels.tolist()))] * len(grid.labels)
    return _finished(CategoricalTable, states, grid.labels, coding)


def places_of(grid: Grid, names: Sequence[str]) -> list[int]:
    """Return the index in `grid` of each column of an earlier table.

    Columns are matched by name if possible, and otherwise by position.
    """
    labels = [*distinct(grid.labels)]
    if grid.names is not None and set(names) <= set(labels):
        return [labels.index(name) for name in names]
    if len(labels) == len(names) and (grid.names is None or all(map(str.isdecimal, names))):
        return list(range(len(names)))
    raise ValueError(
        f"The data has the columns {listed(labels)}. Pass the {len(names)} columns that were "
        f"fitted: {listed(list(names))}."
    )


def recode(grid: Grid, names: Sequence[str], coding: Sequence[Coding]) -> np.ndarray:
    """Code new rows as spins with the coding of an earlier table, instead of inferring one."""
    places = places_of(grid, names)
    spins = np.empty((grid.cells.shape[0], len(names)), np.int8)
    for j, (place, pair) in enumerate(zip(places, coding, strict=True)):
        cells, which = grid.column(place)
        # Labels such as A and a have the same meaning, so they must be compared as names.
        key = as_name if meaning(pair[0]) == meaning(pair[1]) else meaning
        known: dict[Value, int] = {
            key(label): side for label, side in zip(pair, (-1, 1), strict=True) if label
        }
        unseen = None if all(pair) else -sum(known.values())
        known |= {None: -1} if pair[0] == BLANK else {}
        values = [None if meaning(cell) is None else key(cell) for cell in cells]
        sides = [known.get(v, 0 if v is None or v in PERHAPS_MISSING else unseen) for v in values]
        if None in sides:
            raise ValueError(
                f"Column {names[j]!r} holds {spelled(cells[sides.index(None)])!r}, but was fitted "
                f"with {pair[0]!r} and {pair[1]!r}. Use the same coding."
            )
        spins[:, j] = np.array(sides, np.int8)[which]
    return spins


def _plain_numbers(grid: Grid, threshold: float | None) -> tuple[np.ndarray, Coding] | None:
    """Code the whole matrix in one step if possible, and otherwise return None.

    This is possible if the matrix is all 0/1 or all ±1, or if it is sparse and has a threshold.
    """
    cells = grid.cells
    coding: Coding
    stored = cells.data if is_sparse(cells) else cells
    if threshold is None:
        ones = np.count_nonzero(stored == 1)
        if ones + np.count_nonzero(stored == 0) == stored.size:
            coding = ("False", "True") if stored.dtype == bool else ("0", "1")
        elif not is_sparse(cells) and ones + np.count_nonzero(stored == -1) == stored.size:
            coding = ("-1", "1")
        else:
            return None
    elif is_sparse(cells) and threshold >= 0 and not np.isnan(stored).any():
        coding = _threshold_coding(threshold)
    else:
        return None
    up = cells > (threshold or 0)
    spins = np.ascontiguousarray(up.toarray(order="C") if is_sparse(up) else up).view(np.int8)
    spins *= 2
    spins -= 1
    return spins, coding


def _preferring(positive: Sequence[str], columns: list[Column]) -> list[Column]:
    """Return the columns, with each label in `positive` ranked so that it becomes +1."""
    wanted = {key(label): label for label in positive for key in (meaning, str.casefold)}
    used, result = set(), []
    for column in columns:
        # An exact match tells A from a.
        exact = [level for level in column.levels if level in positive]
        chosen = exact or [level for level in column.levels if level in wanted]
        if len(chosen) > 1:
            raise ValueError(
                f"The {option('positive')} option names both labels of column {column.name!r}. "
                "Name only the label that should be +1."
            )
        used |= {*exact} or {wanted[level] for level in chosen}
        result.append(replace(column, ranks={chosen[0]: 1}) if chosen else column)
    if unused := [repr(label) for label in positive if label not in used]:
        raise ValueError(
            f"No column holds {listed(unused)}. The {option('positive')} option must name a label "
            "that occurs in the table."
        )
    return result


def _spins(column: Column, threshold: float | None, pairs: Counter) -> tuple[np.ndarray, Coding]:
    levels = column.levels
    if threshold is not None and column.is_numeric:
        up, coding = {level for level in levels if level > threshold}, _threshold_coding(threshold)
    else:
        if len(levels) == 1:
            # A constant column is coded like the other columns. For example, 1 becomes -1 in a
            # table of 1s and 2s.
            (only,) = levels
            shared = [pair for pair, _ in pairs.most_common() if only in pair]
            is_up = column.ranks.get(only) or isinstance(only, str) or only > 0
            fallback = (None, only) if is_up else (only, None)
            levels = list(shared[0] if shared and type(only) is not bool else fallback)
        labels = ["" if level is None else column.label(level) for level in levels]
        up, coding = {levels[1]}, (labels[0], labels[1])
    sides = [0 if value is None else 1 if value in up else -1 for value in column.values]
    return np.array(sides, np.int8)[column.which], coding


def _threshold_coding(threshold: float) -> Coding:
    return f"<= {threshold:g}", f"> {threshold:g}"


def _states(column: Column) -> np.ndarray:
    places = {level: state for state, level in enumerate(column.levels)}
    return np.array([places.get(value, -1) for value in column.values], np.int8)[column.which]


def _notes_on_spins(
    columns: list[Column], threshold: float | None, pairs: Counter
) -> Iterator[str]:
    """Yield notes on codings that follow the rules, but may not be what the user intended."""
    numeric = [column for column in columns if column.is_numeric]
    ticked = [repr(c.name) for c in columns if len(c.levels) == 1 and None in c.values]
    if ticked:
        yield (
            f"These columns hold only one value, apart from missing values: {listed(ticked)}. If a "
            "missing value there means no, write 0 instead."
        )
    unranked = [c for c in columns if len(c.levels) == 2 and not c.ranks]
    taken = [f"{c.label(c.levels[1])!r} in {c.name!r}" for c in unranked if _has_words(c)]
    if taken:
        yield (
            "In some columns, neither label clearly means yes, so the later one in the alphabet "
            f"was coded as +1: {listed(taken)}. To choose the label, use "
            f"{table_option('positive')}."
        )
    if threshold is not None:
        two = [c for c in numeric if len(c.levels) == 2]
        flat = [repr(c.name) for c in two if not c.levels[0] <= threshold < c.levels[1]]
        if flat:
            yield f"The threshold makes these binary columns constant: {listed(flat)}."
        return
    usual = [pair for pair, count in pairs.most_common(1) if count > 1]
    for column in numeric if usual and type(usual[0][0]) is float else ():
        if len(column.levels) == 2 and len({*column.levels} & {*usual[0]}) == 1:
            low, high = map(column.label, column.levels)
            yield (
                f"Column {column.name!r} is coded {low}/{high}, unlike other columns, and {high} "
                "was read as +1. If one of these values means a missing answer, name it with "
                f"{table_option('missing')}."
            )


def _has_words(column: Column) -> bool:
    return any(isinstance(level, str) for level in column.levels)


def _notes_on_levels(column: Column) -> Iterator[str]:
    """Yield notes on levels that follow the rules, but may not be what the user intended."""
    words = [level for level in column.levels if isinstance(level, str) and level != BLANK]
    if 0 < len(words) <= len(column.levels) / 2:
        yield (
            f"Column {column.name!r} has text among its numbers, which was kept as a level: "
            f"{listed([repr(column.label(x)) for x in words])}. If it means a missing answer, name "
            f"it with {table_option('missing')}."
        )


def _finished(
    kind: type[AnyTable],
    cells: np.ndarray,
    names: list[str],
    coding: Sequence[Coding],
    notes: Sequence[str] = (),
) -> AnyTable:
    """Build a table with unique column names, and add notes on renaming and on missing values."""
    table = kind(cells, distinct(names), tuple(coding), ())
    more: list[str] = [
        f"More than one column is named {old!r}, so a later one was renamed {new!r}."
        for old, new in zip(names, table.names, strict=True)
        if old != new
    ]
    if table.n_missing:
        rows = np.any(cells == (0 if kind is Table else -1), axis=1).sum()
        count = "1 value is" if table.n_missing == 1 else f"{table.n_missing:,} values are"
        more.append(f"{count} missing, in {rows:,} of {len(cells):,} rows.")
    return replace(table, notes=(*notes, *more))
