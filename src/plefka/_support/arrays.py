"""Array helpers that are used throughout the package."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from . import device
from .packing import Packing

Module = TypeVar("Module")
Value = TypeVar("Value")

_NAMES_ALGORITHM = jax.__version_info__ >= (0, 12)
_ALGORITHMS = {"float32": "F32_F32_F32", "float64": "F64_F64_F64"}
_ONE_KERNEL = 32  # XLA reduces up to this many terms in one kernel by default.
# Beyond this many terms, adding them in sequence is too slow and loses too much precision.
_ONE_BY_ONE = 2**11


def matmul(a: Array, b: Array) -> Array:
    """Return `a @ b` at full precision.

    GPUs multiply in TF32 by default, and solvers then stall at residuals above 1e-6.
    """
    return jnp.matmul(a, b, precision=_precision(a, b))


def matvec(matrix: Float[Array, "m n"], x: Float[Array, " n"]) -> Float[Array, " m"]:
    """Return `matmul(matrix, x)`, in a form that needs no transposition when `x` is batched."""
    dtype = jnp.result_type(matrix, x)
    x, matrix = jnp.asarray(x, dtype), jnp.asarray(matrix, dtype)
    return jax.lax.dot_general(x, matrix, (([0], [1]), ([], [])), _precision(matrix, x))


def _precision(a: Array, b: Array) -> str:
    # An explicit dot algorithm, such as F32_F32_F32, gives the same precision as "highest". From
    # jax 0.12 it also keeps the product vectorised on a CPU.
    named = _ALGORITHMS.get(jnp.result_type(a, b).name) if _NAMES_ALGORITHM else None
    return "highest" if device.is_accelerator() or not named else named


def full_precision() -> contextlib.AbstractContextManager:
    """Return a context in which matrix products in user-defined code run at full precision."""
    return (
        jax.default_matmul_precision("highest")
        if device.is_accelerator()
        else contextlib.nullcontext()
    )


def inner(a: Array, b: Array) -> Float[Array, ""]:
    """Return the sum of the elementwise product of two arrays."""
    return jnp.sum(a * b)


def sums(*arrays: Array) -> Sequence[Array]:
    """Return the sum of each of several arrays that have the same shape.

    On a CPU, XLA compiles and launches three kernels for each separate reduction. This function
    sums all the arrays in one kernel if they are small. It is not meant to be differentiated.
    """
    return (
        _reduced(jax.lax.add, arrays) if arrays[0].size <= _ONE_BY_ONE else [*map(jnp.sum, arrays)]
    )


def peak(x: Array, beside: Array | None = None) -> Float[Array, ""]:
    """Return the largest absolute value in `x`, with no derivative.

    `beside` is an array that is only checked, and is `x` by default. If any of its entries is not
    finite, the result is NaN.
    """
    x, flaws = jax.lax.stop_gradient((jnp.abs(x), jnp.abs(0 * (x if beside is None else beside))))
    if not _ONE_KERNEL < x.size <= _ONE_BY_ONE:
        return jnp.max(x + flaws, initial=0)
    # Non-negative floats sort in the same order as their bits, with NaN last. Comparing the bits is
    # faster, because XLA vectorises the maximum of integers.
    bits = jax.lax.bitcast_convert_type
    found = _reduced(jax.lax.max, [bits(y, f"int{8 * x.itemsize}") for y in (x, flaws)])
    return bits(jax.lax.max(*found), x.dtype)


def maxima(*arrays: Array) -> Sequence[Array]:
    """Return the largest entry of each of several integer arrays that have the same shape.

    Like `sums`, this function reduces small arrays in one kernel. No entry may be negative.
    """
    if _ONE_KERNEL < arrays[0].size <= _ONE_BY_ONE:
        return _reduced(jax.lax.max, arrays)
    return [jnp.max(x, initial=0) for x in arrays]


def every(flags: Array) -> Array:
    """Return `jnp.all(flags)`, in one kernel."""
    return peak(jnp.where(flags, np.float32(0), np.float32(1))) == 0


def _reduced(rule: Callable, arrays: Sequence[Array]) -> Sequence[Array]:
    zeros = tuple(np.zeros((), x.dtype) for x in arrays)
    axes = range(arrays[0].ndim)
    return jax.lax.reduce(tuple(arrays), zeros, lambda a, b: tuple(map(rule, a, b)), axes)


def once(x: Value) -> Value:
    """Return `x`, and make XLA compute it only once.

    XLA would otherwise repeat cheap arithmetic in every kernel that uses `x`.
    """
    return jax.lax.optimization_barrier(x)


def together(*arrays: Array) -> list[Array]:
    """Return the arrays, which share one shape, and make XLA compute them once, in one kernel."""
    packing = Packing(arrays)
    return packing.unpack(once(packing.pack(arrays)))


def is_eager() -> bool:
    """Return whether operations run immediately, rather than being traced for `jit`."""
    return is_concrete(jax.device_put(np.False_))


def is_concrete(tree: Any) -> bool:
    """Return whether a pytree has no traced leaves."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def concrete(value: Any) -> np.ndarray | None:
    """Return the value as a NumPy array, or None if it is traced or is sharded over devices."""
    return np.asarray(value) if is_concrete(value) and not device.is_sharded(value) else None


