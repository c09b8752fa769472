import jax
import numpy as np
import pytest
from oracles import Enumerated, close, random_model, stack
from scipy.optimize import root

import plefka as pf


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
    solution, g = pf.solve(model, pf.AdaptiveTAP()), lambda m: pf.AdaptiveTAP()(model, m)
    close(jax.jit(jax.grad(g))(solution.means), 0, 1e-10)
    close(
        np.linalg.inv(jax.jit(jax.hessian(g))(solution.means)), pf.covariance(model, solution), 1e-9
    )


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
    print(errors)
    assert errors[0] < errors[1]
