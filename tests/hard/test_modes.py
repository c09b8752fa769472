"""Conditioning, mixtures, the upper bound and tempering, against known answers."""

import equinox as eqx
import jax
import numpy as np
import pytest
from graphs import Joint, curie_weiss, random_factors
from hypothesis import given
from hypothesis import strategies as st
from oracles import Enumerated, Summed, close, random_family, random_model, slope
from parts import example, some_clamp, symmetric

import plefka as pf

KEY = jax.random.key(0)


def ferromagnet(n, coupling=2.0, field=0.01):
    model = pf.Ising(coupling / n * (1 - np.eye(n)), np.full(n, field))
    return model, *curie_weiss(n, coupling / n, field)


def wheel():
    """A hub on a path, which is a tree without it."""
    rng = np.random.default_rng(0)
    edges = [(3, i) for i in (0, 1, 2, 4, 5, 6)] + [(0, 1), (1, 2), (2, 4), (4, 5), (5, 6)]
    return pf.SparseIsing(edges, rng.choice([-1.0, 1.0], 11), rng.normal(0, 0.5, 7))


@pytest.mark.slow
def test_conditioning_on_a_cutset_is_exact_with_its_derivatives():
    model, method = wheel(), pf.Conditioned(pf.Bethe(), 2)
    options = {"temperature": 1.3, "clamp": (np.arange(7) == 6, -1.0)}
    truth, found = (
        Enumerated(model.to_dense(), *options.values()),
        pf.solve(model, method, **options),
    )
    assert found.converged
    close((found.log_z, found.means), (truth.log_z, truth.means), 1e-11)
    close(np.exp(found.log_marginals)[:, 1], (1 + truth.means) / 2, 1e-11)
    close(pf.covariance(model, found), truth.covariance, 1e-10)

    def means(fields):
        return pf.solve(
            pf.SparseIsing(model.edges, model.couplings, fields), method, **options
        ).means

    close(jax.jit(jax.jacrev(means))(model.fields), truth.covariance / 1.3, 1e-10)


@pytest.mark.slow
def test_conditioning_skips_states_that_cannot_occur():
    sides, factors = random_factors(5, 4, 5, zeros=0.3)
    found = pf.solve(pf.FactorGraph(sides, factors), pf.Conditioned(pf.Bethe(), 3))
    truth = Joint(sides, factors)
    assert found.converged
    close((found.log_z, found.means), (truth.log_z, truth.means), 1e-9)


@pytest.mark.slow
@given(seed=st.integers(0, 10**6), scale=st.floats(0.1, 4))
def test_the_bounds_are_in_order(seed, scale):
    model = random_model(seed, 8, scale)
    weiss, upper = (
        pf.solve(model, pf.Weiss()),
        pf.solve(model, pf.TreeReweighted(), max_steps=10**5),
    )
    conditioned = pf.solve(model, pf.Conditioned(pf.Weiss(), 3), init=weiss)
    assert upper.converged & conditioned.converged
    assert weiss.log_z <= conditioned.log_z <= Enumerated(model).log_z <= upper.log_z


@pytest.mark.slow
def test_the_upper_bound_is_exact_on_a_tree_and_stationary_in_loops():
    model = pf.lattice(6, [1, -2, 0.5, 0, 1.0], np.linspace(-1, 1, 6), periodic=False).to_dense()
    found, truth = pf.solve(model, pf.TreeReweighted()), Enumerated(model)
    close((found.log_z, found.means), (truth.log_z, truth.means), 1e-6)
    for model in wheel(), random_family("potts", 0, 1.0):
        method = pf.TreeReweighted()
        found = pf.solve(model, method)
        close(eqx.filter_jit(method)(model, found.means), -float(found.log_z), 1e-8)

        def log_z(t, model=model, method=method):
            return pf.solve(model, method, temperature=t).log_z

        close(jax.jit(jax.grad(log_z))(1.0), slope(log_z, 1.0), 1e-6)
    assert found.log_z > Summed(model).log_z
    spins, found = wheel(), pf.solve(wheel(), method)
    responses = eqx.filter_jit(jax.vmap(pf.response, (None, None, 0)))(spins, found, np.eye(7))
    close(pf.covariance(spins, found), responses, 1e-9)


def test_the_upper_bound_holds_on_a_graph_too_large_to_invert():
    found = pf.solve(pf.lattice(4000, 0.5), pf.TreeReweighted())
    assert 0 < found.log_z / 4000 - np.log(2 * np.cosh(0.5)) < 0.06


