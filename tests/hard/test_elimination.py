"""Variable elimination, against enumeration and transfer matrices."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from graphs import Joint, random_factors, torus_log_z
from oracles import as_potts, close, slope
from scipy.special import comb

import plefka as pf
from plefka._exact import elimination, program, run
from plefka._models.clamp import as_clamp
from plefka._sample.chains import clamped_chains

KEY = jax.random.key(0)


def glass(shape, seed=0):
    rng, model = np.random.default_rng(seed), pf.lattice(shape)
    return pf.lattice(shape, rng.normal(size=len(model.edges)), rng.normal(0, 0.3, shape))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_any_graph_gives_its_sums_samples_and_best_state(seed, monkeypatch):
    monkeypatch.setattr(program, "_SEGMENT", 1 if seed % 2 else 2**20)  # with checkpoints
    sides, factors = random_factors(seed, 8, 10, zeros=0.2)
    model, clamp = pf.FactorGraph(sides, factors), (np.arange(8) == seed, 0)
    truth, clamped = Joint(sides, factors, 1, clamp), as_clamp(clamp, model)
    plan = elimination.plan(model, clamped)
    assert (len(plan.schedule) > 1) == bool(seed % 2)

    @eqx.filter_jit
    def results(model, clamped, best):
        chains = clamped_chains(model, clamped)[0]
        return elimination.marginals(plan, chains.model, chains.clamp), model.log_weight(best)

    found = results(model, clamped, pf.ground_state(model, clamp=clamp))
    close(found, (truth.log_z, truth.means, truth.log_weights[truth.p.argmax()]), 1e-12)
    drawn = np.ravel_multi_index(np.asarray(pf.sample(model, KEY, 50_000, clamp=clamp)).T, sides)
    counts, expected = np.bincount(drawn, minlength=len(truth.p)), 50_000 * truth.p
    assert np.all(np.abs(counts - expected) <= 5 * np.sqrt(expected) + 2 * (expected > 0))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tol"), [(np.float64, 1e-11), (np.float32, 2e-5)])
def test_a_torus_has_the_log_z_of_its_transfer_matrix(dtype, tol):
    found = pf.solve(pf.lattice((6, 6), dtype(1), dtype(0)), pf.Exact(), temperature=2.2)
    assert (found.converged, found.means.dtype) == (True, dtype)
    close((found.log_z, found.means), (torus_log_z(6, 1 / 2.2), np.zeros(36)), tol)


def test_a_long_chain_keeps_its_digits_in_float32():
    model = pf.lattice(5000, np.float32(3), np.float32(0.002), periodic=False)
    odds = np.sinh(0.002) / np.sqrt(np.sinh(0.002) ** 2 + np.exp(-12))
    close(np.asarray(pf.infer(model).means)[2500], odds, 2e-4)


@pytest.mark.slow
def test_derivatives_of_every_mode_and_batches_are_those_of_enumeration():
    sparse = glass((3, 7))
    direction = np.random.default_rng(1).normal(size=21)

    def results(dense):
        def log_z(x):
            model = pf.SparseIsing(sparse.edges, x[0] * sparse.couplings, x[1] * direction)
            return pf.solve(
                model.to_dense() if dense else model, pf.Exact(), temperature=x[2]
            ).log_z

        third = jax.grad(lambda x: jax.grad(lambda x: jax.grad(log_z)(x)[0])(x)[1])
        both = jax.jit(jax.vmap(lambda x: (log_z(x), jax.hessian(log_z)(x), third(x))))
        points = np.array([[1.0, 0.2, 1.5], [0.5, 0.0, 0.9]])
        assert ("derivative_of_marginals" in str(jax.make_jaxpr(both)(points))) != dense
        return both(points)

    close(results(False), results(True), 1e-8)


@pytest.mark.slow
def test_covariance_pair_marginals_and_a_clamp():
    model, clamp = glass((3, 7)), (np.arange(21) % 10 == 3, -1.0)
    found, wanted = (pf.solve(x, pf.Exact(), clamp=clamp) for x in (model, model.to_dense()))
    close(np.exp(found.log_marginals), np.exp(wanted.log_marginals), 1e-12)
    matrix = np.asarray(pf.covariance(model.to_dense(), wanted))
    close(pf.covariance(model, found), matrix, 1e-11)
    products = (matrix + np.outer(wanted.means, wanted.means))[*np.asarray(model.edges).T]
    close(np.einsum("eab,a,b", pf.pair_marginals(model, found), [-1, 1], [-1, 1]), products, 1e-11)


def test_traced_edges_need_a_plan_which_serves_no_other_graph():
    model, solve = glass((6, 6)), jax.jit(lambda model, exact: pf.solve(model, exact))
    with pytest.raises(ValueError, match=r"Exact\.for_graph"):
        solve(model, pf.Exact())
    exact = pf.Exact.for_graph(glass((6, 6), 1))
    close(solve(model, exact).means, pf.solve(model, pf.Exact()).means, 1e-13)
    moved = eqx.tree_at(lambda x: x.edges, model, (np.asarray(model.edges) + 1) % 36)
    assert solve(moved, exact).status == pf.Status.NOT_FINITE


@pytest.mark.slow
def test_the_zeros_of_a_matrix_are_used_but_never_differentiated():
    sparse = glass((6, 6))
    model = sparse.to_dense()
    found = pf.solve(model, pf.Exact())
    close(found.log_z, pf.solve(sparse, pf.Exact()).log_z, 1e-11)
    pairs = np.asarray(pf.pair_marginals(model, found))[..., 0, 0]
    assert np.array_equal(np.isnan(pairs), np.asarray(model.couplings) + np.eye(36) == 0)

    def log_z(t):
        return pf.solve(model, pf.Exact(), temperature=t).log_z

    close(jax.jit(jax.grad(log_z))(1.3), slope(log_z, 1.3), 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["convolution", "layered", "triplets"])
def test_other_parts_are_eliminated(kind):
    rng, spin_1 = np.random.default_rng(0), pf.units.Discrete([-1, 0, 1], [0.2, 0, -0.1])
    model = {
        "convolution": pf.Model(spin_1, pf.operators.Convolution([0.7, 0, 0.7], 41), np.zeros(41)),
        "layered": pf.Model(spin_1, pf.operators.Layered([[[0.7]]] * 40), np.zeros(41)),
        "triplets": pf.TripletIsing(np.arange(40)[:, None] + [0, 1, 2], k := rng.normal(size=40)),
    }[kind]
    measure = np.exp([0.2, 0, -0.1])
    matrix = np.exp(0.7 * np.outer([-1, 0, 1], [-1, 0, 1])) * measure
    log_z = np.log(measure @ np.linalg.matrix_power(matrix, 40).sum(axis=1))
    wanted = np.log(4 * np.prod(2 * np.cosh(k))) if kind == "triplets" else log_z
    close(pf.solve(model, pf.Exact()).log_z, wanted, 1e-11)


@pytest.mark.slow
def test_likelihoods_training_and_thermodynamics_reach_it():
    model = pf.lattice((6, 6), 0.3)
    data = np.asarray(pf.sample(model, KEY, 5))
    log_weights = np.asarray(eqx.filter_jit(model.log_weight)(data))
    close(pf.log_likelihood(model, data), log_weights - torus_log_z(6, 0.3), 1e-11)
    energy = -slope(lambda b: torus_log_z(6, 0.3 * b), 1.0)
    close(pf.thermodynamics(model, [1.0], pf.Exact()).energy[0], energy, 1e-7)
    step = pf.train(model, data, optax.sgd(1.0), key=KEY, steps=1, estimator=pf.Enumeration())
    products = data[:, model.edges].prod(axis=2).mean(axis=0)
    close(np.asarray(step.model.couplings) - 0.3, products + energy / 0.3 / 72, 1e-7)


def test_the_compiled_loop_does_not_grow_with_the_graph():
    def lines(shape):
        plan = elimination.plan(pf.lattice(shape), None)
        tables = jnp.zeros(10 * np.prod(shape))
        return jax.jit(lambda x: run.marginals(plan, x)).lower(tables).as_text().count("\n")

    assert lines((5, 100)) < 1.2 * lines((5, 8))


@pytest.mark.slow
def test_a_sweep_finds_the_width_of_a_lattice_and_a_wide_one_is_refused():
    plan = elimination.plan(pf.lattice((16, 16), periodic=False), None)
    assert np.max(plan.instructions.tiles * plan.instructions.length) <= 2**17
    with pytest.raises(ValueError, match=r"treewidth is too large.*plefka\.infer"):
        pf.solve(pf.lattice((200, 200)), pf.Exact())


@pytest.mark.slow
def test_a_star_is_sampled_without_bias_and_so_is_a_magnet_whose_chains_stick():
    edges, fields = np.c_[np.zeros(1000, int), 1 + np.arange(1000)], np.r_[1.0, np.zeros(1000)]
    star = pf.SparseIsing(edges, 0.3, fields)
    close(np.asarray(pf.sample(star, KEY, 4000))[:, 0].mean(), np.tanh(1), 4 * 0.65 / 4000**0.5)
    magnet = pf.Ising(0.05 * (1 - np.eye(50)), np.full(50, 0.02))
    totals = 2.0 * np.arange(51) - 50
    weights = comb(50, np.arange(51)) * np.exp(0.025 * totals**2 + 0.02 * totals)
    mean = np.average(totals / 50, weights=weights)
    close(np.asarray(pf.sample(magnet, KEY, 4000)).mean(), mean, 0.06)
    with pytest.warns(UserWarning, match="chains disagree"):
        stuck = pf.sample(magnet, KEY, 4000, n_chains=1000)
    assert np.asarray(stuck).mean() < mean - 0.2


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_annealing_finds_a_planted_state_at_any_scale(scale):
    rng = np.random.default_rng(0)
    planted, upper = rng.choice([-1, 1], 60), np.triu(rng.exponential(1, (60, 60)), 1)
    model = pf.Ising(scale * (upper + upper.T) * np.outer(planted, planted))
    close(pf.ground_state(model, clamp=(np.arange(60) == 0, planted)), planted, 0)


@pytest.mark.slow
def test_the_clamps_values_have_derivatives():
    def results(model):
        def found(values):
            solution = pf.solve(model, pf.Exact(), clamp=(np.arange(21) < 2, values))
            return solution.log_z, solution.means

        return jax.jit(jax.jacfwd(found))(np.ones(21))

    close(results(glass((3, 7))), results(glass((3, 7)).to_dense()), 1e-11)


def test_a_batch_of_samples_needs_the_memory_of_one():
    model = pf.lattice((8, 8))

    def draw(key, coupling):
        return pf.sample(pf.SparseIsing(model.edges, coupling), key, 1)

    compiled = jax.jit(jax.vmap(draw)).lower(jax.random.split(KEY, 1000), np.ones(1000)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1e8


@pytest.mark.slow
@pytest.mark.parametrize("as_kind", [lambda x: x, as_potts], ids=["spins", "categories"])
def test_a_huge_field_takes_no_digits_from_the_others(as_kind):
    model = as_kind(pf.Ising(0.5 * (1 - np.eye(2)), [1e9, 0.3]))
    found = pf.infer(jax.tree.map(lambda x: x.astype(np.float32), model))
    close(np.diff(found.marginals)[1], np.tanh([0.8]), 1e-6)
