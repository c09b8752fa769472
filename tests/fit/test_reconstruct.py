"""`reconstruct` with a fit, against sums over all states."""

import dataclasses
import itertools
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from oracles import close
from scipy.special import comb, softmax

import plefka as pf
from plefka._infer import gaps

LABELS = {"spins": ["no", "yes"], "ratings": [1, 2, 4], "categories": ["blue", "green", "red"]}
OPTIONS = {"spins": {}, "ratings": {"ordinal": True}, "categories": {"categorical": True}}
NAMES = list("abcde")
SAVED = Path(__file__).parents[1] / "io/format-v1"


def frame(kind, numbers):
    return pd.DataFrame(np.array([*LABELS[kind], None], object)[numbers], columns=NAMES)


@pytest.fixture(scope="module", params=LABELS)
def case(request):
    """A kind, its fit, rows with every number of gaps, and their conditional means."""
    kind, rng = request.param, np.random.default_rng(0)
    k = len(LABELS[kind])
    numbers = np.where(
        rng.random((300, 5)) < 0.6, *(rng.integers(k, size=(300, x)) for x in (1, 5))
    )
    if k > 2:
        numbers[:, 4] %= 2  # so the last column never has its last state
    fit = pf.fit(frame(kind, numbers), "pseudolikelihood", l2=0.01, **OPTIONS[kind])
    rows = np.where(np.argsort(rng.random((24, 5))) < np.c_[:24] % 6, -1, numbers[:24])
    states = np.array([*itertools.product(range(k), repeat=5)])
    states = states[states[:, 4] < 2]
    values = {"spins": np.array([-1.0, 1]), "ratings": np.array([1.0, 2, 4])}.get(kind)
    logs = np.asarray(fit.model.log_weight(states if values is None else values[states]))
    obeys = np.all((rows[:, None] < 0) | (rows[:, None] == states[None]), axis=2)
    p = softmax(np.where(obeys, logs[None], -np.inf), axis=1)
    return kind, fit, rows, np.tensordot(p, (np.eye(k) if values is None else values)[states], 1)


@pytest.mark.slow
def test_missing_cells_get_their_conditional_means(case, tmp_path):
    kind, fit, rows, wanted = case
    damaged = frame(kind, rows)
    close(pf.reconstruct(fit, damaged), wanted, 1e-11)
    close(pf.reconstruct(fit, damaged[NAMES[::-1]].assign(other=7)), wanted, 1e-11)
    close(pf.reconstruct(fit, damaged.to_numpy()), wanted, 1e-11)
    close(pf.reconstruct(fit, damaged[5:6]), wanted[5:6], 1e-11)  # whose columns are all empty
    close(pf.reconstruct(fit, damaged[:0]), wanted[:0], 0)
    close(pf.reconstruct(fit, damaged, pf.Exact()), wanted, 1e-11)
    damaged.to_csv(tmp_path / "rows.csv", index=False, na_rep="NA")
    table = pf.io.read_table(tmp_path / "rows.csv", categorical=kind != "spins")
    pf.io.save(tmp_path / "fit", fit)
    close(pf.reconstruct(pf.io.load_fit(tmp_path / "fit"), table), wanted, 1e-11)
    with pytest.raises(ValueError, match="Column 'b' holds '3', but was fitted with"):
        pf.reconstruct(fit, damaged.assign(b=3))
    with pytest.raises(ValueError, match="Pass the 5 columns that were fitted"):
        pf.reconstruct(fit, damaged[NAMES[1:]])


@pytest.mark.slow
def test_rows_with_many_gaps_are_sampled(case, monkeypatch):
    kind, fit, rows, wanted = case
    monkeypatch.setattr(gaps, "_MAX_COMPLETIONS", len(LABELS[kind]) ** 2.5)
    found = np.asarray(pf.reconstruct(fit, frame(kind, rows[:5])))
    close(found[:3], wanted[:3], 1e-11)
    close(found[rows[:5] >= 0], wanted[:5][rows[:5] >= 0], 1e-11)
    assert 1e-6 < np.abs(found - wanted[:5]).max() < 0.05


