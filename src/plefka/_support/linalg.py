"""Dense factorisations. Every call to LAPACK goes through `lapack`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax.linalg import triangular_solve
from jaxtyping import Array, ArrayLike, Float

from . import device
from .arrays import epsilon, matmul


def lapack(function: Callable, *arrays: Array) -> Any:
    """Call a factorisation without derivatives. On a CPU, `vmap` runs it one matrix at a time.

    jaxlib distributes a batch over XLA's threads and waits for them. If as many such calls run
    concurrently as there are cores, no thread is left to do the work, and the process hangs.
    """
    if not device.is_accelerator():
        function = jax.custom_batching.sequential_vmap(function)
    return function(*jax.lax.stop_gradient(arrays))


def _cholesky(matrix: Array) -> Array:
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


def _inverse_factor(matrix: Array) -> Array:
    # LAPACK stores matrices by column, so transposing the input and the output saves two copies.
    factor, identity = _cholesky(matrix.T), jnp.eye(len(matrix), dtype=matrix.dtype)
    options = {"left_side": True, "lower": True, "transpose_a": True}
    return triangular_solve(factor, identity, **options).T


def _inverse_lower(matrix: Array) -> Array:
    """Compute `_inverse_factor(matrix)` in the layout that is cheapest for a matrix product."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return triangular_solve(_cholesky(matrix), identity, left_side=True, lower=True)


@jax.custom_jvp
def inverse_factor(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Return the lower triangular matrix F for which FᵀF is the inverse of `matrix`.

    The result is NaN unless the matrix is positive definite.
    """
    return lapack(_inverse_factor, matrix)


def solve_dense(matrix: Array, rhs: Array, ridge: ArrayLike = 0.0) -> Array:
    """Return (matrix + ridge·I)⁻¹ rhs, with no derivatives.

    The result is NaN unless matrix + ridge·I is positive definite.
    """
    shifted = matrix + ridge * jnp.eye(len(matrix), dtype=matrix.dtype)
    return lapack(lambda a, b: jax.scipy.linalg.cho_solve((_cholesky(a), True), b), shifted, rhs)


def log_det_spd(matrix: Float[Array, "n n"]) -> Float[Array, ""]:
    """Return the log-determinant of a symmetric matrix, with no derivatives.

    The result is NaN unless the matrix is positive definite.
    """
    return 2 * jnp.sum(jnp.log(jnp.diagonal(lapack(_cholesky, matrix))))


@jax.custom_jvp
def inverse_spd(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Return the inverse of a symmetric matrix, or NaN unless it is positive definite."""
    size = matrix.shape[0]
    if size <= 256:
        half = lapack(_inverse_lower, matrix)
        return matmul(half.T, half)
    # With Schur complements, nearly all the work is in matrix products, and there is less work than
    # in two triangular solves.
    k = size // 2
    top = inverse_spd(matrix[:k, :k])
    gain = matmul(top, matrix[:k, k:])
    bottom = inverse_spd(matrix[k:, k:] - matmul(matrix[k:, :k], gain))
    corner = -matmul(gain, bottom)
    return jnp.block([[top - matmul(corner, gain.T), corner], [corner.T, bottom]])


@jax.custom_jvp
def inverse(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Return the inverse of a general square matrix."""
    return lapack(lambda a: jnp.linalg.inv(a), matrix)


def small_inverses(matrices: Float[Array, "n d d"], floor: Float[Array, " n"]) -> Array:
    """Invert many small positive semi-definite matrices at once, by Gauss-Jordan elimination.

    A pivot that is smaller than its matrix's entry in `floor` is raised to that value.
    """
    places = jnp.arange(matrices.shape[1])

    def eliminate(k: Array, a: Array) -> Array:
        is_pivot, pivot = places[None] == k, jnp.maximum(a[:, k, k], floor)[:, None]
        row = jnp.where(is_pivot, 1, a[:, k]) / pivot
        rest = jnp.where(is_pivot[:, None], 0, a) - a[:, :, k, None] * row[:, None]
        return jnp.where(is_pivot[..., None], row[:, None], rest)

    return jax.lax.fori_loop(0, len(places), eliminate, matrices)


def small_roots(matrices: Float[Array, "n d d"]) -> Array:
    """Return the Cholesky factors of many small correlation matrices, which may be singular."""

    def eliminate(a: Array, k: Array) -> tuple[Array, Array]:
        pivot = a[:, k, k, None]
        counts = pivot > 4 * epsilon(a.dtype)
        column = jnp.where(counts, a[:, k] * jax.lax.rsqrt(jnp.where(counts, pivot, 1)), 0)
        return a - column[:, :, None] * column[:, None], column

    return jnp.moveaxis(jax.lax.scan(eliminate, matrices, jnp.arange(matrices.shape[1]))[1], 0, -1)


def _inverse_tangent(tangent: Array, inverted: Array, _: Array) -> Array:
    return -matmul(inverted, matmul(tangent, inverted))


def _factor_tangent(tangent: Array, factor: Array, _: Array) -> Array:
    # A failed factorisation is NaN. Replace it by zeros, so that the derivatives stay finite if the
    # caller masks that result.
    factor = jnp.where(jnp.isnan(factor), 0, factor)
    whitened = matmul(factor, matmul(tangent, factor.T))
    return -matmul(jnp.tril(whitened) + jnp.tril(whitened, -1), factor) / 2


inverse_spd.defjvps(_inverse_tangent)
inverse.defjvps(_inverse_tangent)
inverse_factor.defjvps(_factor_tangent)
