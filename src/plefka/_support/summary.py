"""Short descriptions, for objects that may be concrete, traced, batched or only tree-shaped."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .arrays import concrete


def summary(describe: Callable[[Any], str]) -> Callable[[Any], str]:
    """A `__repr__` from a description. A tree that holds no numbers prints as its fields."""

    @functools.wraps(describe)
    def show(self: Any) -> str:
        leaves = jax.tree.leaves(self)
        if leaves and all(eqx.is_array(x) and concrete(x) is not None for x in leaves):
            try:
                return f"<{type(self).__name__}: {describe(self)}>"
            except (AttributeError, IndexError, TypeError, ValueError):
                pass  # such as a gradient that lacks some fields
        return eqx.tree_pformat(self)

    return show


def batch_of(shape: tuple[int, ...]) -> str:
    """The start of a description of a batch, or nothing for one object."""
    return f"batch of {' × '.join(map(str, shape))}, " if shape else ""


def span(values: Any) -> str:
    """One number, or the range of several."""
    array = np.asarray(values)
    if array.size == 0:
        return "none"
    known = array[~np.isnan(array)]
    ends = dict.fromkeys(f"{x:.6g}" if array.size == 1 else f"{x:.3g}" for x in _ends(known))
    return " and ".join(filter(None, [" to ".join(ends), "NaN" if known.size < array.size else ""]))


def _ends(values: np.ndarray) -> tuple:
    return (values.min(), values.max()) if values.size else ()
