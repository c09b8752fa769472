"""From the bytes of a file in any format to a grid of cells, or to its arrays."""

import contextlib
import io
import itertools
import os
import re
import struct
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._data.grid import Grid
from .._support.memory import check_memory
from . import _binary, _labelled
from ._files import check_content, read_unzipped
from ._layout import find_table
from ._text import Row, decode, split_rows

_ALIGNMENT = re.compile(r"\s*(# STOCKHOLM|(#.*+\s+)*>.*\s+[A-Za-z.*-]+[ \t]*(\n|$))")
_SAMPLE_ROWS, _SAMPLE_CELLS = 20, 20_000
_COMPRESSED = 15  # the type of a MAT-file's element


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


class Arrays(NamedTuple):
    """The arrays of a NumPy, MATLAB or HDF5 file. Those of HDF5 are not yet in memory."""

    by_name: Mapping[str, Any]
    kind: str

    @property
    def is_nwb(self) -> bool:
        files = (x.file for x in self.by_name.values() if hasattr(x, "file"))
        return "nwb_version" in getattr(next(files, None), "attrs", ())


@contextlib.contextmanager
def opened(path: str | os.PathLike) -> Iterator[Arrays | bytes]:
    """Give the arrays of a file that is made of them, and the content of any other file."""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            if _is_hdf5(file.read(516)):  # it may hold gigabytes of recordings beside the table
                yield _parsed(_binary.hdf5_arrays, file, "an HDF5 file")
                return
    yield _as_arrays(content := read_unzipped(path)) or content


def _as_arrays(content: bytes) -> Arrays | None:
    if is_zip(content):
        _check_archive(content)
    if content.startswith(b"\x93NUMPY") or (is_zip(content) and not _is_workbook(content)):
        return _parsed(_binary.numpy_arrays, content, "a NumPy file")
    if _is_hdf5(content):
        return _parsed(_binary.hdf5_arrays, io.BytesIO(content), "an HDF5 file")
    if content.startswith(b"MATLAB") and b"MAT-file" in content[:32]:
        check_content(_unpacked_matlab_size(content))
        return _parsed(_binary.matlab_arrays, content, "a MATLAB file")
    return None


def _parsed(parse: Callable[[Any], Mapping[str, Any]], file: Any, kind: str) -> Arrays:
    with _binary.parsing(kind):
        return Arrays(parse(file), kind)


def _is_hdf5(start: bytes) -> bool:
    return b"\x89HDF" in (start[:4], start[512:516])


def _check_archive(content: bytes) -> None:
    """Refuse a zip archive that is no xlsx or npz, or whose members are too large to unpack."""
    if not _is_workbook(content) and b".npy" not in content:
        raise ValueError("It is a zip archive, but no xlsx or npz. Unpack it, or save as CSV.")
    with _binary.parsing("a zip archive"):
        members = zipfile.ZipFile(io.BytesIO(content)).infolist()
    check_content(sum(member.file_size for member in members))


def _unpacked_matlab_size(content: bytes) -> int:
    """Add up the sizes that the compressed variables of a MAT-file state.

    `scipy.io.whosmat` does not look inside structs and cells, and fails on MATLAB's objects.
    """
    tag, at, total = struct.Struct(">II" if content[126:128] == b"MI" else "<II"), 128, 0
    with contextlib.suppress(struct.error, zlib.error):  # SciPy reports the damage
        while at < len(content):
            kind, size = tag.unpack_from(content, at)
            if kind == _COMPRESSED:
                start = zlib.decompressobj().decompress(content[at + 8 : at + 1000], tag.size)
                total += tag.unpack(start)[1]
            at += tag.size + size
    return total


def take(source: Arrays, name: str | None, spikes: bool) -> tuple[Any, str]:
    """Return the chosen array, and where it was."""
    arrays, kind = source
    with _binary.parsing(kind):
        name = _binary.table_among(arrays, name, spikes)
    check_content(getattr(arrays[name], "nbytes", 0))
    with _binary.parsing(kind):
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


def _is_workbook(content: bytes) -> bool:
    return is_zip(content) and b"xl/workbook" in content
