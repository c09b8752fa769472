"""Keeping a dense array of pair couplings symmetric, with no unit coupled to itself.

Its shape is `(n, n)`, or `(n, q, n, q)` for blocks.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._support.arrays import by_unit, concrete, epsilon, first_index, float_dtype, matmul, peak
from .._support.checks import check_finite


def transposed(couplings: Any) -> Any:
    """The array with the two units of each pair swapped."""
    half = couplings.ndim // 2
    return couplings.transpose(*range(half, 2 * half), *range(half))


def without_self(couplings: Array) -> Array:
    """The array with zeros wherever its two units are the same."""
    axes = (0, couplings.ndim // 2)
    first, second = (jax.lax.broadcasted_iota(jnp.int32, couplings.shape, axis) for axis in axes)
    return jnp.where(first == second, 0, couplings)


@jax.custom_jvp
def symmetric_tangent(couplings: Array) -> Array:
    """The identity, with derivatives only in the directions that keep the couplings valid."""
    return couplings


symmetric_tangent.defjvp(
    lambda primals, tangents: (
        symmetric_tangent(*primals),
        without_self((tangents[0] + transposed(tangents[0])) / 2),
    )
)


def is_symmetric(couplings: Array, right: Array, weights: Array) -> Bool[Array, " n"]:
    """What `check_symmetric` tests of each unit, given `right`: the couplings times `weights`."""
    # Comparing Wx with xW reads the matrix in order, which is many times faster than comparing
    # it with its transpose. NaN and infinity show in the products too.
    left = matmul(weights.ravel(), couplings.reshape(weights.size, -1)).reshape(right.shape)
    slack = 10 * _rounding(right.dtype) * peak(right)
    if couplings.ndim == 2:  # a slice needs no kernel of its own for its indices
        own = jax.lax.slice(couplings.ravel(), (0,), (couplings.size,), (len(couplings) + 1,))
    else:
        own = jnp.moveaxis(jnp.diagonal(couplings, 0, 0, 2), -1, 0)
    return by_unit(jnp.abs(right - left) <= slack) & by_unit(own == 0)


def check_symmetric(
    couplings: Any, own_term: str = "a unit's own weight belongs to its units"
) -> Any:
    """Refuse bad concrete couplings, and return good ones without the asymmetry of rounding."""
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
            f"Set the diagonal to zero; {own_term}."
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
    """The relative asymmetry that is put down to rounding, as left by a matrix inverse."""
    return epsilon(dtype) ** (2 / 3)
