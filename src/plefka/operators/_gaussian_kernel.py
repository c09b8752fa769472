"""Couplings that decay with the distance between the feature vectors of two units."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._support.arrays import as_array, cast, float_dtype, matmul, with_members
from .._support.checks import check_finite, check_scalar
from .._support.device import sized
from ._base import AbstractOperator, as_operand, check_dense_size, check_size
from ._dense import Dense

# A solve computes a kernel of up to this many entries once, and stores it.
_KEPT = 2**22
# A larger kernel is computed in tiles of rows, with about this many entries per tile.
_TILE_ON_CPU, _TILE_ON_ACCELERATOR = 2**19, 2**24
# For up to this many features, the sum of the squared differences is unrolled.
_UNROLLED = 16


class GaussianKernel(AbstractOperator):
    """Couplings K[i, j] = strength · exp(-|fᵢ - fⱼ|²/2) between all units, given features f.

    Products with K are exact. They compute K a few rows at a time, so a product and its gradient
    take O(n²d) time but little memory. For up to 2,048 units, a solve computes K once and stores
    it.

    Args:
        features: The feature vector f of each unit, of shape `(n, d)`, such as the position and
            colour of each pixel. Divide each feature by the distance over which units should
            interact.
        strength: The coupling between two units that have identical features.
    """

    features: Float[Array, "n d"]
    strength: Float[Array, ""]

    def __init__(self, features: ArrayLike, strength: ArrayLike) -> None:
        array, dtype = as_array(features, "features"), float_dtype(features, strength)
        _check_shape(array)
        _check_values(array, strength)
        self.features, self.strength = cast(array, dtype), cast(strength, dtype)

    def apply(self, x: ArrayLike, power: int = 1) -> Array:
        """Return `(K**power) @ x`, where `power` is applied to each coupling separately.

        `x` has the units on its first axis, and may have any further axes.
        """
        return GaussianKernel.multiply(self, as_operand(self, x), power)

    def multiply(self, x: Array, power: int = 1) -> Array:
        n, columns = len(x), x.reshape(len(x), -1)

        def times_rows(units: Array) -> Array:
            return matmul(self._rows(units, power), columns)

        if n**2 <= _KEPT:
            product = times_rows(jnp.arange(n))
        else:
            count = -(-(n**2) // sized(_TILE_ON_CPU, _TILE_ON_ACCELERATOR))
            height = -(-n // count)
            tiles = jnp.minimum(jnp.arange(n + -n % height), n - 1).reshape(-1, height)
            # The checkpoint makes a gradient recompute each tile instead of storing them all.
            product = jax.lax.collapse(jax.lax.map(jax.checkpoint(times_rows), tiles), 0, 2)[:n]
        return self.strength**power * product.reshape(x.shape)

    def multiply_row(self, unit: Array, x: Array) -> Array:
        row = self.strength * self._rows(jnp.reshape(unit, 1))
        return matmul(row, x.reshape(len(x), -1)).reshape(x.shape[1:])

    def scaled(self, factor: Array) -> Self:
        return with_members(self, strength=factor * self.strength)

    def absolute(self) -> Self:
        return with_members(self, strength=jnp.abs(self.strength))

    def for_loops(self) -> Any:
        return self.as_graph(self.features) if len(self.features) ** 2 <= _KEPT else self

    def as_graph(self, like: Array) -> Dense:
        n = len(self.features)
        check_dense_size((n, n), like.dtype)
        return Dense.of_matrix(self.strength * self._rows(jnp.arange(n)))

    def product_cost(self, n: int) -> int:
        return n**2

    def check_shape(self, shape: tuple[int, ...]) -> None:
        _check_shape(self.features)
        check_size(self, len(self.features), shape)

    def check_values(self) -> None:
        _check_values(self.features, self.strength)

    def are_valid(self, like: Array) -> Bool[Array, ""]:
        return jnp.isfinite(self.features).all() & jnp.isfinite(self.strength)

    def _rows(self, units: Int[Array, " rows"], power: int = 1) -> Float[Array, "rows n"]:
        """Return the rows of `K**power` for these units, with the strength set to 1."""
        # Expanding the square would allow a matrix product, but is inaccurate for large features.
        selected, others = self.features[units].T[:, :, None], self.features.T[:, None]
        if len(selected) <= _UNROLLED:
            squares = sum((a - b) ** 2 for a, b in zip(selected, others, strict=True))
        else:
            squares = jnp.sum((selected - others) ** 2, axis=0)
        is_diagonal = units[:, None] == jnp.arange(len(self.features))[None]
        return jnp.where(is_diagonal, 0, jnp.exp(-power / 2 * squares))


def _check_shape(features: Any) -> None:
    if features.ndim != 2 or not features.size:
        raise ValueError(
            f"features has shape {features.shape}. Pass a row of features for each unit. An image "
            "must be reshaped to (pixels, features). Use jax.vmap for a batch."
        )


def _check_values(features: Any, strength: Any) -> None:
    check_finite(features, "features", "Fill in missing values, and check for a division by zero.")
    check_scalar(strength, "strength", "finite", np.isfinite)
