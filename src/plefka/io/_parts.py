"""Conversion of a model's units and operator to and from JSON and named arrays.

The dataclass fields of these classes define the saved format.
"""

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
    """Return a JSON description of `part`, and add its arrays to `arrays`.

    In the description, null stands for an array.
    """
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
    """Rebuild a part from the description and the arrays that `describe` produced."""
    if described is None:
        array = arrays[name]
        return cast(array, float_dtype(array) if array.dtype.kind == "f" else array.dtype)
    if isinstance(described, list):
        return tuple(rebuild(item, f"{name}.{k}", arrays) for k, item in enumerate(described))
    if not isinstance(described, dict):
        return described
    if (kind := _KINDS.get(described["kind"])) is None:
        raise ValueError(
            f"The file holds units or an operator of the class {described['kind']!r}, which needs "
            "a newer version of plefka. Upgrade plefka."
        )
    values = (rebuild(described[x], f"{name}.{x}", arrays) for x in _saved_fields(kind))
    return unchecked(kind, *values)


def _saved_fields(part: Any) -> list[str]:
    """Return the names of a part's fields, except the private ones, which are only caches."""
    return [field.name for field in dataclasses.fields(part) if not field.name.startswith("_")]


def not_built_in(part: Any) -> ValueError:
    """Return the error for a user-defined class, which cannot be saved."""
    return ValueError(
        f"{type(part).__name__} is a user-defined class, which cannot be saved because a model "
        "file holds no code. Save its arrays with equinox.tree_serialise_leaves instead."
    )
