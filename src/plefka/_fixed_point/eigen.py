"""A matrix-free solver for the lowest eigenvalues of a symmetric operator."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._support.arrays import epsilon, matmul
from .._support.linalg import lapack
from .linear import Operator

_BASIS, _MAX_RESTARTS = 24, 500


def lowest_eigenpairs(
    operator: Operator, start: Array, project: Operator, k: int, needed: Any = True
) -> tuple[Float[Array, " k"], Array]:
    """Return the k lowest eigenvalues, with their multiplicities, and orthonormal eigenvectors.

    Each eigenvalue is found as the lowest in the space orthogonal to the previous eigenvectors.
    `start` has one starting vector per eigenvalue.
    """

    def find(found: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        def rest(y: Array) -> Array:
            y = project(y)
            return y if k == 1 else y - matmul(matmul(found, y.ravel()), found).reshape(y.shape)

        value, vector = _lowest_eigenpair(operator, row[1], rest, needed)
        return found.at[row[0]].set(vector.ravel()), value

    blank = jnp.zeros_like(start).reshape(k, -1)
    vectors, values = jax.lax.scan(find, blank, (jnp.arange(k), start))
    return values, vectors.reshape(start.shape)


def _lowest_eigenpair(
    operator: Operator, start: Array, project: Operator, needed: Any = True
) -> tuple[Float[Array, ""], Array]:
    """Return the lowest eigenvalue and its unit eigenvector within the range of `project`.

    This uses the Lanczos method. Each restart keeps the best vectors of the last two rounds, which
    preserves most of the rate of convergence. The result has no derivatives. The eigenvalue is
    infinite if the range is empty. The result is NaN if the method fails, or if `needed` is false,
    in which case no step is taken.
    """
    shape, eps, count = start.shape, epsilon(start.dtype), min(_BASIS, start.size + 1)

    def restart(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        _, best, before, _, restarts = carry

        def extend(k: Array, rows: tuple[Array, Array]) -> tuple[Array, Array]:
            basis, images = rows
            v = jnp.select([k == 0, k == count - 1], [best, before], images[k - 1])
            for _ in range(2):  # A second pass removes the rounding error of the first.
                size = jnp.linalg.norm(v)
                v = project((v - matmul(matmul(basis, v), basis)).reshape(shape)).ravel()
            left = jnp.linalg.norm(v)
            v = jnp.where(left <= size / 2, 0, v / left)
            return basis.at[k].set(v), images.at[k].set(project(operator(v.reshape(shape))).ravel())

        empty = jnp.zeros_like(start, shape=(count, start.size))
        basis, images = jax.lax.fori_loop(0, count, extend, (empty, empty))
        small, unused = matmul(basis, images.T), jnp.all(basis == 0, axis=1)
        scale = 1 + jnp.max(jnp.sum(jnp.abs(small), axis=1))  # This exceeds every eigenvalue.
        values, vectors = lapack(
            lambda a: tuple(jnp.linalg.eigh(a)), small + jnp.diag(unused * scale)
        )
        vector = matmul(vectors[:, 0], basis)
        error = jnp.linalg.norm(matmul(vectors[:, 0], images) - values[0] * vector) / scale
        return jnp.where(unused[0], jnp.inf, values[0]), vector, best, error, restarts + 1

    def unfinished(carry: tuple[Array, ...]) -> Array:
        return needed & (carry[3] > eps**0.75) & (carry[4] < _MAX_RESTARTS)

    one = jnp.ones_like(start, shape=())
    first: Any = (one, start.ravel(), 0 * start.ravel(), one, jnp.zeros_like(one, jnp.int32))
    value, vector, _, error, _ = jax.lax.while_loop(unfinished, restart, first)
    vector = jnp.where(matmul(vector, start.ravel()) < 0, -vector, vector).reshape(shape)
    found = error <= eps**0.5
    return jnp.where(found, value, jnp.nan), jnp.where(found, vector, jnp.nan)
