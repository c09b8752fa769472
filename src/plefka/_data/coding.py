"""Deciding, column by column, which cells are +1, which -1, and which columns are no spins."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._support.memory import check_memory
from .cells import PERHAPS_MISSING, Value, meaning, spelled
from .grid import Grid, is_sparse
from .table import Coding, Table, listed

MAX_COLUMNS = 20_000
ID_NAME = re.compile(
    r"(?i:(.*[ _.-])?id|index|row|subject|participant|respondent|timestamp|unnamed: 0)|.*[a-z]I[dD]"
)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class Column(NamedTuple):
    """A column's cells, and what they mean."""

    name: str
    cells: list[Any]  # the distinct ones
    values: list[Value]  # what each means
    which: np.ndarray  # each row's index into both
    ranks: dict[Value, int]  # the order of its values, if the data states one

    @property
    def levels(self) -> list[Any]:
        """The distinct values, from the one that would be -1 upwards."""
        present = {value for value in self.values if value is not None}
        return sorted(present, key=lambda x: (self.ranks.get(x, 0), isinstance(x, str), x))

    @property
    def is_numeric(self) -> bool:
        return all(type(value) is float for value in self.values if value is not None)

    def label(self, level: Any) -> str:
        return spelled(self.cells[self.values.index(level)]) if level in self.values else ""


def encode(
    grid: Grid, *, threshold: float | None = None, missing: Sequence[str] = (), strict: bool = False
) -> Table:
    """The grid as spins. Id and text columns are left out with a note, or refused if `strict`."""
    check_size(*grid.cells.shape)
    quick = (
        None
        if missing or grid.vocabulary is not None or grid.orders
        else _plain_numbers(grid, threshold)
    )
    if quick is not None:
        return _finished(quick[0], grid.labels, [quick[1]] * len(grid.labels), [])

    absent = {(type(value), value) for value in map(meaning, missing)}
    columns, notes = [], []
    for index, name in enumerate(grid.labels):
        column = _read(grid, index, name, absent)
        reason = reason_to_leave_out(column, threshold, strict)
        if reason is None:
            _check_binary(column, grid, threshold)
            columns.append(column)
        elif strict:
            raise ValueError(f"Column {name} {reason}. Remove it, or give it two values.")
        elif column.levels or (grid.names and grid.names[index]):
            notes.append(f"Left out column {name!r}, which {reason}.")
    if not columns:
        raise ValueError(
            f"No column holds binary data. {' '.join(notes[:3])} Give each spin a column of two "
            "values, such as 0 and 1, or use --categorical (categorical=True) for more."
        )
    pairs = Counter(tuple(c.levels) for c in columns if len(c.levels) == 2)
    coded = [_code(column, threshold, pairs) for column in columns]
    notes += _doubts(columns, threshold, pairs)
    spins = np.stack([spins for spins, _ in coded], axis=1)
    return _finished(spins, [c.name for c in columns], [coding for _, coding in coded], notes)


def check_size(rows: int, columns: int) -> None:
    """Refuse a table that is empty or too large."""
    if rows == 0 or columns == 0:
        raise ValueError(
            f"The table is empty: it has {rows} rows and {columns} columns of data. Give it a row "
            "for each sample and a column for each spin."
        )
    if columns > MAX_COLUMNS:
        hint = "If the spins are its rows, use --transpose (in Python, data.T). Otherwise choose"
        raise ValueError(
            f"The table has {rows:,} rows and {columns:,} columns, and the limit is "
            f"{MAX_COLUMNS:,} spins. {hint if rows < columns else 'Choose'} some with --columns."
        )
    check_memory(4 * rows * columns, f"A table of {rows:,} × {columns:,}", "Use fewer rows.")


def _plain_numbers(grid: Grid, threshold: float | None) -> tuple[np.ndarray, Coding] | None:
    """The whole matrix at once, if it is all 0/1 or all ±1, or is sparse and has a threshold."""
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


