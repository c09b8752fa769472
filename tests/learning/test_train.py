import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import Enumerated, close, random_model, slope, stack, states

import plefka as pf
from plefka.papers import encoder, parity, symmetry

KEY = jax.random.key(0)
DATA = np.array([[1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, -1], [-1, -1, 1, 1], [1, 1, 1, -1.0]])
COLD = pf.Schedule([1.0], 60)


def clamp_of(pattern, n=6):
    return np.arange(n) < len(pattern), np.pad(pattern, (0, n - len(pattern)))


def true_update(model, n_inputs, temperature=1.0):
    """Eq. 2.9, by enumeration."""
    phases = [
        [Enumerated(model, temperature, clamp_of(row[:width])) for width in (4, n_inputs)]
        for row in DATA
    ]
    pairs = np.mean([awake.pairs - asleep.pairs for awake, asleep in phases], axis=0)
    return pairs, np.mean([awake.means - asleep.means for awake, asleep in phases], axis=0)


@jax.jit(static_argnums=(2, 3))
def update(model, estimator, n_inputs, copies=1):
    data, options = np.tile(DATA, (copies, 1)), {"n_inputs": n_inputs, "estimator": estimator}
    moved = pf.train(model, data, optax.sgd(1.0), key=KEY, steps=1, **options).model
    return moved.couplings - model.couplings, moved.fields - model.fields


@pytest.mark.slow
@pytest.mark.parametrize("n_inputs", [0, 2])
def test_enumeration_takes_the_step_of_equation_2_9(n_inputs):
    model = random_model(0, 6, 1.5)
    found = update(model, pf.Enumeration(temperature=1.4), n_inputs)
    close(found, true_update(model, n_inputs, 1.4), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "order"),
    [
        (pf.ProductOfMeans(COLD), 1),
        (pf.PairEquations(COLD), 3),
        (pf.FreeEnergyGradient(), 2),
        (pf.LinearResponse(pf.Weiss()), 2),
        (pf.LinearResponse(), 3),
    ],
    ids=["products", "pairs", "gradient", "weiss", "tap"],
)
def test_each_gradient_approaches_the_exact_one_at_its_rate(estimator, order):
    def error(scale):
        model = random_model(1, 6, scale, scale if isinstance(estimator, pf.PairEquations) else 0.5)
        return np.abs(update(model, estimator, 2)[0] - true_update(model, 2)[0]).max()

    assert error(0.02) < 0.02
    assert np.log2(error(0.04) / error(0.02)) > order - 0.2


def test_the_heat_baths_gradient_is_the_exact_one_within_its_noise():
    model, estimator = random_model(1, 6, 0.8), pf.HeatBath(pf.Schedule([1, 1], [20, 100]))
    close(update(model, estimator, 2, 400), true_update(model, 2), 0.015)


@pytest.mark.slow
@pytest.mark.parametrize("task", [parity(2), encoder(4), symmetry(4)], ids=["xor", "enc", "sym"])
@pytest.mark.parametrize("kind", [pf.ProductOfMeans, pf.HeatBath])
def test_blocks_and_lanes_give_the_results_of_a_plain_unit_loop(task, kind):
    def run(key, rate, mask):
        options = {"estimator": kind(pf.Schedule([3, 1], 2)), "n_inputs": task.n_inputs}
        model = task.random_model(key, 1.0)
        return pf.train(model, task.data, optax.sgd(rate), key=key, steps=3, mask=mask, **options)

    keys, rates = jax.random.split(KEY, 2), np.array([0.3, 0.7])
    fast = jax.jit(jax.vmap(lambda key, rate: run(key, rate, task.mask)))(keys, rates)
    plain = jax.jit(run)(keys[1], rates[1], task.mask)  # a traced mask has no known blocks
    close(jax.tree.map(lambda x: np.asarray(x)[1], fast.model), plain.model, 1e-11)
    assert not np.asarray(plain.model.couplings)[~task.mask].any()


@pytest.mark.slow
def test_a_batch_of_wide_networks_learns_what_each_would_alone():
    mask = np.not_equal.outer(*[np.arange(23) < 3] * 2)
    data = states(3)[states(3).prod(axis=1) > 0].repeat(2, axis=0)
    optimizer = optax.sgd(0.1)

    def run(model):
        return pf.train(model, data, optimizer, key=KEY, steps=2, mask=mask).model

    models = [pf.Ising(random_model(seed, 23, 1.0).couplings * mask) for seed in range(2)]
    close(jax.vmap(run)(stack(models)), stack([run(model) for model in models]), 1e-11)


