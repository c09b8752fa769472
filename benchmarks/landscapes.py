"""Cases that time continuation of a solution through its folds."""

import numpy as np
import problems
from harness import Entry, race
from report import Row, speed_up

TEMPERATURE, TOLERANCE = 0.5, 1e-9


def branches(tiny):
    n = 8 if tiny else 300
    glass = problems.dense(n, 0.1)
    couplings = np.float64(glass["couplings"]) + (1 - np.eye(n)) / (n - 1)
    model = {"couplings": couplings, "fields": np.float64(glass["fields"]) / 3}
    task = model | {"temperature": TEMPERATURE, "tol": TOLERANCE}
    ours, peer = race(
        Entry("landscapes:branch", task),
        Entry("with_jaxcont:branch", task, "JaxCont"),
        repeats=1 if tiny else 3,
    )
    for side in filter(None, (ours, peer)):
        _check(side.result, lambda m: m @ couplings + model["fields"], TEMPERATURE, 10 * TOLERANCE)
    assert not peer or len(peer.result["fields"]) <= len(ours.result["fields"])
    yield speed_up(f"Continuation through two folds, dense, n = {n}", ours, "JaxCont", peer, "≥ 1")

    n = 20 if tiny else 10_000
    edges = _random_graph(n)
    task = {"edges": edges, "couplings": 1 / 6, "fields": np.zeros(n, np.float32)}
    task["fields"] += np.random.default_rng(0).normal(0, 0.05, n).astype(np.float32)
    (large,) = race(Entry("landscapes:branch", task | {"temperature": 0.9, "tol": 2e-6}), repeats=1)

    def local_fields(means):
        total = np.tile(np.float64(task["fields"]), (len(means), 1))
        for i, j in edges.T, edges.T[::-1]:
            np.add.at(total.T, i, means.T[j] / 6)
        return total

    _check(large.result, local_fields, 0.9, 1e-5)
    task = f"Continuation through two folds, sparse, n = {n:,}"
    yield Row(task, large, "", None, large.megabytes / 1000, " GB", "≤ 1")


def _check(result, local_fields, temperature, tol):
    """Every point solves Weiss's equations, and the curve crosses the range with two folds."""
    h, means = result["fields"], result["means"]
    assert np.abs(np.tanh((local_fields(means) + h[:, None]) / temperature) - means).max() < tol
    assert h[0] == -1 < 1 <= h[-1]
    assert np.count_nonzero(np.diff(np.sign(np.diff(h)))) == 2
    assert np.count_nonzero(np.diff(result["stable"])) == 2


def _random_graph(n):
    """Return three random cycles through all spins, so that nearly all have six neighbours."""
    orders = [np.random.default_rng(seed).permutation(n) for seed in range(3)]
    edges = np.concatenate([np.c_[order, np.roll(order, 1)] for order in orders])
    return np.unique(np.sort(edges, axis=1), axis=0)


CASES = [branches]
