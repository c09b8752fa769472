"""Fits judged by what they generate."""

import dataclasses
import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from graphs import curie_weiss
from oracles import Enumerated, close, random_model
from scipy.special import comb, entr

import plefka as pf

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)


def magnet_rows(seed, count, n=36, coupling=2.0, field=0.01):
    """Exact rows, and the chance of each count of spins at +1."""
    rng, up = np.random.default_rng(seed), np.arange(n + 1)
    p = comb(n, up) * np.exp(coupling / n * (2 * up - n) ** 2 / 2 + field * (2 * up - n))
    counts = rng.choice(up, count, p=p / p.sum())
    return rng.permuted(np.where(np.arange(n) < counts[:, None], 1.0, -1), axis=1), p / p.sum()


def bursts(seed, rows, n):
    rng = np.random.default_rng(seed)
    return rng.random((rows, n)) < rng.choice([0.25, 0.02], (rows, 1), p=[0.1, 0.9])


@pytest.mark.optimised
def test_monte_carlo_weighs_both_modes_of_a_magnet():
    data = magnet_rows(0, 5000)[0]
    found = pf.fit(data, "monte-carlo")
    drawn = pf.parallel_tempering(found.model, KEY, 100_000)
    assert found.converged
    assert abs(drawn.means.mean() - data.mean()) < 3 * data.mean(axis=1).std() / 5000**0.5


def test_auto_leaves_a_runaway_phase_for_maximum_likelihood():
    data = bursts(0, 4000, 22)
    found = pf.fit(data)
    rate = (1 + pf.solve(found.model, pf.Exact()).means.mean()) / 2
    assert (found.method, found.warnings) == ("monte-carlo", ())
    assert "Pseudolikelihood had the highest" in found.reason
    close(rate / data.mean(), 1, 0.1)


def test_a_model_that_fails_says_so_first_and_again_when_it_is_sampled(command, tmp_path):
    np.savetxt(tmp_path / "rows.csv", bursts(0, 4000, 22), "%d", ",")
    options = ("--method", "pseudolikelihood", "--out", tmp_path / "model")
    for done in command("fit", tmp_path / "rows.csv", *options), command("sample", options[-1]):
        assert done.err.split("Warning: ")[1].startswith("The model does not reproduce the data")
    with pytest.warns(UserWarning, match="does not reproduce"):
        assert pf.fit(bursts(0, 4000, 22), l1=1e-4).warnings


def test_a_potts_model_that_samples_nonsense_is_found_out(command, tmp_path):
    rng = np.random.default_rng(0)
    rows = np.where(bursts(0, 3000, 25), rng.integers(1, 4, (3000, 25)), 0)
    np.savetxt(tmp_path / "rows.csv", rows, "%d", ",")
    done = command("fit", tmp_path / "rows.csv", "--categorical", "--method", "nmf")
    assert "does not reproduce the data" in done.err


@pytest.mark.optimised
def test_the_path_of_penalties_runs_to_strong_ones():
    rng = np.random.default_rng(0)
    data = rng.random((200, 130)) < rng.choice([0.6, 0.4], (200, 1))
    found = pf.fit(data)
    assert found.method == "pseudolikelihood"
    assert found.l2 > 1024 / 200


def test_other_rows_are_scored_in_the_fits_own_coding():
    truth = Enumerated(random_model(0, 6, 1.0))
    train, test = truth.draw(0, 500), truth.draw(1, 300)
    test[:, 2] = -1
    frames = [
        pd.DataFrame(np.where(x > 0, "yes", "no"), columns=[*"abcdef"]) for x in (train, test)
    ]
    found = pf.fit(frames[0], "exact")
    report, model = pf.assess(found, frames[1][[*"fedcba"]]), Enumerated(found.model)
    close((report.held_out, report.log_likelihood), (model.score(test),) * 2, 1e-10)
    close(report.entropy, entr(model.p).sum(), 1e-10)
    alone = entr((1 + np.outer(model.means, [-1, 1])) / 2).sum()
    close(report.multi_information, alone - report.entropy, 1e-10)
    close(report.model_activity, np.bincount((model.states > 0).sum(axis=1), model.p), 1e-12)
    close(report.data_activity, np.bincount((test > 0).sum(axis=1), minlength=7) / 300, 1e-12)
    assert report.triplets.tolist() == [*map(list, itertools.combinations(range(6), 3))]
    third = (model.states - model.means)[:, report.triplets].prod(axis=2)
    close(report.model_triplets, model.p @ third, 1e-12)
    third = (test - test.mean(axis=0))[:, report.triplets].prod(axis=2)
    close(report.data_triplets, third.mean(axis=0), 1e-6)


@pytest.mark.optimised
def test_a_large_model_has_its_likelihood_and_activity_with_an_error():
    data, p = magnet_rows(0, 1000)
    truth = pf.Ising(2 / 36 * (1 - np.eye(36)), np.full(36, 0.01))
    fitted = pf.fit(magnet_rows(1, 1000)[0], "tap")
    report = pf.assess(dataclasses.replace(fitted, model=truth), data)
    wanted = truth.log_weight(data).mean() - curie_weiss(36, 2 / 36, 0.01)[0]
    assert abs(report.log_likelihood - wanted) < 4 * report.log_likelihood_error < 0.1
    close(report.model_activity, p, 0.02)
    close(report.entropy, entr(p).sum() + p @ np.log(comb(36, np.arange(37))), 0.1)


def test_a_fits_own_rows_are_known_in_any_coding_and_shuffled_ones_are_not():
    truth = Enumerated(random_model(0, 6, 1.0))
    spins, other = truth.draw(0, 500), truth.draw(1, 500)
    odd = (spins * 0.1 + 0.2).astype(np.float32)
    found = pf.fit(spins > 0, "exact")
    own, model = pf.assess(found, spins > 0).held_out, Enumerated(found.model)
    close([pf.assess(found, x).held_out for x in (spins, np.float64(odd))], [own] * 2, 1e-9)
    for rows in other, np.random.default_rng(0).permuted(spins, axis=0):
        close(pf.assess(found, rows).held_out, model.score(rows), 1e-10)
