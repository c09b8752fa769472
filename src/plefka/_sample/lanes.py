"""Keeping a `vmap` batch on the last axis.

`vmap` puts the batch first inside every loop. For a network of a dozen units, that leaves the
processor's vector lanes with rows too short to fill them.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._arrays import matmul

MAX_UNROLLED = 16  # the longest sum that is faster written out than as a matrix product


def in_lanes(kernel: Callable[..., Array], *arrays: Array) -> Array:
    """Call a kernel whose arguments and result have an extra last axis of independent problems.

    That axis has length 1 in a plain call, and gathers the batches of any enclosing `vmap`s.
    An argument that no `vmap` maps keeps length 1.
    """

    @jax.custom_batching.custom_vmap
    def batched(*arrays: Array) -> Array:
        return kernel(*arrays)

    @batched.def_vmap
    def _(size: int, mapped: Sequence[bool], *arrays: Array) -> tuple[Array, bool]:
        lanes = max(array.shape[-1] for array in arrays)

        def merge(array: Array, is_mapped: bool) -> Array:
            if not is_mapped and array.shape[-1] == 1:
                return array
            array = jnp.moveaxis(array, 0, -1) if is_mapped else array[..., None]
            inner = array.shape[:-2]
            return jnp.broadcast_to(array, (*inner, lanes, size)).reshape(*inner, lanes * size)

        result = batched(*map(merge, arrays, mapped))
        return jnp.moveaxis(result.reshape(*result.shape[:-1], lanes, size), -1, 0), True

    # custom_vmap has no reverse mode, so derivatives go through the kernel itself.
    @jax.custom_jvp
    def differentiable(*arrays: Array) -> Array:
        return batched(*arrays)

    @differentiable.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        return jax.jvp(kernel, primals, tangents)

    return differentiable(*(array[..., None] for array in arrays))[..., 0]


def lanes_first(kernel: Callable[..., Array], *arrays: Array) -> Array:
    """Call such a kernel on one lane at a time, batched as `vmap` would have done."""
    axes = [-1 if array.shape[-1] > 1 else None for array in arrays]
    split = (x[..., None, :] if axis else x for x, axis in zip(arrays, axes, strict=True))
    return jax.vmap(kernel, axes, out_axes=-1)(*split)[..., 0, :]


def lane_product(left: Array, right: Array) -> Array:
    """(rows, n, lanes) times (n, chains, lanes), lane by lane."""
    if len(right) > MAX_UNROLLED:
        return lane_matmul(left, right)
    terms = (left[:, j, None] * right[None, j] for j in range(len(right)))
    return functools.reduce(operator.add, terms)


def lane_matmul(left: Array, right: Array) -> Array:
    """`lane_product`, never written out."""
    n, chains, lanes = right.shape
    if left.shape[-1] == 1:
        return matmul(left[..., 0], right.reshape(n, -1)).reshape(-1, chains, lanes)
    return jnp.einsum("ijl,jcl->icl", left, right, precision="highest")
