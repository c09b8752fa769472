import jax
import numpy as np
import pytest
from oracles import Enumerated, close, random_model, stack
from parts import BlumeCapel, Ring, example, symmetric
from scipy.optimize import root

import plefka as pf
from plefka._fixed_point.driver import Plan
from plefka._free_energy.adaptive_tap.screening import screen_low_rank
from plefka._models.clamp import as_clamp

# log Z and the means from version 0.2.0, which found the reactions by a solve within each step.
RELEASED = [
    6.25378104175,
    -0.89867185576,
    0.99723753081,
    -0.69472324622,
    -0.11782807817,
    0.98942603855,
]


@pytest.mark.slow
def test_g_is_the_maximum_over_the_diagonal():
    model, m = random_model(0, 6, 1.2), np.linspace(-0.6, 0.7, 6)
    w, v = np.asarray(model.couplings), 1 - m**2
    best = root(lambda x: np.diag(np.linalg.inv(np.diag(x) - w)) - v, 1 / v + 1, tol=1e-13).x
    reaction = np.linalg.slogdet(np.diag(best) - w)[1] - best @ v + np.log(v).sum() + 6
    close(pf.AdaptiveTAP()(model, m), pf.Weiss()(model, m) + reaction / 2, 1e-11)


@pytest.mark.slow
def test_the_closed_forms_agree_with_autodiff_of_g():
    model = random_model(0, 6, 0.8)
    solution = pf.solve(model, pf.AdaptiveTAP())
    twice = jax.jacfwd(lambda m: 2 * (jax.grad(pf.AdaptiveTAP(), 1)(model, m),), has_aux=True)
    hessian, gradient = jax.jit(twice)(solution.means)
    close(gradient, 0, 1e-10)
    close(np.linalg.inv(hessian), pf.covariance(model, solution), 1e-9)


@pytest.mark.slow
def test_it_beats_tap_on_hopfield_couplings_in_float32():
    def hopfield(rng):
        couplings = 0.6 * pf.hebb(rng.choice([-1.0, 1.0], (4, 14))).couplings
        return pf.Ising(couplings.astype(np.float32), rng.normal(0, 0.2, 14).astype(np.float32))

    models = [hopfield(np.random.default_rng(seed)) for seed in range(20)]
    exact = np.array([Enumerated(model).means for model in models])
    adaptive, plain = (
        jax.vmap(lambda m, g=g: pf.solve(m, g))(stack(models)) for g in (pf.AdaptiveTAP(), pf.TAP())
    )
    assert adaptive.converged.all()
    errors = [np.median(np.abs(x.means - exact).mean(axis=1)) for x in (adaptive, plain)]
    assert errors[0] < errors[1]


def test_spins_agree_with_the_first_release():
    found = pf.solve(random_model(3, 5, 1.0), pf.AdaptiveTAP(), temperature=0.9)
    close((found.log_z, found.means), (RELEASED[0], np.array(RELEASED[1:])), 1e-10)


@pytest.mark.slow
def test_strong_couplings_and_saturated_spins_converge_to_stationary_points_of_g():
    models = [random_model(seed, 6, scale) for seed, scale in enumerate([1.5, 2, 2.5, 3] * 3)]
    models += [pf.Ising(x.couplings, 500 * x.fields) for x in models[:2]]
    found = jax.vmap(lambda x: pf.solve(x, pf.AdaptiveTAP()))(stack(models))
    assert found.converged.all()
    close(np.tanh(found.local_fields), found.means, 1e-12)
    close(jax.jit(jax.vmap(pf.AdaptiveTAP()))(stack(models), found.means), -found.log_z, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver", [pf.Damped(), pf.Newton(), pf.Sequential(), pf.Flow()], ids=lambda x: type(x).__name__
)
def test_each_solver_recovers_from_a_start_that_has_no_distribution(solver):
    model = pf.Ising(0.35 * (1 - np.eye(6)), np.linspace(0.1, 0.3, 6))
    start, expected = (pf.solve(model, pf.AdaptiveTAP(), max_steps=k) for k in (0, 100))
    assert start.residual > 1e20
    assert start.status == pf.Status.OUT_OF_STEPS
    found = pf.solve(model, pf.AdaptiveTAP(), solver=solver)
    assert found.converged
    close(found.means, expected.means, 1e-9)


