"""Reading a grid column by column: what its cells mean, and which columns are no variables."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._support.memory import check_memory
from .cells import (
    ERROR_VALUE,
    NESTED,
    NO_ANSWER,
    PERHAPS_MISSING,
    Value,
    affirmative,
    meaning,
    spelled,
)
from .grid import Grid
from .numbers import check_marks
from .table import BLANK, listed
from .twins import Twins, check_twins, named_by, notes_on_twins, told_apart

MAX_COLUMNS, MAX_LEVELS = 20_000, 64
FEW = 10  # levels that a small table may well show only once or twice each
ID_NAME = re.compile(
    r"(?i:(.*[ _.-])?id|index|row|subject|participant|respondent|timestamp|unnamed: 0)|.*[a-z]I[dD]"
)


@dataclass(frozen=True, eq=False)
class Column:
    """A column's cells, and what they mean."""

    name: str
    cells: list[Any]  # the distinct ones
    values: list[Value]  # what each means
    which: np.ndarray  # each row's index into both
    ranks: dict[Value, float]  # the order of its values, if that is known
    scores: dict[Value, float]  # their places on a scale, if the data states one
    twins: Twins  # names that differ only as AA and Aa do, or 01 and 1

    @cached_property
    def levels(self) -> list[Any]:
        """The distinct values, from the one that would be -1 upwards."""
        present = {value for value in self.values if value is not None}
        return sorted(
            present, key=lambda x: (self.ranks.get(x, 0), isinstance(x, str), _folded(x), x)
        )

    @cached_property
    def is_numeric(self) -> bool:
        return all(type(value) is float for value in self.values if value is not None)

    def label(self, level: Any) -> str:
        return spelled(self.cells[self.values.index(level)]) if level in self.values else ""

    def rows_of(self, level: Any) -> np.ndarray:
        return np.flatnonzero(np.array([value == level for value in self.values])[self.which])

    @cached_property
    def n_observed(self) -> int:
        return len(self.which) - len(self.rows_of(None))


def read_columns(
    grid: Grid,
    missing: Sequence[str],
    strict: bool,
    *,
    categorical: bool = False,
    threshold: float | None = None,
) -> tuple[list[Column], list[str]]:
    """The variables, and notes on the id and text columns left out, which `strict` refuses."""
    rows, width = grid.cells.shape
    job = f"Coding a table of {rows:,} × {width:,}"
    check_memory(table_bytes(rows, width, cell=12), job, "Use fewer rows.")
    absent = named_by(missing, grid.vocabulary or ())
    found = [
        _read(grid, j, name, absent, categorical, threshold) for j, name in enumerate(grid.labels)
    ]
    paired = {level for column in found if len(column.levels) == 2 for level in column.levels}
    columns: list[Column] = []
    notes: list[str] = []
    for index, column in enumerate(found):
        # A column of only A takes its side from one of A and a.
        if len(column.levels) == 1 and (own := column.label(column.levels[0])) in paired:
            column = replace(column, values=[None if x is None else own for x in column.values])
        name, lone = column.name, len(column.levels) == 1 and column.levels[0] in paired
        column = column if lone else _as_tick_box(column)
        is_id = bool(ID_NAME.fullmatch(name)) or (index == 0 and grid.has_row_names)
        if not (categorical or is_id):
            check_twins(name, column.values, column.twins)
        reason = (
            None if lone else _reason_to_leave_out(column, is_id, categorical, threshold, strict)
        )
        if reason is None or (not (categorical or is_id) and _has_typos(column, paired)):
            if categorical:
                _check_levels(column)
            else:
                _check_binary(column, grid, threshold)
            columns.append(column)
            notes += notes_on_twins(name, column.values, column.twins)
        elif strict:
            remedy = "Remove it" if categorical else "Remove it, or give it two values"
            raise ValueError(f"Column {name} {reason}. {remedy}.")
        elif column.levels or (grid.names and grid.names[index]):
            notes.append(f"Left out column {name!r}, which {reason}.")
    if not columns:
        kind = "categorical" if categorical else "binary"
        remedy = (
            "Give each variable a column of a few values that recur."
            if categorical
            else "Give each spin a column of two values, such as 0 and 1, or for more use "
            "--ordinal (ordinal=True) with ratings, or --categorical (categorical=True)."
        )
        raise ValueError(f"No column holds {kind} data. {' '.join(notes[:3])} {remedy}")
    _check_marks(columns, threshold)
    return columns, [*notes, *_notes_on_gaps(columns)]


def read_aside(grid: Grid, missing: Sequence[str]) -> np.ndarray:
    """Read a lone column as numbers, with NaN if missing; or else as labels, with None."""
    column = _read(grid, 0, grid.labels[0], named_by(missing, grid.vocabulary or ()), True, None)
    if column.is_numeric:
        check_marks(column.cells, column.name)
        return np.array(column.values, float)[column.which]
    labels = {level: column.label(level) for level in column.levels}
    return np.array([labels.get(value) for value in column.values], object)[column.which]


