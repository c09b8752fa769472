"""From the bytes of a file in any format to a grid of cells, or to its arrays."""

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
    """Those of `read_table` that decide what the cells are."""

    variable: str | None
    header: bool | None
    transpose: bool
    encoding: str | None
    decimal: str | None
    missing: Sequence[str]
    codes: bool  # whether labelled values are wanted as numbers
    categorical: bool


class Source(NamedTuple):
    """What a file holds, how it was read, and notes."""

    grid: Grid
    how: str
    notes: list[str]


@contextlib.contextmanager
def opened(path: str | os.PathLike) -> Iterator[Arrays | bytes]:
    """Give the arrays of a file that is made of them, and the content of any other file."""
    if os.path.isfile(path):
        with open(path, "rb") as file:  # it may hold gigabytes of recordings beside the table
            if arrays := _as_arrays(file):
                yield arrays
                return
    yield _as_arrays(io.BytesIO(content := read_unzipped(path))) or content


def _as_arrays(file: Any) -> Arrays | None:
    start = file.read(516)
    file.seek(0)
    if b"\x89HDF" in (start[:4], start[512:]):
        with _binary.parsing("an HDF5 file"):
            return hdf5_arrays(file)
    if start.startswith(b"MATLAB") and b"MAT-file" in start[:32]:
        with _binary.parsing("a MATLAB file"):
            return matlab_arrays(file)
    if start.startswith(b"\x93NUMPY") or (is_zip(start) and _is_npz(file)):
        with _binary.parsing("a NumPy file"):
            return npz_arrays(file) if is_zip(start) else npy_arrays(file)
    return None


def _is_npz(file: Any) -> bool:
    """Tell npz from xlsx. Refuse any other zip archive, and a workbook too large to unpack."""
    with _binary.parsing("a zip archive"):
        sizes = {member.filename: member.file_size for member in zipfile.ZipFile(file).infolist()}
    if any(name.startswith("xl/workbook") for name in sizes):
        check_content(sum(sizes.values()))
        return False
    if not any(name.endswith(".npy") for name in sizes):
        raise ValueError("It is a zip archive, but no xlsx or npz. Unpack it, or save as CSV.")
    return True


def read_cells(content: bytes, options: ReadOptions, each: Any = None) -> Source:
    """A file that is not made of arrays. `each` may first change any cell of a text or a sheet."""
    variable, header, transpose, encoding, decimal, missing, codes, categorical = options
    rows: Iterable[Row]
    text = None
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError("It is an old or encrypted Excel file. Save it as xlsx or CSV.")
    if kind := _labelled.kind_of(content):
        variables, row_names = _labelled.read_variables(content, variable, encoding)
        grid, notes = labelled_grid(variables, missing, codes, categorical)
        return Source(replace(grid, row_names=row_names), kind, notes)
    if is_zip(content):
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
    """Pass the rows on, unless the first of them show that the table will not fit in memory."""
    head, seen, cells = [], Counter[Any](), 0
    for row in rows:
        head.append(row)
        seen.update(row[1])
        if (cells := cells + len(row[1])) > _SAMPLE_CELLS and len(head) >= _SAMPLE_ROWS:
            break
    lines = text.count("\n") + 1
    scale = lines / head[-1][0] if head else 0
    # The share of cells seen only once is the rate at which new ones come, up to what digits allow.
    lengths = [len(str(cell)) for cell, count in seen.items() if count == 1]
    distinct = min(scale * len(lengths), 10 ** min(max(lengths, default=0), 12))
    needed = 6 * (len(text) + scale * cells) + 80 * lines + 200 * distinct
    check_memory(needed, f"A table of {lines:,} lines", "Use fewer rows or columns.")
    return itertools.chain(head, rows)


def is_zip(content: bytes) -> bool:
    return content.startswith(b"PK\x03\x04")
