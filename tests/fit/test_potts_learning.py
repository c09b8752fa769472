"""Boltzmann learning of Potts models and their report, against a sum over all states."""

import dataclasses
import itertools
import json

import jax
import numpy as np
import pandas as pd
import pytest
from oracles import close, random_family
from scipy.special import log_softmax, softmax

import plefka as pf
from plefka._fit.data.inputs import as_inputs
from plefka._fit.diagnostics.correlations import compare_correlations, correlation_warnings

pytestmark = pytest.mark.slow

N, Q, ROWS = 5, 3, 4000
STATES = np.array([*itertools.product(range(Q), repeat=N)])
X = np.eye(Q)[STATES]
IS_PAIR = np.broadcast_to(np.triu(np.ones((N, N), bool), 1)[:, None, :, None], (N, Q, N, Q))


def chances(model):
    w, h = np.asarray(model.couplings, float), np.asarray(model.fields, float)
    return softmax(np.einsum("ria,iajb,rjb->r", X, w, X) / 2 + h[np.arange(N), STATES].sum(axis=1))


def statistics(p):
    """The frequencies, and the connected correlations of the pairs."""
    f = np.tensordot(p, X, 1)
    return f, np.einsum("r,ria,rjb->iajb", p, X - f[None], X - f[None])[IS_PAIR]


def distribution(rows):
    return np.bincount(rows @ Q ** np.arange(N)[::-1], minlength=Q**N) / len(rows)


def draw(seed, p):
    return STATES[np.random.default_rng(seed).choice(Q**N, ROWS, p=p)]


P = chances(random_family("potts", 0, 1.0))
DATA = draw(0, P)


def fit(rows, method="monte-carlo", **options):
    return pf.fit(rows, method, categorical=True, **options)


