"""Calls, loops and branches with custom rules for `jax.vmap`.

A *member* is one element of a `vmap` batch, and a *chunk* is a group of members that run together.
"""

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

# These are limits on the size of a chunk's largest array, summed over all the chunk's members.
_IN_CACHE, _WITH_SHARED, _ON_CPU, _ON_ACCELERATOR = 2**16, 2**22, 2**24, 2**26
# A chunk has at most this many members on a CPU, so that a slow member delays few others.
_WIDEST_ON_CPU = 128
# A chunk of large members has at most `_FEW` members, and `_IN_SHARED_CACHE` entries in all.
_FEW, _IN_SHARED_CACHE = 4, 2**20
# A member with this many entries gains little from batching, and compiles faster alone.
_ALONE = 2**13
# On an accelerator, each test of a loop is a round trip to the host, so tests are made rarer.
_STEPS_PER_TEST = 4


def with_batch_rule(function: Callable, rule: Callable, *arguments: Any) -> Any:
    """Call `function(*arguments)`, but under `vmap` call `rule(size, axes, *arguments)`.

    `axes` has the structure of the arguments. It contains 0 where the first axis of an array is the
    batch, and None where all members share the array. The rule's results have the batch first.
    Neither function may close over traced values. A call that is differentiated is batched by plain
    `vmap`, because JAX has no reverse mode for a custom batching rule.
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
    """Call `function(*arguments)`, but under `vmap` run the batch a few members at a time.

    A chunk is small enough to stay in the processor's cache while its loops run, and its loops end
    without waiting for the members of other chunks. The results must be arrays. `workspace` is the
    size of the largest temporary array that one member needs, and is used to limit a chunk's
    memory.
    """
    program = eqx.filter_closure_convert(lambda: function(*arguments))

    def rule(size: Any, axes: Any, program: Any) -> Any:
        width = _chunk_width(size, axes[0], program, workspace)
        # An outer `vmap` treats this whole batch as one of its members.
        return in_chunks(_map_chunks, program, axes[0], size, width, workspace=width * workspace)

    return with_batch_rule(lambda program: program(), rule, program)


def _chunk_width(size: Any, axes: Any, program: Any, workspace: int) -> Any:
    """Choose how many members run at once."""
    mapped, shared = (jax.tree.leaves(part) for part in _split(program, axes))
    shared = [x for x in shared if eqx.is_array(x)]
    meshes = [jax.typeof(x).sharding.mesh for x in mapped]
    if any(mesh.size > 1 and not mesh.are_all_axes_manual for mesh in meshes):
        # A sharded batch is not split, because each chunk would have to be gathered from the
        # devices.
        return size
    sizes = [x.size // max(size, 1) for x in mapped] if isinstance(size, int) else [size]
    sizes += [1, *(x.size for x in jax.tree.leaves(program.out_struct))]
    if not size or any(map(jax.export.is_symbolic_dim, [workspace, *sizes])):
        return size
    if device.is_accelerator():
        widest = _ON_ACCELERATOR // max(workspace, *sizes)
    elif any(x.size > 4 * max(sizes) for x in shared):
        # Members that share a large matrix gain more from one product with it than from the cache.
        widest = min(_WIDEST_ON_CPU, _WITH_SHARED // max(sizes), _ON_CPU // max(workspace, 1))
    elif max(sizes) >= _IN_CACHE and workspace < max(sizes):
        # XLA spreads the products of a few large members over the cores, but it does not do so for
        # a single member.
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
    mapped, shared = _split(program, axes)

    def run(mapped: Any) -> Any:
        return eqx.combine(mapped, shared)()

    if width == size:
        return jax.vmap(run)(mapped)
    packing = Packing(program.out_struct)

    def fill(chunk: Array, results: list[Array]) -> list[Array]:
        # The last chunk may repeat some members, so that all chunks have the same width.
        first = jnp.minimum(chunk * width, size - width)
        rows = functools.partial(jax.lax.dynamic_slice_in_dim, allow_negative_indices=False)
        members = jax.tree.map(lambda x: rows(x, first, width), mapped)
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

    `vmap` runs both branches of a `lax.cond` whose condition differs between members. If the
    condition is `anywhere(flag)`, a branch that no member needs is skipped.
    """
    return flag


anywhere.def_vmap(lambda size, mapped, flags: (anywhere(flags.any()), False))


@jax.custom_batching.custom_vmap
def is_in_batch(flag: Array) -> Array:
    """Return whether this flag is batched by a surrounding `vmap`."""
    return jnp.zeros_like(flag)


is_in_batch.def_vmap(lambda size, mapped, flag: (jnp.ones_like(flag), True))


def only_if(flag: Array, compute: Callable[[], Carry], *, otherwise: Carry) -> Carry:
    """Return `compute()` if the flag is true, and `otherwise` if it is false.

    Under `vmap`, the computation is skipped if the flag is false for every member.
    """
    return jax.lax.cond(
        anywhere(flag), lambda: select(flag, compute(), otherwise), lambda: otherwise
    )


def times_to_run(flag: Array) -> Any:
    """Return 1 if the flag is true for any member and 0 if not, as a loop count for cheap work.

    On an accelerator the result is always the Python number 1, because testing the flag would cost
    more than the work.
    """
    return 1 if device.is_accelerator() else anywhere(flag).astype(jnp.int32)


def repeat_while(
    unfinished: Callable[[Carry], Array],
    advance: Callable[[Carry], Carry],
    carry: Carry,
    *,
    is_long: bool = False,
) -> Carry:
    """Run a loop like `lax.while_loop`, but with fewer kernels to compile and launch.

    Under `vmap`, only the test and the body are batched. The loop runs until all members have
    finished, and a member that has finished keeps its carry. On an accelerator the loop takes
    several steps between tests, unless `is_long` says that each step is expensive.
    """
    axes = varying_axes(carry)
    carry = mark_varying(jax.tree.map(jnp.asarray, carry), axes)
    test = eqx.filter_closure_convert(lambda x: unfinished(x), carry)
    body = eqx.filter_closure_convert(lambda x: mark_varying(advance(x), axes), carry)
    if more := varying_axes((test, body)) - axes:
        return repeat_while(unfinished, advance, mark_varying(carry, more), is_long=is_long)
    steps = 1 if is_long else device.sized(1, _STEPS_PER_TEST)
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
