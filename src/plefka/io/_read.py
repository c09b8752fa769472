"""Reading a table from a file of any supported format."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np

from .._data.coding import categorise, encode
from .._data.columns import starts_with_names
from .._data.grid import Grid, as_grid
from .._data.table import CategoricalTable, Table
from . import _binary, _spikes
from ._files import naming, read_unzipped
from ._layout import find_table
from ._text import text_rows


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
) -> Table | CategoricalTable:
    """Read a table, a row a sample: delimited text, xlsx, npy, npz or MATLAB, gzipped or not.

    The format is told from the content. A file that cannot be used raises `ValueError`.

    Args:
        path: The file.
        categorical: Each column's values are its states, up to 64 of them, in place of -1 and +1.
        columns: The columns to keep: names, numbers from 1, or ranges such as "3-7".
        exclude: The columns to leave out, given in the same way.
        transpose: The file has a row for each spin.
        variable: The variable or sheet to read, where the file has several.
        threshold: Numbers above it become +1, and the others -1.
        bin_width: The file lists spikes as unit and time; a unit is +1 in a bin where it fires.
        missing: More spellings of a missing cell, such as "-99".
        header: Whether the first row holds names; detected by default.
        encoding: Of a text file; by default UTF-8, UTF-16 or Windows-1252 is detected.
    """
    columns = [columns] if isinstance(columns, str) else columns
    exclude, missing = ([x] if isinstance(x, str) else x for x in (exclude, missing))
    with naming(path):
        if threshold is not None and not np.isfinite(threshold):
            raise ValueError(f"--threshold is {threshold}. Give a finite number.")
        if categorical and (threshold, bin_width) != (None, None):
            raise ValueError(
                "--threshold and --bin-width make binary data. Leave them out, or --categorical."
            )
        content, spikes = read_unzipped(path), bin_width is not None
        grid, notes = _read_grid(content, variable, header, transpose, encoding, spikes)
        if categorical and header is None and starts_with_names(grid):
            grid, notes = _read_grid(content, variable, True, transpose, encoding, spikes)
        if bin_width is not None:
            grid = _spikes.without_blank_columns(grid)
            if grid.cells.shape[1] != 2:
                grid, columns, exclude = grid.choose(columns, exclude), None, ()
            (grid, note), threshold = _spikes.binned(grid, bin_width), threshold or 0
            notes.append(note)
        grid = grid.choose(columns, exclude)
        table: Table | CategoricalTable = (
            categorise(grid, missing=missing)
            if categorical
            else encode(grid, threshold=threshold, missing=missing)
        )
    return dataclasses.replace(table, notes=(*notes, *table.notes))


def _read_grid(
    content: bytes,
    variable: str | None,
    header: bool | None,
    transpose: bool,
    encoding: str | None,
    spikes: bool,
) -> tuple[Grid, list[str]]:
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError("It is an old or encrypted Excel file. Save it as xlsx or CSV.")
    zipped = content.startswith(b"PK\x03\x04")
    if zipped and b"xl/workbook" in content:
        rows = _parsed("workbook", lambda: list(_binary.sheet_rows(content, variable)))
        return find_table(rows, header, transpose)
    if content.startswith(b"\x93NUMPY") or (zipped and b".npy" in content):
        array = _parsed("NumPy file", lambda: _binary.numpy_array(content, variable))
    elif b"\x89HDF" in (content[:4], content[512:516]):
        array = _parsed("HDF5 file", lambda: _binary.hdf5_array(content, variable))
    elif content.startswith(b"MATLAB") and b"MAT-file" in content[:32]:
        array = _parsed("MATLAB file", lambda: _binary.matlab_array(content, variable))
    elif zipped:
        raise ValueError("It is a zip archive, but no xlsx or npz. Unpack it, or save it as CSV.")
    elif variable is not None:
        raise ValueError("A text file has no variables. Choose columns with --columns.")
    else:
        return find_table(text_rows(content, encoding), header, transpose)
    if _spikes.is_ragged(array) and array.size:
        if not spikes:
            raise ValueError("It holds a vector of spike times for each unit. Give --bin-width.")
        return _spikes.as_events(array)
    return as_grid(array.T if transpose else array), []


def _parsed(kind: str, read: Any) -> Any:
    """Run another library's parser, any of whose errors means a damaged file."""
    try:
        return read()
    except (_binary.ChoiceError, ImportError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(
            f"It cannot be read as a {kind} ({error}). It may be cut off or hold Python objects: "
            "save the numbers again, or as CSV."
        ) from error
