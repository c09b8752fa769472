"""Calls, loops and branches that decide for themselves how `jax.vmap` runs them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from . import device
from .arrays import select
from .device import mark_varying, varying_axes
from .packing import Packing

Result = TypeVar("Result")
Carry = TypeVar("Carry")

# How many entries the largest array of a chunk may have, over all the chunk's members.
_IN_CACHE, _WITH_SHARED, _ON_CPU, _ON_ACCELERATOR = 2**16, 2**22, 2**24, 2**26
_WIDEST_ON_CPU = 128  # members; a slow one delays only those in its own chunk
_FEW, _IN_SHARED_CACHE = 4, 2**20  # members, and their entries
_ALONE = 2**13  # entries; so large a member gains little from company, and compiles faster alone
_STEPS_A_TEST = 4  # on an accelerator, where each test of a loop is a round trip to the host


def with_batch_rule(function: Callable, rule: Callable, *arguments: Any) -> Any:
    """Call `function(*arguments)`, but under `vmap` call `rule(size, axes, *arguments)`.

    `axes` has the structure of the arguments. It holds 0 where the first axis of an array is the
    batch, and None where all members share the array. The rule's results have the batch first.
    Neither function may close over traced values. Whatever is differentiated is batched by plain
    `vmap`, since JAX has no reverse mode for a rule of this kind.
    """
    arrays, static = eqx.partition(arguments, eqx.is_array)

    def plain(arrays: Any) -> Any:
        return function(*eqx.combine(arrays, static))

    def batched(size: Any, mapped: Any, arrays: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, mapped[0])
        results = rule(size, axes, *eqx.combine(jax.tree.map(jnp.asarray, arrays), static))
        return results, jax.tree.map(lambda _: True, results)

    batchable = jax.custom_batching.custom_vmap(plain)
    batchable.def_vmap(batched)
    differentiable = eqx.filter_custom_jvp(lambda arrays: batchable(arrays))
    differentiable.def_jvp(lambda primals, tangents: eqx.filter_jvp(plain, primals, tangents))
    return differentiable(arrays)


def in_chunks(function: Callable[..., Result], *arguments: Any, workspace: int = 0) -> Result:
    """Call `function(*arguments)`. Under `vmap`, run the batch a few members at a time.

    A chunk is small enough to stay in the processor's cache while its loops run, and its loops end
    as soon as its own members are done. The results must be arrays. `workspace` is the size of the
    largest array that a member may make along the way, which limits a chunk's memory.
    """
    program = eqx.filter_closure_convert(lambda: function(*arguments))

    def rule(size: Any, axes: Any, program: Any) -> Any:
        width = _chunk_width(size, axes[0], program, workspace)
        # A further vmap treats this whole batch as one of its members.
        return in_chunks(_map_chunks, program, axes[0], size, width, workspace=width * workspace)

    return with_batch_rule(lambda program: program(), rule, program)


def _chunk_width(size: Any, axes: Any, program: Any, workspace: int) -> Any:
    """Choose how many members run at once."""
    own, shared = (jax.tree.leaves(part) for part in _split(program, axes))
    shared = [x for x in shared if eqx.is_array(x)]
    meshes = [jax.typeof(x).sharding.mesh for x in own]
    if any(mesh.size > 1 and not mesh.are_all_axes_manual for mesh in meshes):
        return size  # a chunk of a batch that is spread over devices would have to be gathered
    sizes = [x.size // max(size, 1) for x in own] if isinstance(size, int) else [size]
    sizes += [1, *(x.size for x in jax.tree.leaves(program.out_struct))]
    if not size or any(map(jax.export.is_symbolic_dim, [workspace, *sizes])):
        return size
    if device.is_accelerator():
        widest = _ON_ACCELERATOR // max(workspace, *sizes)
    elif any(x.size > 4 * max(sizes) for x in shared):
        # Members that share a large matrix gain more from one product with it than from the cache.
        widest = min(_WIDEST_ON_CPU, _WITH_SHARED // max(sizes), _ON_CPU // max(workspace, 1))
    elif max(sizes) >= _IN_CACHE and workspace < max(sizes):
        # XLA shares the products of a few large members among the cores, but not those of one.
        widest = min(_FEW, _IN_SHARED_CACHE // max(sizes))
    elif max(sizes) >= _ALONE:
        widest = 1
    else:
        widest = min(_WIDEST_ON_CPU, _IN_CACHE // max(sizes), _ON_CPU // max(workspace, 1))
    chunks = -(-size // max(widest, 1))
    return -(-size // chunks)


def _split(tree: Any, axes: Any) -> tuple[Any, Any]:
    """Separate the leaves that have a batch axis from those that all members share."""
    is_mapped = jax.tree.map(lambda _, axis: axis is not None, tree, axes)
    return eqx.partition(tree, is_mapped)


def _map_chunks(program: Any, axes: Any, size: Any, width: Any) -> Any:
    own, shared = _split(program, axes)

    def run(own: Any) -> Any:
        return eqx.combine(own, shared)()

    if width == size:
        return jax.vmap(run)(own)
    packing = Packing(program.out_struct)

    def fill(chunk: Array, results: list[Array]) -> list[Array]:
        first = jnp.minimum(chunk * width, size - width)  # the last chunk may repeat some members
        rows = functools.partial(jax.lax.dynamic_slice_in_dim, allow_negative_indices=False)
        members = jax.tree.map(lambda x: rows(x, first, width), own)
        if width == 1:
            found = jax.tree.map(lambda x: x[None], run(jax.tree.map(lambda x: x[0], members)))
        else:
            found = jax.vmap(run)(members)
        return [
            jax.lax.dynamic_update_slice_in_dim(old, new, first, 1, allow_negative_indices=False)
            for old, new in zip(results, packing.pack(found), strict=True)
        ]

    blank = jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), program.out_struct)
    results = mark_varying(packing.pack(blank), varying_axes(program))
    return packing.unpack(jax.lax.fori_loop(0, -(-size // width), fill, results))


@jax.custom_batching.custom_vmap
def anywhere(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Return the flag, or under `vmap` whether it is true for any member.

    `vmap` runs both branches of a `lax.cond` whose condition differs between members. With this
    as its condition, a branch that no member needs is skipped.
    """
    return flag


