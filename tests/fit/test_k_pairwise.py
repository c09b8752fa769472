"""K-pairwise models and their fits, against a sum over all states."""

import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest
from oracles import close, random_model
from scipy.special import entr, logsumexp

import plefka as pf
from plefka._support import progress

KEY, N = jax.random.key(0), 6
STATES = np.array([*itertools.product([-1.0, 1.0], repeat=N)])
COUNTS = (STATES > 0).sum(axis=1)
PAIRS = random_model(0, N, 0.8, 0.3)
MODEL = pf.KPairwise(PAIRS.couplings, PAIRS.fields, [2.5, -0.5, 0, 0.7, -0.4, 0, 1], 0.3)


def log_weights(model):
    w, h, v = (np.asarray(x, float) for x in (model.couplings, model.fields, model.potential))
    return np.sum(STATES @ w * STATES, axis=1) / 2 + STATES @ h + v[COUNTS] + float(model.offset)


def chances(model):
    return np.exp(log_weights(model) - logsumexp(log_weights(model)))


def draw(seed, count, p=None):
    return STATES[np.random.default_rng(seed).choice(2**N, count, p=P if p is None else p)]


def numbers(rows):
    return (np.asarray(rows) > 0) @ 2 ** np.arange(N)[::-1]


def features(p):
    return np.r_[p @ STATES, (STATES.T * p @ STATES).ravel(), np.bincount(COUNTS, p)]


P, LOG_Z = chances(MODEL), logsumexp(log_weights(MODEL))
DATA = draw(0, 5000)


@pytest.fixture(scope="module")
def fit_and_progress():
    heard = []
    with progress.listening(heard.append):
        found = pf.fit(DATA, "k-pairwise")
        jax.effects_barrier()
    return found, heard


@pytest.fixture
def found(fit_and_progress):
    return fit_and_progress[0]


def test_log_weights_and_exact_sums():
    close(MODEL.log_weight(STATES), log_weights(MODEL), 1e-12)
    exact = pf.solve(MODEL, pf.Exact())
    close((exact.log_z, exact.means), (LOG_Z, P @ STATES), 1e-10)


@pytest.mark.parametrize(
    ("potential", "words"),
    [(np.zeros(N), "Pass 7 numbers"), (np.full(N + 1, -np.inf), "potential")],
)
def test_a_bad_potential_is_refused(potential, words):
    with pytest.raises(ValueError, match=words):
        pf.KPairwise(PAIRS.couplings, potential=potential)


@pytest.mark.slow
def test_weiss_averages_the_potential_over_independent_spins_and_tap_says_what_to_use():
    weiss = pf.solve(MODEL, pf.Weiss())
    q = np.prod((1 + STATES * np.asarray(weiss.means)) / 2, axis=1)
    assert weiss.converged
    close(weiss.log_z, q @ log_weights(MODEL) + entr(q).sum(), 1e-9)
    with pytest.raises(ValueError, match="Use Weiss, Exact"):
        pf.solve(MODEL)


@pytest.mark.slow
def test_samples_have_the_chance_of_each_state():
    frequencies = np.bincount(numbers(pf.sample(MODEL, KEY, 40_000)), minlength=2**N) / 40_000
    close(frequencies, P, 5 * np.sqrt(P.max() / 40_000))


@pytest.mark.slow
def test_infer_and_sampled_thermodynamics():
    answer = pf.infer(MODEL, exact=False, tol=0.003, budget=300)
    assert answer.doubt is None
    assert answer.log_z_bounds[0] <= LOG_Z <= answer.log_z_bounds[1]
    close((answer.log_z, answer.means), (LOG_Z, P @ STATES), 0.04)
    logs = log_weights(MODEL) / np.array([[1.0], [2.0]])
    energies = -np.exp(logs - logsumexp(logs, axis=1, keepdims=True)) @ log_weights(MODEL)
    close(pf.thermodynamics(MODEL, [1.0, 2.0], key=KEY).energy, energies, 0.08)


@pytest.mark.slow
def test_a_fit_matches_the_means_the_pairs_and_the_counts(found):
    error = features(chances(found.model)) - features(np.bincount(numbers(DATA)) / len(DATA))
    assert found.converged
    assert isinstance(found.model, pf.KPairwise)
    assert np.sqrt(np.mean(error**2)) < 1 / len(DATA) ** 0.5
    # The potential keeps no part that the fields or the couplings could have.
    activity = np.bincount((DATA > 0).sum(axis=1)) / len(DATA)
    close(np.polyfit(np.arange(N + 1), found.model.potential, 2, w=activity**0.5), 0 * P[:3], 1e-6)


