"""The Ising model with dense couplings."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._arrays import (
    as_array,
    cast,
    concrete,
    epsilon,
    float_dtype,
    matmul,
    without_diagonal,
)
from .spins import AbstractSpinModel, check_fields


class Ising(AbstractSpinModel):
    """p(s) ∝ exp(½ sᵀWs + hᵀs) for s = ±1.

    Args:
        couplings: W, of shape `(n, n)`: symmetric, finite, and zero on the diagonal.
        fields: h, of shape `(n,)`; zero by default. An infinite field clamps its spin.
        offset: A constant log-weight. It is part of log Z.

    A gradient by `couplings` is symmetric with a zero diagonal, so a gradient step keeps the
    model valid. Each of a pair's two entries holds half of the pair's derivative.
    """

    couplings: Float[Array, "n n"]
    fields: Float[Array, " n"]
    offset: Float[Array, ""]
    _entries_a_pair: ClassVar[int] = 2

    def __init__(
        self, couplings: ArrayLike, fields: ArrayLike | None = None, offset: ArrayLike = 0.0
    ) -> None:
        dtype = float_dtype(couplings, fields)
        matrix = as_array(couplings, "couplings")
        vector = np.zeros(matrix.shape[:1]) if fields is None else as_array(fields, "fields")
        _check_shapes(matrix, vector)
        _check_values(matrix, vector, offset)
        known = concrete(matrix)
        if known is not None and not np.array_equal(known, known.T):
            matrix = (known + known.T) / 2  # they differ by rounding alone
        self.couplings = cast(matrix, dtype)
        self.fields = cast(vector, dtype)
        self.offset = cast(offset, dtype)

    @classmethod
    def from_binary(
        cls, couplings: ArrayLike, fields: ArrayLike | None = None, offset: ArrayLike = 0.0
    ) -> Self:
        """The model whose log-weight is ½ xᵀJx + bᵀx + offset for x = (s + 1)/2 in {0, 1}.

        The constant goes into `offset`, so every state keeps its weight, and log Z its value.
        """
        binary = cls(couplings, fields, offset)
        weights, pinned = binary._constrained().couplings / 4, jnp.isinf(binary.fields)
        shift = weights.sum(axis=1)
        constant = jnp.where(pinned, jnp.sign(binary.fields) * shift, binary.fields / 2) + shift / 2
        return cls(weights, binary.fields / 2 + shift, binary.offset + constant.sum())

    def to_binary(self) -> tuple[Float[Array, "n n"], Float[Array, " n"], Float[Array, ""]]:
        """`(couplings, fields, offset)` in 0/1 coding: the inverse of `from_binary`."""
        weights, pinned = self._constrained().couplings, jnp.isinf(self.fields)
        shift = weights.sum(axis=1)
        own = jnp.where(pinned, jnp.where(self.fields > 0, 2 * shift, 0), self.fields)
        return 4 * weights, 2 * (self.fields - shift), self.offset + jnp.sum(shift / 2 - own)

    def to_dense(self) -> Self:
        """The model itself, whose couplings are dense already."""
        return self

    def _product(self, x: Array) -> Array:
        return matmul(self.couplings, x)

    def _row_product(self, unit: Array, x: Array) -> Array:
        return matmul(self.couplings[unit], x)

    def _arcs(self) -> Array:
        return self.couplings

    def _at_sources(self, x: Array) -> Array:
        return jnp.broadcast_to(x, self.couplings.shape)

    def _into_targets(self, arcs: Array) -> Array:
        return arcs.sum(axis=1)

    def _reversed(self, arcs: Array) -> Array:
        return arcs.T

    def _like_couplings(self, arcs: Array) -> Array:
        return arcs

    def _matrix(self, arcs: Array) -> Array:
        return arcs

    def _edge_list(self) -> tuple[np.ndarray, np.ndarray]:
        upper = np.triu(self.couplings, 1)
        return np.argwhere(upper), upper[upper != 0]

    def _constrained(self) -> Self:
        return self._with_couplings(_symmetric_tangent(self.couplings))

    def _is_valid(self) -> Bool[Array, ""]:
        # Comparing Wx with xW reads the matrix in order, which is many times faster than
        # comparing it with its transpose. NaN and infinity show in the products too.
        right, left = self._row_sums(), matmul(self._row_weights(), self.couplings)
        slack = 10 * _rounding(right.dtype) * jnp.max(jnp.abs(right))
        symmetric = jnp.all(jnp.isfinite(right) & (jnp.abs(right - left) <= slack))
        hollow = jnp.all(jnp.diagonal(self.couplings) == 0)
        return symmetric & hollow & ~jnp.any(jnp.isnan(self.fields)) & jnp.isfinite(self.offset)

    def _check(self, *, values: bool = True) -> None:
        _check_shapes(self.couplings, self.fields)
        if values:
            _check_values(self.couplings, self.fields, self.offset)


@jax.custom_jvp
def _symmetric_tangent(couplings: Array) -> Array:
    return couplings


_symmetric_tangent.defjvp(
    lambda primals, tangents: (
        _symmetric_tangent(*primals),
        without_diagonal((tangents[0] + tangents[0].T) / 2),
    )
)


def _rounding(dtype: Any) -> float:
    """The relative asymmetry that is put down to rounding, as left by a matrix inverse."""
    return epsilon(dtype) ** (2 / 3)


def _check_shapes(couplings: Any, fields: Any) -> None:
    shape = couplings.shape
    if len(shape) != 2 or shape[0] != shape[1] or shape[0] == 0:
        batch = " For a batch of models, use jax.vmap." if len(shape) > 2 else ""
        raise ValueError(
            f"couplings must be a square matrix, but has shape {shape}. "
            f"Pass one row and one column for each spin.{batch}"
        )
    if fields.shape != shape[:1]:
        raise ValueError(
            f"fields has shape {fields.shape}, but couplings has shape {shape}. "
            f"Pass one field for each spin, in shape {shape[:1]}, or use jax.vmap for a batch."
        )


def _check_values(couplings: Any, fields: Any, offset: Any) -> None:
    check_fields(fields, offset)
    matrix = concrete(couplings)
    if matrix is None:
        return
    dtype = float_dtype(matrix)
    matrix = matrix.astype(np.result_type(dtype, matrix.dtype), copy=False)
    if not np.isfinite(matrix).all():
        i, j = np.argwhere(~np.isfinite(matrix))[0]
        raise ValueError(
            f"couplings[{i}, {j}] is {'NaN' if np.isnan(matrix[i, j]) else 'infinite'}, but "
            "couplings must be finite. Use 0 for a pair that is not coupled."
        )
    if matrix.diagonal().any():
        i = np.flatnonzero(matrix.diagonal())[0]
        raise ValueError(
            f"couplings has a non-zero diagonal: couplings[{i}, {i}] is {matrix[i, i]:g}. Set the "
            "diagonal to zero; for ±1 spins it only adds half its sum to the offset."
        )
    gap = np.abs(matrix - matrix.T)
    if gap.max() > _rounding(dtype) * np.abs(matrix).max():
        i, j = np.unravel_index(gap.argmax(), gap.shape)
        raise ValueError(
            f"couplings is not symmetric: couplings[{i}, {j}] is {matrix[i, j]:.9g}, but "
            f"couplings[{j}, {i}] is {matrix[j, i]:.9g}. Pass (W + W.T) / 2, or W + W.T if only "
            "one triangle is filled."
        )
