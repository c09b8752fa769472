import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import close, slope, stack
from scipy.optimize import minimize
from scipy.special import entr, expit, log_expit, logsumexp

import plefka as pf

KEY, SIZES = jax.random.key(0), (2, 4, 6)
STATES = np.array([*itertools.product([0.0, 1.0], repeat=12)])
EVIDENCE = (np.arange(12) >= 6, np.zeros(12))
SEEN = ~STATES[:, 6:].any(axis=1)


def network(seed, scale=1.0):
    draw = np.random.default_rng(seed).uniform
    weights = [draw(-scale, scale, (b, a)) for a, b in itertools.pairwise(SIZES)]
    return pf.BeliefNetwork(weights, [draw(-scale, scale, size) for size in SIZES])


def inputs(net, states):
    upper, lower = map(np.asarray, net.weights)
    above = np.c_[0 * states[:, :2], states[:, :2] @ upper.T, states[:, 2:6] @ lower.T]
    return above + np.concatenate(net.biases)


def log_p(net):
    return log_expit((2 * STATES - 1) * inputs(net, STATES)).sum(axis=1)


def posterior(net, beta=1):
    logs = np.where(SEEN, beta * log_p(net), -np.inf)
    return logsumexp(logs), np.exp(logs - logsumexp(logs))


NET, SGD = network(0), optax.sgd(1.0)


@pytest.mark.slow
def test_the_exact_sum_with_evidence_and_its_covariance():
    close(jax.jit(pf.BeliefNetwork.log_weight)(NET, STATES), log_p(NET), 1e-12)
    for temperature in 1, 2:
        log_z, p = posterior(NET, 1 / temperature)
        found = pf.solve(NET, pf.Exact(), clamp=EVIDENCE, temperature=temperature)
        close((found.log_z, found.means), (log_z, p @ STATES), 1e-12)
        close(pf.covariance(NET, found), np.cov(STATES.T, aweights=p, bias=True), 1e-12)
    close(pf.solve(NET, pf.Exact()).log_z, 0, 1e-12)


@jax.jit
def solve_each(nets, free_energy):
    return jax.vmap(lambda net: pf.solve(net, free_energy, clamp=EVIDENCE))(nets)


@pytest.mark.slow
def test_the_bound_holds_within_two_percent_and_the_second_order_within_a_fifth_of_one():
    nets = [network(seed) for seed in range(200)]
    exact = np.array([posterior(net)[0] for net in nets])
    bound, second = (jax.device_get(solve_each(stack(nets), x)) for x in (pf.Weiss(), pf.TAP()))
    assert bound.converged.all()
    assert second.converged.all()
    assert np.all(bound.log_z <= exact)
    assert np.mean(bound.log_z / exact - 1) < 0.02
    assert np.mean(np.abs(second.log_z / exact - 1)) < 0.002


def best_bound(net):
    """Saul, Jaakkola and Jordan's bound under `EVIDENCE`, by enumeration, and its hidden means."""
    states = STATES[SEEN]
    z = inputs(net, states)

    def minus_bound(x):
        m, xi = expit(x[:6]), x[None, 6:]
        q = np.where(states[:, :6], m, 1 - m).prod(axis=1)
        costs = xi[0] * (q @ z) + np.log(q @ (np.exp(-xi * z) + np.exp((1 - xi) * z)))
        return costs.sum() - (q @ (states * z)).sum() - np.sum(entr(m) + entr(1 - m))

    best = minimize(minus_bound, np.r_[np.zeros(6), np.full(12, 0.5)], tol=1e-9)
    return -best.fun, expit(best.x[:6])


@pytest.mark.slow
def test_weiss_is_the_bound_of_saul_jaakkola_and_jordan():
    net = network(1, 2.0)
    found = pf.solve(net, pf.Weiss(), clamp=EVIDENCE)
    close((found.log_z, np.asarray(found.means)[:6]), best_bound(net), 1e-4)


@pytest.mark.slow
def test_linear_response_and_gradients_at_second_order():
    found, p = pf.solve(NET, clamp=EVIDENCE), posterior(NET)[1]
    exact = np.cov(STATES.T, aweights=p, bias=True)
    apart = np.abs(exact - np.diag(np.diag(exact))).max()
    assert np.abs(pf.covariance(NET, found) - exact).max() < apart / 5

    def mean(scale):
        net = jax.tree.map(lambda x: scale * x, NET)
        return pf.solve(net, clamp=EVIDENCE).means[2]

    close(jax.jit(jax.grad(mean))(1.0), slope(mean, 1.0), 1e-6)


