"""The readers of spike times in tables, arrays, NWB files and SpikeInterface's format."""

import os
from typing import Any

import numpy as np

from .._data.cells import spelled
from .._data.grid import Grid, as_grid
from .._support.options import option
from . import _spikes
from ._arrays import Arrays, take
from ._bins import Spikes
from ._files import naming
from ._source import ReadOptions, opened, read_cells

_NWB_UNITS = ("units.spike_times", "units.spike_times_index", "units.id")


def read_spikes(
    path: str | os.PathLike, options: ReadOptions, clusters: str | os.PathLike | None
) -> tuple[Grid | Spikes, str, list[str]]:
    """Return the spikes in a file, a description of how it was read, and notes.

    If the columns of units and times still have to be identified, the first result is a grid.
    """
    with opened(path) as source:
        if not isinstance(source, bytes):
            return _of_arrays(source, options.variable, clusters)
    if clusters is not None:
        raise ValueError(
            f"The {option('clusters')} option applies only to spike times in a NumPy, MATLAB or "
            "HDF5 file. Leave it out."
        )
    return read_cells(source, options, _spikes.as_seconds)


def _of_arrays(
    source: Arrays, variable: str | None, clusters: str | os.PathLike | None
) -> tuple[Grid | Spikes, str, list[str]]:
    if clusters is None and variable is None and source.is_nwb:
        spikes, notes = _of_nwb(source)
        return spikes, "the units table of an NWB file", notes
    if clusters is None and variable is None and (names := _spikes.two_vectors(source.by_name)):
        vectors = [take(source, name, spikes=True)[0] for name in names]
        return _spikes.side_by_side(vectors, names), source.kind, []
    array, how = take(source, variable, spikes=True)
    if clusters is not None:
        units = _read_clusters(clusters, source)
        return _spikes.side_by_side([array, units], ["time", "cluster"]), how, []
    if is_spike_vector(array):
        note = (
            "The spike times are sample indices, not seconds. The units are named by their "
            "unit_index, not by their IDs."
        )
        return _of_spike_vector(array), f"a SpikeInterface spike vector in {how}", [note]
    if _spikes.is_ragged(array):
        spikes, notes = _spikes.of_cell_array(array)
        return spikes, f"{how}, with a vector of times for each unit", notes
    if not array.dtype.names and (array.ndim == 1 or 1 in array.shape):
        raise ValueError(
            "The file holds a single vector. If these are spike times, use the "
            f"{option('clusters')} option to name the file or variable that gives the unit of each "
            "spike."
        )
    return as_grid(array), how, []


def _read_clusters(name: str | os.PathLike, source: Arrays) -> np.ndarray:
    if os.fspath(name) in source.by_name:
        return take(source, os.fspath(name), spikes=True)[0]
    with naming(name):
        if os.path.isfile(name):
            with opened(name) as other:
                if not isinstance(other, bytes):
                    return take(other, None, spikes=True)[0]
        raise ValueError(
            "This is neither a variable in the file of spike times nor a NumPy, MATLAB or HDF5 "
            f"file. Check the {option('clusters')} option."
        )


def _of_nwb(source: Arrays) -> tuple[Spikes, list[str]]:
    """Read the units table of an NWB file.

    NWB concatenates the spike times of all units, and stores the index at which each unit ends.
    """
    if not all(name in source.by_name for name in _NWB_UNITS):
        raise ValueError(
            "The NWB file has no table of units with spike times. Use the file that holds the "
            f"sorted spikes, or name a dataset with the {option('variable')} option."
        )
    times, ends, ids = (np.ravel(take(source, name, spikes=True)[0]) for name in _NWB_UNITS)
    edges = np.r_[0, ends.astype(np.int64)]
    if len(ends) != len(ids) or (np.diff(edges) < 0).any() or edges[-1] != len(times):
        raise ValueError(
            "The file's spike_times_index does not match its spike_times. Export the file again."
        )
    return _spikes.of_trains(np.split(times, edges[1:-1]), [*map(spelled, ids.tolist())])


def is_spike_vector(array: Any) -> bool:
    """Return whether this is a structured array from SpikeInterface's `to_spike_vector`."""
    return {"sample_index", "unit_index"} <= {*(array.dtype.names or ())}


def _of_spike_vector(array: Any) -> Spikes:
    segments = np.unique(array["segment_index"] if "segment_index" in array.dtype.names else 0)
    if len(segments) > 1:
        raise ValueError(
            f"The spikes come from {len(segments)} segments, whose times are not on the same "
            "clock. Save a single segment, such as spikes[spikes['segment_index'] == "
            f"{segments[0]}]."
        )
    names, units = np.unique(array["unit_index"].ravel(), return_inverse=True)
    return Spikes(array["sample_index"].ravel(), units, [*map(str, names.tolist())])
