"""Interpretation of a grid's columns: their values, and which of them are not variables."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._support.memory import check_memory
from .._support.options import in_command, option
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
from .table import BLANK, listed, table_option
from .variants import Variants, check_variants, named_by, notes_on_variants, told_apart

MAX_COLUMNS, MAX_LEVELS = 20_000, 64
FEW = 10  # Up to this many levels may plausibly occur only once or twice each in a small table.
ID_NAME = re.compile(
    r"(?i:(.*[ _.-])?id|index|row|subject|participant|respondent|timestamp|unnamed: 0)|.*[a-z]I[dD]"
)


@dataclass(frozen=True, eq=False)
class Column:
    """A column's distinct cells and their values."""

    name: str
    cells: list[Any]  # the distinct cells
    values: list[Value]  # the value of each distinct cell
    which: np.ndarray  # each row's index into `cells` and `values`
    ranks: dict[Value, float]  # the order of its values, if that is known
    scores: dict[Value, float]  # each value's score on a scale, if the data states one
    variants: Variants  # groups of labels that differ only in case or form, such as AA and Aa

    @cached_property
    def levels(self) -> list[Any]:
        """The distinct values in increasing order. In a binary column, the first becomes -1."""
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
    """Return the columns that are variables, and notes for the user.

    Columns of IDs or free text are left out with a note, or raise an error if `strict` is true.
    """
    rows, width = grid.cells.shape
    job = f"Coding a table of {rows:,} rows and {width:,} columns"
    check_memory(table_bytes(rows, width, cell=12), job, "Use fewer rows.")
    absent = named_by(missing, grid.vocabulary or ())
    found = [
        _read(grid, j, name, absent, categorical, threshold) for j, name in enumerate(grid.labels)
    ]
    paired = {level for column in found if len(column.levels) == 2 for level in column.levels}
    columns: list[Column] = []
    notes: list[str] = []
    for index, column in enumerate(found):
        # If another column has both A and a, a column of only A must be coded in the same way.
        if len(column.levels) == 1 and (label := column.label(column.levels[0])) in paired:
            column = replace(column, values=[None if x is None else label for x in column.values])
        name, lone = column.name, len(column.levels) == 1 and column.levels[0] in paired
        column = column if lone else _as_tick_box(column)
        is_id = bool(ID_NAME.fullmatch(name)) or (index == 0 and grid.has_row_names)
        if not (categorical or is_id):
            check_variants(name, column.values, column.variants)
        reason = (
            None if lone else _reason_to_leave_out(column, is_id, categorical, threshold, strict)
        )
        if reason is None or (not (categorical or is_id) and _has_typos(column, paired)):
            if categorical:
                _check_levels(column)
            else:
                _check_binary(column, grid, threshold)
            columns.append(column)
            notes += notes_on_variants(name, column.values, column.variants)
        elif strict:
            remedy = "Remove it" if categorical else "Remove it, or recode it to two values"
            raise ValueError(f"Column {name} {reason}. {remedy}.")
        elif column.levels or (grid.names and grid.names[index]):
            notes.append(f"Left out column {name!r}, which {reason}.")
    if not columns:
        kind = "categorical" if categorical else "binary"
        remedy = (
            "Each variable needs a column with a few values that recur."
            if categorical
            else "Each variable needs a column with two values, such as 0 and 1. For ratings, use "
            f"{_ordinal_option()}. For categories, use {option('categorical', True)}."
        )
        raise ValueError(f"No column holds {kind} data. {' '.join(notes[:3])} {remedy}")
    _check_marks(columns, threshold)
    return columns, [*notes, *_notes_on_gaps(columns)]


def _ordinal_option() -> str:
    """Return the option that makes a fit treat the data as ratings, for a message."""
    if in_command():
        return option("ordinal", True)
    return "fit(ordinal=True), after read_table(categorical=True) if the data is in a file"


def read_aside(grid: Grid, missing: Sequence[str]) -> np.ndarray:
    """Read a single column as numbers (NaN if missing), or else as labels (None if missing)."""
    absent = named_by(missing, grid.vocabulary or ())
    column = _read(grid, 0, grid.labels[0], absent, categorical=True, threshold=None)
    if column.is_numeric:
        check_marks(column.cells, column.name)
        return np.array(column.values, float)[column.which]
    labels = {level: column.label(level) for level in column.levels}
    return np.array([labels.get(value) for value in column.values], object)[column.which]


