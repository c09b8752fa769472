"""Tables of spins or states that remember what their columns meant."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._support.summary import indented, span

Coding = tuple[str, ...]  # the labels of a column's states, -1 first; "" for one that never occurs
BLANK = "(blank)"  # the label of a box that is not ticked


@dataclass(frozen=True, eq=False)
class Table:
    """Binary data, ready for `plefka.fit`.

    Attributes:
        spins: int8, of shape `(rows, n)`: +1, -1, or 0 for a missing cell.
        names: The name of each column.
        coding: For each column, the labels that became -1 and +1.
        notes: What was left out or missing.
        reading: How its file was read, if it came from one.
        trials: For each row, the number of its stretch of time, if the file has several.
        aside: The columns that `read_table` was asked to set aside, such as weights or groups.
    """

    spins: np.ndarray
    names: tuple[str, ...]
    coding: tuple[Coding, ...]
    notes: tuple[str, ...] = ()
    reading: str = field(default="", kw_only=True)
    trials: np.ndarray | None = field(default=None, kw_only=True)
    aside: dict[str, np.ndarray] = field(default_factory=dict, kw_only=True)

    @property
    def n_missing(self) -> int:
        """The number of missing cells."""
        return int(self.spins.size - np.count_nonzero(self.spins))

    def __repr__(self) -> str:
        rows, columns = self.spins.shape
        return (
            f"<Table: {rows:,} rows, {columns:,} columns ({listed(list(self.names))}), "
            f"{self.n_missing:,} missing cells{indented(self.notes)}>"
        )


@dataclass(frozen=True, eq=False)
class CategoricalTable:
    """Categorical data, ready for `plefka.fit`.

    Attributes:
        states: int8, of shape `(rows, n)`: an index into the column's coding, or -1 if missing.
        names: The name of each column.
        coding: For each column, the labels of its states in order.
        notes: What was left out, missing or changed.
        reading: How its file was read, if it came from one.
        aside: The columns that `read_table` was asked to set aside, such as weights or groups.
    """

    states: np.ndarray
    names: tuple[str, ...]
    coding: tuple[Coding, ...]
    notes: tuple[str, ...]
    reading: str = field(default="", kw_only=True)
    aside: dict[str, np.ndarray] = field(default_factory=dict, kw_only=True)
    _scores: tuple[dict[str, float], ...] = field(default=(), kw_only=True)

    @property
    def n_missing(self) -> int:
        """The number of missing cells."""
        return int(np.count_nonzero(self.states < 0))

    def __repr__(self) -> str:
        rows, columns = self.states.shape
        return (
            f"<CategoricalTable: {rows:,} rows, {columns:,} columns ({listed(list(self.names))}) "
            f"of {span([len(labels) for labels in self.coding])} states, "
            f"{self.n_missing:,} missing cells{indented(self.notes)}>"
        )


def scores_of(table: CategoricalTable) -> tuple[dict[str, float], ...]:
    """For each column, the scores of its labels, if its order was stated."""
    return table._scores or ({},) * len(table.names)


def distinct_rows(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The index of each distinct row's first copy, and for each row the number of its group."""
    rows = np.ascontiguousarray(cells).view(f"V{cells.shape[1] * cells.itemsize}").ravel()
    return np.unique(rows, return_index=True, return_inverse=True)[1:]


def listed_pairs(names: Sequence[str], pairs: Any, most: int = 5) -> str:
    """The first few pairs of columns, which are rows of two indices, for a message."""
    first = [f"{names[i]!r} and {names[j]!r}" for i, j in pairs[:most]]
    return ", ".join(first) + (f" and {len(pairs) - most} more" if len(pairs) > most else "")


def listed(items: list[str], most: int = 5) -> str:
    """The first few items, for a message."""
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest
