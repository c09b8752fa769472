"""Binning of spike times."""

from typing import NamedTuple

import numpy as np

from .._data.columns import table_bytes
from .._data.grid import Grid
from .._support.memory import check_memory
from .._support.options import option

# A time less than this fraction of a bin below an edge always counts as on the edge. This allows
# for times that were summed, or written with few digits.
_LEAST_SLACK = 5e-7


class Spikes(NamedTuple):
    """A list of spikes: the time of each, and the index of its unit in `names`."""

    times: np.ndarray
    units: np.ndarray
    names: list[str]


def binned(spikes: Spikes, width: float) -> tuple[Grid, str]:
    """Return the spike counts, with a row per bin and a column per unit, and a description.

    The bins are [k·width, (k + 1)·width). They run from the bin of the first spike to the bin of
    the last.
    """
    import scipy.sparse

    times = spikes.times.astype(float)
    if not times.size or not np.isfinite(times).all():
        found = "a time that is not finite" if times.size else "no spikes"
        raise ValueError(f"The file holds {found}. Each spike needs a unit and a finite time.")
    # Rounding can put a spike just below the edge that it lies on: 0.3 / 0.1 is 2.999….
    with np.errstate(over="ignore"):
        single = times.astype(np.float32)
    is_single = np.array_equal(single, times) and (times % 1).any()
    precision = np.spacing(np.abs(single if is_single else times)).astype(float)
    count = np.ptp(times) / width + 1
    job = f"Counting spikes in {count:,.0f} bins"
    check_memory(table_bytes(count, len(spikes.names)), job, f"Increase {option('bin_width')}.")
    if precision.max() >= width:
        raise ValueError(
            f"The spike times are stored with a precision of only {precision.max():.2g}, which is "
            f"coarser than a bin. Increase {option('bin_width')}, or save the times with more "
            "digits."
        )
    slack = np.clip((precision + 2 * np.spacing(np.abs(times))) / width, _LEAST_SLACK, 0.5)
    bins = np.floor(times / width + slack)
    rows = (bins - bins.min()).astype(np.int64)
    shape = (int(rows.max()) + 1, len(spikes.names))
    counts = scipy.sparse.csc_array((np.ones(len(rows), np.int32), (rows, spikes.units)), shape)
    description = (
        f"{len(rows):,} spikes from {shape[1]:,} units, in {shape[0]:,} bins of width {width:g} "
        f"starting at time {bins.min() * width:.15g}"
    )
    return Grid(counts, names=spikes.names), description
