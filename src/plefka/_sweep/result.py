"""The result of `sweep`."""

from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, PyTree

from ..io._frames import to_frame
from .block import Block
from .grid import plain


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """The result of `sweep`: NumPy arrays with an axis for each parameter and one for the seeds.

    Attributes:
        axes: A dictionary with the name and the values of each axis, in order. The last axis is
            `seed`.
        values: The results, in the pytree structure that the function passed to `sweep` returns.
            Each array has the sweep's axes first, followed by the array's original axes. A part
            whose shape or type varies with a static parameter is an object array with only the
            sweep's axes. With one parameter, `jax.tree.map(lambda x: x[i, seed], values)` selects
            the result of one experiment.
        diverged: A boolean array with one entry per experiment. It is true if the result contains
            NaN or infinity, or has a `converged` flag that is false.
        seconds: The wall-clock time that this call spent running experiments. Time spent only on
            compiling or saving is not counted.
    """

    axes: dict[str, Any]
    values: PyTree
    diverged: Bool[np.ndarray, "*axes"]
    seconds: float

    def to_pandas(self) -> Any:
        """Return a pandas `DataFrame` with one row per experiment.

        The columns are the parameters, `seed`, each part of the result under its dotted name, and
        `diverged`. A part that is not a scalar has an array in each cell. A part named `status`
        that contains `Status` codes is shown by their names, such as "out_of_steps".

        A parameter value that is an object, such as a free energy, is shown as text. If the text
        would not identify the value, its position on the axis is shown instead. A float parameter
        is rounded to the fewest digits that identify it in its dtype, so a float32 0.6 is shown as
        0.6.
        """
        labels = {name: _labels(values) for name, values in self.axes.items()}
        return to_frame(labels, self.values, {"diverged": self.diverged})

    def __repr__(self) -> str:
        axes = ", ".join(f"{name}: {len(values)}" for name, values in self.axes.items())
        return f"<Sweep ({axes}), {self.diverged.sum():,} of {self.diverged.size:,} diverged>"


def assemble(blocks: list[Block], seconds: float) -> Sweep:
    """Join the results of the blocks into a `Sweep`."""
    grid = blocks[0].grid

    def join(*trees: Any) -> Any:
        if all(isinstance(x, np.ndarray) and x.shape[1:] == trees[0].shape[1:] for x in trees):
            return place(trees)
        children, structures = zip(*map(eqx.tree_flatten_one_level, trees), strict=True)
        if all(x == structures[0] for x in structures) and not isinstance(trees[0], np.ndarray):
            return jax.tree.unflatten(structures[0], map(join, *children))
        return place([_as_objects(x, len(b.indices)) for x, b in zip(trees, blocks, strict=True)])

    def place(arrays: Any) -> np.ndarray:
        joined, shape = arrays[0], arrays[0].shape[1:]
        if len(blocks) > 1:
            joined = np.empty((grid.size, *shape), np.result_type(*{x.dtype for x in arrays}))
            for block, array in zip(blocks, arrays, strict=True):
                joined[block.indices] = array
        return joined.reshape(*grid.shape, *shape)

    diverged = place([block.arrays["diverged"] for block in blocks])
    return Sweep(grid.axes, join(*(block.tree() for block in blocks)), diverged, seconds)


def _as_objects(tree: Any, count: int) -> np.ndarray:
    leaves, structure = jax.tree.flatten(tree)
    rows = (jax.tree.unflatten(structure, [x[i] for x in leaves]) for i in range(count))
    return np.fromiter(rows, object, count)


def _labels(values: Any) -> list:
    values = [_shortest(value) for value in values]
    if all(isinstance(x, int | float | complex | str | None) for x in values):
        return values
    if not any(map(eqx.is_array, jax.tree.leaves(values))):
        texts = [getattr(x, "__name__", str(x)) for x in values]
        if len(set(texts)) == len(texts) and not any(" at 0x" in text for text in texts):
            return texts
    return list(range(len(values)))


def _shortest(value: Any) -> Any:
    """Return `plain(value)`, but convert a float32 0.6 to 0.6, not to 0.6000000238418579."""
    number = plain(value)
    if not isinstance(number, float | complex) or not eqx.is_array(value):
        return number
    with np.errstate(over="ignore"):  # Rounding may take a number beyond the dtype's range.
        for digits in range(1, 17):
            rounded = type(number)(f"{number:.{digits}g}")
            if np.asarray(rounded, value.dtype).item() == number:
                return rounded
    return number
