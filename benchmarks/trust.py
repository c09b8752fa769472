"""The manual's figures on how far fits can be trusted. Usage: trust.py [NAME ...]"""

import itertools
import sys
import warnings

import jax
import numpy as np

import plefka as pf

KEY = jax.random.key(0)


def products(spins):
    x = np.c_[np.ones(len(spins)), spins]
    return (x.T @ x / len(x))[np.triu_indices(x.shape[1], 1)]


def convergence(rows=2000):
    """Glasses and magnets on either side of their transitions, judged on tempered samples."""
    errors = []
    for seed in range(30):
        rng, n = np.random.default_rng(seed), (20, 40, 60)[seed // 10]
        scale, uniform = [(1.0, 0), (0.3, 1.0), (0.5, 0), (0.2, 1.3), (1.3, 0)][seed % 5]
        upper = np.triu(rng.normal(uniform / n, scale / n**0.5, (n, n)), 1)
        truth, keys = pf.Ising(upper + upper.T, rng.normal(0, 0.1, n)), jax.random.split(KEY, 90)

        def draw(model, key):
            return np.asarray(pf.parallel_tempering(model, key, 32 * rows).samples)

        data = draw(truth, keys[seed]).reshape(-1, 16, n)[::32].reshape(-1, n)[:rows]
        found = pf.fit(data, "monte-carlo", key=keys[30 + seed])
        ours, theirs = products(draw(found.model, keys[60 + seed])), products(data)
        squares = (ours - theirs) ** 2 / (1 - theirs**2) * rows
        errors.append((max(squares[:n].mean(), squares[n:].mean()) ** 0.5, found.converged))
        print(f"{errors[-1][0]:.2f}", "" if found.converged else "(no)", end=" ", flush=True)
    worst = max(error for error, converged in errors if converged)
    print(f"\n{sum(bool(x[1]) for x in errors)} of 30 converged; the worst is {worst:.2f} off")


def wide():
    rng = np.random.default_rng(0)
    data, test = np.split(
        rng.random((3000, 500)) < rng.choice([0.3, 0.1], (3000, 1), p=[0.3, 0.7]), [1000]
    )
    spins = 2.0 * test - 1

    def score(found):
        local = spins @ np.asarray(found.model.couplings) + np.asarray(found.model.fields)
        return -np.logaddexp(0, -2 * spins * local).sum(axis=1).mean()

    found = pf.fit(data)
    print(f"auto: {score(found):.2f}, {found.method}, l2 {found.l2:.3g}", found.warnings)
    for l2 in 4, 8, 16, 32, 64, 128:
        print(f"l2 {l2}: {score(pf.fit(data, 'pseudolikelihood', l2=l2)):.2f}", end="; ")
    print()


def gaps():
    rng = np.random.default_rng(0)
    for scale in 0.5, 1.0, 1.3:
        truth = pf.sherrington_kirkpatrick(KEY, 20, scale=scale, field_scale=0.3)
        data, w = np.array(pf.sample(truth, KEY, 20_000)), np.asarray(truth.couplings)
        data[rng.random(data.shape) < 0.2] = np.nan
        found = np.asarray(pf.fit(data, "pseudolikelihood").model.couplings)
        print(f"J = {scale}: slope {np.sum(found * w) / np.sum(w * w):.3f}")
    values, edges = np.arange(-2.0, 3), np.eye(5, k=1, dtype=bool)
    absent, states = np.triu(~edges, 1), np.array([*itertools.product(values, repeat=5)])
    chances = np.exp((np.sum(states[:, 1:] * states[:, :-1], 1) - np.sum(states**2, 1)) / 2)

    def ratings(count, share):
        rows = rng.choice(states + 3, count, p=chances / chances.sum())
        return np.where(rng.random(rows.shape) < share, np.nan, rows)

    data = ratings(200_000, 0.25)
    ordinal = pf.fit(data, "pseudolikelihood", ordinal=True).model.operator.couplings
    blocks = pf.fit(data, "pseudolikelihood", categorical=True).model.couplings
    linear = np.einsum("iajb,a,b->ij", blocks, values, values) / (values @ values) ** 2
    for name, found in ("ordinal", np.asarray(ordinal)), ("categorical", linear):
        errors = np.abs(found[edges] - 0.5).max(), np.abs(found[absent]).max()
        print("Chain of 0.5, {}: edges off by {:.4f}, absent ones {:.4f}".format(name, *errors))
    fits = [pf.fit(ratings(2000, 0.2), ordinal=True, l1="ebic") for _ in range(20)]
    found = np.array([fit.model.operator.couplings for fit in fits])
    false = np.count_nonzero(found[:, absent]) / len(fits)
    print(f"EBIC: {false:.2f} absent edges a fit; true ones at {found[:, edges].mean():.3f}")


def sticky(rng, rows, correlation, n=5):
    """Independent columns, in which a cell repeats the one above it with this probability."""
    fresh = np.where(rng.random((rows, n)) < correlation, 0, np.arange(rows)[:, None])
    return np.take_along_axis(rng.choice([-1, 1], (rows, n)), np.maximum.accumulate(fresh), axis=0)


def memory(rows=2000, tables=100):
    """All true couplings and fields are zero, and the two groups of each comparison are alike."""
    pairs = np.triu_indices(5, 1)
    print("Lag-1 correlation, block length, coverage of couplings and of fields (%),")
    print("false rejections of structure and of strength (%), and coverage with block_length=1")
    for correlation in 0, 0.2, 0.5, 0.8, 0.9, 0.95:
        rng, found = np.random.default_rng(0), []
        for key in jax.random.split(KEY, tables):
            data, other = sticky(rng, rows, correlation), sticky(rng, rows, correlation)
            fit = pf.fit(data, "tap")
            blocks, plain = (pf.bootstrap(fit, data, key=key, block_length=x) for x in (None, 1))
            tests = pf.compare(data, other, "tap", key=key, n_permutations=99)
            ends = blocks.couplings[:, *pairs], blocks.fields, plain.couplings[:, *pairs]
            covered = [np.mean((low <= 0) & (high >= 0)) for low, high in ends]
            rejected = [p < 0.0501 for p in (tests.p_structure, tests.p_strength)]
            found.append([blocks.block_length, *covered[:2], *rejected, covered[2]])
        shares = (f"{100 * x:.1f}" for x in np.mean(found, axis=0)[1:])
        print(correlation, f"{np.median(found, axis=0)[0]:.0f}", *shares, sep=" | ", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    studies = {x.__name__: x for x in (convergence, wide, gaps, memory)}
    for name in sys.argv[1:] or studies:
        studies[name]()