def assert_within_sampling_error(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        assert np.sqrt(np.mean((ours - theirs) ** 2)) < np.sqrt(2 / 9 / ROWS)


def test_a_fit_matches_the_frequencies_and_the_correlations_in_the_zero_sum_gauge():
    found = fit(DATA)
    assert found.converged
    assert_within_sampling_error(statistics(chances(found.model)), statistics(distribution(DATA)))
    close(np.abs(found.model.couplings.sum(axis=3)).max(), 0, 1e-6)


def test_a_fit_keeps_to_its_penalty_its_pseudocount_and_its_mask():
    mask = np.abs(np.subtract.outer(range(N), range(N))) < 3
    model = fit(DATA, l2=0.05, pseudocount=0.2, mask=mask).model
    frequencies, correlations = statistics(chances(model))
    wanted = statistics(0.8 * distribution(DATA) + 0.2 / Q**N)
    allowed = np.broadcast_to(mask[:, None, :, None], IS_PAIR.shape)[IS_PAIR]
    couplings = np.asarray(model.couplings)[IS_PAIR]
    assert not couplings[~allowed].any()
    found = frequencies, (correlations + 0.05 * couplings)[allowed]
    assert_within_sampling_error(found, (wanted[0], wanted[1][allowed]))


def test_a_state_that_is_never_seen_is_ruled_out():
    rows = draw(0, (p := P * (STATES[:, 1] != 2)) / p.sum())
    with pytest.warns(UserWarning, match="never seen together"):
        model = fit(np.where(rows[:, :1] + rows[:, 2:3] == 0, 1, rows)).model
    assert np.argwhere(np.isinf(model.fields)).tolist() == [[1, 2]]


def test_rows_with_gaps_give_the_correlations_of_the_complete_rows():
    rows = np.where(np.random.default_rng(0).random(DATA.shape) < 0.2, np.nan, DATA)
    found, wanted = statistics(chances(fit(rows).model))[1], statistics(distribution(DATA))[1]
    close(found @ wanted / (wanted @ wanted), 1, 0.1)  # it would be 0.64 if gaps were ignored


def test_the_report_finds_weak_correlations_and_names_the_remedy():
    found = fit(DATA, "pseudolikelihood", l2=0.5)
    report = pf.assess(found, DATA)
    (_, model), (frequencies, data) = (
        statistics(chances(found.model)),
        statistics(distribution(DATA)),
    )
    close(
        (report.correlations.data, report.correlations.data_frequencies),
        (data, frequencies.ravel()),
        1e-9,
    )
    close(report.correlations.pearson, np.corrcoef(data, model)[0, 1], 0.02)
    close(report.correlations.slope, np.polyfit(data, model, 1)[0], 0.03)
    assert report.held_out > report.held_out_independent
    assert any("use method='monte-carlo'" in warning for warning in report.warnings)
    assert pf.assess(fit(DATA, "pseudolikelihood", l2=1e-4), DATA).warnings == ()
    assert (
        f"r = {report.correlations.pearson:.3f}"
        in pf.plot.moments(report).get_legend_handles_labels()[1][-1]
    )


def test_the_correction_for_noise_gives_independent_columns_no_high_r():
    model, inputs = fit(DATA, "independent").model, as_inputs(DATA, None, categorical=True)
    found = [compare_correlations(model, inputs, jax.random.key(k)).pearson for k in range(20)]
    assert np.all(np.abs(found) < 0.9)  # from which there is no warning


def test_cells_that_the_model_filled_in_do_not_flatter_it():
    true = random_family("potts", 0, 1.0)
    weak = pf.Potts(0.4 * true.couplings, true.fields)
    rows = np.where(np.random.default_rng(0).random(DATA.shape) < 0.5, np.nan, DATA)
    inputs, data = as_inputs(rows, None, categorical=True), statistics(distribution(DATA))[1]
    right, wrong = (compare_correlations(x, inputs, jax.random.key(0)) for x in (true, weak))
    assert correlation_warnings(right, "nmf") == []
    close((right.slope, right.pearson), (1, 1), 0.1)
    assert 0 < wrong.slope < statistics(chances(weak))[1] @ data / (data @ data) + 0.03


def test_other_rows_are_scored_in_the_fits_own_columns_and_levels():
    def frame(rows):
        return pd.DataFrame(np.array(["blue", "green", "red"])[rows], columns=[*"abcde"])

    found, other = fit(frame(DATA), "pseudolikelihood", l2=1e-4), draw(1, P)
    other[:, 0] = np.maximum(other[:, 0], 1)
    x = np.eye(Q)[other]
    local = np.tensordot(x, found.model.couplings, 2) + np.asarray(found.model.fields)[None]
    wanted = np.sum(x * log_softmax(local, axis=2)) / ROWS
    close(pf.assess(found, frame(other)[[*"edcba"]]).held_out, wanted, 1e-9)
    with pytest.raises(ValueError, match="holds 'pink'"):
        pf.assess(found, frame(other).replace("red", "pink"))
    unfinished = dataclasses.replace(found, converged=np.False_)
    assert "did not converge" in pf.assess(unfinished, frame(other).to_numpy()).warnings[-1]


def test_the_commands_report_the_correlations_of_their_samples(command, tmp_path):
    family, model, plot = (tmp_path / name for name in ("family.fa", "model", "map.png"))
    family.write_text("".join(f">s\n{''.join('ACG'[k] for k in row)}\n" for row in DATA))
    options = "--identity", 1, "--model", model, "--plot", plot, "--json"
    done = command("contacts", family, "--method", "monte-carlo", *options)
    found = json.loads(done.out)
    assert found["correlations"]["pearson"] > 0.8
    assert (found["warnings"], pf.io.load_fit(model).method) == ([], "monte-carlo")
    assert plot.stat().st_size > 10_000
    np.savetxt(tmp_path / "rows.csv", DATA, "%d", ",")
    options = "--categorical", "--method", "pseudolikelihood", "--l2", 0.5
    done = command("fit", tmp_path / "rows.csv", *options)
    assert "Connected correlations of" in done.out
    assert "use --method monte-carlo" in done.err


def test_the_derivative_by_the_penalty_is_near_that_of_the_exact_likelihood():
    spins = DATA[:, :3] > 0

    def size(l2, method, categorical):
        return (pf.fit(spins, method, categorical=categorical, l2=l2).model.couplings ** 2).sum()

    # With two states, a block has four entries of ±W, and the penalty is four times as large.
    wanted = 16 * jax.grad(size)(0.4, "exact", False)
    np.testing.assert_allclose(jax.grad(size)(0.1, "monte-carlo", True), wanted, rtol=0.2)
