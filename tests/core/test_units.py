"""Units of every kind, against sums and quadratures over their states."""

import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from oracles import close, slope
from parts import (
    KINDS,
    LISTED,
    SPIN_1,
    BlumeCapel,
    Ring,
    Truth,
    example,
    names,
    pairs,
    ring_matrix,
    some_clamp,
    symmetric,
)

import plefka as pf

KEY = jax.random.key(0)
W = symmetric(0, 4, 1.0)
CHAIN = W * (np.abs(np.subtract.outer(range(4), range(4))) == 1)


def clamp_for(name):
    return None if "BlumeCapel" in name else some_clamp(name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "free_energy", "rate"),
    [
        *((name, pf.Weiss(), 2) for name in ("Binary", "Sphere", "Stacked")),
        *((name, pf.TAP(), 3) for name in KINDS[1:]),
        ("Discrete", pf.Plefka(4), 5),
        ("Stacked", pf.Plefka(3), 4),
        ("BlumeCapel", pf.Plefka(4), 5),
        ("Discrete", pf.AdaptiveTAP(), 3),
        ("TiltedBlumeCapel", pf.AdaptiveTAP(), 3),
        ("Stacked", pf.AdaptiveTAP(), 3),
    ],
    ids=names,
)
def test_errors_shrink_at_the_rate_of_the_order(name, free_energy, rate):
    def errors(scale):
        model, truth = example(name, scale * W)
        truth = truth(0.8, clamp_for(name))
        found = pf.solve(model, free_energy, temperature=0.8, clamp=clamp_for(name))
        assert found.converged
        ours = found.log_z, found.means, pf.covariance(model, found)
        wanted = truth.log_z, truth.means, truth.covariance
        return np.array([np.abs(np.subtract(*x)).max() for x in zip(ours, wanted, strict=True)])

    # Some are exact, as a Gaussian's means are, and the leading term of one can nearly cancel.
    coarse, fine = errors(0.01), errors(0.005)
    close(np.log2(coarse / (fine + 1e-30))[coarse > 1e-11].min(), rate, 0.2)


@pytest.mark.slow
def test_a_users_units_and_operator_under_jit_vmap_and_hessian():
    fields, sites = np.linspace(-0.3, 0.5, 6), lambda d: [(SPIN_1, -d * SPIN_1**2, 0)] * 6

    def log_z(x):
        model = pf.Model(BlumeCapel(x[0]), Ring(x[1]), fields)
        return pf.solve(model, temperature=x[2]).log_z

    def truth(x):
        return Truth(sites(x[0]), x[1] * ring_matrix(6), fields, 0, x[2]).log_z

    def gradient(x):
        value, slopes = jax.value_and_grad(log_z)(x)
        return slopes, value

    batch = jax.jit(jax.vmap(lambda x: jax.jacfwd(gradient, has_aux=True)(x)[::-1]))
    points = np.array([[0.4, 0.004, 0.7], [0.4, 0.002, 0.7]])
    values, hessians = batch(points)
    gaps = np.abs(values - np.array([*map(truth, points)]))
    close(np.log2(gaps[0] / gaps[1]), 3, 0.2)

    def curvature(a, b):
        def moved(s, t):
            return batch(points + s * a + t * b)[0]

        return slope(lambda s: slope(lambda t: moved(s, t), 0, 1e-4), 0, 1e-4)[0]

    expected = [[curvature(a, b) for a in np.eye(3)] for b in np.eye(3)]
    close(hessians[0], np.array(expected), 1e-6)


@pytest.mark.slow
def test_the_series_of_spin_1_is_the_reference(shared):
    known = json.loads(shared("reference/plefka_series_spin1.json").read_text())
    units, means = pf.units.Discrete(known["values"], known["log_weights"]), known["means"]
    model = pf.Model(units, pf.operators.Dense(known["couplings"]), np.zeros(5))
    terms = np.r_[-model.entropy(means), pf.Plefka(6).terms(model, means)]
    close(terms, np.array(known["terms"]), 1e-10)


