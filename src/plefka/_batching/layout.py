"""Choosing how many members of a batch run at once, and on which axis."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._support import device
from .._support.arrays import once
from .lanes import Lanes, reached

Result = TypeVar("Result")

# Sizes count the entries of the largest array that a member does not share.
_TINY = 2**8  # up to which a member's own rows are too short for the vector lanes
_IN_CACHE, _ON_CPU, _ON_ACCELERATOR = 2**19, 2**22, 2**26  # for all members that run at once
_WIDEST_ON_CPU, _LANES = 128, 16
_FREE = 2**13  # so much arithmetic costs no more than launching it


def laid_out(function: Callable[..., Result], *arguments: Any, units: int | None = None) -> Result:
    """`function(*arguments)`, whose batch under `vmap` is laid out to suit its sizes.

    Tiny members run side by side in the vector lanes, and so do those that share their largest
    array, which makes one matrix product of many. Others run a few at a time, and stay in the
    cache. A `lax.cond` runs its branch only for the members that take it. A member with few
    `units` is tiny, however many chains or records it holds.
    """
    closed, shapes, static = eqx.filter_make_jaxpr(function)(*arguments)
    arrays = [*closed.consts, *jax.tree.leaves(eqx.filter(arguments, eqx.is_array))]
    results = _call(arrays, program=_Program(closed, units is not None and units**2 <= _TINY))
    return eqx.combine(jax.tree.unflatten(jax.tree.structure(shapes), results), static)


@eqx.filter_custom_jvp
def _call(arrays: list[Array], *, program: Any) -> list[Array]:
    return program.batchable(*arrays)


@_call.def_jvp
def _call_jvp(primals: Any, tangents: Any, *, program: Any) -> Any:
    # A rule for vmap has no reverse mode, so what is differentiated is batched as usual.
    return eqx.filter_jvp(lambda arrays: program.plain(*arrays), primals, tangents)


@jax.custom_batching.custom_vmap
def is_in_batch(flag: Array) -> Array:
    """Whether some `vmap` gives each member its own value of this flag."""
    return jnp.zeros_like(flag)


is_in_batch.def_vmap(lambda size, mapped, flag: (jnp.ones_like(flag), True))


class _Program:
    """A jaxpr that takes its constants as its first arguments, since they may be traced."""

    def __init__(self, closed: Any, is_tiny: bool = False) -> None:
        self.closed, self.count, self.is_tiny = closed, len(closed.consts), is_tiny
        self.batchable = jax.custom_batching.custom_vmap(self.plain)
        self.batchable.def_vmap(self._rule)
        self._batched = functools.cache(self._trace_batch)  # a loop around it asks several times

    def plain(self, *arrays: Array) -> list[Array]:
        return jax.core.eval_jaxpr(self.closed.jaxpr, arrays[: self.count], *arrays[self.count :])

    def _rule(self, size: int, mapped: Sequence[bool], *arrays: Array) -> tuple[list, list[bool]]:
        # The result is a program like this one, so an outer vmap chooses its own layout.
        program = self._batched(size, tuple(mapped), tuple(map(jax.typeof, arrays)))
        results = program.batchable(*program.closed.consts, *arrays)
        return results, [True] * len(results)

    def _trace_batch(self, size: int, mapped: tuple[bool, ...], types: tuple) -> "_Program":
        lanes, meshes = self._layout(size, mapped), [x.sharding.mesh for x in types]
        if any(mesh.size > 1 and not mesh.are_all_axes_manual for mesh in meshes):
            lanes = Lanes(size, 0, size)  # chunks of a batch on many devices would be gathered

        def batch(*arrays: Array) -> list[Array]:
            def given(part: Callable[[Array], Array]) -> list[Array]:
                return [part(x) if flag else x for x, flag in zip(arrays, mapped, strict=True)]

            def chunk(start: Any) -> list[Array]:
                if lanes.width == 1:
                    member = given(lambda x: _rows(x, start, 1)[0])
                    return [x[None] for x in self.plain(*member)]
                members = given(lambda x: _moved(_rows(x, start, lanes.width), lanes.axis))
                results = lanes.run_wide(self.closed, members[self.count :], members[: self.count])
                return [jnp.moveaxis(x, lanes.axis, 0) for x in results]

            if lanes.width == size:
                return chunk(0)
            # The last chunk may repeat some members of the one before it.
            starts = np.minimum(np.arange(0, size, lanes.width), size - lanes.width)
            chunks, repeated = jax.lax.map(chunk, starts.astype(np.int32)), -size % lanes.width
            return [
                jnp.concatenate([jax.lax.collapse(x[:-1], 0, 2), x[-1, repeated:]]) for x in chunks
            ]

        return _Program(jax.make_jaxpr(batch)(*types))

    def _layout(self, size: int, mapped: tuple[bool, ...]) -> Lanes:
        jaxpr, seen = self.closed.jaxpr, dict[Any, bool]()
        reached(jaxpr, mapped, seen)
        own = max([1, *(x.aval.size for x, flag in seen.items() if flag)])
        shared = max([0, *(x.aval.size for x in [*jaxpr.constvars, *jaxpr.invars] if not seen[x])])
        axis = -1 if self.is_tiny or own <= max(_TINY, 4 * shared) else 0
        if device.is_accelerator():
            widest = _ON_ACCELERATOR // own
        else:
            widest = min(_WIDEST_ON_CPU, (_ON_CPU if axis else _IN_CACHE) // own)
        if axis and widest < _LANES // 2:
            widest = 1
        width = size and -(-size // -(-size // max(widest, 1)))  # with the least overlap
        if device.is_accelerator():
            return Lanes(width, axis, max(_WIDEST_ON_CPU, width // 8))
        return Lanes(width, axis, _LANES if axis else max(1, _FREE // own))


def _rows(x: Array, start: Any, count: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(x, start, count, allow_negative_indices=False)


def _moved(x: Array, axis: int) -> Array:
    """With its first axis there. A matrix is transposed faster than an array of more axes."""
    if axis == 0 or x.ndim == 1:
        return x
    return once(jax.lax.collapse(x, 1).T).reshape(*x.shape[1:], len(x))
