"""Helpers for devices: the block sizes that suit them, and arrays that are sharded over them."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

Function = TypeVar("Function", bound=Callable)


def default_device() -> Any:
    """Return the device on which JAX puts new work, which `jax.default_device` can change."""
    chosen = jax.default_device.value  # This is a device, a platform name or None.
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def local_devices() -> list:
    """Return this host's devices on the platform of the default device."""
    return jax.local_devices(backend=default_device().platform)


def can_call_back() -> bool:
    """Return whether compiled code can call Python, which needs a CPU device even with a GPU.

    JAX has no CPU device if JAX_PLATFORMS names only other platforms, as in JAX_PLATFORMS=cuda.
    """
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError:
        return False
    return True


def is_accelerator() -> bool:
    """Return whether the default device is a GPU or another accelerator.

    On an accelerator each iteration of a loop costs a kernel launch, so work should be done in a
    few large blocks. On a CPU the blocks should be small enough to stay in the cache.
    """
    return default_device().platform != "cpu"


def sized(on_cpu: int, on_accelerator: int) -> int:
    """Return whichever of the two sizes applies to the default device."""
    return on_accelerator if is_accelerator() else on_cpu


def is_sharded(value: Any) -> bool:
    """Return whether the value is a concrete array that is split over several devices."""
    known = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return known and not value.is_fully_replicated


def explicit_mesh(tree: Any) -> Any:
    """Return the mesh of the first traced leaf whose mesh has explicit axes, or None."""
    traced = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer)]
    meshes = [jax.typeof(x).sharding.mesh for x in traced]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def varying_axes(tree: Any) -> frozenset:
    """Return the axes of a surrounding `shard_map` along which any leaf differs between devices."""
    traced = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer)]
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in traced))


def mark_varying(tree: Any, axes: frozenset) -> Any:
    """Mark every leaf as varying along these axes, as `shard_map` requires of a loop's carry."""

    def mark(x: Any) -> Any:
        missing = tuple(axes - varying_axes(x))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, tree)


def on_any_mesh(function: Function) -> Function:
    """Wrap a traced function so that it accepts arrays on explicit mesh axes.

    Explicit axes are the default of `jax.make_mesh`. With them, each product and loop would have to
    state how its result is sharded, so the function runs with automatic axes instead.

    Inside `shard_map`, all the arguments are marked as varying if any of them varies. Otherwise a
    gradient with respect to a replicated argument would be summed over the devices.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        arrays, static = eqx.partition(arguments, eqx.is_array)
        arrays = mark_varying(arrays, varying_axes(arrays))
        mesh = explicit_mesh(arrays)
        if mesh is None:
            return function(*eqx.combine(arrays, static))
        rest = []

        def on_arrays(arrays: Any) -> Any:
            result, others = eqx.partition(function(*eqx.combine(arrays, static)), eqx.is_array)
            rest.append(others)
            return result

        with jax.sharding.use_abstract_mesh(mesh):
            result = jax.sharding.auto_axes(on_arrays, out_sharding=PartitionSpec())(arrays)
        return eqx.combine(result, rest[0])

    return cast(Function, call)


def on_each_device(function: Function) -> Function:
    """Wrap a function so that, under `shard_map`, all its arrays count as varying if any does.

    A loop can then start from a replicated array and combine it with a varying array. Also, a
    gradient with respect to a replicated array stays on its device instead of being summed over all
    the devices.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        arrays, static = eqx.partition(arguments, eqx.is_array)
        return function(*eqx.combine(mark_varying(arrays, varying_axes(arrays)), static))

    return cast(Function, call)


def on_automatic_axes(function: Function) -> Function:
    """Wrap an eager function so that it accepts arrays on explicit mesh axes.

    The arrays stay on their devices, and their mesh axes become automatic.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if not jax.sharding.get_abstract_mesh().empty:
                with contextlib.suppress(ValueError):  # Under `jit`, the mesh cannot be unset.
                    stack.enter_context(jax.set_mesh(None))
            named = {name: _automatic(value) for name, value in options.items()}
            return function(*map(_automatic, arguments), **named)

    return cast(Function, call)


def _automatic(value: Any) -> Any:
    if isinstance(value, eqx.Module):
        return jax.tree.map(_automatic, value)
    known = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    if not known or not jax.typeof(value).sharding.mesh.explicit_axes:
        return value
    old = value.sharding.mesh
    mesh = Mesh(old.devices, old.axis_names, (AxisType.Auto,) * len(old.axis_names))
    return jax.device_put(value, NamedSharding(mesh, value.sharding.spec))