def test_xor_is_learned_with_adam_and_predicted():
    task = parity(2)
    training = pf.train(
        task.random_model(KEY, 0.5),
        task.data,
        optax.adam(0.05),
        key=KEY,
        n_inputs=2,
        mask=task.mask,
    )
    assert training.errors[0] > 0 == training.errors[-1]
    outputs = pf.predict(training.model, task.data[:, :2], 1)
    np.testing.assert_array_equal(np.sign(outputs), task.data[:, 2:])


@pytest.mark.slow
def test_weights_and_minibatches_lead_to_the_weighted_distribution():
    teacher = Enumerated(random_model(2, 3, 1.0))
    optimizer = optax.sgd(optax.linear_schedule(0.3, 0.0, 400))
    options = {"steps": 400, "estimator": pf.Enumeration(), "weights": teacher.p, "key": KEY}
    for batch_size, tol in (None, 1e-8), (200, 1e-3):
        start = pf.Ising(np.zeros((3, 3)))
        training = pf.train(start, states(3), optimizer, batch_size=batch_size, **options)
        assert teacher.divergence(training.model) < tol


@pytest.mark.slow
def test_a_training_goes_on_as_if_it_had_not_stopped():
    def run(start, steps):
        options = {"estimator": pf.HeatBath(), "batch_size": 3}
        return pf.train(start, DATA, optax.adam(0.1), key=KEY, steps=steps, **options)

    halves = run(run(random_model(0, 6), 3), 3)
    close(halves.model, run(random_model(0, 6), 6).model, 1e-12)
    assert halves.steps == 6
    with pytest.raises(ValueError, match="another optimizer"):
        pf.train(halves, DATA, optax.sgd(0.1), key=KEY)


def test_a_second_training_is_not_traced_again():
    traces, sgd = [], optax.sgd(0.1)
    counted = optax.GradientTransformation(sgd.init, lambda *x: traces.append(1) or sgd.update(*x))
    for seed in 0, 1:
        pf.train(random_model(seed, 6), DATA, counted, key=jax.random.key(seed), steps=2)
    assert len(traces) == 1


def test_training_is_differentiable_by_its_learning_rate():
    @jax.jit
    @jax.value_and_grad
    def loss(rate):
        options = {"steps": 3, "estimator": pf.ProductOfMeans(pf.Schedule([2, 1]))}
        model = pf.train(random_model(0, 6), DATA, optax.sgd(rate), key=KEY, **options).model
        return jnp.sum(model.couplings**2)

    close(loss(0.3)[1], slope(lambda x: loss(x)[0], 0.3), 1e-6)


@pytest.mark.slow
def test_patterns_whose_solve_fails_are_counted_and_left_out():
    model = pf.Ising(np.pad(3.0 * (np.eye(4, k=2) + np.eye(4, k=-2)), (2, 0)))

    class Doubtful(pf.TAP):
        def is_valid(self, model, m):
            return False

    estimator = pf.LinearResponse(Doubtful())
    training = pf.train(model, DATA[:, :2], optax.sgd(1.0), key=KEY, steps=1, estimator=estimator)
    assert training.skipped.tolist() == [5]
    close(training.model, model, 0)


@pytest.mark.slow
@pytest.mark.parametrize("n_inputs", [0, 2])
def test_log_likelihood_and_its_gradient_are_those_of_enumeration(n_inputs):
    model = random_model(0, 6, 1.5)
    expected = [
        Enumerated(model, 1.4, clamp_of(row)).log_z
        - Enumerated(model, 1.4, clamp_of(row[:n_inputs])).log_z
        for row in DATA
    ]

    def mean(model):
        values = pf.log_likelihood(model, DATA, n_inputs=n_inputs, temperature=1.4)
        return values.mean(), values

    gradient, values = jax.jit(jax.grad(mean, has_aux=True))(model)
    close(values, np.array(expected), 1e-12)
    found = (2 * 1.4 * gradient.couplings, 1.4 * gradient.fields)
    close(found, true_update(model, n_inputs, 1.4), 1e-12)


def test_exact_prediction_is_the_conditional_mean():
    model = random_model(0, 6, 1.5)
    expected = np.array([Enumerated(model, clamp=clamp_of(row[:2])).means[2:4] for row in DATA])
    close(pf.predict(model, DATA[:, :2], 2, estimator=pf.Enumeration()), expected, 1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": (DATA + 1) / 2}, r"2 \* x - 1"),
        ({"data": np.ones((3, 7))}, "has 6 units in all"),
        ({"n_inputs": 4}, "outputs after the inputs"),
        ({"mask": np.tri(6, dtype=bool)}, "symmetric"),
        ({"optimizer": 0.1}, r"optax.sgd\(0.1\)"),
        ({"estimator": pf.HeatBath}, "is the class HeatBath"),
        ({"weights": -np.ones(5)}, "not negative"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pf.train(random_model(0, 6), **{"data": DATA, "optimizer": optax.sgd(1)} | options, key=KEY)
