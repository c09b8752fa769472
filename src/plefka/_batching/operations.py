"""Single operations on a batch, which is on the first axis or the last.

An operand is batched if it has one axis more than the jaxpr says. `jax.vmap` can do any operation,
but moves the batch to the front. The rules here give the same results, and leave it last.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._support.arrays import once

_WRITTEN_OUT = 16  # the longest sum that is faster term by term than as a matrix product

_ELEMENTWISE = """
abs add add_any and atanh clamp convert_element_type copy div eq exp expm1 ge gt integer_pow
is_finite le le_to log log1p logistic lt lt_to max min mul ne neg not or pow rem rsqrt select_n
shift_left shift_right_logical sign sqrt square stop_gradient sub tanh xor
"""
# These name their axes from the front, and so need not know of a last one.
_OBLIVIOUS = """
argmax argmin concatenate cumsum reduce_and reduce_max reduce_min reduce_or reduce_sum rev split
squeeze stack unstack
"""


def is_batched(value: Any, variable: Any) -> bool:
    """Whether the value of a jaxpr's variable has lanes."""
    return jnp.ndim(value) > variable.aval.ndim


def widened(value: Any, variable: Any, width: int, axis: int = -1) -> Array:
    """The value with a batch axis, if it has none yet."""
    if is_batched(value, variable):
        return value
    return _spread(value, jnp.shape(value), width) if axis else lax.broadcast(value, (width,))


def apply(equation: Any, operands: Sequence[Any], width: int, axis: int) -> list[Array]:
    """The results of one equation of a jaxpr."""
    batched = tuple(map(is_batched, operands, equation.invars))
    if equation.primitive.name == "dot_general" and sum(batched) == 1:
        # To meet a shared vector in one product, a batch of matrices would be transposed.
        shared, own = sorted(equation.invars, key=lambda x: batched[equation.invars.index(x)])
        if shared.aval.ndim == 1 < own.aval.ndim:
            pairs = zip(operands, equation.invars, strict=True)
            operands, batched = [widened(*pair, width, axis) for pair in pairs], (True, True)
    if not any(batched):
        result = _bind(equation, *operands)
    else:
        rule = _RULES.get(equation.primitive.name) if axis else None
        result = rule(equation, operands, batched, width) if rule else None
        if result is None:
            axes = [axis if each else None for each in batched]
            result = jax.vmap(functools.partial(_bind, equation), axes, out_axes=axis)(*operands)
            if axis:  # or each use would read it across its rows
                result = jax.tree.map(once, result)
    return list(result) if equation.primitive.multiple_results else [result]


def _bind(equation: Any, *operands: Any, **changes: Any) -> Any:
    with equation.ctx.manager:
        options = equation.primitive.get_bind_params(equation.params | changes)
        return equation.primitive.bind(*operands, **options)


def _spread(value: Any, shape: tuple[int, ...], width: int, axes: Any = None) -> Array:
    axes = range(jnp.ndim(value)) if axes is None else axes
    return lax.broadcast_in_dim(value, (*shape, width), tuple(axes))


def _elementwise(equation: Any, operands: Any, batched: Any, width: int) -> Any:
    shape = equation.outvars[0].aval.shape
    full = (
        _spread(x, shape, width, [*range(variable.aval.ndim), *[len(shape)] * has_lanes])
        for x, variable, has_lanes in zip(operands, equation.invars, batched, strict=True)
    )
    return _bind(equation, *full)


def _bitcast(equation: Any, operands: Any, batched: Any, width: int) -> Any:
    same_size = equation.invars[0].aval.shape == equation.outvars[0].aval.shape
    return _bind(equation, *operands) if same_size else None


def _oblivious(equation: Any, operands: Any, batched: Any, width: int) -> Any:
    pairs = zip(operands, equation.invars, strict=True)
    return _bind(equation, *(widened(x, variable, width) for x, variable in pairs))


