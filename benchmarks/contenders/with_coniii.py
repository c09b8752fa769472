"""ConIII."""

import numpy as np
from coniii.solvers import Pseudo
from scipy.spatial.distance import squareform


def pseudolikelihood(data):
    rows = data.astype(np.int64)
    return lambda: {"couplings": squareform(Pseudo(rows).solve()[rows.shape[1] :])}
