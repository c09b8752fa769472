"""Cases that time fits of tables and alignments."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import problems
from harness import Entry, race, race_commands
from peers import interpreter
from report import Row, cost, speed_up

PLEFKA = Path(sys.executable).with_name("plefka")


def pseudolikelihood(tiny):
    n, rows = (8, 500) if tiny else (100, 10_000)
    model = problems.dense(n)
    many = problems.samples(**model, count=10 * rows)
    table = {"data": many[:rows]}
    ours, sklearn, coniii, large, passes, floor = race(
        Entry("ours:pseudolikelihood", table),
        Entry("with_sklearn:pseudolikelihood", table, "scikit-learn"),
        Entry("with_coniii:pseudolikelihood", table, "ConIII"),
        Entry("ours:pseudolikelihood", {"data": many}),
        Entry("ours:pseudolikelihood_pass", {"data": many}),
        Entry("floors:regression_products", {"data": many}),
        repeats=1 if tiny else 7,
    )

    def error(side):
        return np.sqrt(np.mean((side.result["couplings"] - model["couplings"]) ** 2))

    assert all(error(ours) < 1.02 * error(peer) for peer in filter(None, (sklearn, coniii)))
    assert error(large) < error(ours) / 2
    task, larger = (f"Pseudolikelihood, n = {n}, {x:,} rows" for x in (rows, 10 * rows))
    yield speed_up(task, ours, "scikit-learn", sklearn, "≥ 15")
    yield speed_up(task, ours, "ConIII", coniii)
    yield cost(larger, large, f"{rows:,} rows", ours, "≤ 12")
    yield cost(f"{larger}, one evaluation of the loss", passes, "the matrix products alone", floor)


def kinetic(tiny):
    n, steps = (5, 500) if tiny else (100, 100_000)
    rng = np.random.default_rng(0)
    couplings, fields, rows = rng.normal(0, n**-0.5, (n, n)), rng.normal(0, 0.3, n), [np.ones(n)]
    for noise in rng.uniform(-1, 1, (steps, n)):
        rows.append(np.sign(np.tanh(couplings @ rows[-1] + fields) - noise))
    table = {"data": np.array(rows, np.float32)}
    ours, peer = race(
        Entry("ours:kinetic", table),
        Entry("with_sklearn:kinetic", table, "scikit-learn"),
        repeats=3,
    )
    errors = [np.linalg.norm(x.result["couplings"] - couplings) for x in filter(None, (ours, peer))]
    assert errors[0] < 1.02 * errors[-1]
    task = f"Kinetic maximum likelihood, n = {n}, {steps:,} steps"
    yield speed_up(task, ours, "scikit-learn", peer, "≥ 10")


def command(tiny):
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "table.csv")
        np.savetxt(table, problems.samples(**problems.dense(9), count=1000), "%d", ",")
        arguments = [PLEFKA, "fit", table, "--json", *["--method", "tap"] * tiny]
        settings = {"PLEFKA_CACHE_DIR": str(Path(folder, "cache"))}
        (found,) = race_commands(arguments, repeats=1 if tiny else 5, settings=settings)
    assert json.loads(found.result["out"])["converged"]
    yield Row(
        "`plefka fit`, 1,000 rows × 9 columns, with compiled code on disk",
        found,
        "",
        None,
        found.warm,
        " s",
        "≤ 3",
    )


def _found(side, planted):
    scores = {
        (i, j): score for i, j, score in json.loads(side.result["out"].splitlines()[-1])["pairs"]
    }
    return len(planted.intersection(sorted(scores, key=scores.get)[-len(planted) :]))


def contacts(tiny):
    rows, columns = (2000, 8) if tiny else (2030, 195)
    script = Path(__file__).parent / "contenders" / "with_dca_peers.py"
    task = f"`plefka contacts`, {rows:,} sequences × {columns} sites"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "family.fasta")
        planted = problems.write_family(path, rows, columns)
        command = [PLEFKA, "contacts", path, "--drop-duplicates", "--json"]
        for peer, repeats in ("adabmDCA", 5), ("EVcouplings", 1), ("pydca", 1):
            other = interpreter(peer) and [interpreter(peer), script, peer, path]
            ours, theirs = race_commands(command, other, repeats=1 if tiny else repeats)
            assert _found(ours, planted) >= (_found(theirs, planted) - 1 if theirs else 1)
            if peer != "adabmDCA":
                yield speed_up(task, ours, peer, theirs)
                continue
            yield speed_up(task, ours, peer, theirs, "≥ 2")
            memory = theirs and ours.megabytes / theirs.megabytes
            yield Row(f"{task}, memory", ours, peer, theirs, memory, "× the memory", "≤ 1")
            if tiny:
                return
        problems.write_family(path, 5000, 500)
        (wide,) = race_commands(command, repeats=0)
    yield Row(
        "`plefka contacts`, 5,000 sequences × 500 sites",
        wide,
        "",
        None,
        wide.megabytes / 1e3,
        " GB",
        "≤ 3",
    )


def _correlations(indicators, weights):
    """Return the connected correlations of all pairs of columns."""
    count, n, q = indicators.shape
    covariance = np.cov(indicators.reshape(count, -1).T, aweights=weights, bias=True)
    return covariance.reshape(n, q, n, q).swapaxes(1, 2)[np.triu_indices(n, 1)].ravel()


def boltzmann(tiny):
    source = Path(__file__).parents[2] / "shared/data/alignments/RF00167.faclean"
    if is_real := source.exists() and not tiny:
        sequences = [
            x.replace("N", "-") for x in source.read_text().split("\n") if x[:1] not in ">"
        ]
    else:
        sequences = problems.rna_family(*((300, 10) if tiny else (1000, 48)))
    sequences = sorted({x[:48] for x in sequences})  # the peer takes minutes for more columns
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "family.fasta")
        path.write_text("".join(f">s{k}\n{x}\n" for k, x in enumerate(sequences)))
        # The noise of the peer's 2,000 chains makes an r of 0.9 look like about 0.84 to it.
        ours, peer = race(
            Entry("ours:boltzmann", {"path": str(path), "tol": 1 if tiny else 3}),
            Entry("with_adabmdca:boltzmann", {"path": str(path), "pearson": 0.84}, "adabmDCA"),
            repeats=0,
        )
    data = np.array([[*x] for x in sequences])[..., None] == np.array([*"-ACGU"])
    flat = data.reshape(len(data), -1).astype(np.float32)
    wanted = _correlations(data, 1 / np.sum(flat @ flat.T >= 0.8 * data.shape[1], axis=1))
    reached = [
        np.corrcoef(wanted, _correlations(problems.potts_samples(**side.result), None))[0, 1]
        for side in filter(None, (ours, peer))
    ]
    assert reached[0] >= 0.9
    assert reached[-1] >= 0.8
    family = f"{'RNA family RF00167, ' * is_real}{len(data):,} sequences × {data.shape[1]} sites"
    task = f"Boltzmann learning, {family}, reaching r = {reached[0]:.3f}"
    name = f"adabmDCA, reaching r = {reached[1]:.3f}" if peer else "adabmDCA"
    yield Row(task, ours, name, peer, peer and peer.cold / ours.cold, "× as fast", "≥ 2")


def elasso(tiny):
    path, count = Path(__file__).parents[2] / "shared/data/tables/adhd.csv", 20 if tiny else 1000
    if tiny or not path.exists():
        data = problems.samples(**problems.dense(4 if tiny else 18, 1.0), count=360) > 0
    else:
        data = np.loadtxt(path, delimiter=",", skiprows=1)[:, 1:]
    table = {"data": data.astype(np.int8), "count": count}
    ours, peer = race(
        Entry("ours:bootstrap", table), Entry("with_glmnet:bootstrap", table, "glmnet"), repeats=1
    )
    for name, tol in [("couplings", 0.0025), ("mean", 1 / count**0.5)] if peer else ():
        assert np.abs(ours.result[name] - peer.result[name]).max() < tol
    task = "{:,} bootstrap refits by `elasso`, {} rows × {} columns".format(count, *data.shape)
    yield speed_up(task, ours, "glmnet", peer, "≥ 6")


CASES = [pseudolikelihood, kinetic, elasso, command, contacts, boltzmann]
