"""Orders 3 and 4 on sparse graphs, against the same couplings in a matrix."""

import equinox as eqx
import jax
import jax.numpy as jnp
import networkx
import numpy as np
import optax
import pytest
from oracles import close, taylor_terms
from parts import BlumeCapel

import plefka as pf

N = 61  # a size that no other axis has
GRAPHS = {
    "chords": networkx.watts_strogatz_graph(N, 6, 0.2, seed=0),
    "hub": networkx.wheel_graph(N),
    "squares": networkx.grid_2d_graph(6, 10),
    "triangles": networkx.windmill_graph(30, 3),
    "tree": networkx.balanced_tree(3, 3),
    "no edges": networkx.empty_graph(N),
}
UNITS = {
    "Spin": pf.units.Spin(),
    "BlumeCapel": BlumeCapel(0.4),
    "Stacked": pf.units.Stacked(
        (pf.units.Gaussian(0.7), 20), (pf.units.Binary(), 20), (pf.units.Discrete([-1, 0, 2]), 21)
    ),
}


def on_graph(name, units="Spin", seed=0):
    """The edges come in a random order, and each in a random direction."""
    rng, graph = np.random.default_rng(seed), networkx.convert_node_labels_to_integers(GRAPHS[name])
    edges = rng.permuted(rng.permutation(np.array(graph.edges, int).reshape(-1, 2)), axis=1)
    operator = pf.operators.Sparse(edges, rng.normal(0, 0.08, len(edges)), N)
    return pf.Model(UNITS[units], operator, rng.normal(0, 0.4, N))


def has_no_matrix(function, *arguments, n=N):
    return f"{n},{n}]" not in str(jax.make_jaxpr(function)(*arguments))


@pytest.mark.parametrize("name", GRAPHS)
def test_each_term_equals_the_dense_one(name):
    model, m = on_graph(name), np.random.default_rng(1).uniform(-0.9, 0.9, N)
    close(pf.Plefka(4).terms(model, m), pf.Plefka(4).terms(model.to_dense(), m), 1e-14)
    assert has_no_matrix(lambda m: pf.Plefka(4).terms(model, m), m)
    assert not has_no_matrix(lambda m: pf.Plefka(4).terms(model.to_dense(), m), m)


def test_the_terms_are_the_taylor_coefficients_on_a_graph_with_chords():
    edges = np.array([[0, 1], [2, 1], [2, 3], [0, 3], [2, 0], [1, 3], [3, 4], [4, 0]])
    couplings, m = np.random.default_rng(0).normal(0, 0.5, 8), np.linspace(-0.6, 0.7, N)
    model = pf.SparseIsing(edges, couplings, np.zeros(N))  # the other spins are not coupled
    expected = taylor_terms(np.asarray(model.as_matrix()[:5, :5]), m[:5])
    close(pf.Plefka(4).terms(model, m), expected[1:5], 1e-11)


@pytest.mark.slow
@pytest.mark.parametrize(("units", "order"), [("Stacked", 4), ("BlumeCapel", 3)])
def test_other_units_have_the_dense_terms_and_gradients(units, order):
    model, m = on_graph("chords", units), np.random.default_rng(1).uniform(0.1, 0.8, N)
    series = pf.Plefka(order).for_graph(model)

    def results(convert):
        total = eqx.filter_value_and_grad(lambda x: series.terms(convert(x[0]), x[1])[2:].sum())
        return eqx.filter_jit(total)((model, m))

    close(results(lambda model: model), results(pf.Model.to_dense), 1e-12)


@pytest.mark.slow
def test_a_clamped_solution_its_gradients_and_its_stability_equal_the_dense_ones():
    model, clamp = on_graph("chords"), (np.arange(N) % 9 == 0, np.where(np.arange(N) < 30, 1, -1))

    def results(convert):
        def loss(parameters):
            model, temperature = convert(parameters[0]), parameters[1]
            found = pf.solve(model, pf.Plefka(4), temperature=temperature, clamp=clamp)
            return found.log_z + jnp.sum(jnp.sin(found.means)), found

        gradients, found = eqx.filter_grad(loss, has_aux=True)((model, jnp.array(0.8)))
        assert found.converged
        return gradients, found.log_z, found.means, pf.stability(convert(model), found).eigenvalue

    close(results(lambda model: model), results(pf.Model.to_dense), 1e-9)


