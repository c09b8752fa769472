"""Workbooks, NumPy files and MATLAB files."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .._data.cells import UNCOMPUTED
from .._data.grid import distinguishable, is_sparse
from .._data.table import listed
from ._text import Row

# What each parser says when the file ends before its content does.
_ENDS_EARLY = re.compile(
    "not a zip file|EOF|truncated|could not read bytes|magic bytes not found in footer|"
    "Unable to read from file|expected number of rows|out of bounds for axis 0 with size 0|"
    "must be a multiple of element size|to float: ''|base 10: ''"
)


def sheet_rows(content: bytes, variable: str | None) -> tuple[str, list[Row]]:
    """The name and rows of an xlsx workbook's chosen sheet, or of its only one with a table."""
    import openpyxl

    def load(values: bool) -> Any:
        return openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=values)

    sheets = {
        sheet.title: _stored_values(sheet)
        for sheet in load(values=True).worksheets
        if variable == sheet.title or sheet.sheet_state == "visible"
    }
    widths = {name: max(map(len, rows), default=0) for name, (rows, _) in sheets.items()}
    tables = [name for name, (rows, _) in sheets.items() if len(rows) > 1 and widths[name] > 1]
    name = choose(list(sheets), tables or list(sheets)[:1], variable, "sheet")
    rows, blanks = sheets[name]
    if blanks:  # openpyxl gives a cell's value or its formula, but never both
        formulas = _stored_values(load(values=False)[name])[0]
        for i, j in blanks:
            rows[i][j] = None if formulas[i][j] is None else UNCOMPUTED
    return name, [*enumerate((cells + [None] * (widths[name] - len(cells)) for cells in rows), 1)]


def _stored_values(sheet: Any) -> tuple[list[list], list[tuple[int, int]]]:
    """A sheet's rows, and the places of the cells that are stored with no value."""
    from openpyxl.cell.read_only import EMPTY_CELL

    sheet.reset_dimensions()  # some writers record a wrong size
    rows, blanks = [], []
    for i, row in enumerate(sheet.rows):
        rows.append([distinguishable(cell.value) for cell in row])
        # A formula whose result is the empty text has the type "str".
        stored = ((j, cell) for j, cell in enumerate(row) if cell is not EMPTY_CELL)
        blanks += [(i, j) for j, cell in stored if cell.value is None and cell.data_type != "str"]
    return rows, blanks


