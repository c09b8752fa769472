"""Training, likelihoods and reconstruction on models of any parts."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from oracles import close
from parts import Ring, example, names, symmetric
from scipy.special import logsumexp

import plefka as pf

KEY = jax.random.key(0)
W = symmetric(0, 4, 0.15)
SGD = optax.sgd(1.0)  # each new optimiser would be compiled again


def some_rows(name, truth, width):
    rows = truth.states[np.random.default_rng(0).choice(len(truth.p), 6, p=truth.p), :width]
    return rows, rows.argmax(axis=2) if name == "Categorical" else rows


def log_marginal(truth, row):
    same = (truth.states[:, : len(row)] == row).reshape(len(truth.p), -1).all(axis=1)
    return logsumexp(truth.log_weights[same]) - truth.log_z


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Discrete", "Categorical", "Clock"])
def test_the_likelihood_is_the_sum_and_an_exact_step_climbs_it(name):
    model, truth = example(name, W)
    rows, data = some_rows(name, truth(), 2)

    def mean(model):
        values = pf.log_likelihood(model, data)
        return values.mean(), values

    slopes, values = jax.jit(jax.grad(mean, has_aux=True))(model)
    close(values, np.array([log_marginal(truth(), x) for x in rows]), 1e-11)
    moved = pf.train(model, data, SGD, key=KEY, steps=1, estimator=pf.Enumeration())
    moves = jax.tree.map(np.subtract, moved.model, model)
    close(moves.fields, slopes.fields, 1e-11)
    close(moves.operator.couplings, 2 * np.asarray(slopes.operator.couplings), 1e-11)
    if name == "Discrete":
        close(moves.units.log_weights, slopes.units.log_weights, 1e-11)
        close(moves.units.values, np.zeros(3), 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "tolerance"),
    [
        (pf.ProductOfMeans(), 0.05),
        (pf.FreeEnergyGradient(), 0.005),
        (pf.LinearResponse(), 0.005),
        (pf.HeatBath(pf.Schedule([1.0, 1.0], [10, 20_000])), 0.02),
    ],
    ids=names,
)
def test_each_estimator_is_near_the_exact_step(estimator, tolerance):
    model, truth = example("Discrete", W / 30)
    data = some_rows("Discrete", truth(), 2)[1]
    found, wanted = (
        pf.train(model, data, SGD, key=KEY, steps=1, estimator=x).model
        for x in (estimator, pf.Enumeration())
    )
    close(found, wanted, tolerance)


@pytest.mark.slow
def test_a_potts_model_learns_the_frequencies_of_its_data():
    data = pf.sample(pf.Potts(symmetric(0, 3, 0.7, 3)), KEY, 300)
    start, x = pf.Potts(np.zeros((3, 3, 3, 3))), np.eye(3)[data]
    options = {"key": KEY, "steps": 600, "estimator": pf.Enumeration()}
    learned = pf.train(start, data, optax.sgd(1.0, 0.9), **options).model
    assert isinstance(learned, pf.Potts)
    found = pf.pair_marginals(learned, pf.solve(learned, pf.Exact()))
    close(found, np.einsum("sia,sjb->ijab", x, x) / len(x), 2e-3)


@pytest.mark.slow
def test_a_users_operator_is_trained():
    truth = pf.Model(pf.units.Binary(), Ring(1.0), np.full(8, -1.0))
    start = eqx.tree_at(lambda x: x.operator.strength, truth, 0.0 * truth.offset)
    data = pf.sample(truth, KEY, 10_000)
    learned = pf.train(start, data, optax.adam(0.05), key=KEY, estimator=pf.Enumeration()).model
    assert abs(learned.operator.strength - 1) < 0.06


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Discrete", "Categorical"])
def test_predictions_and_reconstructions_are_conditional_means(name):
    model, truth = example(name, W)
    data = some_rows(name, truth(), 4)[1][:2]
    wanted = np.array([truth(1.0, (np.arange(4) < 2, row)).means for row in data])
    close(pf.predict(model, data[:, :2], 2, estimator=pf.Enumeration()), wanted[:, 2:], 1e-11)
    damaged = np.where(np.arange(4) < 2, data, np.nan)
    close(pf.reconstruct(model, damaged, pf.Exact()), wanted, 1e-11)
