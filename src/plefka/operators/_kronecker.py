"""Couplings that factorise into a matrix over units and a matrix over labels."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._support.arrays import (
    as_array,
    cast,
    concrete,
    epsilon,
    float_dtype,
    is_concrete,
    is_eager,
    matmul,
    peak,
    unchecked,
    with_members,
)
from .._support.checks import check_finite, check_instance
from ._base import AbstractOperator, as_operand, check_dense_size, check_products
from ._dense import Dense
from ._sparse import Sparse


class Kronecker(AbstractOperator):
    """Couplings W[i, a, j, b] = K[i, j] · compatibility[a, b], for categorical or vector units.

    Each unit has q labels (categories) or q entries. With a `GaussianKernel` as K, the model is a
    dense conditional random field (CRF).

    `Weiss` and `TAP` never form W. A step of `Weiss` multiplies K by q columns. A step of `TAP`
    also multiplies the elementwise square of K by q(q + 1)/2 columns.

    Args:
        operator: The couplings K between units. Any operator with one number per pair will do.
        compatibility: A symmetric matrix of shape `(q, q)`. Where K is positive, a larger entry
            makes its two labels more likely to occur together. Gradients with respect to this
            matrix are also symmetric.
    """

    operator: AbstractOperator
    compatibility: Float[Array, "q q"]

    def __init__(self, operator: AbstractOperator, compatibility: ArrayLike) -> None:
        check_instance(operator, AbstractOperator, "operator", "plefka.operators.Dense(K)")
        matrix = as_array(compatibility, "compatibility")
        _check_shapes(operator, matrix)
        _check_values(matrix)
        self.operator, self.compatibility = operator, cast(matrix, float_dtype(compatibility))

    @property
    def block_shape(self) -> tuple[int, ...]:
        return self.compatibility.shape[-1:]

    def apply(self, x: ArrayLike, power: int = 1) -> Array:
        """Return `(W**power) @ x`, where `power` is applied to each coupling separately.

        `x` has shape `(n, q)`, and may have any further axes.
        """
        return Kronecker.multiply(self.with_valid_tangents(), as_operand(self, x), power)

    def multiply(self, x: Array, power: int = 1) -> Array:
        mixed = matmul(jnp.moveaxis(x, 1, -1), self.compatibility**power)
        return self.operator.multiply(jnp.moveaxis(mixed, -1, 1), power)

    def multiply_row(self, unit: Array, x: Array) -> Array:
        row = self.operator.multiply_row(unit, x)
        return matmul(self.compatibility, row.reshape(len(row), -1)).reshape(row.shape)

    def field_covariances(self, covariances: Float[Array, "n q q"]) -> Float[Array, "n q q"]:
        """Return Σⱼ Wᵢⱼ Cⱼ Wᵢⱼᵀ, the covariance of the field on each unit i.

        `covariances` holds the symmetric matrix Cⱼ of each unit. Only its upper triangle is read.
        """
        rows, columns = np.triu_indices(len(self.compatibility))
        places = np.zeros(self.compatibility.shape, int)
        places[rows, columns] = places[columns, rows] = np.arange(len(rows))
        summed = self.operator.multiply(covariances[:, rows, columns], 2)[:, places]
        return matmul(matmul(summed, self.compatibility).mT, self.compatibility)

    def scaled(self, factor: Array) -> Self:
        return with_members(self, compatibility=factor * self.compatibility)

    def absolute(self) -> Self:
        parts = {"operator": self.operator.absolute(), "compatibility": jnp.abs(self.compatibility)}
        return with_members(self, **parts)

    def for_loops(self) -> Self:
        return with_members(self, operator=self.operator.for_loops())

    def as_graph(self, like: Array) -> Dense | Sparse:
        if self.couples_all_pairs:
            check_dense_size(2 * like.shape, like.dtype)
        graph, labels = self.operator.as_graph(like), self.compatibility
        if isinstance(graph, Sparse):
            blocks = graph.couplings[:, None, None] * labels[None]
            return unchecked(Sparse, graph.edges, blocks, graph.n)
        return Dense.of_matrix(graph.couplings[:, None, :, None] * labels[None, :, None])

    @property
    def couples_all_pairs(self) -> bool:
        return self.operator.couples_all_pairs

    def product_cost(self, n: int) -> int:
        return len(self.compatibility) * self.operator.product_cost(n) + n * self.compatibility.size

    def with_valid_tangents(self) -> Self:
        operator, matrix = self.operator.with_valid_tangents(), _valid_tangent(self.compatibility)
        return with_members(self, operator=operator, compatibility=matrix)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        _check_shapes(self.operator, self.compatibility)
        if shape[1:] != self.block_shape:
            q = len(self.compatibility)
            raise ValueError(
                f"compatibility is for {q} labels, but was given an array of shape {shape}. Use "
                f"units such as Categorical({q}), and shape (n, {q}). Flatten an image first."
            )
        self.operator.check_shape(shape)
        # K is tested here because the test needs the number of units, which `check_values` lacks.
        if is_concrete(self) and is_eager():
            check_products(self.operator, cast(np.zeros(shape[0]), self.compatibility.dtype))

    def check_values(self) -> None:
        self.operator.check_values()
        _check_values(self.compatibility)

    def are_valid(self, like: Array) -> Bool[Array, ""]:
        matrix = self.compatibility
        is_symmetric = peak(matrix - matrix.T) <= epsilon(matrix.dtype) ** (2 / 3) * peak(matrix)
        return is_symmetric & self.operator.are_valid(like).all()


def _check_shapes(operator: AbstractOperator, compatibility: Any) -> None:
    if operator.block_shape:
        raise ValueError(
            f"This {type(operator).__name__} already has a block of couplings for each pair. Pass "
            "an operator with one number for each pair."
        )
    shape = compatibility.shape
    if len(shape) != 2 or shape[0] != shape[1] or 0 in shape:
        raise ValueError(
            f"compatibility has shape {shape}. Pass a square matrix with a row for each label, "
            "and use jax.vmap for a batch."
        )


def _check_values(compatibility: Any) -> None:
    if (known := concrete(compatibility)) is None:
        return
    check_finite(known, "compatibility")
    slack = epsilon(float_dtype(known)) ** (2 / 3) * np.abs(1.0 * known).max()
    if np.abs(1.0 * known - known.T).max() > slack:
        raise ValueError(
            "compatibility is not symmetric. Pass (compatibility + compatibility.T) / 2."
        )


@jax.custom_jvp
def _valid_tangent(compatibility: Array) -> Array:
    return compatibility


_valid_tangent.defjvp(lambda x, dx: (_valid_tangent(*x), (dx[0] + dx[0].T) / 2))
