"""Derivatives of the log Z from variable elimination, to any order, in forward and reverse mode.

No derivative stores the intermediate steps of the elimination program. The gradient is the vector
of marginals, which the program's backward pass computes. Each higher derivative is a symmetric
multilinear form, so it is its own transpose, and forward mode can compute it. A custom primitive is
needed to give JAX that transpose rule.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from .._support.device import sized
from .program import EliminationProgram
from .run import marginals


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def log_partition(program: EliminationProgram, tables: Array) -> tuple[Float[Array, ""], Array]:
    """Return log Z, and the marginal probability of each entry of the flattened tables."""
    return in_chunks(functools.partial(marginals, program), program)(tables)


@log_partition.defjvp
def _log_partition_jvp(
    program: EliminationProgram, primals: tuple[Array], tangents: tuple[Array]
) -> tuple:
    value, probabilities = log_partition(program, *primals)
    change = _derivative.bind(*primals, *tangents, program=program)
    return (value, probabilities), (jnp.sum(probabilities * tangents[0]), change)


def in_chunks(function: Callable, program: EliminationProgram) -> Callable:
    """Wrap `function` so that `vmap` runs only as many members at once as benefits the device."""
    width = sized(1, 2**27) // program.size or None
    batchable = jax.custom_batching.custom_vmap(function)

    @batchable.def_vmap
    def rule(size: int, mapped: Sequence[bool], *arrays: Array) -> tuple[Any, Any]:
        pairs = zip(arrays, mapped, strict=True)
        whole = [x if flag else jnp.broadcast_to(x, (size, *x.shape)) for x, flag in pairs]
        inner = function if width else batchable
        results = jax.lax.map(lambda row: inner(*row), whole, batch_size=width)
        return results, jax.tree.map(lambda _: True, results)

    return batchable


def _evaluate(tables: Array, *directions: Array, program: EliminationProgram) -> Array:
    """Return the derivative of the marginals, taken once along each of the directions."""
    if not directions:
        return marginals(program, tables)[1]
    lower = functools.partial(_evaluate, program=program)
    return jax.jvp(lambda x: lower(x, *directions[1:]), (tables,), directions[:1])[1]


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, program: EliminationProgram
) -> tuple:
    bind, change = functools.partial(_derivative.bind, program=program), []
    for k, tangent in enumerate(tangents):
        if type(tangent) is not ad.Zero:
            others = primals if k == 0 else [*primals[:k], *primals[k + 1 :]]
            change.append(bind(*others, tangent))
    return bind(*primals), functools.reduce(jnp.add, change)


def _transpose(cotangent: Any, *arguments: Any, program: EliminationProgram) -> list[Any]:
    known = [x for x in arguments if not ad.is_undefined_primal(x)]
    back = _derivative.bind(*known, ad.instantiate_zeros(cotangent), program=program)
    return [back if ad.is_undefined_primal(x) else None for x in arguments]


def _batch(
    arguments: Sequence[Array], axes: Sequence[Any], *, program: EliminationProgram
) -> tuple:
    def member(rows: dict[int, Array]) -> Array:
        return _derivative.bind(
            *(rows.get(*item) for item in enumerate(arguments)), program=program
        )

    mapped = {k: jnp.moveaxis(arguments[k], x, 0) for k, x in enumerate(axes) if x is not None}
    return jax.lax.map(member, mapped), 0


_derivative = Primitive("derivative_of_marginals")
_derivative.def_impl(jax.jit(_evaluate, static_argnames="program"))
_derivative.def_abstract_eval(lambda tables, *_, program: tables.update(weak_type=False))
mlir.register_lowering(_derivative, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_derivative] = _jvp
ad.primitive_transposes[_derivative] = _transpose
batching.primitive_batchers[_derivative] = _batch
