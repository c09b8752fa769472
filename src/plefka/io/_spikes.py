"""Interpretation of lists of spikes: which column or array holds the times, and which the units."""

import dataclasses
import datetime
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._data.cells import meaning, spelled
from .._data.grid import Grid, as_grid, has_long_integers
from .._data.header import numbers_columns
from .._data.numbers import check_marks, with_mark
from .._data.table import listed
from .._data.totals import SUMMARY, check_totals
from .._support.options import option
from ._arrays import Stored
from ._bins import Spikes
from ._graph import node_names
from ._source import ReadOptions

_TIME = re.compile(r"(.*[^a-z])?(t|s|ms|secs?|seconds|onset|(spike)?time(stamp)?s?)([^a-z].*)?")
_UNIT = re.compile(r"unit|cell|neuron|cluster|channel|template")
_CLOCK = re.compile(r"(\d+):(\d\d):(\d\d(?:[.,]\d+)?)|()(\d+):(\d\d[.,]\d+)")
_DATE = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d.*")
# In a column of units, a few more words mark a summary row than in an ordinary table.
_SUMMARY = re.compile(rf"({SUMMARY.pattern}|count|all)( \D*)?|min|max", re.IGNORECASE)


class _ClockTime(float):
    """A time in seconds that was written as hh:mm:ss, on a clock that may have wrapped around."""

    # For each point at which the clock can wrap around: its name, the upper limit of the times
    # before it, and the smallest jump that reveals it. Both numbers are in hours.
    turns: tuple[tuple[str, float, float], ...] = (
        ("the end of a 12-hour clock's cycle", 13, 9),
        ("midnight", 24, 12),
    )


class _TimeInHour(_ClockTime):
    """A time in seconds that was written as mm:ss.f, which is how Excel can show a time of day."""

    turns = (("a full hour", 1, 0.5),)


def as_seconds(cell: Any) -> Any:
    """Convert a time of day, a duration or an ISO date to seconds. Leave other cells unchanged."""
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    if ":" not in (text := str(cell).strip()):
        return cell
    if clock := _CLOCK.fullmatch(text):
        parts = [float(x.replace(",", ".") or 0) for x in clock.groups() if x is not None]
        return (_ClockTime if clock[1] else _TimeInHour)(3600 * parts[0] + 60 * parts[1] + parts[2])
    if _DATE.fullmatch(text):
        moment = datetime.datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
    return cell


def is_ragged(array: Any) -> bool:
    """Return whether this is a cell array of arrays, such as the spike times of each unit."""
    cells = array.flat if array.dtype == object else ()
    return len(cells) > 0 and all(isinstance(cell, np.ndarray) for cell in cells)


def of_trains(trains: Sequence[np.ndarray], names: Sequence[str]) -> tuple[Spikes, list[str]]:
    """Return the spikes in one vector of times per unit, and a note on units that never fire."""
    if any(x.size and (x.dtype.kind not in "iuf" or x.size > max(x.shape)) for x in trains):
        raise ValueError(
            "An entry of the cell array is not a vector of numbers. Each unit needs one vector of "
            "spike times."
        )
    silent = [name for name, train in zip(names, trains, strict=True) if not train.size]
    kept = [train.ravel() for train in trains if train.size]
    units = np.repeat(np.arange(len(kept)), [train.size for train in kept])
    firing = [name for name, train in zip(names, trains, strict=True) if train.size]
    spikes = Spikes(np.concatenate([[], *kept]), units, firing)
    return spikes, [f"Left out the units that never fire: {listed(silent)}."] * bool(silent)


def of_cell_array(cells: np.ndarray) -> tuple[Spikes, list[str]]:
    """Return the spikes in a MATLAB cell array with one vector of times per unit, and notes."""
    if cells.size > max(cells.shape):
        raise ValueError(
            f"The cell array has shape {cells.shape}, so it may hold several trials of each unit. "
            "Save a single row or column of it, with one vector of times for each unit."
        )
    return of_trains([*cells.flat], [str(k + 1) for k in range(cells.size)])


