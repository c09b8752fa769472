"""The Ising model with dense couplings."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import as_array, cast, float_dtype, unchecked
from ..operators import Dense
from ..operators._symmetric import check_symmetric
from ..units import Spin
from .base import AbstractModel, check_fields


class Ising(AbstractModel):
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

    def __init__(
        self, couplings: ArrayLike, fields: ArrayLike | None = None, offset: ArrayLike = 0.0
    ) -> None:
        dtype = float_dtype(couplings, fields)
        matrix = as_array(couplings, "couplings")
        vector = np.zeros(matrix.shape[:1]) if fields is None else as_array(fields, "fields")
        _check_shapes(matrix, vector)
        self.couplings = cast(_check_values(matrix, vector, offset), dtype)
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

    @property  # type: ignore[misc]
    def units(self) -> Spin:  # type: ignore[override]
        """Spins."""
        return Spin()

    @property  # type: ignore[misc]
    def operator(self) -> Dense:  # type: ignore[override]
        """The couplings."""
        return unchecked(Dense, self.couplings)

    def _check(self, values: bool) -> None:
        _check_shapes(self.couplings, self.fields)
        if values:
            _check_values(self.couplings, self.fields, self.offset)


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


def _check_values(couplings: Any, fields: Any, offset: Any) -> Any:
    check_fields(fields, offset)
    return check_symmetric(couplings, "for ±1 spins it only adds half its sum to the offset")
