"""The variables of SPSS, Stata, R and Parquet files, each handed over as its file states it."""

import importlib
import io
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._data.cells import NESTED, spelled
from .._data.columns import table_bytes
from .._data.grid import Grid
from .._support.memory import check_memory
from ._binary import parsing
from ._r import read_r
from ._variables import Variable, labelled_grid

_KINDS = {
    "an SPSS table": re.compile(rb"\$FL[23]"),
    "a Stata table": re.compile(rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01\x00"),
    "a Parquet table": re.compile(rb"PAR1\x15"),
    "an R table": re.compile(
        rb"RD[ABX][23]\n|X\n\0\0\0[\2\3]|B\n[\2\3]\0\0\0|A\r?\n[23]\r?\n\d{6}\r?\n\d{6}\r?\n"
    ),
}


def kind_of(content: bytes) -> str | None:
    """Which of these formats the file has, if any."""
    return next((kind for kind, start in _KINDS.items() if start.match(content)), None)


def read_frame(
    content: bytes, variable: str | None, encoding: str | None, missing: Sequence[str], codes: bool
) -> tuple[Grid, list[str]]:
    """The table, and notes. With `codes`, values keep their numbers in place of their labels."""
    kind = str(kind_of(content))
    if variable is not None and kind != "an R table":
        raise ValueError("It holds one table. Choose columns with --columns, not --variable.")
    if kind == "an R table":
        variables, row_names = read_r(_library("rdata", kind), content, variable, encoding)
    elif kind == "a Parquet table":
        variables, row_names = _of_parquet(content, kind)
    else:
        variables, row_names = _of_spss_or_stata(content, kind, encoding), None
    grid, notes = labelled_grid(variables, missing, codes)
    names = grid.names if any(grid.names or ()) else None
    return replace(grid, names=names, row_names=row_names), notes


def _library(name: str, kind: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(
            f"It is {kind}, which needs the extra 'tables'. In plefka's folder run "
            'pip install ".[tables]", or save the table as CSV.'
        ) from None


def _of_spss_or_stata(content: bytes, kind: str, encoding: str | None) -> list[Variable]:
    library = _library("pyreadstat", kind)
    with parsing(kind):
        if content.startswith(b"<stata_dta>") and b"</stata_dta>" not in content[-64:]:
            raise EOFError("its closing tag is missing")  # the labels come last, and would be lost
        read = library.read_sav if "SPSS" in kind else library.read_dta
        frame, about = read(io.BytesIO(content), encoding=encoding, user_missing=True)
    variables = []
    for name, values in frame.items():
        labels = about.variable_value_labels.get(name, {})
        missing = [(span["lo"], span["hi"]) for span in about.missing_ranges.get(name, ())]
        letters = any(isinstance(x, str) for x in labels) or name in about.missing_user_values
        if letters and "Stata" in kind:
            missing.append(("a", "z"))  # the missing codes .a to .z come as letters
        variables.append(Variable(name, values, labels, missing))
    return variables


def _of_parquet(content: bytes, kind: str) -> tuple[list[Variable], list[str] | None]:
    """The variables, and the rows' names if pandas stored an index."""
    parquet, arrow = _library("pyarrow.parquet", kind), _library("pyarrow", kind)
    with parsing(kind):
        file = parquet.ParquetFile(io.BytesIO(content))
        fields, rows = file.schema_arrow, file.metadata.num_rows
    job = f"A table of {rows:,} × {len(fields):,}"  # which may be packed into a few bytes
    check_memory(table_bytes(rows, len(fields), cell=30), job, "Use fewer rows.")
    with parsing(kind):
        flat = [field.name for field in fields if _is_flat(field.type, arrow)]
        table = file.read([*dict.fromkeys(flat)], use_threads=False)
        index = (fields.pandas_metadata or {}).get("index_columns", [])
        unread = {name: table.schema.get_all_field_indices(name) for name in flat}
        variables = [
            _of_arrow(field.name, table.column(unread[field.name].pop(0)), arrow)
            if _is_flat(field.type, arrow)
            else Variable(field.name, np.full(rows, NESTED, object))
            for field in fields
        ]
    names = next(([*map(spelled, x.values)] for x in variables if [x.name] == index), None)
    return [variable for variable in variables if variable.name not in index], names


def _is_flat(kind: Any, arrow: Any) -> bool:
    """Whether each cell of this type is one value, and no list, map or struct."""
    return not arrow.types.is_nested(getattr(kind, "storage_type", kind))


def _of_arrow(name: str, column: Any, arrow: Any) -> Variable:
    kind = column.type
    # Python's own dates end with the year 9999, and its times with microseconds.
    if arrow.types.is_date(kind) or arrow.types.is_timestamp(kind):
        return Variable(name, column.to_numpy().astype(str))
    if arrow.types.is_time(kind):
        column = column.cast(arrow.string())
    values = column.to_pandas()
    if arrow.types.is_binary(kind):  # as older writers store text
        values = values.map(lambda x: x.decode(errors="backslashreplace"), na_action="ignore")
    ordered = getattr(values.dtype, "ordered", False)
    return Variable(name, values, order=[*values.dtype.categories] if ordered else ())
