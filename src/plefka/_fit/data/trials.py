"""Converting the user's rows in time order, from one or more trials, to transitions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._data.grid import as_grid, is_sparse
from ..._data.table import CategoricalTable, Table
from ..._support.arrays import concrete, float_dtype, is_concrete
from .inputs import Inputs, as_counts, as_one_table, as_table, traced_spins
from .moments import Moments
from .rows import pack
from .transitions import Transitions


def as_transitions(
    data: Any,
    weights: Any = None,
    dtype: Any = None,
    *,
    trials: Any = None,
    coded: Callable[[Any], Any] = lambda rows: rows,
) -> Inputs:
    """Check rows in time order, and convert them to transitions.

    `coded` is applied to the joined rows of all trials, and may recode them. A transition gets the
    weight of its later row. It gets zero weight if it crosses the end of a trial, if its earlier
    row has a missing value, or if its later row has only missing values.
    """
    if isinstance(data, Moments | CategoricalTable):
        raise ValueError(
            "A kinetic fit cannot use Moments or a categorical table. Pass rows of binary data in "
            "time order."
        )
    dtype = float_dtype(data, weights) if dtype is None else dtype
    data, parts = _joined(data)
    spins: Any
    valid: Any
    if isinstance(data, jax.core.Tracer):
        spins, valid = traced_spins(data, dtype)
        n = data.shape[1]
        table = Table(np.zeros((0, n), np.int8), (*map(str, range(1, n + 1)),), (("-1", "1"),) * n)
    else:
        table = as_table(coded(data))
        spins, valid = table.spins, True
    library: Any = np if concrete(spins) is not None else jnp
    counts, sound = as_counts(weights, len(spins))
    within: Any = np.ones(max(len(spins) - 1, 0), bool)
    for labels in (
        x
        for x in (parts, data.trials if isinstance(data, Table) else None, trials)
        if x is not None
    ):
        labels = labels if isinstance(labels, jax.core.Tracer) else np.asarray(labels)
        if labels.shape != (len(spins),):
            raise ValueError(
                f"trials has shape {labels.shape}, but the data has {len(spins):,} rows. "
                "Pass a label for each row."
            )
        within = within & (labels[:-1] == labels[1:])
    is_whole = (spins != 0).all(axis=1)
    usable = within & is_whole[:-1] & (spins[1:] != 0).any(axis=1)
    counts = counts[1:] * usable
    if len(spins) < 2 or (concrete(counts) is not None and not counts.any()):
        raise ValueError(
            "There is no transition to fit, because no complete row is followed by another row of "
            "the same trial. Use longer trials, or leave out the columns with many missing values."
        )
    (cells, merged, _), places = pack(library.hstack([spins[:-1], spins[1:]]), counts, dtype)
    notes, known = table.notes, concrete(counts)
    if known is not None and (lost := np.sum(known == 0)):
        notes += (
            f"Left out {lost:,} of the transitions, which cross the end of a trial, involve "
            "missing values or have zero weight.",
        )
    later = None if library is jnp else Table(spins[1:], table.names, table.coding)
    is_known = is_concrete((spins, within))
    rows = Transitions(cells, merged, complete=is_known and bool(is_whole[1:][usable].all()))
    inputs = Inputs(rows, table.names, table.coding, notes, valid & sound, later, counts, places)
    if not is_known or within.all():
        return inputs
    return inputs._replace(trial_ends=np.append(np.flatnonzero(~within) + 1, len(spins)))


def _joined(data: Any) -> tuple[Any, np.ndarray | None]:
    """Return the rows of all trials, and the trial of each row (None for a single array)."""
    if getattr(data, "ndim", 0) == 3:
        return data.reshape(-1, data.shape[2]), np.repeat(np.arange(len(data)), data.shape[1])
    first = data[0] if isinstance(data, list | tuple) and data else None
    if isinstance(first, Table | CategoricalTable):
        tables = [*map(as_table, data)]
        labels = (np.zeros(len(x.spins), int) if x.trials is None else x.trials for x in tables)
        return as_one_table(tables), np.hstack([k + len(data) * x for k, x in enumerate(labels)])
    if np.ndim(first) != 2:  # type: ignore[arg-type]
        return data, None
    if len({(np.shape(x)[1:], *getattr(x, "columns", ())) for x in data}) > 1:
        raise ValueError(
            "The trials differ in their columns. Give every trial the same columns, in the same "
            "order."
        )
    return _concatenated(data), np.repeat(np.arange(len(data)), [np.shape(x)[0] for x in data])


def _concatenated(parts: Any) -> Any:
    """Concatenate trials, keeping their masks and the names and category orders of the first."""
    if any(isinstance(x, jax.core.Tracer) for x in parts):
        return jnp.concatenate(parts)
    library: Any = np.ma if any(map(np.ma.isMaskedArray, parts)) else np
    rows = library.concatenate([x.toarray() if is_sparse(x) else np.asanyarray(x) for x in parts])
    if not hasattr(parts[0], "columns"):
        return rows
    first = as_grid(parts[0])
    return dataclasses.replace(as_grid(rows, first.names), orders=first.orders)
