import dataclasses
import itertools
import json

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from matplotlib.figure import Figure
from oracles import close, slope
from scipy.special import entr, expit, softmax
from sklearn.linear_model import LogisticRegression

import plefka as pf

KEY = jax.random.key(0)


def recorded(n, scale, steps):
    rng = np.random.default_rng(0)
    chain = pf.KineticIsing(rng.normal(0, scale / n**0.5, (n, n)), rng.normal(0, 0.3, n))
    return chain, np.asarray(pf.simulate(chain, KEY, steps))


CHAIN, ROWS = recorded(4, 1.0, 600)


def regressions(before, after, l2=1e-12):
    each = [LogisticRegression(C=4 / l2 / len(after), tol=1e-10).fit(before, y) for y in after.T]
    return tuple(np.concatenate([getattr(x, k) for x in each]) / 2 for k in ("coef_", "intercept_"))


@pytest.mark.slow
def test_maximum_likelihood_is_a_regression_for_each_spin_and_has_derivatives():
    def couplings(l2):
        return pf.fit(ROWS, "kinetic-likelihood", l2=l2).model.couplings

    model = pf.fit(ROWS, "kinetic-likelihood", l2=0.1).model
    close((model.couplings, model.fields), regressions(ROWS[:-1], ROWS[1:], 0.1), 1e-6)
    close(jax.jacfwd(couplings)(0.1), slope(couplings, 0.1, 1e-3), 1e-4)


def test_l1_meets_its_conditions_and_a_mask_has_a_direction():
    mask = np.tril(np.ones((4, 4), bool))
    model = pf.fit(ROWS, "kinetic-likelihood", l1=0.1, mask=mask).model
    slopes = jax.jit(jax.grad(lambda x: x.log_likelihood(ROWS).mean()))(model)
    couplings, gradient = np.asarray(model.couplings), np.asarray(slopes.couplings)
    used = couplings != 0
    assert 0 < used.sum() == used[mask].sum() < mask.sum()
    close(gradient[used], 0.1 * np.sign(couplings[used]), 1e-8)
    assert np.abs(gradient[mask & ~used]).max() < 0.1


@pytest.mark.slow
def test_a_refit_is_a_regression_on_the_selected_inputs():
    edges = np.asarray(pf.fit(ROWS, "kinetic-likelihood", l1=0.1).model.couplings) != 0
    found = pf.fit(ROWS, "kinetic-likelihood", l1=0.1, refit=True)
    wanted = pf.fit(ROWS, "kinetic-likelihood", mask=edges, pseudocount=1 / 600)
    close(found.model, wanted.model, 1e-7)
    draws = pf.bootstrap(found, ROWS, n_resamples=10).coupling_draws
    assert len(np.unique(draws != 0, axis=0)) > 1


