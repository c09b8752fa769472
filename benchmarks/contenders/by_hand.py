"""What a researcher writes alone: TAP or a dense CRF in ten lines, with no checks."""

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


def _crf_logits(parts, steps):
    def step(logits, _):
        return parts["fields"] + matmul(kernel, matmul(jax.nn.softmax(logits), labels)), None

    squares = sum((x[:, None] - x[None]) ** 2 for x in parts["features"].T)
    kernel = parts["strength"] * (jnp.exp(-squares / 2) - jnp.eye(len(squares)))
    labels = (parts["compatibility"] + parts["compatibility"].T) / 2
    return jax.lax.scan(step, parts["fields"], length=steps)[0]


def crf(truth, steps, **parts):
    def loss(parts):
        logs = jax.nn.log_softmax(_crf_logits(parts, steps))
        return -logs[jnp.arange(len(truth)), truth].mean(), {"means": jnp.exp(logs)}

    run, parts = jax.jit(jax.grad(loss, has_aux=True)), jax.device_put(parts)

    def result():
        gradients, means = run(parts)
        return gradients | means

    return result
