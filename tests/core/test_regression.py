"""Bayesian linear regression, against the sum over all supports and against closed forms."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import close, slope
from scipy.linalg import block_diag
from scipy.optimize import minimize
from scipy.special import expit, logsumexp, softmax
from scipy.stats import multivariate_normal

import plefka as pf
from plefka._models.clamp import as_clamp

EP, SPARSE = pf.AdaptiveTAP(), pf.units.SpikeAndSlab(0.2)


def problem(seed, n, rows, noise, density=0.2):
    rng = np.random.default_rng(seed)
    design = rng.normal(0, rows**-0.5, (rows, n))
    truth = rng.normal(size=n) * (rng.random(n) < density)
    return design, design @ truth + rng.normal(0, noise**0.5, rows), truth


def problems(count, *sizes):
    return map(np.array, zip(*(problem(seed, *sizes) for seed in range(count)), strict=True))


def summed(design, y, noise, density=0.2):
    """The log evidence, the means and the inclusion probabilities, over all supports."""
    supports = np.array([*itertools.product([0, 1], repeat=design.shape[1])])
    covariances = (design * supports[:, None]) @ design.T + noise * np.eye(len(y))
    solved = np.linalg.solve(covariances, y[:, None])[..., 0]
    logs = -(solved @ y + np.linalg.slogdet(2 * np.pi * covariances)[1]) / 2
    logs += np.log(np.where(supports, density, 1 - density)).sum(axis=1)
    return logsumexp(logs), softmax(logs) @ (supports * (solved @ design)), softmax(logs) @ supports


def textbook(design, y, noise):
    """Solve by damped expectation propagation, with precisions and fields as the state."""
    q, h = design.T @ design / noise, design.T @ y / noise
    precision, field = np.full(len(h), 5.0), np.zeros(len(h))
    for _ in range(400):
        covariance = np.linalg.inv(q + np.diag(precision))
        c, mu = np.diag(covariance), covariance @ (h + field)
        a, b = 1 / c - precision, mu / c - field
        slab = np.log(0.2) + (b**2 / (1 + a) - np.log(1 + a)) / 2
        p = expit(slab - np.log(0.8))
        m = p * b / (1 + a)
        v = p * (1 / (1 + a) + (b / (1 + a)) ** 2) - m**2
        precision, field = 0.7 * precision + 0.3 * (1 / v - a), 0.7 * field + 0.3 * (m / v - b)
    log_z = np.logaddexp(slab, np.log(0.8)).sum() - np.sum(np.log(c) + mu**2 / c) / 2
    log_z += (np.linalg.slogdet(covariance)[1] + mu @ (h + field)) / 2
    return log_z - np.sum(y**2 / noise + np.log(2 * np.pi * noise)) / 2, m, p


def answers(design, y, noise):
    model = pf.linear_regression(SPARSE, design, y, noise)
    found = pf.solve(model, EP)
    return found.log_z, found.means, pf.inclusion_probabilities(model, found)


@pytest.mark.slow
def test_twelve_unknowns_against_all_supports_and_the_textbook_iteration():
    designs, ys, _ = problems(10, 12, 10, 0.1)
    found = jax.jit(jax.vmap(lambda *x: answers(*x, 0.1)))(designs, ys)
    exact, plain = (
        [*map(np.array, zip(*map(method, designs, ys, [0.1] * 10), strict=True))]
        for method in (summed, textbook)
    )
    close(found, plain, 1e-9)
    errors = [np.abs(a - b).mean() for a, b in zip(found, exact, strict=True)]
    print(errors)
    close(errors[0], 0.05, 0.005)  # the errors of the method itself, to one digit
    close(errors[1:], [0.008, 0.007], 0.0005)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [4, 9])
def test_a_gaussian_prior_is_exact(rows):
    (design, y, _), variances = problem(0, 6, rows, 0.1, 1), np.linspace(0.5, 2, 6)
    model = pf.linear_regression(pf.units.Gaussian(variances), design, y, 0.1)
    found = pf.solve(model, EP)
    covariance = np.linalg.inv(design.T @ design / 0.1 + np.diag(1 / variances))
    evidence = multivariate_normal(cov=design * variances @ design.T + 0.1 * np.eye(rows)).logpdf(y)
    close((found.log_z, found.means), (evidence, covariance @ design.T @ y / 0.1), 1e-10)
    close(pf.covariance(model, found), covariance, 1e-10)


@pytest.mark.slow
def test_derivatives_at_a_temperature_and_with_a_clamp_are_those_of_differences():
    design, y, _ = problem(1, 8, 5, 0.1)

    @jax.jit
    def outputs(x):
        units = pf.units.SpikeAndSlab(x[0], x[1])
        model = pf.linear_regression(units, x[2] * design, y, x[3])
        found = pf.solve(model, EP, temperature=x[4], clamp=(np.arange(8) == 2, x[5]))
        return jnp.append(found.means, found.log_z)

    x = np.array([0.3, 1.2, 0.9, 0.15, 1.1, 0.4])
    expected = [slope(lambda t, e=e: outputs(x + t * e), 0) for e in np.eye(6)]
    close(jax.jit(jax.jacrev(outputs))(x).T, np.array(expected), 1e-6)


@pytest.mark.slow
def test_in_float32_the_scale_of_the_data_is_no_matter_and_a_failed_member_does_no_harm():
    design, y = (x.astype(np.float32) for x in problem(0, 12, 10, 0.1)[:2])

    def solved(density, scale, y):
        units = pf.units.SpikeAndSlab(density, scale**2)
        found = pf.solve(pf.linear_regression(units, design, scale * y, 0.1 * scale**2), EP)
        return found.log_z, found

    def total(density):
        log_z, found = jax.vmap(solved, (None, 0, 0))(
            density, scales, np.stack([y, y, y, np.nan * y])
        )
        return jnp.where(found.converged, log_z, 0).sum(), found

    scales = np.float32([1, 1e-4, 1e4, 1])
    gradient, found = jax.jit(jax.grad(total, has_aux=True))(np.float32(0.2))
    log_z, means, inclusions = textbook(np.float64(design), np.float64(y), 0.1)
    assert found.converged.tolist() == [True, True, True, False]
    close((found.log_z + 10 * np.log(scales))[:3], np.full(3, log_z), 1e-3)
    close((found.means / scales[:, None])[:3], np.tile(means, (3, 1)), 1e-4)
    close(gradient / 3, np.sum(inclusions / 0.2 - (1 - inclusions) / 0.8), 1e-3)


@pytest.mark.slow
def test_a_huge_coefficient_does_not_excuse_errors_in_the_others():
    design, y, _ = problem(0, 12, 10, 0.1)
    log_z, means, _ = textbook(design, y, 0.1)
    # One more coefficient has an observation to itself, so the others keep their posterior.
    whole, ys = np.float32(block_diag(design, 1e-5)), np.float32([*y, 3])
    units = pf.units.SpikeAndSlab(0.2, np.float32([1] * 12 + [1e10]))
    found = pf.solve(pf.linear_regression(units, whole, ys, 0.1), EP)
    assert found.converged
    close(found.means[:12], means, 1e-3)
    close(found.log_z, log_z + summed(np.ones((1, 1)), np.array([3.0]), 0.1)[0], 1e-3)


@pytest.mark.slow
def test_stacked_priors_have_inclusion_probabilities():
    # With orthogonal columns the coefficients are independent, and the method is exact.
    design, y = np.linalg.qr(problem(0, 4, 6, 1)[0])[0], problem(1, 4, 6, 0.5)[1]
    runs = (pf.units.Gaussian(), 1), (SPARSE, 2), (pf.units.SpikeAndSlab(0.6), 1)
    model = pf.linear_regression(pf.units.Stacked(*runs), design, y, 0.1)
    expected = summed(design[:, 1:], y, 0.1, np.array([0.2, 0.2, 0.6]))[2]
    close(pf.inclusion_probabilities(model, pf.solve(model, EP)), np.r_[1, expected], 1e-9)


def state_evolution(ratio, noise, density=0.2):
    """The least mean squared error for a large design with entries of variance 1/rows."""
    r, error = np.linspace(-8, 8, 8001), density
    for _ in range(200):
        s = noise + error / ratio
        spike, slab = (np.exp(-(r**2) / (2 * v)) / np.sqrt(2 * np.pi * v) for v in (s, 1 + s))
        whole = (1 - density) * spike + density * slab
        error = density - np.sum((density * slab * r / (1 + s)) ** 2 / whole) * (r[1] - r[0])
    return error


@pytest.mark.slow
def test_large_problems_converge_in_one_batch_with_the_error_of_state_evolution():
    designs, ys, truths = (x.astype(np.float32) for x in problems(100, 200, 120, 0.01))
    found = jax.jit(
        jax.vmap(lambda *x: pf.solve(pf.linear_regression(SPARSE, *x, 0.01), EP, max_steps=300))
    )(designs, ys)
    errors = np.mean((found.means - truths) ** 2, axis=1)
    print(found.converged.sum(), errors.mean(), errors.std() / 10, state_evolution(0.6, 0.01))
    assert found.means.dtype == np.float32
    assert found.converged.sum() >= 95
    assert np.isfinite(errors).all()
    close(errors.mean() / state_evolution(0.6, 0.01), 1, 0.15)


@pytest.mark.slow
def test_the_evidence_is_highest_near_the_true_noise_and_density():
    designs, ys, _ = problems(12, 100, 150, 0.05)

    def loss(x, design, y):
        units = pf.units.SpikeAndSlab(jax.nn.sigmoid(x[1]))
        return -pf.solve(pf.linear_regression(units, design, y, jnp.exp(x[0])), EP).log_z

    step, truth, scores = jax.jit(jax.value_and_grad(loss)), np.log([0.05, 0.25]), []
    for data in zip(designs, ys, strict=True):
        best = minimize(step, np.zeros(2), data, "L-BFGS-B", jac=True, bounds=[(-4, 1)] * 2)
        assert best.success
        curvature = [slope(lambda t: step(best.x + t * e, *data)[1], 0) for e in np.eye(2)]  # noqa: B023
        scores.append((best.x - truth) / np.sqrt(np.diag(np.linalg.inv(curvature))))
    print(np.mean(scores, axis=0), np.std(scores, axis=0), np.abs(scores).max())
    assert np.abs(scores).max() < 3.5
    assert np.abs(np.mean(scores, axis=0)).max() < 3 / 12**0.5


@pytest.mark.slow
def test_the_sampler_draws_from_the_posterior():
    design, y, _ = problem(2, 6, 4, 0.3, 0.5)
    model = pf.linear_regression(pf.units.SpikeAndSlab(0.5), design, y, 0.3)
    log_z, means, inclusions = summed(design, y, 0.3, 0.5)
    drawn = np.asarray(pf.sample(model, jax.random.key(0), 40_000, n_chains=200))
    close((drawn.mean(axis=0), np.mean(drawn != 0, axis=0)), (means, inclusions), 0.02)
    sampled = pf.annealed_importance_sampling(model, jax.random.key(1))
    close(sampled.log_z, log_z, 4 * sampled.standard_error)


def test_a_spike_and_slab_has_the_integrals_of_its_log_weight():
    units, s = pf.units.SpikeAndSlab(0.3, 1.5), np.linspace(-20, 20, 4000)
    for field, precision, beta in (0, 0, 1.0), (0.7, 0.4, 1.3), (-1, -0.2, 0.8):
        slab = np.exp(units.log_weight(s, beta) + field * s - precision * s**2 / 2).sum()
        total = np.exp(units.log_weight(0.0, beta)) + slab * (s[1] - s[0])
        close(units.tilted_log_partition(field, precision, beta), np.log(total), 1e-10)
    close(units.log_partition(0.0, 1.0), 0, 1e-15)


def test_a_step_with_few_rows_factorises_nothing_larger():
    model = pf.linear_regression(SPARSE, *problem(0, 70, 9, 0.1)[:2], 0.1)
    equations = EP._equations(model, np.ones(()), as_clamp(None, model))
    text = str(jax.make_jaxpr(equations.evaluate)(np.ones((2, 70))))
    assert "[9,9]" in text
    assert "[70,70]" not in text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pf.linear_regression(SPARSE, np.ones((3, 2)), np.ones(2), 1), "a row of the"),
        (lambda: pf.linear_regression(SPARSE, [[1, np.nan]], [1], 1), r"design\[0, 1\] is NaN"),
        (lambda: pf.linear_regression(SPARSE, [[1, 2]], [1], 0), "noise_variance is 0"),
        (lambda: pf.linear_regression(0.2, [[1, 2]], [1], 1), "SpikeAndSlab"),
        (lambda: pf.linear_regression(pf.units.Sphere(2), [[1, 2]], [1], 1), "Sphere"),
        (lambda: pf.units.SpikeAndSlab(1), "density contains 1"),
        (lambda: pf.units.SpikeAndSlab(0.1, -1), "variance contains -1"),
        (
            lambda: pf.linear_regression(pf.units.SpikeAndSlab([0.1] * 3), [[1, 2]], [1], 1),
            "density has shape",
        ),
        (
            lambda: pf.inclusion_probabilities(x := pf.Ising(np.zeros((2, 2))), pf.solve(x)),
            "needs SpikeAndSlab",
        ),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
def test_noiseless_data_are_recovered():
    designs, ys, truths = problems(8, 60, 40, 0.0)
    found = jax.jit(
        jax.vmap(lambda *x: pf.solve(pf.linear_regression(SPARSE, *x, 1e-10), EP, tol=1e-6))
    )(designs, ys)
    assert found.converged.all()
    close(found.means, truths, 1e-5)


@pytest.mark.parametrize(
    ("rows", "noise", "fault"), [(8, 1e-6, "prior would be lost"), (4000, 1e-4, "log evidence")]
)
def test_data_too_exact_for_float32_are_refused(rows, noise, fault):
    design, y, _ = problem(0, 12, rows, noise, density=1)
    y *= 30 if rows > 12 else 1
    pf.linear_regression(SPARSE, design, y, noise)
    with pytest.raises(ValueError, match=f"{fault}.*jax_enable_x64"):
        pf.linear_regression(SPARSE, design.astype(np.float32), y.astype(np.float32), noise)


@pytest.mark.slow
def test_under_a_trace_data_too_exact_for_float32_give_invalid_input():
    design, y = (x.astype(np.float32) for x in problem(0, 12, 8, 1e-6, density=1)[:2])

    def solve(noise):
        return pf.solve(pf.linear_regression(SPARSE, design, y, noise), pf.AdaptiveTAP())

    found = jax.vmap(solve)(np.float32([1e-6, 1.0]))
    assert found.status.tolist() == [pf.Status.INVALID_INPUT, pf.Status.CONVERGED]
    assert np.isnan(found.log_z).tolist() == [True, False]
