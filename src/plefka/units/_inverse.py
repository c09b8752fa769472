"""A numerical search for the local fields that give independent units their required means."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._fixed_point.linear import Operator
from .._support.arrays import aligned, epsilon, every, select
from .._support.linalg import small_inverses
from ._covariance_root import blocks_of, times

_MAX_STEPS = 200


def lengths(x: Array) -> Float[Array, " n"]:
    """Return the Euclidean norm of each unit's part of `x`."""
    return jnp.abs(x) if x.ndim == 1 else jnp.linalg.norm(x, axis=1)


def search(gap: Operator, start: Array, tol: Array, floor: Array) -> Array:
    """Return the fields at which the increasing function `gap` is closest to zero.

    The search takes Newton steps within a trust radius for each unit, because a full step can land
    where the mean has saturated. The result has no derivatives.
    """
    eps = epsilon(start.dtype)

    def is_open(x: Array, size: Array, radius: Array) -> Array:
        return (size > tol) & (radius > eps * lengths(x) + eps**2)

    def advance(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        x, move, size, radius, steps = carry
        length = jnp.minimum(lengths(move), radius)
        trial = x - move * aligned(length / jnp.where(length > 0, lengths(move), 1), x)
        there, slope = jax.linearize(gap, trial)
        is_first = steps == 0
        better = is_first | ((lengths(there) < size) & is_open(x, size, radius))
        x, move = select(aligned(better, x), (trial, _solve(slope, there, floor)), (x, move))
        radius = jnp.where(is_first, radius, jnp.where(better, 2 * length, length / 4))
        return x, move, jnp.where(better, lengths(there), size), radius, steps + 1

    def unfinished(carry: tuple[Array, ...]) -> Array:
        x, _, size, radius, steps = carry
        return (steps == 0) | (~every(~is_open(x, size, radius)) & (steps <= _MAX_STEPS))

    # The first step has zero length and only evaluates the start, so `gap` is compiled just once.
    ones = jnp.ones_like(lengths(start))
    first: tuple[Array, ...] = (start, jnp.zeros_like(start), ones, ones, jnp.int32(0))
    return jax.lax.while_loop(unfinished, advance, first)[0]


def differentiable(gap: Operator, x: Array, floor: Array) -> Array:
    """Attach implicit derivatives to `x`, a root of `gap`, for all that `gap` closes over."""
    return jax.lax.custom_root(gap, x, lambda _, x: x, lambda slope, y: _solve(slope, y, floor, x))


def _solve(slope: Operator, y: Array, floor: Array, like: Array | None = None) -> Array:
    """Solve slope(x) = y for each unit, treating variances below `floor` as rounding error."""
    blocks = blocks_of(slope, y if like is None else like)
    if y.ndim == 1:
        return y / jnp.maximum(blocks, floor)
    return times(small_inverses(blocks, floor), y)
