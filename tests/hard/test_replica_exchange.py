"""The driver of parallel tempering, used as a learning rule uses it, against enumeration."""

import equinox as eqx
import jax
import numpy as np
import pytest
from parts import example, some_clamp, symmetric

from plefka._models.clamp import as_clamp
from plefka._sample.chains import clamped_chains, for_chains
from plefka._sample.replica_exchange import ReplicaExchange
from plefka._support.noise import draw_seeds

KEY = jax.random.key(0)


@eqx.filter_jit
def sampler_of(model, temperature, clamp):
    """Return a sampler whose reference fields have nothing to do with the model's."""
    chains, _ = clamped_chains(model, clamp)
    reference = jax.random.normal(jax.random.key(1), model.fields.shape)
    return ReplicaExchange.of(chains, temperature, reference)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Spin", "Categorical", "Discrete", "Gaussian"])
def test_reference_fields_change_neither_the_samples_nor_the_estimates(name):
    (model, truth), clamp = example(name, symmetric(0, 4, 0.25)), some_clamp(name)
    sampler = sampler_of(for_chains(model), 0.8, as_clamp(clamp, model))
    sampled = eqx.filter_jit(sampler.sample)(
        KEY, 8192, lambda replicas: replicas.coldest_states, n_temperatures=8, n_sets=32
    )
    _, found, states = jax.device_get(sampled)
    exact = truth(0.8, clamp)
    assert found.r_hat < 1.05
    assert abs(found.log_z - exact.log_z) < 4 * found.log_z_error < 0.1
    assert np.all(np.abs(found.means - exact.means) <= 5 * found.means_error + 1e-9)
    each_set = np.mean(states, axis=0)
    error = each_set.std(axis=-1, ddof=1) / 32**0.5
    assert np.all(np.abs(each_set.mean(axis=-1) - exact.means) <= 5 * error + 1e-9)


@pytest.mark.slow
def test_replicas_of_one_model_go_on_to_sample_another():
    @eqx.filter_jit
    def run(sampler, replicas, key):
        seeds, rates = draw_seeds(key, 200), np.full(200, 0.01)
        return sampler.run(replicas, seeds, rates, lambda x: x.coldest_states, with_totals=False)

    replicas = None
    for seed in 0, 1:
        model, truth = example("Categorical", symmetric(seed, 4, 1.5))
        sampler = sampler_of(for_chains(model), 1.0, as_clamp(None, model))
        replicas = replicas or eqx.filter_jit(sampler.start)(draw_seeds(KEY), 6, 32)
        replicas, _, states = run(sampler, replicas, jax.random.fold_in(KEY, seed))
        each_set = np.asarray(states)[20:].mean(axis=0)
        error = each_set.std(axis=-1, ddof=1) / 32**0.5
        assert np.all(np.abs(each_set.mean(axis=-1) - truth().means) <= 5 * error)
        assert error.max() < 0.02
