"""The tables of SPSS, Stata, R and Parquet, with their labels and missing codes."""

import importlib
import io
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._data.cells import affirmative, meaning, spelled
from .._data.table import listed
from ._binary import choose, parsing

_KINDS = {
    "an SPSS table": re.compile(rb"\$FL[23]"),
    "a Stata table": re.compile(rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01\x00"),
    "a Parquet table": re.compile(rb"PAR1\x15"),
    "an R table": re.compile(rb"RD[ABX][23]\n|[BX]\n\0\0\0[\2\3]"),
}


def kind_of(content: bytes) -> str | None:
    """Which of these it is, if any."""
    return next((kind for kind, start in _KINDS.items() if start.match(content)), None)


def read_frame(
    content: bytes, variable: str | None, encoding: str | None, missing: Sequence[str], codes: bool
) -> tuple[Any, list[str]]:
    """A DataFrame, and notes. With `codes`, values keep their numbers in place of their labels."""
    kind = str(kind_of(content))
    if kind == "an R table":
        return _of_r(content, variable, encoding), []
    if variable is not None:
        raise ValueError("It holds one table. Choose columns with --columns, not --variable.")
    if kind == "a Parquet table":
        parquet = _library("pyarrow.parquet", kind)
        with parsing(kind):
            return parquet.read_table(io.BytesIO(content), use_threads=False).to_pandas(), []
    library = _library("pyreadstat", kind)
    with parsing(kind):
        read = library.read_sav if "SPSS" in kind else library.read_dta
        frame, about = read(io.BytesIO(content), encoding=encoding)
    return frame, _label(frame, about.variable_value_labels, missing, codes)


def _library(name: str, kind: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(
            f"It is {kind}, which needs the extra 'tables'. In plefka's folder run "
            'pip install ".[tables]", or save the table as CSV.'
        ) from None


def _label(frame: Any, labels: dict[str, dict], missing: Sequence[str], codes: bool) -> list[str]:
    """Put labels in place of the codes of each column that has one for all, and give notes."""
    import pandas

    absent, partial = {*map(meaning, missing)} - {None}, []
    for name, own in labels.items():
        known = {*own, *frame[name].dropna().unique()}
        dropped = [code for code in known if {meaning(code), meaning(own.get(code))} & absent]
        frame[name] = frame[name].mask(frame[name].isin(dropped))
        used = sorted(frame[name].dropna().unique())
        texts = [own[code] for code in used if code in own]
        yes = affirmative(*map(meaning, texts)) if len(texts) == 2 else None
        if (codes and yes is None) or len({*map(meaning, texts)} - {None}) < len(used):
            partial += [f"{spelled(x)} is {own[x]!r} in {name!r}" for x in used[-1:] if x in own]
            continue
        # Yes is +1 though its code is often the lower. Others keep the order of their codes.
        order = [*dict.fromkeys(own[code] for code in sorted(own) if code not in dropped)]
        order = order if yes is None else sorted(texts, key=lambda text: meaning(text) == yes)
        frame[name] = pandas.Categorical(frame[name].map(own), order, ordered=True)
    note = f"Kept some columns' codes, where {listed(partial)}. --missing takes a code or a label."
    return [note] * bool(partial)


def _of_r(content: bytes, variable: str | None, encoding: str | None) -> Any:
    import pandas

    rdata = _library("rdata", "an R table")
    with parsing("an R table"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about classes such as tibble, which read as their base
        workspace = content.startswith(b"RD")
        parsed = rdata.parser.parse_data(content, extension=".rda" if workspace else ".rds")
        found = rdata.conversion.convert(parsed, default_encoding=encoding)
    objects = found if isinstance(found, dict) else {"": found}
    tables = [str(name) for name, x in objects.items() if getattr(x, "ndim", 0) == 2]
    table = objects[choose(tables, tables, variable, "variable")]
    if isinstance(table, np.ndarray | pandas.DataFrame):
        return table
    return table.to_pandas()  # a matrix with names
