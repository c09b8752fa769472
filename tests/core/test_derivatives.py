import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import close, random_model, slope

import plefka as pf

MODEL, OTHER = random_model(0, 5, 0.6), random_model(1, 5, 0.6)
MASK, VALUES = np.arange(5) == 2, -np.ones(5)
POINTS = np.array([[0.1, 0.3, 1.2], [-0.2, 0.5, 0.9]])


def parameters(x):
    return MODEL.couplings + x[0] * OTHER.couplings, MODEL.fields + x[1] * OTHER.fields, x[2]


def implicit(x):
    couplings, fields, temperature = parameters(x)
    solution = pf.solve(pf.Ising(couplings, fields), temperature=temperature, clamp=(MASK, VALUES))
    return jnp.sin(solution.means) @ jnp.arange(5.0) + solution.log_z


def unrolled(x):
    couplings, fields, temperature = parameters(x)
    w, h = couplings / temperature, fields / temperature

    def step(m, _):
        image = jnp.tanh(h + w @ m - m * (w**2 @ (1 - m**2)))
        return jnp.where(MASK, VALUES, (m + image) / 2), None

    m = jax.lax.scan(step, jnp.zeros(5), length=400)[0]
    p = jnp.r_[1 + m[~MASK], 1 - m[~MASK]] / 2
    log_z = -p @ jnp.log(p) + h @ m + m @ w @ m / 2 + (1 - m**2) @ w**2 @ (1 - m**2) / 4
    return jnp.sin(m) @ jnp.arange(5.0) + log_z


@pytest.fixture(scope="module")
def reference():
    """The unrolled loop's value and first three derivatives at `POINTS`, from one program."""

    def with_next(function):
        def extended(x):
            highest, lower = jax.jacfwd(lambda x: ((y := function(x))[-1], y), has_aux=True)(x)
            return [*lower, highest]

        return extended

    derivatives = with_next(with_next(with_next(lambda x: [unrolled(x)])))
    return jax.device_get(jax.jit(jax.vmap(derivatives))(POINTS))


TANGENT = np.array([1.0, -2.0, 0.5])
DERIVATIVES = {
    "grad": jax.grad,
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (TANGENT,)),
    "hessian": jax.hessian,
    "reverse-over-reverse": lambda f: jax.jacrev(jax.grad(f)),
    "reverse-over-forward": lambda f: jax.jacrev(jax.jacfwd(f)),
    "third": lambda f: jax.jacfwd(jax.hessian(f)),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "order"),
    [(name, "jit of vmap") for name in DERIVATIVES]
    + [(name, "vmap of jit") for name in ("grad", "jvp", "hessian", "third")],
)
def test_derivatives_match_an_unrolled_loop(reference, name, order):
    value, first, second, third = reference
    expected = {"grad": first, "jvp": (value, first @ TANGENT), "third": third}.get(name, second)
    ours = DERIVATIVES[name](implicit)
    ours = jax.jit(jax.vmap(ours)) if order == "jit of vmap" else jax.vmap(jax.jit(ours))
    close(ours(POINTS), expected, 1e-8)


@pytest.mark.slow
def test_a_gradient_can_be_taken_around_jit_and_vmap(reference):
    value, first, *_ = reference
    found = jax.grad(lambda x: jnp.prod(jax.vmap(jax.jit(implicit))(x)))(POINTS)
    close(found, value[::-1, None] * first, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "free_energy",
    [pf.Weiss(), pf.TAP(), pf.Plefka(3), pf.Exact(), pf.Bethe(), pf.AdaptiveTAP()],
    ids=str,
)
def test_log_z_generates_the_means_and_the_covariance(free_energy):
    @jax.jit
    def both_ways(temperature, mask):
        def solve(fields):
            model = pf.Ising(MODEL.couplings, fields)
            return pf.solve(model, free_energy, temperature=temperature, clamp=(mask, VALUES))

        def twice(fields):
            gradient, solution = jax.grad(lambda h: ((s := solve(h)).log_z, s), has_aux=True)(
                fields
            )
            return gradient, (gradient, solution)

        hessian, (gradient, solution) = jax.jacfwd(twice, has_aux=True)(MODEL.fields)
        product = pf.response(MODEL, solution, OTHER.fields)
        return gradient, hessian, solution.means, pf.covariance(MODEL, solution), product

    for temperature, mask in (1.0, np.zeros(5, bool)), (1.7, MASK):
        gradient, hessian, means, covariance, product = jax.device_get(both_ways(temperature, mask))
        close(gradient, means / temperature, 1e-11)
        close(hessian, covariance / temperature**2, 1e-11)
        close(product, covariance @ np.asarray(OTHER.fields), 1e-11)
        assert not covariance[mask].any()


