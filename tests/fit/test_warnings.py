"""The library warns as the command does, and the command's report agrees with itself."""

import json
import re

import jax
import numpy as np
import pytest
from oracles import Enumerated, close, random_model

import plefka as pf

TRUTH = Enumerated(random_model(0, 8, 1.5))
DATA = TRUTH.draw(0, 300)


@pytest.fixture
def table(tmp_path):
    np.savetxt(tmp_path / "rows.csv", DATA, "%d", ",")
    return tmp_path / "rows.csv"


@pytest.mark.parametrize("method", ["nmf", pytest.param("elasso", marks=pytest.mark.slow)])
def test_a_named_fit_has_the_warnings_of_the_command(command, table, tmp_path, method):
    rng = np.random.default_rng(0)
    symptoms = 1.5 * rng.normal(size=(300, 1)) + rng.normal(size=(300, 16)) > 1
    np.savetxt(table, symptoms, "%d", ",")
    found = pf.fit(symptoms, method)
    printed = json.loads(command("fit", table, "--method", method, "--json").out)["warnings"]
    assert found.warnings[0].startswith("The model does not reproduce the data")
    assert list(found.warnings) == [x for x in printed if "held-out" not in x and "match" not in x]
    pf.io.save(tmp_path / "fit", found)
    assert pf.io.load_fit(tmp_path / "fit").warnings == found.warnings


def test_a_good_fit_has_no_warning_and_one_of_few_rows_says_so():
    assert pf.fit(Enumerated(random_model(0, 8, 0.5)).draw(0, 300), "exact").warnings == ()
    warnings = " ".join(pf.fit(DATA[:20], "exact", l2=0.1).warnings)
    assert "Too few rows: 20 for 8 spins" in warnings
    assert "never seen together" in warnings


@pytest.mark.slow
def test_a_report_has_one_score_for_no_couplings_and_labels_a_penalised_model(command, table):
    printed = command("fit", table, "--seed", 3).out
    scores = re.findall(r"(?:no couplings: |(?=\S+ for the independent))(-[\d.]+)", printed)
    assert (len(scores), len(set(scores))) == (2, 1)
    assert re.search(
        "Entropy of the penalised model.*with no penalty the multi-information would be at least",
        printed,
    )


def test_the_bound_on_the_multi_information_is_tight_without_a_penalty():
    free, penalised = (pf.assess(pf.fit(DATA, "exact", l2=x), DATA) for x in (1e-9, 0.1))
    close(free.multi_information_bound, free.multi_information, 1e-5)
    assert penalised.multi_information < penalised.multi_information_bound < free.multi_information


@pytest.mark.slow
def test_a_fit_of_moments_or_a_traced_one_tells_its_own_rows_from_others():
    moments, other = pf.Moments(DATA.mean(axis=0), np.cov(DATA.T, ddof=0)), TRUTH.draw(1, 300)
    own = pf.assess(pf.fit(DATA, "nmf"), DATA).held_out
    for found in pf.fit(moments, "nmf"), jax.jit(lambda rows: pf.fit(rows, "nmf"))(DATA):
        close(pf.assess(found, DATA).held_out, own, 1e-8)
        close(pf.assess(found, other).held_out, Enumerated(found.model).score(other), 1e-8)
