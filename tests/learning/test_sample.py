import jax
import numpy as np
import pytest
from oracles import Enumerated, close, random_model, state_numbers
from scipy.stats import chisquare

import plefka as pf

KEY = jax.random.key(0)


def p_value(samples, p):
    counts = np.bincount(state_numbers(samples), minlength=len(p))
    assert not counts[p == 0].any()
    return chisquare(counts[p > 0], p[p > 0] * len(samples)).pvalue


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_samples_pass_a_chi_squared_test(dtype):
    model = random_model(0, 6, 1.0, dtype=dtype)
    samples = pf.sample(model, KEY, 200_000)
    assert (samples.shape, samples.dtype) == ((200_000, 6), dtype)
    assert p_value(samples, Enumerated(model).p) > 1e-3
    assert p_value(samples, Enumerated(model, 1.05).p) < 1e-6  # the test has power


def test_samples_obey_a_clamp_a_temperature_and_a_schedule():
    model, clamp = random_model(1, 6, 1.5), (np.arange(6) % 3 == 1, np.array([1, -1] * 3))
    schedule = pf.Schedule([8, 4, 2], [1, 5, 20])
    samples = pf.sample(model, KEY, 50_000, temperature=2.0, clamp=clamp, schedule=schedule)
    assert p_value(samples, Enumerated(model, 2.0, clamp).p) > 1e-3


@pytest.mark.slow
def test_a_long_chain_has_the_correlations_of_its_closed_form():
    bonds = np.linspace(-0.8, 0.8, 39)
    samples = np.asarray(pf.sample(pf.Ising(np.diag(bonds, 1) + np.diag(bonds, -1)), KEY, 20_000))
    close(np.mean(samples[:, 1:] * samples[:, :-1], axis=0), np.tanh(bonds), 4.5 / 20_000**0.5)


@pytest.mark.slow
def test_free_spins_are_independent_across_units_chains_and_sweeps():
    samples = pf.sample(pf.Ising(np.zeros((32, 32))), KEY, 128 * 128, n_chains=128, thin=1)
    spectrum = np.abs(np.fft.fftn(np.reshape(samples, (128, 128, 32)))) ** 2
    lagged = np.fft.ifftn(spectrum).real.ravel()[1:] / samples.size**0.5  # at every offset
    assert np.abs(lagged).max() < 6
    assert lagged.std() == pytest.approx(1, abs=0.02)


def test_chains_start_from_init():
    model = pf.Ising(5 * (1 - np.eye(6)))
    np.testing.assert_array_equal(pf.sample(model, KEY, 20, init=-np.ones(6)), -1)


def test_a_traced_bad_temperature_gives_nan_for_that_member_alone():
    draw = jax.vmap(lambda t: pf.sample(random_model(0, 6), KEY, 4, temperature=t))
    assert np.isnan(draw(np.array([1.0, -1.0]))).mean(axis=(1, 2)).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: pf.sample(m, 0, 5), r"jax.random.key\(seed\)"),
        (lambda m: pf.sample(m, KEY, 0), "at least 1"),
        (lambda m: pf.sample(m, KEY, 10**13), "GB of memory.*Draw fewer"),
        (lambda m: pf.sample(m, KEY, 5, init=np.zeros(6)), r"2 \* x - 1"),
        (lambda m: pf.Schedule([2, 0]), "every temperature positive"),
        (lambda m: pf.Schedule([2, 1], [1, 2, 3]), "3 counts for 2 temperatures"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(random_model(0, 6))


def test_a_hopfield_network_recalls_its_patterns_from_noisy_cues():
    rng = np.random.default_rng(0)
    patterns = rng.choice([-1.0, 1.0], (5, 200))
    model = pf.hebb(patterns)
    close(model.couplings[3, 7], patterns[:, 3] @ patterns[:, 7] / 200, 1e-15)
    cues = patterns * rng.choice([-1, 1], patterns.shape, p=[0.2, 0.8])
    np.testing.assert_array_equal(pf.recall(model, cues), patterns)


@pytest.mark.slow
def test_recall_ends_in_a_local_minimum_no_higher_than_its_start():
    model = random_model(0, 30, 1.0)
    starts = np.random.default_rng(0).choice([-1.0, 1.0], (20, 30))
    ends = np.asarray(pf.recall(model, starts))
    assert np.all(ends * (ends @ np.asarray(model.couplings) + np.asarray(model.fields)) > 0)
    log_weight = jax.jit(pf.Ising.log_weight)
    assert np.all(log_weight(model, ends) >= log_weight(model, starts))


@pytest.mark.slow
def test_a_unit_clamped_at_a_value_that_rounds_is_no_stuck_chain():
    model = pf.Model(pf.units.Gaussian(1.0), pf.operators.Dense(np.zeros((4, 4))), np.zeros(4))
    clamp = (np.arange(4) < 3, np.array([0.1, 0.7, 1 / 3, 0]))
    drawn = pf.sample(model, jax.random.key(0), 999, clamp=clamp)  # a warning would be an error
    assert np.all(np.asarray(drawn)[:, :3] == clamp[1][:3])