@pytest.mark.parametrize("n", [5, 300])  # the inverse of a large matrix is found by blocks
def test_tap_covariance_is_equation_5_of_kappen_and_rodriguez(n):
    model = random_model(0, n, 0.6)
    solution = pf.solve(model)
    m, w = np.asarray(solution.means), np.asarray(model.couplings)
    inverse = np.diag(1 / (1 - m**2) + w**2 @ (1 - m**2)) - w - 2 * w**2 * np.outer(m, m)
    close(pf.covariance(model, solution), np.linalg.inv(inverse), 1e-11)


def test_each_entry_holds_half_of_its_pairs_derivative():
    gradient, m = jax.grad(lambda x: pf.solve(x).log_z)(MODEL), pf.solve(MODEL).means
    pairs = np.outer(m, m) + MODEL.couplings * np.outer(1 - m**2, 1 - m**2)
    close(gradient.couplings, pairs * (1 - np.eye(5)) / 2, 1e-11)
    close(gradient.offset, 1, 1e-15)


def test_covariance_follows_a_solution_that_was_found_outside_grad():
    def shifted(x):
        return pf.Ising(*parameters([x, x, 1])[:2])

    def entry(x, solution):
        return pf.covariance(shifted(x), solution)[0, 1]

    expected = slope(lambda x: entry(x, pf.solve(shifted(x))), 0.0)
    close(jax.grad(entry)(0.0, pf.solve(MODEL)), expected, 1e-7)


def test_response_refuses_the_solution_of_another_model_or_a_failed_one():
    with pytest.raises(ValueError, match=r"another model.*Call solve"):
        pf.covariance(OTHER, pf.solve(MODEL))
    with pytest.raises(ValueError, match=r"converged solution.*max_steps"):
        pf.response(MODEL, pf.solve(MODEL, max_steps=1), np.ones(5))
    assert np.isnan(jax.jit(pf.covariance)(OTHER, pf.solve(MODEL))).all()


@jax.jit
@jax.grad
def scaled_gradient(model, scale, max_steps=1000):
    return scale * jnp.sum(pf.solve(model, max_steps=max_steps).means)


def single(model):
    return jax.tree.map(lambda x: x.astype(np.float32), model)


@pytest.mark.slow
def test_a_field_of_30_keeps_its_gradients_in_float32():
    model = pf.Ising(MODEL.couplings, MODEL.fields.at[0].set(30))
    found, expected = scaled_gradient(single(model), np.float32(1)), scaled_gradient(model, 1.0)
    assert found.fields.dtype == np.float32
    assert 0 < expected.fields[0] < 1e-24
    np.testing.assert_allclose(found.fields, expected.fields, rtol=1e-4)
    close(found.couplings, expected.couplings, 1e-5)


def test_a_loss_scaled_by_1e_minus_13_scales_the_gradient_in_float32():
    tiny, plain = (scaled_gradient(single(MODEL), np.float32(x)) for x in (1e-13, 1))
    np.testing.assert_allclose(tiny.fields, 1e-13 * plain.fields, rtol=1e-5)


