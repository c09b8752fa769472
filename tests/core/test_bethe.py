import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import Enumerated, close, random_model, slope, states

import plefka as pf
from plefka._free_energy.bethe.hessian import reduced_system


def tree(seed, coupling, field, dtype=np.float64, n=10):
    rng = np.random.default_rng(seed)
    edges = np.array([(rng.integers(i), i) for i in range(1, n)])
    sizes = coupling * np.maximum(rng.random(n - 1), rng.random() < 0.5)
    couplings, fields = sizes * rng.choice([-1, 1], n - 1), rng.uniform(-field, field, n)
    return pf.SparseIsing(edges, couplings.astype(dtype), fields.astype(dtype), 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tol"), [(np.float64, 1e-9), (np.float32, 1e-4)])
@pytest.mark.parametrize("dense", [False, True])
@settings(max_examples=100)
@given(st.integers(0, 10**6), st.sampled_from([0.5, 2, 5]), st.sampled_from([0, 0.1, 4]))
def test_bethe_is_exact_on_trees(dtype, tol, dense, seed, coupling, field):
    model = tree(seed, coupling, field, dtype)
    truth, model = Enumerated(full := model.to_dense()), full if dense else model
    solution = pf.solve(model, pf.Bethe())
    assert solution.converged
    assert solution.means.dtype == dtype
    close((solution.means, solution.log_z), (truth.means, truth.log_z), tol)
    close(pf.covariance(model, solution), truth.covariance, tol)


def test_pair_marginals_are_exact_on_a_clamped_tree_in_either_storage():
    model, clamp = tree(0, 3, 2), (np.arange(10) == 2, -np.ones(10))
    truth, (i, j) = Enumerated(model.to_dense(), 1.3, clamp), np.asarray(model.edges).T
    indicators = np.stack([states(10) < 0, states(10) > 0], axis=-1) * 1.0
    expected = np.einsum("s,sia,sjb->ijab", truth.p, indicators, indicators)
    sparse, dense = (
        np.asarray(pf.pair_marginals(x, pf.solve(x, pf.Bethe(), temperature=1.3, clamp=clamp)))
        for x in (model, model.to_dense())
    )
    close(
        (sparse, dense[j, i], dense[0, 0]), (expected[i, j], expected[j, i], expected[0, 0]), 1e-10
    )


@pytest.mark.slow
def test_the_messages_find_a_stationary_point_of_g():
    model = random_model(0, 10, 0.9)
    solution = pf.solve(model, pf.Bethe())

    def twice(m):
        value, gradient = jax.value_and_grad(pf.Bethe(), 1)(model, m)
        return gradient, (value, gradient)

    hessian, (value, gradient) = jax.jit(jax.jacfwd(twice, has_aux=True))(solution.means)
    close(value, -solution.log_z, 1e-11)
    close(gradient, 0, 1e-10)
    close(np.linalg.inv(hessian), pf.covariance(model, solution), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [pf.Damped(), pf.Sequential(), pf.Newton(), pf.Flow()], ids=str)
def test_every_solver_passes_messages(solver):
    model = random_model(0, 10, 0.9)
    solution = pf.solve(model, pf.Bethe(), solver=solver, init=np.zeros(10))
    close(solution.means, pf.solve(model, pf.Bethe()).means, 1e-10)


@pytest.mark.slow
def test_third_derivatives_match_an_unrolled_loop():
    model, other = random_model(0, 5, 0.8), random_model(1, 5, 0.8)

    def implicit(x):
        solution = pf.solve(jax.tree.map(lambda a, b: a + x * b, model, other), pf.Bethe())
        return solution.means[0]

    def unrolled(x):
        t, h = jnp.tanh(model.couplings + x * other.couplings), model.fields + x * other.fields

        def step(u, _):
            return jnp.arctanh(t * jnp.tanh((h + u.sum(axis=1))[None] - u.T)), None

        return jnp.tanh(h + jax.lax.scan(step, 0 * t, length=200)[0].sum(axis=1))[0]

    ours = jax.jit(jax.vmap(jax.jacfwd(jax.hessian(implicit))))
    theirs = jax.jit(jax.vmap(jax.jacfwd(jax.jacfwd(jax.jacfwd(unrolled)))))
    close(ours(np.array([0.0, 0.3])), theirs(np.array([0.0, 0.3])), 1e-8)


@pytest.mark.slow
def test_the_covariance_of_locked_pairs_has_a_gradient():
    model = tree(3, 5, 0.1)

    def at(x):
        return pf.SparseIsing(model.edges, model.couplings.at[0].set(6.0), model.fields + x)

    found = jax.grad(lambda x: pf.covariance(at(x), pf.solve(at(x), pf.Bethe()))[0, 5])(0.1)
    close(found, slope(lambda x: Enumerated(at(x).to_dense()).covariance[0, 5], 0.1), 1e-7)


def test_a_long_strong_chain_has_the_response_of_its_closed_form():
    model = pf.lattice(300, 3.0, periodic=False)
    found = pf.response(model, pf.solve(model, pf.Bethe()), np.eye(300)[0])
    close(found, np.tanh(3.0) ** np.arange(300), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_response_is_found_where_plain_messages_would_diverge(dtype):
    couplings = np.random.default_rng(0).choice([-0.8, 0.8], 72).astype(dtype)
    model, ones = pf.lattice((6, 6), couplings, np.zeros(36, dtype)), np.ones(36, dtype)

    def total(model):
        solution = pf.solve(model, pf.Bethe())
        return solution.means.sum(), solution

    gradient, solution = eqx.filter_grad(total, has_aux=True)(model)
    expected = np.asarray(pf.covariance(model, solution)) @ ones
    tol = 1000 * np.finfo(dtype).eps * np.abs(expected).max()
    close(pf.response(model, solution, ones), expected, tol)
    close(gradient.fields, expected, tol)


def test_a_negative_entropy_is_outside_validity():
    models = [pf.Ising(w * (1 - np.eye(10))) for w in (-2.0, -0.2, 2.0)]
    statuses = [pf.solve(model, pf.Bethe()).status for model in models]
    assert statuses == [pf.Status.OUTSIDE_VALIDITY, pf.Status.CONVERGED, pf.Status.CONVERGED]


@pytest.mark.slow
def test_a_masked_nan_member_leaves_shared_couplings_unharmed():
    model = tree(0, 1, 1)

    @eqx.filter_jit
    @jax.grad
    def gradient(couplings, fields):
        batch = jax.vmap(lambda h: pf.solve(pf.SparseIsing(model.edges, couplings, h), pf.Bethe()))
        found = batch(fields)
        return found.means[0, 0] + found.log_z[0]

    spoiled, healthy = (np.stack([model.fields, np.full(10, x)]) for x in (np.nan, 0))
    close(gradient(model.couplings, spoiled), gradient(model.couplings, healthy), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("free_energy", "critical"), [(pf.Weiss(), 4), (pf.Bethe(), 2 / np.log(2))]
)
def test_the_square_lattice_orders_at_its_known_temperature(free_energy, critical):
    above, below = critical * np.array([[1.0001, 1.0002], [0.999, 0.99]])
    sweep = pf.thermodynamics(pf.lattice((6, 6)), np.r_[above, below], free_energy)
    assert sweep.converged.all()
    assert np.abs(sweep.magnetisation[:2]).max() < 1e-6 < 1 < np.abs(sweep.magnetisation[2:]).min()
    inverse = 1 / np.asarray(sweep.susceptibility[:2])
    close(np.polyfit(inverse, above, 1)[1], critical, 1e-6)


def test_the_quick_proof_of_stability_passes_no_matrix_with_a_negative_eigenvalue():
    model, rng = pf.lattice((5, 5)), np.random.default_rng(0)
    sizes = np.linspace(0.1, 0.6, 200)[:, None] * rng.uniform(0.2, 1.5, (200, 50))
    signs = np.where(rng.random((200, 50)) < rng.choice([0, 0.5], (200, 1)), -1, 1)

    def judge(rho):
        reduced = reduced_system(model.as_graph(), jnp.stack([rho, rho]), jnp.ones(25))
        return reduced.is_dominant(), jax.jacfwd(reduced.hessian)(jnp.ones(25)), reduced.scale

    proven, hessians, scales = map(np.asarray, jax.jit(jax.vmap(judge))(sizes * signs))
    least = np.linalg.eigvalsh(hessians)[:, 0]
    assert (least[proven] > 0).all()
    assert (least < 0).any()
    # It proves more than plain diagonal dominance does.
    plain = (np.abs(hessians / scales[:, None]).sum(axis=2) * scales < 2).all(axis=1)
    assert proven[plain].all()
    assert proven.sum() > plain.sum()


@pytest.mark.slow
@pytest.mark.optimised
def test_a_cold_ferromagnet_ends_on_the_side_of_its_field():
    """Extrapolation overshoots the minimum, and on its way back must not cross the barrier."""

    def mean(temperature, field):
        found = pf.solve(pf.lattice((30, 30), 1.0, field), pf.Bethe(), temperature=temperature)
        return jnp.where(found.converged, found.means.mean(), jnp.nan)

    grid = np.meshgrid(np.linspace(1.5, 2.87, 20), np.geomspace(1e-4, 0.05, 10))
    assert np.all(jax.lax.map(lambda x: mean(*x), [x.ravel() for x in grid]) > 0)
