"""Learning in restricted, sparse and higher-order machines."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from oracles import Summed, close, random_family, slope, states

import plefka as pf

KEY = jax.random.key(0)
DATA = np.array([[1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, -1], [-1, -1, 1, 1], [1, 1, 1, -1.0]])
SGD = optax.sgd(1.0)
FALLING = optax.adam(optax.linear_schedule(0.02, 0, 2000))
XOR = np.array([[-1, -1, -1], [-1, 1, 1], [1, -1, 1], [1, 1, -1.0]])


def move(model, estimator, data=DATA, steps=1, optimizer=SGD, **options):
    found = pf.train(model, data, optimizer, key=KEY, steps=steps, estimator=estimator, **options)
    arrays = (eqx.filter(x, eqx.is_inexact_array) for x in (found.model, model))
    return jax.tree.map(np.subtract, *arrays), found


def phases(model, n_inputs):
    """The probability of each state, with the rows clamped less with their inputs alone."""
    n = len(model.fields)
    return np.mean(
        [
            sign * Summed(model, clamp=(np.arange(n) < width, np.pad(row, (0, n - 4)))).p
            for row in DATA
            for sign, width in ((2, 4), (-2, n_inputs))
        ],
        axis=0,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "copies", "tol"),
    [(pf.Enumeration(), 1, 1e-12), (pf.HeatBath(pf.Schedule([1, 1], [20, 100])), 400, 0.015)],
    ids=["enumeration", "heat-bath"],
)
def test_triplets_and_pairs_move_by_the_boltzmann_rule(estimator, copies, tol):
    model = random_family("triplets", 0, 1.0)
    found, p, s = (
        move(model, estimator, np.tile(DATA, (copies, 1)), n_inputs=2)[0],
        phases(model, 2),
        states(6),
    )
    close(found.strengths, p @ s[:, np.asarray(model.triplets)].prod(axis=2), tol)
    close((found.couplings, found.fields), (s.T * p @ s, p @ s), tol)


@pytest.mark.slow
@pytest.mark.parametrize(
    "estimator", [pf.ProductOfMeans(), pf.FreeEnergyGradient()], ids=["mft", "tap"]
)
def test_a_three_spin_term_learns_xor_with_no_hidden_unit(estimator):
    start = pf.TripletIsing([[0, 1, 2]], 0.0)
    found = move(start, estimator, XOR, 50, optax.sgd(0.3), n_inputs=2)[1]
    assert found.errors[0] == 1 > 0 == found.errors[-1]
    assert (pf.predict(found.model, XOR[:, :2], 1, estimator=estimator) * XOR[:, 2:] > 0.9).all()
    assert pf.log_likelihood(found.model, XOR, n_inputs=2).min() > np.log(0.95)


@pytest.mark.slow
def test_a_sparse_machine_learns_as_a_masked_dense_one():
    edges = np.array([[0, 4], [1, 4], [2, 5], [3, 5], [4, 5]])
    model = pf.SparseIsing(edges, np.linspace(-1, 1.2, 5))
    found, p, s = (
        move(model, pf.Enumeration())[0],
        phases(pf.TripletIsing([], [], model.to_dense().couplings), 0),
        states(6),
    )
    close(found.couplings, p @ s[:, edges].prod(axis=2), 1e-12)


def centred(model, by_weights, by_visible, by_hidden):
    """Plain differences of moments, as the move of a machine centred on the data's means."""
    mu, lam = (
        DATA.mean(axis=0),
        np.tanh(DATA @ model.weights + model.hidden_fields[None]).mean(axis=0),
    )
    weights = by_weights - np.outer(by_visible, lam) - np.outer(mu, by_hidden)
    return weights, by_visible - weights @ lam, by_hidden - mu @ weights, 0.0


@jax.jit
@jax.value_and_grad
def likelihood_and_gradient(model, free_energy):
    return pf.log_likelihood(model, DATA, free_energy).mean()


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, 2, 3])
def test_persistent_means_climb_the_likelihood_of_their_free_energy(order):
    model, free_energy = random_family("rbm", 0, 0.5), pf.Plefka(order)
    value, gradient = likelihood_and_gradient(model, free_energy)
    found, training = move(model, pf.PersistentMeans(free_energy, sweeps=200))
    close(found, centred(model, *jax.tree.leaves(gradient)[:3]), 1e-10)
    close(training.log_likelihoods[0], value, 1e-10)


