"""The manual's figures on hard models. Usage: honesty.py [coverage|conditioning]

For `infer`, exact sums are switched off. The truth is from them, or from a sum over counts.
"""

import sys
import warnings
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from scipy.special import gammaln, logsumexp

import plefka as pf


def by_exact_sums(model):
    found = pf.infer(model)
    assert found.method == "exact"
    return model, np.asarray(found.marginals), found.log_z


def glass(rng):
    upper = np.triu(rng.normal(0, rng.uniform(0.5, 3) / 20**0.5, (20, 20)), 1)
    return by_exact_sums(pf.Ising(upper + upper.T, rng.normal(0, 0.2, 20)))


def hopfield(rng):
    patterns = rng.choice([-1.0, 1.0], (rng.integers(2, 6), 20))
    couplings = rng.uniform(1, 4) * np.asarray(pf.hebb(patterns).couplings)
    return by_exact_sums(pf.Ising(couplings, rng.normal(0, 0.1, 20)))


def ferromagnet(rng, n=100):
    coupling, field, up = rng.uniform(0.8, 3) / n, rng.uniform(-0.02, 0.02), np.arange(n + 1)
    logits = coupling * ((2 * up - n) ** 2 - n) / 2 + field * (2 * up - n)
    logits += gammaln(n + 1) - gammaln(up + 1) - gammaln(n - up + 1)
    p = np.exp(logits - logsumexp(logits)) @ up / n
    model = pf.Ising(coupling * (1 - np.eye(n)), np.full(n, field))
    return model, np.tile([1 - p, p], (n, 1)), logsumexp(logits)


def grid(rng):
    couplings = rng.uniform(0.3, 2) * rng.uniform(rng.choice([-1, 0]), 1, 180)
    fields = rng.uniform(-0.25, 0.25, (10, 10))
    return by_exact_sums(pf.lattice((10, 10), couplings, fields, periodic=False))


def potts(rng):
    edges = pf.lattice((6, 6), periodic=False).edges
    couplings = rng.uniform(0.5, 3) * rng.uniform(rng.choice([-1, 0.5]), 1, len(edges))
    operator = pf.operators.Sparse(edges, couplings, 36)
    return by_exact_sums(pf.Model(pf.units.Categorical(3), operator, rng.normal(0, 0.2, (36, 3))))


KINDS = {
    "Spin glass, 20 spins": glass,
    "Hopfield network, 20": hopfield,
    "Ferromagnet, 100": ferromagnet,
    "Grid, 10 × 10": grid,
    "Potts grid, 6 × 6": potts,
}


def coverage(count=200, budget=1.0):
    warnings.simplefilter("ignore")  # doubts are counted
    ax, rows = plt.subplots(figsize=(5.5, 4.5), layout="constrained")[1], []
    for number, (name, make) in enumerate(KINDS.items()):
        rng, own = np.random.default_rng(number), []
        pf.infer(make(rng)[0], exact=False, budget=1e3, tol=0.1)  # compiles the solvers and sampler
        for seed in range(count // len(KINDS)):
            model, marginals, log_z = make(rng)
            found = pf.infer(model, key=jax.random.key(seed), exact=False, budget=budget)
            bounded = found.log_z_bounds[0] <= log_z <= found.log_z_bounds[1]
            error, sampled = np.abs(found.marginals - marginals).mean(), found.method == "sampling"
            own.append((found.error, error, bounded, bool(found.doubt), sampled))
        stated, true, *_ = np.array(own).T
        ax.loglog(stated, true, ".", label=name)
        report(name, own)
        rows += own
    report("All", rows)
    line = np.geomspace(*ax.get_xlim())
    ax.plot(line, 3 * line + 1e-3, "k--", linewidth=1, label="3 × stated + 0.001")
    ax.set(xlabel="Stated error of the marginals", ylabel="True error")
    ax.legend(fontsize="small")
    plt.savefig(Path(__file__).parents[1] / "docs/coverage.png", dpi=110)


def conditioning(count=40):
    """The mean error of the marginals on spin glasses of 24 spins."""
    for scale in 1, 1.5, 2, 3:
        rows = []
        for key in jax.random.split(jax.random.key(0), count):
            model = pf.sherrington_kirkpatrick(key, 24, scale=scale, field_scale=0.2)
            truth = pf.solve(model, pf.Exact()).means
            found = [pf.solve(model, x) for x in (pf.Bethe(), pf.Conditioned(pf.Bethe(), 6))]
            rows.append([*(np.abs(x.means - truth).mean() / 2 for x in found), found[1].converged])
        print("| {} | {:.2g} | {:.2g} | {:.0%} |".format(scale, *np.mean(rows, 0)), flush=True)


def report(name, rows):
    stated, true, bounded, doubted, sampled = np.array(rows, float).T
    counts = (true <= 3 * stated + 1e-3, bounded, doubted, sampled)
    cells = [name, len(rows), *(int(x.sum()) for x in counts), f"{np.median(true):.2g}"]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for name in sys.argv[1:] or ("coverage", "conditioning"):
        {"coverage": coverage, "conditioning": conditioning}[name]()
