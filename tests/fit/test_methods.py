import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import Enumerated, close, log_pseudolikelihood, random_model, slope, stack, states
from scipy.optimize import minimize

import plefka as pf

MODEL = random_model(0, 5, 0.8)
TRUTH = Enumerated(MODEL)
DATA = TRUTH.draw(0, 600)
PAIRS = np.triu_indices(5, 1)
MASK = np.abs(np.subtract.outer(np.arange(5), np.arange(5))) % 2 == 1
CHAIN = np.abs(np.subtract.outer(np.arange(5), np.arange(5))) == 1
CLOSED = ["independent", "nmf", "tap", "bethe", "sessak-monasson"]
ITERATIVE = ["weiss-lsq", "tap-lsq", "pseudolikelihood", "exact"]


@pytest.mark.slow
@given(st.integers(0, 10**6), st.floats(0, 1.5), st.floats(0, 1))
def test_exact_recovers_a_model_from_its_moments(seed, scale, field_scale):
    model = random_model(seed, 5, scale, field_scale)
    close(pf.fit(Enumerated(model).moments(), "exact").model, model, 1e-7)


def test_pseudolikelihood_recovers_a_model_from_its_whole_distribution():
    close(pf.fit(states(5), "pseudolikelihood", weights=TRUTH.p).model, MODEL, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "order"),
    [
        ("nmf", 2),
        ("weiss-lsq", 2),
        ("tap", 3),
        ("tap-lsq", 3),
        ("bethe", 3),
        ("sessak-monasson", 4),
    ],
)
def test_the_error_of_the_couplings_shrinks_at_the_methods_order(method, order):
    def error(scale):
        model = random_model(1, 5, scale, 0.5)
        found = pf.fit(Enumerated(model).moments(), method).model
        close(found.fields, model.fields, scale**2)
        return np.abs(found.couplings - model.couplings).max()

    assert np.log2(error(0.04) / error(0.02)) > order - 0.2


@pytest.mark.slow
@pytest.mark.parametrize(("method", "free_energy"), [("tap", pf.TAP()), ("weiss-lsq", pf.Weiss())])
def test_a_fit_inverts_its_own_forward_theory(method, free_energy):
    model = random_model(1, 5, 0.4)
    solution = pf.solve(model, free_energy)
    moments = pf.Moments(solution.means, pf.covariance(model, solution))
    close(pf.fit(moments, method).model, model, 1e-9)


def test_tap_lsq_solves_equation_7_or_counts_the_pairs_left_over():
    truth = Enumerated(random_model(1, 5, 0.3))
    found = pf.fit(truth.moments(), "tap-lsq")
    solution = pf.solve(found.model)
    close(solution.means, truth.means, 1e-10)
    close(pf.covariance(found.model, solution)[PAIRS], truth.covariance[PAIRS], 1e-8)
    assert found.rootless == 0
    strong = pf.fit(Enumerated(random_model(1, 5, 3, 0)).moments(), "tap-lsq")
    assert strong.rootless > 0
    assert strong.residual > 0.01


def test_bethe_is_exact_on_a_tree():
    upper = np.zeros((5, 5))
    upper[[0, 0, 1, 1], [1, 2, 3, 4]] = 1.5, -1, 0.7, 2
    tree = pf.Ising(upper + upper.T, MODEL.fields)
    close(pf.fit(Enumerated(tree).moments(), "bethe").model, tree, 1e-9)


def test_tap_takes_the_vertex_where_it_has_no_root():
    truth = Enumerated(pf.Ising([[0, -1], [-1, 0]], [2.0, 2.0]))
    found = pf.fit(truth.moments(), "tap")
    assert found.rootless == 1
    close(found.model.couplings[0, 1], -1 / (4 * truth.means.prod()), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["exact", "pseudolikelihood"])
def test_l2_and_a_mask_give_the_minimum_that_scipy_finds(method):
    def unpack(x):
        upper = np.zeros((5, 5))
        upper[PAIRS] = x[5:] * MASK[PAIRS]
        return pf.Ising(upper + upper.T, x[:5])

    def loss(x):
        model = unpack(x)
        score = Enumerated(model).score(DATA)
        score = score if method == "exact" else log_pseudolikelihood(model, DATA)
        return 0.3 / 2 * x[5:] @ x[5:] - score

    expected = unpack(minimize(loss, np.zeros(15), tol=1e-9).x)
    close(pf.fit(DATA, method, l2=0.3, mask=MASK).model, expected, 1e-6)


