import equinox as eqx
import jax
import numpy as np
import pytest
from oracles import as_potts, close, random_model, slope, stack

import plefka as pf

MODEL = random_model(0, 7, 0.6)


@eqx.filter_jit
def hessian_of(free_energy, model, m):
    return jax.hessian(lambda m: free_energy(model, m))(m)


def spectrum(model, free_energy, m, free=slice(None)):
    deviation = np.sqrt(1 - np.asarray(m) ** 2)
    hessian = np.asarray(hessian_of(free_energy, model, m)) * np.outer(deviation, deviation)
    return np.linalg.eigh(hessian[free][:, free])


@pytest.mark.slow
@pytest.mark.parametrize(
    "free_energy", [pf.Weiss(), pf.TAP(), pf.Plefka(3), pf.Bethe(), pf.Exact()]
)
def test_the_softest_mode_is_that_of_the_dense_hessian(free_energy):
    solution = pf.solve(MODEL, free_energy)
    found, (values, vectors) = (
        pf.stability(MODEL, solution),
        spectrum(MODEL, free_energy, solution.means),
    )
    close(found.eigenvalue, values[0], 1e-9)
    close(abs(found.direction @ vectors[:, 0]), 1, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("free_energy", [pf.TAP(), pf.Bethe(), pf.Exact()])
def test_two_potts_states_are_as_stable_as_spins(free_energy):
    models = MODEL, as_potts(MODEL)
    close(*(pf.stability(x, pf.solve(x, free_energy)).eigenvalue for x in models), 1e-6)


def test_a_large_lattice_has_its_closed_form_in_float32():
    grid = pf.lattice((60, 60), np.float32(0.2), periodic=False)
    found = pf.stability(grid, pf.solve(grid, pf.Weiss()))
    close(found.eigenvalue, 1 - 0.8 * np.cos(np.pi / 61), 1e-5)
    assert np.all(found.direction > 0)


@pytest.mark.slow
def test_a_saddle_has_a_negative_eigenvalue_and_clamped_spins_are_left_out():
    ferromagnet = pf.Ising(0.3 * (1 - np.eye(7)))
    found = pf.stability(ferromagnet, pf.solve(ferromagnet, pf.Weiss(), max_steps=0))
    close(found.eigenvalue, 1 - 6 * 0.3, 1e-12)
    close(abs(found.direction), np.full(7, 7**-0.5), 1e-9)
    for count in 1, 4:  # one free spin is stiffer under TAP than an independent one is
        free = np.arange(7) < count
        solution = pf.solve(MODEL, clamp=(~free, np.ones(7)))
        means = np.where(free, solution.means, 1 - 1e-13)
        close(
            pf.stability(MODEL, solution).eigenvalue,
            spectrum(MODEL, pf.TAP(), means, free)[0][0],
            1e-9,
        )
    assert pf.stability(MODEL, pf.solve(MODEL, clamp=(np.ones(7, bool), 1))).eigenvalue == np.inf


@pytest.mark.slow
@pytest.mark.parametrize("free_energy", [pf.TAP(), pf.Bethe()])
def test_it_has_first_and_second_derivatives(free_energy):
    def figures(model, temperature):
        found = pf.stability(model, pf.solve(model, free_energy, temperature=temperature))
        return found.eigenvalue + found.direction[0]

    @jax.jit
    def derivatives(model, temperature):
        """Return the figures and their derivatives, in order, from one compiled program."""

        def first(temperature):
            return jax.value_and_grad(figures, 1)(model, temperature)[::-1]

        if isinstance(free_energy, pf.Bethe):  # Its second derivative is too slow to compile.
            return first(temperature)[::-1]
        (gradient, value), second = jax.value_and_grad(first, has_aux=True)(temperature)
        return value, gradient, second

    found, differences = derivatives(MODEL, 1.2), slope(lambda t: derivatives(MODEL, t), 1.2)
    close(found[1], differences[0], 1e-6)
    if isinstance(free_energy, pf.TAP):
        close(found[2], differences[1], 1e-5)


@pytest.mark.slow
def test_each_member_of_a_batch_has_its_own_and_another_models_is_refused():
    solutions = stack([pf.solve(MODEL), pf.solve(random_model(1, 7))])
    found = jax.vmap(pf.stability, (None, 0))(MODEL, solutions).eigenvalue
    close(found[0], pf.stability(MODEL, pf.solve(MODEL)).eigenvalue, 1e-10)
    assert np.isnan(found[1])
    with pytest.raises(ValueError, match=r"another model. Call solve"):
        pf.stability(random_model(1, 7), pf.solve(MODEL))
