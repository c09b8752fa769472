"""The manual's tables on public data. Usage: accuracy.py DATA_FOLDER [fits|counts|models]"""

import contextlib
import io
import json
import re
import sys
import warnings
from pathlib import Path

import jax
import numpy as np

import plefka as pf
from plefka._cli import main

FITS = ("independent", "nmf", "tap", "bethe", "pseudolikelihood", "exact", "monte-carlo", "auto")
METHODS = ("weiss", "tap", "plefka-3", "plefka-4", "bethe", "adaptive-tap", "tree-reweighted")
METHODS += ("kikuchi",)


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def fits(data):
    warnings.simplefilter("ignore")  # of pairs that never fire together
    votes = pf.io.read_table(data / "tables/SCOTUS_n9_N895_Data.dat").spins
    retina = pf.io.read_table(data / "neural/retina50.mat").spins
    train, test = np.split(retina, [int(0.8 * len(retina))])

    def generated(spins):
        counts = np.sum(np.asarray(spins) > 0, axis=1)
        return f"{counts.mean():.3g}", f"{np.mean(counts == 0):.3f}"

    row("The rows that were fitted", "", "", *generated(train))
    for method in FITS:
        with jax.enable_x64(True):
            cells = [f"{pf.log_likelihood(pf.fit(votes, method).model, votes).mean():.5f}", ""]
        if method != "exact":
            model = pf.fit(train, method).model
            local = test @ np.float64(model.couplings) + np.float64(model.fields)
            cells[1] = f"{-np.logaddexp(0, -2 * test * local).sum(axis=1).mean():.3f}"
            cells += generated(pf.sample(model, jax.random.key(1), 200_000))
        row(f"`{method}`", *cells, *[""] * (4 - len(cells)))


def counts(data):
    warnings.simplefilter("ignore")  # of pairs that never fire together
    retina = pf.io.read_table(data / "neural/retina50.mat").spins
    train, test = np.split(retina, [int(0.8 * len(retina))])
    for method in "k-pairwise", "monte-carlo":
        found = pf.fit(train, method)
        report = pf.assess(found, test)
        active = np.sum(np.asarray(pf.sample(found.model, jax.random.key(1), 200_000)) > 0, axis=1)
        score = f"{report.log_likelihood:.3f} ± {report.log_likelihood_error:.3f}"
        row(f"`{method}`", score, f"{active.mean():.3g}", f"{np.mean(active == 0):.3f}")


def infer(*arguments):
    """Return the command's result, or None if it refuses the model."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main(["infer", *map(str, arguments), "--json"])
    return json.loads(out.getvalue() or "null")


def truths(folder):
    pairs = re.findall(r"\(([\d.e+-]+), [\d.e+-]+\)", (folder / "testfast.out").read_text())
    yield folder / "testfast.fg", 14.328233, np.array(pairs[:16], float)
    for name in ("DBN_11.uai", "Grids_11.uai"):
        log10, marginals = ((folder / f"{name}.{x}").read_text().split() for x in ("PR", "MAR"))
        yield folder / name, float(log10[1]) * np.log(10), np.array(marginals[3::3], float)


def models(data):
    files = list(truths(data / "models"))
    for method in METHODS:
        cells = []
        for path, log_z, marginals in files:
            if (found := infer(path, "--method", method)) is None:
                cells.append("refused")
                continue
            error = np.abs(np.array(found["marginals"], float)[:, 0] - marginals).mean()
            flag = "" if found["converged"] else f" ({found['status'].replace('_', ' ')})"
            cells.append(f"{(found['log_z'] or np.nan) - log_z:+.3g}; {error:.2g}{flag}")
        row(f"`{method}`", *cells)
    sampled = [(infer(x[0], "--method", "weiss", "--ais")["ais"], x[1]) for x in files]
    row("`--ais`", *(f"{x['log_z'] - z:+.2g} ± {x['standard_error']:.1g}" for x, z in sampled))
    print(
        "G1: cut", infer(data / "models/G1.txt", "--max-cut", "--sweeps", 1000)["cut"], flush=True
    )


if __name__ == "__main__":
    for name in sys.argv[2:] or ("fits", "counts", "models"):
        {"fits": fits, "counts": counts, "models": models}[name](Path(sys.argv[1]))
