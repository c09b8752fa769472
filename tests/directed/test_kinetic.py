import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import close, slope

import plefka as pf

KEY = jax.random.key(0)
STATES = np.array([*itertools.product([-1.0, 1.0], repeat=5)])


def random_chain(seed, n, scale):
    rng = np.random.default_rng(seed)
    return pf.KineticIsing(rng.normal(0, scale / n**0.5, (n, n)), rng.normal(0, 0.3, n))


def transitions(couplings, fields):
    means = np.tanh(STATES @ np.asarray(couplings).T + np.asarray(fields))
    return np.prod((1 + means[:, None] * STATES[None]) / 2, axis=2)


def statistics(joint):
    before, after = joint.sum(axis=1), joint.sum(axis=0)
    delayed = STATES.T @ joint.T @ STATES - np.outer(after @ STATES, before @ STATES)
    return after @ STATES, np.cov(STATES.T, aweights=after, bias=True), delayed


CHAIN = random_chain(0, 5, 1.0)


def test_exact_steps_and_simulation_in_fields_that_vary():
    fields, start = np.random.default_rng(1).normal(0, 0.5, (3, 5)), STATES[9]
    chain, p, wanted = pf.KineticIsing(CHAIN.couplings, fields), np.eye(32)[9], []
    for row in fields:
        joint = p[:, None] * transitions(chain.couplings, row)
        p, wanted = joint.sum(axis=0), [*wanted, statistics(joint)]
    found = pf.evolve(chain, start, 3, method="exact")
    close(jax.tree.leaves(found), [np.array(x) for x in zip(*wanted, strict=True)], 1e-12)
    simulate = jax.jit(jax.vmap(lambda key: pf.simulate(chain, key, 3, init=start)))
    runs = np.asarray(simulate(jax.random.split(KEY, 40_000)))
    close(runs.mean(axis=0), found.means, 4 / 200)
    chances = [transitions(chain.couplings, fields[k])[k - 1, k] for k in (1, 2)]
    close(chain.log_likelihood(STATES[:3]), np.log(chances), 1e-12)


def test_a_run_that_its_fields_dictate_is_certain():
    chain = pf.KineticIsing(np.zeros((5, 5)), 20 * STATES)
    close(chain.log_likelihood(pf.simulate(chain, KEY, 32)), np.zeros(31), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scale", "table"),
    [
        (0.25, [0.0097, 0.00063, 0.00037]),
        (0.5, [0.045, 0.0076, 0.0022]),
        (1, [0.17, 0.034, 0.010]),
        (2, [0.55, 0.078, 0.026]),
    ],
)
def test_each_method_errs_as_it_is_known_to(scale, table):
    chains = jax.tree.map(lambda *x: np.stack(x), *(random_chain(k, 10, scale) for k in range(30)))
    exact, *others = (np.asarray(LAST[x](chains)) for x in ("exact", "weiss", "tap", "gaussian"))
    errors = [np.median(np.abs(x - exact).mean(axis=1)) for x in others]
    assert np.all(np.array(errors) < 1.5 * np.array(table)), errors


LAST = {
    method: jax.jit(jax.vmap(lambda x, m=method: pf.evolve(x, 1, 10, method=m).means[-1]))
    for method in ("exact", "weiss", "tap", "gaussian")
}


@pytest.mark.parametrize("method", ["weiss", "tap", "gaussian"])
def test_covariances_are_right_to_leading_order(method):
    def errors(scale):
        chain = random_chain(2, 5, scale)
        found, exact = (
            jax.device_get(pf.evolve(chain, 0.5, 4, method=x)) for x in (method, "exact")
        )
        apart = (found.covariances - exact.covariances) * (1 - np.eye(5))[None]
        delayed = found.delayed_covariances - exact.delayed_covariances
        return np.array([np.abs(apart).max(), np.abs(delayed).max()])

    assert np.all(errors(0.1) / errors(0.05) > [7, 3.5])  # their sizes fall by 4 and 2


