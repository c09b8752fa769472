"""The arrays of NumPy and HDF5 files, which are listed first, so that only the table is read."""

import functools
import math
import zipfile
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ._binary import choose, parsing
from ._files import check_content

_SMALL = 1e6  # bytes of a cell array that may be read just to see what it holds


class Stored(NamedTuple):
    """An array that is not yet in memory."""

    shape: tuple[int, ...]
    kind: str  # as in NumPy's dtypes
    size: Callable[[], int]  # in bytes, unpacked
    read: Callable[[], Any]


class Arrays(NamedTuple):
    """The arrays of a file, and the name of its format."""

    by_name: Mapping[str, Stored]
    kind: str
    is_nwb: bool = False


def take(source: Arrays, name: str | None, spikes: bool) -> tuple[Any, str]:
    """Return the chosen array, and where it was. Only that array counts towards the limit."""
    with parsing(source.kind):
        name = _table_among(source.by_name, name, spikes)
        size = source.by_name[name].size()
    check_content(size)
    with parsing(source.kind):
        return source.by_name[name].read(), f"{name!r} of {source.kind}" if name else source.kind


def _table_among(arrays: Mapping[str, Stored], variable: str | None, spikes: bool) -> str:
    """The name of the array that was asked for, or of the only one that can be meant."""
    for name in variable, "":
        if name is not None and name in arrays:
            return name
    cells = [name for name, x in arrays.items() if x.kind == "O" and spikes]
    numeric = [name for name, x in arrays.items() if x.kind in "biuf" and len(x.shape) == 2]
    matrices = [name for name in numeric if min(arrays[name].shape) > 1]
    if matrices:  # which may be of stimuli, beside the spikes
        matrices += [name for name in cells if _may_hold_numbers(arrays[name])]
    return choose([*arrays], matrices or cells or numeric or [*arrays], variable, "variable")


def _may_hold_numbers(cells: Stored) -> bool:
    return cells.size() > _SMALL or any(
        isinstance(x, np.ndarray) and x.dtype.kind in "iuf" and x.size for x in cells.read().flat
    )


def npy_arrays(file: Any) -> Arrays:
    """List the one array of an npy file. Nothing is unpickled."""

    def rewound() -> Any:
        file.seek(0)
        return file

    return Arrays({"": _of_npy(rewound)}, "a NumPy file")


def npz_arrays(file: Any) -> Arrays:
    """List the arrays of an npz file. Those of Python objects count only if there is no other."""
    import scipy.sparse

    archive = zipfile.ZipFile(file)
    members = [name for name in archive.namelist() if name.endswith(".npy")]
    arrays = {name[:-4]: _of_npy(functools.partial(archive.open, name)) for name in members}
    if {"format", "shape", "data"} <= arrays.keys():

        def read() -> Any:
            file.seek(0)
            return scipy.sparse.load_npz(file)

        size = sum(part.size() for part in arrays.values())
        arrays = {"": arrays["data"]._replace(size=lambda: size, read=read)}
    return Arrays(
        {name: x for name, x in arrays.items() if x.kind != "O"} or arrays, "a NumPy file"
    )


def _of_npy(opening: Callable[[], Any]) -> Stored:
    npy, file = np.lib.format, opening()
    is_first = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)
    return Stored(
        shape,
        "O" if dtype.hasobject else dtype.kind,
        size=lambda: math.prod(shape) * dtype.itemsize,
        read=lambda: npy.read_array(opening(), allow_pickle=False),
    )


def hdf5_arrays(file: Any) -> Arrays:
    """List the arrays of a MATLAB v7.3, NWB or plain HDF5 file."""
    import h5py

    arrays: dict[str, Stored] = {}

    def visit(path: str, item: Any) -> None:
        if path.startswith("#") or "MATLAB_sparse" in item.parent.attrs:
            return
        if "MATLAB_object_decode" in item.attrs:  # a string, a date or a table
            return
        if "MATLAB_sparse" in item.attrs:
            is_complex = "data" in item and item["data"].dtype.names
            shape, kind = _sparse_shape(item), "c" if is_complex else "f"
        elif getattr(item, "shape", None) is not None and item.attrs.get("MATLAB_class") != b"char":
            shape, kind = item.shape, item.dtype.kind
        else:
            return
        arrays[path.replace("/", ".")] = Stored(
            shape, kind, size=lambda: _hdf5_size(item), read=lambda: _hdf5_values(item)
        )

    root = h5py.File(file, "r")
    root.visititems(visit)
    return Arrays(arrays, "an HDF5 file", is_nwb="nwb_version" in root.attrs)


def _sparse_shape(group: Any) -> tuple[int, int]:
    return int(group.attrs["MATLAB_sparse"]), group["jc"].size - 1


def _hdf5_size(item: Any) -> int:
    """The bytes of a dataset, of a sparse matrix's parts, or of all that a cell array holds."""
    if not hasattr(item, "dtype"):
        return sum(map(_hdf5_size, item.values()))
    if item.attrs.get("MATLAB_class") != b"cell" or item.attrs.get("MATLAB_empty"):
        return item.nbytes
    return item.nbytes + sum(_hdf5_size(item.file[reference]) for reference in item[()].flat)


def _hdf5_values(item: Any) -> Any:
    """An array in memory, oriented as its author saw it."""
    import scipy.sparse

    if "MATLAB_sparse" in item.attrs:
        data, *indices = (np.ravel(item.get(part, [])) for part in ("data", "ir", "jc"))
        parts = (data, *(part.astype(np.int64) for part in indices))
        return scipy.sparse.csc_array(parts, _sparse_shape(item))
    if not hasattr(item, "dtype"):  # a struct within a cell array
        return None
    if item.attrs.get("MATLAB_empty"):  # it stores its shape in place of values
        return np.zeros(0)
    values = item[()]
    if item.attrs.get("MATLAB_class") == b"char":
        values = values.astype("<u4").view("U1")
    elif item.attrs.get("MATLAB_class") == b"cell":
        for place, reference in np.ndenumerate(values):
            values[place] = _hdf5_values(item.file[reference])
    # MATLAB stores columns first, so HDF5 sees the transpose.
    by_matlab = item.file.userblock_size == 512 or "MATLAB_class" in item.attrs
    return values.T if by_matlab else values
