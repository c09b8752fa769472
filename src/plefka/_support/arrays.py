"""Array helpers that every layer shares."""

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
_ONE_KERNEL = 32  # the most terms that XLA reduces in one kernel of its own accord
_ONE_BY_ONE = 2**11  # the most terms to add in sequence, which is slower and rounds more


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` at full precision: GPUs default to TF32, in which solves stall above 1e-6."""
    return jnp.matmul(a, b, precision=_precision(a, b))


def matvec(matrix: Float[Array, "m n"], x: Float[Array, " n"]) -> Float[Array, " m"]:
    """Return `matmul(matrix, x)`, in a form that needs no transposition under `vmap` of x."""
    dtype = jnp.result_type(matrix, x)
    x, matrix = jnp.asarray(x, dtype), jnp.asarray(matrix, dtype)
    return jax.lax.dot_general(x, matrix, (([0], [1]), ([], [])), _precision(matrix, x))


def _precision(a: Array, b: Array) -> str:
    # Naming the algorithm asks for the same, and from jax 0.12 keeps a CPU's product vectorised.
    named = _ALGORITHMS.get(jnp.result_type(a, b).name) if _NAMES_ALGORITHM else None
    return "highest" if device.is_accelerator() or not named else named


def full_precision() -> contextlib.AbstractContextManager:
    """Return a context in which the matrix products of a user's code run at full precision."""
    return (
        jax.default_matmul_precision("highest")
        if device.is_accelerator()
        else contextlib.nullcontext()
    )


def inner(a: Array, b: Array) -> Float[Array, ""]:
    """The sum of the elementwise product."""
    return jnp.sum(a * b)


def sums(*arrays: Array) -> Sequence[Array]:
    """The sum of each of several arrays of one shape, with no derivatives to speak of.

    On a CPU each reduction is three kernels to compile and to launch, and these are one in all.
    """
    return (
        _reduced(jax.lax.add, arrays) if arrays[0].size <= _ONE_BY_ONE else [*map(jnp.sum, arrays)]
    )


def peak(x: Array, beside: Array | None = None) -> Float[Array, ""]:
    """The largest magnitude in x, with no derivative; NaN unless `beside`, or x, is all finite."""
    x, flaws = jax.lax.stop_gradient((jnp.abs(x), jnp.abs(0 * (x if beside is None else beside))))
    if not _ONE_KERNEL < x.size <= _ONE_BY_ONE:
        return jnp.max(x + flaws, initial=0)
    # Magnitudes are ordered as their bits are, NaN last, and maxima of integers are vectorised.
    bits = jax.lax.bitcast_convert_type
    found = _reduced(jax.lax.max, [bits(y, f"int{8 * x.itemsize}") for y in (x, flaws)])
    return bits(jax.lax.max(*found), x.dtype)


def maxima(*arrays: Array) -> Sequence[Array]:
    """Return the largest entry of each of several integer arrays of one shape, as `sums` does.

    No entry may be negative.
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
    """Return x, computed once. XLA would otherwise repeat cheap arithmetic in each use of it."""
    return jax.lax.optimization_barrier(x)


def together(*arrays: Array) -> list[Array]:
    """Return arrays of one shape, computed once and all in one kernel."""
    packing = Packing(arrays)
    return packing.unpack(once(packing.pack(arrays)))


def is_eager() -> bool:
    """Whether operations run at once, rather than being traced for `jit`."""
    return is_concrete(jax.device_put(np.False_))


def is_concrete(tree: Any) -> bool:
    """Whether no leaf of a pytree is being traced."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def concrete(value: Any) -> np.ndarray | None:
    """The value as a NumPy array; None if it is being traced, or would have to be gathered."""
    return np.asarray(value) if is_concrete(value) and not device.is_sharded(value) else None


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


def as_indices(value: Any) -> Array:
    """Int32. Concrete numbers stay so under `jit`, where a graph can then still be planned for."""
    with jax.ensure_compile_time_eval():
        return cast(value, np.int32)


def float_dtype(*values: Any) -> np.dtype:
    """The widest float dtype among the arrays, at least float32; JAX's default if there is none."""
    dtypes = [np.dtype(v.dtype) for v in values if hasattr(v, "dtype")]
    sizes = [d.itemsize for d in dtypes if jnp.issubdtype(d, jnp.floating)]
    return jax.dtypes.canonicalize_dtype(np.float32 if sizes and max(sizes) <= 4 else np.float64)


def epsilon(dtype: Any) -> float:
    """The machine epsilon."""
    return float(jnp.finfo(dtype).eps)


def default_tolerance(like: Any) -> float:
    """Return a residual that a solver reaches reliably in the array's dtype."""
    return 1e-12 if float_dtype(like).itemsize == 8 else 2e-6


def fixed_noise(like: Array) -> Array:
    """Standard normal numbers that are the same in every call, for probing an operator."""
    return jnp.asarray(np.random.default_rng(19871998).standard_normal(like.shape), like.dtype)


def by_unit(flags: Array) -> Array:
    """For each index of the first axis, whether all its flags are true."""
    return flags if flags.ndim == 1 else flags.reshape(len(flags), -1).all(axis=1)


def aligned(x: Any, like: Array) -> Array:
    """x with further axes of one at its end, so that it broadcasts against `like`."""
    return jax.lax.expand_dims(x, range(x.ndim, like.ndim))


def first_index(flags: Any) -> tuple[int, ...] | None:
    """On the host: where the first true flag is, if there is one."""
    flags = np.asarray(flags)
    return (*map(int, np.unravel_index(flags.argmax(), flags.shape)),) if flags.any() else None


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def unchecked(kind: type[Module], *values: Any) -> Module:
    """Make a module from values that the library computed, without its constructor's checks.

    The values are its fields in order. Keyword-only fields get their defaults.
    """
    module: Any = object.__new__(kind)
    fields = dataclasses.fields(module)
    given = dict(zip((field.name for field in fields if not field.kw_only), values, strict=True))
    for field in fields:
        object.__setattr__(module, field.name, given.get(field.name, field.default))
    return module


def with_members(module: Module, **members: Any) -> Module:
    """Return a copy of a module with some fields replaced, without its constructor's checks."""
    changed: Any = object.__new__(type(module))
    for field in dataclasses.fields(changed):
        object.__setattr__(
            changed, field.name, members.get(field.name, getattr(module, field.name))
        )
    return changed


def without_diagonal(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The matrix with zeros on its diagonal."""
    return jnp.where(jnp.eye(matrix.shape[0], dtype=bool), 0, matrix)
