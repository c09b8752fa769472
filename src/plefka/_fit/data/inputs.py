"""Checking the user's data and weights, and converting them to `Inputs`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._data.alignment import Alignment
from ..._data.coding import categorise, categorise_together, encode, recode
from ..._data.grid import Grid, as_grid
from ..._data.scales import on_one_scale, stacked
from ..._data.table import CategoricalTable, Coding, Table
from ..._support.arrays import cast, concrete, float_dtype, is_concrete, matmul
from ..._support.checks import as_weights, warn
from ..._support.device import is_sharded
from .memory import Memory, estimate_memory
from .moments import Moments
from .reweighting import sequence_weights
from .rows import Rows, Spins, centres_of, pack
from .scores import Scores
from .states import States


class Inputs(NamedTuple):
    """Data that has been checked and is ready to fit.

    Attributes:
        valid: False for invalid traced data, which cannot raise an error.
        table: The original rows, if they are concrete and binary. For transitions, the later rows.
        weights: The weight of each original row.
        places: For each original row, its index among the weights of `data`.
        measured: The autocorrelation of the rows, once `with_memory` has measured it.
        is_alignment: Whether the rows are sequences, which are related by similarity and not by
            their order.
        trial_ends: For concrete rows in several trials, the number of rows up to the end of each.
    """

    data: Rows | Moments
    names: tuple[str, ...]
    coding: tuple[Coding, ...]
    notes: tuple[str, ...] = ()
    valid: Any = True
    table: Table | None = None
    weights: Any = None
    places: Any = None
    measured: Memory | None = None
    is_alignment: bool = False
    trial_ends: Any = None

    @property
    def rows(self) -> Rows:
        """The data as `Rows`. It must not be `Moments`."""
        assert isinstance(self.data, Rows)
        return self.data

    @property
    def memory(self) -> Memory:
        """The autocorrelation of the rows. They count as independent until it is measured."""
        return self.measured or Memory()

    def with_memory(self, block_length: Any, *, roughly: bool = False) -> "Inputs":
        """Measure the autocorrelation of the rows, and choose a block length if none is given."""
        if self.is_alignment and block_length is None:
            return self
        if isinstance(self.data, Rows) and is_concrete((self.data, self.weights)):
            cells = self.data.cells if is_sharded(self.data.cells) else np.asarray(self.data.cells)
            cells = cells.reshape(self.data.weights.size, -1)
            memory = estimate_memory(
                cells, self.places, self.weights, block_length, roughly=roughly
            )
            return self._replace(measured=memory)
        if block_length not in (None, 1):
            raise ValueError(
                "block_length cannot be used with Moments or with traced data. Pass the rows "
                "outside jit, vmap and grad, or leave out block_length."
            )
        return self

    @property
    def dtype(self) -> np.dtype:
        return (self.data.weights if isinstance(self.data, Rows) else self.data.means).dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the fields of the model."""
        return self.data.shape if isinstance(self.data, Rows) else self.data.means.shape

    @property
    def n_samples(self) -> Array | None:
        if isinstance(self.data, Moments):
            return self.data.n_samples
        return self.scalar(self.weights.sum())

    @property
    def signature(self) -> Array | None:
        """A fingerprint of concrete rows, by which the training data is recognised later.

        It is the mean of each column, or the frequencies of its states for categorical data. For
        binary data, a missing value counts as zero.
        """
        if not (is_concrete(self.data) and isinstance(self.weights, np.ndarray)):
            return None
        if isinstance(self.data, Scores):
            return matmul(self.data.frequencies(), self.data.values)
        if isinstance(self.data, States):
            return centres_of(self.data)
        if self.table is None:
            sharded = isinstance(self.data, Spins) and is_sharded(self.data.cells)
            return _column_means(self.data) if sharded else None
        return self.scalar(
            np.einsum("i,ij->j", self.weights / self.weights.sum(), self.table.spins)
        )

    @property
    def spread(self) -> Array | None:
        """A second fingerprint, which unlike `signature` also depends on the correlations."""
        if self.table is None or not isinstance(self.weights, np.ndarray):
            return None
        n = len(self.names)
        sums = np.einsum("ij,j->i", self.table.spins, np.cos(np.arange(n) ** 2) / n**0.5)
        return self.scalar(np.average(sums**2, weights=self.weights))

    def scalar(self, value: Any) -> Array:
        """Return `value` as an array with the dtype of the data."""
        return cast(value, self.dtype)


