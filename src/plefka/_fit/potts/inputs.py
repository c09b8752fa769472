"""A user's categorical data and weights, checked and put in the form that methods read."""

from typing import Any

import jax
import numpy as np

from ..._data.alignment import Alignment
from ..._data.coding import categorise, categorise_together
from ..._data.table import CategoricalTable, Table
from ..._support.arrays import float_dtype
from ..._support.checks import as_weights, warn
from ..inputs import Inputs, as_counts, grid_of
from ..moments import Moments
from ..reweighting import sequence_weights
from ..rows import pack
from .states import States


def as_states(
    table: CategoricalTable, weights: Any = None, dtype: Any = None
) -> tuple[Inputs, States]:
    """Check the weights, and pack the rows."""
    dtype = float_dtype() if dtype is None else dtype
    if isinstance(table, Alignment):  # its weights count sequences as they are
        weights = sequence_weights(table) if weights is None else weights
        weights, valid = as_weights(weights, len(table.states))
    else:
        weights, valid = as_counts(weights, len(table.states))
    sizes = np.array([len(labels) for labels in table.coding])
    rows = pack(table.states + 1, weights, dtype)
    inputs = Inputs(rows, table.names, table.coding, table.notes, valid, weights=weights)
    return inputs, States(rows, jax.device_put(np.arange(sizes.max()) < sizes[:, None]))


def as_categories(data: Any) -> CategoricalTable:
    """Concrete rows as a table of states."""
    if isinstance(data, CategoricalTable):
        return data
    if isinstance(data, Table):
        states = np.where(data.spins == 0, -1, data.spins > 0).astype(np.int8)
        return CategoricalTable(states, data.names, data.coding, data.notes)
    if isinstance(data, Moments):
        raise ValueError("Moments are those of spins. For a categorical fit, pass the rows.")
    if isinstance(data, jax.core.Tracer):
        raise ValueError(
            "Categorical rows cannot be traced, since their levels fix the model's shape. Close "
            "over the rows, and trace their weights or the options."
        )
    grid = grid_of(data)
    if grid.names is None and grid.vocabulary is None:
        return categorise_together(grid)
    table = categorise(grid, strict=grid.names is None)
    if len(table.names) < grid.cells.shape[1]:
        warn(" ".join(table.notes))
    return table