def _read(grid: Grid, index: int, name: str, absent: set[tuple[type, Value]]) -> Column:
    cells, which = grid.column(index)
    values = [None if (type(v), v) in absent else v for v in map(meaning, cells)]
    words = {v for v in values if isinstance(v, str)} - PERHAPS_MISSING
    others = {v for v in values if v is not None} - PERHAPS_MISSING
    if not (len(others) == 1 and words):
        values = [None if v in PERHAPS_MISSING else v for v in values]
    elif words == {"+"}:
        values = [{"+": True, "-": False}.get(str(v), v) for v in values]
    if len(words) == 1 and len(others) == 2 and not any(type(v) is float for v in values):
        # Beside a label such as "m", "f" is a label too, and not false.
        values = [
            spelled(cell).casefold() if isinstance(v, bool) else v
            for cell, v in zip(cells, values, strict=True)
        ]
    ranks = {meaning(cell): rank for rank, cell in enumerate((grid.orders or {}).get(name, ()))}
    return Column(name, cells, values, which, ranks)


def reason_to_leave_out(column: Column, threshold: float | None, strict: bool) -> str | None:
    """Why a column is no spin, to follow "which"; None if it is one, or is an error."""
    levels, rows = column.levels, len(column.which)
    if not levels:
        return "is empty"
    if column.is_numeric:
        if strict or len(levels) <= 2:
            return None
        numbers = np.array(column.values, float)[column.which]
        distinct = len(levels) == rows
        counting = distinct and np.all(np.diff(numbers) > 0) and (rows > 5 or numbers[0] in (0, 1))
        codes = distinct and threshold is None and rows >= 10 and np.all(numbers % 1 == 0)
        is_id = counting or codes or ID_NAME.fullmatch(column.name)
        return "looks like an id" if is_id else None
    if len(levels) <= 2:
        only_a_word = len(levels) == 1 and isinstance(levels[0], str)
        return f"holds only the text {column.label(levels[0])!r}" if only_a_word else None
    counts = np.bincount(column.which)
    known = sum(
        n for n, v in zip(counts, column.values, strict=True) if isinstance(v, float | bool)
    )
    present = sum(n for n, v in zip(counts, column.values, strict=True) if v is not None)
    # A column that is mostly numbers or yes and no has a stray cell, which must not pass unseen.
    if known > present / 2 and not ID_NAME.fullmatch(column.name):
        return None
    return f"holds text ({len(levels)} different values)"


def _check_binary(column: Column, grid: Grid, threshold: float | None) -> None:
    levels = column.levels
    mixed = any(isinstance(v, str) for v in levels) and any(type(v) is float for v in levels)
    if column.is_numeric and len(levels) > 2 and threshold is None:
        rarest = min(levels, key=lambda level: len(_rows_of(column, level)))
        raise ValueError(
            f"Column {column.name!r} is not binary: it has {len(levels)} values "
            f"({listed([spelled(level) for level in levels])}), with {spelled(rarest)} on "
            f"{grid.place(_rows_of(column, rarest)[0])}. Use --threshold T to make values above T "
            "+1 (in Python, data > T), --categorical to keep every value as a state "
            "(categorical=True), --missing for a code that means no answer, or --exclude."
        )
    commas = [cell.strip() for cell in column.cells if isinstance(cell, str) and "," in cell]
    if column.is_numeric and commas and all(map(_THOUSANDS.fullmatch, commas)) and threshold:
        raise ValueError(
            f"Column {column.name!r} holds {commas[0]!r}, whose comma could mark thousands or "
            "decimals. Save the numbers with a decimal point and no grouping."
        )
    if not column.is_numeric and (len(levels) > 2 or mixed):
        odd = [level for level in levels if isinstance(level, str)] or levels
        stray = min(odd, key=lambda level: len(_rows_of(column, level)))
        raise ValueError(
            f"Column {column.name!r} has the stray value {column.label(stray)!r} on "
            f"{grid.place(_rows_of(column, stray)[0])}. Correct it, count it as missing with "
            "--missing, leave the column out with --exclude, or use --categorical."
        )


def _rows_of(column: Column, level: Any) -> np.ndarray:
    return np.flatnonzero(np.array([value == level for value in column.values])[column.which])


