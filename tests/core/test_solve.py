import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import Enumerated, close, random_model, stack
from scipy.optimize import brentq

import plefka as pf

SOLVERS = [
    pf.Anderson(),
    pf.Damped(),
    pf.Sequential(),
    pf.Newton(),
    pf.Flow(),
    pf.Annealed(pf.Sequential(), [4.0, 2.0]),
]
each_solver = pytest.mark.parametrize("solver", SOLVERS, ids=lambda s: type(s).__name__)
CLAMP = (np.arange(8) % 4 == 0, np.where(np.arange(8) < 4, 1.0, -1.0))


def tap_image(model, means, temperature=1.0):
    w, h, m = (np.asarray(x, float) for x in (model.couplings, model.fields, means))
    return np.tanh((h + w @ m) / temperature - m * (w**2 @ (1 - m**2)) / temperature**2)


def ferromagnet(n, coupling):
    return pf.Ising(coupling / (n - 1) * (1 - np.eye(n)))


@pytest.mark.slow
@each_solver
def test_each_solver_solves_the_clamped_tap_equations(solver):
    model = random_model(0, 8, 0.8)
    solution = pf.solve(model, solver=solver, temperature=1.2, clamp=CLAMP)
    assert solution.converged
    expected = np.where(*CLAMP, tap_image(model, solution.means, 1.2))
    close(solution.means, expected, 2e-12)


@pytest.mark.slow
@each_solver
def test_a_ferromagnet_does_not_stay_on_its_saddle(solver):
    solution = pf.solve(ferromagnet(8, 1.5), pf.Weiss(), solver=solver)
    assert solution.converged
    close(abs(solution.means.mean()), brentq(lambda m: np.tanh(1.5 * m) - m, 0.1, 1), 1e-10)


def test_a_saddle_with_no_steps_left_is_reported():
    solution = pf.solve(ferromagnet(8, 1.5), pf.Weiss(), max_steps=0)
    assert solution.status == pf.Status.UNSTABLE
    assert not solution.converged


def test_a_saddle_is_found_where_no_uniform_direction_leads_away():
    signs = np.array([1, -1] * 4)
    model = pf.Ising(np.outer(signs, signs) * ferromagnet(8, 1.05).couplings)
    assert abs(pf.solve(model, pf.Weiss()).means @ signs) / 8 > 0.3


def test_a_sequential_step_is_one_sweep_of_equation_3_11():
    model, m = random_model(1, 8, 2), np.linspace(-0.9, 0.9, 8)
    found = pf.solve(model, pf.Weiss(), solver=pf.Sequential(), init=m, max_steps=1)
    for i in range(8):
        m[i] = np.tanh(model.couplings[i] @ m + model.fields[i])
    close(found.means, m, 1e-14)
    assert found.status == pf.Status.OUT_OF_STEPS


@given(st.integers(0, 10**6), st.floats(0, 6), st.floats(0, 3), st.floats(0.2, 5))
def test_weiss_converges_to_a_minimum_below_the_true_log_z(seed, scale, field_scale, temperature):
    model = random_model(seed, 8, scale, field_scale)
    solution = pf.solve(model, pf.Weiss(), temperature=temperature)
    assert solution.converged
    assert solution.log_z <= Enumerated(model, temperature).log_z + 1e-10
    root = np.sqrt(1 - np.asarray(solution.means) ** 2)
    assert np.linalg.eigvalsh(np.outer(root, root) * model.couplings / temperature)[-1] < 1 + 1e-6


@given(st.integers(0, 10**6), st.permutations(range(8)))
def test_relabelling_and_flipping_spins_carries_the_solution_along(seed, order):
    model, order = random_model(seed, 8, 0.4), np.array(order)
    signs = np.random.default_rng(seed).choice([-1, 1], 8)
    couplings = np.outer(signs, signs) * model.couplings[np.ix_(order, order)]
    first, second = pf.solve(model), pf.solve(pf.Ising(couplings, signs * model.fields[order]))
    close((second.means, second.log_z), (signs * first.means[order], first.log_z), 1e-10)


def test_clamped_spins_keep_their_energy():
    model = random_model(2, 8, 0.02)
    model = pf.Ising(model.couplings, model.fields, 2.0)
    solution = pf.solve(model, temperature=0.8, clamp=CLAMP)
    close(solution.log_z, Enumerated(model, 0.8, CLAMP).log_z, 1e-5)
    frozen = pf.solve(model, clamp=(np.ones(8, bool), CLAMP[1]))
    close(frozen.log_z, model.log_weight(CLAMP[1]), 1e-13)


def test_an_infinite_field_is_a_clamp_without_its_own_term():
    model = random_model(2, 8)
    infinite = pf.Ising(model.couplings, np.where(CLAMP[0], CLAMP[1] * np.inf, model.fields))
    finite = pf.Ising(model.couplings, np.where(CLAMP[0], 0, model.fields))
    first, second = pf.solve(infinite), pf.solve(finite, clamp=CLAMP)
    close((first.means, first.log_z), (second.means, second.log_z), 1e-13)
    close(pf.TAP()(infinite, first.means), -first.log_z, 1e-12)


