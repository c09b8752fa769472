"""The standard error of P(K), the fraction of the rows in which K spins are +1."""

import numpy as np

from ..data.inputs import Inputs
from ..data.resampling import block_numbers
from ..data.rows import Rows


def activity_error(inputs: Inputs, rows: Rows, activity: np.ndarray) -> np.ndarray:
    """Return the standard error of each P(K) in `activity`, which counts only complete rows.

    For independent rows the error is binomial. For autocorrelated rows it is estimated from the
    variation between blocks.
    """
    spins = np.asarray(rows.cells).reshape(rows.weights.size, -1)
    is_whole, length = np.count_nonzero(spins == 0, axis=1) == 0, inputs.memory.block_length
    if length == 1 or not (rows.counts @ is_whole):
        return np.sqrt(activity * (1 - activity) / (rows.counts @ is_whole))
    places, weights = (x[inputs.weights > 0] for x in (inputs.places, inputs.weights))
    blocks, size = block_numbers(len(places), length), len(activity)
    slots = blocks * size + np.sum(spins > 0, axis=1)[places]
    counts = np.bincount(slots, weights * is_whole[places], (blocks[-1] + 1) * size)
    counts = counts.reshape(-1, size)
    excess = counts - np.outer(counts.sum(axis=1), activity)
    variances = len(counts) * excess.var(axis=0, ddof=1) / inputs.memory.captured
    return np.sqrt(variances) / counts.sum()
