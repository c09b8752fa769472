"""The default solver: as sure as Anderson's, in one program, with a second start where needed."""

import jax
import numpy as np
import pytest
from oracles import as_potts, close, random_model, stack

import plefka as pf

N = 16
SQUARE = np.asarray(pf.lattice((4, 4), 1.0).to_dense().couplings)


def hard_model(rng, kind):
    glass = np.asarray(random_model(rng.integers(2**31), N, 1.0).couplings)
    uniform, strength = (1 - np.eye(N)) / N, rng.uniform(0.1, 3)
    couplings = [
        rng.uniform(0.45, 1.1) * glass,  # around the transitions of Weiss and of TAP
        strength * glass,
        strength * uniform + 0.2 * glass,
        -3 * strength * uniform + 0.2 * glass,
        rng.choice([-1, 1]) * strength / 4 * SQUARE,
    ][kind]
    return pf.Ising(couplings, rng.choice([0, 0.01, 0.3]) * rng.normal(size=N) * (kind > 0))


@pytest.fixture(scope="module")
def hard_models():
    rng = np.random.default_rng(0)
    return [hard_model(rng, k % 5) for k in range(300)]


@jax.jit
def under_jit(model, free_energy, solver, max_steps):
    found = pf.solve(model, free_energy, solver=solver, max_steps=max_steps)
    return {"means": found.means, "steps": found.steps, "converged": found.converged}


@pytest.mark.slow
@pytest.mark.parametrize("free_energy", [pf.Weiss(), pf.TAP(), pf.Bethe()])
def test_it_converges_wherever_anderson_does_and_never_on_a_saddle(hard_models, free_energy):
    def solved(solver, max_steps):
        return stack([under_jit(model, free_energy, solver, max_steps) for model in hard_models])

    assert np.all(solved(None, 30)["steps"] <= 30)
    ours, theirs = solved(None, 1000), solved(pf.Anderson(), 1000)
    assert np.all(ours["converged"] >= theirs["converged"])
    hessians = jax.jit(jax.vmap(jax.hessian(free_energy, 1)))(stack(hard_models), ours["means"])
    deviations = np.sqrt(1 - ours["means"] ** 2)
    scaled = np.asarray(hessians) * deviations[:, None] * deviations[..., None]
    checked = ours["converged"] & (deviations.min(axis=1) > 1e-3)
    assert checked.sum() > 150
    assert np.linalg.eigvalsh(scaled[checked]).min() > -1e-6


def lowest_eigenvalue(w, m):
    """Of TAP's scaled Hessian, written out."""
    v = 1 - m**2
    stiffness = w + 2 * w**2 * np.outer(m, m) - np.diag(w**2 @ v)
    return np.linalg.eigvalsh(np.eye(len(m)) - np.sqrt(np.outer(v, v)) * stiffness)[0]


@pytest.mark.slow
@pytest.mark.parametrize("n", [7, 64, 256])  # each size has its own quick proof of stability
def test_no_quick_proof_passes_a_saddle_or_fails_a_minimum(n):
    rng = np.random.default_rng(0)
    w = (1 - np.eye(n)) / (n - 1) + np.asarray(random_model(0, n, 0.1).couplings)

    @jax.jit
    @jax.vmap
    def judged(temperature, fields, m):
        model = pf.Ising(w, fields)
        return pf.solve(model, temperature=temperature, init=m, max_steps=0, tol=1e-9).status

    for coldest, has_saddles in (0.5, True), (1.3, False):
        t, m = np.linspace(coldest, 1.5, 40)[:, None], rng.uniform(-0.5, 0.5, (40, n))
        fields = t * np.arctanh(m) - m @ w + m * ((1 - m**2) @ w**2) / t  # which make m stationary
        saddles = np.array([lowest_eigenvalue(w / a, b) < 0 for a, b in zip(t, m, strict=True)])
        assert saddles.any() == has_saddles
        expected = np.where(saddles, pf.Status.UNSTABLE, pf.Status.CONVERGED)
        np.testing.assert_array_equal(judged(t[:, 0], fields, m), expected)


@pytest.mark.slow
@pytest.mark.parametrize("free_energy", [pf.Weiss(), pf.TAP(), pf.Bethe()])
def test_a_unique_minimum_is_andersons_in_an_eager_call_and_under_jit(free_energy):
    frustrated = pf.Ising(-0.3 * (1 - np.eye(N)), np.full(N, 0.5))  # plain steps oscillate
    for model in random_model(0, N, 0.3), frustrated:
        eager, traced = pf.solve(model, free_energy), under_jit(model, free_energy, None, 1000)
        assert eager.steps == traced["steps"]
        expected = under_jit(model, free_energy, pf.Anderson(), 1000)["means"]
        close((eager.means, traced["means"]), (expected, expected), 1e-10)


