"""Cells in rows and columns, before anything is decided about them."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .table import listed


@dataclass(frozen=True, eq=False)
class Grid:
    """A matrix of numbers, dense or scipy.sparse, or of indices into `vocabulary`."""

    cells: Any
    vocabulary: Sequence[Any] | None = None
    names: Sequence[str] | None = None
    lines: Sequence[int] | None = None  # where each row stands in its file
    orders: dict[str, list[Any]] | None = None  # the categories of ordered columns, by name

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
        return [self.vocabulary[code] for code in distinct], which

    def choose(self, columns: Sequence[str] | None, exclude: Sequence[str]) -> "Grid":
        """Keep `columns`, in that order, less those in `exclude`."""
        if columns is None and not exclude:
            return self
        labels = self.labels
        kept = range(len(labels)) if columns is None else _find(columns, labels)
        dropped = set(_find(exclude, labels))
        kept = [i for i in dict.fromkeys(kept) if i not in dropped]
        names = [labels[i] for i in kept]
        if columns is None and self.has_row_names and 0 not in dropped:
            names[0] = ""
        return replace(self, cells=self.cells[:, kept], names=names)


def is_sparse(cells: Any) -> bool:
    """Whether this is a scipy.sparse matrix, without importing scipy."""
    return hasattr(cells, "tocsc")


def intern(cells: Iterable[Any]) -> tuple[np.ndarray, list[Any]]:
    """An index for each cell, and the distinct cells: four bytes a cell instead of an object."""
    indices: dict[Any, int] = defaultdict(itertools.count().__next__)
    return np.fromiter(map(indices.__getitem__, cells), np.int32), list(indices)


def as_grid(data: Any, names: Sequence[str] | None = None) -> Grid:
    """An array, a nested list, a DataFrame or a sparse matrix as a grid."""
    orders = {}
    if is_sparse(data):
        cells = data.tocsc() if data.ndim == 2 else data
    else:
        if hasattr(data, "columns") and hasattr(data, "to_numpy"):
            names = [str(name) for name in data.columns]
            kinds = zip(names, getattr(data, "dtypes", ()), strict=False)
            orders = {k: list(x.categories) for k, x in kinds if getattr(x, "ordered", False)}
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


def _find(wanted: Sequence[str], labels: list[str]) -> list[int]:
    """The columns meant by names, numbers from 1, or ranges such as 3-7."""
    found: list[int] = []
    for item in map(str, wanted):
        matches = [i for i, label in enumerate(labels) if label == item.strip()]
        matches = matches or [i for i, x in enumerate(labels) if x.lower() == item.strip().lower()]
        ends = item.strip().split("-")
        if not matches and len(ends) <= 2 and all(end.isdecimal() for end in ends):
            first, last = int(ends[0]), int(ends[-1])
            matches = list(range(first - 1, last)) if 1 <= first <= last <= len(labels) else []
        if not matches and "," in item:
            matches = _find(item.split(","), labels)
        if not matches:
            raise ValueError(
                f"There is no column {item!r}. Choose by number, from 1 to {len(labels)}, or by "
                f"name: {listed(labels, 12)}."
            )
        found += matches
    return found
