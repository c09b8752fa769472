"""The operator that stores a coupling for every pair."""

import itertools
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._fixed_point.implicit import spoil_unless
from .._support.arrays import (
    aligned,
    as_array,
    by_unit,
    cast,
    concrete,
    epsilon,
    first_index,
    float_dtype,
    matmul,
    matvec,
    peak,
    unchecked,
)
from .._support.checks import check_finite
from ..units._base import Update
from ..units._table import StateTable
from ._base import AbstractOperator, as_operand, check_size, probe_vector
from ._couplings import MAX_TERMS, Scopes, unit_by_unit
from ._graph import AbstractGraph

# Up to this many units, variable elimination treats all pairs as coupled, whatever their values.
_FEW = 20


class Dense(AbstractGraph, AbstractOperator):
    """Couplings that are stored as a full matrix W.

    A gradient with respect to `couplings` is symmetric with a zero diagonal, like W itself. Each
    pair of units has two entries, and each entry holds half of the derivative for that pair.

    Args:
        couplings: The matrix W, of shape `(n, n)`. For vector units it can instead have shape
            `(n, q, n, q)`, with a q × q block for each pair. It must be symmetric and finite, and
            zero wherever a unit would be coupled to itself.
    """

    couplings: Float[Array, "n n"] | Float[Array, "n q n q"]
    entries_a_pair: ClassVar[int] = 2

    def __init__(self, couplings: ArrayLike) -> None:
        matrix = as_array(couplings, "couplings")
        _check_shape(matrix)
        self.couplings = cast(check_symmetric(matrix), float_dtype(couplings))

    @staticmethod
    def of_matrix(matrix: Array) -> "Dense":
        """Wrap a matrix that is known to be valid, skipping the checks."""
        return unchecked(Dense, matrix)

    def apply(self, x: ArrayLike, power: int = 1) -> Array:
        """Return `(W**power) @ x`, where `power` is applied to each coupling separately.

        `x` has the units on its first axis, and may have any further axes.
        """
        return Dense.multiply(self.with_valid_tangents(), as_operand(self, x), power)

    def multiply(self, x: Array, power: int = 1) -> Array:
        return _times(self.couplings if power == 1 else self.couplings**power, x)

    def multiply_row(self, unit: Array, x: Array) -> Array:
        return self.row_times(unit, x)[0]

    def row_times(self, unit: Array, x: Array) -> Array:
        """Return `(W @ x)[unit]` with a first axis of length 1, which is faster inside a sweep."""
        return _times(jax.lax.dynamic_slice_in_dim(self.couplings, unit, 1), x)

    def raised(self, power: int) -> "Dense":
        return self if power == 1 else unchecked(Dense, self.couplings**power)

    def scaled(self, factor: Array) -> "Dense":
        return unchecked(Dense, factor * self.couplings)

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        def local_field(unit: Array, states: Array) -> Array:
            return self.row_times(unit, states) + jax.lax.dynamic_slice_in_dim(biases, unit, 1)

        return unit_by_unit(states, local_field, update)

    @property
    def block_shape(self) -> tuple[int, ...]:
        return self.couplings.shape[3:]

    @property
    def stored_couplings(self) -> Array:
        return self.couplings

    @property
    def stored_matrix(self) -> Array:
        return self.couplings

    def as_matrix(self, like: Array) -> Array:
        return self.couplings

    def as_tables(self, like: Array) -> Self:
        return self

    def product_cost(self, n: int) -> int:
        return self.couplings.size

    def with_valid_tangents(self) -> Self:
        return eqx.tree_at(lambda dense: dense.couplings, self, replace_fn=symmetric_tangent)

    def row_sums(self, like: Array) -> Array:
        return self.multiply(self._probe(like))

    def check_shape(self, shape: tuple[int, ...]) -> None:
        _check_shape(self.couplings)
        check_size(self, len(self.couplings), shape)

    def check_values(self) -> None:
        check_symmetric(self.couplings)

    def are_valid(self, like: Array) -> Bool[Array, " n"]:
        return _is_symmetric(self.couplings, self.row_sums(like), self._probe(like))

    def _probe(self, like: Array) -> Array:
        # Adding zero times a coupling gives each matrix a separate vector under vmap. XLA would
        # transpose the matrices in order to multiply them all by one shared vector.
        return probe_vector(like, self.block_shape) + 0 * self.couplings[(0,) * self.couplings.ndim]

    # The methods of `AbstractGraph`. An array over the directed edges has axes (target, source).

    def edge_couplings(self) -> Array:
        return self.matrix_of(self.couplings)  # `matrix_of` is its own inverse.

    def with_edge_couplings(self, per_edge: Array) -> Self:
        return self.with_couplings(self.matrix_of(per_edge))

    def at_sources(self, x: Array) -> Array:
        return jnp.broadcast_to(x, (len(x), *x.shape))

    def into_targets(self, per_edge: Array) -> Array:
        return per_edge.sum(axis=1)

    def reversed(self, per_edge: Array) -> Array:
        return per_edge.swapaxes(0, 1)

    def by_pair(self, per_edge: Array) -> Array:
        return per_edge

    def matrix_of(self, per_edge: Array) -> Array:
        return per_edge.swapaxes(1, 2) if per_edge.ndim == 4 else per_edge

    def edge_list(self) -> tuple[np.ndarray, np.ndarray]:
        upper = np.triu(self.couplings, 1)
        return np.argwhere(upper), upper[upper != 0]

    # The methods of `Tables`, for variable elimination.

    def term_scopes(self, like: Array) -> Scopes | None:
        """Return the coupled pairs, or None if there are too many.

        If the couplings are traced or the units are few, all pairs count as coupled.
        """
        known, n = concrete(self.couplings), len(like)
        if known is None or n <= _FEW:
            return tuple(itertools.combinations(range(n), 2)) if n <= MAX_TERMS else None
        coupled = known.any(axis=(1, 3)) if self.block_shape else known != 0
        if np.count_nonzero(coupled) > 2 * MAX_TERMS * n:
            return None
        return tuple(map(tuple, np.argwhere(np.triu(coupled, 1)).tolist()))

    def log_tables(self, like: Array, table: StateTable, scopes: Scopes) -> Array:
        """Return the log-weight tables of these pairs, flattened and concatenated."""
        return self.edge_tables(table)[*np.array(scopes, int).reshape(-1, 2).T].ravel()

    def left_out(self, like: Array, scopes: Scopes) -> Array:
        """Return zero, or NaN if a pair outside `scopes` has a non-zero coupling or tangent."""
        listed, per_edge = np.eye(len(like), dtype=bool), self.edge_couplings()
        listed[*np.array(scopes, int).reshape(-1, 2).T] = True
        return _must_be_zero(jnp.where(aligned(listed | listed.T, per_edge), 0, per_edge))