def test_no_transition_crosses_the_end_of_a_trial_or_a_gap(tmp_path):
    trials, kept = ROWS.reshape(100, 6, 4), np.arange(599) % 6 != 5
    wanted = regressions(ROWS[:-1][kept], ROWS[1:][kept])[0]
    gaps = np.pad(trials, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan).reshape(-1, 4)
    order = pd.CategoricalDtype(["rest", "active"], ordered=True)
    words = [pd.DataFrame(np.where(x > 0, "active", "rest"), dtype=order) for x in trials]
    halves = np.ma.array(np.nan_to_num(gaps, nan=1), mask=np.isnan(gaps)).reshape(2, -1, 4)
    for k, half in enumerate(trials.reshape(2, 50, 6, 4)):
        blocks = (pd.DataFrame(x > 0).to_csv(index=False, header=False) for x in half)
        (tmp_path / str(k)).write_text("\n".join(blocks))
    for data, options in (
        (trials, {}),
        (words, {}),
        ([*halves], {}),
        ([scipy.sparse.csr_array(x > 0) for x in trials], {}),
        ([pf.io.read_table(tmp_path / k) for k in "01"], {}),
        ([*map(pd.DataFrame, trials)], {}),
        (trials, {"weights": np.full(600, 1 / 600)}),
        (ROWS, {"trials": np.arange(600) // 6 % 2}),
        (gaps, {}),
    ):
        found = pf.fit(data, "kinetic-likelihood", **options)
        close((found.model.couplings, found.n_samples), (wanted, 500), 1e-6)


def with_gaps(rows, fraction):
    return np.where(np.random.default_rng(1).random(rows.shape) < fraction, np.nan, rows)


@pytest.mark.slow
def test_each_spin_is_regressed_wherever_it_is_observed_after_a_complete_row():
    rows = with_gaps(ROWS, 0.15)
    used = ~np.isnan(rows[:-1]).any(axis=1, keepdims=True) & ~np.isnan(rows[1:])
    each = [regressions(rows[:-1][x], rows[1:][x][:, [i]]) for i, x in enumerate(used.T)]
    found = pf.fit(rows, "kinetic-likelihood")
    couplings, fields = map(np.concatenate, zip(*each, strict=True))
    close((found.model.couplings, found.model.fields), (couplings, fields), 1e-6)
    assert found.n_samples == used.any(axis=1).sum()
    # The same rows in reverse order are new to the fit, and so are scored as they are.
    before, after = rows[:0:-1], rows[-2::-1]
    means = np.nanmean(np.where(used, rows[1:], np.nan), axis=0)
    scores = [
        np.log(expit(2 * after * local + 0 * before.sum(axis=1, keepdims=True)))
        for local in (before @ couplings.T + fields, np.arctanh(means))
    ]
    wanted = np.nansum(scores, axis=(1, 2)) / np.isfinite(scores[0]).any(axis=1).sum()
    report = pf.assess(found, rows[::-1])
    close(np.array([report.held_out, report.held_out_independent]), wanted, 0.005)
    assert pf.assess(found, rows).warnings == ()


@pytest.mark.slow
def test_missing_cells_shrink_no_closed_form_and_leave_the_likelihood_its_derivatives():
    whole = recorded(4, 1.0, 40_000)[1]
    found, wanted = (pf.fit(x, "kinetic-nmf").model for x in (with_gaps(whole, 0.2), whole))
    close(found, wanted, 0.03)

    def couplings(l2):
        return pf.fit(with_gaps(ROWS, 0.15), "kinetic-likelihood", l2=l2).model.couplings

    close(jax.jacfwd(couplings)(0.1), slope(couplings, 0.1, 1e-3), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["kinetic-gaussian", "kinetic-tap"])
def test_a_batch_of_fits_and_their_derivatives(method):
    weak = recorded(4, 0.2, 600)[1].reshape(2, 300, 4)

    def couplings(rows, pseudocount=0.0):
        return pf.fit(rows, method, pseudocount=pseudocount).model.couplings

    close(jax.jit(jax.vmap(couplings))(weak)[1], couplings(weak[1]), 1e-10)
    found = jax.jacfwd(couplings, 1)(weak[1], 0.1)
    close(found, slope(lambda x: couplings(weak[1], x), 0.1), 1e-6)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("scale", "table"),
    [
        (0.3, {"nmf": 0.104, "tap": 0.090, "gaussian": 0.086, "likelihood": 0.088}),
        (1, {"nmf": 0.38, "tap": None, "gaussian": 0.041, "likelihood": 0.032}),
        (2, {"nmf": 0.63, "tap": None, "likelihood": 0.022}),
    ],
)
def test_each_method_errs_as_it_is_known_to(scale, table):
    chain, rows = recorded(50, scale, 100_000)
    for name, known in table.items():
        if known is None:
            with pytest.warns(UserWarning, match="no solution for"):
                assert pf.fit(rows, f"kinetic-{name}").rootless > 25
            continue
        found = pf.fit(rows, f"kinetic-{name}", tol=1e-5).model
        error = np.linalg.norm(found.couplings - chain.couplings) / np.linalg.norm(chain.couplings)
        assert error < 1.2 * known, name


@pytest.mark.slow
def test_the_choice_finds_couplings_where_there_are_some_and_next_to_none_in_noise():
    found = pf.fit(ROWS, "kinetic")
    assert "cross-validation" in found.reason
    close(found.model.couplings, CHAIN.couplings, 0.25)
    noise = np.random.default_rng(0).choice([-1, 1], ROWS.shape)
    assert np.abs(pf.fit(noise, "kinetic").model.couplings).max() < 2 / 600**0.5


def test_a_kinetic_fit_is_assessed_on_its_own_trials_and_on_others():
    trials, fresh = np.arange(600) // 100, np.asarray(pf.simulate(CHAIN, jax.random.key(1), 600))
    found = pf.fit(ROWS, "kinetic-likelihood", trials=trials)
    own, other = pf.assess(found, ROWS, trials=trials), pf.assess(found, fresh)
    within = found.model.log_likelihood(ROWS)[np.diff(trials) == 0]
    close(own.log_likelihood, within.mean(), 1e-10)
    assert own.held_out_independent + 0.3 < own.held_out < own.log_likelihood
    assert own.warnings == ()
    close(other.held_out, found.model.log_likelihood(fresh).mean(), 1e-10)
    # The chain of all 16 states gives the stationary means and the entropy rate.
    states = np.array([*itertools.product([-1, 1], repeat=4)])
    local = states @ np.asarray(found.model.couplings).T + np.asarray(found.model.fields)
    steps = softmax(local @ states.T, axis=1)
    settled = np.linalg.matrix_power(steps, 1000)[0]
    close((own.model_means, own.entropy), (settled @ states, settled @ entr(steps).sum(1)), 0.02)


def test_a_traced_or_an_older_kinetic_fit_tells_its_own_rows_from_others():
    fresh, eager = pf.simulate(CHAIN, jax.random.key(1), 600), pf.fit(ROWS, "kinetic-nmf")
    traced = jax.jit(lambda rows: pf.fit(rows, "kinetic-nmf"))(ROWS)
    older = dataclasses.replace(eager, _signature=None, _spread=None, _centres=None)
    for found, other in (traced, fresh), (older, fresh[:300]):
        close(pf.assess(found, ROWS).held_out, pf.assess(eager, ROWS).held_out, 1e-8)
        close(pf.assess(found, other).held_out, found.model.log_likelihood(other).mean(), 1e-8)


def test_a_kinetic_fit_remembers_the_trials_of_its_own_rows(tmp_path):
    found = pf.fit(ROWS, "kinetic-nmf", trials=(trials := np.arange(600) // 100))
    pf.io.save(tmp_path / "fit", found)
    told, saved = pf.assess(found, ROWS, trials=trials), pf.io.load_fit(tmp_path / "fit")
    assert pf.assess(saved, ROWS).held_out == told.held_out < told.log_likelihood
    strengths = pf.node_strength(found, ROWS, n_subsets=2).strengths
    close(strengths, np.abs(found.model.couplings).sum(axis=1), 1e-12)
    with pytest.raises(ValueError, match="same weights and trials"):
        pf.node_strength(found, ROWS, trials=trials // 2)


def test_the_bootstrap_of_a_kinetic_fit_has_the_spread_of_its_fisher_matrix():
    _, rows = recorded(4, 1.0, 4000)
    found = pf.fit(rows, "kinetic-likelihood")
    inputs = np.c_[rows[:-1], np.ones(3999)]
    gains = 1 - np.tanh(inputs @ np.c_[found.model.couplings, found.model.fields].T) ** 2
    fisher = np.einsum("ti,tj,tk->ijk", gains, inputs, inputs)
    errors = np.sqrt(np.linalg.inv(fisher).diagonal(axis1=1, axis2=2))[:, :4]
    draws = pf.bootstrap(found, rows).coupling_draws
    close(np.mean(draws.std(axis=0) / errors), 1, 0.15)
    assert np.all(np.abs(draws.mean(axis=0) - found.model.couplings) < errors)


def test_transitions_with_memory_are_drawn_in_blocks():
    rows = np.repeat(ROWS[:100], 6, axis=0)
    assert pf.bootstrap(pf.fit(rows, "kinetic-nmf"), rows, n_resamples=2).block_length >= 6


def test_a_spin_that_never_fires_twice_running_is_warned_of():
    rows = np.c_[ROWS[:, :3], np.where(np.arange(600) % 2, ROWS[:, 3], -1)]
    with pytest.warns(UserWarning, match="never follow each other in the columns '4' and '4'"):
        pf.fit(rows, "kinetic-likelihood")


def test_the_command_keeps_trials_apart_and_writes_directed_files(command, tmp_path):
    frame = pd.DataFrame(ROWS.astype(int), columns=list("abcd")).assign(run=np.arange(600) // 200)
    lines = frame.to_csv(index=False).splitlines()
    (tmp_path / "t.csv").write_text("\n".join([*lines[:101], "", *lines[101:]]))
    files = {"--out": "m", "--edges": "e.csv", "--matrix": "a.csv", "--plot": "p.png"}
    flags = [x for flag, name in files.items() for x in (flag, tmp_path / name)]
    flags += ["--bootstrap", 4]
    done = command("fit", tmp_path / "t.csv", "--kinetic", "--trials", "run", "--json", *flags)
    record, saved = json.loads(done.out), pf.io.load_fit(tmp_path / "m")
    assert (record["n_samples"], saved.names) == (596, tuple("abcd"))
    assert record["held_out"] > record["held_out_independent"] + 0.3
    couplings = np.asarray(saved.model.couplings)
    edges = pd.read_csv(tmp_path / "e.csv").pivot(index="target", columns="source")
    close((edges["coupling"].to_numpy(), np.array(record["couplings"])), (couplings,) * 2, 1e-12)
    close(edges["low"].to_numpy(), np.array(record["intervals"]["couplings"][0]), 1e-12)
    close(pd.read_csv(tmp_path / "a.csv", index_col=0).to_numpy(), couplings.T, 1e-12)
    assert pf.io.to_networkx(saved)["a"]["b"]["weight"] == couplings[1, 0]
    assert len(pf.plot.network(saved, ax=Figure().subplots()).patches) == 12
    drawn = np.array(
        json.loads(command("sample", tmp_path / "m", "-n", 600, "--json").out)["samples"]
    )
    close(pf.fit(drawn, "kinetic-likelihood").model.couplings, couplings, 0.3)
    assert "kinetic model" in command("infer", tmp_path / "m").err
    shown = command("fit", tmp_path / "t.csv", "--kinetic", "--exclude", "run", "--method", "tap")
    assert "Strongest edges\nFrom " in shown.out
    assert "no solution" in shown.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pf.fit(ROWS, "kinetic-bethe"), "kinetic-gaussian"),
        (lambda: pf.fit(ROWS, "kinetic-nmf", l2=0.1), "takes no l2"),
        (lambda: pf.fit(ROWS, "kinetic", l1="ebic"), "cannot select the penalty"),
        (lambda: pf.fit(ROWS, "nmf", trials=np.zeros(600)), "kinetic"),
        (lambda: pf.fit(ROWS, "kinetic", trials=[1, 2]), "a label for each row"),
        (lambda: pf.fit(ROWS[:, None], "kinetic"), "no transition"),
        (lambda: pf.fit(ROWS, "kinetic-nmf", mask=np.eye(4)), "takes no mask"),
        (lambda: pf.fit(ROWS, "kinetic", ordinal=True), "needs binary data"),
        (lambda: pf.fit(np.c_[ROWS[:, :3], np.ones(600)], "kinetic-tap"), "never change: '4'"),
        (lambda: pf.fit(np.c_[ROWS[:, :3], np.ones(600)], "kinetic-likelihood"), "change: '4'"),
        (lambda: pf.fit(ROWS[:, [0, 1, 2, 0]], "kinetic-likelihood"), "combinations of others"),
        (lambda: pf.fit([ROWS, ROWS[:, :3]], "kinetic"), "differ in their columns"),
        (lambda: pf.bootstrap(pf.fit(ROWS, "kinetic-nmf"), ROWS[::-1]), "not the rows"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