def test_the_series_of_any_list_has_the_taylor_coefficients_of_its_exact_g():
    model, truth = example("Discrete", W)
    x, base, m = truth().states, truth().log_weights, np.array([0.3, -0.2, 0.8, 0.1])
    pair, values, radius = np.sum(x @ W * x, axis=1) / 2, [], 0.04
    base = base - pair - x @ np.asarray(model.fields) - 0.2
    for a in radius * np.exp(2j * np.pi * np.arange(32) / 32):
        h = np.zeros(4, complex)
        for _ in range(12):
            p = np.exp(a * pair + base + x @ h)
            mean = p @ x / p.sum()
            h -= np.linalg.solve(x.T * p @ x / p.sum() - np.outer(mean, mean), mean - m)
        values.append(h @ m - np.log(p.sum()))
    expected = np.fft.fft(values).real[1:7] / 32 / radius ** np.arange(1, 7)
    np.testing.assert_allclose(jax.jit(pf.Plefka(6).terms)(model, m), expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "free_energy"), pairs(LISTED, [pf.Exact(), pf.Bethe()]), ids=names
)
def test_exact_and_bethe_on_a_chain_give_the_sums(name, free_energy):
    model, truth = example(name, CHAIN)
    clamp = (np.arange(4) == 3, some_clamp(name)[1])
    truth = truth(0.8, clamp)
    found = pf.solve(model, free_energy, temperature=0.8, clamp=clamp)
    assert found.converged
    close((found.log_z, found.means), (truth.log_z, truth.means), 1e-9)
    close(pf.covariance(model, found), truth.covariance, 1e-9)
    close(np.exp(found.log_marginals[2]), truth.marginal(2), 1e-9)
    assert np.sum(found.log_marginals[np.argmax(clamp[0])] > -np.inf) == 1


@pytest.mark.slow
def test_one_layer_with_a_list_is_enough_for_exact_sums():
    weights = W[:2, 2:]
    whole = np.block([[np.zeros((2, 2)), weights], [weights.T, np.zeros((2, 2))]])
    model, truth = example("Stacked", 0.3 * whole, pf.operators.Layered([0.3 * weights]))
    for clamp in None, some_clamp("Stacked"):
        found, exact = pf.solve(model, pf.Exact(), temperature=0.8, clamp=clamp), truth(0.8, clamp)
        close((found.log_z, found.means), (exact.log_z, exact.means), 1e-8)
        close(pf.covariance(model, found), exact.covariance, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("free_energy", [pf.Weiss(), pf.TAP(), pf.AdaptiveTAP()], ids=names)
def test_gaussian_units_are_exact_or_have_no_distribution(free_energy):
    rng, temperature = np.random.default_rng(0), 1.7
    variances, fields, couplings = rng.uniform(0.5, 2, 8), rng.normal(0, 3, 8), symmetric(2, 8, 1.0)
    couplings += 1.5 * (1 - np.eye(8))
    root = np.sqrt(variances)
    couplings /= np.linalg.eigvalsh(root[:, None] * couplings * root)[-1]  # singular at scale 1

    def solved(scale, fields=fields):
        model = pf.Model(
            pf.units.Gaussian(variances), pf.operators.Dense(scale * couplings), fields
        )
        return model, pf.solve(model, free_energy, temperature=temperature)

    for scale in 0.5, 0.98:
        (model, found), precision = solved(scale), np.diag(1 / variances) - scale * couplings
        means = np.linalg.solve(precision, fields)
        assert found.converged
        np.testing.assert_allclose(found.means, means, rtol=1e-8)
        close(pf.covariance(model, found), temperature * np.linalg.inv(precision), 1e-8)
        if isinstance(free_energy, pf.AdaptiveTAP):
            spread = np.linalg.slogdet(precision / (2 * np.pi * temperature))[1]
            close(found.log_z, (fields @ means / temperature - spread) / 2, 1e-9)
    for scale, h in pairs([1.0, 1.001, 3.0, -50.0], [fields, 0 * fields]):
        model, found = solved(scale, h)
        assert found.status == pf.Status.NO_DISTRIBUTION
        assert np.isnan(found.log_z)
    with pytest.raises(ValueError, match="no distribution"):
        pf.sample(model, KEY, 1)
    assert pf.solve(model, free_energy, clamp=(np.arange(8) > 0, 1.0)).converged


@pytest.mark.slow
@pytest.mark.parametrize("d", [2, 3, 4, 7, 50])
def test_a_sphere_has_the_bessel_functions(d):
    r = np.r_[np.geomspace(1e-3, 3e3, 40), np.linspace(5, 30, 20)]
    units, order = pf.units.Sphere(d), d / 2 - 1
    fields = r[:, None] * np.full((1, d), d**-0.5)

    @jax.jit
    def results(fields, zero):
        batch = jax.vmap(jax.value_and_grad(units.log_partition), (0, None))
        return *batch(fields, 1.0), jax.hessian(units.log_partition)(zero, 1.0)

    found, means, covariance = results(fields, np.zeros(d))
    bessel = scipy.special.ive(order, r)
    expected = scipy.special.gammaln(order + 1) + order * np.log(2 / r) + np.log(bessel) + r
    close(found, expected, 1e-10)
    close(np.linalg.norm(means, axis=1), scipy.special.ive(order + 1, r) / bessel, 1e-12)
    close(covariance, np.eye(d) / d, 1e-15)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("free_energy", [pf.Weiss(), pf.TAP()], ids=names)
def test_a_magnet_of_vectors_orders_though_its_direction_is_free(free_energy, dtype):
    operator = pf.operators.Dense((1 - np.eye(30)) / 29)
    model = pf.Model(pf.units.Sphere(3), operator, np.zeros((30, 3), dtype))
    hot, cold = (pf.solve(model, free_energy, temperature=t) for t in (0.35, 0.2))
    assert hot.converged & cold.converged
    assert cold.means.dtype == dtype
    close(hot.means, np.zeros((30, 3)), 0)
    size = float(np.linalg.norm(cold.means.mean(axis=0)))
    langevin = 1 / np.tanh(size / 0.2) - 0.2 / size
    close(size, langevin, 1e-5 if free_energy.order == 1 else 0.03)
    assert size > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in KINDS if x != "BlumeCapel"])
