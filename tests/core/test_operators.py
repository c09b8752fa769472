"""Each operator against its dense matrix, which is built here by other means."""

import dataclasses
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import close, random_family, random_model
from parts import KINDS, Ring, example, kind, names, pairs, ring_matrix, some_clamp, symmetric
from scipy.spatial.distance import pdist, squareform

import plefka as pf

KEY = jax.random.key(0)
OPERATORS = ("Sparse", "Layered", "LowRank", "Convolution", "Ring")


def lattice_matrix(kernel, shape, periodic):
    sites, matrix = list(np.ndindex(shape)), np.zeros((np.prod(shape),) * 2)
    for (i, site), place in itertools.product(enumerate(sites), np.ndindex(kernel.shape)):
        other = np.add(site, place) - np.array(kernel.shape) // 2
        if (other := tuple(other % shape if periodic else other)) in sites:
            matrix[i, sites.index(other)] += kernel[place]
    return matrix


def random_kernel(rng, sides):
    kernel = rng.normal(0, 0.1, sides)
    kernel += np.flip(kernel)
    kernel[tuple(np.array(sides) // 2)] = 0
    return kernel


def operator_and_matrix(name, seed):
    """For four units."""
    rng = np.random.default_rng(seed)
    match name:
        case "Sparse":
            edges, weights = np.array([[0, 1], [2, 1], [3, 0], [0, 2]]), rng.normal(0, 0.15, 4)
            half = scipy.sparse.coo_array((weights, edges.T), (4, 4)).toarray()
            return pf.operators.Sparse(edges, weights, 4), half + half.T
        case "Layered":
            weights = [rng.normal(0, 0.15, shape) for shape in ((1, 2), (2, 1))]
            half = np.pad(scipy.linalg.block_diag(*weights), [(0, 1), (1, 0)])
            return pf.operators.Layered(weights), half + half.T
        case "LowRank":
            patterns = rng.normal(0, 0.3, (2, 4))
            return pf.operators.LowRank(patterns), patterns.T @ patterns * (1 - np.eye(4))
        case "Convolution":
            kernel = random_kernel(rng, (3, 3))
            return pf.operators.Convolution(kernel, (2, 2)), lattice_matrix(kernel, (2, 2), False)
        case "GaussianKernel":
            features = rng.normal(size=(4, 2))
            matrix = squareform(0.2 * np.exp(-pdist(features, "sqeuclidean") / 2))
            return pf.operators.GaussianKernel(features, 0.2), matrix
        case "Ring":
            strength = rng.normal(0, 0.1)
            return Ring(strength), strength * ring_matrix(4)


@eqx.filter_jit
def under_tap(model, clamp):
    found = pf.solve(model, temperature=1.3, clamp=clamp, solver=pf.Anderson())
    return found.status, found.log_z, found.means


@pytest.mark.slow
@pytest.mark.parametrize("units", [x for x in KINDS if x != "Stacked lists"])
def test_each_operator_gives_what_its_matrix_gives(units):
    clamp = None if units == "BlumeCapel" else some_clamp(units)

    @settings(max_examples=3)
    @given(st.integers(0, 10**6))
    def holds(seed):
        for name in OPERATORS:
            operator, matrix = operator_and_matrix(name, seed)
            found = under_tap(example(units, matrix, operator)[0], clamp)
            close(found, under_tap(example(units, matrix)[0], clamp), 1e-10)

    holds()


@pytest.mark.slow
@pytest.mark.parametrize("name", [*OPERATORS, "GaussianKernel"])
@given(seed=st.integers(0, 10**6), power=st.integers(1, 4))
def test_products_and_the_dense_form(name, seed, power):
    (operator, matrix), x = operator_and_matrix(name, seed), np.arange(24.0).reshape(4, 3, 2)
    model = pf.Model(pf.units.Spin(), operator, np.zeros(4))
    for apply in model.apply, operator.apply:
        close(apply(x, power), np.tensordot(matrix**power, x, 1), 1e-13)
    close(model.to_dense().operator.couplings, matrix, 1e-15)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sides", "shape", "periodic"),
    [
        ((5,), (7,), True),
        ((3, 5), (4, 5), True),
        ((5, 3), (2, 4), False),
        ((3, 1, 3), (3, 2, 4), False),
    ],
)
def test_a_convolution_of_any_shape(sides, shape, periodic):
    kernel = random_kernel(np.random.default_rng(0), sides)
    operator = pf.operators.Convolution(kernel, shape, periodic=periodic)
    matrix = lattice_matrix(kernel, shape, periodic)
    model = pf.Model(pf.units.Spin(), operator, 0 * matrix[0])
    x = np.random.default_rng(1).normal(size=(2, len(matrix)))

    @jax.jit
    def results(operator, model):
        slopes = jax.grad(lambda operator: x[0] @ operator.apply(x[1]))(operator).kernel
        return operator.apply(np.eye(len(matrix)), 2), model.to_dense().operator.couplings, slopes

    squared, dense, slopes = jax.device_get(results(operator, model))
    close(squared, matrix**2, 1e-15)
    close(dense, matrix, 0)
    close(slopes, np.flip(slopes), 0)
    close(np.sum(slopes * kernel), x[0] @ matrix @ x[1], 1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_other_methods_agree_with_the_matrix(name):
    (operator, matrix), clamp = operator_and_matrix(name, 0), some_clamp("Discrete")
    (model, truth), dense = example("Discrete", matrix, operator), example("Discrete", matrix)[0]

    def results(model):
        ways = [(pf.Bethe(), None), (pf.Plefka(3), None), (pf.Weiss(), pf.Sequential())]
        found = [pf.solve(model, x, solver=solver, clamp=clamp) for x, solver in ways]
        return [(x.status, x.means, x.log_z) for x in found], pf.covariance(model, found[2])

    close(results(model), results(dense), 1e-9)
    close(pf.solve(model, pf.Exact()).means, truth().means, 1e-12)
    for units in "Discrete", "Categorical":
        model, truth = example(units, matrix, operator)
        truth, states = truth(0.4), pf.sample(model, KEY, 20_000, temperature=0.4)
        x = (np.eye(3)[states] if units == "Categorical" else np.asarray(states)).reshape(
            20_000, -1
        )
        spread = truth.covariance.reshape(x.shape[1], -1)
        close(np.cov(x.T), spread, 5 * (2 / 20_000) ** 0.5 * spread.max())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("units", "free_energy"), pairs(["Categorical", "Clock"], [pf.TAP(), pf.Bethe()]), ids=names
)
def test_blocks_on_edges_equal_dense_ones_and_approach_the_sum(units, free_energy):
    edges, q = np.array([[0, 1], [2, 1], [3, 0], [0, 2]]), len(kind(units)[1][0][0][0])
    joined = scipy.sparse.coo_array((np.ones(4), edges.T), (4, 4)).toarray()
    blocks = symmetric(0, 4, 1.0, q) * (joined + joined.T)[:, None, :, None]

    def error(scale):
        sparse = pf.operators.Sparse(edges, scale * blocks[edges[:, 0], :, edges[:, 1]], 4)
        (model, truth), dense = (
            example(units, scale * blocks, sparse),
            example(units, scale * blocks)[0],
        )
        found = pf.solve(model, free_energy, temperature=0.8)
        wanted = pf.solve(dense, free_energy, temperature=0.8, solver=pf.Damped())
        close((found.status, found.log_z, found.means), (0, wanted.log_z, wanted.means), 1e-11)
        return np.abs(found.means - truth(0.8).means).max()

    close(np.log2(error(0.01) / error(0.005)), 3, 0.2)


@pytest.mark.slow
def test_blocks_on_edges_are_sampled_and_have_pair_marginals():
    edges, blocks = (
        np.array([[0, 1], [2, 1], [3, 0]]),
        np.random.default_rng(0).normal(size=(3, 3, 3)),
    )
    dense = np.zeros((4, 3, 4, 3))
    dense[edges[:, 0], :, edges[:, 1]] = blocks
    dense += dense.transpose(2, 3, 0, 1)
    model, truth = example("Categorical", dense, pf.operators.Sparse(edges, blocks, 4))
    joint = (truth().covariance + np.multiply.outer(*[truth().means] * 2))[
        edges[:, 0], :, edges[:, 1]
    ]
    close(pf.pair_marginals(model, pf.solve(model, pf.Bethe())), joint, 1e-10)
    for draw in pf.sample, eqx.filter_jit(pf.sample):
        x = np.eye(3)[draw(model, KEY, 20_000)]
        close(
            np.einsum("sea,seb->eab", x[:, edges[:, 0]], x[:, edges[:, 1]]) / 20_000, joint, 0.018
        )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["ising", "sparse", "rbm", "potts"])