def two_vectors(arrays: Mapping[str, Stored]) -> list[str] | None:
    """Return the names of a file's two vectors, or None if it does not have exactly two.

    The vectors must have the same length, and the file must have no matrix.
    """
    shapes = {name: a.shape for name, a in arrays.items() if a.kind in "iufO"}
    sizes = {name: math.prod(shape) for name, shape in shapes.items() if math.prod(shape) > 1}
    flat = all(size == max(shapes[x]) and arrays[x].kind != "O" for x, size in sizes.items())
    return [*sizes] if flat and len(sizes) == 2 and len({*sizes.values()}) == 1 else None


def side_by_side(vectors: Sequence[np.ndarray], names: Sequence[str]) -> Grid:
    """Return a grid whose columns are two vectors, each with one entry per spike."""
    shapes = [np.shape(x) for x in vectors]
    if len({size for x in shapes for size in (math.prod(x), max(x, default=1))}) > 1:
        raise ValueError(
            f"The spike times and the clusters have shapes {shapes[0]} and {shapes[1]}. They must "
            "be two vectors with one entry per spike."
        )
    columns = [np.ravel(x).astype(object) if has_long_integers(x) else np.ravel(x) for x in vectors]
    return as_grid(np.column_stack(columns), names)


def without_blank_columns(events: Grid) -> Grid:
    """Remove empty, unnamed columns, such as one left by a separator at the end of each line."""
    if events.vocabulary is None:
        return events
    blank = [
        j
        for j, label in enumerate(events.labels)
        if label == str(j + 1) and all(meaning(cell) is None for cell in events.column(j)[0])
    ]
    return events.select(None, blank)


def of_grid(events: Grid, times: Sequence[str], options: ReadOptions) -> tuple[Spikes, list[str]]:
    """Return the spikes in a table, and notes. `times` names the time columns, or is empty."""
    chosen = events.choose(times or None, ())
    _check_first_row(events, options.header)
    if len(chosen.labels) > 1 and (times or _is_by_unit(events)):
        check_totals(chosen)
        return _of_columns(chosen, options)
    at = events.labels.index(chosen.labels[0]) if times else None
    events, lost = _rows_without(events, options.missing)
    spikes, notes = _of_pairs(events, at, options.decimal)
    check_totals(events)
    _check_filler(spikes, events)
    _check_clock(spikes, events.vocabulary or ())
    return spikes, notes + [f"Left out {lost:,} spikes with a missing unit or time."] * bool(lost)


def _check_first_row(events: Grid, header: bool | None) -> None:
    """Raise an error if the first row is 0,1, which could be a spike or pandas' default header."""
    if header is not None or events.lines is None or not len(events.cells):
        return
    # Columns that were selected from a table without a header are named by their positions, so
    # numeric names do not show that there was a header.
    if events.names is not None and not all(map(str.isdecimal, events.names)):
        return
    (first,) = events.rows(1)
    if numbers_columns(first) and all(spelled(cell).isdecimal() for cell in first):
        raise ValueError(
            f"The first row, on {events.place(0)}, could be a spike or a header that numbers the "
            f"columns. Pass {option('header', True)} if it is a header, or "
            f"{option('header', False)} if it is a spike."
        )


def _check_clock(spikes: Spikes, cells: Sequence[Any]) -> None:
    """Raise an error if clock times seem to wrap around during the recording, as at midnight."""
    clocks = {type(cell) for cell in cells if isinstance(cell, _ClockTime)}
    if len(spikes.times) < 2 or not clocks:
        return
    order = np.argsort(spikes.units, kind="stable")
    steps = np.diff(spikes.times[order])[np.diff(spikes.units[order]) == 0]
    # A wrap-around appears as a backward jump in one unit's times, or as a long pause if the times
    # were sorted.
    jump = max(-steps.min(initial=0), np.diff(np.sort(spikes.times)).max())
    for turn, latest, least in (_ClockTime if _ClockTime in clocks else _TimeInHour).turns:
        if spikes.times.max() < 3600 * latest and jump > 3600 * least:
            raise ValueError(
                f"The clock times seem to pass {turn} and start again, so their order is unclear. "
                "Write them with their dates, as in 2024-05-01 23:59:58.1, or as seconds."
            )


