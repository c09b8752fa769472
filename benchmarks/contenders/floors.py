"""The bare matrix products or memory traffic that each hot path needs."""

import functools

import jax
import jax.numpy as jnp

matmul = functools.partial(jnp.matmul, precision="highest")


def _repeated(step, count, state, *constants):
    """Each step feeds the next, so that none can be left out."""
    run = jax.jit(lambda x, *c: jax.lax.fori_loop(0, count, lambda _, x: step(x, *c), x))
    arguments = jax.device_put((state, *constants))
    return lambda: {"state": jax.tree.leaves(run(*arguments))[0]}


def cholesky_inverse(couplings, fields, tol):
    def inverse(matrix):
        return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(matrix), jnp.eye(len(matrix)))

    run, matrix = jax.jit(inverse), 1.5 * jnp.eye(len(fields)) - couplings
    return lambda: {"inverse": run(matrix)}


def tap_products(couplings, fields, steps):
    def step(x, w, squared):
        return matmul(w, x) + matmul(squared, x)

    return _repeated(step, steps, fields.squeeze().T, couplings, couplings**2)


def message_traffic(edges, couplings, fields, steps):
    def step(x, ends, w):
        local = jnp.zeros_like(fields).at[ends[::-1].ravel()].add(x.ravel())
        return w * (local[ends] - x[::-1]) + w

    return _repeated(step, steps, jnp.zeros((2, len(edges))), edges.T, couplings)


def convolutions(kernel, fields, name, steps):
    """One for each label, and under TAP for each entry of a triangle of their covariance.

    These sums of shifted copies are faster on a CPU than `lax.conv`.
    """
    side, q = round(len(fields) ** 0.5), fields.shape[1]

    def step(x, w):
        x = jnp.pad(x, [(2, 2), (2, 2), (0, 0)])
        return sum(w[a, b] * x[a : a + side, b : b + side] for a in range(5) for b in range(5))

    channels = q + (q * (q + 1) // 2 if name == "TAP" else 0)
    return _repeated(step, steps, jnp.ones((side, side, channels)), kernel)


def local_fields(couplings, fields, chains, sweeps, edges=None):
    """One product with the couplings a sweep; on the grid, four shifted copies of the states."""
    if edges is None:
        states = jnp.ones((len(fields), chains))
        return _repeated(lambda x, w: matmul(w, x) + 1, sweeps, states, couplings)
    side = round(len(fields) ** 0.5)

    def step(x, w):
        x = jnp.pad(x, [(1, 1), (1, 1), (0, 0)])
        return w * (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]) + 1

    return _repeated(step, sweeps, jnp.ones((side, side, chains)), jnp.full((side, side, 1), 0.1))


def rbm_products(data, hidden, batch):
    """TAP's 16 a step: 12 for three sweeps, one for the data and three for the gradient."""

    def step(x, w):
        return matmul(matmul(x, w), w.T) + 1

    weights = jnp.full((data.shape[1], hidden), 1e-4)
    return _repeated(step, 8 * len(data) // batch, jnp.ones((batch, data.shape[1])), weights)


def regression_products(data):
    n = data.shape[1]
    chunks = jnp.asarray(data, jnp.float32).reshape(-1, 1000, n)

    def step(w, chunks):
        return jax.lax.scan(lambda total, x: (total + matmul(x.T, matmul(x, w)), None), w, chunks)[
            0
        ]

    return _repeated(step, 1, jnp.ones((n, n)), chunks)