def test_a_family_is_a_name_for_its_parts(family):
    model = {"ising": random_model(0, 5), "sparse": pf.lattice((2, 3), 0.2, 0.1)}.get(family)
    model = model or random_family(family, 0, 0.5)
    built = pf.Model(model.units, model.operator, model.fields, model.offset)
    found, wanted = (pf.solve(x, temperature=0.9) for x in (built, model))
    close((found.means, found.log_z), (wanted.means, wanted.log_z), 1e-13)


class DoubledDense(pf.operators.Dense):
    def apply(self, x, power=1):
        return 2**power * super().apply(x, power)


class DoubledSpin(pf.units.Spin):
    def log_partition(self, field, beta):
        return super().log_partition(2 * field, beta)


@pytest.mark.slow
@pytest.mark.parametrize("free_energy", [pf.TAP(), pf.Bethe(), pf.Exact()], ids=names)
def test_a_subclasses_own_apply_is_obeyed(free_energy):
    (w, h, _), (blocks, table, _) = (
        jax.tree.leaves(x) for x in (random_model(0, 5, 0.3), random_family("potts", 0, 0.3))
    )
    for model, same in [
        (pf.Model(pf.units.Spin(), DoubledDense(w), h), pf.Ising(2 * w, h)),
        (
            pf.Model(pf.units.Categorical(3), DoubledDense(blocks), table),
            pf.Potts(2 * blocks, table),
        ),
    ]:
        found, wanted = (pf.solve(x, free_energy, temperature=1.2) for x in (model, same))
        close((found.status, found.means, found.log_z), (0, wanted.means, wanted.log_z), 1e-10)


