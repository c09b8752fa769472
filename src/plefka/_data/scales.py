"""Ordered answers, on one scale for all columns."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from .cells import is_datum, meaning, spelled
from .codes import check_codes
from .columns import MAX_LEVELS
from .table import CategoricalTable, Coding, listed, scores_of


def on_one_scale(table: CategoricalTable) -> tuple[CategoricalTable, np.ndarray]:
    """The table with the same levels in every column, and their values.

    Numbers stand for themselves. Words have the scores that their file or DataFrame gives them.
    """
    scales = scales_of(table.names, table.coding, scores_of(table))
    values = np.unique(np.concatenate(scales))
    if len(values) > MAX_LEVELS:
        raise ValueError(
            f"The columns hold {len(values):,} different values, and the limit is {MAX_LEVELS}. "
            "Bin them, or leave out those that are no ratings."
        )
    counts = (np.bincount(x[x >= 0], minlength=MAX_LEVELS) for x in table.states.T)
    seen = [
        {score: label for score, label, count in zip(*column, strict=False) if count}
        for column in zip(scales, table.coding, counts, strict=True)
    ]
    check_codes(table.names, seen, ratings=True)
    places = [np.append(np.searchsorted(values, scale), -1) for scale in scales]
    states = np.stack([own[x] for own, x in zip(places, table.states.T, strict=True)], axis=1)
    coding = (tuple(map(spelled, values.tolist())),) * len(scales)
    return dataclasses.replace(
        table, states=states.astype(np.int8), coding=coding, _scores=()
    ), values


def stacked(first: CategoricalTable, second: CategoricalTable) -> CategoricalTable:
    """The rows of two tables that each have one scale, whose columns are matched by name."""
    if set(first.names) != set(second.names):
        raise ValueError(
            f"The second group has the columns {listed(list(second.names))}. Pass those of the "
            f"first: {listed(list(first.names))}."
        )
    later = second.states[:, [second.names.index(name) for name in first.names]]
    states = np.vstack([first.states, np.where(later < 0, -1, later + len(first.coding[0]))])
    coding = (first.coding[0] + second.coding[0],) * len(first.names)
    return on_one_scale(CategoricalTable(states, first.names, coding, ()))[0]


def scales_of(
    names: Sequence[str], coding: Sequence[Coding], scores: Sequence[Mapping[str, float]]
) -> list[np.ndarray]:
    """Return for each column the value of each of its labels."""
    steps = {x for own in scores if not all(map(is_datum, own)) for x in own.items()}
    return [_scale(*x, steps) for x in zip(names, coding, scores, strict=True)]


def _scale(name: str, labels: Coding, scores: Mapping[str, float], steps: set) -> np.ndarray:
    """The value of each label. `steps` are the labels and scores of the table's scales of words."""
    # "Agree" is a truth value, unless it is a step of a longer scale that other columns show.
    if all(map(is_datum, labels)) and not (scores and scores.items() <= steps):
        return np.array([*map(meaning, labels)], float)
    if not all(label in scores for label in labels):
        raise ValueError(
            f"Column {name!r} holds the words {listed(list(labels))}, whose order is not known. "
            "Write them as numbers, or pass a DataFrame of ordered categories."
        )
    return np.array([scores[label] for label in labels], float)