@pytest.mark.slow
def test_means_persist_from_step_to_step():
    model, still = random_family("rbm", 0, 0.5), optax.sgd(0.0)
    record = move(model, pf.PersistentMeans(sweeps=1, restart=0), DATA, 100, still)[
        1
    ].log_likelihoods
    wanted = likelihood_and_gradient(model, pf.Plefka(2))[0]
    assert abs(record[0] - wanted) > 1e-2
    close(record[-1], wanted, 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [pytest.param(False, marks=pytest.mark.optimised), True])
def test_contrastive_divergence_approaches_the_exact_gradient(persistent):
    model, s = random_family("rbm", 0, 1.0), states(7)
    p = phases(model, 0)
    wanted = centred(model, s[:, :4].T * p @ s[:, 4:], p @ s[:, :4], p @ s[:, 4:])
    estimator = pf.ContrastiveDivergence(sweeps=1 if persistent else 50, persistent=persistent)
    found = move(model, estimator, np.tile(DATA, (50, 1)), 2000, optax.sgd(5e-10))[0]
    close(jax.tree.map(lambda x: 1e6 * x, found), wanted, 0.01)


def test_the_likelihood_and_the_features_of_an_rbm_are_exact():
    model = random_family("rbm", 1, 2.0)
    clamped = [Summed(model, clamp=(np.arange(7) < 4, np.pad(row, (0, 3)))) for row in DATA]
    wanted = np.array([each.log_z for each in clamped]) - Summed(model).log_z
    close(pf.log_likelihood(model, DATA), wanted, 1e-12)
    close(model.features(DATA), np.array([each.means[4:] for each in clamped]), 1e-12)


@pytest.mark.parametrize("noise", [0.0, 0.2])
def test_restoring_gives_the_posterior_means(noise):
    model, damaged = random_family("rbm", 1, 2.0), np.where(np.eye(5, 4), np.nan, DATA)
    truth = Summed(model)
    agree = damaged[:, None] * truth.states[None, :, :4]
    posterior = truth.p * np.where(np.isnan(agree), 1, np.where(agree > 0, 1 - noise, noise)).prod(
        axis=2
    )
    wanted = posterior @ truth.states[:, :4] / posterior.sum(axis=1, keepdims=True)
    close(pf.reconstruct(model, damaged, pf.Exact(), noise=noise), wanted, 1e-12)


@pytest.mark.slow
@pytest.mark.optimised
def test_very_sparse_data_leaves_the_hidden_units_unsaturated():
    rng = np.random.default_rng(0)
    causes = rng.random((2000, 4)) < 0.02
    fired = np.repeat(causes, 100, axis=1) & (rng.random((2000, 400)) < 0.2)
    data = np.where(fired | (rng.random((2000, 400)) < 0.002), 1, -1).astype(np.float32)
    start = pf.RBM.from_data(KEY, data, 8, scale=0.1)
    close(np.tanh(start.visible_fields), data.mean(axis=0), 1e-3)
    assert np.abs(start.features(data).mean(axis=0)).max() < 0.1
    model = pf.train(start, data, optax.adam(0.005), key=KEY, steps=1000, batch_size=64).model
    features = np.asarray(model.features(data))
    assert features.std(axis=0).min() > 0.05
    unexplained = np.linalg.lstsq(np.c_[features, np.ones(2000)], causes)[1]
    assert (unexplained < 0.1 * 2000 * causes.var(axis=0)).all()


@pytest.mark.slow
def test_tap_learns_digits_at_least_as_well_as_scikit_learn():
    from sklearn.datasets import load_digits
    from sklearn.neural_network import BernoulliRBM

    data = np.random.default_rng(0).permutation(np.where(load_digits().data >= 8, 1.0, -1.0))
    rows, held_out = data[:1400], data[1400:]
    start = pf.RBM.from_data(KEY, rows, 16)
    ours = pf.train(start, rows, FALLING, key=KEY, steps=2000, batch_size=32).model
    peer = BernoulliRBM(16, learning_rate=0.03, n_iter=46, random_state=0).fit((rows + 1) / 2)
    w = peer.components_.T / 4
    theirs = pf.RBM(
        w, peer.intercept_visible_ / 2 + w.sum(1), peer.intercept_hidden_ / 2 + w.sum(0)
    )
    assert (
        pf.log_likelihood(ours, held_out).mean() >= pf.log_likelihood(theirs, held_out).mean() > -22
    )


