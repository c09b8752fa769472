"""Batches of `train` and `sample` give what their members give alone, however they are nested."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, PartitionSpec
from oracles import close, random_model, slope, stack, states

import plefka as pf

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 2)
DATA = states(3)[[0, 3, 5, 6, 7]]
SHORT = pf.Schedule([2, 1], 2)
SGD, ADAM = optax.sgd(0.3), optax.adam(0.1)  # each new optimiser would be traced again


def learn(model, key, optimizer=SGD, estimator=pf.HeatBath(SHORT)):  # noqa: B008
    options = {"steps": 2, "n_inputs": 1, "batch_size": 3, "estimator": estimator}
    return pf.train(model, DATA, optimizer, key=key, **options).model.couplings


def draw(model, key):
    return pf.sample(model, key, 6, n_chains=3, schedule=SHORT, thin=1)


def learn_layers(model, key):
    machine = pf.RBM(model.couplings[:3, 3:])
    return pf.train(machine, DATA, ADAM, key=key, steps=2, batch_size=3).model.weights


def draw_exactly(model, key):
    return pf.sample(model, key, 6)


@pytest.mark.slow
@pytest.mark.parametrize("n", [5, 20])  # a batch of small models goes last, and of large ones first
@pytest.mark.parametrize("run", [learn, draw])
def test_nested_batches_give_what_each_member_gives_alone(run, n):
    models, one = [random_model(seed, n, 1.0) for seed in range(3)], jax.jit(run)
    alone = np.array([[one(model, key) for key in KEYS] for model in models])
    keys_inside = jax.vmap(jax.vmap(run, (None, 0)), (0, None))
    keys_outside = jax.vmap(jax.vmap(run, (0, None)), (None, 0), 1)
    for batch in keys_inside, keys_outside:
        close(jax.jit(batch)(stack(models), KEYS), alone, 1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("run", [learn, draw, learn_layers, draw_exactly])
@pytest.mark.parametrize("split", [0, 1], ids=["models", "keys"])
def test_a_batch_runs_inside_shard_map_beside_a_shared_argument(run, split):
    models = [random_model(seed, 5, 1.0) for seed in range(2)]
    arguments = (models[0], KEYS) if split else (stack(models), KEY)
    mesh, own = jax.make_mesh((1,), ("x",), (AxisType.Auto,)), PartitionSpec("x")
    specs = (PartitionSpec(), own) if split else (own, PartitionSpec())
    batch = jax.vmap(run, (None, 0) if split else (0, None))
    found = jax.jit(jax.shard_map(batch, mesh=mesh, in_specs=specs, out_specs=own))(*arguments)
    close(found[1], jax.jit(run)(*((models[0], KEYS[1]) if split else (models[1], KEY))), 1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("n", [3, 5])  # with no hidden unit, the clamped phase has no pairs
def test_a_batch_of_pair_equations_gives_what_a_member_gives_alone(n):
    def run(key):
        return learn(random_model(0, n), key, estimator=pf.PairEquations(SHORT))

    close(jax.jit(jax.vmap(run))(KEYS)[1], jax.jit(run)(KEYS[1]), 1e-11)


@pytest.mark.slow
def test_a_batch_of_trainings_is_differentiable_inside_and_outside_vmap():
    @jax.jit
    def loss(rate, key):
        couplings = learn(random_model(0, 5), key, optax.sgd(rate), pf.ProductOfMeans(SHORT))
        return jnp.sum(couplings**2)

    inside = jax.jit(jax.vmap(jax.value_and_grad(loss), (None, 0)))
    outside = jax.jit(jax.grad(lambda rate: jax.vmap(loss, (None, 0))(rate, KEYS).sum()))
    wanted = slope(lambda rate: inside(rate, KEYS)[0], 0.3)
    close(inside(0.3, KEYS)[1], wanted, 1e-6)
    close(outside(0.3), wanted.sum(), 1e-6)
