"""The figures of docs/directed.md: errors against exact sums, and likelihoods of binary digits.

Name the parts to run: networks, steps, fits or digits.
"""

import itertools
import sys
import time
import warnings

import jax
import numpy as np
import optax

import plefka as pf


def stacked(models):
    return jax.tree.map(lambda *x: np.stack(x), *models)


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def networks():
    """Mean relative error of log P, on 1,000 networks of 2 × 4 × 6 with the last layer at 0."""
    draw, sizes = np.random.default_rng(0).uniform, (2, 4, 6)
    clamp = (np.arange(12) >= 6, np.zeros(12))
    solvers = [
        jax.jit(jax.vmap(lambda net, x=x: pf.solve(net, x, clamp=clamp)))
        for x in (pf.Exact(), pf.Weiss(), pf.TAP())
    ]
    for s in 1, 3:
        shapes = [(b, a) for a, b in itertools.pairwise(sizes)]
        nets = (
            pf.BeliefNetwork([draw(-s, s, x) for x in shapes], draw(-s, s, 12)) for _ in range(1000)
        )
        batch = stacked(nets)
        exact, *others = (solver(batch) for solver in solvers)
        errors = (f"{np.mean(np.abs(x.log_z / exact.log_z - 1)):.2%}" for x in others)
        held = np.sum(others[0].log_z <= exact.log_z)
        row(
            f"U(−{s}, {s})",
            *errors,
            f"{held} bounds hold",
            [int(x.converged.sum()) for x in others],
        )


def chain(rng, n, scale):
    return pf.KineticIsing(rng.normal(0, scale / n**0.5, (n, n)), rng.normal(0, 0.3, n))


def steps():
    """Median over 200 models of the means' mean absolute error, 10 steps from all +1 at n = 10."""
    rng = np.random.default_rng(0)
    last = [
        jax.jit(jax.vmap(lambda x, m=m: pf.evolve(x, 1, 10, method=m).means[-1]))
        for m in ("exact", "weiss", "tap", "gaussian")
    ]
    for scale in 0.25, 0.5, 1, 2:
        batch = stacked(chain(rng, 10, scale) for _ in range(200))
        exact, *others = (method(batch) for method in last)
        row(scale, *(f"{np.median(np.abs(x - exact).mean(axis=1)):.2g}" for x in others))


def fits():
    """Relative error of the couplings, from 100,000 steps of one model of 50 spins."""
    warnings.filterwarnings("ignore", "The equations of")
    for scale in 0.3, 1, 2:
        truth = chain(np.random.default_rng(0), 50, scale)
        rows, cells = pf.simulate(truth, jax.random.key(0), 100_000), []
        for method in "nmf", "tap", "gaussian", "likelihood":
            found = pf.fit(rows, f"kinetic-{method}")
            gap = np.linalg.norm(found.model.couplings - truth.couplings)
            cells.append(f"{gap / np.linalg.norm(truth.couplings):.3f} ({found.rootless} rootless)")
        row(scale, *cells)


def digits():
    """Held-out log-likelihood of 8 × 8 digits, after 1,000 steps of Adam on 32 of 1,450 rows."""
    from sklearn.datasets import load_digits

    rng, key = np.random.default_rng(0), jax.random.key(0)
    spins = rng.permutation(np.where(load_digits().data >= 8, 1.0, -1.0))
    (train, test), rbm = np.split(spins, [1450]), pf.RBM.from_data(key, spins[:1450], 16)
    means = train.sum(axis=0) / (len(train) + 1)
    row("Independent pixels", f"{np.log((1 + test * means) / 2).sum(axis=1).mean():.2f}")
    layers = pf.operators.Layered([rbm.weights, rng.normal(0, 0.075, (16, 8))])
    weights = [rng.normal(0, 0.1, shape) for shape in [(12, 4), (64, 12)]]
    machines = {
        "RBM, 16": (rbm, train, test),
        "Deep, 16 + 8": (pf.Model(rbm.units, layers, np.pad(rbm.fields, (0, 8))), train, test),
        "Belief network, 4 + 12": (
            pf.BeliefNetwork(weights, np.r_[np.zeros(16), 2 * np.arctanh(means)]),
            train > 0,
            test > 0,
        ),
    }
    optimizer = optax.adam(optax.linear_schedule(0.05, 0, 1000))
    for name, (model, rows, held_out) in machines.items():
        start = time.perf_counter()
        trained = pf.train(model, rows, optimizer, key=key, steps=1000, batch_size=32)
        seconds = jax.block_until_ready(trained) and time.perf_counter() - start
        options = {"key": key} if name.startswith("Deep") else {}
        score = pf.log_likelihood(trained.model, held_out, **options).mean()
        row(name, f"{score:.2f}", f"{seconds:.0f} s")


if __name__ == "__main__":
    for part in networks, steps, fits, digits:
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
