import csv
import os

import equinox as eqx
import numpy as np
import pandas as pd
import pytest
import safetensors
from oracles import Enumerated, random_family, random_model

import plefka as pf

NAMES = ["=1+1", "naïve, too", "-x"]
FRAME = pd.DataFrame(
    np.where(Enumerated(random_model(0, 3)).draw(0, 200) > 0, "y", "n"), columns=NAMES
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_model_comes_back_bit_for_bit(path, dtype):
    model = pf.Ising(
        random_model(0, 3, dtype=dtype).couplings, np.array([np.inf, 0, 1], dtype), 2.5
    )
    pf.io.save(path, model)
    assert eqx.tree_equal(pf.io.load(path), model)
    with safetensors.safe_open(path, "numpy") as file:
        np.testing.assert_array_equal(file.get_tensor("couplings"), model.couplings)
    with pytest.raises(ValueError, match="without a fit"):
        pf.io.load_fit(path)


@pytest.mark.parametrize("family", ["rbm", "potts", "triplets"])
def test_every_family_comes_back_bit_for_bit(path, family):
    model = random_family(family, 0, 1.0)
    pf.io.save(path, model)
    assert eqx.tree_equal(pf.io.load(path), model)


def test_a_fit_comes_back_with_its_names_coding_and_settings(path):
    found = pf.fit(FRAME, "bethe", pseudocount=0.01, mask=~np.eye(3, dtype=bool)[::-1])
    pf.io.save(path, found)
    assert eqx.tree_equal(pf.io.load_fit(path), found)
    assert eqx.tree_equal(pf.io.load(path), found.model)


def test_a_file_cut_off_anywhere_or_changed_is_refused(path):
    pf.io.save(path, random_model(0, 3))
    content = path.read_bytes()
    for damaged in [content[:size] for size in range(len(content))] + [content[:-1] + b"\x55"]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"model.safetensors: .*damaged.*Copy it again"):
            pf.io.load(path)


def test_a_newer_or_foreign_file_is_refused(path):
    pf.io.save(path, random_model(0, 3))
    path.write_bytes(path.read_bytes().replace(b'"version":"1"', b'"version":"9"'))
    with pytest.raises(ValueError, match=r"format version 9.*Upgrade plefka"):
        pf.io.load(path)
    path.write_text("a,b\n0,1\n1,0\n")
    with pytest.raises(ValueError, match="not a plefka model"):
        pf.io.load(path)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*model.safetensors"):
        pf.io.save(path, random_model(0, 3))
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_edges_keep_names_as_text_and_numbers_as_numbers(tmp_path):
    found = pf.fit(FRAME, "tap")
    pf.io.write_edges(tmp_path / "edges.csv", found)
    header, *rows = csv.reader((tmp_path / "edges.csv").read_text("utf-8-sig").splitlines())
    assert header == ["source", "target", "coupling"]
    place = {"'=1+1": 0, "naïve, too": 1, "'-x": 2}
    assert len(rows) == 3
    assert all(float(w) == found.model.couplings[place[a], place[b]] for a, b, w in rows)


def test_a_graph_has_the_names_fields_and_weights():
    found = pf.fit(FRAME, "tap")
    graph = pf.io.to_networkx(found)
    assert list(graph) == NAMES
    assert graph.nodes["-x"]["field"] == found.model.fields[2]
    assert graph["=1+1"]["-x"]["weight"] == found.model.couplings[0, 2]
