"""100 mean-field experiments on line symmetry, against a plain vmap of a unit-by-unit loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import heading, race

import plefka as pf
from plefka.papers import symmetry

TASK, CYCLES, BATCH, EXPERIMENTS = symmetry(6), 500, 10, 100
TEMPERATURES = jnp.array([30, 25, 20, 15, 10, 5, 1, 0.5])
INPUTS, OUTPUT, UNITS = 6, 6, 13


def ours(key):
    model_key, key = jax.random.split(key)
    training = pf.train(
        TASK.random_model(model_key, 1.0),
        TASK.data,
        optax.sgd(1.0),
        key=key,
        steps=CYCLES,
        n_inputs=INPUTS,
        estimator=pf.ProductOfMeans(pf.Schedule(TEMPERATURES)),
        mask=TASK.mask,
        batch_size=BATCH,
        weights=TASK.weights,
    )
    return training.errors == 0


def plain(key):
    """The same algorithm and update order (hidden units, then the output), written directly."""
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
    return jax.lax.scan(cycle, (model.couplings, model.fields), jax.random.split(key, CYCLES))[1]


def main():
    heading(f"{EXPERIMENTS} experiments of {CYCLES} cycles on line symmetry, float32")
    keys = jax.random.split(jax.random.key(0), EXPERIMENTS)
    fast, slow = jax.jit(jax.vmap(ours)), jax.jit(jax.vmap(plain))
    times = race({"plefka": lambda: fast(keys), "plain vmap": lambda: slow(keys)}, repeats=7)
    for name, timing in times.items():
        print(
            f"  {name}: {100 * timing.result[:, -100:].mean():.1f}% of the last 100 sets completed"
        )
    print(f"  speed-up: {times['plain vmap'].warm / times['plefka'].warm:.2f}")


if __name__ == "__main__":
    main()