@pytest.mark.slow
def test_a_planned_series_forms_no_matrix_under_jit():
    model = on_graph("chords")

    def everything(model, series):
        def loss(model):
            found = pf.solve(model, series)
            return found.means.sum() + pf.stability(model, found).eigenvalue

        return eqx.filter_grad(loss)(model)

    assert has_no_matrix(everything, model, pf.Plefka(4).for_graph(model))


@pytest.mark.slow
def test_each_member_of_a_batch_is_right_or_flagged_when_edges_are_traced():
    model, other = on_graph("chords"), on_graph("chords", seed=1)
    batch = jax.tree.map(lambda *x: jnp.stack(x), model, other)
    wanted = jax.vmap(lambda x: pf.solve(x, pf.Plefka(4)))(batch)  # by matrices
    planned = pf.Plefka(4).for_graph(model)
    found = jax.vmap(lambda x: pf.solve(x, planned))(batch)
    assert wanted.converged.all()
    assert found.status.tolist() == [pf.Status.CONVERGED, pf.Status.NOT_FINITE]
    close(found.means[0], wanted.means[0], 1e-11)
    assert np.isnan(found.means[1]).all()


def test_the_edges_of_a_convolution_are_known_under_jit():
    kernel = 0.1 * np.array([[1, 2, -1], [3, 0, 3], [-1, 2, 1]], np.float32)
    m = np.linspace(-0.5, 0.9, 99, dtype=np.float32)
    model = pf.Model(pf.units.Spin(), pf.operators.Convolution(kernel, (9, 11)), m)
    found = jax.jit(pf.Plefka(4).terms)(model, m)
    assert found.dtype == np.float32
    close(found, pf.Plefka(4).terms(model.to_dense(), m), 1e-5)
    assert has_no_matrix(lambda model: pf.solve(model, pf.Plefka(4)), model, n=99)


def test_a_crowded_graph_is_summed_by_its_matrix():
    model, m = pf.SparseIsing.from_networkx(networkx.complete_graph(N)), np.zeros(N)
    assert not has_no_matrix(lambda m: pf.Plefka(4).terms(model, m), m)


@pytest.mark.slow
def test_training_lists_the_loops_of_a_graph_too_large_for_a_matrix():
    model, rows = pf.lattice((101, 101), 0.0), np.ones((1, 101**2))
    options = {
        "key": jax.random.key(0),
        "steps": 1,
        "estimator": pf.FreeEnergyGradient(pf.Plefka(3)),
    }
    trained = pf.train(model, rows, optax.sgd(0.1), **options).model
    close(trained.fields, 0.1 * rows[0], 1e-10)  # the data's means are 1, and the model's 0


def test_what_cannot_be_planned_is_refused_with_the_remedy(monkeypatch):
    large, model = pf.lattice((110, 110)), on_graph("chords")
    with pytest.raises(ValueError, match=r"traced.*Plefka\(4\).for_graph\(model\) outside jit"):
        jax.eval_shape(lambda x: pf.solve(x, pf.Plefka(4)), large)
    with pytest.raises(ValueError, match="Lower the order to 4"):
        pf.solve(large, pf.Plefka(5))
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(pf.Plefka(4).for_graph)(model)
    for other in large, on_graph("chords", seed=1):
        with pytest.raises(ValueError, match="prepared for other edges"):
            pf.solve(other, pf.Plefka(4).for_graph(model))
    monkeypatch.setenv("PLEFKA_MEMORY_GB", "1")
    two_hubs = np.c_[np.arange(40_000) % 2, 2 + np.arange(40_000) // 2]
    with pytest.raises(ValueError, match=r"GB of memory.*Use TAP or Bethe"):
        pf.solve(pf.SparseIsing(two_hubs, 0.01), pf.Plefka(4))