def _check_marks(columns: list[Column], threshold: float | None) -> None:
    """Raise an error for an ambiguous number such as 1.310, if its size affects the coding."""
    numeric = [column for column in columns if column.is_numeric]
    for column in numeric:
        # Without a threshold, only the order of the values matters. The order is unclear only if
        # the column has a whole number such as 80, which lies between 1.31 and 1310.
        whole = (x for x in map(spelled, column.cells) if x.lstrip("+-").isdecimal())
        if threshold or (threshold is None and any(abs(int(x)) > 1 for x in whole)):
            check_marks(column.cells, column.name, (x for c in numeric for x in c.cells))


def _as_tick_box(column: Column) -> Column:
    """Treat a column of one mark and blanks as a tick box, whose blanks are its lower level.

    Any other column is returned unchanged.
    """
    if len(column.levels) != 1 or None not in column.values:
        return column
    (mark,), cells = column.levels, [*zip(column.cells, column.values, strict=True)]
    # pandas or R may have turned the blanks of a text column into NaN or NA.
    if isinstance(mark, str):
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
    """Return whether a cell was left empty, as opposed to holding an error or a missing code."""
    return meaning(cell) is None and not _is_error(cell) and str(cell) != NO_ANSWER


def _is_error(cell: Any) -> bool:
    return isinstance(cell, str) and bool(ERROR_VALUE.fullmatch(cell.strip()))


def _notes_on_gaps(columns: list[Column]) -> Iterator[str]:
    if boxes := [repr(column.name) for column in columns if BLANK in column.ranks]:
        yield f"Read these columns as tick boxes, in which a blank means no: {listed(boxes)}."
    if errors := {x.strip(): c.name for c in columns for x in c.cells if _is_error(x)}:
        found = listed([f"{cell} in {name!r}" for cell, name in errors.items()])
        yield f"Read these spreadsheet errors as missing values: {found}."


def check_size(rows: int, columns: int) -> None:
    """Raise an error if a table is empty or too large."""
    if rows == 0 or columns == 0:
        raise ValueError(
            f"The table is empty: it has {rows} rows and {columns} columns of data. It needs a row "
            "for each sample and a column for each variable."
        )
    if columns > MAX_COLUMNS:
        transpose = table_option("transpose", True) + ("" if in_command() else " or data.T")
        hint = f"If its rows are the variables, use {transpose}. Otherwise choose"
        raise ValueError(
            f"The table has {rows:,} rows and {columns:,} columns, but the limit is "
            f"{MAX_COLUMNS:,} columns. {hint if rows < columns else 'Choose'} fewer columns with "
            f"{table_option('columns')}."
        )
    check_memory(
        table_bytes(rows, columns),
        f"A table of {rows:,} rows and {columns:,} columns",
        "Use fewer rows.",
    )


def table_bytes(rows: float, columns: int, cell: float = 4) -> float:
    """Estimate a table's memory, including the weight and indices that a fit keeps for each row."""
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
        # Next to other labels, "none" is a level. N and F in one column are different labels, not
        # two spellings of false.
        truths = {_word(c) for c, v in zip(cells, values, strict=True) if isinstance(v, bool)}
        none_is_level = truth_is_label = bool(words or (truths & {*"yn"} and truths & {*"tf"}))
        none_is_level |= "none" in map(meaning, order)
    else:
        # "none" can be the second of two labels. Next to a label such as "m", "f" does not mean
        # false.
        numbers = any(type(v) is float for v in values)
        none_is_level = len(words) == len(others) == 1
        truth_is_label = len(words) == 1 and len(others) == 2 and not numbers
        if others == {"+"}:
            values = [{"+": True, "-": False}.get(str(v), v) for v in values]
    if not none_is_level:
        values = [None if v in PERHAPS_MISSING else v for v in values]
    # Next to N, Y and y are the same answer. By themselves they may be two alleles.
    said = (spelled(c) for c, v in zip(cells, values, strict=True) if v is not None)
    letters = {*said} if len(others) == 1 else ()
    if truth_is_label or (len(letters) > 1 and all(len(x) == 1 for x in letters)):
        values = [
            _word(c) if isinstance(v, bool) else v for c, v in zip(cells, values, strict=True)
        ]
    measured = threshold is not None
    values, variants = told_apart(cells, values, categorical=categorical, measured=measured)
    levels: set[Value] = {value for value in values if value is not None}
    stated = {key(cell): score for key in (meaning, spelled) for cell, score in order.items()}
    scores: dict[Value, float] = {
        v: stated[keys[0]]
        for c, v in (zip(cells, values, strict=True) if order else ())
        if v is not None and (keys := [x for x in (spelled(c), meaning(c)) if x in stated])
    }
    # A single level has no order. Whether it becomes -1 or +1 is decided from the level itself.
    ranks = scores if len(levels) > 1 else {}
    if len(levels) == 2 and (ranks or not categorical) and (yes := affirmative(*levels)):
        # The affirmative is +1 whatever the stated order, because surveys often code Yes before No.
        ranks = {yes: 1}
        if len(order) == 2 and len(scores) == 2:
            scores = dict(zip([*levels - {yes}, yes], sorted(scores.values()), strict=True))
    return Column(name, cells, values, which, ranks, scores, variants)


