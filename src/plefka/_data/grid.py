"""The raw cells of a table in rows and columns, before they are interpreted."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._support.options import option
from .cells import UNCOMPUTED
from .names import find

# The score of each label of a column, if the file states the order of the labels.
Order = Mapping[Any, float]


@dataclass(frozen=True, eq=False)
class Grid:
    """The raw cells of a table.

    `cells` is a dense or scipy.sparse matrix of numbers. If there is a `vocabulary`, it is instead
    a matrix of indices into that list of distinct cells.
    """

    cells: Any
    vocabulary: Sequence[Any] | None = None
    names: Sequence[str] | None = None
    lines: Sequence[int] | None = None  # the line number of each row in its file
    orders: Sequence[Order] | None = None  # one for each column
    row_names: Sequence[str] | None = None
    is_transposed: bool = False  # whether its rows are the file's columns

    @property
    def labels(self) -> list[str]:
        """The name of each column, or its position (counted from 1) if it has no name."""
        names = self.names or [""] * self.cells.shape[1]
        return [name or str(i + 1) for i, name in enumerate(names)]

    @property
    def has_row_names(self) -> bool:
        """True if the first heading is empty, as it is above the row names of pandas or R."""
        return self.names is not None and [*map(bool, self.names[:2])] == [False, True]

    def place(self, row: int) -> str:
        """Describe where a row is, in terms that let the user find it in the file."""
        if self.is_transposed and self.row_names and (name := self.row_names[row]):
            return (
                f"the file's column {name!r} (if that column is metadata, name it in the "
                f"{option('exclude')} option)"
            )
        return f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"

    def rows(self, count: int, width: int | None = None) -> list[list[Any]]:
        """Return the first `count` rows of a dense grid, limited to the first `width` columns."""
        rows, words = self.cells[:count, :width].tolist(), self.vocabulary
        return rows if words is None else [[words[code] for code in row] for row in rows]

    def column(self, index: int) -> tuple[list[Any], np.ndarray]:
        """Return a column's distinct cells, and each row's index into them."""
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
                "the workbook in a spreadsheet program and save it again, or leave the column out "
                f"with the {option('exclude')} option."
            )
        return found, which

    def find(self, wanted: Sequence[str]) -> list[int]:
        """Return the indices of the columns given by a list of names or a list of positions."""
        return find(wanted, self.names or [""] * self.cells.shape[1])

    def choose(self, columns: Sequence[str] | None, exclude: Sequence[str]) -> "Grid":
        """Return a grid of `columns` (or all columns) in that order, without those in `exclude`."""
        return self.select(None if columns is None else self.find(columns), self.find(exclude))

    def select(self, kept: Sequence[int] | None, dropped: Sequence[int]) -> "Grid":
        """Select columns by index. A column without a name is named by its original position."""
        if kept is None and not dropped:
            return self
        labels, gone = self.labels, set(dropped)
        if kept is None and self.has_row_names:
            labels[0] = ""
        order = range(len(labels)) if kept is None else dict.fromkeys(kept)
        return self.take([k for k in order if k not in gone], labels)

    def take(self, indices: list[int], names: Sequence[str] | None) -> "Grid":
        """Return the columns at `indices`, named by the corresponding entries of `names`."""
        kept_names = names and [names[k] for k in indices]
        orders = self.orders and [self.orders[k] for k in indices]
        return replace(self, cells=self.cells[:, indices], names=kept_names, orders=orders)


def is_sparse(cells: Any) -> bool:
    """Return whether this is a scipy.sparse matrix, without importing scipy."""
    return hasattr(cells, "tocsc")


def has_long_integers(values: Any) -> bool:
    """Return whether an array has integers that floats cannot hold exactly, like 18-digit IDs."""
    return values.dtype.kind in "iu" and bool((abs(values) > 2**53).any())


def intern(cells: Iterable[Any]) -> tuple[np.ndarray, list[Any]]:
    """Return each cell's index into a list of the distinct cells, and that list.

    This takes four bytes per cell, instead of a Python object per cell.
    """
    indices: dict[Any, int] = defaultdict(itertools.count().__next__)
    return np.fromiter(map(indices.__getitem__, cells), np.int32), list(indices)


def as_grid(data: Any, names: Sequence[str] | None = None) -> Grid:
    """Convert an array, a nested list, a DataFrame or a sparse matrix to a grid."""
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
            raise ValueError(
                "The rows differ in length. Every row needs the same number of values."
            ) from None
    if cells.ndim != 2:
        raise ValueError(
            f"The data has shape {cells.shape}. Pass a two-dimensional table, with a row for each "
            "sample and a column for each variable."
        )
    if cells.dtype.kind in "biuf":
        return Grid(cells, names=names, orders=orders)
    if cells.dtype.kind == "c":
        raise ValueError("The data holds complex numbers. Use real numbers or labels instead.")
    flat = cells.astype(str) if cells.dtype.kind == "S" else cells
    try:
        codes, vocabulary = intern(map(distinguishable, flat.ravel().tolist()))
    except TypeError:
        raise ValueError(
            "Some cells of the data hold lists or arrays. Each cell must hold a single value."
        ) from None
    return Grid(codes.reshape(cells.shape), vocabulary, names, orders=orders)


def distinguishable(cell: Any) -> Any:
    """Return a cell in a form that `intern` can use as a dictionary key.

    Booleans become text and NaN becomes None, because in Python True equals 1 and NaN does not
    equal NaN.
    """
    if isinstance(cell, bool | np.bool_):
        return str(cell)
    return None if isinstance(cell, float) and cell != cell else cell


def ranked(labels: Iterable[Any]) -> Order:
    """Return the score of each label, which is its position counted from 1."""
    return {label: float(rank) for rank, label in enumerate(labels, 1)}
