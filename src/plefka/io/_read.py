"""Reading a table from a file of any supported format."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np

from .._data.cells import as_name, meaning
from .._data.coding import categorise, encode
from .._data.columns import read_aside
from .._data.grid import Grid, as_grid
from .._data.numbers import check_decimal, with_mark
from .._data.table import CategoricalTable, Table, listed
from .._data.totals import check_total_spins, check_totals
from .._data.transpose import transposed
from . import _spikes
from ._arrays import take
from ._bins import Spikes, binned
from ._files import naming
from ._source import ReadOptions, Source, opened, read_cells
from ._spike_files import is_spike_vector, read_spikes


@overload
def read_table(
    path: str | os.PathLike, *, categorical: Literal[False] = False, **options: Any
) -> Table: ...
@overload
def read_table(
    path: str | os.PathLike, *, categorical: Literal[True], **options: Any
) -> CategoricalTable: ...
@overload
def read_table(
    path: str | os.PathLike, *, categorical: bool, **options: Any
) -> Table | CategoricalTable: ...
def read_table(  # type: ignore[misc]
    path: str | os.PathLike,
    *,
    categorical: bool = False,
    columns: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    transpose: bool = False,
    variable: str | None = None,
    threshold: float | None = None,
    bin_width: float | None = None,
    missing: Sequence[str] = (),
    header: bool | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    positive: Sequence[str] = (),
    times: Sequence[str] = (),
    clusters: str | os.PathLike | None = None,
    trials: str | None = None,
    aside: Sequence[str] = (),
) -> Table | CategoricalTable:
    """Read a table, a row a sample: text, xlsx, NumPy, MATLAB, SPSS, Stata, R or Parquet.

    The format is told from the content, gzipped or not. A file that cannot be used, or that can be
    read in two ways, raises `ValueError`.

    Args:
        path: The file.
        categorical: Each column's values are its states, up to 64 of them, in place of -1 and +1.
        columns: The columns to keep: all by name, or all by positions from 1 and ranges ("3-7").
        exclude: The columns to leave out, given in the same way. With `transpose`, it may also
            name columns of the file, such as metadata, which are left out first.
        transpose: The file has a row for each spin.
        variable: The variable or sheet to read, where the file has several.
        threshold: Numbers above it become +1, and the others -1.
        bin_width: The file lists spikes as unit and time; a unit is +1 in a bin where it fires.
        missing: More spellings of a missing cell, such as "-99".
        header: Whether the first row holds names; detected by default.
        encoding: Of a text file; by default UTF-8, UTF-16 or Windows-1252 is detected.
        decimal: "." or ",", if the other mark groups thousands, or could.
        positive: Labels to take as +1, in the columns that hold them.
        times: For spikes, the column of times; or several, each with one unit's times.
        clusters: For an array of spike times, the file or the variable with each spike's unit.
        trials: The column that tells each row's trial, for a kinetic fit. Blank lines end one too.
        aside: Columns that are no variables, such as weights or groups. The table's `aside` has
            each as numbers, with NaN for a missing cell, or else as labels, with None.
    """
    columns = [columns] if isinstance(columns, str) else columns
    exclude, missing, positive, times, aside = (
        [x] if isinstance(x, str) else x for x in (exclude, missing, positive, times, aside)
    )
    codes = threshold is not None or bin_width is not None
    options = ReadOptions(
        variable, header, transpose, encoding, decimal, missing, codes, categorical
    )
    with naming(path):
        check_decimal(decimal)
        if threshold is not None and not np.isfinite(threshold):
            raise ValueError(f"--threshold is {threshold}. Give a finite number.")
        if categorical and (codes or positive):
            raise ValueError(
                "--threshold, --bin-width and --positive make binary data. Leave them out, or "
                "--categorical."
            )
        if bin_width is None and (times or clusters is not None):
            raise ValueError("--times and --clusters are for spike times. Give --bin-width too.")
        if bin_width is not None and not 0 < bin_width < np.inf:
            raise ValueError(
                f"--bin-width is {bin_width}. Give a positive width, in the unit of the times."
            )
        if bin_width is None:
            grid, how, notes = _read_grid(path, options)
            if transpose:
                (grid, exclude), how = transposed(grid, header, exclude), f"{how}, transposed"
            check_totals(grid)
            found = "{:,} rows of {:,} columns".format(*grid.cells.shape)
        else:
            spikes, how, notes = read_spikes(path, options, clusters)
            if not isinstance(spikes, Spikes):
                if transpose:
                    spikes, exclude = transposed(spikes, header, exclude)
                events = _spikes.without_blank_columns(spikes)
                if events.cells.shape[1] != 2:
                    events, columns, exclude = events.choose(columns, exclude), None, ()
                spikes, more = _spikes.of_grid(events, times, options)
                notes += more
            (grid, found), threshold, missing = binned(spikes, bin_width), threshold or 0, ()
        if trials is not None and (categorical or bin_width is not None):
            raise ValueError("--trials names a column of a table of binary rows. Leave it out.")
        stretches = _stretches(grid, trials)
        dropped = grid.find(exclude) + grid.find([] if trials is None else [trials])
        apart = {name: _aside(grid, name, missing, decimal) for name in aside}
        dropped += [k for name in aside for k in grid.find([name])]
        grid = grid.select(None if columns is None else grid.find(columns), dropped)
        if transpose and columns is None:
            check_total_spins(grid)
        grid = _with_decimal(grid, decimal)
        table: Table | CategoricalTable = (
            categorise(grid, missing=missing)
            if categorical
            else encode(grid, threshold=threshold, missing=missing, positive=positive)
        )
    if isinstance(table, Table):
        table = dataclasses.replace(table, trials=stretches)
    if bin_width is None and (rows := grid.cells.shape[0]) < len(table.names):
        remedy = "leave out --transpose" if transpose else "use --transpose"
        notes.append(
            f"The table has {len(table.names):,} columns but only {rows:,} rows. If those rows "
            f"are the spins, {remedy}."
        )
    reading = f"{how}: {found}. Kept {len(table.names):,}: {listed([*map(repr, table.names)])}."
    return dataclasses.replace(table, notes=(*notes, *table.notes), reading=reading, aside=apart)


def _with_decimal(grid: Grid, decimal: str | None) -> Grid:
    """Read text by this decimal mark, which only the reader of text files has done already."""
    if decimal is None or grid.vocabulary is None:
        return grid
    return dataclasses.replace(grid, vocabulary=[with_mark(x, decimal) for x in grid.vocabulary])


def _aside(grid: Grid, name: str, missing: Sequence[str], decimal: str | None) -> np.ndarray:
    column = grid.choose([name], ())
    if (count := column.cells.shape[1]) != 1:
        raise ValueError(f"{name!r} means {count} columns. Name one, or give its position.")
    return read_aside(_with_decimal(column, decimal), missing)


def _stretches(grid: Grid, trials: str | None) -> np.ndarray | None:
    """A new one starts where that column changes, and after lines that were skipped."""
    ends = np.zeros(max(grid.cells.shape[0] - 1, 0), bool)
    if grid.lines is not None and len(ends):
        ends |= (steps := np.diff(grid.lines)) > steps.min()
    if trials is not None:
        cells, which = grid.choose([trials], ()).column(0)
        labels = np.array([*map(_trial, cells)], object)[which]
        named = [x is not None for x in labels]  # a label may stand only on its trial's first row
        labels = labels[np.maximum.accumulate(np.where(named, np.arange(len(labels)), 0))]
        ends |= labels[1:] != labels[:-1]
    return np.cumsum(np.r_[0, ends]) if ends.any() else None


def _trial(cell: Any) -> str | None:
    return None if meaning(cell) is None else as_name(cell)


def _read_grid(path: str | os.PathLike, options: ReadOptions) -> Source:
    with opened(path) as source:
        if isinstance(source, bytes):
            return read_cells(source, options)
        if source.is_nwb and options.variable is None:
            raise ValueError(
                "It is an NWB file. Give --bin-width to read its units' spike times, or name a "
                "matrix with --variable."
            )
        array, how = take(source, options.variable, False)
    if _spikes.is_ragged(array) or is_spike_vector(array):
        raise ValueError("It holds the spike times of each unit. Give --bin-width.")
    return Source(as_grid(array), how, [])
