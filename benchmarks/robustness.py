"""How often solves converge on hard models. Usage: robustness.py [solvers|regions]

`solvers` sets the default solver against Anderson, and finds its saddles by dense eigenvalues.
`regions` sets Kikuchi against Bethe on frustrated grids.
"""

import sys

import jax
import numpy as np
import problems

import plefka as pf

EACH, SIDES = 200, (4, 10)  # models of each kind, and the roots of their sizes


def models(side):
    rng, n = np.random.default_rng(side), side**2
    uniform = (1 - np.eye(n)) / n
    square = np.asarray(pf.lattice((side, side), 1.0).to_dense().couplings)
    drawn = []
    for seed in range(EACH):
        glass, strength = problems.dense(n, 1.0, seed)["couplings"], rng.uniform(0.1, 3)
        kinds = [
            rng.uniform(0.45, 1.1) * glass,  # around the transitions of Weiss and of TAP
            strength * glass,
            strength * uniform + 0.2 * glass,
            -3 * strength * uniform + 0.2 * glass,
            rng.choice([-1, 1]) * strength / 4 * square,
        ]
        scales = [0, *rng.choice([0, 0.01, 0.3], 4)]
        drawn += [(w, h * rng.normal(size=n)) for w, h in zip(kinds, scales, strict=True)]
    return [np.float32(part) for part in zip(*drawn, strict=True)]


def solved(parts, free_energy, solver):
    def one(parts):
        return pf.solve(pf.Ising(*parts), free_energy, solver=solver)

    return jax.jit(lambda parts: jax.lax.map(one, parts))(parts)


def lowest_eigenvalues(couplings, means, free_energy):
    """Of the Hessians written out, in float64."""
    w, m = np.float64(couplings), np.float64(means)
    v, identity = 1 - m**2, np.eye(m.shape[1])
    if isinstance(free_energy, pf.TAP):
        reactions = np.einsum("bij,bj->bi", w**2, v)[..., None] * identity
        w = w + 2 * w**2 * m[:, None] * m[..., None] - reactions
    return np.linalg.eigvalsh(identity - np.sqrt(v[:, None] * v[..., None]) * w)[:, 0]


def recovered(seed, n=500, snr=3):
    """Whether the default finds the ±1 signs planted in a spiked Wigner matrix, with no field."""
    rng, scale = np.random.default_rng(seed), (snr / n) ** 0.5
    signs = rng.choice([-1, 1], n)
    upper = np.triu(scale * (scale * np.outer(signs, signs) + rng.normal(size=(n, n))), 1)
    found = pf.solve(pf.Ising(np.float32(upper + upper.T)))
    return bool(found.converged) and abs(found.means @ signs) / n > 0.5


def frustrated_grids(field):
    """Print Bethe's and Kikuchi's errors on 100 open grids of 10 × 10 with N(0, 1) couplings."""
    rng, grid = np.random.default_rng(0), pf.lattice((10, 10), periodic=False)
    parts = np.float32(rng.normal(size=(100, 180))), np.float32(rng.normal(0, field, (100, 100)))
    models = [pf.SparseIsing(grid.edges, *own) for own in zip(*parts, strict=True)]

    def results(free_energy):
        found = [pf.solve(model, free_energy) for model in models]
        return (np.array([getattr(x, a) for x in found]) for a in ("converged", "log_z", "means"))

    _, true_log_z, true_means = results(pf.Exact.for_graph(grid))
    for free_energy in pf.Bethe(), pf.Kikuchi():
        converged, log_z, means = results(free_energy)
        errors = np.abs(log_z - true_log_z), np.abs(means - true_means).mean(axis=1) / 2
        medians = " | ".join(f"{np.median(x[converged]):.2g}" for x in errors)
        name = type(free_energy).__name__
        print(f"| {field} | `{name}()` | {converged.sum()} | {medians} |", flush=True)


def regions():
    print("| Fields | Free energy | Converged | Error of log Z | Error of the marginals |")
    print("|---" * 5 + "|")
    for field in 0, 0.1, 1:
        frustrated_grids(field)


def solvers():
    print("| Free energy | Models | Converged | With Anderson | Only with Anderson | Saddles |")
    print("|---" * 6 + "|")
    for free_energy in pf.Weiss(), pf.TAP(), pf.Bethe():
        counts = np.zeros(5, int)
        for side in SIDES[:1] if isinstance(free_energy, pf.Bethe) else SIDES:
            parts = models(side)
            ours, theirs = (solved(parts, free_energy, x) for x in (None, pf.Anderson()))
            a, b = np.asarray(ours.converged), np.asarray(theirs.converged)
            lowest = lowest_eigenvalues(parts[0][a], ours.means[a], free_energy)
            counts += len(a), a.sum(), b.sum(), np.sum(b & ~a), np.sum(lowest < -1e-5)
        cells = [f"{count:,}" for count in counts]
        cells[-1] = "" if isinstance(free_energy, pf.Bethe) else cells[-1]
        print(f"| `{type(free_energy).__name__}()` | {' | '.join(cells)} |", flush=True)
    print(f"\nSpiked Wigner models recovered: {sum(map(recovered, range(100, 120)))} of 20")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("solvers", "regions"):
        {"solvers": solvers, "regions": regions}[name]()
