"""The fields in which independent units have given means."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._fixed_point.linear import Operator
from .._support.arrays import aligned, epsilon
from .._support.linalg import small_inverses
from ._covariance_root import blocks_of, times

_MAX_STEPS = 200


def lengths(x: Array) -> Float[Array, " n"]:
    """Return the length of each unit's part of x."""
    return jnp.abs(x) if x.ndim == 1 else jnp.linalg.norm(x, axis=1)


def search(gap: Operator, start: Array, tol: Array, floor: Array) -> Array:
    """Return the fields at which `gap`, an increasing function, is nearest to zero.

    It takes Newton steps within a radius for each unit, since a plain step can land deep in
    saturation. The result has no derivatives.
    """
    eps = epsilon(start.dtype)

    def is_open(x: Array, size: Array, radius: Array) -> Array:
        return (size > tol) & (radius > eps * lengths(x) + eps**2)

    def advance(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        x, size, radius, steps = carry
        here, slope = jax.linearize(gap, x)
        move = _solve(slope, here, floor)
        length = jnp.minimum(lengths(move), radius)
        trial = x - move * aligned(length / jnp.where(length > 0, lengths(move), 1), x)
        reached = lengths(gap(trial))
        better = (reached < size) & is_open(x, size, radius)
        x, size = jnp.where(aligned(better, x), trial, x), jnp.where(better, reached, size)
        return x, size, jnp.where(better, 2 * length, length / 4), steps + 1

    def unfinished(carry: tuple[Array, ...]) -> Array:
        return jnp.any(is_open(*carry[:3])) & (carry[3] < _MAX_STEPS)

    size = lengths(gap(start))
    first: tuple[Array, ...] = (start, size, jnp.ones_like(size), jnp.int32(0))
    return jax.lax.while_loop(unfinished, advance, first)[0]


def differentiable(gap: Operator, x: Array, floor: Array) -> Array:
    """Give x, a zero of `gap`, its derivatives by all that `gap` closes over."""
    return jax.lax.custom_root(gap, x, lambda _, x: x, lambda slope, y: _solve(slope, y, floor, x))


def _solve(slope: Operator, y: Array, floor: Array, like: Array | None = None) -> Array:
    """Solve slope(x) = y for each unit, with variances below `floor` treated as rounding."""
    blocks = blocks_of(slope, y if like is None else like)
    if y.ndim == 1:
        return y / jnp.maximum(blocks, floor)
    return times(small_inverses(blocks, floor), y)