def as_array(value: Any, name: str) -> Any:
    """Convert the argument called `name` to an array, and check that it contains real numbers.

    Concrete NumPy and Python values stay on the host, so that they can be checked even under `jit`.
    """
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
    """Convert a value to a JAX array of this dtype.

    Host values are copied and cast by NumPy, so that nothing has to be compiled.
    """
    if isinstance(value, jax.Array):
        return jnp.asarray(value, dtype)
    return jax.device_put(np.array(value, dtype))


def as_indices(value: Any) -> Array:
    """Convert a value to an int32 array.

    Concrete values stay concrete under `jit`, so that the structure of a graph can still be
    analysed there.
    """
    with jax.ensure_compile_time_eval():
        return cast(value, np.int32)


def float_dtype(*values: Any) -> np.dtype:
    """Return the widest float dtype among the values, but at least float32.

    If no value is an array of floats, return JAX's default float dtype.
    """
    dtypes = [np.dtype(v.dtype) for v in values if hasattr(v, "dtype")]
    sizes = [d.itemsize for d in dtypes if jnp.issubdtype(d, jnp.floating)]
    return jax.dtypes.canonicalize_dtype(np.float32 if sizes and max(sizes) <= 4 else np.float64)


def epsilon(dtype: Any) -> float:
    """Return the machine epsilon of a float dtype."""
    return float(jnp.finfo(dtype).eps)


def default_tolerance(like: Any) -> float:
    """Return a residual that a solver can reliably reach in the dtype of `like`."""
    return 1e-12 if float_dtype(like).itemsize == 8 else 2e-6


def fixed_noise(like: Array) -> Array:
    """Return standard normal numbers that are the same in every call, for probing an operator."""
    return jnp.asarray(np.random.default_rng(19871998).standard_normal(like.shape), like.dtype)


def by_unit(flags: Array) -> Array:
    """Return, for each index of the first axis, whether all the flags at that index are true."""
    return flags if flags.ndim == 1 else flags.reshape(len(flags), -1).all(axis=1)


def aligned(x: Any, like: Array) -> Array:
    """Append axes of length one to `x`, so that it broadcasts against `like`."""
    return jax.lax.expand_dims(x, range(x.ndim, like.ndim))


def first_index(flags: Any) -> tuple[int, ...] | None:
    """Return the index of the first true flag in a concrete array, or None if all are false."""
    flags = np.asarray(flags)
    return (*map(int, np.unravel_index(flags.argmax(), flags.shape)),) if flags.any() else None


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """Apply `jnp.where` to each pair of leaves of two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def unchecked(kind: type[Module], *values: Any) -> Module:
    """Create a module from values that the library computed, skipping its constructor's checks.

    Pass the values in the order of the module's fields. Keyword-only fields get their defaults.
    """
    module: Any = object.__new__(kind)
    fields = dataclasses.fields(module)
    given = dict(zip((field.name for field in fields if not field.kw_only), values, strict=True))
    for field in fields:
        object.__setattr__(module, field.name, given.get(field.name, field.default))
    return module


def with_members(module: Module, **members: Any) -> Module:
    """Return a copy of a module with some fields replaced, skipping its constructor's checks."""
    changed: Any = object.__new__(type(module))
    for field in dataclasses.fields(changed):
        object.__setattr__(
            changed, field.name, members.get(field.name, getattr(module, field.name))
        )
    return changed


def without_diagonal(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Return the matrix with its diagonal set to zero."""
    return jnp.where(jnp.eye(matrix.shape[0], dtype=bool), 0, matrix)
