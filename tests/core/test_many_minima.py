import jax
import numpy as np
import pytest
from oracles import Enumerated, close, random_model

import plefka as pf

KEY = jax.random.key(0)
CLAMP = (np.arange(12) == 0, -np.ones(12))


@pytest.mark.slow
def test_a_ferromagnet_in_a_weak_field_has_two_minima_in_order():
    model = pf.Ising(0.2 * (1 - np.eye(12)), np.full(12, 0.01))
    found = pf.minima(model)
    assert np.sign(found.means.mean(axis=1)).tolist() == [1, -1]
    close(found.log_z, jax.jit(jax.vmap(lambda m: -pf.Weiss()(model, m)))(found.means), 1e-11)
    assert pf.minima(model, temperature=3.0).means.shape == (1, 12)
    assert pf.minima(model, max_steps=0).means.shape == (0, 12)


@pytest.mark.parametrize("seed", range(5))
def test_rounding_finds_the_clamped_ground_state_of_a_spin_glass(seed):
    model = random_model(seed, 12, 1.0, 0.1)
    truth = Enumerated(model, clamp=CLAMP)
    found = pf.minima(model, temperature=0.1, clamp=CLAMP)
    np.testing.assert_array_equal(pf.ground_state(model, found), truth.states[truth.p.argmax()])


@pytest.mark.slow
def test_a_solution_outside_validity_is_never_ranked():
    model = pf.lattice((4, 4), 3.0)
    assert pf.solve(model, init=np.zeros(16)).log_z > 155
    found = pf.minima(model, pf.TAP())
    close(found.log_z, np.full(2, 96.0), 1e-6)


@pytest.mark.slow
def test_thermodynamics_by_autodiff_are_the_moments_of_the_energy():
    model, temperatures = random_model(0, 12, 1.0), [2.0, 0.7]
    sweep = pf.thermodynamics(model, temperatures, pf.Exact(), clamp=CLAMP)
    for k, t in enumerate(temperatures):
        truth = Enumerated(model, t, CLAMP)
        energies, p = -np.asarray(model.log_weight(truth.states)), truth.p
        close(sweep.energy[k], p @ energies, 1e-11)
        close(sweep.entropy[k], -p[p > 0] @ truth.log_p[p > 0], 1e-11)
        close(sweep.heat_capacity[k], (p @ energies**2 - (p @ energies) ** 2) / t**2, 1e-10)
        close(sweep.susceptibility[k], truth.covariance.sum() / t, 1e-10)


def test_importance_sampling_finds_log_z_and_its_gradient_within_its_error():
    model, options = random_model(0, 12, 2.0), {"temperature": 0.8, "clamp": CLAMP, "steps": 100}

    def estimate(model):
        found = pf.annealed_importance_sampling(model, KEY, n_chains=4000, **options)
        return found.log_z, found

    gradient, found = jax.grad(estimate, has_aux=True)(model)
    truth = Enumerated(model, 0.8, CLAMP)
    assert abs(found.log_z - truth.log_z) < 4 * found.standard_error < 0.1
    close(0.8 * gradient.fields, truth.means, 4 / found.effective_chains**0.5)


@pytest.mark.slow
def test_importance_sampling_on_a_long_ring_matches_its_transfer_matrix():
    found = pf.annealed_importance_sampling(pf.lattice(201, 0.5), KEY)
    assert abs(found.log_z - 201 * np.log(2 * np.cosh(0.5))) < 4 * found.standard_error < 0.2


def test_minima_have_a_length_and_say_what_they_left_out():
    model = pf.Ising(0.2 * (1 - np.eye(12)), np.full(12, 0.01))
    found = pf.minima(model)
    assert len(found) == found.count == 2
    assert [np.sign(each.means[0]) for each in found] == [1, -1]
    close(found[-1].log_z, jax.tree.map(lambda x: x[1], found).log_z, 0)
    assert {name: count for name, count in found.left_out.items() if count} == {"duplicate": 62}
    none = pf.minima(model, max_steps=0)
    assert (bool(none), none.left_out["out_of_steps"]) == (False, 64)
    with pytest.raises(IndexError, match=r"0 minima.*out_of_steps': 64"):
        none[0]


@pytest.mark.slow
def test_minima_can_be_traced_and_differentiated():
    model, temperatures = random_model(0, 12, 2.0, 0.1), np.array([0.3, 5.0, -1.0])
    batch = jax.jit(jax.vmap(lambda t: pf.minima(model, temperature=t)))(temperatures)
    eager = pf.minima(model, temperature=0.3)
    assert batch.count.tolist() == [len(eager), 1, 0]
    assert batch.left_out["invalid_input"].tolist() == [0, 0, 64]
    cold = jax.tree.map(lambda x: jax.device_put(np.asarray(x)[0]), batch)
    assert len(cold) == len(eager) > 1
    close(cold[:].log_z, eager.log_z, 1e-10)
    np.testing.assert_array_equal(pf.ground_state(model, cold), pf.ground_state(model, eager))
    gradient = jax.grad(lambda x: pf.minima(x, temperature=0.3)[0].log_z)(model)
    close(0.3 * gradient.fields, eager[0].means, 1e-10)
    with pytest.raises(TypeError, match=r"Use \.count"):
        len(batch)
