"""Workbooks, NumPy files and MATLAB files."""

import io
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._data.grid import distinguishable
from .._data.table import listed
from ._text import Row


def sheet_rows(content: bytes, variable: str | None) -> Iterator[Row]:
    """The rows of an xlsx workbook's chosen sheet, or of its only one with a table."""
    import openpyxl

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions, which are not read
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        sheets = {}
        for sheet in book.worksheets:
            if variable == sheet.title or sheet.sheet_state == "visible":
                sheet.reset_dimensions()  # some writers record a wrong size
                sheets[sheet.title] = [[*map(distinguishable, row)] for row in sheet.values]
    widths = {name: max(map(len, rows), default=0) for name, rows in sheets.items()}
    tables = [name for name, rows in sheets.items() if len(rows) > 1 and widths[name] > 1]
    name = _choose(list(sheets), tables or list(sheets)[:1], variable, "sheet")
    for number, cells in enumerate(sheets[name], 1):
        yield number, cells + [None] * (widths[name] - len(cells))


def numpy_array(content: bytes, variable: str | None) -> Any:
    """The array of an npy file, or the chosen one of an npz file. Nothing is unpickled."""
    loaded = np.load(io.BytesIO(content), allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return loaded
    if {"format", "shape", "data"} <= set(loaded.files):
        import scipy.sparse

        return scipy.sparse.load_npz(io.BytesIO(content))
    if variable in loaded.files:
        return loaded[variable]
    arrays = {name: loaded[name] for name in loaded.files}
    return arrays[_choose(list(arrays), _matrices(arrays), variable, "variable")]


def matlab_array(content: bytes, variable: str | None) -> Any:
    """The chosen matrix of a MATLAB file up to v7. Fields of structs are named `outer.inner`."""
    import scipy.io

    def flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if getattr(value.dtype, "names", None) and value.size == 1:
            for field in value.dtype.names:
                yield from flatten(f"{name}.{field}", value[field].item())
        else:
            yield name, value

    loaded = scipy.io.loadmat(io.BytesIO(content), spmatrix=False)
    variables = [(name, value) for name, value in loaded.items() if not name.startswith("__")]
    arrays = dict(item for name, value in variables for item in flatten(name, value))
    return arrays[_choose(list(arrays), _matrices(arrays), variable, "variable")]


def hdf5_array(content: bytes, variable: str | None) -> Any:
    """The chosen matrix of a MATLAB v7.3 or plain HDF5 file, oriented as its author saw it."""
    import h5py
    import scipy.sparse

    arrays: dict[str, Any] = {}

    def visit(path: str, item: Any) -> None:
        name = path.replace("/", ".")
        if path.startswith("#") or "MATLAB_sparse" in item.parent.attrs:
            return
        if "MATLAB_sparse" in item.attrs:
            shape = (int(item.attrs["MATLAB_sparse"]), len(item["jc"]) - 1)
            parts = [np.asarray(item.get(part, [])).ravel() for part in ("data", "ir", "jc")]
            indices = [part.astype(np.int64) for part in parts[1:]]
            arrays[name] = scipy.sparse.csc_array((parts[0], *indices), shape)
        elif isinstance(item, h5py.Dataset) and item.attrs.get("MATLAB_class") != b"char":
            arrays[name] = item

    with h5py.File(io.BytesIO(content), "r") as file:
        file.visititems(visit)
        array = arrays[_choose(list(arrays), _matrices(arrays), variable, "variable")]
        if not isinstance(array, h5py.Dataset):
            return array
        # MATLAB stores columns first, so HDF5 sees the transpose.
        by_matlab = content.startswith(b"MATLAB") or "MATLAB_class" in array.attrs
        return array[()].T if by_matlab else array[()]


class ChoiceError(ValueError):
    """The file is sound, but which part of it to read is unclear."""


def _matrices(arrays: dict[str, Any]) -> list[str]:
    numeric = {name: a for name, a in arrays.items() if a.dtype.kind in "biuf" and a.ndim == 2}
    return [name for name, a in numeric.items() if min(a.shape) > 1] or list(numeric or arrays)


def _choose(names: list[str], likely: list[str], variable: str | None, kind: str) -> str:
    if variable in names:
        return variable
    if variable is None and len(likely) == 1:
        return likely[0]
    if not names:
        raise ChoiceError(f"It holds no {kind}. Save the table in it.")
    problem = (
        f"It has no {kind} {variable!r}" if variable else f"It has several {kind}s with tables"
    )
    raise ChoiceError(f"{problem}. Choose one with --variable: {listed(names, 12)}.")