def _code(column: Column, threshold: float | None, pairs: Counter) -> tuple[np.ndarray, Coding]:
    levels = column.levels
    if threshold is not None and column.is_numeric:
        up, coding = {level for level in levels if level > threshold}, _threshold_coding(threshold)
    else:
        if len(levels) == 1:
            # A constant column takes its side from the others: 1 is -1 in a table of 1 and 2.
            (only,) = levels
            shared = [pair for pair, _ in pairs.most_common() if only in pair]
            fallback = (None, only) if only > 0 else (only, None)
            levels = list(shared[0] if shared and column.is_numeric else fallback)
        labels = ["" if level is None else column.label(level) for level in levels]
        up, coding = {levels[1]}, (labels[0], labels[1])
    sides = [0 if value is None else 1 if value in up else -1 for value in column.values]
    return np.array(sides, np.int8)[column.which], coding


def _doubts(columns: list[Column], threshold: float | None, pairs: Counter) -> Iterator[str]:
    """Notes on codings that follow the rules, but may not be what was meant."""
    numeric = [column for column in columns if column.is_numeric]
    ticked = [repr(c.name) for c in columns if len(c.levels) == 1 and None in c.values]
    if ticked:
        yield f"Only one value and gaps are in {listed(ticked)}. If a gap means no, write 0 there."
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
                f"Column {column.name!r} is coded {low}/{high}, unlike others, so {high} is +1. "
                "If one of them means no answer, name it with --missing."
            )


def _threshold_coding(threshold: float) -> Coding:
    return f"<= {threshold:g}", f"> {threshold:g}"


def _finished(spins: np.ndarray, names: list[str], coding: list[Coding], notes: list[str]) -> Table:
    distinct, more = final_notes(names, None if spins.all() else spins == 0)
    return Table(spins, distinct, tuple(coding), (*notes, *more))


def final_notes(names: list[str], gaps: np.ndarray | None) -> tuple[tuple[str, ...], list[str]]:
    """The names made distinct, and notes on that and on the missing cells."""
    names, notes = list(names), []
    taken: set[str] = set()
    for i, name in enumerate(names):
        copy = 1
        while names[i] in taken:
            copy += 1
            names[i] = f"{name} ({copy})"
        if copy > 1:
            notes.append(f"Another column is also named {name!r}; this one is {names[i]!r}.")
        taken.add(names[i])
    if gaps is not None and gaps.any():
        notes.append(
            f"{gaps.sum():,} cells are missing, in {gaps.any(axis=1).sum():,} of {len(gaps):,} "
            "rows. The rest of each row is used."
        )
    return tuple(names), notes


def recode(grid: Grid, names: Sequence[str], coding: Sequence[Coding]) -> np.ndarray:
    """New rows as spins, by the coding of an earlier table rather than by their own values."""
    labels = grid.labels
    if grid.names is not None and set(names) <= set(labels):
        places = [labels.index(name) for name in names]
    elif len(labels) == len(names) and (grid.names is None or all(map(str.isdecimal, names))):
        places = list(range(len(names)))
    else:
        raise ValueError(
            f"The data has the columns {listed(labels)}. Pass the {len(names)} that were fitted: "
            f"{listed(list(names))}."
        )
    spins = np.empty((grid.cells.shape[0], len(names)), np.int8)
    for j, (place, pair) in enumerate(zip(places, coding, strict=True)):
        cells, which = grid.column(place)
        known = {meaning(label): side for label, side in zip(pair, (-1, 1), strict=True) if label}
        unseen = None if all(pair) else -sum(known.values())
        values = [meaning(cell) for cell in cells]
        sides = [known.get(v, 0 if v is None or v in PERHAPS_MISSING else unseen) for v in values]
        if None in sides:
            raise ValueError(
                f"Column {names[j]!r} holds {spelled(cells[sides.index(None)])!r}, but was fitted "
                f"with {pair[0]!r} and {pair[1]!r}. Use the same coding."
            )
        spins[:, j] = np.array(sides, np.int8)[which]
    return spins
