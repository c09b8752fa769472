"""The Ising model with dense couplings."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import as_array, cast, float_dtype, unchecked
from ..operators._dense import Dense, check_symmetric
from ..units import Spin
from .model import Model, as_fields


class Ising(Model):
    """The Ising model with dense couplings: p(s) ∝ exp(½ sᵀWs + hᵀs), for spins s = ±1.

    A gradient with respect to `couplings` is symmetric with a zero diagonal, so a gradient step
    keeps the model valid. Each pair of spins has two entries in W, and each entry holds half of the
    derivative for that pair.

    Args:
        couplings: The matrix W, of shape `(n, n)`. It must be symmetric and finite, with a zero
            diagonal.
        fields: The fields h, of shape `(n,)`, or one number for all spins. They are zero by
            default. An infinite field clamps its spin.
        offset: A constant that is added to the log-weight of every state, and so to log Z.

    Examples:
        A field on the first spin also magnetises the second, through their coupling:

        >>> model = pf.Ising([[0.0, 0.5], [0.5, 0.0]], fields=[1.0, 0.0])
        >>> means = pf.solve(model, pf.Exact()).means
        >>> print(f"{means[0]:.2f} {means[1]:.2f}")
        0.76 0.35
    """

    _unnamed_part: ClassVar[str] = "operator"

    def __init__(
        self, couplings: ArrayLike, fields: ArrayLike | None = None, offset: ArrayLike = 0.0
    ) -> None:
        matrix, dtype = as_array(couplings, "couplings"), float_dtype(couplings, fields)
        vector = as_fields(fields, matrix.shape[:1], dtype)
        _check_shapes(matrix, vector)
        matrix = check_symmetric(
            matrix, "For ±1 spins, a diagonal only adds half of its sum to the offset."
        )
        super().__init__(Spin(), Dense.of_matrix(cast(matrix, dtype)), vector, offset)

    @staticmethod
    def of_arrays(couplings: Array, fields: Array, offset: Any) -> "Ising":
        """Build a model from arrays that are known to be valid, skipping the checks."""
        return unchecked(Ising, Spin(), Dense.of_matrix(couplings), fields, offset)

    @property
    def couplings(self) -> Float[Array, "n n"]:
        """The coupling matrix W, of shape `(n, n)`."""
        return self.operator.couplings

    @classmethod
    def from_binary(
        cls, couplings: ArrayLike, fields: ArrayLike | None = None, offset: ArrayLike = 0.0
    ) -> Self:
        """Convert a model of 0/1 variables x to the equivalent model of spins s = 2x - 1.

        The log-weight of the binary model is ½ xᵀJx + bᵀx + offset. The constant from the change of
        variables goes into the new offset, so the weight of every state and log Z are unchanged.

        Args:
            couplings: The matrix J, of shape `(n, n)`. It must be symmetric, with a zero diagonal.
            fields: The vector b, of shape `(n,)`. It is zero by default.
            offset: The constant in the log-weight of the binary model.

        Returns:
            The equivalent `Ising` model.
        """
        binary = cls(couplings, fields, offset)
        weights, pinned = binary.with_valid_tangents().couplings / 4, jnp.isinf(binary.fields)
        shift = weights.sum(axis=1)
        constant = jnp.where(pinned, jnp.sign(binary.fields) * shift, binary.fields / 2) + shift / 2
        return cls(weights, binary.fields / 2 + shift, binary.offset + constant.sum())

    def to_binary(self) -> tuple[Float[Array, "n n"], Float[Array, " n"], Float[Array, ""]]:
        """Return `(couplings, fields, offset)` of the equivalent model of 0/1 variables.

        This is the inverse of `from_binary`.
        """
        weights, pinned = self.with_valid_tangents().couplings, jnp.isinf(self.fields)
        shift = weights.sum(axis=1)
        from_fields = jnp.where(pinned, jnp.where(self.fields > 0, 2 * shift, 0), self.fields)
        return (
            4 * weights,
            2 * (self.fields - shift),
            self.offset + jnp.sum(shift / 2 - from_fields),
        )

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
