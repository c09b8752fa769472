"""Known answers on public data, which is not distributed with the project."""

import json

import jax
import numpy as np
import pytest
from oracles import log_pseudolikelihood

import plefka as pf

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("method", "expected"),
    [("exact", -3.27846), ("independent", -5.83852), ("nmf", -4.21304), ("tap", -3.90269)],
)
def test_supreme_court_votes(command, shared, method, expected):
    done = command("fit", shared("data/tables/SCOTUS_n9_N895_Data.dat"), "--method", method)
    assert f"Training log-likelihood: {expected}" in done.out


def test_supreme_court_votes_with_no_options(command, shared):
    done = command("fit", shared("data/tables/SCOTUS_n9_N895_Data.dat"), "--json")
    assert json.loads(done.out)["log_likelihood"] >= -3.30


@pytest.mark.parametrize(
    ("name", "shape", "missing"),
    [("house-votes-84.data", (435, 17), 392), ("adhd.csv", (355, 19), 0)],
)
def test_tables_fit_as_they_are(command, shared, name, shape, missing):
    found = json.loads(command("fit", shared(f"data/tables/{name}"), "--json").out)
    assert (found["n_samples"], len(found["names"]), found["n_missing"]) == (*shape, missing)
    assert found["held_out"] > found["held_out_independent"] + 1


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tables/wenchuan.csv", ["'intrusion'", "--threshold"]),
        ("neural/hippocampus.mat", ["--transpose"]),
    ],
)
def test_files_that_need_an_option_name_it(command, shared, name, words):
    done = command("fit", shared(f"data/{name}"))
    assert done.code == 2
    assert all(word in done.err for word in words)


def test_a_matlab_7_3_file_is_oriented_as_in_matlab(shared):
    table = pf.io.read_table(shared("data/neural/maxent_example15.mat"), transpose=True)
    assert table.spins.shape == (40_000, 15)


@pytest.mark.optimised
def test_retina_with_no_options_generates_its_activity_and_predicts_the_last_fifth(shared):
    spins = pf.io.read_table(shared("data/neural/retina50.mat")).spins
    split = int(0.8 * len(spins))
    with jax.enable_x64(False):
        model = pf.fit(spins[:split]).model
        drawn = np.asarray(pf.sample(model, jax.random.key(1), 50_000))
    assert (drawn > 0).mean() == pytest.approx((spins[:split] > 0).mean(), rel=0.05)
    alone, later = pf.fit(spins[:split], "independent").model, spins[split:].astype(np.float64)
    assert log_pseudolikelihood(model, later) > log_pseudolikelihood(alone, later) + 1
