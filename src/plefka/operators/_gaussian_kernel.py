"""Couplings that fall off with the distance between the units' features."""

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

_KEPT = 2**22  # a kernel of up to this many entries is one tile, which a solve computes only once
_TILE_ON_CPU, _TILE_ON_ACCELERATOR = 2**19, 2**24  # entries in one tile of a larger kernel
_UNROLLED = 16  # the most features whose squared differences are added up term by term


class GaussianKernel(AbstractOperator):
    """Couples every two units by K[i, j] = strength · exp(-|fᵢ - fⱼ|²/2), for features f.

    A product is exact. It computes K a few rows at a time, so it takes O(n²d) time but little
    memory, and so does its gradient. Up to 2,048 units, a solve computes K once and keeps it.

    Args:
        features: Of shape `(n, d)`, such as the position and the colour of each pixel. Divide each
            feature by the distance over which units should interact.
        strength: The coupling of two units with the same features.
    """

    features: Float[Array, "n d"]
    strength: Float[Array, ""]

    def __init__(self, features: ArrayLike, strength: ArrayLike) -> None:
        array, dtype = as_array(features, "features"), float_dtype(features, strength)
        _check_shape(array)
        _check_values(array, strength)
        self.features, self.strength = cast(array, dtype), cast(strength, dtype)

    def apply(self, x: ArrayLike, power: int = 1) -> Array:
        """Return `(K**power) @ x`, for x with any further axes."""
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
            # A gradient computes each tile again, rather than keep them all.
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
        """Return these units' rows of `K**power`, at a strength of 1."""
        # Expanding the square would allow a matrix product, but loses digits far from the origin.
        own, others = self.features[units].T[:, :, None], self.features.T[:, None]
        if len(own) <= _UNROLLED:
            squares = sum((a - b) ** 2 for a, b in zip(own, others, strict=True))
        else:
            squares = jnp.sum((own - others) ** 2, axis=0)
        is_diagonal = units[:, None] == jnp.arange(len(self.features))[None]
        return jnp.where(is_diagonal, 0, jnp.exp(-power / 2 * squares))


def _check_shape(features: Any) -> None:
    if features.ndim != 2 or not features.size:
        raise ValueError(
            f"features has shape {features.shape}. Pass a row of features for each unit, with an "
            "image reshaped to (pixels, features), and use jax.vmap for a batch."
        )


def _check_values(features: Any, strength: Any) -> None:
    check_finite(features, "features", "Fill in missing values, and divide by no zero.")
    check_scalar(strength, "strength", "finite", np.isfinite)
