"""scikit-learn."""

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import BernoulliRBM
from threadpoolctl import threadpool_limits


def pseudolikelihood(data):
    """One unpenalised regression a spin, at the default tolerance of 1e-4."""
    data, n = np.float32(data), data.shape[1]

    @threadpool_limits.wrap(1)  # its BLAS and OpenMP threads fight, and one is ten times as fast
    def run():
        couplings = np.zeros((n, n))
        for i in range(n):
            others = np.arange(n) != i
            regression = LogisticRegression(C=np.inf).fit(data[:, others], data[:, i])
            couplings[i, others] = regression.coef_[0] / 2
        return {"couplings": (couplings + couplings.T) / 2}

    return run


def rbm_epoch(data, hidden, batch):
    rows, machine = np.float32(data), BernoulliRBM(hidden, batch_size=batch, n_iter=1)
    return lambda: {"weights": machine.fit(rows).components_}


def kinetic(data):
    @threadpool_limits.wrap(1)
    def run():
        each = (LogisticRegression(C=np.inf).fit(data[:-1], column) for column in data[1:].T)
        return {"couplings": np.concatenate([found.coef_ for found in each]) / 2}

    return run