@pytest.mark.slow
def test_a_mixture_weighs_both_modes_and_a_repeated_one_once():
    model, log_z, mean = ferromagnet(36)
    found = pf.minima(model, n_starts=8)
    mixed = pf.mixture(model, found)
    assert len(found) == 2
    assert found[0].log_z + 0.3 < mixed.log_z < log_z
    close(mixed.means.mean(), mean, 0.005)
    again = pf.mixture(model, found[np.array([0, 1, 0])])
    close((again.log_z, again.means), (mixed.log_z, mixed.means), 1e-9)

    def mixed_log_z(field):
        model = pf.Ising(ferromagnet(36)[0].couplings, field + np.zeros(36))
        return pf.mixture(model, pf.minima(model, n_starts=8)).log_z

    close(jax.jit(jax.grad(mixed_log_z))(0.01), mixed.means.sum(), 1e-8)


@pytest.mark.slow
def test_tempering_weighs_the_modes_of_a_ferromagnet():
    model, log_z, mean = ferromagnet(36)
    found = jax.device_get(pf.parallel_tempering(model, KEY))
    assert found.r_hat < 1.05
    assert abs(found.log_z - log_z) < 4 * found.log_z_error < 0.2
    assert np.all(np.abs(found.means - mean) < 4 * found.means_error)
    assert abs(found.samples.mean() - mean) < 4 * found.means_error.mean() < 0.1
    assert np.ptp(found.swap_rates) < 0.1
    assert (found.samples.shape, found.temperatures[0], found.temperatures[-1]) == (
        (8192, 36),
        np.inf,
        1,
    )


@pytest.mark.slow
@pytest.mark.optimised
def test_a_long_run_of_tempering_has_no_bias():
    model, _, mean = ferromagnet(36)
    found = jax.device_get(pf.parallel_tempering(model, KEY, 300_000))
    assert abs(found.means.mean() - mean) < 4 * found.means_error.mean() < 0.02


def test_replicas_that_cannot_swap_are_found_out():
    with pytest.warns(UserWarning, match="sets of replicas disagree"):
        found = pf.parallel_tempering(ferromagnet(60, 3.0)[0], KEY, 1000, n_rungs=2)
    assert found.r_hat > 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Discrete", "Stacked"])
def test_tempering_and_sampled_thermodynamics_of_other_units(name):
    model, truth = example(name, symmetric(0, 4, 0.25))
    clamp, temperatures = some_clamp(name), [1.3, 0.8]
    found = jax.device_get(pf.parallel_tempering(model, KEY, temperature=0.8, clamp=clamp))
    exact = truth(0.8, clamp)
    assert abs(found.log_z - exact.log_z) < 4 * found.log_z_error < 0.1
    assert np.all(np.abs(found.means - exact.means) <= 5 * found.means_error + 1e-9)
    curve = jax.device_get(pf.thermodynamics(model, temperatures, clamp=clamp, key=KEY))
    assert curve.converged.all()
    for k, t in enumerate(temperatures):
        exact = truth(t, clamp)
        energy = -exact.p @ exact.log_weights
        capacity = exact.p @ (exact.log_weights + energy) ** 2 / t**2
        close((curve.log_z[k], curve.energy[k]), (exact.log_z, energy), 0.03)
        close(curve.magnetisation[k], exact.means.sum(), 0.05)
        wanted = capacity, exact.covariance.sum() / t
        np.testing.assert_allclose((curve.heat_capacity[k], curve.susceptibility[k]), wanted, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jax.jit(pf.infer)(x), "cannot be traced"),
        (lambda x: pf.infer(x, budget=0), "positive number of seconds"),
        (lambda x: pf.infer(example("Gaussian", np.zeros((4, 4)))[0]), "list of states"),
        (lambda x: pf.solve(x, pf.Conditioned(pf.Bethe(), 17)), "Lower k"),
        (lambda x: pf.Conditioned(pf.Bethe, 2), "the class Bethe"),
        (lambda x: pf.parallel_tempering(x, KEY, init=np.ones(20)), "up to 16 rows"),
        (lambda x: pf.thermodynamics(x, [1.0], pf.TAP(), key=KEY), "Leave one"),
        (
            lambda x: pf.mixture(x, jax.vmap(lambda t: pf.solve(x, temperature=t))(np.r_[1.0, 2])),
            "different temperatures",
        ),
        (lambda x: pf.mixture(x, pf.solve(x, max_steps=0)), "No solution has converged"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(random_model(0, 20))
