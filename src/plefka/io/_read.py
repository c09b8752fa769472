"""The reader of data tables, for every supported file format."""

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
from .._support.options import option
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
    r"""Read a data table from a file, and code its values as ±1 spins or as categories.

    Each row is a sample and each column is a variable. The file may be delimited text, an Excel
    workbook (xlsx), or a NumPy, MATLAB, HDF5, NWB, SPSS, Stata, R or Parquet file, and it may be
    compressed with gzip, bzip2 or xz. The format is detected from the content. Columns of IDs or
    free text are left out, with a note.

    Args:
        path: The file to read.
        categorical: If true, keep the distinct values of each column as its states (at most 64),
            instead of coding them as -1 and +1.
        columns: The columns to keep; by default, all. Give either only names, or only positions
            (counted from 1) and ranges such as "3-7".
        exclude: The columns to leave out, given in the same way as `columns`. With `transpose`, it
            may also name columns as they appear in the file, such as columns of metadata. These are
            left out before the table is transposed.
        transpose: Set this if the file has a row for each variable and a column for each sample.
        variable: The name of the array, data frame or sheet to read, if the file has several.
        threshold: Code the numbers above this value as +1, and all other numbers as -1.
        bin_width: Read the file as a list of spikes, each with a unit (a neuron) and a time, and
            divide time into bins of this width. Each bin becomes a row, in which a unit is +1 if it
            fired.
        missing: Further codes or labels that mean a missing value, such as "-99". Empty cells and
            common spellings such as "NA" are recognised without this.
        header: Whether the first row holds the column names. By default this is detected.
        encoding: The encoding of the file's text. By default UTF-8, UTF-16 and Windows-1252 are
            detected.
        decimal: The decimal mark, "." or ",". It is needed if the other mark separates thousands,
            or if a number such as 1,310 is ambiguous.
        positive: Labels to code as +1, such as "yes". In each column that contains one of them, the
            other label becomes -1.
        times: With `bin_width`, the column that holds the spike times. If you name several columns,
            each is read as the spike times of one unit.
        clusters: With `bin_width` and an array of spike times, the file or variable that gives the
            unit of each spike.
        trials: The column that identifies the trial of each row, for a kinetic fit. A blank line
            also ends a trial.
        aside: Columns to read but keep out of the model, such as weights or groups. They are
            returned in the table's `aside`.

    Returns:
        A `Table` of spins, or a `CategoricalTable` if `categorical` is true. Its attribute
            `reading` describes how the file was read, and `notes` says what was left out or
            assumed.

    Raises:
        ValueError: If the file cannot be used, or can be read in more than one way. The message
            says which argument resolves the problem, if one does.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("survey.csv").write_text("id,cough,fever\na,yes,1\nb,no,0\nc,yes,NA\n")
        >>> table = pf.io.read_table("survey.csv")
        >>> table.names
        ('cough', 'fever')
        >>> table.spins.tolist()  # 0 marks a missing value
        [[1, 1], [-1, -1], [1, 0]]
        >>> table.coding
        (('no', 'yes'), ('0', '1'))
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
            raise ValueError(
                f"{option('threshold')} must be a finite number, but it is {threshold}."
            )
        if categorical and (codes or positive):
            raise ValueError(
                f"The options {option('threshold')}, {option('bin_width')} and "
                f"{option('positive')} produce binary data, so they cannot be used for categories "
                "or ratings. Leave them out, or read the table as binary data."
            )
        if bin_width is None and (times or clusters is not None):
            raise ValueError(
                f"The options {option('times')} and {option('clusters')} apply only to spike "
                f"times. Pass {option('bin_width')} too, or leave them out."
            )
        if bin_width is not None and not 0 < bin_width < np.inf:
            raise ValueError(
                f"{option('bin_width')} must be positive and finite, but it is {bin_width}. Give "
                "the width in the same unit as the spike times."
            )
        if bin_width is None:
            grid, how, notes = _read_grid(path, options)
            if transpose:
                (grid, exclude), how = transposed(grid, header, exclude), f"{how}, transposed"
            check_totals(grid)
            found = "{:,} rows and {:,} columns".format(*grid.cells.shape)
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
            raise ValueError(
                f"The {option('trials')} option applies only to a table of binary data, not to "
                "categories, ratings or spike times. Leave it out."
            )
        trial_numbers = _trial_numbers(grid, trials)
        dropped = grid.find(exclude) + grid.find([] if trials is None else [trials])
        apart = {name: _aside(grid, name, missing, decimal) for name in aside}
        places = {name: grid.find([name])[0] for name in aside}
        titles = {name: grid.labels[k] for name, k in places.items()}
        dropped += places.values()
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
        table = dataclasses.replace(table, trials=trial_numbers)
    if bin_width is None and (rows := grid.cells.shape[0]) < len(table.names):
        remedy = f"{'leave out' if transpose else 'pass'} {option('transpose', True)}"
        notes.append(
            f"The table has {len(table.names):,} columns but only {rows:,} rows. If those rows are "
            f"variables and not samples, {remedy}."
        )
    kept = f"{len(table.names):,} column{'s' * (len(table.names) > 1)}"
    reading = f"{how}: {found}. Kept {kept}: {listed([*map(repr, table.names)])}."
    return dataclasses.replace(
        table, notes=(*notes, *table.notes), reading=reading, aside=apart, _aside_names=titles
    )


def _with_decimal(grid: Grid, decimal: str | None) -> Grid:
    """Parse the cells that are text as numbers with the given decimal mark.

    The reader of text files has already used the mark, but the readers of other formats have not.
    """
    if decimal is None or grid.vocabulary is None:
        return grid
    return dataclasses.replace(grid, vocabulary=[with_mark(x, decimal) for x in grid.vocabulary])


def _aside(grid: Grid, name: str, missing: Sequence[str], decimal: str | None) -> np.ndarray:
    column = grid.choose([name], ())
    if (count := column.cells.shape[1]) != 1:
        raise ValueError(
            f"{name!r} refers to {count} columns, but only one is allowed here. Give the name or "
            "the position of a single column."
        )
    return read_aside(_with_decimal(column, decimal), missing)


def _trial_numbers(grid: Grid, trials: str | None) -> np.ndarray | None:
    """Return the trial number of each row, or None if there is only one trial.

    A new trial starts where the column `trials` changes, and after lines that were skipped.
    """
    ends = np.zeros(max(grid.cells.shape[0] - 1, 0), bool)
    if grid.lines is not None and len(ends):
        ends |= (steps := np.diff(grid.lines)) > steps.min()
    if trials is not None:
        cells, which = grid.choose([trials], ()).column(0)
        labels = np.array([*map(_trial, cells)], object)[which]
        # Some files label only the first row of each trial, so carry each label forward.
        named = [x is not None for x in labels]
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
                f"This is an NWB file. Pass {option('bin_width')} to read the spike times of its "
                f"units, or name a matrix in it with the {option('variable')} option."
            )
        array, how = take(source, options.variable, spikes=False)
    if _spikes.is_ragged(array) or is_spike_vector(array):
        raise ValueError(
            f"The file holds spike times. Pass {option('bin_width')} to divide them into time bins."
        )
    return Source(as_grid(array), how, [])
