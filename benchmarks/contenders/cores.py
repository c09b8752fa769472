"""A long sweep of small solves, and the same batches called one after another."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import plefka as pf

BATCH = 128  # the default chunk of a long sweep on a CPU


def _log_z(n, key):
    solution = pf.solve(pf.sherrington_kirkpatrick(key, n, scale=0.5, field_scale=0.3))
    return jnp.where(solution.converged, solution.log_z, jnp.nan)


def sweep(n, count):
    """Each call includes tracing the experiment, as a user's call does."""
    return lambda: {"log_z": pf.sweep(functools.partial(_log_z, n), n_seeds=count).values}


def in_turn(n, count):
    """The keys are made beforehand, and no batch is waited for until all have been dispatched."""
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), np.arange(count))
    batches = list(keys.reshape(-1, BATCH))
    run = jax.jit(jax.vmap(functools.partial(_log_z, n)))
    return lambda: {"log_z": np.concatenate([run(batch) for batch in batches])}