@pytest.mark.slow
def test_a_level_that_the_fit_never_saw_can_still_be_observed():
    answers = np.random.default_rng(0).integers(1, 4, (200, 2))
    answers[:, 0] = np.minimum(answers.min(axis=1), 2)
    fit = pf.fit(answers, "pseudolikelihood", ordinal=True, l2=0.1)
    values = np.arange(1, 4)
    logs = fit.model.units.log_weights[1] + 3 * fit.model.operator.couplings[0, 1] * values
    wanted = np.array([[3, softmax(logs) @ values]])
    close(pf.reconstruct(fit, [[3, np.nan]]), wanted, 1e-11)
    words = pd.CategoricalDtype(["low", "agree", "high"], ordered=True)
    close(pf.reconstruct(fit, pd.DataFrame([["high", None]], dtype=words)), wanted, 1e-11)


@pytest.mark.slow
def test_sampling_weighs_both_modes_of_a_magnet():
    fit, totals = pf.fit(np.eye(24), "independent"), np.arange(-23, 24, 2)
    fit = dataclasses.replace(fit, model=pf.Ising(0.2 * (1 - np.eye(24))))
    mean = np.average(totals / 23, weights=comb(23, np.r_[:24]) * np.exp(0.1 * (totals - 1) ** 2))
    close(pf.reconstruct(fit, [[0] + [np.nan] * 23]), np.array([[-1] + [mean] * 23]), 0.01)
    fit = dataclasses.replace(fit, model=pf.Ising(fit.model.couplings, 0.01))
    weights = comb(24, np.r_[:25]) * np.exp(0.1 * np.r_[-24:25:2] ** 2 + 0.01 * np.r_[-24:25:2])
    mean = np.average(np.r_[-24:25:2] / 24, weights=weights)
    close(pf.reconstruct(fit, [[np.nan] * 24]), np.full((1, 24), mean), 0.1)


@pytest.mark.slow
def test_couplings_beyond_pairs_are_clamped_in_place():
    model = pf.TripletIsing([(0, 1, 2)], [0.5], np.zeros((3, 3)), [0, 0, 0.2])
    found = gaps.conditional_means(model, np.array([[0, 1, -1], [1, -1, -1]]), jax.random.key(0))
    wanted = [[-1, 1, np.tanh(-0.3)], [1, np.tanh(0.5) * np.tanh(0.2), np.tanh(0.2)]]
    close(found, np.array(wanted), 1e-12)


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("kinetic", lambda fit: pf.reconstruct(fit, [[1]]), "does not take a kinetic fit"),
        ("deep", lambda fit: pf.reconstruct(fit, [[1]]), "has hidden units"),
        ("ising", lambda fit: pf.reconstruct(fit, [[1]], noise=0.1), "only to a model"),
        ("ising", lambda fit: pf.reconstruct(fit, "rows.csv"), "read_table"),
        ("ising", lambda fit: jax.jit(pf.reconstruct)(fit, np.ones((1, 3))), "cannot be traced"),
    ],
)
def test_what_cannot_be_reconstructed_is_refused(name, call, message):
    with pytest.raises(ValueError, match=message):
        call(pf.io.load_fit(SAVED / f"{name}-fit.safetensors"))


def test_gaps_in_a_short_file_are_not_taken_for_a_tick_box(case, tmp_path):
    kind, fit = case[:2]
    rows = frame(kind, np.array([[1, 1, 1, 1, 1], [1, 1, -1, 1, 1], [0, 0, -1, 0, 0]]))
    rows.to_csv(tmp_path / "new.csv", index=False)
    table = pf.io.read_table(tmp_path / "new.csv", categorical=kind != "spins")
    close(pf.reconstruct(fit, table), pf.reconstruct(fit, rows), 0)