def _folded(value: Any) -> Any:
    return value.casefold() if isinstance(value, str) else value


def _word(cell: Any) -> str:
    return spelled(cell).casefold()


def _reason_to_leave_out(
    column: Column, named_id: bool, categorical: bool, threshold: float | None, strict: bool
) -> str | None:
    """Return why a column is not a variable, as a phrase such as "is empty".

    Return None if the column is a variable, or if a later check should raise an error for it.
    """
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
        return "looks like a column of IDs" if counting or codes or named_id else None
    if categorical:
        free = named_id or _is_scattered(column)
        return f"holds IDs or free text ({len(levels):,} different values)" if free else None
    # If most cells are numbers or yes and no, the rest are probably mistakes. Keep the column, so
    # that they raise an error instead of the column being left out.
    known = np.array([isinstance(v, float | bool) for v in column.values])[column.which].sum()
    stray = known > column.n_observed / 2 and not named_id
    return None if stray else f"holds text ({len(levels)} different values)"


def _has_typos(column: Column, paired: set[Value]) -> bool:
    """Return whether a column seems to be binary with a few typos.

    That is so if most of its cells, but not all, hold two labels that the table's binary columns
    have.
    """
    usual = [level for level in column.levels if level in paired and isinstance(level, str)]
    if len(usual) != 2 or len(column.levels) == 2:
        return False
    return sum(len(column.rows_of(level)) for level in usual) >= 0.9 * column.n_observed


def _is_scattered(column: Column) -> bool:
    """Return whether a column's values rarely repeat."""
    levels, present = len(column.levels), column.n_observed
    return levels > max(present / 2, FEW) or (levels == present > 2 and not column.is_numeric)


def _check_levels(column: Column) -> None:
    levels = column.levels
    if len(levels) > MAX_LEVELS or (column.is_numeric and _is_scattered(column)):
        why = f"the limit is {MAX_LEVELS}" if len(levels) > MAX_LEVELS else "they rarely repeat"
        raise ValueError(
            f"Column {column.name!r} has {len(levels):,} different values "
            f"({listed([*map(column.label, levels[:3]), '...'])}), and {why}. Group them into a "
            f"few levels, or leave the column out with {table_option('exclude')}."
        )


def _check_binary(column: Column, grid: Grid, threshold: float | None) -> None:
    levels = column.levels
    mixed = {str, float} <= {type(level) for level in levels if level != BLANK}
    if column.is_numeric and len(levels) > 2 and threshold is None:
        rarest = min(levels, key=lambda level: len(column.rows_of(level)))
        by_threshold = table_option("threshold") + ("" if in_command() else " or data > threshold")
        raise ValueError(
            f"Column {column.name!r} is not binary: it has {len(levels)} values "
            f"({listed([spelled(level) for level in levels])}), and the rarest is "
            f"{spelled(rarest)}, first seen on {grid.place(column.rows_of(rarest)[0])}. If they "
            f"are ratings, as on a Likert scale, use {_ordinal_option()}. To keep each value as a "
            f"category, use {option('categorical', True)}. To code the values above a threshold as "
            f"+1, use {by_threshold}. You can also name a missing-value code with "
            f"{table_option('missing')}, or leave the column out with {table_option('exclude')}."
        )
    if not column.is_numeric and (len(levels) > 2 or mixed):
        odd = [level for level in levels if isinstance(level, str)] or levels
        stray = min(odd, key=lambda level: len(column.rows_of(level)))
        raise ValueError(
            f"Column {column.name!r} has the unexpected value {column.label(stray)!r} on "
            f"{grid.place(column.rows_of(stray)[0])}. Correct it, mark it as missing with "
            f"{table_option('missing')}, leave the column out with {table_option('exclude')}, or "
            f"keep each value as a category with {option('categorical', True)}."
        )