def test_a_warm_start_picks_the_minimum_and_saves_the_steps():
    model = ferromagnet(8, 1.5)
    down = pf.solve(model, pf.Weiss(), init=np.full(8, -0.5))
    assert down.means.max() < -0.8
    assert pf.solve(model, pf.Weiss(), init=down).steps == 0


@pytest.mark.slow
@pytest.mark.parametrize("free_energy", [pf.TAP(), pf.Plefka(3)], ids=["TAP", "Plefka3"])
def test_a_stable_solution_outside_validity_is_flagged(free_energy):
    graph = np.kron(1 - np.eye(2), np.ones((4, 4)))  # bipartite, with four neighbours per spin
    solution = pf.solve(pf.Ising(3 * graph), free_energy, init=np.zeros(8))
    assert solution.status == pf.Status.OUTSIDE_VALIDITY
    assert not solution.converged
    assert pf.solve(pf.Ising(0.2 * graph), free_energy).converged


@pytest.mark.slow
def test_the_default_converges_on_100_sk_models_in_float32():
    def one(key):
        solution = pf.solve(pf.sherrington_kirkpatrick(key, 500, scale=0.8, field_scale=0.3))
        return solution.converged, solution.means

    with jax.enable_x64(False):
        converged, means = jax.lax.map(one, jax.random.split(jax.random.key(0), 100))
    assert means.dtype == np.float32
    assert converged.sum() == 100


def test_a_large_model_with_its_lagged_start_solves_the_true_equations():
    model = random_model(0, 1000, 0.6, dtype=np.float32)
    solution = pf.solve(model)
    assert solution.converged
    assert solution.means.dtype == solution.log_z.dtype == np.float32
    close(solution.means, tap_image(model, solution.means), 5e-6)


@pytest.mark.slow
def test_each_member_of_a_batch_has_its_own_status():
    good = random_model(0, 8)
    w, h = np.asarray(good.couplings), np.asarray(good.fields)
    members = [
        (w, h, 1.0, 100),
        (w, h, 1.0, 0),
        (w * np.nan, h, 1.0, 100),
        (np.triu(w), h, 1.0, 100),
        (w + np.eye(8), h, 1.0, 100),
        (w, h * np.nan, 1.0, 100),
        (w, h, -1.0, 100),
    ]
    batch = jax.vmap(
        lambda w, h, t, steps: pf.solve(pf.Ising(w, h), temperature=t, max_steps=steps)
    )
    solution = batch(*stack(members))
    assert solution.status.tolist() == [0, pf.Status.OUT_OF_STEPS] + [pf.Status.INVALID_INPUT] * 5
    close(solution.means[0], pf.solve(good).means, 1e-12)
    assert np.isnan(solution.log_z[2:]).all()


TRACES = []


class Counted(pf.AbstractFreeEnergy):
    """Naive mean field plus log(scale). It adds an entry to TRACES whenever it is traced."""

    scale: jax.Array = eqx.field(default=1.0, converter=jnp.asarray)

    def interaction(self, model, m):
        TRACES.append(None)
        return jnp.log(self.scale) - m @ model.apply(m) / 2


def test_a_free_energy_that_is_nan_is_never_converged():
    assert pf.solve(random_model(0, 8), Counted()).converged
    assert pf.solve(random_model(0, 8), Counted(-1.0)).status == pf.Status.NOT_FINITE


def test_new_values_temperatures_and_clamps_do_not_retrace():
    pf.solve(random_model(0, 8), Counted())
    first = len(TRACES)
    pf.solve(random_model(1, 8), Counted(), temperature=2, clamp=CLAMP, tol=1e-5, max_steps=7)
    pf.solve(random_model(2, 8), Counted(), temperature=np.float32(3), clamp=(~CLAMP[0], 1))
    assert len(TRACES) == first > 0


def test_a_solution_holds_no_copy_of_the_couplings():
    assert max(leaf.size for leaf in jax.tree.leaves(pf.solve(random_model(0, 8)))) == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0}, "temperature is 0.*positive.*anneal"),
        ({"temperature": -1.0}, "temperature is -1.0.*positive"),
        ({"temperature": [1, 2]}, "one number.*vmap"),
        ({"clamp": (np.ones(3, bool), np.ones(3))}, "needs shape.*each unit an entry"),
        ({"clamp": (CLAMP[0], np.zeros(8))}, r"clamped to 0.*2 \* x - 1"),
        ({"clamp": (np.arange(8), np.ones(8))}, "dtype.*booleans"),
        ({"init": np.zeros(3)}, "init has shape.*one mean for each spin"),
        ({"init": np.full(8, 2.0)}, "between -1 and 1"),
        ({"solver": pf.Newton}, "is the class Newton"),
        ({"free_energy": "tap"}, r"plefka.TAP\(\)"),
        ({"tol": -1}, "tol is -1"),
        ({"max_steps": 2.5}, "whole number"),
    ],
)
def test_bad_options_are_refused_with_cause_and_remedy(options, message):
    with pytest.raises(ValueError, match=message):
        pf.solve(random_model(0, 8), **options)


def test_a_model_edited_as_a_pytree_is_checked_too():
    model = eqx.tree_at(lambda m: m.couplings, random_model(0, 8), replace_fn=jnp.triu)
    with pytest.raises(ValueError, match="not symmetric"):
        pf.solve(model)