def test_samples_and_importance_sampling_follow_the_distribution(name):
    model, truth = example(name, 0.25 * W)
    options, count = {"temperature": 1.2, "clamp": some_clamp(name)}, 40_000
    truth = truth(*options.values())
    states = np.asarray(pf.sample(model, KEY, count, n_chains=500, **options))
    x = np.eye(3)[states] if name == "Categorical" else states
    x, spread = x.reshape(count, -1), truth.covariance.reshape(truth.means.size, -1)
    error = np.sqrt(spread.diagonal() / count) + 1e-9
    assert np.all(np.abs(x.mean(axis=0) - truth.means.ravel()) < 5 * error)
    assert np.all(np.abs(np.cov(x.T) - spread) < 5 * np.sqrt(2 * count) * np.outer(error, error))
    sampled = pf.annealed_importance_sampling(model, KEY, steps=200, **options)
    assert abs(sampled.log_z - truth.log_z) < 4 * sampled.standard_error < 0.1
    whole = example(name, 0.25 * W)[1]()
    some = whole.states[:: len(whole.states) // 10]
    given = some.argmax(axis=2) if name == "Categorical" else some
    close(model.log_weight(given), whole.log_weights[:: len(whole.states) // 10], 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("d", [2, 5])
def test_draws_on_a_sphere_have_its_moments_in_any_field(d):
    fields = np.array([0, 0.5, -4, 300])[:, None] * np.linspace(-1, 2, d)
    model = pf.Model(pf.units.Sphere(d), pf.operators.Dense(np.zeros((4, 4))), fields)
    options = {"schedule": pf.Schedule([1.0]), "thin": 1}
    x, found = np.asarray(pf.sample(model, KEY, 20_000, **options)), pf.solve(model, pf.Weiss())
    close(np.linalg.norm(x, axis=2), np.ones((20_000, 4)), 1e-12)
    variances = np.diagonal(model.variances(found.means), 0, 1, 2)
    assert np.all(np.abs(x.mean(axis=0) - found.means) < 5 * np.sqrt(variances / 20_000))
    np.testing.assert_allclose(x.var(axis=0), variances, rtol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Discrete", "Stacked", "Sphere"])
def test_gradients_by_every_part_match_finite_differences(name):
    model, rng = example(name, 0.15 * W)[0], np.random.default_rng(3)
    direction = jax.tree.map(lambda x: rng.normal(size=x.shape), model)
    direction = eqx.tree_at(lambda m: m.operator.couplings, direction, symmetric(5, 4, 1.0))
    clamp = None if name == "Discrete" else some_clamp(name)  # a moved state could not be clamped

    @jax.jit
    @jax.value_and_grad
    def loss(step):
        moved = jax.tree.map(lambda x, dx: x + step * dx, model, direction)
        found = pf.solve(moved, temperature=0.8 + step, clamp=clamp)
        return jnp.sum(found.means**3) + found.log_z

    close(loss(0.0)[1], slope(loss, 0.0)[0], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Spin", "Discrete", "Gaussian"])
def test_closed_forms_equal_autodiff_of_the_log_partition(name):
    model = example(name, 0.2 * W)[0]

    class Plain(pf.units.AbstractUnits):
        units: pf.units.AbstractUnits

        def log_partition(self, field, beta):
            return self.units.log_partition(field, beta)

    @jax.jit
    def entropy_and_variances(model, means):
        return model.entropy(means), model.variances(means)

    def results(model):
        found = pf.solve(model, pf.Plefka(3), temperature=0.8)
        return found.means, found.log_z, entropy_and_variances(model, found.means)

    close(results(eqx.tree_at(lambda m: m.units, model, replace_fn=Plain)), results(model), 1e-10)


@pytest.mark.slow
def test_a_users_free_energy_sees_the_temperature_and_the_clamp():
    class Onsager(pf.AbstractFreeEnergy):
        def interaction(self, model, m):
            v = model.variances(m)
            return -m @ model.operator.apply(m) / 2 - v @ model.apply(v, power=2) / 4

    model, options = example("Discrete", 0.2 * W)[0], {"clamp": some_clamp("Discrete")}
    found, wanted = (pf.solve(model, x, temperature=0.6, **options) for x in (Onsager(), pf.TAP()))
    close((found.means, found.log_z), (wanted.means, wanted.log_z), 1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Discrete", "BlumeCapel", "Sphere"])
def test_float32_agrees_where_units_saturate(name):
    model = example(name, 0.3 * W)[0]
    fields = model.fields * np.array([1, 30, 100, 1.0]).reshape(4, *[1] * (model.fields.ndim - 1))
    found, wanted = (
        pf.solve(pf.Model(model.units, model.operator, fields.astype(dtype)))
        for dtype in (np.float32, np.float64)
    )
    assert found.converged & wanted.converged
    assert found.means.dtype == found.log_z.dtype == np.float32
    close(found.means, wanted.means, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Discrete", "Clock"])
def test_thermodynamics_stability_and_the_best_state(name):
    model, truth = example(name, CHAIN)
    exact, cold = truth(0.8), truth(0.05)
    found = pf.thermodynamics(model, [0.8], pf.Exact())
    energy = -exact.p @ exact.log_weights
    close(found.energy[0], energy, 1e-10)
    close(found.heat_capacity[0], exact.p @ (exact.log_weights + energy) ** 2 / 0.8**2, 1e-9)
    best = pf.ground_state(model, pf.minima(model, temperature=0.2, n_starts=16))
    close(best, cold.states[cold.p.argmax()], 1e-12)
    alone = np.einsum("ij,i...->i...j", np.eye(4), model.variances(truth().means))
    alone = (alone if name == "Discrete" else alone.transpose(0, 1, 3, 2)).reshape(
        -1, exact.means.size
    )
    ratios = np.linalg.eigvals(np.linalg.solve(truth().covariance.reshape(alone.shape), alone))
    found = pf.stability(model, pf.solve(model, pf.Bethe()))
    close(found.eigenvalue, ratios.real.min(), 1e-8)


@pytest.mark.slow
def test_a_state_that_is_ruled_out_has_no_weight_and_no_nan_gradient():
    weights = np.array([[0.0, 0.3, -np.inf], [0.1, 0.0, 0.2]] * 2)
    model = pf.Model(pf.units.Discrete([0, 1, 2], weights), pf.operators.Dense(W), np.ones(4))
    truth = Truth([([0.0, 1, 2], w, 0) for w in weights], W, np.ones(4), 0, 0.7)
    found = pf.solve(model, pf.Exact(), temperature=0.7)
    close((found.log_z, found.means), (truth.log_z, truth.means), 1e-12)
    assert found.log_marginals[0, 2] == -np.inf
    slopes = jax.grad(lambda m: pf.solve(m, pf.Weiss(), temperature=3.0).means.sum())
    gradient = jax.jit(slopes)(model)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradient))
    assert gradient.units.log_weights[0, 2] == 0


def test_a_traced_bad_parameter_spoils_only_its_member_of_a_batch():
    def solved(variance):
        return pf.solve(pf.Model(pf.units.Gaussian(variance), Ring(0.1), np.ones(4)))

    found = jax.vmap(solved)(np.array([1.0, -1.0, 9.0, np.nan]))
    codes = ("CONVERGED", "INVALID_INPUT", "NO_DISTRIBUTION", "INVALID_INPUT")
    assert found.status.tolist() == [pf.Status[code] for code in codes]


class Inconsistent(BlumeCapel):
    states = SPIN_1

    def log_weight(self, state, beta):
        return -self.crystal_field * state**2


def on_a_ring(units, fields=(0.1, 0.2, 0.3, 0.4)):
    return pf.Model(units, Ring(0.1), np.array(fields))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: on_a_ring(pf.units.Spin), "is the class Spin"),
        (lambda: on_a_ring(pf.units.Categorical(3)), r"need \(n, 3\)"),
        (lambda: on_a_ring(pf.units.Sphere(2), np.zeros((4, 4, 2))), "flatten an image"),
        (lambda: on_a_ring(BlumeCapel(0.1), np.zeros((4, 2))), "log_partition returned shape"),
        (lambda: on_a_ring(BlumeCapel(np.nan)), "not finite"),
        (lambda: on_a_ring(Inconsistent(0.5)), "not the sum over its states"),
        (lambda: on_a_ring(pf.units.Binary(), [0, np.inf, 0]), "use a clamp"),
        (lambda: on_a_ring(pf.units.Gaussian([1, 2])), "each of the 4 units"),
        (lambda: on_a_ring(pf.units.Discrete([0, 1], [-np.inf] * 2)), "ruled out"),
        (lambda: on_a_ring(pf.units.Stacked((pf.units.Spin(), 3))), "stack has 3"),
        (lambda: pf.units.Stacked(pf.units.Spin(), 3), "takes pairs"),
        (lambda: pf.units.Gaussian(0), "positive"),
        (lambda: pf.units.Discrete([0, 1, 1]), "a duplicate"),
        (lambda: pf.units.Discrete([0, 1], [0, 0, 0]), "k log-weights"),
        (lambda: pf.solve(on_a_ring(pf.units.Binary()), init=np.full(4, 2.0)), "can have"),
        (
            lambda: pf.solve(on_a_ring(pf.units.Binary()), clamp=(np.ones(4, bool), -1)),
            "not a state",
        ),
        (
            lambda: on_a_ring(pf.units.Sphere(2), np.zeros((4, 2))).log_weight(np.ones((4, 2))),
            "not a state",
        ),
        (lambda: pf.solve(on_a_ring(pf.units.Gaussian())).log_marginals, "list of states"),
        (lambda: pf.Bethe()(on_a_ring(pf.units.Discrete(SPIN_1)), np.zeros(4)), "Use solve"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("dtype", "edge"), [("f4", 88), ("f8", 709)])
def test_a_log_partition_near_its_overflow_gives_the_right_mean_or_a_status(dtype, edge):
    class Naive(pf.units.AbstractUnits):
        def log_partition(self, field, beta):
            return jnp.log1p(2 * jnp.cosh(field))

    def solve(field):
        model = pf.Model(Naive(), pf.operators.Dense(np.zeros((1, 1), dtype)), field[None])
        return pf.solve(model, pf.Weiss())

    found = jax.device_get(jax.vmap(solve)(np.linspace(edge - 3, edge + 3, 61, dtype=dtype)))
    assert found.converged[:10].all()
    close(found.means[found.converged, 0], 1.0, 1e-6)
    assert np.all(found.status[~found.converged] == pf.Status.NOT_FINITE)
