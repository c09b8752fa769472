"""What a researcher writes alone: TAP in ten lines, with no checks."""

import functools

import jax
import jax.numpy as jnp

# Full precision, which a CPU has by default.
matmul = functools.partial(
    jnp.matmul, precision=None if jax.default_backend() == "cpu" else "highest"
)


def _lagged(w, h, tol):
    def step(carry):
        m, before, _, count = carry
        new = jnp.tanh(h + matmul(w, m) - before * matmul(squared, 1 - m**2))
        return new, m, jnp.max(jnp.abs(new - m)), count + 1

    squared, start = w**2, (jnp.tanh(h), jnp.zeros_like(h), jnp.inf, 0)
    return jax.lax.while_loop(lambda x: (x[2] > tol) & (x[3] < 1000), step, start)[0]


def _fifty_steps(w, h):
    def step(m, _):
        return (m + jnp.tanh(h + matmul(w, m) - m * matmul(w**2, 1 - m**2))) / 2, None

    return jax.lax.scan(step, jnp.tanh(h), length=50)[0]


def batch(couplings, fields, tol):
    run = jax.jit(jax.vmap(lambda w, h: _lagged(w, h, tol), (0 if couplings.ndim > 2 else None, 0)))
    arguments = jax.device_put((couplings, fields))
    return lambda: {"means": run(*arguments)}


def scan(couplings, fields):
    run, arguments = jax.jit(_fifty_steps), jax.device_put((couplings, fields))
    return lambda: {"means": run(*arguments)}


def scan_gradient(couplings, fields):
    run = jax.jit(jax.grad(lambda w, h: jnp.sum(_fifty_steps(w, h) ** 2) / 2, (0, 1)))
    arguments = jax.device_put((couplings, fields))
    return lambda: dict(zip(("by_couplings", "gradient"), run(*arguments), strict=True))
