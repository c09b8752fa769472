"""A batching rule for small networks, which puts the batch on the last axis of every array.

`jax.vmap` puts the batch first. For a network of a dozen units, the last axis is then too short to
fill a processor's vector lanes, and each matrix product costs less than the overhead of calling it.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from . import device
from .arrays import matmul, once
from .batching import in_chunks, with_batch_rule

Result = TypeVar("Result")

SMALL = 16  # Up to this many rows, a matrix product is faster when written as elementwise sums.


def batch_last(function: Callable[..., Result], matrix: Array, *arrays: Any) -> Result:
    """Return `function(matrix, *arrays)`, and let each `vmap` add a last axis to its arguments.

    `function` must accept any number of such batch axes, and return them as the last axes of its
    results. An argument that a `vmap` does not map has a length of one along that axis.

    A batch of large matrices keeps its batch axis first and runs in chunks, because large products
    are fastest when they are computed one at a time.
    """

    def rule(size: int, axes: Any, *arguments: Any) -> Result:
        if axes[0] is not None and matrix.shape[1] > SMALL:
            return jax.vmap(functools.partial(in_chunks, function), tuple(axes))(*arguments)
        results = batch_last(function, *jax.tree.map(_to_last, arguments, tuple(axes)))
        return jax.tree.map(functools.partial(_to_first, size), results)

    return with_batch_rule(function, rule, matrix, *arrays)


def product(a: Float[Array, "i k *batch"], b: Float[Array, "k j *batch"]) -> Array:
    """Return the matrix product over the first two axes, for each member of the batch axes."""
    if a.ndim == 2:
        return matmul(a, b)
    if len(b) > SMALL:  # In this case, `batch_last` has ensured that all members share `a`.
        return jax.vmap(product, (None, -1), -1)(a.squeeze(-1), b)
    return once(functools.reduce(jnp.add, (a[:, k, None] * b[None, k] for k in range(len(b)))))


def sum_of_outer_products(a: Float[Array, "k i *batch"], b: Float[Array, "k j *batch"]) -> Array:
    """Return `a.T @ b` over the first two axes, for each member of the batch axes."""
    if a.ndim == 2:
        return matmul(a.T, b)
    if b.shape[1] > SMALL or device.is_accelerator():
        return jax.vmap(sum_of_outer_products, -1, -1)(*jnp.broadcast_arrays(a, b))

    def add(total: Array, rows: tuple[Array, Array]) -> tuple[Array, None]:
        return total + rows[0][:, None] * rows[1][None], None

    # Without a loop, XLA would move these sums into the kernel that puts the batch first again,
    # where they are not vectorised.
    zeros = jnp.zeros_like(a[0][:, None] * b[0][None])
    return jax.lax.scan(add, zeros, (a, b))[0]


def _to_last(x: Array, axis: int | None) -> Array:
    if axis is None:
        return x[..., None]
    # Without `once`, XLA would repeat the transposition inside each kernel that reads the result.
    return x if x.ndim == 1 else once(jnp.moveaxis(x, 0, -1))


def _to_first(size: int, x: Array) -> Array:
    return jnp.moveaxis(jnp.broadcast_to(x, (*x.shape[:-1], size)), -1, 0)
