"""Ordered answers, on one scale for all columns."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from .cells import meaning, spelled, tidy
from .columns import MAX_LEVELS
from .table import CategoricalTable, Coding, listed


def on_one_scale(table: CategoricalTable, orders: Mapping) -> tuple[CategoricalTable, np.ndarray]:
    """The table with the same levels in every column, and their values.

    Numbers stand for themselves. Words count from 1, along the `orders` of their columns.
    """
    scales = [_scale(*item, orders) for item in zip(table.names, table.coding, strict=True)]
    values = np.unique(np.concatenate(scales))
    if len(values) > MAX_LEVELS:
        raise ValueError(
            f"The columns hold {len(values):,} different values, and the limit is {MAX_LEVELS}. "
            "Bin them, or leave out those that are no ratings."
        )
    places = [np.append(np.searchsorted(values, scale), -1) for scale in scales]
    states = np.stack([own[x] for own, x in zip(places, table.states.T, strict=True)], axis=1)
    coding = (tuple(map(spelled, values.tolist())),) * len(scales)
    return dataclasses.replace(table, states=states.astype(np.int8), coding=coding), values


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
    return on_one_scale(CategoricalTable(states, first.names, coding, ()), {})[0]


def _scale(name: str, labels: Coding, orders: Mapping) -> np.ndarray:
    values = [meaning(label) for label in labels]
    if all(isinstance(value, float | bool) for value in values):
        return np.array(values, float)
    ranks = {tidy(spelled(x)).casefold(): k for k, x in enumerate(orders.get(name, ()), 1)}
    if not all(label.casefold() in ranks for label in labels):
        raise ValueError(
            f"Column {name!r} holds the words {listed(list(labels))}, whose order is not known. "
            "Write them as numbers, or pass a DataFrame of ordered categories."
        )
    return np.array([ranks[label.casefold()] for label in labels], float)