def _check_marks(columns: list[Column], threshold: float | None) -> None:
    """Refuse numbers such as 1.310, where their size decides a spin or the order of the levels."""
    numeric = [column for column in columns if column.is_numeric]
    for column in numeric:
        # Without a threshold, only a number such as 80 can be on either side of 1.310.
        whole = (x for x in map(spelled, column.cells) if x.lstrip("+-").isdecimal())
        if threshold or (threshold is None and any(abs(int(x)) > 1 for x in whole)):
            check_marks(column.cells, column.name, (x for c in numeric for x in c.cells))


def _as_tick_box(column: Column) -> Column:
    """A column of one mark and blanks, with the blanks as its lower level. Any other as it is."""
    if len(column.levels) != 1 or None not in column.values:
        return column
    (mark,), cells = column.levels, [*zip(column.cells, column.values, strict=True)]
    if isinstance(mark, str):  # a table of words may have come through pandas or R, as NaN or NA
        once = mark.count(" ") > 1 and len(column.rows_of(mark)) == 1
        is_remark = once or re.fullmatch(r"(?i)(remark|comment|note)s?", column.name)
        blank = [v is None and _is_gap(c) and not is_remark for c, v in cells]
    else:
        blank = [mark > 0 and isinstance(c, str | None) and not (c or "").strip() for c, _ in cells]
    if not any(blank):
        return column
    filled = [(BLANK, BLANK) if empty else cell for cell, empty in zip(cells, blank, strict=True)]
    texts, values = map(list, zip(*filled, strict=True))
    return replace(column, cells=texts, values=values, ranks={BLANK: -1})


def _is_gap(cell: Any) -> bool:
    """Whether a missing cell was left empty, and holds no error and no code for a refusal."""
    return meaning(cell) is None and not _is_error(cell) and str(cell) != NO_ANSWER


def _is_error(cell: Any) -> bool:
    return isinstance(cell, str) and bool(ERROR_VALUE.fullmatch(cell.strip()))


def _notes_on_gaps(columns: list[Column]) -> Iterator[str]:
    if boxes := [repr(column.name) for column in columns if BLANK in column.ranks]:
        yield f"Took {listed(boxes)} as tick boxes, in which a blank means no."
    if errors := {x.strip(): c.name for c in columns for x in c.cells if _is_error(x)}:
        found = listed([f"{cell} in {name!r}" for cell, name in errors.items()])
        yield f"Took a spreadsheet's error values as missing cells: {found}."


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
    check_memory(
        table_bytes(rows, columns), f"A table of {rows:,} × {columns:,}", "Use fewer rows."
    )


def table_bytes(rows: float, columns: int, cell: float = 4) -> float:
    """Estimate a table's memory. A fit also keeps a weight and a few indices for each row."""
    return rows * (60 + cell * columns)


def _read(
    grid: Grid,
    index: int,
    name: str,
    absent: Callable[[Any], bool],
    categorical: bool,
    threshold: float | None,
) -> Column:
    cells, which = grid.column(index)
    values = [None if absent(cell) else meaning(cell) for cell in cells]
    others = {v for v in values if v is not None} - PERHAPS_MISSING
    words = {v for v in others if isinstance(v, str)}
    order = grid.orders[index] if grid.orders else {}
    if categorical:
        # Among other labels "none" is a level, and N and F are no two spellings of false.
        truths = {_word(c) for c, v in zip(cells, values, strict=True) if isinstance(v, bool)}
        none_is_level = truth_is_label = bool(words or (truths & {*"yn"} and truths & {*"tf"}))
        none_is_level |= "none" in map(meaning, order)
    else:
        # "none" can be the second of two labels. Beside one such as "m", "f" is not false.
        numbers = any(type(v) is float for v in values)
        none_is_level = len(words) == len(others) == 1
        truth_is_label = len(words) == 1 and len(others) == 2 and not numbers
        if others == {"+"}:
            values = [{"+": True, "-": False}.get(str(v), v) for v in values]
    if not none_is_level:
        values = [None if v in PERHAPS_MISSING else v for v in values]
    # Y and y are one answer beside N, but alone they may be two alleles.
    said = (spelled(c) for c, v in zip(cells, values, strict=True) if v is not None)
    letters = {*said} if len(others) == 1 else ()
    if truth_is_label or (len(letters) > 1 and all(len(x) == 1 for x in letters)):
        values = [
            _word(c) if isinstance(v, bool) else v for c, v in zip(cells, values, strict=True)
        ]
    measured = threshold is not None
    values, twins = told_apart(cells, values, categorical=categorical, measured=measured)
    levels: set[Value] = {value for value in values if value is not None}
    stated = {key(cell): score for key in (meaning, spelled) for cell, score in order.items()}
    scores: dict[Value, float] = {
        v: stated[keys[0]]
        for c, v in (zip(cells, values, strict=True) if order else ())
        if v is not None and (keys := [x for x in (spelled(c), meaning(c)) if x in stated])
    }
    # One level has no order: which side it takes is told from the level itself.
    ranks = scores if len(levels) > 1 else {}
    if len(levels) == 2 and (ranks or not categorical) and (yes := affirmative(*levels)):
        ranks = {yes: 1}  # whatever the order, since surveys often code Yes before No
        if len(order) == 2 and len(scores) == 2:
            scores = dict(zip([*levels - {yes}, yes], sorted(scores.values()), strict=True))
    return Column(name, cells, values, which, ranks, scores, twins)


