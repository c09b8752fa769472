"""A model's units and operator as JSON and named arrays. Their fields are the format."""

import dataclasses
from typing import Any

import equinox as eqx

from .. import operators, units
from .._support.arrays import cast, float_dtype, unchecked
from ..units._self_coupled import SelfCoupled

_KINDS = {
    name: kind
    for home, base in [(units, units.AbstractUnits), (operators, operators.AbstractOperator)]
    for name in home.__all__
    if issubclass(kind := getattr(home, name), base)
} | {"SelfCoupled": SelfCoupled}


def describe(part: Any, name: str, arrays: dict[str, Any]) -> Any:
    """The part as JSON, in which null stands for an array. Those go into `arrays`."""
    if eqx.is_array(part):
        arrays[name] = part
        return None
    if isinstance(part, tuple):
        return [describe(item, f"{name}.{k}", arrays) for k, item in enumerate(part)]
    if not isinstance(part, eqx.Module):
        return part
    if _KINDS.get(type(part).__name__) is not type(part):
        raise not_built_in(part)
    described = {x: describe(getattr(part, x), f"{name}.{x}", arrays) for x in _saved_fields(part)}
    return {"kind": type(part).__name__, **described}


def rebuild(described: Any, name: str, arrays: dict[str, Any]) -> Any:
    """The inverse of `describe`."""
    if described is None:
        array = arrays[name]
        return cast(array, float_dtype(array) if array.dtype.kind == "f" else array.dtype)
    if isinstance(described, list):
        return tuple(rebuild(item, f"{name}.{k}", arrays) for k, item in enumerate(described))
    if not isinstance(described, dict):
        return described
    if (kind := _KINDS.get(described["kind"])) is None:
        raise ValueError(
            f"It holds a part of the newer kind {described['kind']!r}. Upgrade plefka."
        )
    values = (rebuild(described[x], f"{name}.{x}", arrays) for x in _saved_fields(kind))
    return unchecked(kind, *values)


def _saved_fields(part: Any) -> list[str]:
    """Return the names of a part's fields, without those that only cache something."""
    return [field.name for field in dataclasses.fields(part) if not field.name.startswith("_")]


def not_built_in(part: Any) -> ValueError:
    """The error for a class whose code a file cannot hold."""
    return ValueError(
        f"{type(part).__name__} is your own class, and a model file holds no code. Save its "
        "arrays with equinox.tree_serialise_leaves."
    )