@jax.custom_jvp
def _must_be_zero(x: Array) -> Array:
    return jnp.where(jnp.any(x != 0), jnp.nan, jnp.zeros((), x.dtype))


_must_be_zero.defjvps(lambda dx, _, x: spoil_unless(jnp.array(False), dx).sum())


def _times(rows: Array, x: Array) -> Array:
    half = rows.ndim // 2
    if half == 1 and x.ndim <= 2:
        return matmul(rows, x) if x.ndim == 2 else matvec(rows, x)
    matrix = jax.lax.collapse(jax.lax.collapse(rows, half), 0, half)
    return matmul(matrix, x.reshape(matrix.shape[1], -1)).reshape(len(rows), *x.shape[1:])


def _check_shape(couplings: Any) -> None:
    shape, half = couplings.shape, couplings.ndim // 2
    if half not in (1, 2) or shape[:half] != shape[half:] or 0 in shape:
        raise ValueError(
            f"couplings has shape {shape}. Pass a square matrix, or blocks of shape "
            "(n, q, n, q), and use jax.vmap for a batch."
        )


def transposed(couplings: Any) -> Any:
    """Return the couplings with the two units of each pair swapped."""
    half = couplings.ndim // 2
    return couplings.transpose(*range(half, 2 * half), *range(half))