def test_an_unconverged_solve_has_a_nan_gradient():
    assert np.isnan(scaled_gradient(MODEL, 1.0, 1).fields).all()


@pytest.mark.slow
def test_a_masked_nan_member_leaves_shared_couplings_unharmed():
    @jax.jit
    @jax.grad
    def gradient(couplings, fields, kept):
        def one(h):
            solution = pf.solve(model := pf.Ising(couplings, h))
            return solution.means[0] + solution.log_z + pf.covariance(model, solution)[0, 1]

        return jnp.sum(jnp.where(kept, jax.vmap(one)(fields), 0))

    healthy, first = np.stack([MODEL.fields, OTHER.fields]), np.array([True, False])
    spoiled = healthy * np.array([[1], [np.nan]])
    expected = gradient(MODEL.couplings, healthy, first)
    close(gradient(MODEL.couplings, spoiled, first), expected, 1e-13)
    assert np.isnan(gradient(MODEL.couplings, spoiled, ~first)).any()


def test_a_gradients_memory_does_not_grow_with_the_steps():
    def memory(steps):
        gradient = jax.jit(jax.grad(lambda m: pf.solve(m, max_steps=steps).means[0]))
        return gradient.lower(MODEL).compile().memory_analysis().temp_size_in_bytes

    assert memory(100_000) == memory(100)


def everything(model, key):
    total = pf.sample(model, key, 4).sum()
    for free_energy in pf.Weiss(), pf.TAP(), pf.Plefka(5), pf.Exact(), pf.AdaptiveTAP():
        solution = pf.solve(model, free_energy, solver=pf.Annealed(pf.Newton(), [2.0]))
        total += solution.means.sum() + pf.covariance(model, solution).sum()
    total += pf.solve(model).log_z + pf.solve(model, solver=pf.Sequential()).log_z
    rows = jnp.sign(model.couplings + 0.1)
    for method in "nmf", "tap", "weiss-lsq", "pseudolikelihood":
        total += pf.fit(rows, method, pseudocount=model.fields[0]).model.fields.sum()
    return total


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="other devices batch without threads")
def test_no_factorisation_is_batched_on_a_cpu_where_two_at_once_can_hang():
    def factorise(model):
        rows, total = jnp.sign(model.couplings + 0.1), 0
        for method in "weiss-lsq", "exact", "pseudolikelihood":
            total += pf.fit(rows, method, pseudocount=model.fields[0]).model.fields.sum()
        for free_energy in pf.AdaptiveTAP(), pf.Bethe():
            total += pf.covariance(model, pf.solve(model, free_energy)).sum()
        return total

    batch = jax.tree.map(lambda x: jnp.stack([x] * 7), MODEL)
    calls = re.findall(
        r"custom_call @lapack.*", jax.jit(jax.vmap(factorise)).lower(batch).as_text()
    )
    assert len(calls) > 3
    assert [call for call in calls if "tensor<7x" in call] == []


@pytest.mark.slow
def test_every_matrix_product_asks_for_full_precision():
    model = random_model(0, 20, dtype=np.float32)
    text = jax.jit(jax.value_and_grad(everything)).lower(model, jax.random.key(0)).as_text()
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert len(products) > 50
    full = (
        r"precision = \[HIGHEST, HIGHEST\]|lhs_precision_type = f(32|64), rhs_precision_type = f\1"
    )
    assert [line for line in products if not re.search(full, line)] == []


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_cotangent_that_is_an_eigenvector_of_the_hessian(dtype):
    n, w, h = 200, -0.02, 0.3
    model = pf.Ising((w * (1 - np.eye(n))).astype(dtype), np.full(n, h, dtype))
    gradient, m = jax.grad(
        lambda x: (m := pf.solve(x, pf.Weiss()).means.sum(), m / n), has_aux=True
    )(model)
    expected = 1 / (1 / (1 - float(m) ** 2) - w * (n - 1))
    close(gradient.fields, np.full(n, expected), 1000 * np.finfo(dtype).eps)
