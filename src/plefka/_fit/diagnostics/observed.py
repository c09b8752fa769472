"""The statistics of the data that samples from a fitted model are compared with."""

from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from ..._models.k_pairwise import potential_of
from ..._support.device import is_sharded
from ..data.inputs import Inputs
from ..data.rows import Rows, Spins, centres_of, moments_of
from ..data.transitions import Transitions
from ..methods.imputation import filled_in
from ..methods.table import kind_of
from .generated import Observed


def samples_of(rows: Rows) -> Rows:
    """Return the rows that the samples should resemble. For transitions, take the later rows."""
    return rows.later if isinstance(rows, Transitions) else rows


def observe(model: Any, inputs: Inputs, key: PRNGKeyArray) -> Observed:
    """Return the statistics that the model should reproduce, sampling any missing values."""
    size = inputs.rows.counts.sum() / inputs.memory.time_of_means
    couplings, fields = kind_of(inputs.data).parts(model)
    rows = samples_of(filled_in(inputs.rows, couplings, fields, key, potential_of(model)))
    if not isinstance(rows, Spins):
        return Observed(np.asarray(centres_of(rows)), 0.0, size)
    if is_sharded(rows.cells):
        moments = moments_of(rows)
        return Observed(np.asarray(moments.means), np.sum(np.asarray(moments.covariance)), size)
    # Working on the host avoids compiling anything, and avoids the full covariance matrix.
    spins, counts = np.asarray(rows.cells).reshape(rows.weights.size, -1), rows.counts
    totals = spins.sum(axis=1, dtype=np.int32)
    variance = np.cov(totals, aweights=counts, ddof=0)
    return Observed(np.einsum("i,ij->j", counts / counts.sum(), spins), float(variance), size)
