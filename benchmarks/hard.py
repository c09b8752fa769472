"""Cases: exact sums, on the public models in ../shared, or on a grid if those are absent."""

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
            yield speed_up(f"Exact log Z and marginals, {path.stem}", ours, "pyGMs", peer, "≥ 5")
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
    return Row("As a command, with the best state", ours, "pyGMs", peer, ratio, "× as fast", "≥ 1")


CASES = [elimination]
