"""Mean-field experiments on line symmetry, and a plain vmap of a unit-by-unit loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import plefka as pf
from plefka.papers import symmetry

TASK, BATCH = symmetry(6), 10
TEMPERATURES = jnp.array([30, 25, 20, 15, 10, 5, 1, 0.5])
INPUTS, OUTPUT, UNITS = 6, 6, 13


def _ours(key, cycles):
    model_key, key = jax.random.split(key)
    training = pf.train(
        TASK.random_model(model_key, 1.0),
        TASK.data,
        optax.sgd(1.0),
        key=key,
        steps=cycles,
        n_inputs=INPUTS,
        estimator=pf.ProductOfMeans(pf.Schedule(TEMPERATURES)),
        mask=TASK.mask,
        batch_size=BATCH,
        weights=TASK.weights,
    )
    return training.errors == 0


def _plain(key, cycles):
    """Learn with a hand-written loop, which updates the hidden units and then the output."""
    data, hidden = jnp.asarray(TASK.data, float), np.arange(OUTPUT + 1, UNITS)

    def relax(couplings, fields, held, order, key):
        states = jax.random.rademacher(key, (BATCH, UNITS), float).at[:, : held.shape[1]].set(held)

        def sweep(states, temperature):
            def update(states, unit):
                local = jnp.matmul(states, couplings[unit], precision="highest") + fields[unit]
                return states.at[:, unit].set(jnp.tanh(local / temperature)), None

            return jax.lax.scan(update, states, order)[0], None

        return jax.lax.scan(sweep, states, TEMPERATURES)[0]

    def cycle(weights, key):
        keys = jax.random.split(key, 3)
        batch = jax.random.choice(keys[0], data, (BATCH,), p=TASK.weights)
        clamped = relax(*weights, batch, hidden, keys[1])
        free = relax(*weights, batch[:, :INPUTS], np.r_[hidden, OUTPUT], keys[2])
        couplings = weights[0] + TASK.mask * (clamped.T @ clamped - free.T @ free) / BATCH
        fields = weights[1] + (clamped - free).mean(axis=0)
        return (couplings, fields), jnp.all(free[:, OUTPUT] * batch[:, OUTPUT] > 0)

    model_key, key = jax.random.split(key)
    model = TASK.random_model(model_key, 1.0)
    return jax.lax.scan(cycle, (model.couplings, model.fields), jax.random.split(key, cycles))[1]


def _batched(experiment, experiments, cycles):
    run = jax.jit(jax.vmap(lambda key: experiment(key, cycles)))
    keys = jax.random.split(jax.random.key(0), experiments)
    return lambda: {"completed": run(keys)}


ours, plain = (functools.partial(_batched, experiment) for experiment in (_ours, _plain))
