"""Cases that time exact sums and cuts, on the models in ../shared or else on generated ones."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import problems
from harness import Entry, race, race_commands
from peers import interpreter
from report import Row, speed_up

FOLDER = Path(__file__).parents[2] / "shared/data/models"


def _write_grid(path, side):
    edges, couplings, fields = problems.grid(side).values()
    scopes = [f"1 {i}" for i in range(side**2)] + [f"2 {i} {j}" for i, j in edges]
    tables = [*np.exp(np.outer(fields, [-1, 1])), *np.exp(np.outer(3 * couplings, [1, -1, -1, 1]))]
    lines = [f"{len(x)} {' '.join(map(str, x))}" for x in tables]
    head = ["MARKOV", str(side**2), "2 " * side**2, str(len(scopes))]
    path.write_text("\n".join([*head, *scopes, *lines, ""]))
    return path


def elimination(tiny):
    with tempfile.TemporaryDirectory() as folder:
        paths = [FOLDER / f"{name}.uai" for name in ("DBN_14", "Grids_13", "Segmentation_14")]
        if tiny or not FOLDER.exists():
            side = 6 if tiny else 14
            paths = [_write_grid(Path(folder, f"a grid of {side} × {side}.uai"), side)]
        for path in paths:
            ours, peer = race(
                Entry("ours:exact", {"path": str(path)}),
                Entry("with_pygms:exact", {"path": str(path)}, "pyGMs"),
                repeats=1 if tiny else 3,
            )
            for name in ("log_z", "marginals") if peer else ():
                assert np.abs(ours.result[name] - peer.result[name]).max() < 1e-9
            yield speed_up(
                f"Exact log Z and marginals, UAI model {path.stem}", ours, "pyGMs", peer, "≥ 5"
            )
            if path.stem != "Segmentation_14":
                yield _as_commands(path, ours.result["log_z"], 1 - tiny)


def _as_commands(path, log_z, repeats):
    python, script = interpreter("pyGMs"), Path(__file__).parent / "contenders/with_pygms.py"
    ours, peer = race_commands(
        [Path(sys.executable).with_name("plefka"), "infer", path, "--json"],
        python and [python, script, path],
        repeats=repeats,
    )
    assert abs(json.loads(ours.result["out"])["log_z"] - log_z) < 1e-9
    ratio = peer and (peer.cold + (peer.warm or 0)) / (ours.cold + (ours.warm or 0))
    task = f"`plefka infer` as a whole process, {path.stem}, with the most probable state"
    return Row(task, ours, "pyGMs", peer, ratio, "× as fast", "≥ 1")


def max_cut(tiny):
    if tiny or not FOLDER.exists():
        n = 60 if tiny else 800
        name, edges = (
            f"a random graph of {n} nodes",
            problems.random_graph(n, 0.2 if tiny else 0.06),
        )
    else:
        name, edges = "G1", np.loadtxt(FOLDER / "G1.txt", int, skiprows=1)[:, :2] - 1

    def mean_cut(side):
        return np.not_equal(*side.result["spins"].T[edges.T]).sum(axis=0).mean()

    job = {"edges": edges, "runs": 2 if tiny else 8}
    for sweeps in [100] if tiny else [200, 1000]:
        (ours,) = race(Entry("ours:max_cut", job | {"sweeps": sweeps}), repeats=1)
        seconds = ours.result["cpu_seconds"] / job["runs"]
        # The peer gets that much time, at its default length of a restart and at a longer one.
        settings = [job | {"seconds": seconds, "sweeps": x} for x in (1000, 10 * sweeps + 1000)]
        peers = race(
            *(Entry("with_dwave:max_cut", x, "dwave-samplers") for x in settings), repeats=0
        )
        peer = max(peers, key=mean_cut) if all(peers) else None
        lead = peer and mean_cut(ours) - mean_cut(peer)
        assert mean_cut(ours) > (0.99 * mean_cut(peer) if peer else 0.55 * len(edges))
        task = f"Max-cut of {name} in {seconds:.2f} CPU seconds per seed"
        task += f" (mean cut {mean_cut(ours):,.1f})"
        yield Row(task, ours, "dwave-samplers", peer, lead, " more edges", "≥ 0")


CASES = [elimination, max_cut]
