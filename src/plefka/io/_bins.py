"""Spike times, counted in bins."""

from typing import NamedTuple

import numpy as np

from .._data.columns import table_bytes
from .._data.grid import Grid
from .._support.memory import check_memory

_LEAST_SLACK = 5e-7  # of a bin: for times that were summed, or written with few digits


class Spikes(NamedTuple):
    """Each spike's time, and the index of its unit among `names`."""

    times: np.ndarray
    units: np.ndarray
    names: list[str]


def binned(spikes: Spikes, width: float) -> tuple[Grid, str]:
    """Spike counts, a row a bin and a column a unit; and a description.

    Bins are [k·width, (k + 1)·width), from the one with the first spike to the one with the last.
    """
    import scipy.sparse

    times = spikes.times.astype(float)
    if not times.size or not np.isfinite(times).all():
        held = "a time that is not finite" if times.size else "no spikes"
        raise ValueError(f"It holds {held}. Give each spike a unit and a finite time.")
    # A spike on an edge may be stored just below it: 0.3 / 0.1 is 2.999….
    with np.errstate(over="ignore"):
        single = times.astype(np.float32)
    is_single = np.array_equal(single, times) and (times % 1).any()
    precision = np.spacing(np.abs(single if is_single else times)).astype(float)
    count = np.ptp(times) / width + 1
    job = f"Counting in {count:,.0f} bins"
    check_memory(table_bytes(count, len(spikes.names)), job, "Raise --bin-width.")
    if precision.max() >= width:
        raise ValueError(
            f"Its times are stored to within {precision.max():.2g}, which is more than a bin. "
            "Raise --bin-width, or save them with more digits."
        )
    slack = np.clip((precision + 2 * np.spacing(np.abs(times))) / width, _LEAST_SLACK, 0.5)
    bins = np.floor(times / width + slack)
    rows = (bins - bins.min()).astype(np.int64)
    shape = (int(rows.max()) + 1, len(spikes.names))
    counts = scipy.sparse.csc_array((np.ones(len(rows), np.int32), (rows, spikes.units)), shape)
    found = f"{len(rows):,} spikes of {shape[1]:,} units, in {shape[0]:,} bins of {width:g}"
    return Grid(counts, names=spikes.names), f"{found} from time {bins.min() * width:.15g}"
