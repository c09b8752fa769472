"""Low-rank (Hebbian) couplings, which are stored as patterns rather than as a matrix."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from .._support.arrays import aligned, as_array, cast, float_dtype, matmul, without_diagonal
from .._support.checks import check_finite
from ..units._base import Update
from ._base import AbstractOperator, as_operand, check_dense_size, check_size, probe_vector
from ._dense import Dense

_CELLS = 2**22  # The most entries of W that are held in memory at once.


class _Patterns(eqx.Module):
    """A mixin for the operators whose W is ±ξᵀξ without its diagonal."""

    patterns: Float[Array, "p n"]
    _sign: ClassVar[int]

    def __init__(self, patterns: ArrayLike) -> None:
        array = as_array(patterns, "patterns")
        _check_shape(array)
        check_finite(array, "patterns")
        self.patterns = cast(array, float_dtype(patterns))

    def apply(self, x: ArrayLike, power: int = 1) -> Array:
        """Return `(W**power) @ x`, where `power` is applied to each coupling separately.

        `x` has the units on its first axis, and may have any further axes.
        """
        return _Patterns.multiply(self, as_operand(self, x), power)  # type: ignore[arg-type]

    def multiply(self, x: Array, power: int = 1) -> Array:
        xi, columns = self.patterns, x.reshape(len(x), -1)

        def by_squares(column: Array) -> Array:
            return jnp.sum(xi * matmul(matmul(xi * column[None], xi.T), xi), axis=0)

        @jax.checkpoint
        def by_row(unit_patterns: Array) -> Array:
            return matmul(matmul(unit_patterns, xi) ** power, columns)

        if power == 1:
            whole = matmul(matmul(xi, columns).T, xi).T
        elif power == 2:
            whole = jax.vmap(by_squares, 1, 1)(columns)
        else:
            whole = jax.lax.map(by_row, xi.T, batch_size=max(1, _CELLS // len(x)))
        product = whole.reshape(x.shape) - aligned(jnp.sum(xi**2, axis=0) ** power, x) * x
        return product if self._sign**power == 1 else -product

    def as_graph(self, like: Array) -> Dense:
        check_dense_size(2 * like.shape[:1], like.dtype)
        xi = self.patterns
        return Dense.of_matrix(without_diagonal(self._sign * matmul(xi.T, xi)))

    @property
    def stored_patterns(self) -> tuple[int, Array]:
        return self._sign, self.patterns

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        """Update each unit in turn in O(p) time, by tracking the overlaps with the patterns."""
        xi, n = self.patterns, len(states)

        def visit(overlaps: Array, item: tuple[Array, ...]) -> tuple[Array, Array]:
            unit, entries, bias, state = item
            entries = aligned(entries, overlaps)
            others = overlaps - entries * state[None]
            new = update((self._sign * jnp.sum(entries * others, axis=0) + bias)[None], unit[None])
            return others + entries * new, new[0]

        overlaps = matmul(xi, states.reshape(n, -1)).reshape(-1, *states.shape[1:])
        return jax.lax.scan(visit, overlaps, (jnp.arange(n), xi.T, biases, states))[1]

    def check_shape(self, shape: tuple[int, ...]) -> None:
        _check_shape(self.patterns)
        check_size(self, self.patterns.shape[1], shape)  # type: ignore[arg-type]

    def check_values(self) -> None:
        check_finite(self.patterns, "patterns")

    def are_valid(self, like: Array) -> Bool[Array, " n"]:
        return jnp.isfinite(self.multiply(probe_vector(like)))


class LowRank(_Patterns, AbstractOperator):
    """Low-rank (Hebbian) couplings W = ξᵀξ with the diagonal removed, stored in O(pn) memory.

    A product with W costs O(pn), a product with its elementwise square O(p²n), and a product with a
    higher power O(pn²).

    Args:
        patterns: The matrix ξ of shape `(p, n)`, with one pattern per row. For a Hopfield network,
            pass ±1 patterns divided by √n.
    """

    _sign: ClassVar[int] = 1


class NegativeLowRank(_Patterns, AbstractOperator):
    """Low-rank couplings W = -ξᵀξ with the diagonal removed, stored in O(pn) memory.

    These couplings arise from p noisy linear measurements of the units, as in `linear_regression`.
    A product with W costs O(pn), a product with its elementwise square O(p²n), and a product with a
    higher power O(pn²).

    Args:
        patterns: The matrix ξ of shape `(p, n)`, with one measurement vector per row.
    """

    _sign: ClassVar[int] = -1


def _check_shape(patterns: Any) -> None:
    if patterns.ndim != 2 or not patterns.size:
        raise ValueError(
            f"patterns has shape {patterns.shape}. Pass a matrix with one pattern per row, and use "
            "jax.vmap for a batch."
        )
