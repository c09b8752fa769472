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
    """The results of `sweep`, as NumPy arrays with an axis for each parameter and then for seeds.

    Attributes:
        axes: The name and the values of each of those axes, in order. The last is `seed`.
        values: What the function returns, with each array of shape `(*axes, *its own shape)`. A
            part whose shape or type varies with a static parameter is an array of objects, of
            shape `axes`. `jax.tree.map(lambda x: x[i, seed], values)` is one experiment's result.
        diverged: Of shape `axes`: whether a result holds NaN or infinity, or a false `converged`.
        seconds: The wall time during which this call was running experiments. Time spent only on
            compiling or saving is not counted.
    """

    axes: dict[str, Any]
    values: PyTree
    diverged: Bool[np.ndarray, "*axes"]
    seconds: float

    def to_pandas(self) -> Any:
        """A `DataFrame` with a row for each experiment.

        Its columns are the parameters, `seed`, each part of the result by its dotted name, and
        `diverged`. A part that is no scalar has an array in each cell. A parameter shows as its
        text if it is an object, and as its position on the axis if the text would not identify it.
        A float shows with the fewest digits that give the same number in its own dtype. A part
        named `status` that holds `Status` codes shows their names, such as "out_of_steps".
        """
        labels = {name: _labels(values) for name, values in self.axes.items()}
        return to_frame(labels, self.values, {"diverged": self.diverged})

    def __repr__(self) -> str:
        axes = ", ".join(f"{name}: {len(values)}" for name, values in self.axes.items())
        return f"<Sweep ({axes}), {self.diverged.sum():,} of {self.diverged.size:,} diverged>"


def assemble(blocks: list[Block], seconds: float) -> Sweep:
    """Join the blocks' results."""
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
    """Return `plain(value)`, but a float32 0.6 as 0.6 and not as 0.6000000238418579."""
    number = plain(value)
    if not isinstance(number, float | complex) or not eqx.is_array(value):
        return number
    with np.errstate(over="ignore"):  # a number may round up to beyond the dtype's range
        for digits in range(1, 17):
            rounded = type(number)(f"{number:.{digits}g}")
            if np.asarray(rounded, value.dtype).item() == number:
                return rounded
    return number
