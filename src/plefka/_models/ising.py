"""The Ising model with dense couplings."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import as_array, cast, float_dtype, unchecked
from ..operators._dense import Dense, check_symmetric
from ..units import Spin
from .model import Model, as_fields


class Ising(Model):
    """Spins with dense couplings: p(s) ∝ exp(½ sᵀWs + hᵀs) for s = ±1.

    Args:
        couplings: W, of shape `(n, n)`: symmetric, finite, and zero on the diagonal.
        fields: h, of shape `(n,)`, or one number for all; zero by default. An infinite field
            clamps its spin.
        offset: A constant log-weight. It is part of log Z.

    A gradient by `couplings` is symmetric with a zero diagonal, so a gradient step keeps the
    model valid. Each of a pair's two entries holds half of the pair's derivative.
    """

    _unnamed_part: ClassVar[str] = "operator"

    def __init__(
        self, couplings: ArrayLike, fields: ArrayLike | None = None, offset: ArrayLike = 0.0
    ) -> None:
        matrix, dtype = as_array(couplings, "couplings"), float_dtype(couplings, fields)
        vector = as_fields(fields, matrix.shape[:1], dtype)
        _check_shapes(matrix, vector)
        matrix = check_symmetric(matrix, "for ±1 spins it only adds half its sum to the offset")
        super().__init__(Spin(), Dense.of_matrix(cast(matrix, dtype)), vector, offset)

    @staticmethod
    def of_arrays(couplings: Array, fields: Array, offset: Any) -> "Ising":
        """Return the model of arrays that are known to be valid, without the checks."""
        return unchecked(Ising, Spin(), Dense.of_matrix(couplings), fields, offset)

    @property
    def couplings(self) -> Float[Array, "n n"]:
        """The matrix W."""
        return self.operator.couplings

    @classmethod
    def from_binary(
        cls, couplings: ArrayLike, fields: ArrayLike | None = None, offset: ArrayLike = 0.0
    ) -> Self:
        """Return the model whose log-weight is ½ xᵀJx + bᵀx + offset for x = (s + 1)/2 in {0, 1}.

        The constant goes into `offset`, so every state keeps its weight, and log Z its value.
        """
        binary = cls(couplings, fields, offset)
        weights, pinned = binary.with_valid_tangents().couplings / 4, jnp.isinf(binary.fields)
        shift = weights.sum(axis=1)
        constant = jnp.where(pinned, jnp.sign(binary.fields) * shift, binary.fields / 2) + shift / 2
        return cls(weights, binary.fields / 2 + shift, binary.offset + constant.sum())

    def to_binary(self) -> tuple[Float[Array, "n n"], Float[Array, " n"], Float[Array, ""]]:
        """Return `(couplings, fields, offset)` in 0/1 coding. This inverts `from_binary`."""
        weights, pinned = self.with_valid_tangents().couplings, jnp.isinf(self.fields)
        shift = weights.sum(axis=1)
        own = jnp.where(pinned, jnp.where(self.fields > 0, 2 * shift, 0), self.fields)
        return 4 * weights, 2 * (self.fields - shift), self.offset + jnp.sum(shift / 2 - own)

    def _size(self, batch_axes: int) -> str:
        return f"{self.fields.shape[batch_axes]:,} spins"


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
