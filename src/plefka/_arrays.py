"""Array helpers that every layer shares."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ._sharding import is_sharded

Module = TypeVar("Module")


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` at full precision: GPUs default to TF32, in which solves stall above 1e-6."""
    return jnp.matmul(a, b, precision="highest")


def inner(a: Array, b: Array) -> Float[Array, ""]:
    """The sum of the elementwise product."""
    return jnp.sum(a * b)


def is_concrete(tree: Any) -> bool:
    """Whether no leaf of a pytree is being traced."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def concrete(value: Any) -> np.ndarray | None:
    """The value as a NumPy array; None if it is being traced, or would have to be gathered."""
    return np.asarray(value) if is_concrete(value) and not is_sharded(value) else None


def as_array(value: Any, name: str) -> Any:
    """A real array, left on the host if it is concrete so that it can be checked under `jit`."""
    if isinstance(value, jax.Array):
        array: Any = value
    else:
        try:
            array = concrete(value)
            array = jnp.asarray(value) if array is None else array
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name} is not a rectangular array of numbers. Give every row the same length."
            ) from error
    if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "biu"):
        raise ValueError(f"{name} has dtype {array.dtype}. Pass an array of real numbers.")
    return array


def cast(value: Any, dtype: Any) -> Array:
    """A JAX array of this dtype. Host values are copied and cast there, which compiles nothing."""
    if isinstance(value, jax.Array):
        return jnp.asarray(value, dtype)
    return jax.device_put(np.array(value, dtype))


def float_dtype(*values: Any) -> np.dtype:
    """The widest float dtype among the arrays, at least float32; JAX's default if there is none."""
    dtypes = [np.dtype(v.dtype) for v in values if hasattr(v, "dtype")]
    sizes = [d.itemsize for d in dtypes if jnp.issubdtype(d, jnp.floating)]
    return jax.dtypes.canonicalize_dtype(np.float32 if sizes and max(sizes) <= 4 else np.float64)


def epsilon(dtype: Any) -> float:
    """The machine epsilon."""
    return float(jnp.finfo(dtype).eps)


def fixed_noise(like: Array) -> Array:
    """Standard normal numbers that are the same in every call, for probing an operator."""
    return jnp.asarray(np.random.default_rng(19871998).standard_normal(like.shape), like.dtype)


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def when(condition: Array, compute: Callable[[Array], Any], otherwise: Any) -> Any:
    """`compute(condition)` if the condition holds, with no derivatives.

    Under `vmap`, `lax.cond` would run it regardless, on a copy of its inputs for each member.
    This loop runs it only if some member needs it, and tells each member whether it does.
    """
    return jax.lax.while_loop(
        lambda carry: carry[0],
        lambda carry: (carry[0] & False, compute(carry[0])),
        (condition, otherwise),
    )[1]


def unchecked(kind: type[Module], *values: Any) -> Module:
    """A module from values that the library computed, without its constructor's checks."""
    module: Any = object.__new__(kind)
    for field, value in zip(dataclasses.fields(module), values, strict=True):
        object.__setattr__(module, field.name, value)
    return module


def without_diagonal(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The matrix with zeros on its diagonal."""
    return jnp.where(jnp.eye(matrix.shape[0], dtype=bool), 0, matrix)
