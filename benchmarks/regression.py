"""Cases that time sparse regression by expectation propagation."""

import numpy as np
from harness import Entry, race
from report import speed_up


def sparse_regression(tiny):
    count, rows, n = (2, 30, 20) if tiny else (100, 120, 200)
    rng, prior = np.random.default_rng(0), {"density": 0.2, "noise_variance": 0.01}
    designs = rng.normal(0, rows**-0.5, (count, rows, n))
    truths = rng.normal(size=(count, n)) * (rng.random((count, n)) < prior["density"])
    noise = rng.normal(0, prior["noise_variance"] ** 0.5, (count, rows))
    data = {"designs": designs, "observations": np.einsum("krn,kn->kr", designs, truths) + noise}
    inputs = {name: x.astype(np.float32) for name, x in data.items()} | prior | {"tol": 1e-4}
    ours, plain = race(
        Entry("ours:sparse_regression", inputs),
        Entry("with_numpy:sparse_regression", inputs),
        repeats=1 if tiny else 3,
    )
    solved, by_plain = (np.isfinite(x.result["means"]).all(axis=1) for x in (ours, plain))
    assert solved.mean() >= 0.95
    gaps = np.abs(ours.result["means"] - plain.result["means"]).max(axis=1)
    assert np.mean(gaps[solved & by_plain] < 1e-2) >= 0.95  # a posterior can have two solutions
    task = (
        f"{count} sparse regressions, {rows} rows × {n} columns, of which {solved.sum()} converge"
    )
    yield speed_up(
        task, ours, f"damped steps in NumPy, for which {by_plain.sum()} converge", plain, "≥ 3"
    )


CASES = [sparse_regression]