def as_inputs(
    data: Any,
    weights: Any = None,
    dtype: Any = None,
    *,
    categorical: bool = False,
    ordinal: bool = False,
) -> Inputs:
    """Check the data and weights, and code the values as spins, states or ratings."""
    weights = np.asarray(weights) if is_sharded(weights) else weights
    dtype = float_dtype(data, weights) if dtype is None else dtype
    if ordinal:
        table, values = on_one_scale(as_categories(data))
        inputs = _states(table, weights, dtype)
        rows: Any = inputs.data
        scores = Scores(rows.cells, rows.weights, rows.complete, rows.levels, cast(values, dtype))
        return inputs._replace(data=scores)
    if categorical:
        return _states(as_categories(data), weights, dtype)
    if isinstance(data, Moments):
        if weights is not None:
            raise ValueError(
                "weights cannot be used with Moments. Pass the rows of data, or apply the weights "
                "when you compute the Moments."
            )
        if data.means.ndim != 1:
            raise ValueError("These Moments are a batch. Use jax.vmap to fit each of them.")
        return Inputs(data, *_numbered(data.means.size))
    if isinstance(data, jax.core.Tracer):
        return _traced(data, weights, dtype)
    if is_sharded(data):
        return _sharded(data, weights, dtype)
    binary = as_table(data)
    weights, valid = as_counts(weights, len(binary.spins))
    parts, places = pack(binary.spins, weights, dtype)
    about = binary.names, binary.coding, binary.notes
    return Inputs(Spins(*parts), *about, valid, binary, weights, places)


def as_table(data: Any) -> Table:
    """Convert concrete rows to a table of spins."""
    if isinstance(data, Table):
        return data
    if isinstance(data, CategoricalTable):
        raise ValueError(
            "This function needs binary data, but the table is categorical. Read the table "
            "without categorical=True."
        )
    return _coded(grid_of(data), encode)


def as_categories(data: Any) -> CategoricalTable:
    """Convert concrete rows to a table of states."""
    if isinstance(data, CategoricalTable):
        return data
    if isinstance(data, Table):
        states = np.where(data.spins == 0, -1, data.spins > 0).astype(np.int8)
        return CategoricalTable(states, data.names, data.coding, data.notes)
    if isinstance(data, Moments):
        raise ValueError(
            "Moments describe only binary data. For a categorical or ordinal fit, pass the rows."
        )
    if isinstance(data, jax.core.Tracer):
        raise ValueError(
            "Categorical or ordinal rows cannot be traced, because their levels determine the "
            "shape of the model. Close over the rows, and trace only the weights or the options."
        )
    grid = grid_of(data)
    if grid.names is None and grid.vocabulary is None:
        return categorise_together(grid)
    return _coded(grid, categorise)


def coded_like(data: Any, names: tuple[str, ...], coding: tuple[Coding, ...], trusted: bool) -> Any:
    """Code concrete rows as spins, with the names and coding of an earlier table.

    `trusted` says whether `coding` holds labels from real data. If not, `data` is returned
    unchanged.
    """
    if not trusted or isinstance(data, Moments | jax.core.Tracer) or is_sharded(data):
        return data
    if isinstance(data, Table | CategoricalTable):
        table = as_table(data)
        if (table.names, table.coding) == (names, coding):
            return table
        labels = np.array([[low, None, high] for low, high in table.coding], object)
        grid = as_grid(labels[np.arange(len(labels)), table.spins + 1])
        if table.names != _numbered(len(labels))[0]:
            grid = dataclasses.replace(grid, names=list(table.names))
    else:
        grid = grid_of(data)
    if grid.vocabulary is None and isinstance(cells := grid.cells, np.ndarray):
        drawn = np.all((np.abs(cells) == 1) | np.isnan(cells)) and np.any(cells == -1)
        # Unnamed rows of ±1, such as `sample` returns, are already spins.
        if drawn and cells.shape[1] == len(names) and grid.names is None:
            return Table(np.nan_to_num(cells).astype(np.int8), names, coding)
    return Table(recode(grid, names, coding), names, coding)


def pooled(first: Any, second: Any, ordinal: bool) -> tuple[Table | CategoricalTable, int]:
    """Return the rows of two groups as one table, and the number of rows in the first group."""
    if ordinal:
        tables = [on_one_scale(as_categories(x))[0] for x in (first, second)]
        return stacked(*tables), len(tables[0].states)
    head = as_table(first)
    return as_one_table([head, as_table(second)]), len(head.spins)


def as_one_table(tables: Sequence[Table]) -> Table:
    """Stack the rows of several tables, with the columns and the coding of the first table."""
    # A column that is constant in the first table takes its labels from a later table.
    whole = {k: x for t in tables[::-1] for k, x in zip(t.names, t.coding, strict=True) if all(x)}
    names = tables[0].names
    coding = tuple(map(whole.get, names, tables[0].coding))
    spins = [coded_like(x, names, coding, trusted=True).spins for x in tables]
    return Table(np.vstack(spins), names, coding)


