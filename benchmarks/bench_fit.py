"""Pseudolikelihood against scikit-learn, its growth with the rows, and the command's start-up."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits
from timing import heading, race

import plefka as pf

N, ROWS, SCALE = 100, 10_000, 0.5


def ours(data):
    return pf.fit(data, "pseudolikelihood", tol=1e-4).model.couplings


@threadpool_limits.wrap(1)  # its BLAS and OpenMP threads fight, and one is ten times as fast
def peer(data):
    """One unpenalised regression a spin, at the default tolerance of 1e-4."""
    couplings = np.zeros((N, N))
    for i in range(N):
        others = np.arange(N) != i
        regression = LogisticRegression(C=np.inf).fit(data[:, others], data[:, i])
        couplings[i, others] = regression.coef_[0] / 2
    return (couplings + couplings.T) / 2


def time_command(data):
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "table.csv")
        np.savetxt(table, data, "%d", ",")
        command = [Path(sys.executable).with_name("plefka"), "fit", table]
        environment = os.environ | {"PLEFKA_CACHE_DIR": str(Path(folder, "cache"))}
        seconds = []
        for _ in range(6):
            start = time.perf_counter()
            subprocess.run(command, env=environment, check=True, capture_output=True)
            seconds.append(time.perf_counter() - start)
    later = np.median(seconds[1:])
    print(f"  plefka fit, {data.shape}: first {seconds[0]:.1f} s, later {later:.2f} s")


def main():
    heading(f"Pseudolikelihood, SK, n = {N}, J = {SCALE}, {ROWS:,} rows, float32")
    model = pf.sherrington_kirkpatrick(jax.random.key(0), N, scale=SCALE, field_scale=0.3)
    many = np.asarray(pf.sample(model, jax.random.key(1), 10 * ROWS))
    data = many[:ROWS]
    times = race(
        {
            "plefka": lambda: ours(data),
            "scikit-learn": lambda: peer(data),
            "plefka, ten times the rows": lambda: ours(many),
        },
        repeats=7,
    )
    for name, timing in times.items():
        error = np.sqrt(np.mean((timing.result - model.couplings) ** 2))
        print(f"  {name}: RMS error of the couplings {error:.5f}")
    warm = [timing.warm for timing in times.values()]
    print(f"  speed-up: {warm[1] / warm[0]:.1f}; ten times the rows: {warm[2] / warm[0]:.1f} times")
    time_command(data[:1000, :9])
    time_command(data[:400, :18])


if __name__ == "__main__":
    main()
