"""The operator that stores every pair."""

from typing import Any, Self

import equinox as eqx
from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import as_array, cast, float_dtype
from ._base import AbstractOperator
from ._dense_links import DenseLinks
from ._symmetric import check_symmetric, symmetric_tangent


class Dense(AbstractOperator):
    """W of shape `(n, n)`, or `(n, q, n, q)` for a block between each two vector units.

    It is symmetric and finite, with no unit coupled to itself. So is a gradient by `couplings`,
    in which each of a pair's two entries holds half of the pair's derivative.
    """

    couplings: Float[Array, "n n"] | Float[Array, "n q n q"]

    def __init__(self, couplings: ArrayLike) -> None:
        matrix = as_array(couplings, "couplings")
        _check_shape(matrix)
        self.couplings = cast(check_symmetric(matrix), float_dtype(couplings))

    def apply(self, x: ArrayLike, power: int = 1) -> Array:
        """`(W**power) @ x`, for x with any further axes."""
        return self._apply(x, power)

    def _links(self, n: int) -> DenseLinks:
        return DenseLinks(self.couplings)

    def _block(self) -> tuple[int, ...]:
        return self.couplings.shape[3:]

    def _constrained(self) -> Self:
        return eqx.tree_at(lambda dense: dense.couplings, self, replace_fn=symmetric_tangent)

    def _check(self, shape: tuple[int, ...], values: bool) -> None:
        _check_shape(self.couplings)
        self._check_size(len(self.couplings), shape)
        if values:
            check_symmetric(self.couplings)


def _check_shape(couplings: Any) -> None:
    shape, half = couplings.shape, couplings.ndim // 2
    if half not in (1, 2) or shape[:half] != shape[half:] or 0 in shape:
        raise ValueError(
            f"couplings has shape {shape}. Pass a square matrix, or blocks in the shape "
            "(n, q, n, q), and use jax.vmap for a batch."
        )
