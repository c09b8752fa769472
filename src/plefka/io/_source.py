"""From the bytes of a file in any format to a grid of cells, or to its arrays."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._data.grid import Grid
from . import _binary, _labelled
from ._layout import find_table
from ._text import Row, decode, split_rows

_ALIGNMENT = re.compile(r"\s*(# STOCKHOLM|(#.*\s+)*>.*\s+[A-Za-z.*-]+[ \t]*(\n|$))")


class Options(NamedTuple):
    """Those of `read_table` that decide what the cells are."""

    variable: str | None
    header: bool | None
    transpose: bool
    encoding: str | None
    decimal: str | None
    missing: Sequence[str]
    codes: bool  # whether labelled values are wanted as numbers


class Source(NamedTuple):
    """What a file holds, how it was read, and notes."""

    grid: Grid
    how: str
    notes: list[str]


def read_arrays(content: bytes) -> tuple[Mapping[str, Any], str] | None:
    """The arrays of a file that is made of them, and its kind."""
    if content.startswith(b"\x93NUMPY") or (is_zip(content) and not _is_workbook(content)):
        if is_zip(content) and b".npy" not in content:
            raise ValueError("It is a zip archive, but no xlsx or npz. Unpack it, or save as CSV.")
        read, kind = _binary.numpy_arrays, "a NumPy file"
    elif b"\x89HDF" in (content[:4], content[512:516]):
        read, kind = _binary.hdf5_arrays, "an HDF5 file"
    elif content.startswith(b"MATLAB") and b"MAT-file" in content[:32]:
        read, kind = _binary.matlab_arrays, "a MATLAB file"
    else:
        return None
    with _binary.parsing(kind):
        return read(content), kind


def take(arrays: Mapping[str, Any], kind: str, name: str | None, spikes: bool) -> tuple[Any, str]:
    """The chosen array, and where it was."""
    with _binary.parsing(kind):
        name = _binary.table_among(arrays, name, spikes)
        return _binary.loaded(arrays[name]), f"{name!r} of {kind}" if name else kind


def read_cells(content: bytes, options: Options, each: Any = None) -> Source:
    """A file that is not made of arrays. `each` may first change any cell of a text or a sheet."""
    variable, header, transpose, encoding, decimal, missing, codes = options
    rows: Iterable[Row]
    text = None
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError("It is an old or encrypted Excel file. Save it as xlsx or CSV.")
    if kind := _labelled.kind_of(content):
        grid, notes = _labelled.read_frame(content, variable, encoding, missing, codes)
        return Source(grid, kind, notes)
    if _is_workbook(content):
        with _binary.parsing("a workbook"):
            name, rows = _binary.sheet_rows(content, variable)
        how = f"sheet {name!r} of a workbook"
    elif variable is not None:
        raise ValueError("A text file has no variables. Choose columns with --columns.")
    else:
        text = decode(content, encoding)
        if _ALIGNMENT.match(text.text):
            raise ValueError(
                "It is an alignment of sequences, not a table. Use plefka contacts, whose --model "
                "saves a fit; or in Python, io.read_alignment."
            )
        rows, split = split_rows(text.text, decimal, runs=True)
        how = f"{text.encoding} text, {split}"
    if each is not None:
        rows = ((number, [*map(each, cells)]) for number, cells in rows)
    grid, notes = find_table(rows, header, transpose)
    if text is not None:
        notes += text.notes_on(itertools.chain(grid.labels, grid.vocabulary or ()))
    how += "" if transpose else f", with {'no' if grid.names is None else 'a'} header"
    return Source(grid, how, notes)


def is_zip(content: bytes) -> bool:
    return content.startswith(b"PK\x03\x04")


def _is_workbook(content: bytes) -> bool:
    return is_zip(content) and b"xl/workbook" in content