def test_l1_meets_the_conditions_for_a_minimum():
    model = pf.fit(DATA, "pseudolikelihood", l1=0.15).model
    w = np.asarray(model.couplings)
    errors = np.tanh(DATA @ w + np.asarray(model.fields)) - DATA
    gradient, w = (DATA.T @ errors + errors.T @ DATA)[PAIRS] / len(DATA), w[PAIRS]
    assert 0 < np.count_nonzero(w) < 10
    close(gradient[w != 0], -0.15 * np.sign(w[w != 0]), 1e-7)
    assert np.abs(gradient[w == 0]).max() <= 0.15


@pytest.mark.slow
def test_pseudolikelihood_takes_few_passes_on_sparse_place_cells(monkeypatch):
    rng = np.random.default_rng(0)
    distances = np.abs(rng.random((20_000, 1)) - np.linspace(0, 1, 60))
    spikes = rng.random(distances.shape) < np.geomspace(0.05, 0.9, 60) * (distances < 0.02)
    monkeypatch.setattr("plefka._fit.methods.regression._MAX_STEPS", 30)
    assert pf.fit(spikes.astype(np.float32), "pseudolikelihood", l2=1e-3).converged


@pytest.mark.slow
def test_ebic_finds_a_sparse_network():
    bonds = np.array([0.5, -0.5] * 5 + [0.5])
    chain = pf.Ising(np.diag(bonds, 1) + np.diag(bonds, -1))
    found = pf.fit(data := Enumerated(chain).draw(0, 2000), l1="ebic")
    assert "EBIC" in found.reason
    assert abs(np.mean(np.diag(found.model.couplings, 1) / bonds) - 1) < 0.05
    edges = pf.fit(data, "pseudolikelihood", l1=found.l1, pseudocount=1 / 2001).model.couplings != 0
    close(
        found.model, pf.fit(data, "pseudolikelihood", mask=edges, pseudocount=1 / 2001).model, 1e-7
    )
    assert not pf.assess(found, data).is_penalised
    assert np.count_nonzero(np.triu(found.model.couplings, 2)) <= 5  # of 55 absent links


@pytest.mark.slow
@pytest.mark.parametrize("as_moments", [False, True])
def test_monte_carlo_matches_the_moments_within_their_sampling_error(as_moments):
    data = Enumerated(random_model(0, 10, 1.2, 0.5)).draw(0, 5000).astype(np.float32)
    means, covariance = data.mean(axis=0), np.cov(data.T, bias=True).astype(np.float32)
    found = pf.fit(pf.Moments(means, covariance, 5000) if as_moments else data, "monte-carlo")
    assert found.converged
    model = Enumerated(found.model)
    for error in model.means - means, (model.covariance - covariance)[np.triu_indices(10, 1)]:
        assert np.sqrt(np.mean(error**2)) < 1 / 5000**0.5


@pytest.mark.slow
@pytest.mark.parametrize("method", CLOSED + ITERATIVE)
def test_weights_are_copies_of_rows_and_separate_groups_are_fitted_apart(method):
    counts, groups = np.random.default_rng(0).integers(0, 4, len(DATA)), np.arange(5) % 2
    weighted = pf.fit(DATA, method, weights=counts, mask=groups[:, None] == groups[None])
    alone = pf.fit(np.repeat(DATA[:, ::2], counts, axis=0), method).model
    couplings, fields = weighted.model.couplings, weighted.model.fields
    close((couplings[::2, ::2], fields[::2]), (alone.couplings, alone.fields), 1e-7)
    assert weighted.n_samples == counts.sum()
    assert not couplings[::2, 1::2].any()


def selected_precision(covariance, mask):
    """Covariance selection by proportional fitting, one pair at a time."""
    k = np.diag(1 / covariance.diagonal())
    for pair in np.tile(np.argwhere(np.triu(mask, 1)), (200, 1)):
        block = np.ix_(pair, pair)
        k[block] += np.linalg.inv(covariance[block]) - np.linalg.inv(np.linalg.inv(k)[block])
    return k


@pytest.mark.parametrize("mask", [MASK, CHAIN])
def test_nmf_under_a_mask_is_covariance_selection(mask):
    m, k = DATA.mean(axis=0), selected_precision(np.cov(DATA.T, ddof=0), mask)
    wanted = pf.Ising(-k * mask, np.arctanh(m) + k @ m - m / (1 - m**2))
    close(pf.fit(DATA, "nmf", mask=mask).model, wanted, 1e-10)


@pytest.mark.slow
def test_covariance_selection_is_traced_and_differentiated_and_takes_categories():
    def couplings(pseudocount, mask=MASK):
        return pf.fit(DATA, "nmf", mask=mask, pseudocount=pseudocount).model.couplings

    both = jax.vmap(couplings, (None, 0))(0.0, np.stack([MASK, CHAIN]))
    close(both, np.stack([couplings(0.0), couplings(0.0, CHAIN)]), 1e-10)
    close(jax.jacrev(couplings)(0.1), slope(couplings, 0.1, 1e-4), 1e-6)
    potts = pf.fit(DATA, "nmf", mask=MASK, categorical=True).model
    close(potts.couplings[:, 1, :, 1], both[0], 1e-10)


