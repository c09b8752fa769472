"""Detection of a file's format, and conversion of its bytes to a grid of cells or to arrays."""

import contextlib
import io
import itertools
import os
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .._data.grid import Grid
from .._support.memory import check_memory
from .._support.options import in_command, option
from . import _binary, _labelled
from ._arrays import Arrays, hdf5_arrays, npy_arrays, npz_arrays
from ._files import check_content, read_unzipped
from ._layout import find_table
from ._matlab import matlab_arrays
from ._text import Row, decode, split_rows
from ._variables import labelled_grid

_ALIGNMENT = re.compile(r"\s*(# STOCKHOLM|(#.*+\s+)*>.*\s+[A-Za-z.*-]+[ \t]*(\n|$))")
_SAMPLE_ROWS, _SAMPLE_CELLS = 20, 20_000


class ReadOptions(NamedTuple):
    """The arguments of `read_table` that affect how a file is split into cells."""

    variable: str | None
    header: bool | None
    transpose: bool
    encoding: str | None
    decimal: str | None
    missing: Sequence[str]
    codes: bool  # whether to read labelled values as their numeric codes
    categorical: bool


class Source(NamedTuple):
    """The cells of a file, a description of how it was read, and notes for the user."""

    grid: Grid
    how: str
    notes: list[str]


@contextlib.contextmanager
def opened(path: str | os.PathLike) -> Iterator[Arrays | bytes]:
    """Yield a listing of the arrays in a NumPy, MATLAB or HDF5 file, or any other file's bytes."""
    with contextlib.ExitStack() as stack:
        arrays = None
        if os.path.isfile(path):
            # Do not load the whole file, which may hold gigabytes of recordings besides the table.
            arrays = _as_arrays(stack.enter_context(open(path, "rb")), stack)
        yield arrays or _as_arrays(io.BytesIO(content := read_unzipped(path)), stack) or content


def _as_arrays(file: Any, stack: contextlib.ExitStack) -> Arrays | None:
    start = file.read(516)
    file.seek(0)
    if b"\x89HDF" in (start[:4], start[512:]):
        with _binary.parsing("an HDF5 file"):
            return hdf5_arrays(file, stack)
    if start.startswith(b"MATLAB") and b"MAT-file" in start[:32]:
        with _binary.parsing("a MATLAB file"):
            return matlab_arrays(file)
    if start.startswith(b"\x93NUMPY") or (is_zip(start) and _is_npz(file)):
        with _binary.parsing("a NumPy file"):
            return npz_arrays(file) if is_zip(start) else npy_arrays(file)
    return None


def _is_npz(file: Any) -> bool:
    """Return whether a zip archive is an npz file rather than an xlsx workbook.

    Raise an error for any other archive, and for a workbook that is too large to decompress.
    """
    with _binary.parsing("a zip archive"):
        sizes = {member.filename: member.file_size for member in zipfile.ZipFile(file).infolist()}
    if any(name.startswith("xl/workbook") for name in sizes):
        check_content(sum(sizes.values()))
        return False
    if not any(name.endswith(".npy") for name in sizes):
        raise ValueError(
            "The file is a zip archive, but not an xlsx or npz file. Unzip it, or save the table "
            "as CSV."
        )
    return True


def read_cells(content: bytes, options: ReadOptions, each: Any = None) -> Source:
    """Read the cells of a text file, a workbook, or an SPSS, Stata, R or Parquet file.

    If `each` is given, it is first applied to every cell of a text file or a workbook.
    """
    variable, header, transpose, encoding, decimal, missing, codes, categorical = options
    rows: Iterable[Row]
    text = None
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError("The file is an old or encrypted Excel workbook. Save it as xlsx or CSV.")
    if kind := _labelled.kind_of(content):
        variables, row_names = _labelled.read_variables(content, variable, encoding)
        grid, notes = labelled_grid(variables, missing, codes, categorical)
        return Source(replace(grid, row_names=row_names), kind, notes)
    if is_zip(content):
        with _binary.parsing("a workbook"):
            name, rows = _binary.sheet_rows(content, variable)
        how = f"sheet {name!r} of a workbook"
    elif variable is not None:
        raise ValueError(
            f"The {option('variable')} option does not apply to a text file. To choose columns, "
            f"use the {option('columns')} option."
        )
    else:
        text = decode(content, encoding)
        if _ALIGNMENT.match(text.text):
            remedy = (
                "Use the command plefka contacts, which can also save a fitted model."
                if in_command()
                else "Read it with plefka.io.read_alignment."
            )
            raise ValueError(f"The file is a sequence alignment, not a table. {remedy}")
        rows, split = split_rows(text.text, decimal, runs=True)
        rows = _within_memory(rows, text.text)
        how = f"{text.encoding} text, {split}"
    if each is not None:
        rows = ((number, [*map(each, cells)]) for number, cells in rows)
    grid, notes = find_table(rows, header, transpose)
    if text is not None:
        notes += text.notes_on(itertools.chain(grid.labels, grid.vocabulary or ()))
    how += "" if transpose else f", with {'no' if grid.names is None else 'a'} header"
    return Source(grid, how, notes)


def _within_memory(rows: Iterator[Row], text: str) -> Iterator[Row]:
    """Return the rows, after estimating from the first few that the table will fit in memory."""
    head, seen, cells = [], Counter[Any](), 0
    for row in rows:
        head.append(row)
        seen.update(row[1])
        if (cells := cells + len(row[1])) > _SAMPLE_CELLS and len(head) >= _SAMPLE_ROWS:
            break
    lines = text.count("\n") + 1
    scale = lines / head[-1][0] if head else 0
    # The fraction of cells seen only once estimates the rate at which new values appear. Their
    # number is also limited by how many values that many digits can express.
    lengths = [len(str(cell)) for cell, count in seen.items() if count == 1]
    distinct = min(scale * len(lengths), 10 ** min(max(lengths, default=0), 12))
    needed = 6 * (len(text) + scale * cells) + 80 * lines + 200 * distinct
    check_memory(needed, f"Reading a table of {lines:,} lines", "Use fewer rows or columns.")
    return itertools.chain(head, rows)


def is_zip(content: bytes) -> bool:
    return content.startswith(b"PK\x03\x04")