def _folded(value: Any) -> Any:
    return value.casefold() if isinstance(value, str) else value


def _word(cell: Any) -> str:
    return spelled(cell).casefold()


def _reason_to_leave_out(
    column: Column, named_id: bool, categorical: bool, threshold: float | None, strict: bool
) -> str | None:
    """Why a column is no variable, to follow "which"; None if it is one, or is an error."""
    levels, rows = column.levels, len(column.which)
    if not levels:
        return "is empty"
    if levels == [NESTED]:
        return "holds lists, long texts or other objects"
    if strict and (categorical or column.is_numeric):
        return None
    if len(levels) <= 2:
        only_a_word = len(levels) == 1 and isinstance(levels[0], str)
        return f"holds only the text {column.label(levels[0])!r}" if only_a_word else None
    if column.is_numeric:
        numbers = np.array(column.values, float)[column.which]
        distinct = len(levels) == rows
        counting = distinct and np.all(np.diff(numbers) > 0) and (rows > 5 or numbers[0] in (0, 1))
        codes = distinct and threshold is None and rows >= 10 and np.all(numbers % 1 == 0)
        return "looks like an id" if counting or codes or named_id else None
    if categorical:
        free = named_id or _is_scattered(column)
        return f"holds ids or free text ({len(levels):,} different values)" if free else None
    # A column that is mostly numbers or yes and no has a stray cell, which must not pass unseen.
    known = np.array([isinstance(v, float | bool) for v in column.values])[column.which].sum()
    stray = known > column.n_observed / 2 and not named_id
    return None if stray else f"holds text ({len(levels)} different values)"


def _has_typos(column: Column, paired: set[Value]) -> bool:
    """Whether most cells, but not all, hold two labels that binary columns of the table have."""
    usual = [level for level in column.levels if level in paired and isinstance(level, str)]
    if len(usual) != 2 or len(column.levels) == 2:
        return False
    return sum(len(column.rows_of(level)) for level in usual) >= 0.9 * column.n_observed


def _is_scattered(column: Column) -> bool:
    """Whether its values hardly recur."""
    levels, present = len(column.levels), column.n_observed
    return levels > max(present / 2, FEW) or (levels == present > 2 and not column.is_numeric)


def _check_levels(column: Column) -> None:
    levels = column.levels
    if len(levels) > MAX_LEVELS or (column.is_numeric and _is_scattered(column)):
        why = f"the limit is {MAX_LEVELS}" if len(levels) > MAX_LEVELS else "they hardly recur"
        raise ValueError(
            f"Column {column.name!r} has {len(levels):,} different values "
            f"({listed([*map(column.label, levels[:3]), '...'])}), and {why}. Group them into a "
            "few levels, or leave the column out with --exclude."
        )


def _check_binary(column: Column, grid: Grid, threshold: float | None) -> None:
    levels = column.levels
    mixed = {str, float} <= {type(level) for level in levels if level != BLANK}
    if column.is_numeric and len(levels) > 2 and threshold is None:
        rarest = min(levels, key=lambda level: len(column.rows_of(level)))
        raise ValueError(
            f"Column {column.name!r} is not binary: it has {len(levels)} values "
            f"({listed([spelled(level) for level in levels])}), with {spelled(rarest)} on "
            f"{grid.place(column.rows_of(rarest)[0])}. Use --ordinal if they are ratings, as on a "
            "Likert scale (ordinal=True), --threshold T to make values above T "
            "+1 (in Python, data > T), --categorical to keep every value as a state "
            "(categorical=True), --missing for a code that means no answer, or --exclude."
        )
    if not column.is_numeric and (len(levels) > 2 or mixed):
        odd = [level for level in levels if isinstance(level, str)] or levels
        stray = min(odd, key=lambda level: len(column.rows_of(level)))
        raise ValueError(
            f"Column {column.name!r} has the stray value {column.label(stray)!r} on "
            f"{grid.place(column.rows_of(stray)[0])}. Correct it, count it as missing with "
            "--missing, leave the column out with --exclude, or use --categorical."
        )
