"""`Kronecker` and `GaussianKernel`, against the same couplings written out."""

import equinox as eqx
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import close
from parts import Ring, example, names, ring_matrix

import plefka as pf
from plefka.operators import GaussianKernel, Kronecker, _gaussian_kernel

RNG, N, Q = np.random.default_rng(0), 11, 3
NOISE = RNG.normal(0, 0.3, (Q, Q))
LABELS = np.eye(Q) + NOISE + NOISE.T
PARTS = {
    "features": RNG.normal(size=(N, 2)),
    "strength": np.array(0.4),
    "labels": LABELS,
    "fields": RNG.normal(size=(N, Q)),
}


@jax.jit
def kernel_matrix(features, strength):
    squares = jnp.sum((features[:, None] - features[None]) ** 2, axis=2)
    return strength * (jnp.exp(-squares / 2) - np.eye(len(features)))


def crf(features, strength, labels, fields):
    operator = Kronecker(GaussianKernel(features, strength), labels)
    return pf.Model(pf.units.Categorical(Q), operator, fields)


def written_out(features, strength, labels, fields):
    return pf.Potts(jnp.einsum("ij,ab->iajb", kernel_matrix(features, strength), labels), fields)


@pytest.fixture
def small_tiles(monkeypatch):
    """Tiles of three rows, which do not divide the units."""
    monkeypatch.setattr(_gaussian_kernel, "_KEPT", 0)
    monkeypatch.setattr(_gaussian_kernel, "_TILE_ON_CPU", 3 * N)


@pytest.mark.slow
@pytest.mark.parametrize("free_energy", [pf.Weiss(), pf.TAP()], ids=names)
def test_a_dense_crf_equals_the_potts_model_in_values_and_gradients(free_energy):
    clamp = np.arange(N) == 4, np.ones(N, int)

    def results(build):
        def loss(parts, temperature):
            found = pf.solve(build(**parts), free_energy, temperature=temperature, clamp=clamp)
            return found.log_z + jnp.sin(3 * found.means).sum(), (found.status, found.means)

        return jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))(PARTS, 0.8)

    found = results(crf)
    assert found[0][1][0] == pf.Status.CONVERGED
    close(found, results(written_out), 1e-9)


@pytest.mark.parametrize(("d", "power"), [(1, 1), (2, 2), (20, 3)])
def test_tiles_give_the_product_and_its_first_two_derivatives(small_tiles, d, power):
    rng = np.random.default_rng(d)
    features, x = rng.normal(0, d**-0.5, (N, d)), rng.normal(size=(N, 2, 2))

    def results(product):
        slopes = jax.value_and_grad(lambda *parts: jnp.sin(product(*parts)).sum(), (0, 1, 2))
        return jax.jit(lambda *at: jax.jvp(slopes, at, at))(features, -0.7, x)

    found = results(lambda f, s, x: GaussianKernel(f, s).apply(x, power))
    close(found, results(lambda f, s, x: jnp.tensordot(kernel_matrix(f, s) ** power, x, 1)), 1e-11)


def test_features_far_from_the_origin_keep_their_digits_in_float32():
    features = np.float32(4000 + PARTS["features"])
    found = GaussianKernel(features, 1.0).apply(np.eye(N, dtype=np.float32))
    assert found.dtype == np.float32
    close(found, kernel_matrix(np.float64(features), 1.0), 3e-7)


@pytest.mark.slow
@pytest.mark.parametrize("free_energy", [pf.Weiss(), pf.TAP()], ids=names)
def test_a_solve_with_its_gradient_holds_no_array_of_all_pairs(free_energy):
    n = 5000
    model = crf(np.zeros((n, 2)), 0.1, LABELS, np.zeros((n, Q)))

    def sizes(jaxpr):
        for equation in jaxpr.eqns:
            yield from (x.aval.size for x in equation.outvars)
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from sizes(inner)

    gradient = jax.grad(lambda model: pf.solve(model, free_energy).log_marginals[0, 0])
    assert n * Q < max(sizes(jax.make_jaxpr(gradient)(model).jaxpr)) < n**2 / 20


@pytest.mark.slow
def test_the_free_energy_and_its_validity_equal_the_potts_models():
    m = jax.nn.softmax(PARTS["fields"] / 4)

    def results(build):
        def at(strength):
            model = build(**PARTS | {"strength": strength})
            return pf.TAP()(model, m, temperature=0.8), pf.TAP().is_valid(model, m)

        return jax.jit(jax.vmap(at))(np.geomspace(0.1, 10, 30))

    (values, valid), (wanted, wanted_valid) = results(crf), results(written_out)
    close(values, wanted, 1e-10)
    assert valid.tolist() == wanted_valid.tolist()
    assert 0 < valid.sum() < len(valid)


