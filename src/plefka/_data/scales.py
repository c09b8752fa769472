"""Conversion of ordered answers, such as ratings, to one scale that all columns share."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from .._support.options import in_command
from .cells import is_datum, meaning, spelled
from .codes import check_codes
from .columns import MAX_LEVELS
from .table import CategoricalTable, Coding, listed, scores_of


def on_one_scale(table: CategoricalTable) -> tuple[CategoricalTable, np.ndarray]:
    """Return the table recoded with the same levels in every column, and the levels' values.

    The value of a number is the number itself. The value of a word is the score that its file or
    DataFrame gives it.
    """
    scales = scales_of(table.names, table.coding, scores_of(table))
    values = np.unique(np.concatenate(scales))
    if len(values) > MAX_LEVELS:
        raise ValueError(
            f"The columns hold {len(values):,} different values, but the limit is {MAX_LEVELS}. "
            "Group the values into bins, or leave out the columns that are not ratings."
        )
    counts = (np.bincount(x[x >= 0], minlength=MAX_LEVELS) for x in table.states.T)
    seen = [
        {score: label for score, label, count in zip(*column, strict=False) if count}
        for column in zip(scales, table.coding, counts, strict=True)
    ]
    check_codes(table.names, seen, ratings=True)
    places = [np.append(np.searchsorted(values, scale), -1) for scale in scales]
    states = np.stack(
        [indices[x] for indices, x in zip(places, table.states.T, strict=True)], axis=1
    )
    coding = (tuple(map(spelled, values.tolist())),) * len(scales)
    return dataclasses.replace(
        table, states=states.astype(np.int8), coding=coding, _scores=()
    ), values


def stacked(first: CategoricalTable, second: CategoricalTable) -> CategoricalTable:
    """Concatenate the rows of two results of `on_one_scale`, matching their columns by name."""
    if set(first.names) != set(second.names):
        raise ValueError(
            f"The second group has the columns {listed(list(second.names))}. It must have the same "
            f"columns as the first group: {listed(list(first.names))}."
        )
    later = second.states[:, [second.names.index(name) for name in first.names]]
    states = np.vstack([first.states, np.where(later < 0, -1, later + len(first.coding[0]))])
    coding = (first.coding[0] + second.coding[0],) * len(first.names)
    return on_one_scale(CategoricalTable(states, first.names, coding, ()))[0]


def scales_of(
    names: Sequence[str], coding: Sequence[Coding], scores: Sequence[Mapping[str, float]]
) -> list[np.ndarray]:
    """Return for each column the value of each of its labels."""
    steps = {x for column in scores if not all(map(is_datum, column)) for x in column.items()}
    return [_scale(*x, steps) for x in zip(names, coding, scores, strict=True)]


def _scale(name: str, labels: Coding, scores: Mapping[str, float], steps: set) -> np.ndarray:
    """Return the value of each label of one column.

    `steps` holds the (label, score) pairs of all columns in the table whose scale is made of words.
    """
    # "Agree" counts as true, unless other columns show that it is one step of a longer scale.
    if all(map(is_datum, labels)) and not (scores and scores.items() <= steps):
        return np.array([*map(meaning, labels)], float)
    if not all(label in scores for label in labels):
        source = (
            "a file that stores their order"
            if in_command()
            else "a DataFrame of ordered categories"
        )
        raise ValueError(
            f"Column {name!r} holds the words {listed(list(labels))}, whose order is not known. "
            f"Write them as numbers, or use {source}."
        )
    return np.array([scores[label] for label in labels], float)
