"""Factor graphs under each method, against their joint distributions."""

import equinox as eqx
import jax
import numpy as np
import pytest
from graphs import Joint, random_factors
from oracles import close, random_family

import plefka as pf

KEY = jax.random.key(0)
CLAMP = (np.arange(7) == 2, 0)
DIFFERENT = np.where(np.eye(2), -np.inf, 0)


@eqx.filter_jit
def log_weight(model, states):
    return model.log_weight(states)


@pytest.mark.slow
@pytest.mark.parametrize("free_energy", [pf.Exact(), pf.Bethe()], ids=["Exact", "Bethe"])
def test_a_tree_with_zeros_is_exact(free_energy):
    sides, factors = random_factors(0, zeros=0.25, tree=True)
    model, truth = pf.FactorGraph(sides, factors), Joint(sides, factors, 0.7, CLAMP)
    found = pf.solve(model, free_energy, temperature=0.7, clamp=CLAMP)
    assert found.converged
    close((found.log_z, found.means), (truth.log_z, truth.means), 1e-10)
    close(pf.covariance(model, found), truth.covariance, 1e-9)
    np.testing.assert_allclose(log_weight(model, truth.states), truth.log_weights, 1e-12)


@pytest.mark.slow
def test_gradients_by_the_tables_are_their_probabilities():
    sides, factors = random_factors(1, zeros=0.25, tree=True)
    truth, (scope, table) = Joint(sides, factors), factors[1]
    wanted = np.zeros_like(table)
    np.add.at(wanted, tuple(truth.states[:, scope].T), truth.p)

    def log_z(table):
        model = pf.FactorGraph(sides, [factors[0], (scope, table), *factors[2:]])
        return pf.solve(model, pf.Bethe()).log_z

    close(jax.jit(jax.grad(log_z))(table), wanted, 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("free_energy", [pf.Weiss(), pf.Bethe()], ids=["Weiss", "Bethe"])
def test_pairs_in_loops_are_a_potts_model(free_energy):
    potts = random_family("potts", 0, 0.8)
    couplings, fields, offset = jax.device_get((potts.couplings, potts.fields, potts.offset))
    pairs = [((i, j), couplings[i, :, j]) for i in range(5) for j in range(i)]
    model = pf.FactorGraph([3] * 5, [*pairs, *enumerate(fields), ((), offset)])

    def results(model):
        found = pf.solve(model, free_energy, temperature=1.2)
        return found.status, found.means, found.log_z, pf.stability(model, found).eigenvalue

    close(results(model), results(potts), 1e-7)
    value, uniform = eqx.filter_jit(free_energy), np.full((5, 3), 1 / 3)
    close(value(model, uniform), value(potts, uniform), 1e-9)


@pytest.mark.slow
def test_bethe_leaves_the_saddle_of_a_ferromagnet_in_float32():
    table = np.eye(2, dtype=np.float32)
    model = pf.FactorGraph([2] * 6, [((i, j), table) for i in range(6) for j in range(i)])
    found, wanted = pf.solve(model, pf.Bethe()), pf.solve(pf.Ising((1 - np.eye(6)) / 2), pf.Bethe())
    assert (found.converged, found.means.dtype) == (True, np.float32)
    close(np.abs(np.diff(found.means)[:, 0]), np.abs(wanted.means), 1e-5)


@pytest.mark.slow
def test_weiss_is_a_bound_where_it_is_finite():
    sides, factors = random_factors(2)
    found = pf.solve(pf.FactorGraph(sides, factors), pf.Weiss())
    assert found.converged
    assert 0 < Joint(sides, factors).log_z - found.log_z < 2
    model = pf.FactorGraph([2, 2], [((0, 1), DIFFERENT)])
    assert pf.solve(model, pf.Weiss()).status == pf.Status.NOT_FINITE


@pytest.mark.slow
def test_chains_keep_to_the_zeros():
    sides, factors = random_factors(3, zeros=0.1)
    model, truth = pf.FactorGraph(sides, factors), Joint(sides, factors, 1.5, CLAMP)
    options = {"temperature": 1.5, "clamp": CLAMP}
    drawn = pf.sample(model, KEY, 20_000, schedule=pf.Schedule([1.5], 50), **options)
    assert np.isfinite(log_weight(model, drawn)).all()
    close(np.eye(max(sides))[drawn].mean(axis=0), truth.means, 5 * 0.5 / 20_000**0.5)
    sampled = jax.device_get(pf.annealed_importance_sampling(model, KEY, **options))
    assert abs(sampled.log_z - truth.log_z) < 4 * sampled.standard_error < 0.2
    tempered = jax.device_get(pf.parallel_tempering(model, KEY, **options))
    assert abs(tempered.log_z - truth.log_z) < 4 * tempered.log_z_error < 0.2
    assert np.all(np.abs(tempered.means - truth.means) <= 5 * tempered.means_error + 1e-6)


def test_no_factors_and_the_list_of_them():
    close(pf.solve(pf.FactorGraph([2, 3], []), pf.Bethe()).log_z, np.log(6), 1e-14)
    sides, factors = random_factors(4, zeros=0.2)
    joint = [x for x in factors if len(x[0]) > 1]
    np.testing.assert_equal(jax.device_get(pf.FactorGraph(sides, factors).factors), joint)


@pytest.mark.slow
def test_impossible_evidence_spoils_its_own_member_alone():
    model = pf.FactorGraph([2, 2], [((0, 1), DIFFERENT)])

    def solve(values):
        return pf.solve(model, pf.Exact(), clamp=(np.ones(2, bool), values))

    found = jax.device_get(jax.jit(jax.vmap(solve))(np.array([[0, 1], [1, 1]])))
    assert found.status.tolist() == [pf.Status.CONVERGED, pf.Status.NO_DISTRIBUTION]
    assert found.log_z[0] == 0
    for call in [
        lambda clamp: pf.solve(model, pf.Bethe(), clamp=clamp),
        lambda clamp: pf.infer(model, clamp=clamp),
        lambda clamp: pf.sample(model, KEY, 1, clamp=clamp),
        lambda clamp: pf.ground_state(model, clamp=clamp),
    ]:
        with pytest.raises(ValueError, match="No state is possible"):
            call((np.ones(2, bool), 1))


@pytest.mark.parametrize(
    ("sides", "factors", "message"),
    [
        ([], [], "cardinalities must list"),
        ([2, 0], [], "at least 1"),
        ([2, 2], [np.zeros((2, 2))], "not a pair"),
        ([2, 2], [((0, 0), np.zeros((2, 2)))], "must be distinct"),
        ([2, 2], [((0, 2), np.zeros((2, 2)))], "from 0 to 1"),
        ([2, 3], [((0, 1), np.zeros((3, 2)))], r"need shape \(2, 3\)"),
        ([2], [(0, [np.nan, 0])], "NaN"),
        ([2], [(0, [-np.inf] * 2)], "No state is possible"),
        ([2, 2], [((0, 1), DIFFERENT)], "Use Exact, Bethe, Weiss"),
    ],
)
def test_bad_input_is_named(sides, factors, message):
    with pytest.raises(ValueError, match=message):
        pf.solve(pf.FactorGraph(sides, factors))


def test_a_zero_holds_against_many_factors():
    lean = np.array([[1.0, 1], [-1, -1]])
    leaves = [((k % 2, 2 + k), lean[:: 1 - k % 2 * 2]) for k in range(120)]
    model = pf.FactorGraph([2] * 122, [((0, 1), DIFFERENT[::-1]), *leaves])
    found = pf.solve(model, pf.Bethe())
    assert found.converged
    close(found.log_z, 121 * np.log(2), 1e-9)


def test_a_plan_serves_no_other_cardinalities():
    def chain(sides):
        return pf.FactorGraph(sides, [((i, i + 1), np.ones(sides[i : i + 2])) for i in range(19)])

    with pytest.raises(ValueError, match="prepared for another model"):
        pf.solve(chain([2] + [3] * 19), pf.Exact.for_graph(chain([3] * 20)))