def _check_filler(spikes: Spikes, events: Grid) -> None:
    """Raise an error for rows such as 0,0 or -1,-1 that seem to be padding.

    They count as padding if they end the list out of order, or if they are its only repeated rows.
    """
    times = spikes.times
    numbers = np.array([x if type(x) is float else np.nan for x in map(meaning, spikes.names)])
    is_filler = (times <= 0) & (numbers[spikes.units] == times)
    count, rest = np.count_nonzero(is_filler), np.c_[spikes.units, times][~is_filler]
    is_last = count and is_filler[-1] and (np.diff(times) > 0).any()
    if is_last or (count > 1 and len(np.unique(rest, axis=0)) == len(rest)):
        row = int(np.flatnonzero(is_filler)[-1])
        code = f"{times[row]:g}"
        raise ValueError(
            f"The row {code},{code} on {events.place(row)} looks like padding rather than a spike. "
            f"Remove such rows. If no real unit or time equals {code}, you can pass "
            f"{option('missing', [code])} instead."
        )


def _rows_without(events: Grid, missing: Sequence[str]) -> tuple[Grid, int]:
    """Return the rows that hold none of the `missing` codes, and the number of rows removed."""
    if not missing:
        return events, 0
    absent, kept = {*map(meaning, missing)}, np.ones(events.cells.shape[0], bool)
    for cells, which in map(events.column, range(len(events.labels))):
        kept &= np.array([meaning(cell) not in absent for cell in cells], bool)[which]
    lines = events.lines and [*itertools.compress(events.lines, kept)]
    return dataclasses.replace(events, cells=events.cells[kept], lines=lines), int(np.sum(~kept))


def _is_by_unit(events: Grid) -> bool:
    """Return whether the header names a different unit above each column, as in unit1,unit2."""
    names = [label.lower() for label in events.labels]
    numbered = all(_UNIT.search(name) and re.search(r"\d", name) for name in names)
    return numbered and len({re.sub(r"\d+[a-z]?", "", name) for name in names}) == 1


def _of_columns(events: Grid, options: ReadOptions) -> tuple[Spikes, list[str]]:
    """Return the spikes in a table with one column of times per unit, and notes.

    The shorter columns end in blanks or in the codes of `options.missing`.
    """
    trains = []
    for j in range(len(events.labels)):
        column = _rows_without(events.take([j], events.labels), options.missing)[0]
        times = _times(column, 0, options.decimal, events.vocabulary or (), gaps=True)
        trains.append(times[~np.isnan(times)])
    spikes, notes = of_trains(trains, events.labels)
    _check_clock(spikes, events.vocabulary or ())
    for train, name in zip(trains, events.labels, strict=True):
        _check_padding(train, name)
    return spikes, ["Read each column as the spike times of one unit.", *notes]


def _check_padding(train: np.ndarray, name: str) -> None:
    """Raise an error if a column ends in padding: a number that is out of order or repeated."""
    if len(train) < 2:
        return
    last = train[-1]
    spikes = train[: np.flatnonzero(train != last).max(initial=-1) + 1]
    repeats, rises = len(train) - len(spikes), bool((np.diff(spikes) >= 0).all())
    out_of_order = len(spikes) > 0 and last < spikes[-1] and (rises or last <= 0)
    if out_of_order or repeats > (1 if last <= 0 or last > 2 * spikes.max(initial=0) else 2):
        code = f"{last:.15g}"
        raise ValueError(
            f"Column {name!r} ends in {code}, which looks like padding rather than a spike. If it "
            f"is padding, pass {option('missing', [code])}. If it is a spike, rewrite the file "
            "with two columns, unit and time."
        )


