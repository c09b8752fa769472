"""A spin in a field that fluctuates, as the units of directed models are."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.polynomial import Polynomial

from .arrays import matmul

# Even steps beat Gauss-Hermite here, as tanh has poles. Up to a variance of 4 they err by under
# 1e-7, and at 16 by about 1e-4.
_NODES = np.linspace(-7.5, 7.5, 61)
_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()
_NEWTON_STEPS = 12


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def smoothed(order: int, mean: Array, variance: Array) -> Array:
    """A derivative of log 2cosh, averaged over Gaussian fields: order 1 gives ⟨tanh⟩."""
    nodes = jax.lax.broadcast_to_rank(jnp.asarray(_NODES, mean.dtype), mean.ndim + 1)
    fields = mean[..., None] + jnp.sqrt(jnp.maximum(variance, 0))[..., None] * nodes
    values = jnp.logaddexp(fields, -fields) if order == 0 else _of_tanh(order, jnp.tanh(fields))
    return matmul(values, jnp.asarray(_WEIGHTS, mean.dtype))


@smoothed.defjvp
def _smoothed_jvp(order: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # By Price's theorem, which unlike the square root holds at a variance of zero.
    value, slope, curvature = (smoothed(order + k, *primals) for k in range(3))
    return value, slope * tangents[0] + curvature * tangents[1] / 2


def _of_tanh(order: int, t: Array) -> Array:
    form = Polynomial([0, 1])
    for _ in range(1, order):
        form = form.deriv() * Polynomial([1, 0, -1])
    return functools.reduce(lambda total, c: total * t + c, form.coef[::-1].tolist())


@jax.custom_jvp
def reacted(field: Array, reaction: Array) -> Array:
    """The one root of u = field - reaction · tanh(u), for a reaction of zero or more."""
    size = jnp.abs(field)

    def newton(_: int, u: Array) -> Array:  # from below, where it never overshoots
        t = jnp.tanh(u)
        return u + (size - u - reaction * t) / (1 + reaction * (1 - t**2))

    start = jnp.maximum(size / (1 + reaction), size - reaction)
    return jnp.sign(field) * jax.lax.fori_loop(0, _NEWTON_STEPS, newton, start)


@reacted.defjvp
def _reacted_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    t = jnp.tanh(u := reacted(*primals))
    return u, (tangents[0] - t * tangents[1]) / (1 + primals[1] * (1 - t**2))
