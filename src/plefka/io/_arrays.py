"""The arrays in NumPy and HDF5 files.

A file's arrays are listed without being loaded, so that only the chosen array takes up memory.
"""

import functools
import math
import zipfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from ._binary import choose, parsing
from ._files import check_content

_SMALL = 1e6  # The largest cell array, in bytes, that may be loaded only to check what it contains.


class Stored(NamedTuple):
    """An array in a file, which is loaded only when `read` is called."""

    shape: tuple[int, ...]
    kind: str  # NumPy's `dtype.kind`
    size: Callable[[], int]  # in bytes, after decompression
    read: Callable[[], Any]


class Arrays(NamedTuple):
    """The arrays of a file, and the name of its format."""

    by_name: Mapping[str, Stored]
    kind: str
    is_nwb: bool = False


def take(source: Arrays, name: str | None, *, spikes: bool) -> tuple[Any, str]:
    """Load the chosen array, and return it with a description of where it was found.

    Only that array counts towards the memory limit. `spikes` says that spike times are wanted.
    """
    with parsing(source.kind):
        name = _table_among(source.by_name, name, spikes)
        size = source.by_name[name].size()
    check_content(size)
    how = f"the array {name!r} in {source.kind}" if name else source.kind
    with parsing(source.kind):
        return source.by_name[name].read(), how


def _table_among(arrays: Mapping[str, Stored], variable: str | None, spikes: bool) -> str:
    """Return the name of the requested array, or else of the only array that could be the data."""
    for name in variable, "":
        if name is not None and name in arrays:
            return name
    cells = [name for name, x in arrays.items() if x.kind == "O" and spikes]
    numeric = [name for name, x in arrays.items() if x.kind in "biuf" and len(x.shape) == 2]
    matrices = [name for name in numeric if min(arrays[name].shape) > 1]
    # The matrix may hold stimuli, and a cell array the spikes, so both are candidates.
    if matrices:
        matrices += [name for name in cells if _may_hold_numbers(arrays[name])]
    return choose([*arrays], matrices or cells or numeric or [*arrays], variable, "variable")


def _may_hold_numbers(cells: Stored) -> bool:
    return cells.size() > _SMALL or any(
        isinstance(x, np.ndarray) and x.dtype.kind in "iuf" and x.size for x in cells.read().flat
    )


def npy_arrays(file: Any) -> Arrays:
    """List the single array of an npy file. Nothing is unpickled."""

    def rewound() -> Any:
        file.seek(0)
        return file

    return Arrays({"": _of_npy(rewound)}, "a NumPy file")


def npz_arrays(file: Any) -> Arrays:
    """List the arrays of an npz file. Object arrays are listed only if there are no others."""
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


def hdf5_arrays(file: Any, stack: ExitStack) -> Arrays:
    """List the arrays of a MATLAB v7.3, NWB or plain HDF5 file, which `stack` will close."""
    import h5py

    arrays: dict[str, Stored] = {}

    def visit(path: str, item: Any) -> None:
        if path.startswith("#") or "MATLAB_sparse" in item.parent.attrs:
            return
        if "MATLAB_object_decode" in item.attrs:  # a MATLAB string, date or table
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

    # If the file is still open when Python exits, HDF5 crashes while closing it.
    root = stack.enter_context(h5py.File(file, "r"))
    root.visititems(visit)
    return Arrays(arrays, "an HDF5 file", is_nwb="nwb_version" in root.attrs)


def _sparse_shape(group: Any) -> tuple[int, int]:
    return int(group.attrs["MATLAB_sparse"]), group["jc"].size - 1


def _hdf5_size(item: Any) -> int:
    """Return the size in bytes of a dataset, a sparse matrix, or a cell array and its contents."""
    if not hasattr(item, "dtype"):
        return sum(map(_hdf5_size, item.values()))
    if item.attrs.get("MATLAB_class") != b"cell" or item.attrs.get("MATLAB_empty"):
        return item.nbytes
    return item.nbytes + sum(_hdf5_size(item.file[reference]) for reference in item[()].flat)


def _hdf5_values(item: Any) -> Any:
    """Load an HDF5 item as an array, with its axes in the order that the writing program used."""
    import scipy.sparse

    if "MATLAB_sparse" in item.attrs:
        data, *indices = (np.ravel(item.get(part, [])) for part in ("data", "ir", "jc"))
        parts = (data, *(part.astype(np.int64) for part in indices))
        return scipy.sparse.csc_array(parts, _sparse_shape(item))
    if not hasattr(item, "dtype"):  # a struct within a cell array
        return None
    if item.attrs.get("MATLAB_empty"):  # An empty array stores its shape instead of values.
        return np.zeros(0)
    values = item[()]
    if item.attrs.get("MATLAB_class") == b"char":
        values = values.astype("<u4").view("U1")
    elif item.attrs.get("MATLAB_class") == b"cell":
        for place, reference in np.ndenumerate(values):
            values[place] = _hdf5_values(item.file[reference])
    # MATLAB stores arrays in column-major order, so they appear transposed in HDF5.
    by_matlab = item.file.userblock_size == 512 or "MATLAB_class" in item.attrs
    return values.T if by_matlab else values