def grid_of(data: Any) -> Grid:
    """Convert raw data to a `Grid`. Raise an error if it is a file path."""
    if isinstance(data, str | bytes) or hasattr(data, "__fspath__"):
        raise ValueError("data is a file path. Read the file with plefka.io.read_table first.")
    return data if isinstance(data, Grid) else as_grid(data)


def _coded(grid: Grid, code: Callable[..., Any]) -> Any:
    # Leaving out a column that has no name would silently shift the numbering of the units.
    table = code(grid, strict=grid.names is None)
    if len(table.names) < grid.cells.shape[1]:
        warn(" ".join(table.notes))
    return table


def _states(table: CategoricalTable, weights: Any, dtype: np.dtype) -> Inputs:
    if isinstance(table, Alignment):  # Sequence weights are already counts, and are not scaled.
        weights = sequence_weights(table) if weights is None else weights
        weights, valid = as_weights(weights, len(table.states))
    else:
        weights, valid = as_counts(weights, len(table.states))
    sizes = np.array([len(labels) for labels in table.coding])
    levels = jax.device_put(np.arange(sizes.max()) < sizes[:, None])
    parts, places = pack(table.states + 1, weights, dtype)
    about = table.names, table.coding, table.notes
    inputs = Inputs(States(*parts, levels), *about, valid, weights=weights, places=places)
    return inputs._replace(is_alignment=isinstance(table, Alignment))


def as_counts(weights: Any, rows: int) -> tuple[Any, Any]:
    """Return the weights as counts of rows, and whether they are valid.

    If they sum to less than Kish's effective number of rows, they are scaled up to that number.
    """
    if weights is None:
        return as_weights(None, rows)
    weights, valid = as_weights(weights, rows)
    library: Any = np if isinstance(weights, np.ndarray) else jnp
    fractions = weights / weights.sum()
    return weights * library.maximum(1, 1 / (weights.sum() * (fractions**2).sum())), valid


def _numbered(n: int) -> tuple[tuple[str, ...], tuple[Coding, ...]]:
    return tuple(str(i + 1) for i in range(n)), (("-1", "1"),) * n


def _sharded(data: Any, weights: Any, dtype: np.dtype) -> Inputs:
    """Convert sharded rows. They stay on their devices, so they are coded like traced rows."""
    inputs = _traced(data, weights, dtype)
    if concrete(inputs.valid) is not None and not inputs.valid:
        raise ValueError(
            "Sharded data must use one coding for all its values: 0/1, ±1 or 1/2. Recode it."
        )
    assert isinstance(inputs.data, Rows)
    seen = np.asarray(jnp.sum(data == data, axis=0))
    if not seen.all():
        raise ValueError(f"Column {seen.argmin() + 1} has only missing values. Remove it.")
    coding = ("-1", "1") if jnp.any(data < 0) else ("1", "2") if jnp.any(data == 2) else ("0", "1")
    spins, complete = inputs.data.cells.astype(np.int8), bool(seen.min() == len(data))
    rows = Spins(spins, inputs.data.weights, complete)
    return inputs._replace(data=rows, coding=(coding,) * len(seen))


@jax.jit
def _column_means(rows: Any) -> Array:
    return rows.total(lambda spins, weights: matmul(weights, spins)) / rows.weights.sum()


def traced_spins(data: Any, dtype: np.dtype) -> tuple[Array, Array]:
    """Return traced rows as spins, and whether they were coded 0/1, ±1 or 1/2 (or NaN)."""
    if data.ndim != 2 or data.size == 0:
        raise ValueError(
            f"The data has shape {data.shape}. Pass a non-empty array of shape (samples, spins)."
        )
    floats = jnp.issubdtype(data.dtype, jnp.floating)
    cells = data.astype(dtype)
    spins = jnp.where(
        jnp.any(cells < 0), cells, 2 * cells - 1 - 2 * jnp.any(cells == 2).astype(dtype)
    )
    binary = jnp.all((jnp.abs(spins) == 1) | jnp.isnan(cells))
    spins = jnp.where(jnp.abs(spins) == 1, spins, 0)
    return spins if floats else spins.astype(np.int8), binary


def _traced(data: Any, weights: Any, dtype: np.dtype) -> Inputs:
    spins, binary = traced_spins(data, dtype)
    weights, valid = as_counts(weights, len(data))
    parts, places = pack(spins, weights, dtype)
    about = _numbered(data.shape[1])
    return Inputs(Spins(*parts), *about, valid=binary & valid, weights=weights, places=places)
