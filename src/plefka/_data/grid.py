"""Cells in rows and columns, before anything is decided about them."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .cells import UNCOMPUTED
from .names import find

Order = Mapping[Any, float]  # the score of each label of a column, if its file states an order


@dataclass(frozen=True, eq=False)
class Grid:
    """A matrix of numbers, dense or scipy.sparse, or of indices into `vocabulary`."""

    cells: Any
    vocabulary: Sequence[Any] | None = None
    names: Sequence[str] | None = None
    lines: Sequence[int] | None = None  # where each row stands in its file
    orders: Sequence[Order] | None = None  # one for each column
    row_names: Sequence[str] | None = None
    is_transposed: bool = False  # whether its rows are the file's columns

    @property
    def labels(self) -> list[str]:
        """The columns' names; their numbers from 1 where they have none."""
        names = self.names or [""] * self.cells.shape[1]
        return [name or str(i + 1) for i, name in enumerate(names)]

    @property
    def has_row_names(self) -> bool:
        """Whether the header's corner is empty, as above an index of pandas or R."""
        return self.names is not None and [*map(bool, self.names[:2])] == [False, True]

    def place(self, row: int) -> str:
        """A row, as a user would look for it."""
        if self.is_transposed and self.row_names and (name := self.row_names[row]):
            return f"the file's column {name!r} (if that is metadata, --exclude it by name)"
        return f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"

    def rows(self, count: int, width: int | None = None) -> list[list[Any]]:
        """The cells of the first `count` rows of a dense grid, in its first `width` columns."""
        rows, words = self.cells[:count, :width].tolist(), self.vocabulary
        return rows if words is None else [[words[code] for code in row] for row in rows]

    def column(self, index: int) -> tuple[list[Any], np.ndarray]:
        """A column's distinct cells, and for each row which of them it holds."""
        cells = self.cells[:, [index]]
        cells = cells.toarray() if is_sparse(cells) else cells
        distinct, which = np.unique(cells.ravel(), return_inverse=True)
        if self.vocabulary is None:
            return distinct.tolist(), which
        found = [self.vocabulary[code] for code in distinct]
        uncomputed = [k for k, x in enumerate(found) if isinstance(x, str) and x == UNCOMPUTED]
        if uncomputed or (self.names and self.names[index] == UNCOMPUTED):
            at = self.place(int(np.argmax(which == uncomputed[0]))) if uncomputed else "its header"
            raise ValueError(
                f"Column {self.labels[index]!r} has a formula with no stored value, on {at}. Open "
                "the workbook in a spreadsheet program and save it, or use --exclude."
            )
        return found, which

    def find(self, wanted: Sequence[str]) -> list[int]:
        """The indices of the columns that a list of names, or one of positions, means."""
        return find(wanted, self.names or [""] * self.cells.shape[1])

    def choose(self, columns: Sequence[str] | None, exclude: Sequence[str]) -> "Grid":
        """Keep `columns`, in that order, less those in `exclude`."""
        return self.select(None if columns is None else self.find(columns), self.find(exclude))

    def select(self, kept: Sequence[int] | None, dropped: Sequence[int]) -> "Grid":
        """Choose by indices. A column with no name keeps its old position as one."""
        if kept is None and not dropped:
            return self
        labels, gone = self.labels, set(dropped)
        if kept is None and self.has_row_names:
            labels[0] = ""
        order = range(len(labels)) if kept is None else dict.fromkeys(kept)
        return self.take([k for k in order if k not in gone], labels)

    def take(self, indices: list[int], names: Sequence[str] | None) -> "Grid":
        """The columns at these indices, with their entries of `names`."""
        own = names and [names[k] for k in indices]
        orders = self.orders and [self.orders[k] for k in indices]
        return replace(self, cells=self.cells[:, indices], names=own, orders=orders)


def is_sparse(cells: Any) -> bool:
    """Whether this is a scipy.sparse matrix, without importing scipy."""
    return hasattr(cells, "tocsc")


def has_long_integers(values: Any) -> bool:
    """Whether an array has integers that would merge as floats, as ids of 18 digits do."""
    return values.dtype.kind in "iu" and bool((abs(values) > 2**53).any())


def intern(cells: Iterable[Any]) -> tuple[np.ndarray, list[Any]]:
    """An index for each cell, and the distinct cells: four bytes a cell instead of an object."""
    indices: dict[Any, int] = defaultdict(itertools.count().__next__)
    return np.fromiter(map(indices.__getitem__, cells), np.int32), list(indices)


def as_grid(data: Any, names: Sequence[str] | None = None) -> Grid:
    """An array, a nested list, a DataFrame or a sparse matrix as a grid."""
    orders = None
    if is_sparse(data):
        cells = data.tocsc() if data.ndim == 2 else data
    else:
        if hasattr(data, "columns") and hasattr(data, "to_numpy"):
            names = [str(name) for name in data.columns]
            kinds = getattr(data, "dtypes", ())
            stated = [ranked(x.categories) if getattr(x, "ordered", False) else {} for x in kinds]
            orders = stated if any(stated) else None
            data = data.to_numpy()
        elif getattr(getattr(data, "dtype", None), "names", None) and data.ndim == 1:
            names, data = data.dtype.names, np.array(data.tolist(), object)
        elif isinstance(data, np.ma.MaskedArray):
            data = np.where(np.ma.getmaskarray(data), np.nan, data.data.astype(object))
        try:
            cells = np.asarray(data)
        except ValueError:
            raise ValueError("The rows differ in length. Give every row the same cells.") from None
    if cells.ndim != 2:
        raise ValueError(
            f"The data has shape {cells.shape}. Pass a table, with a row for each sample and a "
            "column for each spin."
        )
    if cells.dtype.kind in "biuf":
        return Grid(cells, names=names, orders=orders)
    if cells.dtype.kind == "c":
        raise ValueError("The data holds complex numbers. Pass two real values a column.")
    flat = cells.astype(str) if cells.dtype.kind == "S" else cells
    try:
        codes, vocabulary = intern(map(distinguishable, flat.ravel().tolist()))
    except TypeError:
        raise ValueError("The cells hold lists or arrays. Give each cell one value.") from None
    return Grid(codes.reshape(cells.shape), vocabulary, names, orders=orders)


def distinguishable(cell: Any) -> Any:
    """A cell that `intern` can tell apart: Python takes True for 1, and no NaN for another."""
    if isinstance(cell, bool | np.bool_):
        return str(cell)
    return None if isinstance(cell, float) and cell != cell else cell


def ranked(labels: Iterable[Any]) -> Order:
    """The order in which these labels come, with scores that count from 1."""
    return {label: float(rank) for rank, label in enumerate(labels, 1)}