def _reduce(equation: Any, operands: Any, batched: Any, width: int) -> Any:
    count = len(operands) // 2
    if any(batched[count:]):
        return None
    pairs = zip(operands[:count], equation.invars, strict=False)
    return _bind(
        equation, *(widened(x, variable, width) for x, variable in pairs), *operands[count:]
    )


def _broadcast(equation: Any, operands: Any, batched: Any, width: int) -> Array:
    shape = equation.params["shape"]
    return _spread(
        operands[0], shape, width, [*equation.params["broadcast_dimensions"], len(shape)]
    )


def _reshape(equation: Any, operands: Any, batched: Any, width: int) -> Array | None:
    if equation.params["dimensions"] is not None:
        return None
    return lax.reshape(operands[0], (*equation.params["new_sizes"], width))


def _transpose(equation: Any, operands: Any, batched: Any, width: int) -> Array:
    order = equation.params["permutation"]
    return lax.transpose(operands[0], (*order, len(order)))


def _pad(equation: Any, operands: Any, batched: Any, width: int) -> Array | None:
    if batched[1]:
        return None
    return lax.pad(*operands, (*equation.params["padding_config"], (0, 0, 0)))  # type: ignore[call-arg]


def _dynamic_slice(equation: Any, operands: Any, batched: Any, width: int) -> Any:
    if any(batched[1:]) or len(operands) == 1:
        return None
    sizes = (*equation.params["slice_sizes"], width)
    return _bind(equation, *operands, jnp.zeros_like(operands[-1]), slice_sizes=sizes)


def _dynamic_update(equation: Any, operands: Any, batched: Any, width: int) -> Any:
    if any(batched[2:]) or len(operands) == 2:
        return None
    whole, part = (widened(operands[k], equation.invars[k], width) for k in range(2))
    return _bind(equation, whole, part, *operands[2:], jnp.zeros_like(operands[-1]))


def _gather(equation: Any, operands: Any, batched: Any, width: int) -> Any:
    if batched[1]:
        return None
    old, last = equation.params["dimension_numbers"], equation.outvars[0].aval.ndim
    new = old._replace(offset_dims=(*old.offset_dims, last))
    sizes = (*equation.params["slice_sizes"], width)
    return _bind(equation, *operands, dimension_numbers=new, slice_sizes=sizes)


def _scatter(equation: Any, operands: Any, batched: Any, width: int) -> Any:
    if batched[1]:
        return None
    whole, updates = (widened(operands[k], equation.invars[k], width) for k in (0, 2))
    old = equation.params["dimension_numbers"]
    new = old._replace(update_window_dims=(*old.update_window_dims, updates.ndim - 1))
    return _bind(equation, whole, operands[1], updates, dimension_numbers=new)


def _dot(equation: Any, operands: Any, batched: Any, width: int) -> Array | None:
    """A short sum, written out along the lanes: a batch of tiny matrix products is slow."""
    (summed, paired), result = equation.params["dimension_numbers"], equation.outvars[0].aval
    if len(summed[0]) != 1 or not 0 < (length := operands[0].shape[summed[0][0]]) <= _WRITTEN_OUT:
        return None
    factors, following = [], itertools.count(len(paired[0]))
    for x, variable, (axis,), pairs in zip(operands, equation.invars, summed, paired, strict=True):
        kept = [k for k in range(variable.aval.ndim) if k != axis]
        places = [pairs.index(k) if k in pairs else next(following) for k in kept]
        places += [result.ndim] * is_batched(x, variable)
        x, order = lax.convert_element_type(x, result.dtype), np.argsort(places).tolist()
        rows = (lax.transpose(lax.index_in_dim(x, j, axis, False), order) for j in range(length))
        factors.append([_spread(row, result.shape, width, sorted(places)) for row in rows])
    return once(functools.reduce(lax.add, map(lax.mul, *factors)))


_RULES: dict[str, Callable] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_OBLIVIOUS.split(), _oblivious),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "pad": _pad,
    "reduce": _reduce,
    "reshape": _reshape,
    "scatter": _scatter,
    "scatter-add": _scatter,
    "transpose": _transpose,
}
