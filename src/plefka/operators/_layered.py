"""Couplings between consecutive layers of units."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from .._support.arrays import as_array, cast, float_dtype, matmul, unchecked
from .._support.checks import check_finite
from ..units._base import Update
from ._base import AbstractOperator, as_operand, check_dense_size, check_size
from ._couplings import MAX_TERMS
from ._sparse import Sparse


class Layered(AbstractOperator):
    """Couplings between consecutive layers of units, with none inside a layer.

    One matrix gives a restricted Boltzmann machine, and several give a deep Boltzmann machine. The
    units are numbered layer by layer.

    Args:
        weights: A list of matrices. `weights[l]` has a row for each unit of layer l, and a column
            for each unit of layer l + 1.
    """

    weights: tuple[Float[Array, "lower upper"], ...]

    def __init__(self, weights: Sequence[ArrayLike]) -> None:
        if not isinstance(weights, list | tuple) or not weights:
            raise ValueError("weights must be a list of matrices. For an RBM, pass Layered([W]).")
        matrices = [as_array(matrix, "weights") for matrix in weights]
        _check_shapes(matrices)
        for matrix in matrices:
            check_finite(matrix, "weights")
        self.weights = tuple(cast(matrix, float_dtype(*weights)) for matrix in matrices)

    def apply(self, x: ArrayLike, power: int = 1) -> Array:
        """Return `(W**power) @ x`, where `power` is applied to each coupling separately.

        `x` has the units on its first axis, and may have any further axes.
        """
        return Layered.multiply(self, as_operand(self, x), power)

    def multiply(self, x: Array, power: int = 1) -> Array:
        parts, raised = self._split(x), Layered.raised(self, power)
        return jnp.concatenate([raised._input(parts, k) for k in range(len(parts))])

    def raised(self, power: int) -> "Layered":
        return self if power == 1 else unchecked(Layered, tuple(w**power for w in self.weights))

    def scaled(self, factor: Array) -> "Layered":
        return unchecked(Layered, tuple(factor * w for w in self.weights))

    @property
    def stored_layers(self) -> tuple[Array, ...]:
        return self.weights

    @property
    def stored_couplings(self) -> Array | None:
        return self.weights[0] if len(self.weights) == 1 else None

    @property
    def couples_all_pairs(self) -> bool:
        return False

    @property
    def independent_layers(self) -> tuple[slice, ...]:
        return tuple(layer_slices(self.weights)) if len(self.weights) == 1 else ()

    def given_others(self, layer: slice, others: Array) -> tuple[int, Array]:
        return 0, _times(self.weights[0] if layer.start == 0 else self.weights[0].T, others)

    def product_cost(self, n: int) -> int:
        return sum(matrix.size for matrix in self.weights)

    def mean_log_weight(self, x: Array, axes: int) -> Array:
        pairs = zip(self.weights, itertools.pairwise(self._split(x)), strict=True)
        first, *rest = (jnp.sum(a * _times(w, b), axis=range(axes)) for w, (a, b) in pairs)
        return sum(rest, first)

    def multiply_row(self, unit: Array, x: Array) -> Array:
        parts, total = self._split(x), jnp.zeros_like(x[0])
        for k, layer in enumerate(layer_slices(self.weights)):
            place = jnp.clip(unit - layer.start, 0, layer.stop - layer.start - 1)
            inside = (unit >= layer.start) & (unit < layer.stop)
            total = jnp.where(inside, self._input(parts, k, place[None])[0], total)
        return total

    def as_graph(self, like: Array) -> Sparse:
        layers = layer_slices(self.weights)
        grids = (jnp.mgrid[lower, upper] for lower, upper in itertools.pairwise(layers))
        edges = jnp.concatenate([grid.reshape(2, -1).T for grid in grids], dtype=jnp.int32)
        couplings = jnp.concatenate([matrix.ravel() for matrix in self.weights])
        return unchecked(Sparse, edges, couplings, layers[-1].stop)

    def as_tables(self, like: Array) -> Sparse | None:
        return None if self.product_cost(len(like)) > MAX_TERMS * len(like) else self.as_graph(like)

    def as_matrix(self, like: Array) -> Array:
        layers = layer_slices(self.weights)
        check_dense_size(shape := (layers[-1].stop,) * 2, like.dtype)
        upper = jnp.zeros(shape, like.dtype)
        for matrix, place in zip(self.weights, itertools.pairwise(layers), strict=True):
            upper = upper.at[place].set(matrix)
        return upper + upper.T

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        parts, layers = self._split(states), layer_slices(self.weights)
        for k in [*range(1, len(parts)), 0]:
            units = jnp.arange(layers[k].start, layers[k].stop)
            parts[k] = update(self._input(parts, k) + biases[layers[k]], units)
        return jnp.concatenate(parts)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        _check_shapes(self.weights)
        check_size(self, layer_slices(self.weights)[-1].stop, shape)

    def check_values(self) -> None:
        for matrix in self.weights:
            check_finite(matrix, "weights")

    def are_valid(self, like: Array) -> Bool[Array, " n"]:
        return jnp.isfinite(self.row_sums(like))

    def _split(self, x: Array) -> list[Array]:
        return [x[layer] for layer in layer_slices(self.weights)]

    def _input(self, parts: list[Array], k: int, rows: Any = slice(None)) -> Array:
        """Return the fields on layer k from the layers on either side."""
        sides = [(self.weights[k][rows], parts[k + 1])] if k < len(self.weights) else []
        sides += [(self.weights[k - 1][:, rows].T, parts[k - 1])] if k else []
        first, *rest = itertools.starmap(_times, sides)
        return sum(rest, first)


def _times(matrix: Array, x: Array) -> Array:
    return matmul(matrix, x.reshape(len(x), -1)).reshape(len(matrix), *x.shape[1:])


def layer_slices(weights: Sequence[Array]) -> list[slice]:
    """Return the slice of the units that belongs to each layer."""
    sizes = [0, len(weights[0]), *(matrix.shape[1] for matrix in weights)]
    return [*itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes)))]


def _check_shapes(weights: Sequence[Any]) -> None:
    shapes = [matrix.shape for matrix in weights]
    matrices = all(len(shape) == 2 and 0 not in shape for shape in shapes)
    if not matrices or any(a[1] != b[0] for a, b in itertools.pairwise(shapes)):
        raise ValueError(
            f"weights has the shapes {shapes}. Each matrix must have as many rows as the previous "
            "matrix has columns. Use jax.vmap for a batch."
        )
