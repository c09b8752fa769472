"""Numbers at the ends of what their types hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import close

import plefka as pf
from plefka._support.noise import draw_seeds, unit_noise


@pytest.mark.slow
def test_thermodynamics_in_float32_goes_on_past_a_mean_that_rounds_to_one():
    with jax.enable_x64(False):
        model = pf.sherrington_kirkpatrick(jax.random.key(8), 8, field_scale=0.3)
        temperatures = np.linspace(0.05, 2, 40)
        found = pf.thermodynamics(model, temperatures, pf.Exact())
        states = 1 - 2 * (np.arange(256)[:, None] >> np.arange(8) & 1)
        energies = -np.asarray(model.log_weight(states), float)
    weights = np.exp(-(energies - energies.min()) / temperatures[:, None])
    close(np.asarray(found.energy, float), weights @ energies / weights.sum(axis=1), 1e-3)


def test_a_huge_field_in_float32_leaves_its_neighbour_right():
    model = pf.Ising(np.float32([[0, 0.5], [0.5, 0]]), np.float32([1e9, 0.3]))
    close(pf.solve(model, pf.Exact()).means, np.float32([1, np.tanh(0.8)]), 1e-6)


def test_noise_does_not_repeat_after_four_billion_positions():
    units = np.array([0, 2**15, 2**16, 2**17, 3 * 2**16])
    noise = unit_noise(draw_seeds(jax.random.key(0)), units, 2**16, jnp.float32)
    assert np.abs(np.corrcoef(noise) - np.eye(5)).max() < 5 / 2**8


@pytest.mark.parametrize("rate", [0.1, 0.45, 0.6, 0.95])
def test_moments_of_zeros_and_ones_are_refused_at_any_rate(rate):
    bits = np.random.default_rng(0).random((60, 4)) < [rate, rate, 0.5, 1]
    with pytest.raises(ValueError, match="For 0/1 data"):
        pf.Moments(bits.mean(axis=0), np.cov(bits.T))
    spins = 2.0 * bits - 1
    close(pf.Moments(spins.mean(axis=0), np.cov(spins.T)).covariance, np.cov(spins.T), 0)


def test_a_sampled_log_z_prints_its_numbers():
    found = pf.annealed_importance_sampling(pf.Ising(np.zeros((2, 2))), jax.random.key(0), steps=2)
    assert repr(found) == "<SampledLogZ: log Z 1.38629 ± 0, from 128 effective chains>"
