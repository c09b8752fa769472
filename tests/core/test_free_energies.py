import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import Enumerated, close, random_model, slope, stack, states
from scipy.optimize import root

import plefka as pf


def true_free_energy(couplings, means):
    """The Legendre transform of log Z."""
    fields = root(
        lambda h: Enumerated(pf.Ising(couplings, h)).means - means, np.arctanh(means), tol=1e-14
    ).x
    return fields @ means - Enumerated(pf.Ising(couplings, fields)).log_z


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, 2, 3, 4, 7])
def test_series_matches_the_reference_coefficients(order, shared):
    reference = json.loads(shared("reference/plefka_series.json").read_text())
    model, means, series = pf.Ising(reference["couplings"]), reference["means"], pf.Plefka(order)
    close(series(model, means), sum(reference["terms"][: order + 1]), 1e-10)
    close(series.terms(model, means), np.array(reference["terms"][1 : order + 1]), 1e-10)


@pytest.mark.parametrize("order", [1, 2, 3, 4])
@pytest.mark.float64
def test_the_remainder_is_of_the_next_order(order):
    couplings, means = np.asarray(random_model(1, 5, 1).couplings), np.linspace(-0.6, 0.7, 5)
    remainders = [
        pf.Plefka(order)(pf.Ising(a * couplings), means) - true_free_energy(a * couplings, means)
        for a in (0.04, 0.02, 0.01)
    ]
    coarse, fine = np.log2(np.divide(remainders[:-1], remainders[1:]))
    assert 2 * fine - coarse == pytest.approx(order + 1, abs=0.06)  # without the order after


@pytest.mark.slow
def test_errors_of_the_means_fall_with_the_order():
    published = {0.25: [0.012, 0.0008, 0.0002, 0.00005], 0.5: [0.095, 0.0086, 0.0035, 0.0014]}
    solve = jax.jit(jax.vmap(lambda m: [pf.solve(m, pf.Plefka(k)).means for k in (1, 2, 3, 4)]))
    s = states(16)

    def enumerated_means(couplings, fields):
        weights = np.exp(np.einsum("si,si->s", s @ couplings, s) / 2 + s @ fields)
        return weights @ s / weights.sum()

    for scale, expected in published.items():
        models = stack([random_model(seed, 16, scale) for seed in range(20)])
        exact = np.array([*map(enumerated_means, models.couplings, models.fields)])
        errors = np.median(np.sqrt(np.mean((np.array(solve(models)) - exact) ** 2, 2)), 1)
        assert np.all(np.diff(errors) < 0)
        np.testing.assert_allclose(np.log2(errors), np.log2(expected), atol=0.5)


@pytest.mark.slow
@pytest.mark.float64
def test_exact_g_is_the_legendre_transform_with_its_derivatives():
    model, means = random_model(2, 5, 1.5), np.linspace(-0.6, 0.7, 5)
    expected = true_free_energy(model.couplings, means) - np.asarray(model.fields) @ means
    close(pf.Exact()(model, means), expected, 1e-11)
    truth = Enumerated(model)
    twice = jax.jacfwd(lambda m: 2 * (jax.grad(pf.Exact(), 1)(model, m),), has_aux=True)
    hessian, gradient = jax.jit(twice)(truth.means)
    close(gradient, 0, 1e-10)
    close(hessian, np.linalg.inv(truth.covariance), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("n", [1, 2, 7])
def test_exact_solve_is_enumeration(n):
    model = random_model(3, n, 2) if n > 1 else pf.Ising([[0.0]], [0.4], 1.5)
    clamp = (np.arange(n) == 1, -np.ones(n))
    truth, solution = (
        Enumerated(model, 0.7, clamp),
        pf.solve(model, pf.Exact(), temperature=0.7, clamp=clamp),
    )
    assert solution.converged
    close((solution.means, solution.log_z), (truth.means, truth.log_z), 1e-12)
    close(pf.covariance(model, solution), truth.covariance, 1e-12)


@pytest.mark.slow
def test_exact_reaches_24_spins_on_a_chain():
    bonds = np.random.default_rng(0).normal(size=23)
    model = pf.Ising(np.diag(bonds, 1) + np.diag(bonds, -1))
    solution = pf.solve(model, pf.Exact())
    close(solution.log_z, np.log(2) + np.sum(np.log(2 * np.cosh(bonds))), 1e-10)
    close(pf.covariance(model, solution)[10, 13], np.prod(np.tanh(bonds[10:13])), 1e-12)


@pytest.mark.slow
def test_exact_refuses_a_model_past_its_limit():
    with pytest.raises(ValueError, match=r"limit is 30 spins.*TAP"):
        pf.solve(random_model(0, 31), pf.Exact())


class Tempered(pf.AbstractFreeEnergy):
    """TAP with a reaction term of adjustable strength, as a user would write it."""

    strength: jax.Array

    def interaction(self, model, m):
        v = 1 - m**2
        return -m @ model.apply(m) / 2 - self.strength * v @ model.apply(v, power=2) / 4


@pytest.mark.slow
@pytest.mark.parametrize(("strength", "builtin"), [(0.0, pf.Weiss()), (1.0, pf.TAP())])
def test_a_users_free_energy_agrees_with_the_closed_forms(strength, builtin):
    model, options = random_model(4, 6), {"temperature": 1.3}
    mine = pf.solve(model, Tempered(jnp.asarray(strength)), **options)
    theirs = pf.solve(model, builtin, **options)
    close((mine.means, mine.log_z), (theirs.means, theirs.log_z), 1e-11)
    close(pf.covariance(model, mine), pf.covariance(model, theirs), 1e-10)


@pytest.mark.float64
def test_a_users_free_energy_is_differentiable_by_its_own_parameter():
    model = random_model(4, 6)

    @jax.jit
    @jax.value_and_grad
    def loss(strength):
        solution = pf.solve(model, Tempered(strength))
        return solution.means[0] + solution.log_z + pf.covariance(model, solution)[1, 2]

    close(loss(0.6)[1], slope(lambda x: loss(x)[0], 0.6), 1e-9)


def test_a_subclass_of_tap_is_solved_with_its_own_interaction():
    class Uncoupled(pf.TAP):
        def interaction(self, model, m):
            return 0 * m.sum()

    model = random_model(4, 6)
    close(pf.solve(model, Uncoupled()).means, np.tanh(model.fields), 1e-12)


@pytest.mark.parametrize("order", [0, 1.5, 99])
def test_an_order_that_does_not_exist_is_refused(order):
    with pytest.raises(ValueError, match="order is"):
        pf.Plefka(order)
