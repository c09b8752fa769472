"""A test of stability for equations that have no well-scaled symmetric Hessian."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._support.arrays import epsilon, inner, matmul
from .._support.batching import repeat_while
from .linear import Operator, largest

_BASIS, _MAX_RESTARTS, _SQUARINGS = 16, 10, 30


def growing_mode(operator: Operator, start: Array, needed: Array) -> tuple[Bool[Array, ""], Array]:
    """Return whether the operator has a real eigenvalue above 1, and the eigenvector.

    This uses Arnoldi's method, and restarts it until the eigenvalue's distance from 1 is well above
    its error. The sign of the eigenvector gives it a positive overlap with `start`. If `needed` is
    false, no step is taken.
    """
    noise = 1000 * epsilon(start.dtype)

    def extend(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        basis, small = carry
        image = operator(basis[k])
        first = matmul(basis, image)
        rest = image - matmul(first, basis)
        second = matmul(basis, rest)  # A second pass removes the rounding error of the first.
        rest -= matmul(second, basis)
        size = jnp.linalg.norm(rest)
        size = jnp.where(size > noise * jnp.linalg.norm(image), size, 0)
        basis = basis.at[k + 1].set(jnp.where(size > 0, rest / size, 0))
        return basis, small.at[:, k].set((first + second).at[k + 1].set(size))

    def restart(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        vector, _, _, restarts = carry
        basis = jnp.zeros_like(vector, shape=(_BASIS + 1, vector.size))
        basis = basis.at[0].set(vector / jnp.linalg.norm(vector))
        small = jnp.zeros_like(vector, shape=(_BASIS + 1, _BASIS))
        basis, small = jax.lax.fori_loop(0, _BASIS, extend, (basis, small))
        mode = jnp.pad(_dominant(small[:-1]), (0, 1))
        image = matmul(small, mode[:-1])
        value = inner(mode, image)
        return matmul(mode, basis), value - 1, jnp.linalg.norm(image - value * mode), restarts + 1

    def unfinished(carry: tuple[Array, ...]) -> Array:
        _, growth, error, restarts = carry
        return (
            needed & (error > jnp.maximum(jnp.abs(growth) / 20, noise)) & (restarts < _MAX_RESTARTS)
        )

    zero = jnp.zeros_like(start, shape=())
    first: tuple[Array, ...] = (start, zero, zero + 1, jnp.zeros_like(zero, jnp.int32))
    vector, growth, error, _ = repeat_while(unfinished, restart, first, is_long=True)
    return growth > jnp.maximum(error, noise), jnp.where(inner(vector, start) < 0, -vector, vector)


def _dominant(matrix: Float[Array, "k k"]) -> Float[Array, " k"]:
    """Return the unit eigenvector whose eigenvalue is furthest from -1, by repeated squaring.

    JAX has no eigensolver for unsymmetric matrices that runs on every device.
    """

    def square(_: Array, power: Array) -> Array:
        power = matmul(power, power)
        return power / largest(power)

    shifted = matrix + jnp.eye(len(matrix), dtype=matrix.dtype)
    column = jax.lax.fori_loop(0, _SQUARINGS, square, shifted)[:, 0]
    return column / jnp.linalg.norm(column)