@pytest.mark.slow
@pytest.mark.optimised
def test_samples_are_ancestral_and_under_evidence_by_the_heat_bath():
    net = network(2, 3.0)
    for clamp, p in (None, np.exp(log_p(net))), (EVIDENCE, posterior(net)[1]):
        drawn = np.asarray(pf.sample(net, KEY, 20_000, clamp=clamp))
        close(drawn.T @ drawn / len(drawn), STATES.T @ (p[:, None] * STATES), 4 * 0.5 / 20_000**0.5)


@jax.jit
def one_step(net, rows, estimator):
    trained = pf.train(net, rows, SGD, key=KEY, steps=1, estimator=estimator)
    return trained.log_likelihoods[0], jax.tree.map(jnp.subtract, trained.model, net)


@pytest.mark.slow
def test_enough_sweeps_reach_the_best_bound_and_its_gradient():
    net, direction = network(1, 2.0), network(2)
    bound, move = one_step(net, np.zeros((1, 6)), pf.ProductOfMeans(pf.Schedule([1.0], 50)))
    close(bound, best_bound(net)[0], 1e-4)

    def along(t):
        return best_bound(jax.tree.map(lambda x, dx: x + t * dx, net, direction))[0]

    rise = sum(jax.tree.leaves(jax.tree.map(np.vdot, move, direction)))
    close(rise, (along(1e-3) - along(-1e-3)) / 2e-3, 1e-3)


@pytest.mark.slow
def test_a_few_sweeps_give_a_true_bound_however_strong_the_weights():
    nets = [network(seed, scale) for seed in range(20) for scale in (1, 3, 10)]
    step_each = jax.jit(jax.vmap(lambda net: one_step(net, np.zeros((1, 6)), None)))
    bounds, moves = jax.device_get(step_each(stack(nets)))
    exact = np.array([posterior(net)[0] for net in nets])
    assert np.all(bounds <= exact)
    assert np.mean(bounds[::3] / exact[::3] - 1) < 0.02
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(moves))


@pytest.mark.slow
def test_training_is_differentiable_by_its_learning_rate():
    def bound(rate):
        trained = pf.train(NET, STATES[:64:9, 6:], optax.sgd(rate), key=KEY, steps=2)
        return trained.log_likelihoods[-1]

    both = jax.jit(jax.value_and_grad(bound))
    close(both(0.3)[1], slope(lambda rate: both(rate)[0], 0.3), 1e-6)


@pytest.mark.slow
def test_training_climbs_the_likelihood_of_the_last_layer():
    teacher, start = network(3, 3.0), network(4, 0.3)
    rows = np.asarray(pf.sample(teacher, KEY, 200))[:, 6:]
    wanted = [logsumexp(log_p(teacher)[(STATES[:, 6:] == row).all(axis=1)]) for row in rows]
    close(pf.log_likelihood(teacher, rows), np.array(wanted), 1e-12)
    trained = pf.train(start, rows, optax.adam(0.1), key=KEY, steps=100, batch_size=16)
    assert not trained.skipped.any()
    close(np.exp(log_p(trained.model)).sum(), 1, 1e-12)
    assert pf.log_likelihood(trained.model, rows).mean() > np.mean(wanted) - 0.2


@pytest.mark.slow
def test_a_bad_member_of_a_batch_has_its_own_status():
    batch = stack([NET] * 200)  # the size for which `solve_each` is already compiled
    batch.biases[1][-1] = np.nan
    assert solve_each(batch, pf.TAP()).status.tolist() == [0] * 199 + [pf.Status.INVALID_INPUT]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pf.BeliefNetwork(np.ones((2, 3))), "list of matrices"),
        (lambda: pf.BeliefNetwork([np.ones((2, 3)), np.ones((2, 4))]), "children, parents"),
        (lambda: pf.BeliefNetwork([np.ones((2, 3))], np.ones(4)), "vector of length 5"),
        (lambda: pf.BeliefNetwork([[[np.nan]]]), "weights.* is NaN"),
        (lambda: pf.solve(NET, pf.Bethe()), "Weiss, TAP or Exact"),
        (lambda: pf.solve(NET, pf.Plefka(3)), "Weiss, TAP or Exact"),
        (lambda: pf.solve(NET, clamp=(EVIDENCE[0], -np.ones(12))), "-1"),
        (lambda: pf.log_likelihood(NET, np.ones((1, 5))), "6 units"),
        (lambda: pf.reconstruct(NET, np.ones((1, 6))), "solve with a clamp"),
        (lambda: pf.predict(NET, np.ones((1, 6)), 1), "BeliefNetwork"),
        (
            lambda: pf.train(NET, np.ones((1, 6)), optax.sgd(1), key=KEY, estimator=pf.HeatBath()),
            "FreeEnergyGradient",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