def test_a_model_that_overrides_apply_is_refused_rather_than_ignored():
    class Doubled(pf.Ising):
        def apply(self, x, power=1):
            return 2**power * super().apply(x, power)

    with pytest.raises(TypeError, match="AbstractOperator"):
        Doubled(np.zeros((2, 2)))


@pytest.mark.slow
def test_a_subclasses_own_methods_reach_samples_and_are_never_saved_without_them(tmp_path):
    w, h, _ = jax.tree.leaves(random_model(0, 5, 0.1))
    doubled = pf.Model(pf.units.Spin(), DoubledDense(w), h)
    close(pf.sample(doubled, KEY, 50), pf.sample(pf.Ising(2 * w, h), KEY, 50), 0)
    with pytest.raises(ValueError, match="user-defined class"):
        pf.io.save(tmp_path / "model", doubled)
    found = pf.solve(pf.Model(DoubledSpin(), pf.operators.Dense(w), h))
    close(found.means, 2 * pf.solve(pf.Ising(4 * w, 2 * h)).means, 1e-10)


@pytest.mark.slow
def test_a_subclasses_own_sample_is_obeyed():
    class Constant(pf.units.Gaussian):
        def sample(self, key, field, beta):
            return 7 + 0 * field

    model = pf.Model(Constant(), pf.operators.Dense(np.zeros((2, 2))), np.zeros(2))
    close(pf.sample(model, KEY, 3), np.full((3, 2), 7), 0)


