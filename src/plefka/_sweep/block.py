"""Blocks of experiments that have the same static parameters, and so share compiled code."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Key, PRNGKeyArray

from .._fixed_point.driver import History
from .._infer.minima import Minima
from .._models.model import AbstractModel
from .._support.arrays import is_concrete
from .._support.checks import is_key
from .._support.trees import is_private, named_leaves, named_nodes
from .grid import ExperimentGrid

# A constant of at least this many bytes is passed as an argument, so XLA does not copy or fold it.
_LARGE = 2**16


class Block:
    """One trace of the user's function, and the results of its experiments so far.

    Attributes:
        indices: The indices of the block's experiments, in increasing order.
        jaxpr: The traced function, from a key and the traced parameters to the arrays in `layout`.
        layout: The shape and dtype of each array in one result, including the flag `diverged`.
        internal: The name prefixes of the arrays that are fields of plefka's classes. A later
            release may change those fields.
        arrays: The arrays in `layout`, each with one row per experiment. `allocate` creates them.
        done: A flag for each row, which is true once that row is filled in. `allocate` creates
            them.
    """

    def __init__(
        self,
        function: Callable,
        grid: ExperimentGrid,
        keys: Key[Array, " seeds"],
        static: dict[str, Any],
        indices: np.ndarray,
    ) -> None:
        self.grid, self._keys, self.indices = grid, keys, indices

        def flat(key: PRNGKeyArray, traced: dict[str, Any]) -> dict[str, Array]:
            return self._flatten(function(key, **traced, **static))

        key = jax.ShapeDtypeStruct((), keys.dtype)
        first = jax.tree.map(lambda table: table[0], grid.tables)
        remedy = (
            f"sweep traces the key and the parameters {list(grid.tables)}. If a parameter must be "
            "a Python value, list its name in static=[...]."
        )
        try:
            self.jaxpr, self.layout = jax.make_jaxpr(flat, return_shape=True)(key, first)
        except jax.errors.JAXTypeError as error:
            cause = str(error).splitlines()[0]
            raise ValueError(f"The function does not work under jit. {cause}\n{remedy}") from error
        except (TypeError, ValueError) as error:
            error.add_note(
                f"This happened in the experiments with {static}. {remedy}" if static else remedy
            )
            raise
        if not is_concrete((keys, self.jaxpr.consts)):
            raise ValueError("The sweep is being traced. Call it outside jit, vmap and grad.")

    @property
    def nbytes(self) -> int:
        """The size of all the block's results, in bytes."""
        one = sum(math.prod(x.shape) * x.dtype.itemsize for x in self.layout.values())
        return one * len(self.indices)

    @property
    def pending(self) -> np.ndarray:
        """The indices of the experiments that have no result yet."""
        return self.indices[~self.done]

    @property
    def shared(self) -> Any:
        """The arguments of `experiment` that are the same for every index."""
        constants = dict(enumerate(self.jaxpr.consts))
        large = {i: x for i, x in constants.items() if getattr(x, "nbytes", 0) >= _LARGE}
        return self._keys, self.grid.tables, large

    def experiment(self, shared: Any, index: Int[Array, ""]) -> dict[str, Array]:
        """Run the experiment with this index, and return the arrays of its result."""
        keys, tables, large = shared
        shape = self.grid.shape
        # An axis of length 1 is not batched, so the experiments of a chunk share the work that uses
        # it.
        positions = [
            index // math.prod(shape[axis + 1 :]) % size if size > 1 else 0
            for axis, size in enumerate(shape)
        ]
        at = dict(zip(self.grid.axes, positions, strict=True))
        traced = [x[at[name]] for name in sorted(tables) for x in jax.tree.leaves(tables[name])]
        constants = [large.get(i, x) for i, x in enumerate(self.jaxpr.consts)]
        arrays = jax.core.eval_jaxpr(self.jaxpr.jaxpr, constants, keys[at["seed"]], *traced)
        return dict(zip(sorted(self.layout), arrays, strict=True))

    def allocate(self) -> None:
        """Allocate the result arrays, which are NaN or zero until results are stored."""
        self.done = np.zeros(len(self.indices), bool)
        self.arrays = {
            name: np.full((len(self.indices), *x.shape), np.nan if _is_inexact(x) else 0, x.dtype)
            for name, x in self.layout.items()
        }

    def store(self, indices: np.ndarray, arrays: dict[str, np.ndarray]) -> None:
        """Store the results of the experiments with these indices."""
        rows = np.searchsorted(self.indices, indices)
        for name, array in arrays.items():
            self.arrays[name][rows] = array
        self.done[rows] = True

    def tree(self) -> Any:
        """Return the results as the function's pytree, with a first axis of experiments."""
        leaves = [
            self.arrays[name] if name in self.arrays else np.full(len(self.indices), leaf, object)
            for name, leaf in self._leaves.items()
        ]
        return jax.tree.unflatten(self._structure, leaves)

    def _flatten(self, result: Any) -> dict[str, Array]:
        """Return the arrays of a traced result by name, and record the rest of the result.

        The structure, and any leaves that are not arrays, are the same for the whole block.
        """
        leaves, self._structure = dict(named_leaves(result, "result")), jax.tree.structure(result)
        if len(leaves) < len(jax.tree.leaves(result)):
            raise ValueError(
                "Two parts of the result have the same dotted name. Rename one of them."
            )
        arrays = {name: _as_numbers(x) for name, x in leaves.items() if eqx.is_array_like(x)}
        if not arrays:
            raise ValueError(
                f"The function returned {result!r}. Return arrays, or a pytree of arrays."
            )
        self._leaves = {name: None if name in arrays else x for name, x in leaves.items()}
        self.internal = tuple(
            f"{name}."
            for name, node in named_nodes(result, "result")
            if type(node).__module__.startswith("plefka.")
        )
        return arrays | {"diverged": _diverged(result)}


def check_signature(function: Any, grid: ExperimentGrid) -> None:
    """Raise an error unless the function accepts a key and the grid's parameters."""
    names = list(grid.axes)[:-1]
    try:
        inspect.signature(function).bind(None, **dict.fromkeys(names))
    except TypeError as error:
        raise ValueError(
            f"sweep calls function({', '.join(['key', *(f'{name}=...' for name in names)])}), "
            f"which fails: {error}. The function must take the key as its first argument, and "
            "an argument for each parameter of the grid."
        ) from None


def _as_numbers(leaf: Any) -> Array:
    array = jnp.asarray(leaf)
    return jax.random.key_data(array) if is_key(array) else array


def _is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _diverged(result: Any) -> Bool[Array, ""]:
    """Return whether a public part of the result is not finite, or has not converged."""

    def without_padding(node: Any) -> Any:
        return {"converged": node.count > 0} if isinstance(node, Minima) else node

    result = jax.tree.map(without_padding, result, is_leaf=lambda node: isinstance(node, Minima))
    sound, nodes = jnp.asarray(True), {}
    for name, node in named_nodes(result):
        nodes[name] = node
        owner = nodes.get(name.rpartition(".")[0])
        if is_private(name) or isinstance(owner, History):
            continue
        if isinstance(node, float | complex) or (eqx.is_array(node) and _is_inexact(node)):
            clamps = isinstance(owner, AbstractModel) and name.endswith("fields")
            sound &= jnp.all(~jnp.isnan(node) if clamps else jnp.isfinite(node))
        flag: Any = node.get("converged") if isinstance(node, Mapping) else None
        if eqx.is_array_like(flag := getattr(node, "converged", flag)):
            sound &= jnp.all(flag)
    return ~sound
