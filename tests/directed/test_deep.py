import json

import jax
import numpy as np
import optax
import pytest
from oracles import close

import plefka as pf

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
WEIGHTS, FIELDS = [RNG.normal(size=shape) for shape in ((5, 4), (4, 3))], RNG.normal(0, 0.3, 12)
ROWS = RNG.choice([-1.0, 1.0], (8, 5))


def machine(scale):
    return pf.Model(pf.units.Spin(), pf.operators.Layered([scale * w for w in WEIGHTS]), FIELDS)


@pytest.mark.slow
@pytest.mark.parametrize("free_energy", [pf.Weiss(), pf.TAP()])
def test_a_step_is_the_centred_gradient_of_the_solved_likelihood(free_energy):
    model, estimator = machine(0.15), pf.PersistentMeans(free_energy, sweeps=100)
    trained = pf.train(model, ROWS, optax.sgd(1.0), key=KEY, steps=1, estimator=estimator)
    both = jax.value_and_grad(lambda x: pf.log_likelihood(x, ROWS, free_energy).mean())
    value, gradient = jax.jit(both)(model)
    close(trained.log_likelihoods[0], value, 1e-8)
    visible, values = np.arange(12) < 5, np.pad(ROWS, [(0, 0), (0, 7)])
    means = jax.vmap(lambda x: pf.solve(model, free_energy, clamp=(visible, x)).means)(values)
    centres, slopes = (np.split(np.asarray(x), [5, 9]) for x in (means.mean(0), gradient.fields))
    for k, by_weights in enumerate(map(np.asarray, gradient.operator.weights)):
        shift = np.outer(centres[k], slopes[k + 1]) + np.outer(slopes[k], centres[k + 1])
        move = np.asarray(trained.model.operator.weights[k]) - 0.15 * WEIGHTS[k]
        close(move, by_weights - shift, 1e-8)


@pytest.mark.slow
def test_the_sampled_likelihood_is_near_the_exact_one():
    model = machine(0.7)
    close(pf.log_likelihood(model, ROWS, key=KEY), pf.log_likelihood(model, ROWS), 0.2)
    with pytest.raises(ValueError, match=r"either key, .* or free_energy"):
        pf.log_likelihood(model, ROWS, pf.TAP(), key=KEY)
    with pytest.raises(ValueError, match="two layers"):
        pf.train(model, ROWS, optax.sgd(1), key=KEY, estimator=pf.ContrastiveDivergence())


@pytest.mark.slow
def test_the_command_trains_two_hidden_layers(command, tmp_path):
    rows = np.asarray(pf.sample(machine(0.7), KEY, 600))[:, :5]
    np.savetxt(tmp_path / "t.csv", rows, "%d", ",")
    flags = ("--epochs", 40, "--json", "--out", tmp_path / "m", "--edges", tmp_path / "e.csv")
    record = json.loads(command("fit", tmp_path / "t.csv", "--hidden", "4,3", *flags).out)
    model = pf.io.load(tmp_path / "m")
    assert [w.shape for w in model.operator.weights] == [(5, 4), (4, 3)]
    assert record["held_out"] > record["held_out_independent"] + 0.3
    close(record["log_likelihood"], pf.log_likelihood(model, rows).mean(), 0.1)
    for hidden in "4,0", "4,", "many":
        assert "64,16" in command("fit", tmp_path / "t.csv", "--hidden", hidden).err