def test_bethe_on_a_tree_has_the_maximum_likelihood_even_if_all_pairs_are_coupled():
    data = Enumerated(pf.Ising(0.3 * (1 - np.eye(5)), MODEL.fields)).draw(0, 2000)
    found = Enumerated(pf.fit(data, "bethe", mask=CHAIN).model)
    close(found.pairs[CHAIN], (data.T @ data / 2000)[CHAIN], 1e-10)
    close(found.means, data.mean(axis=0), 1e-10)


def test_a_closed_form_refuses_a_mask_that_it_cannot_honour():
    refused = [("bethe", MASK), ("tap", CHAIN), ("sessak-monasson", CHAIN), ("weiss-lsq", CHAIN)]
    for method, mask in refused:
        with pytest.raises(ValueError, match=r"supports the mask: auto, nmf, .*pseudolikelihood"):
            pf.fit(DATA, method, mask=mask)
    with pytest.warns(UserWarning, match="does not reproduce"):  # the data is no chain
        reason = pf.fit(DATA, mask=CHAIN).reason
    assert ("Bethe" in reason, "TAP" in reason) == (True, False)


def test_a_saved_fit_with_a_mask_that_its_method_now_refuses_is_scored_on_other_rows():
    saved = dataclasses.replace(pf.fit(DATA, "bethe", mask=CHAIN), method="tap")
    other = TRUTH.draw(1, 600)
    close(pf.assess(saved, other).held_out, Enumerated(saved.model).score(other), 1e-8)


@pytest.mark.parametrize("method", ["nmf", "exact"])
def test_a_pseudocount_mixes_in_uniform_rows(method):
    mixed = pf.fit(np.r_[DATA, states(5)], method).model
    close(pf.fit(DATA, method, pseudocount=32 / 632).model, mixed, 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("method", CLOSED + ITERATIVE)
def test_gradients_match_finite_differences_in_a_batch(method):
    direction = np.random.default_rng(0).normal(size=32)
    base = Enumerated(random_model(1, 5, 0.3)).p

    def summary(x):
        options = {"weights": base * jnp.exp(x * direction), "pseudocount": 0.1 + x}
        if method in ("exact", "pseudolikelihood"):
            options["l2"] = 0.2 + x
        model = pf.fit(states(5), method, **options).model
        return jnp.sum(jnp.sin(model.couplings)) + model.fields @ direction[:5]

    batch, points = jax.jit(jax.vmap(jax.value_and_grad(summary))), np.array([0.0, 0.05])
    close(batch(points)[1], slope(lambda x: batch(x)[0], points, 1e-3), 1e-4)


@pytest.mark.slow
def test_the_l1_penalty_has_a_gradient():
    @jax.jit
    @jax.value_and_grad
    def size(l1):
        return jnp.sum(pf.fit(DATA, "pseudolikelihood", l1=l1).model.couplings ** 2)

    close(size(0.15)[1], slope(lambda x: size(x)[0], 0.15, 1e-3), 1e-4)


@pytest.mark.slow
def test_the_gradient_of_monte_carlo_is_near_that_of_exact():
    def size(l2, method):
        return jnp.sum(pf.fit(TRUTH.moments(1e5), method, l2=l2).model.couplings ** 2)

    np.testing.assert_allclose(
        *(jax.grad(size)(0.2, x) for x in ("monte-carlo", "exact")), rtol=0.1
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["tap", "pseudolikelihood", "exact"])
def test_a_singular_member_of_a_batch_is_nan_and_spoils_no_other(method):
    constant = DATA * np.array([0, 1, 1, 1, 1]) + np.array([1, 0, 0, 0, 0])
    found = jax.vmap(lambda data: pf.fit(data, method))(
        np.stack([DATA, constant, DATA[:, [0, 1, 2, 3, 0]]])
    )
    assert found.converged.tolist() == [True, False, False]
    close(found.model.couplings[0], pf.fit(DATA, method).model.couplings, 1e-7)
    assert np.isnan(found.model.fields[1:]).all()


def test_moments_are_batched():
    models = [random_model(seed, 5) for seed in range(3)]
    moments = stack([Enumerated(model).moments() for model in models])
    close(jax.vmap(lambda m: pf.fit(m, "exact").model)(moments), stack(models), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["tap", "tap-lsq", "pseudolikelihood", "exact"])
def test_float32_stays_float32(method):
    data = Enumerated(random_model(1, 5, 0.3)).draw(0, 600)
    model = pf.fit(data.astype(np.float32), method).model
    assert model.couplings.dtype == model.fields.dtype == np.float32
    close(model, pf.fit(data, method).model, 1e-4)
