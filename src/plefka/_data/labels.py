"""Matching of the cells in new rows to the labels of an earlier table."""

from typing import Any

import numpy as np

from .cells import PERHAPS_MISSING, as_name, meaning, spelled
from .coding import places_of
from .grid import Grid
from .scales import scales_of
from .table import BLANK, CategoricalTable, Coding, listed, scores_of


def find_label(cell: Any, labels: Coding) -> int | None:
    """Return the index of the label that matches a cell, or None if there is no unique match.

    A label with the same spelling is preferred to one that only has the same value.
    """
    if cell is None:
        return None
    value = meaning(cell)
    same = [k for k, label in enumerate(labels) if label and as_name(label) == as_name(cell)]
    if not same and value is not None:  # Compare the types too, because in Python True equals 1.
        meanings = enumerate(map(meaning, labels))
        same = [k for k, other in meanings if other == value and type(other) is type(value)]
    return same[0] if len(same) == 1 else None


def as_labelled(grid: Grid) -> CategoricalTable:
    """Return the grid with each of its distinct cells as a level. No column is left out."""
    columns = [grid.column(j) for j in range(grid.cells.shape[1])]
    coding = [tuple("" if x is None else spelled(x) for x in cells) for cells, _ in columns]
    orders = grid.orders or [{}] * len(columns)
    scores = [{spelled(x): score for x, score in order.items()} for order in orders]
    states = np.stack([which for _, which in columns], axis=1)
    return CategoricalTable(states, tuple(grid.names or ()), tuple(coding), (), _scores=(*scores,))


def recode_states(
    table: CategoricalTable, names: tuple[str, ...], coding: tuple[Coding, ...], *, ordinal: bool
) -> np.ndarray:
    """Return new rows as indices into an earlier table's coding, with -1 for a missing value.

    If `ordinal` is true, that coding holds numbers, and each word is matched by its score.
    """
    places = places_of(Grid(table.states, names=table.names or None), names)
    cells: list[Any] = [table.coding[place] for place in places]
    if ordinal:
        present = [tuple(x for x in column if not _is_missing(x)) for column in cells]
        scores = tuple(scores_of(table)[place] for place in places)
        scales = scales_of(names, present, scores)
        values = [
            dict(zip(x, y.tolist(), strict=True)) for x, y in zip(present, scales, strict=True)
        ]
        cells = [
            [*map(value_of.get, column)] for value_of, column in zip(values, cells, strict=True)
        ]
    columns = [
        np.array([*(_state_of(cell, name, labels) for cell in column), -1])[table.states[:, place]]
        for column, name, labels, place in zip(cells, names, coding, places, strict=True)
    ]
    return np.stack(columns, axis=1)


def _state_of(cell: Any, name: str, labels: Coding) -> int:
    if (number := find_label(cell, labels)) is not None:
        return number
    if meaning(cell) is None and BLANK in labels:
        return labels.index(BLANK)
    if _is_missing(cell):
        return -1
    raise ValueError(
        f"Column {name!r} holds {spelled(cell)!r}, but was fitted with "
        f"{listed([*map(repr, labels)], 25)}. Use the same coding, or mark that value as missing."
    )


def _is_missing(cell: Any) -> bool:
    return meaning(cell) is None or meaning(cell) in PERHAPS_MISSING