def without_self(couplings: Array) -> Array:
    """Return the couplings with zeros wherever the two units are the same."""
    axes = (0, couplings.ndim // 2)
    first, second = (jax.lax.broadcasted_iota(jnp.int32, couplings.shape, axis) for axis in axes)
    return jnp.where(first == second, 0, couplings)


@jax.custom_jvp
def symmetric_tangent(couplings: Array) -> Array:
    """Return the couplings unchanged, but make their tangents symmetric with a zero diagonal."""
    return couplings


symmetric_tangent.defjvp(
    lambda primals, tangents: (
        symmetric_tangent(*primals),
        without_self((tangents[0] + transposed(tangents[0])) / 2),
    )
)


def _is_symmetric(couplings: Array, right: Array, weights: Array) -> Bool[Array, " n"]:
    """Run the tests of `check_symmetric` on each row, in a form that can be traced.

    `right` is the product of the couplings with the vector `weights`.
    """
    # Comparing Wx with xW reads the matrix in order, which is many times faster than comparing
    # it with its transpose. NaN and infinity show in the products too.
    left = matmul(weights.ravel(), couplings.reshape(weights.size, -1)).reshape(right.shape)
    slack = 10 * _rounding(right.dtype) * peak(right)
    if couplings.ndim == 2:  # A strided slice needs no separate kernel to compute its indices.
        diagonal = jax.lax.slice(couplings.ravel(), (0,), (couplings.size,), (len(couplings) + 1,))
    else:
        diagonal = jnp.moveaxis(jnp.diagonal(couplings, 0, 0, 2), -1, 0)
    return by_unit(jnp.abs(right - left) <= slack) & by_unit(diagonal == 0)


def check_symmetric(
    couplings: Any,
    diagonal_advice: str = "For scalar units, pass the diagonal to Model as self_couplings.",
) -> Any:
    """Check concrete couplings, and return them with any rounding asymmetry removed.

    Raise an error unless they are finite and symmetric with a zero diagonal. `diagonal_advice` ends
    the message about a non-zero diagonal.
    """
    known = concrete(couplings)
    if known is None:
        return couplings
    dtype, half = float_dtype(known), known.ndim // 2
    known = known.astype(np.result_type(dtype, known.dtype), copy=False)
    check_finite(known, "couplings")
    if at := first_index(np.moveaxis(known.diagonal(0, 0, half), -1, 0) != 0):
        unit, *rest = at
        index = [unit, *rest[: half - 1], unit, *rest[half - 1 :]]
        raise ValueError(
            f"couplings has a non-zero diagonal: couplings{index} is {known[tuple(index)]:g}. "
            f"Set the diagonal to zero. {diagonal_advice}"
        )
    if np.array_equal(known, transposed(known)):
        return couplings
    gap = np.abs(known - transposed(known))
    if gap.max() > _rounding(dtype) * np.abs(known).max():
        index = [*map(int, np.unravel_index(gap.argmax(), gap.shape))]
        other, swap = index[half:] + index[:half], "W.T" if half == 1 else "W.transpose(2, 3, 0, 1)"
        raise ValueError(
            f"couplings is not symmetric: couplings{index} is {known[tuple(index)]:.9g}, but "
            f"couplings{other} is {known[tuple(other)]:.9g}. Pass (W + {swap}) / 2, or W + {swap} "
            "if only one triangle is filled."
        )
    return (known + transposed(known)) / 2


def _rounding(dtype: Any) -> float:
    """Return the relative asymmetry that is accepted as rounding, such as from a matrix inverse."""
    return epsilon(dtype) ** (2 / 3)
