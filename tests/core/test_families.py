"""RBM, Potts and triplet models, against sums over their states in plain NumPy."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import Summed, as_potts, close, random_family, random_model, slope, stack

import plefka as pf

FAMILIES = ("rbm", "potts", "triplets")
KEY = jax.random.key(0)


def clamp_for(model):
    n = len(model.fields)
    values = np.arange(n) % 3 if isinstance(model, pf.Potts) else (-1.0) ** np.arange(n)
    return np.isin(np.arange(n), (1, n - 1)), values


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_exact_matches_the_sum_with_a_clamp_and_a_temperature(family):
    model = random_family(family, 0, 1.5)
    truth = Summed(model, 0.7, clamp_for(model))
    solution = pf.solve(model, pf.Exact(), temperature=0.7, clamp=clamp_for(model))
    close((solution.log_z, solution.means), (truth.log_z, truth.means), 1e-12)
    close(pf.covariance(model, solution), truth.covariance, 1e-12)
    close(model.log_weight(truth.states), Summed(model).log_weights, 1e-12)


@pytest.mark.slow
def test_an_rbm_is_summed_over_its_smaller_layer_whichever_that_is():
    rng = np.random.default_rng(0)
    weights, a, b = rng.normal(0, 0.2, (300, 4)), rng.normal(size=300), rng.normal(size=4)
    hidden = np.array(list(itertools.product([-1, 1], repeat=4)))
    terms = hidden @ b + np.log(2 * np.cosh(hidden @ weights.T + a)).sum(axis=1)
    for model in pf.RBM(weights, a, b), pf.RBM(weights.T, b, a):
        close(pf.solve(model, pf.Exact()).log_z, np.logaddexp.reduce(terms), 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "free_energy", "rate"),
    [
        *((family, pf.Weiss(), 2) for family in FAMILIES),
        *((family, pf.TAP(), 3) for family in FAMILIES),
        ("rbm", pf.Plefka(3), 4),
        ("potts", pf.Bethe(), 3),
    ],
    ids=lambda x: type(x).__name__ if isinstance(x, pf.AbstractFreeEnergy) else str(x),
)
def test_errors_shrink_at_the_rate_of_the_order(family, free_energy, rate):
    def errors(scale):
        model = random_family(family, 1, scale)
        truth, solution = Summed(model), pf.solve(model, free_energy)
        assert solution.converged
        found = solution.log_z, solution.means, pf.covariance(model, solution)
        gaps = map(np.subtract, found, (truth.log_z, truth.means, truth.covariance))
        return np.array([np.abs(gap).max() for gap in gaps])

    # The leading term of one of them can nearly cancel, and then it shrinks faster.
    close(np.log2(errors(0.02) / errors(0.01)).min(), rate, 0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "free_energy", [pf.Weiss(), pf.TAP(), pf.Bethe(), pf.Exact()], ids=lambda x: type(x).__name__
)
def test_two_state_potts_and_an_rbm_equal_the_matching_ising(free_energy):
    rbm = random_family("rbm", 2, 0.7)
    ising, potts = rbm.to_dense(), as_potts(rbm.to_dense())
    mask, values = clamp_for(rbm)
    wanted = pf.solve(ising, free_energy, clamp=(mask, values))
    covariance = pf.covariance(ising, wanted)

    found = pf.solve(rbm, free_energy, clamp=(mask, values))
    close((found.log_z, found.means), (wanted.log_z, wanted.means), 1e-10)
    close(pf.covariance(rbm, found), covariance, 1e-10)
    tables = np.asarray(pf.pair_marginals(ising, wanted))
    close(pf.pair_marginals(rbm, found), tables[:4, 4:], 1e-10)

    found = pf.solve(potts, free_energy, clamp=(mask, (values > 0).astype(int)))
    means = np.asarray(found.means)
    close((found.log_z, 2 * means[:, 1] - 1), (wanted.log_z, wanted.means), 1e-10)
    close(4 * np.asarray(pf.covariance(potts, found))[:, 1, :, 1], covariance, 1e-10)
    close(pf.pair_marginals(potts, found), tables, 1e-10)
    close(jax.jit(free_energy)(potts, means), -wanted.log_z, 1e-9)


def test_higher_orders_of_an_rbm_equal_the_dense_ones():
    model, m = random_family("rbm", 3, 0.5), np.linspace(-0.8, 0.7, 7)
    terms = jax.jit(pf.Plefka(4).terms)
    close(terms(model, m), terms(model.to_dense(), m), 1e-14)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_an_rbm_is_solved_with_no_square_matrix(order):
    model = pf.RBM(np.zeros((37, 23)))
    text = jax.jit(lambda m: pf.solve(m, pf.Plefka(order)).log_z).lower(model).as_text()
    assert "37x23" in text
    assert not any(f"{n}x{n}" in text for n in (23, 37, 60))


def test_bethe_is_exact_on_a_potts_tree_with_states_ruled_out():
    model = random_family("potts", 4, 4.0)
    links = np.eye(5, k=1) + np.eye(5, k=-1)
    fields = model.fields.at[0, 2].set(-np.inf).at[3, 1].set(np.inf)
    tree = pf.Potts(model.couplings * links[:, None, :, None], fields, 0.3)
    truth, solution = Summed(tree), pf.solve(tree, pf.Bethe())
    assert solution.converged
    close((solution.log_z, solution.means), (truth.log_z, truth.means), 1e-9)
    close(pf.covariance(tree, solution), truth.covariance, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_through_a_solve_matches_finite_differences(family):
    model, direction = random_family(family, 5, 0.6), random_family(family, 6, 1.0)
    arrays = eqx.filter(direction, eqx.is_inexact_array)

    def loss(model):
        solution = pf.solve(model, clamp=clamp_for(model))
        return jnp.sum(solution.means**3) + solution.log_z

    def along(step):
        return loss(eqx.apply_updates(model, jax.tree.map(lambda x: step * x, arrays)))

    gradient = eqx.filter_grad(loss)(model)
    total = sum(map(np.vdot, jax.tree.leaves(gradient), jax.tree.leaves(arrays)))
    close(total, slope(along, 0.0), 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [pf.Sequential(), pf.Newton()], ids=["sequential", "newton"])
@pytest.mark.parametrize(
    ("family", "free_energy"), [("rbm", pf.TAP()), ("potts", pf.TAP()), ("potts", pf.Bethe())]
)
def test_other_solvers_reach_the_same_point(family, free_energy, solver):
    model = random_family(family, 7, 0.7)
    found = pf.solve(model, free_energy, solver=solver, clamp=clamp_for(model))
    assert found.converged
    close(found.means, pf.solve(model, free_energy, clamp=clamp_for(model)).means, 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("free_energy", [pf.Weiss(), pf.Bethe()], ids=["weiss", "bethe"])
def test_a_potts_ferromagnet_leaves_its_saddle(free_energy):
    model = pf.Potts(np.einsum("ij,ab->iajb", 1 - np.eye(5), 2 * np.eye(3)))
    solution = pf.solve(model, free_energy)
    assert solution.converged
    assert (solution.means.max(axis=1) > 0.99).all()
    assert len(set(np.argmax(solution.means, axis=1).tolist())) == 1


def test_potts_breaks_plefkas_condition_where_the_matching_ising_does():
    base = random_model(0, 7, field_scale=0.0)
    edge = np.linalg.eigvalsh(np.asarray(base.couplings) ** 2)[-1] ** -0.5
    for factor, status in (0.99, pf.Status.CONVERGED), (1.01, pf.Status.OUTSIDE_VALIDITY):
        potts = as_potts(pf.Ising(factor * edge * base.couplings))
        assert pf.solve(potts).status == status


@pytest.mark.slow
@given(st.integers(0, 1000), st.integers(0, 2))
def test_gauges_keep_every_log_weight(seed, state):
    model = random_family("potts", seed, 1.0)
    fields = np.array(model.fields)
    fields[0, (state + 1) % 3], fields[2, state] = -np.inf, np.inf
    model = pf.Potts(model.couplings, fields, 0.4)
    summed, relative = jax.device_get((model.zero_sum_gauge(), model.reference_gauge(state)))
    expected = Summed(model).log_weights
    for gauged in summed, relative:
        close(Summed(gauged).log_weights, expected, 1e-12)
        assert np.array_equal(gauged.couplings, gauged.couplings.transpose(2, 3, 0, 1))
    close(summed.couplings.sum(axis=1), np.zeros((5, 5, 3)), 1e-12)
    close(relative.couplings[:, state], np.zeros((5, 5, 3)), 1e-12)
    close(relative.offset, model.log_weight(np.full(5, state)), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("traced", [False, True])
def test_samples_follow_the_distribution(family, traced):
    model, count = random_family(family, 8, 1.0), 40_000
    truth = Summed(model, 1.3, clamp_for(model))

    def draw(model):
        return pf.sample(model, KEY, count, temperature=1.3, clamp=clamp_for(model))

    samples = np.asarray((eqx.filter_jit(draw) if traced else draw)(model))
    distinct, counts = np.unique(samples, axis=0, return_counts=True)
    seen = counts @ (distinct[:, None] == truth.states[None]).all(axis=2)
    possible = truth.p > 0
    assert seen[possible].sum() == count
    expected, freedom = count * truth.p[possible], possible.sum() - 1
    assert np.sum((seen[possible] - expected) ** 2 / expected) < freedom + 5 * (2 * freedom) ** 0.5


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_minima_round_to_the_best_state_and_sampling_finds_log_z(family):
    model = random_family(family, 9, 2.0)
    truth = Summed(model, clamp=clamp_for(model))
    found = pf.minima(model, temperature=0.2, clamp=clamp_for(model))
    assert np.array_equal(pf.ground_state(model, found), truth.states[truth.p.argmax()])
    sampled = pf.annealed_importance_sampling(model, KEY, clamp=clamp_for(model))
    assert abs(sampled.log_z - truth.log_z) < 4 * sampled.standard_error < 0.2


@pytest.mark.slow
def test_potts_thermodynamics_match_the_sum():
    model = random_family("potts", 10, 1.0)
    found, truth = pf.thermodynamics(model, [1.0], pf.Exact()), Summed(model)
    close(found.energy[0], -truth.p @ truth.log_weights, 1e-12)
    close(found.susceptibility[0], truth.covariance[:, 0, :, 0].sum(), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_float32_batches_converge_and_flag_a_bad_member(family):
    with jax.enable_x64(False):
        models = [random_family(family, seed, 0.4) for seed in range(20)]
        batch = stack(models)
        batch.offset[3] = np.nan
        solutions = jax.vmap(pf.solve)(batch)
    assert solutions.means.dtype == np.float32
    assert solutions.status.tolist() == [pf.Status.INVALID_INPUT * (i == 3) for i in range(20)]


W = np.zeros((2, 3, 2, 3))
WIDE_POTTS = pf.Potts(np.einsum("ij,ab->iajb", 1 - np.eye(25), np.eye(3)))
POTTS, TRIPLETS = pf.Potts(W), pf.TripletIsing([[0, 1, 2]], 1.0)


def changed(array, index, value=1.0):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pf.Potts(np.zeros((2, 2, 3, 3))), r"transpose\(0, 2, 1, 3\)"),
        (lambda: pf.Potts(W, np.zeros(2)), "one field for each state"),
        (lambda: pf.Potts(changed(W, (0, 1, 1, 2))), r"not symmetric: couplings\[0, 1, 1, 2\]"),
        (lambda: pf.Potts(changed(W, (1, 0, 1, 2))), r"diagonal: couplings\[1, 0, 1, 2\]"),
        (
            lambda: pf.Potts(W, changed(np.zeros((2, 3)), 1, -np.inf)),
            "unit 1 leave it with no possible",
        ),
        (lambda: POTTS.log_weight([0, 3]), "from 0 to 2"),
        (lambda: pf.solve(POTTS, clamp=(np.ones(2, bool), [0, -1])), "from 0 to 2"),
        (lambda: pf.solve(POTTS, init=np.ones((2, 3))), "sum to 1"),
        (lambda: pf.solve(POTTS, pf.Plefka(3)), "Use Weiss, TAP, Bethe or Exact"),
        (lambda: pf.solve(POTTS, pf.AdaptiveTAP()), "scalar units that are coupled in pairs"),
        (lambda: pf.solve(WIDE_POTTS, pf.Exact()), r"3\^25 states"),
        (lambda: pf.solve(TRIPLETS, pf.Bethe()), "Use Weiss, TAP or Exact"),
        (lambda: pf.TripletIsing([[0, 1]], 1.0), "3 columns"),
        (lambda: pf.TripletIsing([[0, 1, 0]], 1.0), "joins spin 0 to itself"),
        (lambda: pf.TripletIsing([[0, 1, 2], [2, 0, 1]], 1.0), "appears twice"),
        (lambda: pf.TripletIsing([[0, 1, 2]], 1.0, np.zeros((2, 2))), "there are 2 fields"),
        (lambda: pf.RBM(np.zeros((3, 2)), np.zeros(2), np.zeros(3)), "one visible field per row"),
        (lambda: pf.RBM(np.full((3, 2), np.nan)), r"weights\[0, 0\] is NaN"),
        (lambda: pf.RBM(np.zeros((3, 2))).features([0, 1, 1]), r"2 \* x - 1"),
        (lambda: pf.solve(pf.RBM(np.zeros((40, 30))), pf.Exact()), "30 units in the smaller layer"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