@pytest.mark.slow
def test_eager_calls_share_one_program_however_hard_the_model_is(compilations):
    easy, saddle = random_model(0, 13), pf.Ising(0.1 * (1 - np.eye(13)))
    with compilations() as first:
        solution = pf.solve(easy)
    with compilations() as later:
        again = pf.solve(easy, init=solution, temperature=1.1, tol=1e-9)
        escaped = pf.solve(saddle)
    assert again.converged
    assert escaped.converged
    assert (len(first), len(later)) == (1, 0)


@pytest.mark.slow
def test_a_large_model_reaches_andersons_solution_whether_or_not_lagged_steps_gain():
    fields = np.random.default_rng(0).normal(0.5, 0.3, 70**2)

    def solved(coupling, solver):
        return pf.solve(pf.lattice((70, 70), coupling, fields), pf.Weiss(), solver=solver)

    couplings = np.array([0.05, -0.24])  # with the second, plain steps hardly gain
    ours, theirs = (jax.vmap(solved, (0, None))(couplings, x) for x in (None, pf.Anderson()))
    assert ours.converged.all()
    close(ours.means, theirs.means, 1e-10)


def spiked_wigner(seed, n=500, snr=3):
    """The posterior of ±1 signs x, given √(snr/n) xxᵀ plus symmetric unit noise."""
    rng = np.random.default_rng(seed)
    signs, noise = rng.choice([-1, 1], n), rng.normal(size=(n, n))
    upper = np.triu((snr / n) ** 0.5 * ((snr / n) ** 0.5 * np.outer(signs, signs) + noise), 1)
    return pf.Ising(upper + upper.T), signs


@pytest.mark.slow
def test_it_recovers_planted_signs_as_state_evolution_predicts():
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    overlap = 0.5
    for _ in range(200):
        overlap = weights @ np.tanh(3 * overlap + (3 * overlap) ** 0.5 * nodes) / weights.sum()
    found = [(pf.solve(model), signs) for model, signs in map(spiked_wigner, range(20))]
    overlaps = [abs(x.means @ signs) / 500 for x, signs in found if x.converged]
    assert len(overlaps) >= 19
    assert np.abs(np.array(overlaps) - overlap).max() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("as_model", [lambda ising: ising, as_potts])
def test_the_second_start_serves_spins_and_blocks_but_never_overrides_init(as_model):
    model = as_model(pf.Ising(3 * SQUARE))
    cold = pf.solve(model, history=True, max_steps=100)
    assert cold.converged
    assert abs(cold.log_z - pf.solve(model, pf.Weiss()).log_z) < 1e-6  # both are frozen
    history, steps = jax.device_get((cold.history, cold.steps))
    close(history.free_energies[steps - 1], -cold.log_z, 1e-10)
    assert np.isnan(history.residuals[steps:]).all()
    disordered = pf.solve(as_model(pf.Ising(0 * SQUARE)), history=True, max_steps=100).means
    warm = pf.solve(model, init=disordered, history=True, max_steps=100)
    assert warm.status == pf.Status.OUTSIDE_VALIDITY
    close(warm.means, disordered, 1e-12)


@pytest.mark.slow
def test_a_second_start_that_fails_leaves_the_first_result():
    glass = pf.Ising(random_model(0, 100, 1.3).couplings)
    found = pf.solve(glass)
    assert found.status == pf.Status.OUTSIDE_VALIDITY
    assert not found.means.any()


@pytest.mark.slow
def test_no_step_raises_the_free_energy_where_trials_flip_saturated_spins():
    def course(couplings, fields):
        model = pf.Ising(couplings, fields)
        return pf.solve(model, init=np.zeros(12), history=True, max_steps=300)

    models = stack([random_model(seed, 12, 30.0, 2.0) for seed in range(100)])
    found = jax.vmap(course)(models.couplings, models.fields)
    values = np.asarray(found.history.free_energies)
    has_escaped = np.asarray(found.history.residuals)[:, :-1] < 1e-11  # a push off a saddle
    rises = np.diff(values)[:, 1:][~has_escaped[:, 1:]]  # the first steps may be lagged ones
    assert np.isfinite(rises).sum() > 1000
    assert np.nanmax(rises) < 1e-3
