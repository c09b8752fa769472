"""Averages for a spin whose local field fluctuates, as it does in directed models."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.polynomial import Polynomial

from .arrays import matmul

# Evenly spaced nodes are more accurate here than Gauss-Hermite quadrature, because tanh has complex
# poles. The error is below 1e-7 up to a variance of 4, and about 1e-4 at a variance of 16.
_NODES = np.linspace(-7.5, 7.5, 61)
_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()
_NEWTON_STEPS = 12


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def smoothed(order: int, mean: Array, variance: Array) -> Array:
    """Return a derivative of log 2cosh(h), averaged over a Gaussian field h.

    `order` is the order of the derivative, so 0 gives ⟨log 2cosh h⟩ and 1 gives ⟨tanh h⟩.
    """
    nodes = jax.lax.broadcast_to_rank(jnp.asarray(_NODES, mean.dtype), mean.ndim + 1)
    fields = mean[..., None] + jnp.sqrt(jnp.maximum(variance, 0))[..., None] * nodes
    values = jnp.logaddexp(fields, -fields) if order == 0 else _of_tanh(order, jnp.tanh(fields))
    return matmul(values, jnp.asarray(_WEIGHTS, mean.dtype))


@smoothed.defjvp
def _smoothed_jvp(order: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # Price's theorem gives the derivative with respect to the variance. Unlike differentiating the
    # square root, it also holds at a variance of zero.
    value, slope, curvature = (smoothed(order + k, *primals) for k in range(3))
    return value, slope * tangents[0] + curvature * tangents[1] / 2


def _of_tanh(order: int, t: Array) -> Array:
    form = Polynomial([0, 1])
    for _ in range(1, order):
        form = form.deriv() * Polynomial([1, 0, -1])
    return functools.reduce(lambda total, c: total * t + c, form.coef[::-1].tolist())


@jax.custom_jvp
def reacted(field: Array, reaction: Array) -> Array:
    """Solve u = field - reaction · tanh(u) for u, the local field with its Onsager correction.

    `reaction` is the coefficient of the Onsager term. It must not be negative, so the root is
    unique.
    """
    size = jnp.abs(field)

    # Newton's method starts below the root, so it never overshoots.
    def newton(_: int, u: Array) -> Array:
        t = jnp.tanh(u)
        return u + (size - u - reaction * t) / (1 + reaction * (1 - t**2))

    start = jnp.maximum(size / (1 + reaction), size - reaction)
    return jnp.sign(field) * jax.lax.fori_loop(0, _NEWTON_STEPS, newton, start)


@reacted.defjvp
def _reacted_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    t = jnp.tanh(u := reacted(*primals))
    return u, (tangents[0] - t * tangents[1]) / (1 + primals[1] * (1 - t**2))
