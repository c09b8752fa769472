import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread
from oracles import Enumerated, close, random_model

import plefka as pf

DATA = Enumerated(random_model(0, 4, 1.0)).draw(0, 400)
FRAME = pd.DataFrame((DATA > 0).astype(int), columns=["=a", "[b]", "$c^$", "日本"])


@pytest.fixture
def table(tmp_path):
    FRAME.to_csv(tmp_path / "table.csv", index=False)
    return tmp_path / "table.csv"


def test_json_holds_the_maximum_likelihood_model(command, table):
    found = json.loads(command("fit", table, "--method", "exact", "--json").out)
    assert (found["names"], found["n_samples"], found["method"]) == (list(FRAME), 400, "exact")
    model = Enumerated(pf.Ising(found["couplings"], found["fields"]))
    close((model.means, model.pairs), (DATA.mean(axis=0), DATA.T @ DATA / 400), 1e-10)


@pytest.mark.slow
def test_a_fit_is_reported_saved_drawn_and_sampled(command, table):
    model, edges, plot = (table.with_name(name) for name in ("m.safetensors", "e.csv", "p.png"))
    done = command(
        "fit", table, "--out", model, "--edges", edges, "--plot", plot, "--bootstrap", 20
    )
    assert done.code == 0
    for words in "Why:", "Held-out", "Coded as +1", "95% interval", *FRAME:
        assert words in done.out
    assert imread(plot).std() > 0
    assert list(pd.read_csv(edges)) == ["source", "target", "coupling", "low", "high"]
    samples = np.array(json.loads(command("sample", model, "-n", 20_000, "--json").out)["samples"])
    close(samples.T @ samples / 20_000, Enumerated(pf.io.load(model)).pairs, 0.03)
    assert command("sample", model, "-n", 2).out.splitlines()[0] == "'=a,[b],$c^$,日本"


def test_a_large_table_with_no_finite_fit_gets_a_penalty_and_a_note(command, table, monkeypatch):
    monkeypatch.setattr("plefka._fit.kinds.binary.LARGE", 0)
    arguments = ("fit", table, "--method", "pseudolikelihood", "--no-check", "--json")
    assert json.loads(command(*arguments).out)["l2"] == 0
    FRAME[FRAME["=a"] + FRAME["[b]"] < 2].to_csv(table, index=False)
    done = command(*arguments)
    assert f"Using --l2 {json.loads(done.out)['l2']:.2g}, because" in done.err
    assert json.loads(command(*arguments, "--l2", 0).out)["l2"] == 0


AWKWARD = {
    "Constant columns": FRAME.assign(**{"[b]": 1}),
    "duplicates": FRAME.assign(**{"[b]": FRAME["=a"]}),
    "--transpose": FRAME[:3],
    "400 values are missing": FRAME.mask(np.arange(400)[:, None] % 4 == np.arange(4)),
    "Too few rows: 1 ": FRAME[:1],
}


@pytest.mark.parametrize("words", AWKWARD)
def test_an_awkward_table_gives_a_finite_fit_and_says_so(command, table, words):
    AWKWARD[words].to_csv(table, index=False)
    done = command("fit", table, "--json")
    found = json.loads(done.out)
    assert done.code == 0
    assert words in done.err
    assert np.isfinite(np.array([found["fields"], *found["couplings"]], float)).all()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("fit absent.csv", "absent.csv: No such file"),
        ("fit .", "Is a directory"),
        ("fit table.csv --method best", "no method 'best'"),
        ("fit table.csv --out table.csv", "would overwrite"),
        ("fit table.csv --out nowhere/m", "folder that does not exist"),
        ("fit table.csv --plot p.doc", ".png"),
        ("fit table.csv --l1 some --out m", "'ebic'"),
        ("fit table.csv --method nmf --l2 1 --out m", "takes no --l2"),
        ("sample table.csv", "table.csv: The file is not a plefka model"),
        ("reproduce --out table.csv", "table.csv"),
    ],
)
def test_bad_input_exits_with_2_and_changes_no_file(command, table, monkeypatch, arguments, words):
    monkeypatch.chdir(table.parent)
    before = table.read_bytes()
    done = command(*arguments.split())
    assert (done.code, done.out) == (2, "")
    assert words in done.err
    assert [file.read_bytes() for file in table.parent.iterdir()] == [before]


@pytest.mark.slow
def test_the_installed_command_reuses_its_compiled_code(table):
    cache = table.with_name("cache")
    arguments = [
        Path(sys.executable).with_name("plefka"),
        "fit",
        table,
        "--method",
        "nmf",
        "--json",
    ]

    def run():
        environment = os.environ | {"PLEFKA_CACHE_DIR": str(cache)}
        done = subprocess.run(arguments, env=environment, capture_output=True, check=True)
        return json.loads(done.stdout), sorted(cache.glob("compiled/*-cache"))

    first = run()
    assert first[1]
    assert run() == first

    # A kill can leave an entry without its time of last use, which must not stop later writes.
    for entry in first[1]:
        entry.unlink()
    (cache / "compiled" / "killed-cache").write_bytes(b"half an entry")
    assert run() == first