def numpy_arrays(content: bytes) -> Mapping[str, Any]:
    """The arrays of an npy or npz file, without those of Python objects. Nothing is unpickled."""
    loaded = np.load(io.BytesIO(content), allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return {"": loaded}
    if {"format", "shape", "data"} <= set(loaded.files):
        import scipy.sparse

        return {"": scipy.sparse.load_npz(io.BytesIO(content))}
    plain = [name for name in loaded.files if _is_plain(loaded.zip, f"{name}.npy")]
    return {name: loaded[name] for name in plain or loaded.files}


def _is_plain(archive: Any, member: str) -> bool:
    """Whether a member of an npz file is an array with no Python objects."""
    if member not in archive.namelist():
        return False
    with archive.open(member) as file:
        first = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        return not read(file)[2].hasobject


def matlab_arrays(content: bytes) -> dict[str, Any]:
    """Those of a MATLAB file up to v7. Fields of structs are named `outer.inner`."""
    import scipy.io

    def flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        # Strings, dates, tables and function handles come as subclasses, and hold no values.
        if type(value) is not np.ndarray and not is_sparse(value):
            return
        if getattr(value.dtype, "names", None) and value.size == 1:
            for field in value.dtype.names:
                yield from flatten(f"{name}.{field}", value[field].item())
        else:
            yield name, value

    loaded = scipy.io.loadmat(io.BytesIO(content), spmatrix=False)
    variables = [(name, value) for name, value in loaded.items() if not name.startswith("__")]
    return dict(item for name, value in variables for item in flatten(name, value))


def hdf5_arrays(file: Any) -> dict[str, Any]:
    """Those of a MATLAB v7.3 or plain HDF5 file, unread until they are `loaded`."""
    import h5py
    import scipy.sparse

    arrays: dict[str, Any] = {}

    def visit(path: str, item: Any) -> None:
        name = path.replace("/", ".")
        if path.startswith("#") or "MATLAB_sparse" in item.parent.attrs:
            return
        if "MATLAB_object_decode" in item.attrs:  # a string, a date or a table
            return
        if "MATLAB_sparse" in item.attrs:
            if "data" in item and item["data"].dtype.names:  # complex
                return
            shape = (int(item.attrs["MATLAB_sparse"]), len(item["jc"]) - 1)
            parts = [np.asarray(item.get(part, [])).ravel() for part in ("data", "ir", "jc")]
            indices = [part.astype(np.int64) for part in parts[1:]]
            arrays[name] = scipy.sparse.csc_array((parts[0], *indices), shape)
        elif getattr(item, "shape", None) is not None and item.attrs.get("MATLAB_class") != b"char":
            arrays[name] = item

    h5py.File(file, "r").visititems(visit)
    return arrays


def loaded(array: Any) -> Any:
    """An array in memory, oriented as its author saw it."""
    if not (hasattr(array, "attrs") and hasattr(array, "dtype")):
        return array
    if array.attrs.get("MATLAB_empty"):  # it stores its shape in place of values
        return np.zeros(0)
    values = array[()]
    if array.attrs.get("MATLAB_class") == b"cell":
        for place, reference in np.ndenumerate(values):
            item = array.file[reference]
            is_text = item.attrs.get("MATLAB_class") == b"char"
            values[place] = loaded(item).astype("<u4").view("U1") if is_text else loaded(item)
    # MATLAB stores columns first, so HDF5 sees the transpose.
    by_matlab = array.file.userblock_size == 512 or "MATLAB_class" in array.attrs
    return values.T if by_matlab else values


def table_among(arrays: Mapping[str, Any], variable: str | None, spikes: bool) -> str:
    """The name of the array that was asked for, or of the only one that can be meant."""
    for name in variable, "":
        if name is not None and name in arrays:
            return name
    kinds = {name: (a.dtype.kind, a.shape) for name, a in arrays.items()}
    cells = [name for name, (kind, _) in kinds.items() if kind == "O" and spikes]
    numeric = [name for name, (kind, shape) in kinds.items() if kind in "biuf" and len(shape) == 2]
    matrices = [name for name in numeric if min(kinds[name][1]) > 1]
    if matrices:  # which may be of stimuli, beside the spikes
        matrices += [x for x in cells if any(map(_is_numeric, loaded(arrays[x]).flat))]
    return choose([*arrays], matrices or cells or numeric or [*arrays], variable, "variable")


def _is_numeric(cell: Any) -> bool:
    return isinstance(cell, np.ndarray) and cell.dtype.kind in "iuf" and cell.size > 0


@contextlib.contextmanager
def parsing(kind: str) -> Iterator[None]:
    """Run another library's parser, and turn its errors into one that names the cause."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles, classes and objects that are not read
            yield
    except (ChoiceError, ImportError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, EOFError) or _ENDS_EARLY.search(str(error)):
            remedy = "It may be cut off: copy it again."
        elif "allow_pickle" in str(error):
            remedy = "It holds Python objects, which are never unpickled. Save an array of numbers."
        else:
            remedy = "Save the table again, in a file of its own or as CSV."
        raise ValueError(f"It cannot be read as {kind} ({error}). {remedy}") from error


class ChoiceError(ValueError):
    """The file is sound, but which part of it to read is unclear."""


def choose(names: list[str], likely: list[str], variable: str | None, kind: str) -> str:
    """The part that `variable` names, or else the only likely one."""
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
