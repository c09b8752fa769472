import re

import equinox as eqx
import jax
import networkx
import numpy as np
import pytest
import scipy.sparse
from oracles import Enumerated, close, random_model, state_numbers
from scipy.stats import chisquare

import plefka as pf

KEY = jax.random.key(0)
KEPT = np.triu(np.random.default_rng(0).random((7, 7)) < 0.5, 1)
DENSE = pf.Ising(
    random_model(0, 7, 1.0).couplings * (KEPT | KEPT.T), np.linspace(-0.5, 0.4, 7), 1.0
)
SPARSE = pf.SparseIsing(np.argwhere(KEPT), DENSE.couplings[KEPT], DENSE.fields, 1.0)
CLAMP = (np.arange(7) == 3, -np.ones(7))


def test_scipy_and_networkx_give_the_same_model():
    matrix = scipy.sparse.csr_array(np.asarray(DENSE.couplings))
    close(pf.SparseIsing.from_scipy(matrix, DENSE.fields, 1.0).to_dense(), DENSE, 0)
    close(
        pf.SparseIsing.from_networkx(pf.io.to_networkx(SPARSE)).to_dense().couplings,
        DENSE.couplings,
        0,
    )
    close(SPARSE.apply(np.eye(7), power=2), DENSE.couplings**2, 1e-16)


@pytest.mark.parametrize(
    ("shape", "periodic"), [((3, 4), True), ((2, 3, 4), True), ((3, 4), False)]
)
def test_a_lattice_is_the_grid_graph(shape, periodic):
    graph = networkx.grid_graph(shape[::-1], periodic)
    expected = networkx.to_numpy_array(graph, sorted(graph))
    close(pf.lattice(shape, 0.5, periodic=periodic).to_dense().couplings, expected / 2, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("free_energy", "solver"), [(pf.TAP(), pf.Sequential()), (pf.Bethe(), None), (pf.Exact(), None)]
)
def test_solutions_and_gradients_are_those_of_the_dense_model(free_energy, solver):
    @eqx.filter_jit
    @eqx.filter_value_and_grad(has_aux=True)
    def loss(model):
        solution = pf.solve(model, free_energy, clamp=CLAMP, temperature=1.2, solver=solver)
        return solution.log_z + solution.means[0], pf.covariance(model, solution)

    (ours, gradient), (theirs, dense) = loss(SPARSE), loss(DENSE)
    close(ours, theirs, 1e-10)
    close((gradient.couplings, gradient.fields), (2 * dense.couplings[KEPT], dense.fields), 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("free_energy", [pf.TAP(), pf.Bethe()], ids=str)
def test_a_graph_with_no_edges_is_independent_spins(free_energy):
    model = pf.SparseIsing([], [], [0.3, -np.inf])
    solution = pf.solve(model, free_energy)
    close((solution.means, solution.log_z), (np.tanh([0.3, -99]), np.log(2 * np.cosh(0.3))), 1e-14)
    close(pf.response(model, solution, np.ones(2)), np.array([np.cosh(0.3) ** -2, 0]), 1e-14)
    assert (pf.sample(model, KEY, 5)[:, 1] == -1).all()


@pytest.mark.slow
def test_no_array_grows_faster_than_the_edges():
    def everything(model):
        total = pf.sample(model, KEY, 2).sum()
        for free_energy in pf.Weiss(), pf.TAP(), pf.Bethe():
            solution = pf.solve(model, free_energy)
            total += pf.response(model, solution, model.fields).sum()
        return total

    text = (
        eqx.filter_jit(eqx.filter_value_and_grad(everything)).lower(pf.lattice((40, 40))).as_text()
    )
    sizes = [np.prod([*map(int, x.split("x"))]) for x in set(re.findall(r"tensor<([\dx]+)x", text))]
    assert 3200 < max(sizes) <= 7 * 2 * 3200  # Anderson keeps 7 steps of 2 messages per edge


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [SPARSE, pf.lattice(7, 0.6, 0.1, periodic=False)], ids=["loopy", "chain"]
)
@pytest.mark.parametrize("traced", [False, True])
def test_samples_pass_a_chi_squared_test(model, traced):
    def draw(model):
        return pf.sample(model, KEY, 50_000, clamp=CLAMP, temperature=1.2)

    p = Enumerated(model.to_dense(), 1.2, CLAMP).p
    counts = np.bincount(state_numbers((jax.jit(draw) if traced else draw)(model)), minlength=128)
    assert chisquare(counts[p > 0], 50_000 * p[p > 0]).pvalue > 1e-3