def _of_pairs(events: Grid, at: int | None, decimal: str | None) -> tuple[Spikes, list[str]]:
    """Return the spikes in a table of two columns, unit and time, and a note.

    `at` is the index of the time column, or None to detect it.
    """
    if events.cells.shape[0] == 0:
        raise ValueError("The file has a header, but no spikes. It needs a row for each spike.")
    if events.cells.shape[1] != 2:
        width = events.cells.shape[1]
        raise ValueError(
            f"A list of spikes needs two columns, unit and time, but the table has {width}. Choose "
            f"the two with the {option('columns')} option. If each column holds the times of one "
            f"unit, pass {option('times', f'1-{width}')} instead."
        )
    at = _time_column(events) if at is None else at
    times, (cells, which) = _times(events, at, decimal, (), gaps=False), events.column(1 - at)
    if None in (values := [*map(meaning, cells)]):
        raise _bad_cell(events, 1 - at, values.index(None), "unit")
    texts = [repr(cell) if isinstance(cell, float) else spelled(cell) for cell in cells]
    for k in np.flatnonzero(np.bincount(which) == 1).tolist():
        if _SUMMARY.fullmatch(texts[k].rstrip(":")):
            raise _bad_cell(events, 1 - at, k, "unit, but the label of a summary row")
    ids = [*map(node_names(texts).__getitem__, texts)]
    names = sorted(set(ids), key=lambda x: (m if type(m := meaning(x)) is float else np.inf, x))
    position = {name: k for k, name in enumerate(names)}
    time, unit = events.labels[at], events.labels[1 - at]
    note = f"Read column {time!r} as the time, and column {unit!r} as the unit."
    return Spikes(times, np.array([position[x] for x in ids])[which], names), [note]


def _times(
    events: Grid, column: int, decimal: str | None, others: Sequence[Any], gaps: bool
) -> np.ndarray:
    """Return the time in each row of a column, with NaN for a blank if `gaps` is true.

    `others` are the cells of the other time columns, which help to identify the decimal mark.
    """
    if isinstance(events.cells, np.ndarray) and events.vocabulary is None:
        return events.cells[:, column].astype(float)
    cells, which = events.column(column)
    if decimal is None:
        check_marks(cells, events.labels[column], others)
    else:
        cells = [with_mark(cell, decimal) for cell in cells]
    values = [meaning(as_seconds(cell)) for cell in cells]
    for k, value in enumerate(values):
        if not (type(value) is float and math.isfinite(value)) and not (gaps and value is None):
            raise _bad_cell(events, column, k, "time")
    return np.array(values, float)[which]


def _bad_cell(events: Grid, column: int, index: int, what: str) -> ValueError:
    cells, which = events.column(column)
    return ValueError(
        f"{spelled(cells[index])!r} on {events.place(int(np.argmax(which == index)))} is not a "
        f"{what}. Correct or remove that row, or name the time columns with the {option('times')} "
        "option."
    )


def _time_column(events: Grid) -> int:
    """Return which of two columns holds the times, and raise an error if that is unclear.

    The criteria, in order, are: a name such as "time", numeric values, fractional values, and the
    larger number of distinct values.
    """
    names, rows = [label.lower() for label in events.labels], events.cells.shape[0]
    named = [bool(_TIME.fullmatch(name)) - bool(_UNIT.search(name)) for name in names]
    at = int(named[1] > named[0])
    if named[0] != named[1] and named[1 - at] < 0:
        return at
    values = [[*map(meaning, events.column(j)[0])] for j in range(2)]
    numbers = [[x for x in column if type(x) is float] for column in values]
    fractional = [any(x % 1 for x in column) for column in numbers]
    evidence = [(named[j], bool(numbers[j]), fractional[j], len(values[j])) for j in range(2)]
    at = int(evidence[1] > evidence[0])
    # The other column must be plausible as units. So it must hold words, or values that repeat, or
    # whole numbers while the time column has fractions or is named as a time.
    variety = len(values[1 - at])
    # Fractional values can name units only if most of them repeat. A single repeated value could be
    # padding in a column of times.
    repeated = np.median(np.bincount(events.column(1 - at)[1])) > 1
    recur = variety <= rows / 2 and repeated if fractional[1 - at] else variety < rows
    whole = not fractional[1 - at] and (fractional[at] or named[at] > named[1 - at])
    if evidence[0] == evidence[1] or not (recur or whole or not numbers[1 - at]):
        first, second = events.labels
        raise ValueError(
            f"Either of the columns {first!r} and {second!r} could hold the spike times. Name the "
            f"right one with the {option('times')} option. If each column holds the times of one "
            f"unit, pass {option('times', '1-2')} instead."
        )
    return at
