"""Helpers for the short `repr` of results, which may be concrete, traced or batched."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .arrays import concrete


def summary(describe: Callable[[Any], str]) -> Callable[[Any], str]:
    """Turn a method that describes a pytree's values into the pytree's `__repr__`.

    If the arrays are traced, sharded or missing, the `repr` lists the pytree's fields instead.
    Leaves that are not arrays, such as a Python float or a function in a user-defined class, do not
    affect that choice.
    """

    @functools.wraps(describe)
    def show(self: Any) -> str:
        arrays = [leaf for leaf in jax.tree.leaves(self) if eqx.is_array(leaf)]
        if arrays and all(concrete(array) is not None for array in arrays):
            try:
                return f"<{type(self).__name__}: {describe(self)}>"
            except (AttributeError, IndexError, TypeError, ValueError):
                pass  # This happens, for example, for a gradient that lacks some fields.
        return eqx.tree_pformat(self)

    return show


def batch_of(shape: tuple[int, ...]) -> str:
    """Return a prefix such as "batch of 3 × 4, ", or an empty string if the shape is empty."""
    return f"batch of {' × '.join(map(str, shape))}, " if shape else ""


def span(values: Any) -> str:
    """Format one number, or the range of several numbers as "lowest to highest"."""
    array = np.asarray(values)
    if array.dtype == object:  # A sweep stores arrays of different sizes as objects.
        array = np.concatenate([np.ravel(part) for part in array.flat])
    if array.size == 0:
        return "none"
    known = array[~np.isnan(array)]
    style = "d" if array.dtype.kind in "iu" else ".6g" if array.size == 1 else ".3g"
    ends = dict.fromkeys(format(x, style) for x in _ends(known))
    return " and ".join(filter(None, [" to ".join(ends), "NaN" if known.size < array.size else ""]))


def indented(lines: Iterable[str]) -> str:
    """Return notes or warnings as indented lines, to follow a description."""
    return "".join(f"\n  {line}" for line in lines)


def _ends(values: np.ndarray) -> tuple:
    return (values.min(), values.max()) if values.size else ()
