"""Fits of tables with missing cells, against the truth or a sum over all completions."""

import functools
import itertools
import sys

import jax
import numpy as np
import pytest
from oracles import Enumerated, close, random_model, slope
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

import plefka as pf
from plefka._fit.data.inputs import as_inputs
from plefka._fit.data.rows import Fold
from plefka._fit.methods.scoring import pseudo_score

NEIGHBOURS, APART = np.eye(5, k=1, dtype=bool), np.triu(np.ones((5, 5), bool), 2)
VALUES = np.arange(-2.0, 3)
RATINGS = np.array([*itertools.product(VALUES, repeat=5)])
LOG_WEIGHTS = np.sum(RATINGS[:, 1:] * RATINGS[:, :-1], axis=1) / 2 - np.sum(RATINGS**2, axis=1) / 2


def with_gaps(rows, fraction, seed=1):
    return np.where(np.random.default_rng(seed).random(rows.shape) < fraction, np.nan, rows)


def rated(count, fraction, seed=0):
    """A chain of five items on a scale from 1 to 5, whose neighbours have a coupling of 0.5."""
    rows = np.random.default_rng(seed).choice(RATINGS + 3, count, p=softmax(LOG_WEIGHTS))
    return with_gaps(rows, fraction, 100 + seed)


def agreeing(rows, states):
    return np.all((rows[:, None] == states[None]) | np.isnan(rows[:, None]), axis=2)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("kind", ["ordinal", "categorical"])
def test_a_quarter_of_the_cells_missing_leaves_a_chain_unbiased(kind):
    found = pf.fit(rated(150_000, 0.25).astype(np.float32), "pseudolikelihood", **{kind: True})
    if kind == "ordinal":
        couplings = np.asarray(found.model.operator.couplings)
    else:  # the part of each block that is linear in both values
        couplings = np.einsum("iajb,a,b->ij", found.model.couplings, VALUES, VALUES) / 100
    assert found.converged
    assert np.abs(couplings[NEIGHBOURS] / 0.5 - 1).max() < 0.05
    assert np.abs(couplings[APART]).max() < 0.02 * 0.5


def test_categorical_nmf_is_not_shrunk_by_missing_cells():
    whole, gapped = (pf.fit(rated(20_000, x), "nmf", categorical=True) for x in (0, 0.25))
    a, b = whole.model.couplings, gapped.model.couplings
    close(np.sum(a * b) / np.sum(a * a), 1, 0.05)


@pytest.mark.slow
@pytest.mark.optimised
def test_ebic_selects_few_absent_edges_of_a_chain_with_missing_cells_and_shrinks_no_true_one():
    fits = [pf.fit(rated(2000, 0.2, seed), ordinal=True, l1="ebic") for seed in range(3)]
    couplings = np.array([found.model.operator.couplings for found in fits])
    assert couplings[:, NEIGHBOURS].all()
    assert abs(couplings[:, NEIGHBOURS].mean() / 0.5 - 1) < 0.05
    assert np.count_nonzero(couplings[:, APART], axis=1).mean() < 1


@pytest.mark.slow
def test_a_refit_samples_where_summing_over_the_gaps_would_be_slow(monkeypatch):
    def stop(inputs, sparse, method):
        raise InterruptedError(method)

    monkeypatch.setattr(sys.modules["plefka._fit.fit"], "on_its_edges", stop)
    rows = np.random.default_rng(0).choice([-1.0, 1.0], (3000, 20))
    for fraction, method in (1e-3, "exact"), (0.1, "monte-carlo"):
        with (
            pytest.warns(UserWarning, match="complete rows"),
            pytest.raises(InterruptedError, match=method),
        ):
            pf.fit(with_gaps(rows, fraction), "elasso", refit=True)


def test_the_score_is_that_of_each_observed_cell_given_the_other_observed_ones():
    rows = rated(300, 0.3)

    def log_p(rows):
        return logsumexp(np.where(agreeing(rows - 3, RATINGS), LOG_WEIGHTS, -np.inf), axis=1)

    others = (np.where(np.arange(5) == i, np.nan, rows) for i in range(5))
    wanted = np.mean(5 * log_p(rows) - sum(map(log_p, others)))
    data, couplings = as_inputs(rows, ordinal=True).data, (NEIGHBOURS + NEIGHBOURS.T) / 2
    fields = -(VALUES**2) / 2 - 3 * np.outer(couplings.sum(axis=1), VALUES)
    close(pseudo_score(couplings, fields, Fold(data, data)), wanted, 0.01)


TRUTH = random_model(0, 5, 1.0)
STATES = Enumerated(TRUTH).states
FEATURES = np.c_[STATES, (STATES[:, :, None] * STATES[:, None])[:, *np.triu_indices(5, 1)]]