@pytest.mark.slow
def test_saddles_are_told_from_minima_and_left():
    # Two columns are nearly the same, so either can explain the observations.
    design = np.array([[1, 1.05], [1, 0.95]])
    model = pf.linear_regression(pf.units.Discrete([0, 1, 3]), design, [1.0, 1.0], 0.05)
    equations = pf.AdaptiveTAP()._equations(model, np.ones(()), as_clamp(None, model))
    step = jax.jit(lambda x: equations.evaluate(x.reshape(2, 2)).step.ravel())

    @jax.jit
    def examine(x):
        point, plan = equations.evaluate(x), Plan(np.array(1e-9), np.array(500))
        lowest = jax.numpy.linalg.eigvalsh(jax.vmap(equations.hessian(x))(np.eye(2)))[0]
        after = equations.run(pf.Automatic(), None, x, plan)
        return equations.instability(point, True)[0], lowest, point.value, after

    outcomes = set()
    for fraction in np.linspace(0, 1, 11):
        found = root(step, [fraction, 1 - fraction, 0.15, 0.15], tol=1e-13)
        if np.abs(found.fun).max() < 1e-11:
            unstable, lowest, value, after = examine(found.x.reshape(2, 2))
            assert unstable == (lowest < 0) == (after.value < value - 1e-6)
            assert after.residual <= 1e-9
            assert not after.unstable
            outcomes.add(bool(unstable))
    assert outcomes == {True, False}


@pytest.mark.slow
def test_g_of_units_with_three_states_has_the_solution_as_its_minimum():
    model, _ = example("Discrete", symmetric(0, 4, 0.4))
    found = pf.solve(model, pf.AdaptiveTAP(), temperature=0.8)

    def g(m):
        return pf.AdaptiveTAP()(model, m, temperature=0.8)

    def twice(m):
        value, slope = jax.value_and_grad(g)(m)
        return slope, (value, slope)

    hessian, (value, slope) = jax.jit(jax.jacfwd(twice, has_aux=True))(found.means)
    close((value, slope), (-found.log_z, np.zeros(4)), 1e-9)
    close(np.linalg.inv(hessian), pf.covariance(model, found), 1e-9)
    root = np.sqrt(model.scaled(1 / 0.8).variances(found.means))
    lowest = np.linalg.eigvalsh(np.outer(root, root) * hessian)[0]
    close(pf.stability(model, found).eigenvalue, lowest, 1e-8)
    close(model.units.means_at(found.local_fields, np.array(1 / 0.8)), found.means, 1e-10)


@pytest.mark.slow
def test_conditioning_on_all_but_one_unit_is_exact():
    model, truth = example("Discrete", symmetric(0, 4, 0.8))
    found = pf.solve(model, pf.Conditioned(pf.AdaptiveTAP(), 3), temperature=0.8)
    close((found.log_z, found.means), (truth(0.8).log_z, truth(0.8).means), 1e-10)
    close(np.exp(found.log_marginals)[2], truth(0.8).marginal(2), 1e-10)


@pytest.mark.parametrize("sign", [1, -1])
def test_patterns_give_the_factorisation_of_their_matrix(sign):
    factorise = jax.jit(screen_low_rank, static_argnums=0)
    outcomes = set()
    for seed in range(40):
        rng = np.random.default_rng(seed)
        patterns, deviations = rng.normal(size=(3, 7)), rng.uniform(0, 0.7, 7) * (np.arange(7) > 0)
        w = sign * (patterns.T @ patterns) * (1 - np.eye(7))
        matrix = np.eye(7) - np.outer(deviations, deviations) * w
        found, is_proper = factorise(sign, patterns, deviations), np.linalg.eigvalsh(matrix)[0] > 0
        assert found.is_proper.all() == is_proper
        assert np.isfinite(found.diagonal).all()
        outcomes.add(is_proper)
        if is_proper:
            expected = w @ np.linalg.inv(np.eye(7) - deviations[:, None] ** 2 * w)
            close((found.matrix(), found.diagonal), (expected, np.diag(expected)), 1e-8)
            close(np.prod(found.pivots), np.linalg.det(matrix), 1e-10)
    assert outcomes == {True, False}


def test_units_without_a_right_tilt_are_refused_by_its_name():
    class Forgetful(BlumeCapel):
        def tilted_log_partition(self, field, precision, beta):
            return self.log_partition(field, beta) - precision

    with pytest.raises(ValueError, match=r"AdaptiveTAP needs .* Define `tilted_log_partition`"):
        pf.solve(pf.Model(BlumeCapel(0.3), Ring(0.1), np.zeros(3)), pf.AdaptiveTAP())
    with pytest.raises(ValueError, match="tilted_log_partition does not agree"):
        pf.Model(Forgetful(0.3), Ring(0.1), np.zeros(3))
