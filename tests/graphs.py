"""Factor graphs, and their joint distributions in plain NumPy."""

import numpy as np
from scipy.special import logsumexp


def random_factors(seed, n=7, count=8, zeros=0.0, tree=False):
    """Cardinalities and factors. Zeros never forbid the state of all zeros."""
    rng = np.random.default_rng(seed)
    sides = rng.integers(1, 5, n) if not tree else rng.integers(2, 4, n)
    scopes = [rng.permutation(n)[: rng.integers(0, 5)] for _ in range(count)]
    if tree:
        scopes = [[k + 1, rng.integers(k), k] for k in range(1, n - 1, 2)] + [[v] for v in range(n)]
    factors = []
    for scope in scopes:
        table = rng.normal(0, 1, sides[np.array(scope, int)])
        absent = (rng.random(table.shape) < zeros) & (np.indices(table.shape).sum(axis=0) > 0)
        factors.append((tuple(map(int, scope)), np.where(absent, -np.inf, table)))
    return sides.tolist(), factors


class Joint:
    def __init__(self, sides, factors, temperature=1.0, clamp=None):
        self.states = np.indices(sides).reshape(len(sides), -1).T
        self.log_weights = sum(
            (table[tuple(self.states[:, list(scope)].T)] for scope, table in factors),
            np.zeros(len(self.states)),
        )
        logits = self.log_weights / temperature
        if clamp is not None:
            logits[((self.states != clamp[1]) & clamp[0]).any(axis=1)] = -np.inf
        self.log_z = logsumexp(logits)
        self.p = np.exp(logits - self.log_z)
        x = np.eye(max(sides))[self.states]
        self.means = np.tensordot(self.p, x, 1)
        centred = (x - self.means).reshape(len(x), -1)
        self.covariance = (centred.T * self.p @ centred).reshape(2 * self.means.shape)


def curie_weiss(n, coupling, field):
    """log Z and the mean spin, for all pairs coupled alike."""
    from scipy.special import gammaln

    up = np.arange(n + 1)
    total = 2 * up - n
    logits = coupling * (total**2 - n) / 2 + field * total
    logits += gammaln(n + 1) - gammaln(up + 1) - gammaln(n - up + 1)
    return logsumexp(logits), np.exp(logits - logsumexp(logits)) @ total / n


def torus_log_z(side, coupling):
    """By the transfer matrix between rows."""
    rows = 1 - 2 * (np.arange(2**side)[:, None] >> np.arange(side) & 1)
    within = np.sum(rows * np.roll(rows, 1, axis=1), axis=1) / 2
    matrix = np.exp(coupling * (rows @ rows.T + within[:, None] + within[None]))
    return np.log(np.sum(np.linalg.eigvalsh(matrix) ** side))