def test_the_exact_stationary_state_and_its_entropy_production():
    matrix = transitions(CHAIN.couplings, CHAIN.fields)
    joint = np.linalg.matrix_power(matrix, 2000)[0][:, None] * matrix
    found = pf.stationary(CHAIN, method="exact")
    close((found.means, found.covariance, found.delayed_covariance), statistics(joint), 1e-10)
    close(found.entropy_production, np.sum(joint * np.log(joint / joint.T)), 1e-10)


@pytest.mark.parametrize(("dtype", "reach", "error"), [("f4", 0.3, 2e-3), ("f8", 0.8, 1e-6)])
def test_an_exact_state_in_deep_modes_is_right_or_flagged(dtype, reach, error):
    fields, signs = np.full(5, 0.05, dtype), np.array([1, 1, -1, 1, 1])
    for strength, init in itertools.product([0.3, 0.5, 0.8, 1.2, 2, 3, 6], [0, 1]):
        couplings = (strength * (np.outer(signs, signs) - np.eye(5))).astype(dtype)
        found = pf.stationary(pf.KineticIsing(couplings, fields), method="exact", init=init)
        # Symmetric couplings have a closed form (Peretto 1984).
        p = np.exp(STATES @ fields) * np.cosh(STATES @ couplings + fields).prod(axis=1)
        if found.converged or strength <= reach:
            close(found.means, p @ STATES / p.sum(), error)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gaussian", "exact"])
def test_the_stationary_state_and_its_derivative_are_those_of_many_steps(method):
    def scaled(scale):
        return pf.KineticIsing(scale * CHAIN.couplings, CHAIN.fields)

    def settled(scale):
        return pf.stationary(scaled(scale), method=method).entropy_production

    @jax.jit
    def stepped(scale):
        delayed = pf.evolve(chain := scaled(scale), 0, 300, method=method).delayed_covariances[-1]
        return jnp.sum((chain.couplings - chain.couplings.T) * delayed)

    close(jax.jit(jax.value_and_grad(settled))(0.8), (stepped(0.8), slope(stepped, 0.8)), 1e-6)


def test_a_ferromagnet_orders_and_a_cycle_is_no_stationary_state():
    def settle(coupling):
        chain = pf.KineticIsing(jnp.full((5, 5), coupling / 5))
        return pf.stationary(chain, method="weiss")

    found = jax.device_get(jax.jit(jax.vmap(settle))(np.array([0.5, 2, -2, np.nan])))
    assert found.converged.tolist() == [True, True, False, False]
    close(np.abs(found.means[:2, 0]), np.array([0, 0.957504024]), 1e-8)
    assert np.isnan(found.means[2:]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pf.KineticIsing(np.ones((2, 3))), r"\(n, n\)"),
        (lambda: pf.KineticIsing(np.ones((2, 2)), [0, np.nan]), "fields.* is NaN"),
        (lambda: pf.solve(CHAIN), "simulate, evolve or stationary"),
        (lambda: pf.evolve(pf.Ising(np.zeros((2, 2))), 0, 1), "KineticIsing"),
        (lambda: pf.evolve(CHAIN, 2, 1), "from -1 to 1"),
        (lambda: pf.evolve(CHAIN, 0, 1, method="bethe"), "weiss, tap"),
        (lambda: pf.evolve(random_chain(0, 15, 1), 0, 1, method="exact"), "limit is 14"),
        (lambda: pf.evolve(CHAIN, 0, 10**11), "GB of memory"),
        (lambda: pf.simulate(pf.KineticIsing([[0]], [[1], [2]]), KEY, 3), "2 steps"),
        (lambda: pf.simulate(CHAIN, KEY, 3, init=np.zeros(5)), "a spin is"),
        (lambda: pf.stationary(pf.KineticIsing([[0]], [[1], [2]])), "vary in time"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