def parameters(model):
    return np.r_[model.fields, np.asarray(model.couplings)[np.triu_indices(5, 1)]]


def patchy(count):
    """Column 1 is mostly missing where column 0 is +1, and the later ones at random."""
    rows = Enumerated(TRUTH).draw(0, count)
    rows[(rows[:, 0] > 0) & (np.arange(count) % 4 > 0), 1] = np.nan
    rows[:, 2] = with_gaps(rows[:, 2], 0.5)
    rows[:, 3:] = with_gaps(rows[:, 3:], 0.2, 2)
    return rows


def likeliest(rows, l2=0.0, pseudocount=0.0):
    distinct, counts = np.unique(np.nan_to_num(rows), axis=0, return_counts=True)
    allowed = agreeing(np.where(distinct == 0, np.nan, distinct), STATES)

    def loss(theta):
        logs = FEATURES @ theta - logsumexp(FEATURES @ theta)
        seen = counts @ logsumexp(np.where(allowed, logs, -np.inf), axis=1) / len(rows)
        return l2 / 2 * theta[5:] @ theta[5:] - (1 - pseudocount) * seen - pseudocount * logs.mean()

    return minimize(loss, np.zeros(15), jac="3-point", tol=1e-9).x


def test_exact_maximises_the_likelihood_of_the_observed_cells():
    rows = patchy(400)
    found = pf.fit(rows, "exact", l2=0.01, pseudocount=0.02)
    assert found.converged
    close(parameters(found.model), likeliest(rows, 0.01, 0.02), 1e-5)
    fresh, log_p = patchy(50), Enumerated(found.model).log_p
    wanted = logsumexp(np.where(agreeing(fresh, STATES), log_p, -np.inf), axis=1).mean()
    close(pf.assess(found, fresh).held_out, wanted, 1e-10)


@pytest.mark.slow
def test_exact_has_derivatives_through_its_missing_cells():
    def couplings(l2):
        return pf.fit(patchy(400), "exact", l2=l2).model.couplings

    close(jax.jacrev(couplings)(0.05), slope(couplings, 0.05, 1e-4), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "kind"),
    [("pseudolikelihood", x) for x in ({}, {"ordinal": True}, {"categorical": True})]
    + [("monte-carlo", {})],
)
def test_a_fit_that_draws_cells_refuses_a_derivative(method, kind):
    with pytest.raises(ValueError, match="samples its missing values"):
        jax.grad(lambda x: pf.fit(patchy(100), method, l2=x, **kind).model.fields.sum())(0.1)


@pytest.mark.slow
def test_among_traced_tables_only_those_with_gaps_have_nan_derivatives():
    def size(l2, rows):
        return (pf.fit(rows, "pseudolikelihood", l2=l2).model.couplings ** 2).sum()

    whole = Enumerated(TRUTH).draw(0, 200)
    padded = np.where(np.arange(200)[:, None] < 150, whole, np.nan)
    tables = np.stack([whole, padded, patchy(200)])
    sizes, slopes = jax.vmap(jax.value_and_grad(size), (None, 0))(0.05, tables)
    assert np.isfinite(sizes).all()
    assert np.isnan(slopes[2])
    for found, rows in zip(slopes, (whole, padded), strict=False):
        close(found, slope(functools.partial(size, rows=rows), 0.05, 1e-4), 1e-3)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("method", ["auto", "pseudolikelihood", "monte-carlo"])
def test_cells_that_are_missing_because_of_others_do_no_harm(method):
    found = pf.fit(rows := patchy(20_000), method)
    assert found.converged
    close(parameters(found.model), likeliest(rows), 0.03)
    assert method != "auto" or pf.assess(found, rows).warnings == ()


@pytest.mark.slow
@pytest.mark.optimised
def test_most_cells_missing_takes_more_rounds_and_gives_no_bias():
    rows = with_gaps(Enumerated(TRUTH).draw(0, 200_000), 0.7)
    found, wanted = parameters(pf.fit(rows, "pseudolikelihood").model), parameters(TRUTH)
    close(found[5:] @ wanted[5:] / (wanted[5:] @ wanted[5:]), 1, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "exact", "monte-carlo"])
def test_a_successor_is_not_opposed_to_the_voter_whose_seat_he_took(method):
    rows = Enumerated(pf.Ising(0.2 * (1 - np.eye(8)), np.zeros(8))).draw(0, 600)
    rows[:540, 0] = rows[540:, 1] = np.nan
    settings = {} if method == "auto" else {"l2": 0.02}
    couplings = np.asarray(pf.fit(rows, method, **settings).model.couplings)
    strengths = np.abs(couplings).sum(axis=1)
    assert abs(couplings[0, 1] - 0.2) < 0.25  # of the truth, which the others reveal only faintly
    assert strengths[0] < 1.4 * np.median(strengths)