anywhere.def_vmap(lambda size, mapped, flags: (anywhere(flags.any()), False))


@jax.custom_batching.custom_vmap
def is_in_batch(flag: Array) -> Array:
    """Return whether some `vmap` gives each member its own value of this flag."""
    return jnp.zeros_like(flag)


is_in_batch.def_vmap(lambda size, mapped, flag: (jnp.ones_like(flag), True))


def only_if(flag: Array, compute: Callable[[], Carry], *, otherwise: Carry) -> Carry:
    """Return `compute()` if the flag is true. A batch skips it if no member's flag is true."""
    return jax.lax.cond(
        anywhere(flag), lambda: select(flag, compute(), otherwise), lambda: otherwise
    )


def times_to_run(flag: Array) -> Any:
    """Return how often to do light work that the flag asks for: 0 if no member does, and else 1.

    On an accelerator it is the Python number 1, since the test would cost more than the work.
    """
    return 1 if device.is_accelerator() else anywhere(flag).astype(jnp.int32)


def repeat_while(
    unfinished: Callable[[Carry], Array],
    advance: Callable[[Carry], Carry],
    carry: Carry,
    *,
    is_long: bool = False,
) -> Carry:
    """Return what `lax.while_loop` returns, with fewer kernels to compile and to launch.

    Under `vmap`, only the test and the body are batched. The loop runs until all members have
    finished, and a member that has finished keeps its carry. An accelerator takes several steps
    between two tests, unless a step `is_long`.
    """
    axes = varying_axes(carry)
    carry = mark_varying(jax.tree.map(jnp.asarray, carry), axes)
    test = eqx.filter_closure_convert(lambda x: unfinished(x), carry)
    body = eqx.filter_closure_convert(lambda x: mark_varying(advance(x), axes), carry)
    if more := varying_axes((test, body)) - axes:
        return repeat_while(unfinished, advance, mark_varying(carry, more), is_long=is_long)
    steps = 1 if is_long else device.sized(1, _STEPS_A_TEST)
    return with_batch_rule(_repeat_one, _repeat_batch, test, body, carry, steps)


def _repeat_one(test: Callable, body: Callable, carry: Any, steps: int) -> Any:
    if steps > 1:
        body = functools.partial(_unless_finished, test, body)
    return _repeat(test, body, carry, steps)


def _repeat_batch(size: Any, axes: Any, test: Any, body: Any, carry: Any, steps: int) -> Any:
    carry = jax.vmap(lambda x: x, (axes[2],), axis_size=size)(carry)
    tests = eqx.filter_vmap(lambda test, x: test(x), in_axes=(axes[0], 0))
    bodies = eqx.filter_vmap(_unless_finished, in_axes=(*axes[:2], 0))
    return _repeat(lambda x: tests(test, x).any(), lambda x: bodies(test, body, x), carry, steps)


def _unless_finished(test: Callable, body: Callable, carry: Any) -> Any:
    return select(test(carry), body(carry), carry)


def _repeat(test: Callable, body: Callable, carry: Any, steps: int) -> Any:
    packing = Packing(carry)

    def step(stacks: list[Array]) -> list[Array]:
        return packing.pack(body(packing.unpack(stacks)))

    def several(stacks: list[Array]) -> list[Array]:
        return jax.lax.fori_loop(0, steps, lambda _, x: step(x), stacks)

    advance = several if steps > 1 else step
    stacks = jax.lax.while_loop(lambda x: test(packing.unpack(x)), advance, packing.pack(carry))
    return packing.unpack(stacks)
