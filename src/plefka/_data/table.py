"""Tables of spins or states, with the names and labels of their columns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._support.options import in_command, option
from .._support.summary import indented, span

# The labels of a column's states in order, with "" for a state that never occurs. For a spin, the
# label of -1 comes first.
Coding = tuple[str, ...]
BLANK = "(blank)"  # the label of a box that is not ticked


@dataclass(frozen=True, eq=False)
class Table:
    """A table of binary data coded as ±1 spins, which `plefka.fit` accepts.

    `read_table` returns this class. Each row is a sample and each column is a variable.

    Attributes:
        spins: An int8 array of shape `(rows, n)` that holds +1, -1, or 0 for a missing value.
        names: The name of each column.
        coding: For each column, the pair of labels that were coded as -1 and +1.
        notes: Messages that say what was left out, missing or assumed.
        reading: A description of how the file was read, if the table came from a file.
        trials: The trial number of each row, counted from 0, or None if there is only one trial. A
            trial is an unbroken run of rows in time order.
        aside: The columns named in the `aside` argument of `read_table`, such as weights or groups.
            Each is an array of numbers or of labels. A missing number is NaN, and a missing label
            is None.
        n_missing: The number of missing values.
    """

    spins: np.ndarray
    names: tuple[str, ...]
    coding: tuple[Coding, ...]
    notes: tuple[str, ...] = ()
    reading: str = field(default="", kw_only=True)
    trials: np.ndarray | None = field(default=None, kw_only=True)
    aside: dict[str, np.ndarray] = field(default_factory=dict, kw_only=True)
    # A key of `aside` may be a position, so this maps each key to its column's name for messages.
    _aside_names: dict[str, str] = field(default_factory=dict, kw_only=True)

    @property
    def n_missing(self) -> int:
        """The number of missing values in the table."""
        return int(self.spins.size - np.count_nonzero(self.spins))

    def __repr__(self) -> str:
        rows, columns = self.spins.shape
        return (
            f"<Table: {rows:,} rows, {columns:,} columns ({listed(list(self.names))}), "
            f"{self.n_missing:,} missing values{indented(self.notes)}>"
        )


@dataclass(frozen=True, eq=False)
class CategoricalTable:
    """A table of categorical data coded as numbered states, which `plefka.fit` accepts.

    `read_table(path, categorical=True)` returns this class. Each row is a sample and each column is
    a variable.

    Attributes:
        states: An int8 array of shape `(rows, n)`. Each entry is an index into its column's
            `coding`, or -1 for a missing value.
        names: The name of each column.
        coding: For each column, the labels of its states in order.
        notes: Messages that say what was left out, missing or changed.
        reading: A description of how the file was read, if the table came from a file.
        aside: The columns named in the `aside` argument of `read_table`, such as weights or groups.
            Each is an array of numbers or of labels. A missing number is NaN, and a missing label
            is None.
        n_missing: The number of missing values.
    """

    states: np.ndarray
    names: tuple[str, ...]
    coding: tuple[Coding, ...]
    notes: tuple[str, ...]
    reading: str = field(default="", kw_only=True)
    aside: dict[str, np.ndarray] = field(default_factory=dict, kw_only=True)
    # A key of `aside` may be a position, so this maps each key to its column's name for messages.
    _aside_names: dict[str, str] = field(default_factory=dict, kw_only=True)
    _scores: tuple[dict[str, float], ...] = field(default=(), kw_only=True)

    @property
    def n_missing(self) -> int:
        """The number of missing values in the table."""
        return int(np.count_nonzero(self.states < 0))

    def __repr__(self) -> str:
        rows, columns = self.states.shape
        return (
            f"<CategoricalTable: {rows:,} rows, {columns:,} columns ({listed(list(self.names))}) "
            f"of {span([len(labels) for labels in self.coding])} states, "
            f"{self.n_missing:,} missing values{indented(self.notes)}>"
        )


def scores_of(table: CategoricalTable) -> tuple[dict[str, float], ...]:
    """Return the scores of each column's labels. They are empty if no order was stated."""
    return table._scores or ({},) * len(table.names)


def distinct_rows(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first index of each distinct row, and for every row which distinct row it is."""
    rows = np.ascontiguousarray(cells).view(f"V{cells.shape[1] * cells.itemsize}").ravel()
    return np.unique(rows, return_index=True, return_inverse=True)[1:]


def listed_pairs(names: Sequence[str], pairs: Any, most: int = 5) -> str:
    """List the first few pairs of columns by name, for a message. Each pair is two indices."""
    first = [f"{names[i]!r} and {names[j]!r}" for i, j in pairs[:most]]
    return ", ".join(first) + (f" and {len(pairs) - most} more" if len(pairs) > most else "")


def listed(items: list[str], most: int = 5) -> str:
    """List the first few items and count the rest, for a message."""
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def table_option(name: str, *value: Any) -> str:
    """Return an option of `read_table` as the user would type it, for a message.

    In Python the text names `read_table`, because `fit` gives the same messages for an array or a
    DataFrame, and does not have these arguments.
    """
    if in_command():
        return option(name, *value)
    return f"read_table({option(name, *value) if value else f'{name}=...'})"