class RingOfLabels(pf.operators.AbstractOperator):
    """A user's own blocks, with the extra that spares TAP their matrix."""

    labels: jax.Array

    @property
    def block_shape(self):
        return self.labels.shape[:1]

    def apply(self, x, power=1):
        return Ring(1).apply(x) @ self.labels**power

    def field_covariances(self, covariances):
        return jnp.einsum("ab,ibc,cd->iad", self.labels, Ring(1).apply(covariances), self.labels)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("units", "operator"),
    [
        ("Categorical", RingOfLabels(0.2 * LABELS)),
        ("Sphere", Kronecker(Ring(0.2), LABELS[:2, :2])),
    ],
    ids=["own blocks", "own K"],
)
def test_tap_with_a_users_own_operator(units, operator):
    (q,) = operator.block_shape
    blocks = np.einsum("ij,ab->iajb", 0.2 * ring_matrix(4), LABELS[:q, :q])
    model, dense = example(units, blocks, operator)[0], example(units, blocks)[0]
    found = pf.solve(model, temperature=0.7)
    assert found.converged
    for each in [dense, model] if units == "Categorical" else [dense]:
        at = jax.jit(jax.value_and_grad(lambda m, x=each: pf.TAP()(x, m, temperature=0.7)))
        value, slope = jax.device_get(at(found.means))
        close(value, -found.log_z, 1e-10)
        close(slope - slope.mean(axis=1, keepdims=True) * (units == "Categorical"), 0 * slope, 1e-8)


def test_rows_and_other_forms_hold_the_same_couplings():
    x, chain = PARTS["fields"], np.eye(N, k=1) + np.eye(N, k=-1)

    @jax.jit
    def forms(operator, i):
        return operator.absolute().as_matrix(x), operator.apply(x, 2), operator.multiply_row(i, x)

    for inner, matrix, kind in [
        (GaussianKernel(PARTS["features"], 0.4), kernel_matrix(PARTS["features"], 0.4), "Dense"),
        (pf.operators.Convolution([1.0, 0, 1], N), chain, "Sparse"),
    ]:
        operator, blocks = Kronecker(inner, LABELS), np.einsum("ij,ab->iajb", matrix, LABELS)
        assert type(operator.as_graph(x)).__name__ == kind
        close(operator.as_matrix(x), blocks, 1e-15)
        absolute, squared, row = forms(operator, 3)
        close(absolute, np.abs(blocks), 1e-15)
        close(squared, np.tensordot(blocks**2, x, 2), 1e-14)
        close(row, np.tensordot(blocks[3], x, 2), 1e-14)


@pytest.mark.slow
def test_each_member_of_a_batch_has_its_own_status():
    bad = [{"labels": np.triu(LABELS)}, {"features": np.inf * PARTS["features"]}]
    batch = jax.tree.map(lambda *x: np.stack(x), PARTS, *(PARTS | x for x in bad))
    found = jax.vmap(lambda parts: pf.solve(crf(**parts), pf.Weiss()))(batch)
    assert found.status.tolist() == [pf.Status.CONVERGED] + 2 * [pf.Status.INVALID_INPUT]


class OneWay(pf.operators.AbstractOperator):
    def apply(self, x, power=1):
        return jnp.roll(x, 1)


def edited(where, value):
    return pf.solve(eqx.tree_at(where, crf(**PARTS), jnp.asarray(value)), pf.Weiss())


KERNEL = GaussianKernel(PARTS["features"], 1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GaussianKernel(np.zeros((4, 4, 3)), 1), r"reshaped to \(pixels, features\)"),
        (lambda: GaussianKernel([[0, np.nan]], 1), r"features\[0, 1\] is NaN.*missing values"),
        (lambda: GaussianKernel([[0.0]], [1, 2]), "strength must be one number"),
        (lambda: GaussianKernel([[0.0]], np.inf), "strength is inf"),
        (lambda: KERNEL.apply(np.zeros(3)), "couples 11 units"),
        (lambda: Kronecker(np.zeros((2, 2)), LABELS), r"operators.Dense\(K\)"),
        (lambda: Kronecker(Kronecker(KERNEL, LABELS), LABELS), "already has a block"),
        (lambda: Kronecker(KERNEL, np.ones(3)), "square matrix"),
        (lambda: Kronecker(KERNEL, np.triu(LABELS)), "not symmetric"),
        (lambda: Kronecker(KERNEL, [[np.nan]]), "must be finite"),
        (lambda: crf(**PARTS | {"labels": np.eye(4)}), r"for 4 labels.*Categorical\(4\)"),
        (lambda: crf(**PARTS | {"fields": np.zeros((5, Q))}), "couples 11 units"),
        (
            lambda: example("Categorical", None, Kronecker(OneWay(), LABELS)),
            "OneWay.*not symmetric",
        ),
        (lambda: edited(lambda x: x.operator.compatibility, np.triu(LABELS)), "not symmetric"),
        (
            lambda: crf(np.zeros((10**6, 1)), 1.0, LABELS, np.zeros((10**6, Q))).to_dense(),
            "GB of memory.*Weiss, TAP",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
