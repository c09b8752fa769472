"""The axes of a sweep, and the division of its parameters into traced and static ones."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._support.arrays import is_concrete
from .._support.checks import check_count
from .._support.memory import check_memory

_MAX_EXPERIMENTS = 2**31 - 1  # The indices are int32.


@dataclass(frozen=True)
class ExperimentGrid:
    """The grid of a sweep's experiments.

    An experiment's index is its position, in C order, in an array with these axes.

    Attributes:
        axes: The values of each parameter, followed by the values of `seed`.
        tables: For each traced parameter, its values stacked along a first axis.
    """

    axes: dict[str, Any]
    tables: dict[str, Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def blocks(self) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
        """Yield each combination of the static parameters, and the indices of its experiments."""
        static = [name for name in self.axes if name not in (*self.tables, "seed")]
        indices = np.arange(self.size, dtype=np.int32).reshape(self.shape)
        for positions in itertools.product(*(range(len(self.axes[name])) for name in static)):
            at = dict(zip(static, positions, strict=True))
            block = indices[tuple(at.get(name, slice(None)) for name in self.axes)]
            yield {name: _from_numpy(self.axes[name][i]) for name, i in at.items()}, block.ravel()


def as_grid(grid: Mapping[str, Any] | None, seeds: int, static: Collection[str]) -> ExperimentGrid:
    """Check the user's grid, and stack the values of the parameters that can be traced."""
    grid, static = {} if grid is None else grid, [static] if isinstance(static, str) else static
    if not isinstance(grid, Mapping) or not all(isinstance(name, str) for name in grid):
        raise ValueError(
            "grid must map the names of parameters to their values, "
            "such as {'temperature': [0.5, 1.0]}."
        )
    if "seed" in grid:
        raise ValueError(
            "grid has a parameter 'seed', but that name is reserved. Pass n_seeds=count instead."
        )
    if unknown := [name for name in static if name not in grid]:
        raise ValueError(
            f"static names {unknown}, but the grid has only the parameters {list(grid)}."
        )
    size = check_count(seeds, "n_seeds") * math.prod(itertools.starmap(_length, grid.items()))
    if size > _MAX_EXPERIMENTS:
        raise ValueError(
            f"The sweep has {size:,} experiments, but the limit is {_MAX_EXPERIMENTS:,}. "
            "Use fewer seeds or values."
        )
    check_memory(32 * size, f"Indexing {size:,} experiments", "Use fewer seeds or values.")
    axes, tables = {}, {}
    for name, values in grid.items():
        if not is_concrete(values):
            raise ValueError(f"grid[{name!r}] is traced. Call sweep outside jit, vmap and grad.")
        values = np.asarray(values) if hasattr(values, "__array__") else list(values)
        axes[name] = values
        if name not in static and (table := _stacked(values)) is not None:
            tables[name] = table
    return ExperimentGrid(axes | {"seed": range(seeds)}, tables)


def plain(value: Any) -> Any:
    """Convert a NumPy or JAX scalar to a Python scalar, and return any other value unchanged."""
    is_number = eqx.is_array(value) and _is_numeric(value) and not value.ndim
    return value.item() if is_number else _from_numpy(value)


def _from_numpy(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _length(name: str, values: Any) -> int:
    listed = isinstance(values, Sequence) or getattr(values, "ndim", 0) > 0
    if not listed or isinstance(values, str | bytes) or len(values) == 0:
        order = " A set cannot be used, as it has no order." if isinstance(values, Set) else ""
        raise ValueError(
            f"grid[{name!r}] is {values!r}. Pass a list or an array with at least one value.{order}"
        )
    if isinstance(values, jax.Array) and not _is_numeric(values):
        raise ValueError(f"grid[{name!r}] contains random keys. Pass n_seeds=count instead.")
    return len(values)


def _is_numeric(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, np.number) or array.dtype == bool


def _stacked(values: Any) -> Any:
    """Stack the values into one pytree, or return None if they cannot be traced together."""
    if isinstance(values, np.ndarray):
        return values if _is_numeric(values) else None
    if all(isinstance(x, int | float | np.number) for x in values):
        whole = all(isinstance(x, int | np.integer) for x in values)
        # Integers stay static, because they often determine a shape.
        return None if whole else np.array(values)

    def layout(value: Any) -> Any:
        return jax.tree.structure(value), [np.shape(leaf) for leaf in jax.tree.leaves(value)]

    leaves = jax.tree.leaves(values)
    real = leaves and all(isinstance(x, float) or eqx.is_inexact_array(x) for x in leaves)
    if not real or any(layout(value) != layout(values[0]) for value in values):
        return None
    return jax.tree.map(lambda *leaves: np.stack(leaves), *values)
