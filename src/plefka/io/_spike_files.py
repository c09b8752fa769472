"""Finding the spikes in a file: in a table, in arrays, or as NWB or SpikeInterface stores them."""

import os
from typing import Any

import numpy as np

from .._data.cells import spelled
from .._data.grid import Grid, as_grid
from . import _spikes
from ._arrays import Arrays, take
from ._bins import Spikes
from ._files import naming
from ._source import ReadOptions, opened, read_cells

_NWB_UNITS = ("units.spike_times", "units.spike_times_index", "units.id")


def read_spikes(
    path: str | os.PathLike, options: ReadOptions, clusters: str | os.PathLike | None
) -> tuple[Grid | Spikes, str, list[str]]:
    """Return the spikes, or a grid whose columns are yet to be told apart; a reading; and notes."""
    with opened(path) as source:
        if not isinstance(source, bytes):
            return _of_arrays(source, options.variable, clusters)
    if clusters is not None:
        raise ValueError("--clusters goes with times in a NumPy, MATLAB or HDF5 file. Omit it.")
    return read_cells(source, options, _spikes.as_seconds)


def _of_arrays(
    source: Arrays, variable: str | None, clusters: str | os.PathLike | None
) -> tuple[Grid | Spikes, str, list[str]]:
    if clusters is None and variable is None and source.is_nwb:
        spikes, notes = _of_nwb(source)
        return spikes, "the table of units of an NWB file", notes
    if clusters is None and variable is None and (names := _spikes.two_vectors(source.by_name)):
        vectors = [take(source, name, True)[0] for name in names]
        return _spikes.side_by_side(vectors, names), source.kind, []
    array, how = take(source, variable, True)
    if clusters is not None:
        units = _read_clusters(clusters, source)
        return _spikes.side_by_side([array, units], ["time", "cluster"]), how, []
    if is_spike_vector(array):
        note = "Times are in samples, and units are numbered by unit_index, not by their ids."
        return _of_spike_vector(array), f"SpikeInterface's spike vector, in {how}", [note]
    if _spikes.is_ragged(array):
        spikes, notes = _spikes.of_cell_array(array)
        return spikes, f"{how}, with a vector of times for each unit", notes
    if not array.dtype.names and (array.ndim == 1 or 1 in array.shape):
        raise ValueError("It holds one vector. Name the units of those times with --clusters.")
    return as_grid(array), how, []


def _read_clusters(name: str | os.PathLike, source: Arrays) -> np.ndarray:
    if os.fspath(name) in source.by_name:
        return take(source, os.fspath(name), True)[0]
    with naming(name):
        if os.path.isfile(name):
            with opened(name) as other:
                if not isinstance(other, bytes):
                    return take(other, None, True)[0]
        raise ValueError("It is neither a variable nor a file of arrays. Check --clusters.")


def _of_nwb(source: Arrays) -> tuple[Spikes, list[str]]:
    """NWB puts all units' times end to end, and its index says where each unit's times end."""
    if not all(name in source.by_name for name in _NWB_UNITS):
        raise ValueError(
            "It is an NWB file, but has no table of units with spike times. Use the file that "
            "holds the sorted spikes, or name a dataset with --variable."
        )
    times, ends, ids = (np.ravel(take(source, name, True)[0]) for name in _NWB_UNITS)
    edges = np.r_[0, ends.astype(np.int64)]
    if len(ends) != len(ids) or (np.diff(edges) < 0).any() or edges[-1] != len(times):
        raise ValueError(
            "Its spike_times_index does not fit its spike_times. Write the file again."
        )
    return _spikes.of_trains(np.split(times, edges[1:-1]), [*map(spelled, ids.tolist())])


def is_spike_vector(array: Any) -> bool:
    """Whether this is the structured array that SpikeInterface's `to_spike_vector` returns."""
    return {"sample_index", "unit_index"} <= {*(array.dtype.names or ())}


def _of_spike_vector(array: Any) -> Spikes:
    segments = np.unique(array["segment_index"] if "segment_index" in array.dtype.names else 0)
    if len(segments) > 1:
        raise ValueError(
            f"Its spikes are of {len(segments)} segments, each with a clock of its own. Save one, "
            f"as spikes[spikes['segment_index'] == {segments[0]}]."
        )
    names, units = np.unique(array["unit_index"].ravel(), return_inverse=True)
    return Spikes(array["sample_index"].ravel(), units, [*map(str, names.tolist())])