@pytest.mark.slow
def test_a_saved_training_resumes_to_the_same_result(tmp_path):
    def run(start, steps):
        optimizer = optax.chain(optax.add_noise(0.01, 0.5, key=1), optax.adam(0.1))
        return pf.train(start, DATA, optimizer, key=KEY, steps=steps, batch_size=3)

    model, path = random_family("rbm", 0, 1.0), tmp_path / "checkpoint"
    half = run(model, 5)
    pf.io.save(path, half)
    assert eqx.tree_equal(pf.io.load_training(path), half)
    close(run(pf.io.load_training(path), 5).model, run(model, 10).model, 1e-12)
    with pytest.raises(ValueError, match="another estimator and batch_size"):
        pf.train(
            half, DATA, optax.chain(optax.add_noise(0.01, 0.5, key=1), optax.adam(0.1)), key=KEY
        )


RBM = pf.RBM(np.zeros((4, 2)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: move(RBM, None, DATA[:, :3]), "4 visible units"),
        (lambda: move(RBM, None, mask=np.ones((6, 6), bool)), "Leave out mask"),
        (lambda: move(RBM, pf.PersistentMeans(), n_inputs=1), "takes no inputs"),
        (lambda: move(RBM.to_dense(), pf.ContrastiveDivergence()), "trains an RBM"),
        (lambda: move(RBM, pf.PairEquations()), "needs an Ising model"),
        (lambda: move(pf.Potts(np.zeros((4, 2, 4, 2))), None), "from 0 to 1"),
        (lambda: pf.PersistentMeans(pf.Bethe()), "FreeEnergyGradient"),
        (lambda: pf.reconstruct(RBM, DATA, noise=0.5), "below 0.5"),
        (lambda: pf.reconstruct(RBM, (DATA + 1) / 2), r"2 \* x - 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_table_is_taken_for_its_spins(tmp_path):
    model, path = random_family("rbm", 1, 2.0), tmp_path / "rows.csv"
    np.savetxt(path, DATA, "%d", ",")
    close(pf.log_likelihood(model, pf.io.read_table(path)), pf.log_likelihood(model, DATA), 0)
    np.savetxt(path, gaps := np.where(np.eye(5, 4), np.nan, DATA), "%g", ",")
    table = pf.io.read_table(path)
    close(pf.reconstruct(model, table, pf.Exact()), pf.reconstruct(model, gaps, pf.Exact()), 0)
    with pytest.raises(ValueError, match="has missing values"):
        pf.log_likelihood(model, table)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_two_distant_modes_get_their_odds_and_the_monitor_sees_both(seed):
    modes, key = np.array([[1.0] * 8, [-1.0] * 8]), jax.random.key(seed)
    data = np.repeat(modes, [90, 10], axis=0)
    found = pf.train(pf.RBM.from_data(key, data, 3), data, FALLING, key=key, steps=2000)
    scores = pf.log_likelihood(found.model, modes)
    close(scores[0] - scores[1], np.log(9), 0.1)
    close(found.log_likelihoods[-1], scores @ np.array([0.9, 0.1]), 0.05)


@pytest.mark.slow
def test_a_narrow_silent_mode_is_not_lost_to_a_broad_one():
    # With the hidden unit off the 30 cells rarely fire, and with it on they fire at random.
    model = pf.RBM(np.full((30, 1), 1.15), np.full(30, -1.15), [22.0])
    exact, silence = pf.solve(model, pf.Exact()), -np.ones((1, 30))
    assert exact.means[-1] < -0.97
    close(pf.sample(model, KEY, 2000).mean(), exact.means.mean(), 0.01)
    close(pf.minima(model, pf.TAP()).log_z[0], exact.log_z, 0.02)
    close(pf.log_likelihood(model, silence, pf.TAP()), pf.log_likelihood(model, silence), 0.02)


def test_a_wide_rbm_is_drawn_exactly_under_a_clamp():
    tall = random_family("rbm", 3, 3.0)
    model = pf.RBM(tall.weights.T, tall.hidden_fields, tall.visible_fields)
    clamp = (np.isin(np.arange(7), (0, 5)), -np.ones(7))
    drawn = pf.sample(model, KEY, 9000, temperature=0.8, clamp=clamp, thin=1)
    close(drawn.mean(axis=0), Summed(model, 0.8, clamp).means, 4 / 9000**0.5)


def test_training_a_saturated_rbm_is_differentiable_by_its_learning_rate():
    base = random_family("rbm", 0, 1.0)
    model = pf.RBM(base.weights, base.visible_fields.at[2].set(50.0), base.hidden_fields)
    data = np.where(np.arange(4) == 2, 1, DATA)

    @jax.jit
    @jax.value_and_grad
    def size(rate):
        return (pf.train(model, data, optax.sgd(rate), key=KEY, steps=2).model.weights ** 2).sum()

    close(size(0.3)[1], slope(lambda rate: size(rate)[0], 0.3), 1e-7)
