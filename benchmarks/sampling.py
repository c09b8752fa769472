"""Cases that time the heat bath, and learning with hidden units."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import problems
from harness import Entry, race, race_commands
from report import Row, cost, speed_up


def _check_samples(graph, *sides):
    """Each side's mean log-weight must agree with ours, and its means with belief propagation's."""
    weights = []
    for side in filter(None, sides):
        spins = np.float64(side.result["spins"])
        pairs = spins[:, graph["edges"]].prod(axis=2) @ graph["couplings"]
        weights.append(pairs + spins @ graph["fields"])
        error = (spins.mean(axis=0) - problems.beliefs(**graph)) * len(spins) ** 0.5
        assert np.sqrt(np.mean(error**2)) < 1.5
    error = sum(x.var() / len(x) for x in weights) ** 0.5
    assert abs(weights[0].mean() - weights[-1].mean()) < 5 * error


def heat_bath(tiny):
    n, side, sweeps = (20, 5, 50) if tiny else (100, 50, 1000)
    dense, grid = problems.dense(n), problems.grid(side)
    cases = [
        (f"dense, n = {n}", dense, problems.as_edges(**dense), 256, "dwave-samplers", "≥ 4"),
        (f"{side} × {side} lattice", grid, grid, 32, "thrml", "≥ 2"),
    ]
    for name, model, graph, chains, peer, goal in cases:
        size = {"chains": chains, "sweeps": sweeps}
        ours, theirs, floor = race(
            Entry("ours:heat_bath", model | size),
            Entry(f"with_{peer.split('-')[0]}:heat_bath", graph | size, peer),
            Entry("floors:local_fields", model | size),
            repeats=1 if tiny else 7,
        )
        _check_samples(graph, ours, theirs)
        rate = chains * sweeps * len(model["fields"]) / ours.warm / 1e6
        task = f"Heat bath, {name}, {chains} chains"
        yield speed_up(f"{task} ({rate:.0f} million updates per second)", ours, peer, theirs, goal)
        yield cost(task, ours, "the local fields alone", floor)
    if not tiny:
        larger = problems.grid(round(side * 10**0.5)) | size
        large, small = race(*(Entry("ours:heat_bath", x) for x in (larger, grid | size)), repeats=3)
        yield cost(
            "Heat bath, lattice with ten times as many spins", large, f"{side} × {side}", small
        )


def many_heat_baths(tiny):
    count, n = (3, 10) if tiny else (32, 100)
    job = problems.many_dense(count, n) | {"chains": 64}
    entries = (Entry("ours:many_heat_baths", job | {"width": width}) for width in (count, 0))
    batch, loop = race(*entries, repeats=1 if tiny else 5)
    assert np.mean(batch.result["values"] == loop.result["values"]) > 0.999
    task = f"Heat bath under `vmap`, {count} dense models, n = {n}, 64 chains each"
    yield cost(task, batch, "one model after another", loop)


def symmetry(tiny):
    size = {"experiments": 4, "cycles": 5} if tiny else {"experiments": 100, "cycles": 500}
    entries = (Entry(f"symmetry:{name}", size) for name in ("ours", "plain"))
    ours, plain = race(*entries, repeats=1 if tiny else 7)
    fractions = [side.result["completed"][:, -100:].mean() for side in (ours, plain)]
    assert abs(fractions[0] - fractions[1]) < 0.1
    task = f"{size['experiments']} learning experiments on the line symmetry task"
    yield speed_up(task, ours, "a hand-written loop under `vmap`", plain, "≥ 6")


def restricted(tiny):
    rows, visible, hidden = (2000, 20, 5) if tiny else (10_000, 784, 500)
    rng = np.random.default_rng(0)
    prototypes = rng.random((10, visible)) < 0.2
    data = prototypes[rng.integers(10, size=rows)] ^ (rng.random((rows, visible)) < 0.05)
    job = {"data": data, "hidden": hidden, "batch": 100}
    tap, pcd, peer, floor = race(
        Entry("ours:rbm_epoch", job | {"estimator": "tap"}),
        Entry("ours:rbm_epoch", job | {"estimator": "pcd"}),
        Entry("with_sklearn:rbm_epoch", job, "scikit-learn"),
        Entry("floors:rbm_products", job),
        repeats=1 if tiny else 5,
    )
    assert all(np.isfinite(side.result["weights"]).all() for side in (tap, pcd, peer))
    task = f"One epoch of an RBM, {visible} visible × {hidden} hidden units, {rows:,} rows"
    yield speed_up(f"{task}, by TAP", tap, "scikit-learn's PCD", peer)
    yield cost(f"{task}, by TAP", tap, "the matrix products alone", floor)
    yield speed_up(f"{task}, by PCD", pcd, "scikit-learn's PCD", peer)


def papers(tiny):
    if not tiny:
        with tempfile.TemporaryDirectory() as folder:
            command = [Path(sys.executable).with_name("plefka"), "reproduce", "--out", folder]
            (found,) = race_commands(command, repeats=0)
        yield Row("`plefka reproduce`", found, "", None, found.cold, " s", "≤ 120")


CASES = [heat_bath, many_heat_baths, symmetry, restricted, papers]
