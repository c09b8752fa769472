"""A user's data and weights, checked and put in the form that methods read."""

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
    """Data ready to fit."""

    data: Rows | Moments
    names: tuple[str, ...]
    coding: tuple[Coding, ...]
    notes: tuple[str, ...] = ()
    valid: Any = True  # false for traced data that could not be refused
    table: Table | None = (
        None  # the rows as given, if they are concrete spins; of transitions, the later
    )
    weights: Any = None
    places: Any = None  # for each row as given, its index among the weights of `data`
    measured: Memory | None = None  # by `with_memory`
    is_alignment: bool = False  # whose rows are related by their likeness, and not by their order
    trial_ends: Any = None  # for concrete rows in several trials, the number of rows up to each end

    @property
    def rows(self) -> Rows:
        """The data, which must be samples."""
        assert isinstance(self.data, Rows)
        return self.data

    @property
    def memory(self) -> Memory:
        """The rows' memory, which is taken to be none until it has been measured."""
        return self.measured or Memory()

    def with_memory(self, block_length: Any, *, roughly: bool = False) -> "Inputs":
        """Measure the rows' memory, at this block length or at one that is chosen to match it."""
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
            raise ValueError("block_length needs the rows themselves, outside jit and vmap.")
        return self

    @property
    def dtype(self) -> np.dtype:
        return (self.data.weights if isinstance(self.data, Rows) else self.data.means).dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the model's fields."""
        return self.data.shape if isinstance(self.data, Rows) else self.data.means.shape

    @property
    def n_samples(self) -> Array | None:
        if isinstance(self.data, Moments):
            return self.data.n_samples
        return self.scalar(self.weights.sum())

    @property
    def signature(self) -> Array | None:
        """Each column's mean with gaps as zero, or its frequencies, to recognise concrete rows."""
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
        """A mean square that depends on the correlations, which the signature does not."""
        if self.table is None or not isinstance(self.weights, np.ndarray):
            return None
        n = len(self.names)
        sums = np.einsum("ij,j->i", self.table.spins, np.cos(np.arange(n) ** 2) / n**0.5)
        return self.scalar(np.average(sums**2, weights=self.weights))

    def scalar(self, value: Any) -> Array:
        """A number in the data's dtype."""
        return cast(value, self.dtype)


def as_inputs(
    data: Any,
    weights: Any = None,
    dtype: Any = None,
    *,
    categorical: bool = False,
    ordinal: bool = False,
) -> Inputs:
    """Check and code the data."""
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
            raise ValueError("weights apply to rows. Pass the samples, or weight the Moments.")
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
    """Concrete rows as a table of spins."""
    if isinstance(data, Table):
        return data
    if isinstance(data, CategoricalTable):
        raise ValueError("This needs binary data. Read the table without categorical=True.")
    return _coded(grid_of(data), encode)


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
    return _coded(grid, categorise)


def coded_like(data: Any, names: tuple[str, ...], coding: tuple[Coding, ...], trusted: bool) -> Any:
    """Concrete rows as spins by an earlier coding, if that is `trusted` to be of real labels."""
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
        if drawn and cells.shape[1] == len(names) and grid.names is None:  # as `sample` gives them
            return Table(np.nan_to_num(cells).astype(np.int8), names, coding)
    return Table(recode(grid, names, coding), names, coding)


def pooled(first: Any, second: Any, ordinal: bool) -> tuple[Table | CategoricalTable, int]:
    """Two groups' rows as one table, and the size of the first."""
    if ordinal:
        tables = [on_one_scale(as_categories(x))[0] for x in (first, second)]
        return stacked(*tables), len(tables[0].states)
    head = as_table(first)
    return as_one_table([head, as_table(second)]), len(head.spins)


def as_one_table(tables: Sequence[Table]) -> Table:
    """The rows of all, in the columns and the coding of the first."""
    # A column that is constant in the first takes its labels from another.
    whole = {k: x for t in tables[::-1] for k, x in zip(t.names, t.coding, strict=True) if all(x)}
    names = tables[0].names
    coding = tuple(map(whole.get, names, tables[0].coding))
    spins = [coded_like(x, names, coding, trusted=True).spins for x in tables]
    return Table(np.vstack(spins), names, coding)


def grid_of(data: Any) -> Grid:
    """Return the cells of rows that are not yet a table."""
    if isinstance(data, str | bytes) or hasattr(data, "__fspath__"):
        raise ValueError("data is a path. Read the file with plefka.io.read_table first.")
    return data if isinstance(data, Grid) else as_grid(data)


def _coded(grid: Grid, code: Callable[..., Any]) -> Any:
    # Leaving out a column that has no name would silently shift the numbering of the units.
    table = code(grid, strict=grid.names is None)
    if len(table.names) < grid.cells.shape[1]:
        warn(" ".join(table.notes))
    return table


def _states(table: CategoricalTable, weights: Any, dtype: np.dtype) -> Inputs:
    if isinstance(table, Alignment):  # its weights count sequences as they are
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
    """Weights as numbers of rows. Shares are scaled up to Kish's effective number."""
    if weights is None:
        return as_weights(None, rows)
    weights, valid = as_weights(weights, rows)
    library: Any = np if isinstance(weights, np.ndarray) else jnp
    shares = weights / weights.sum()
    return weights * library.maximum(1, 1 / (weights.sum() * (shares**2).sum())), valid


def _numbered(n: int) -> tuple[tuple[str, ...], tuple[Coding, ...]]:
    return tuple(str(i + 1) for i in range(n)), (("-1", "1"),) * n


def _sharded(data: Any, weights: Any, dtype: np.dtype) -> Inputs:
    """Rows that stay on their devices, and so are coded as traced ones are."""
    inputs = _traced(data, weights, dtype)
    if concrete(inputs.valid) is not None and not inputs.valid:
        raise ValueError("Sharded rows must be coded 0/1, ±1 or 1/2 throughout. Recode them.")
    assert isinstance(inputs.data, Rows)
    seen = np.asarray(jnp.sum(data == data, axis=0))
    if not seen.all():
        raise ValueError(f"Column {seen.argmin() + 1} is empty. Remove it.")
    coding = ("-1", "1") if jnp.any(data < 0) else ("1", "2") if jnp.any(data == 2) else ("0", "1")
    spins, complete = inputs.data.cells.astype(np.int8), bool(seen.min() == len(data))
    rows = Spins(spins, inputs.data.weights, complete)
    return inputs._replace(data=rows, coding=(coding,) * len(seen))


@jax.jit
def _column_means(rows: Any) -> Array:
    return rows.total(lambda spins, weights: matmul(weights, spins)) / rows.weights.sum()


def traced_spins(data: Any, dtype: np.dtype) -> tuple[Array, Array]:
    """Traced rows as spins, and whether they were all 0/1, ±1 or 1/2, with NaN for missing."""
    if data.ndim != 2 or data.size == 0:
        raise ValueError(f"The data has shape {data.shape}. Pass (samples, spins), neither zero.")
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
