"""Spike times, counted in bins."""

import re
from typing import Any

import numpy as np

from .._data.cells import meaning, spelled
from .._data.grid import Grid, as_grid
from .._data.table import listed
from .._support.memory import check_memory

_TIME = re.compile(r"(.*[^a-z])?(t|s|ms|secs?|seconds|onset|(spike)?time(stamp)?s?)([^a-z].*)?")
_UNIT = re.compile(r"unit|cell|neuron|cluster|channel|template")


def is_ragged(array: Any) -> bool:
    """Whether this is a cell array, with one vector of times a unit."""
    return array.dtype == object and all(isinstance(cell, np.ndarray) for cell in array.flat)


def as_events(trains: np.ndarray) -> tuple[Grid, list[str]]:
    """One vector of times a unit, as rows of unit and time; and a note on those that never fire."""
    rows = [np.c_[np.full(t.size, unit), t.ravel()] for unit, t in enumerate(trains.flat, 1)]
    silent = [str(unit) for unit, events in enumerate(rows, 1) if not events.size]
    notes = [f"Left out the units that never fire: {listed(silent)}."] * bool(silent)
    return as_grid(np.vstack(rows), ["unit", "time"]), notes


def without_blank_columns(events: Grid) -> Grid:
    """The grid without unnamed, empty columns, as a separator at each line's end leaves them."""
    if events.vocabulary is None:
        return events
    blank = [
        str(j + 1)
        for j, label in enumerate(events.labels)
        if label == str(j + 1) and all(meaning(cell) is None for cell in events.column(j)[0])
    ]
    return events.choose(None, blank)


def binned(events: Grid, width: float) -> tuple[Grid, str]:
    """Spike counts, a row a bin and a column a unit, from rows of unit and time; and a note.

    Bins are [k·width, (k + 1)·width), from the one with the first spike to the one with the last.
    """
    import scipy.sparse

    if not 0 < width < np.inf:
        raise ValueError(
            f"--bin-width is {width}. Give a positive width, in the unit of the times."
        )
    if events.cells.shape[1] != 2 or events.cells.shape[0] == 0:
        raise ValueError(
            f"Spike times need two columns, unit and time, but the table has shape "
            f"{events.cells.shape}. Choose the two with --columns."
        )
    columns = [events.column(j) for j in range(2)]
    at = _time_column(events, [[meaning(cell) for cell in cells] for cells, _ in columns])
    (stamps, which_stamp), (units, which_unit) = columns[at], columns[1 - at]
    for j, (cells, which) in enumerate(columns):
        for k, value in enumerate(map(meaning, cells)):
            if value is None or (j == at and not (type(value) is float and np.isfinite(value))):
                raise ValueError(
                    f"{spelled(cells[k])!r} on {events.place(int(np.argmax(which == k)))} is no "
                    f"{'time' if j == at else 'unit'}. Correct or remove that row."
                )
    # Rounding keeps a spike at 0.3 out of the bin below, though 0.3 / 0.1 is 2.999….
    bins = np.floor(np.round(np.array([meaning(cell) for cell in stamps]) / width, 6))
    ids = [spelled(cell) for cell in units]
    order = sorted(set(ids), key=lambda x: (m if type(m := meaning(x)) is float else np.inf, x))
    count = bins.max() - bins.min() + 1
    check_memory(4 * count * len(order), f"Counting in {count:,.0f} bins", "Raise --bin-width.")
    position = {unit: k for k, unit in enumerate(order)}
    rows = (bins - bins.min()).astype(np.int64)[which_stamp]
    spikes = (
        np.ones(len(rows), np.int32),
        (rows, np.array([position[x] for x in ids])[which_unit]),
    )
    counts = scipy.sparse.csc_array(spikes, shape=(int(count), len(order)))
    note = (
        f"Took column {events.labels[at]!r} as the time, and {events.labels[1 - at]!r} as the unit."
    )
    return Grid(counts, names=order), note


def _time_column(events: Grid, values: list[list[Any]]) -> int:
    """The column named like a time; else the numeric one, the fractional one, the more varied."""

    def evidence(j: int) -> tuple:
        name = events.labels[j].lower()
        named = bool(_TIME.fullmatch(name)) - bool(_UNIT.search(name))
        numbers = [value for value in values[j] if type(value) is float]
        fractional = any(number % 1 for number in numbers)
        return bool(numbers), named, fractional, len(values[j]), j

    return max(range(2), key=evidence)
