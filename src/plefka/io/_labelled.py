"""The readers of SPSS, Stata, R and Parquet files, which return each column as it is stored."""

import importlib
import io
import itertools
import re
from collections import Counter
from typing import Any

import numpy as np

from .._data.cells import NESTED, spelled
from .._data.columns import table_bytes
from .._support.memory import check_memory, memory_limit
from .._support.options import option
from ._binary import parsing
from ._r import read_r
from ._variables import Variable

_SAMPLE = 100  # the number of rows used to estimate the length of SPSS and Stata text
_LONGEST_LABEL = 500  # the largest average size of a text cell, in bytes
_KINDS = {
    "an SPSS table": re.compile(rb"\$FL[23]"),
    "a Stata table": re.compile(rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01\x00"),
    "a Parquet table": re.compile(rb"PAR1\x15"),
    "an R table": re.compile(
        rb"RD[ABX][23]\n|X\n\0\0\0[\2\3]|B\n[\2\3]\0\0\0|A\r?\n[23]\r?\n\d{6}\r?\n\d{6}\r?\n"
    ),
}


def kind_of(content: bytes) -> str | None:
    """Return a description of the file's format, or None if it is not one of these formats."""
    return next((kind for kind, start in _KINDS.items() if start.match(content)), None)


def read_variables(
    content: bytes, variable: str | None, encoding: str | None
) -> tuple[list[Variable], list[str] | None]:
    """Return the columns of the table, and the names of its rows if it has any."""
    kind = str(kind_of(content))
    if kind == "an R table":
        return read_r(_library("rdata", kind), content, variable, encoding)
    if variable is not None:
        raise ValueError(
            f"The file holds only one table, so the {option('variable')} option does not apply. To "
            f"choose columns, use the {option('columns')} option."
        )
    if kind == "a Parquet table":
        return _of_parquet(content, kind)
    return _of_spss_or_stata(content, kind, encoding), None


def _library(name: str, kind: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(
            f"Reading {kind} needs plefka's optional dependencies for tables. Run "
            'pip install ".[tables]" in the folder of plefka, or save the table as CSV.'
        ) from None


def _longest(rows: int) -> float:
    """Return the most bytes of text that a column may hold. A larger column is not read."""
    return 1e6 + _LONGEST_LABEL * rows


def _check_size(rows: int, width: int, text: float) -> None:
    """Raise an error if a table with `text` bytes of text will not fit in memory.

    The size of the file is no guide, because these formats can be highly compressed.
    """
    needed = table_bytes(rows, width, cell=30) + 4 * text
    check_memory(
        needed, f"A table of {rows:,} rows and {width:,} columns", "Use fewer rows or columns."
    )


def _of_spss_or_stata(content: bytes, kind: str, encoding: str | None) -> list[Variable]:
    library = _library("pyreadstat", kind)

    def read(**options: Any) -> tuple[Any, Any]:
        with parsing(kind):
            # Stata stores value labels last, so a truncated file would silently lose them.
            if content.startswith(b"<stata_dta>") and b"</stata_dta>" not in content[-64:]:
                raise EOFError("its closing tag is missing")
            parse = library.read_sav if "SPSS" in kind else library.read_dta
            return parse(io.BytesIO(content), encoding=encoding, user_missing=True, **options)

    # Measure the text in the first rows. The declared widths are of little use, because survey
    # programs declare thousands of bytes for any text.
    head = read(row_limit=_SAMPLE)[0]
    widths = {
        name: sum(len(x) for x in cells if isinstance(x, str)) / max(len(head), 1)
        for name, cells in head.items()
    }
    rows = read(metadataonly=True)[1].number_rows
    # The file does not state its number of rows, so count up to as many as could fit.
    if rows is None:
        most = min(memory_limit() / table_bytes(1, len(widths), cell=30), 2**30)
        rows = len(read(usecols=[min(widths, key=widths.__getitem__)], row_limit=int(most) + 1)[0])
    kept = [name for name, width in widths.items() if rows * width <= _longest(rows)]
    _check_size(rows, len(widths), rows * sum(map(widths.__getitem__, kept)))
    frame, about = read(usecols=kept)
    variables = []
    for name in widths:
        values = frame[name] if name in frame else np.full(rows, NESTED, object)
        labels = about.variable_value_labels.get(name, {})
        missing = [(span["lo"], span["hi"]) for span in about.missing_ranges.get(name, ())]
        letters = any(isinstance(x, str) for x in labels) or name in about.missing_user_values
        if letters and "Stata" in kind:
            missing.append(("a", "z"))  # Stata's missing codes .a to .z are read as letters.
        variables.append(Variable(name, values, labels, missing))
    return variables


def _of_parquet(content: bytes, kind: str) -> tuple[list[Variable], list[str] | None]:
    """Return the columns of a Parquet file, and the row names if pandas stored an index."""
    parquet, arrow = _library("pyarrow.parquet", kind), _library("pyarrow", kind)
    with parsing(kind):
        file = parquet.ParquetFile(io.BytesIO(content))
        fields, rows = file.schema_arrow, file.metadata.num_rows
    _check_size(rows, len(fields), 0)
    with parsing(kind):
        sizes = _text_sizes(file, arrow)
    long = {name for name, size in sizes.items() if size > _longest(rows)}
    _check_size(rows, len(fields), sum(sizes[name] for name in sizes.keys() - long))
    with parsing(kind):
        wanted = [_is_flat(field.type, arrow) and field.name not in long for field in fields]
        flat = [*itertools.compress(fields.names, wanted)]
        table = file.read([*dict.fromkeys(flat)], use_threads=False)
        index = (fields.pandas_metadata or {}).get("index_columns", [])
        unread = {name: table.schema.get_all_field_indices(name) for name in flat}
        variables = [
            _of_arrow(name, table.column(unread[name].pop(0)), arrow)
            if is_wanted
            else Variable(name, np.full(rows, NESTED, object))
            for name, is_wanted in zip(fields.names, wanted, strict=True)
        ]
    names = next(([*map(spelled, x.values)] for x in variables if [x.name] == index), None)
    return [variable for variable in variables if variable.name not in index], names


def _text_sizes(file: Any, arrow: Any) -> Counter[str]:
    """Return the uncompressed size in bytes of each text column.

    Counting stops once a column is too large to be read. The sizes in the file's footer are not
    enough, because they count a repeated string only once.
    """
    about, sizes = file.metadata, Counter[str]()
    for group in map(about.row_group, range(about.num_row_groups)):
        for chunk in map(group.column, range(about.num_columns)):
            if chunk.physical_type.endswith("BYTE_ARRAY"):
                sizes[chunk.path_in_schema] += chunk.total_uncompressed_size
    flat = {field.name: field.type for field in file.schema_arrow if _is_flat(field.type, arrow)}
    sizes = Counter({name: size for name, size in sizes.items() if name in flat})
    longest, room = _longest(about.num_rows), min(memory_limit() / 8, 1e9)
    for name, stored in sizes.items():
        if 0 < stored <= longest and not arrow.types.is_dictionary(flat[name]):
            # No cell is longer than `stored` bytes, so a batch of this many rows fits in memory.
            sizes[name], count = 0, max(int(room / stored), 16)
            for batch in file.iter_batches(count, columns=[name], use_threads=False):
                sizes[name] += batch.nbytes
                if sizes[name] > longest:
                    break
    return sizes


def _is_flat(kind: Any, arrow: Any) -> bool:
    """Return whether each cell of this type is a single value, and not a list, map or struct."""
    return not arrow.types.is_nested(getattr(kind, "storage_type", kind))


def _of_arrow(name: str, column: Any, arrow: Any) -> Variable:
    kind = column.type
    # Convert dates and times to text, because Python's dates end at the year 9999 and its times
    # have no nanoseconds.
    if arrow.types.is_date(kind) or arrow.types.is_timestamp(kind):
        return Variable(name, column.to_numpy().astype(str))
    if arrow.types.is_time(kind):
        column = column.cast(arrow.string())
    values = column.to_pandas()
    if arrow.types.is_binary(kind):  # Older programs store text as binary.
        values = values.map(lambda x: x.decode(errors="backslashreplace"), na_action="ignore")
    ordered = getattr(values.dtype, "ordered", False)
    return Variable(name, values, order=[*values.dtype.categories] if ordered else ())
