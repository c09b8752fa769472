"""Plain iteration of the TAP map, damped by 0.5."""

import jax
import jax.numpy as jnp
import optimistix as optx

from .by_hand import matmul


def _damped(m, args):
    couplings, squared, fields = args
    direct = matmul(couplings, m)
    reaction = matmul(squared, 1 - m**2)
    return (m + jnp.tanh(fields + direct - m * reaction)) / 2


def tap(couplings, fields, tol):
    # A damped step is half the residual, so half the tolerance stops at the same residual.
    solver = optx.FixedPointIteration(rtol=0.0, atol=tol / 2)

    @jax.jit
    def run(w, h):
        return optx.fixed_point(_damped, solver, jnp.tanh(h), (w, w**2, h), max_steps=1000).value

    arguments = jax.device_put((couplings, fields))
    return lambda: {"means": run(*arguments)}
