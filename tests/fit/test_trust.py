import jax
import numpy as np
import pytest
from oracles import Enumerated, close, log_pseudolikelihood, random_model
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

import plefka as pf
from plefka.sklearn import IsingEstimator

MODEL = random_model(0, 8, 1.5)
TRUTH = Enumerated(MODEL)
DATA = TRUTH.draw(0, 3000)


def test_auto_is_close_to_the_truth_where_closed_forms_are_not():
    found = pf.fit(DATA)
    assert found.method == "exact"
    assert "cross-validation" in found.reason
    assert TRUTH.divergence(found.model) < 36 / 3000 < TRUTH.divergence(pf.fit(DATA, "tap").model)
    close(pf.fit(DATA).model, found.model, 0)


def test_auto_finds_next_to_nothing_in_noise():
    noise = np.random.default_rng(0).integers(0, 2, (100, 8))
    assert np.abs(pf.fit(noise).model.couplings).max() < 0.05
    assert np.abs(pf.fit(noise, "exact").model.couplings).max() > 0.15


def test_auto_follows_its_rule_on_moments_and_cannot_be_traced():
    close(pf.fit(TRUTH.moments()).model, MODEL, 1e-8)
    with pytest.raises(ValueError, match=r"cannot be traced.*Name a method"):
        jax.jit(pf.fit)(DATA)


def test_a_report_agrees_with_enumeration():
    found = pf.fit(DATA, "exact", l2=1e-4)
    report, model = pf.assess(found, DATA), Enumerated(found.model)
    close(report.log_likelihood, model.score(DATA), 1e-10)
    close(report.model_covariance, model.covariance, 1e-10)
    close(report.data_covariance, np.cov(DATA.T, ddof=0), 1e-10)
    # By Akaike, the score in sample is too high by about the parameters over the rows. Half of
    # that is the loss on new rows, which is a quarter more for a fit of four fifths.
    assert report.log_likelihood - report.held_out == pytest.approx(1.125 * 36 / 3000, rel=0.35)
    assert report.held_out > report.held_out_independent + 1
    assert report.warnings == ()


def test_a_report_says_when_data_is_too_strongly_coupled():
    warnings = " ".join(pf.assess(pf.fit(DATA, "nmf"), DATA).warnings)
    assert "too strongly coupled for naive mean field" in warnings


def test_a_report_says_when_rows_are_few_and_pairs_unseen():
    warnings = " ".join(pf.assess(pf.fit(DATA[:20]), DATA[:20]).warnings)
    assert "Too few rows: 20 for 8 spins" in warnings
    assert "never seen together" in warnings


@pytest.mark.slow
def test_a_large_model_is_fitted_by_pseudolikelihood_and_checked_by_sampling():
    blocks = [Enumerated(random_model(seed, 10, 1.5)).draw(seed, 4000) for seed in range(3)]
    data = np.hstack(blocks).astype(np.float32)
    found = pf.fit(data)
    report = pf.assess(found, data)
    assert (found.method, report.moments_by) == ("pseudolikelihood", "sampling")
    assert 0.1 < log_pseudolikelihood(found.model, data) - report.held_out < 0.3
    assert report.covariance_error < 1.5 * report.covariance_noise


def test_bootstrap_intervals_have_the_width_of_the_fisher_information():
    truth = Enumerated(random_model(0, 5, 0.5))
    data, (i, j) = truth.draw(0, 3000), np.triu_indices(5, 1)
    features = np.c_[truth.states[:, i] * truth.states[:, j], truth.states]
    errors = np.diag(np.linalg.inv(np.cov(features.T, aweights=truth.p, ddof=0)) / 3000) ** 0.5
    intervals = pf.bootstrap(pf.fit(data, "exact"), data, n_resamples=1000)
    low, high = np.c_[intervals.couplings[:, i, j], intervals.fields]
    np.testing.assert_allclose(high - low, 2 * 1.96 * errors, rtol=0.1)


@pytest.mark.parametrize("method", ["tap", "pseudolikelihood"])
def test_bootstrap_survives_a_column_that_turns_constant(method):
    data = np.c_[Enumerated(random_model(0, 4)).draw(0, 100) > 0, np.arange(100) == 0]
    intervals = pf.bootstrap(pf.fit(data, method, pseudocount=0.001), data, n_resamples=50)
    assert intervals.n_failed == 0
    assert np.isfinite(intervals.couplings).all()
    assert intervals.fields[1, 4] < 0


@pytest.mark.parametrize("check", [pf.bootstrap, pf.node_strength])
def test_other_rows_or_weights_than_the_fits_are_refused(check):
    weighted = pf.fit(DATA, "nmf", weights=1 + (DATA[:, 0] > 0))
    for found, data in (weighted, DATA), (pf.fit(DATA, "nmf"), DATA[:, ::-1]):
        with pytest.raises(ValueError, match="not the rows that were fitted"):
            check(found, data)


@pytest.mark.slow
def test_a_saved_rbm_is_not_assessed_or_resampled(command, tmp_path):
    table, out = tmp_path / "table.npy", tmp_path / "rbm.safetensors"
    np.save(table, DATA[:64])
    command("fit", table, "--hidden", 2, "--epochs", 1, "--no-check", "--out", out)
    for check in pf.assess, pf.bootstrap:
        with pytest.raises(ValueError, match=r"takes an Ising.* fit, but .* has the type RBM"):
            check(pf.io.load_fit(out), DATA[:64])


def test_the_estimator_sums_over_a_gap_and_leaves_other_rows_alone():
    estimator = IsingEstimator("exact", l2=1e-4).fit(DATA)
    log_p = Enumerated(estimator.fit_.model).log_p
    scores = estimator.score_samples([[-1] * 8, [-1] * 7 + [np.nan]])
    close(scores, np.array([log_p[0], np.logaddexp(*log_p[:2])]), 1e-10)


def test_a_grid_search_picks_the_weaker_penalty_for_ample_data():
    search = GridSearchCV(IsingEstimator("exact"), {"l2": [10.0, 1e-3]}, cv=3).fit(DATA > 0)
    assert search.best_params_ == {"l2": 1e-3}
    expected = Enumerated(search.best_estimator_.fit_.model).score(DATA[:7])
    close(search.score(DATA[:7] > 0), expected, 1e-10)


def test_the_estimator_scores_and_samples_in_the_labels_it_was_given():
    labels = np.where(DATA > 0, "yes", "no")
    estimator = clone(IsingEstimator("exact", l2=1e-4)).fit(labels)
    close(
        np.mean(estimator.sample(20_000) == "yes", axis=0),
        np.mean(DATA > 0, axis=0),
        2 / 20_000**0.5,
    )
    close(estimator.score([["no"] * 8]), Enumerated(estimator.fit_.model).log_p[0], 1e-10)
    with pytest.raises(ValueError, match="Use the same coding"):
        estimator.score([["maybe"] * 8])
