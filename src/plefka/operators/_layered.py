"""Layers, each coupled to the next."""

import itertools
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import as_array, cast, float_dtype, matmul
from .._support.checks import check_finite
from ..units._states import Update
from ._base import AbstractOperator
from ._links import MAX_TERMS, Links, Scopes
from ._sparse_links import SparseLinks, check_dense_size


class Layered(AbstractOperator):
    """Layers of units, numbered in order. One matrix is an RBM, and more a deep machine.

    `weights[l]` has a row for each unit of layer l, and a column for each of layer l + 1.
    """

    weights: tuple[Float[Array, "lower upper"], ...]

    def __init__(self, weights: Sequence[ArrayLike]) -> None:
        if not isinstance(weights, list | tuple) or not weights:
            raise ValueError("weights must be a list of matrices. For an RBM, pass Layered([W]).")
        matrices = [as_array(matrix, "weights") for matrix in weights]
        _check(matrices, values=True)
        self.weights = tuple(cast(matrix, float_dtype(*weights)) for matrix in matrices)

    def apply(self, x: ArrayLike, power: int = 1) -> Array:
        """`(W**power) @ x`, for x with any further axes."""
        return self._apply(x, power)

    def _links(self, n: int) -> Links:
        return LayeredLinks(self.weights)

    def _check(self, shape: tuple[int, ...], values: bool) -> None:
        _check(self.weights, values)
        self._check_size(layer_slices(self.weights)[-1].stop, shape)


def _check(weights: Sequence[Any], values: bool) -> None:
    shapes = [matrix.shape for matrix in weights]
    matrices = all(len(shape) == 2 and 0 not in shape for shape in shapes)
    if not matrices or any(a[1] != b[0] for a, b in itertools.pairwise(shapes)):
        raise ValueError(
            f"weights has the shapes {shapes}. Pass matrices that each have as many rows as the "
            "last has columns, and use jax.vmap for a batch."
        )
    for matrix in weights if values else ():
        check_finite(matrix, "weights")


def layer_slices(weights: Sequence[Array]) -> list[slice]:
    """The units of each layer."""
    sizes = [0, len(weights[0]), *(matrix.shape[1] for matrix in weights)]
    return [*itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes)))]


class LayeredLinks(Links):
    """The matrices between neighbouring layers."""

    weights: tuple[Array, ...]

    @property
    def layers(self) -> tuple[Array, ...]:
        return self.weights

    @property
    def size(self) -> int:
        return sum(matrix.size for matrix in self.weights)

    def product(self, x: Array) -> Array:
        parts = self._split(x)
        return jnp.concatenate([self._input(parts, k) for k in range(len(parts))])

    def raised(self, power: int) -> "Links":
        return self if power == 1 else LayeredLinks(tuple(w**power for w in self.weights))

    def scaled(self, factor: Array) -> "Links":
        return LayeredLinks(tuple(factor * w for w in self.weights))

    def weight(self, x: Array, axes: int) -> Array:
        pairs = zip(self.weights, itertools.pairwise(self._split(x)), strict=True)
        first, *rest = (jnp.sum(a * _times(w, b), axis=range(axes)) for w, (a, b) in pairs)
        return sum(rest, first)

    def row_product(self, unit: Array, x: Array) -> Array:
        parts, total = self._split(x), jnp.zeros_like(x[0])
        for k, layer in enumerate(layer_slices(self.weights)):
            place = jnp.clip(unit - layer.start, 0, layer.stop - layer.start - 1)
            inside = (unit >= layer.start) & (unit < layer.stop)
            total = jnp.where(inside, self._input(parts, k, place[None])[0], total)
        return total

    def graph(self, like: Array) -> SparseLinks:
        layers = layer_slices(self.weights)
        grids = (jnp.mgrid[lower, upper] for lower, upper in itertools.pairwise(layers))
        edges = jnp.concatenate([grid.reshape(2, -1).T for grid in grids], dtype=jnp.int32)
        couplings = jnp.concatenate([matrix.ravel() for matrix in self.weights])
        return SparseLinks(edges, couplings, layers[-1].stop)

    def scopes(self, like: Array) -> Scopes | None:
        return None if self.size > MAX_TERMS * len(like) else super().scopes(like)

    def matrix(self, like: Array) -> Array:
        layers = layer_slices(self.weights)
        check_dense_size(shape := (layers[-1].stop,) * 2, like.dtype)
        upper = jnp.zeros(shape, like.dtype)
        for matrix, place in zip(self.weights, itertools.pairwise(layers), strict=True):
            upper = upper.at[place].set(matrix)
        return upper + upper.T

    def for_sweeps(self, like: Array) -> Self:
        return self

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        parts, layers = self._split(states), layer_slices(self.weights)
        for k in [*range(1, len(parts)), 0]:
            units = jnp.arange(layers[k].start, layers[k].stop)
            parts[k] = update(self._input(parts, k) + biases[layers[k]], units)
        return jnp.concatenate(parts)

    def _split(self, x: Array) -> list[Array]:
        return [x[layer] for layer in layer_slices(self.weights)]

    def _input(self, parts: list[Array], k: int, rows: Any = slice(None)) -> Array:
        """On layer k, from the layers on either side."""
        sides = [(self.weights[k][rows], parts[k + 1])] if k < len(self.weights) else []
        sides += [(self.weights[k - 1][:, rows].T, parts[k - 1])] if k else []
        first, *rest = itertools.starmap(_times, sides)
        return sum(rest, first)


def _times(matrix: Array, x: Array) -> Array:
    return matmul(matrix, x.reshape(len(x), -1)).reshape(len(matrix), *x.shape[1:])