def test_a_subclasses_own_log_weight_or_states_are_checked_rather_than_ignored():
    class Tilted(pf.units.Spin):
        def log_weight(self, state, beta):
            return beta * state

    class Wide(pf.units.Spin):
        @property
        def states(self):
            return np.array([-2.0, 2.0])

    for units in (Tilted(), Wide()):
        with pytest.raises(ValueError, match="not the sum over its states"):
            pf.Model(units, pf.operators.Dense(np.zeros((2, 2))), np.zeros(2))


def test_a_sparse_operator_takes_dataclasses_replace():
    changed = dataclasses.replace(pf.operators.Sparse([[0, 1]], 0.3, 2), couplings=0.5)
    close(changed.apply(np.array([1.0, 2.0])), np.array([1, 0.5]), 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LowRank", "Convolution", "Ring"])
def test_tap_and_its_gradient_form_no_matrix(name):
    operator = {
        "LowRank": pf.operators.LowRank(np.ones((3, 77))),
        "Convolution": pf.operators.Convolution(1 - np.pad([[1.0]], 1), (7, 11)),
        "Ring": Ring(0.1),
    }[name]
    model = pf.Model(pf.units.Spin(), operator, np.zeros(77))
    text = jax.jit(jax.grad(lambda m: pf.solve(m).means.sum())).lower(model).as_text()
    assert "77x" in text
    assert "77x77" not in text


class Faulty(pf.operators.AbstractOperator):
    function: object

    def apply(self, x, power=1):
        return self.function(x, power)


def with_spins(operator, n=6):
    return pf.Model(pf.units.Spin(), operator, np.zeros(n))


@pytest.mark.slow
def test_a_faulty_operator_is_flagged_under_a_trace():
    def status(skew):
        return pf.solve(
            with_spins(Faulty(lambda x, p: skew * jnp.roll(x, 1) + jnp.roll(x, -1)))
        ).status

    assert jax.vmap(status)(np.array([1.0, 0.9]))[1] == pf.Status.INVALID_INPUT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: with_spins(np.zeros((6, 6))), r"operators.Dense\(W\)"),
        (lambda: with_spins(Faulty(lambda x, p: jnp.roll(x, 1))), "not symmetric"),
        (lambda: with_spins(Faulty(lambda x, p: x.sum() + 0 * x)), "to itself"),
        (lambda: with_spins(Faulty(lambda x, p: 0.5 * (x.sum() - x))), "power=2"),
        (lambda: with_spins(Faulty(lambda x, p: x.sum())), "returned shape"),
        (lambda: with_spins(Ring(np.inf)), "NaN or infinity"),
        (lambda: with_spins(pf.operators.Dense(np.zeros((5, 5)))), "couples 5 units"),
        (lambda: with_spins(pf.operators.Dense(np.zeros((6, 2, 6, 2)))), "of 2 entries"),
        (lambda: pf.operators.Dense(np.tri(3, k=-1)), "not symmetric"),
        (lambda: pf.operators.Sparse([[0, 1]], np.zeros((1, 2, 3)), 2), "each of the 1 edges"),
        (lambda: pf.operators.Sparse([[0, 2]], 1.0, 2), "from 0"),
        (lambda: pf.operators.Layered(np.zeros((3, 2))), r"Layered\(\[W\]\)"),
        (lambda: pf.operators.Layered([np.zeros((3, 2))] * 2), "as many rows"),
        (lambda: pf.operators.LowRank(np.zeros(3)), "one pattern per row"),
        (lambda: pf.operators.Convolution(np.ones((3, 3)), (5, 5)), "centre"),
        (lambda: pf.operators.Convolution([1, 0, 2], 5), "not symmetric"),
        (lambda: pf.operators.Convolution(np.zeros((2, 2)), (5, 5)), "odd length"),
        (lambda: pf.operators.Convolution([1, 0, 1], 2, periodic=True), "wrap onto itself"),
        (lambda: pf.solve(with_spins(Ring(0.1), 10**6), pf.Bethe()), "the method `pairs`"),
        (lambda: pf.pair_marginals(x := with_spins(Ring(0.1)), pf.solve(x)), "Dense or Sparse"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