def test_a_hub_does_not_inflate_the_samplers_tables():
    from plefka.operators._colouring import plan_blocks

    model = pf.SparseIsing.from_networkx(networkx.barabasi_albert_graph(3000, 3, seed=0))
    blocks = plan_blocks(np.asarray(model.edges), 3000)
    assert sorted(blocks.units[blocks.units < 3000]) == [*range(3000)]
    assert blocks.sources.size + blocks.units.size < 3 * (model.edges.size + 3000)
    for units, sources, slots, _ in zip(*blocks, strict=True):
        assert not np.isin(sources[slots < len(units)], units).any()


@pytest.mark.slow
def test_traced_bad_edges_show_in_the_status():
    edges = np.array([[[0, 1]], [[0, 2]], [[1, 1]], [[-1, 0]]])
    batch = jax.vmap(lambda e: pf.solve(pf.SparseIsing(e, 0.5, np.zeros(2)), pf.Weiss()).status)
    assert batch(edges).tolist() == [0] + [pf.Status.INVALID_INPUT] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pf.SparseIsing([[0, 1], [1, 0]], 1.0), r"\(0, 1\) appears twice"),
        (lambda: pf.SparseIsing([[1, 1]], 1.0), "to itself"),
        (lambda: pf.SparseIsing([[1, 2]], 1.0, [0, 0]), "from 0"),
        (lambda: pf.SparseIsing([[0.5, 1]], 1.0), "integers"),
        (lambda: pf.SparseIsing([[0, 1]], [1, 2]), "each of the 1 edges"),
        (lambda: pf.SparseIsing([[0, 1]], np.nan), "must be finite"),
        (lambda: pf.SparseIsing.from_scipy(scipy.sparse.csr_array(KEPT)), "not symmetric"),
        (lambda: pf.SparseIsing.from_networkx(networkx.DiGraph([(0, 1)])), "directed"),
        (lambda: pf.lattice((10**6, 10**6)), "GB of memory"),
        (lambda: pf.lattice((1000, 1000)).to_dense(), "GB of memory"),
        (lambda: pf.solve(pf.lattice((200, 200)), pf.Plefka(5)), "multiplications.*Lower"),
        (lambda: pf.solve(pf.lattice((1000, 1000)), pf.AdaptiveTAP()), "GB of memory.*Weiss"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_networkx_attributes_under_another_name_are_not_taken_for_unit_couplings():
    graph = networkx.Graph([(0, 1, {"bias": -2.0}), (1, 2, {"bias": 0.5, "colour": "red"})])
    for options in {}, {"weight": "J"}:
        with pytest.raises(ValueError, match=r"edges have: 'bias', 'colour'.*negate"):
            pf.SparseIsing.from_networkx(graph, **options)
    assert pf.SparseIsing.from_networkx(graph, weight="bias").couplings.tolist() == [-2, 0.5]
    assert pf.SparseIsing.from_networkx(graph, weight=None).couplings.tolist() == [1, 1]
    graph.nodes[0]["bias"] = 1.0
    for options in {}, {"field": "h"}:
        with pytest.raises(ValueError, match="nodes have: 'bias'"):
            pf.SparseIsing.from_networkx(graph, weight="bias", **options)
    with pytest.raises(ValueError, match="edges have: none"):
        pf.SparseIsing.from_networkx(networkx.path_graph(3), weight="J")