@pytest.mark.slow
def test_counts_beyond_the_datas_get_almost_no_chance():
    p = np.where((COUNTS > 0) & (COUNTS < 5), P, 0)
    p /= p.sum()
    fitted = chances(pf.fit(draw(0, 5000, p), "k-pairwise").model)
    assert fitted[p == 0].sum() < 1 / 5000
    close(np.bincount(COUNTS, fitted), np.bincount(COUNTS, p), 0.03)


@pytest.mark.slow
def test_the_report_is_exact_and_points_from_a_pairwise_fit_to_this_method(found):
    fresh, p = draw(1, 5000), chances(found.model)
    report, score = pf.assess(found, fresh), np.log(p[numbers(fresh)]).mean()
    close((report.held_out, report.log_likelihood), (score, score), 1e-9)
    close((report.entropy, report.model_activity), (entr(p).sum(), np.bincount(COUNTS, p)), 1e-9)
    own, pairwise = pf.assess(found, DATA), pf.assess(pf.fit(DATA, "exact"), DATA)
    assert own.warnings == ()
    # Akaike's estimate, for 21 fields and couplings and 4 free entries of the potential.
    scores = [pf.assess(found, DATA, key=jax.random.key(k)).held_out for k in range(3)]
    close(np.array(scores), own.log_likelihood - 25 / len(DATA), 0.01)
    assert own.held_out > pairwise.held_out + 0.05
    assert any("k-pairwise" in warning for warning in pairwise.warnings)


@pytest.mark.slow
def test_rows_with_gaps_are_fitted_and_scored_by_their_observed_cells():
    rows = np.where(np.random.default_rng(0).random(DATA.shape) < 0.2, np.nan, DATA)
    fitted = pf.fit(rows, "k-pairwise")
    p, some = chances(fitted.model), rows[:200]
    close(np.bincount(COUNTS, p), np.bincount(COUNTS, P), 0.03)
    agrees = ~(some[:, None] == -STATES[None]).any(axis=2)
    close(pf.assess(fitted, some).held_out, np.log(agrees @ p).mean(), 1e-9)


@pytest.mark.slow
def test_a_large_model_is_scored_with_its_potential():
    rng, n = np.random.default_rng(0), 26
    model = pf.KPairwise(np.zeros((n, n)), rng.normal(0, 0.1, n), rng.normal(0, 0.5, n + 1))
    rows = np.asarray(pf.sample(model, KEY, 300))
    other = pf.fit(-rows, "independent")
    report = pf.assess(dataclasses.replace(other, model=model), rows)
    flipped = rows[:, None] * (1 - 2 * np.eye(n))[None]
    gains = np.asarray(model.log_weight(flipped)) - np.asarray(model.log_weight(rows))[:, None]
    close(report.held_out, -np.logaddexp(0, gains).sum(axis=1).mean(), 1e-9)
    sums = np.polynomial.polynomial.polyfromroots(-np.exp(-2 * np.asarray(model.fields)))
    log_z = np.log(sums @ np.exp(model.potential)) + model.fields.sum()
    wanted = model.log_weight(rows).mean() - log_z
    assert abs(report.log_likelihood - wanted) < 4 * report.log_likelihood_error < 0.1


@pytest.mark.slow
def test_the_command_writes_the_model_its_edges_and_its_figure(command, tmp_path):
    np.savetxt(tmp_path / "rows.csv", DATA, "%d", ",")
    out, edges, plot = (tmp_path / name for name in ("model", "edges.csv", "fit.png"))
    options = ("--out", out, "--edges", edges, "--plot", plot, "--json")
    done = command("fit", tmp_path / "rows.csv", "--method", "k-pairwise", *options)
    close(np.array(json.loads(done.out)["potential"]), pf.io.load(out).potential, 0)
    assert len(edges.read_text().splitlines()) == 1 + N * (N - 1) // 2
    assert plot.stat().st_size > 10_000
    assert (command("sample", out).code, command("infer", out).code) == (0, 0)


def test_moments_are_refused():
    with pytest.raises(ValueError, match="needs samples"):
        pf.fit(pf.Moments(np.zeros(2), np.eye(2)), "k-pairwise")


@pytest.mark.slow
def test_a_fit_tells_its_step_its_target_and_the_time_left(fit_and_progress):
    heard = fit_and_progress[1]
    assert heard[0].startswith("Monte Carlo step 1: ")
    assert all("(target: 1)" in line for line in heard)
    assert any(line.endswith(" left") for line in heard)


def test_the_time_left_continues_a_steady_fall():
    halving = [(3.0 * step, 2.0**-step) for step in range(8)]
    assert progress.seconds_left(halving, 2.0**-12) == pytest.approx(15)
    assert progress.seconds_left([(time, 1.0) for time, _ in halving], 0.5) == np.inf
