"""Draws by weight never take what has no weight, even in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.stats import chisquare

import plefka as pf
from plefka._support.choice import choice_bounds, choose

KEY = jax.random.key(0)


def half_zero(count):
    rng = np.random.default_rng(0)
    return (rng.random(count) * (rng.random(count) < 0.5)).astype(np.float32)


@pytest.mark.parametrize("count", [20, 1000])
def test_indices_are_drawn_by_their_weights(count):
    weights = half_zero(count).astype(float)
    drawn = np.bincount(choose(KEY, choice_bounds(weights), 200_000), minlength=count)
    assert not drawn[weights == 0].any()
    assert chisquare(drawn[weights > 0], weights[weights > 0] / weights.sum() * 2e5).pvalue > 1e-3


def test_train_never_draws_a_row_of_weight_zero():
    # Only such rows have a first spin of -1, and the fields sum the means of all batches.
    weights = half_zero(200_000)
    data = np.c_[weights > 0, np.ones(len(weights))].astype(np.float32) * 2 - 1
    start = pf.Ising(np.zeros((2, 2), np.float32), np.zeros(2, np.float32))
    options = {"key": KEY, "steps": 1, "batch_size": 20_000, "estimator": pf.Enumeration()}
    found = pf.train(start, data, optax.sgd(1.0), weights=weights, **options).model
    assert abs(found.fields[0] - found.fields[1]) < 1e-5 < found.fields[0]


def test_a_state_that_is_ruled_out_is_not_sampled_even_by_the_extreme_random_number(monkeypatch):
    def highest(seed, units, chains, dtype):
        return jnp.full((len(units), chains), 1 - 2.0**-24, dtype)

    monkeypatch.setattr("plefka.units._table.unit_noise", highest)
    fields = np.random.default_rng(0).normal(size=(50, 600)).astype(np.float32)
    fields[:, 300:] = -np.inf
    uncoupled = pf.operators.Dense(np.zeros((50, 50), np.float32))
    model = pf.Model(pf.units.Categorical(600), uncoupled, fields)
    assert np.all(pf.sample(model, KEY, 1, init=np.zeros(50, int), thin=1) == 299)
