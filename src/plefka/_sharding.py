"""Arrays that are split over devices. The compiler then splits the work in the same way."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

Function = TypeVar("Function", bound=Callable)


def is_sharded(value: Any) -> bool:
    """Whether this is a concrete array of which no device holds the whole."""
    known = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return known and not value.is_fully_replicated


def explicit_mesh(tree: Any) -> Any:
    """The mesh with explicit axes that some traced leaf is on, or None."""
    traced = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer)]
    meshes = [jax.typeof(x).sharding.mesh for x in traced]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def on_any_mesh(function: Function) -> Function:
    """Let a traced function take arrays on explicit mesh axes, the default of `jax.make_mesh`.

    With those, each product and loop would have to state how its result is split.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        arrays, static = eqx.partition(arguments, eqx.is_array)
        mesh = explicit_mesh(arrays)
        if mesh is None:
            return function(*arguments)
        rest = []

        def on_arrays(arrays: Any) -> Any:
            result, others = eqx.partition(function(*eqx.combine(arrays, static)), eqx.is_array)
            rest.append(others)
            return result

        with jax.sharding.use_abstract_mesh(mesh):
            result = jax.sharding.auto_axes(on_arrays, out_sharding=PartitionSpec())(arrays)
        return eqx.combine(result, rest[0])

    return cast(Function, call)


def with_automatic_axes(array: Any) -> Any:
    """A concrete sharded array, unmoved, on a mesh that leaves the splitting to the compiler."""
    if not isinstance(array.sharding, NamedSharding):
        return array
    old: Any = array.sharding.mesh
    mesh = Mesh(old.devices, old.axis_names, (AxisType.Auto,) * len(old.axis_names))
    return jax.device_put(array, NamedSharding(mesh, array.sharding.spec))
