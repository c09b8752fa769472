"""Hebbian couplings, which are never formed."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from .._support.arrays import aligned, as_array, cast, float_dtype, matmul
from .._support.checks import check_finite
from ..units._states import Update
from ._applied import TrustedLinks
from ._base import AbstractOperator
from ._links import Links

_CELLS = 2**22  # of the rows of W that exist at once


class LowRank(AbstractOperator):
    """W = ξᵀξ without its diagonal, for patterns ξ of shape `(p, n)`, in O(pn) memory.

    For a Hopfield network, divide ±1 patterns by √n. A product costs O(pn), one with W² O(p²n), and
    one with a higher power O(pn²).
    """

    patterns: Float[Array, "p n"]

    def __init__(self, patterns: ArrayLike) -> None:
        array = as_array(patterns, "patterns")
        _check(array, values=True)
        self.patterns = cast(array, float_dtype(patterns))

    def apply(self, x: ArrayLike, power: int = 1) -> Array:
        """`(W**power) @ x`, for x with any further axes."""
        return self._apply(x, power)

    def _product(self, x: Array, power: int) -> Array:
        xi, columns = self.patterns, x.reshape(len(x), -1)

        def by_squares(column: Array) -> Array:
            return jnp.sum(xi * matmul(matmul(xi * column[None], xi.T), xi), axis=0)

        @jax.checkpoint
        def by_row(own: Array) -> Array:
            return matmul(matmul(own, xi) ** power, columns)

        if power == 1:
            whole = matmul(matmul(xi, columns).T, xi).T
        elif power == 2:
            whole = jax.vmap(by_squares, 1, 1)(columns)
        else:
            whole = jax.lax.map(by_row, xi.T, batch_size=max(1, _CELLS // len(x)))
        return whole.reshape(x.shape) - aligned(jnp.sum(xi**2, axis=0) ** power, x) * x

    def _is_symmetric(self) -> Bool[Array, ""]:
        return jnp.array(True)

    def _links(self, n: int) -> Links:
        return _LowRankLinks(self, n)

    def _check(self, shape: tuple[int, ...], values: bool) -> None:
        _check(self.patterns, values)
        self._check_size(self.patterns.shape[1], shape)


def _check(patterns: Any, values: bool) -> None:
    if patterns.ndim != 2 or not patterns.size:
        raise ValueError(
            f"patterns has shape {patterns.shape}. Pass one pattern a row, and use jax.vmap for a "
            "batch."
        )
    if values:
        check_finite(patterns, "patterns")


class _LowRankLinks(TrustedLinks):
    def for_sweeps(self, like: Array) -> Self:
        return self

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        """The overlaps with the patterns are kept up to date, at O(p) a unit."""
        xi = self.operator.patterns

        def visit(overlaps: Array, item: tuple[Array, ...]) -> tuple[Array, Array]:
            unit, own, bias, state = item
            own = aligned(own, overlaps)
            others = overlaps - own * state[None]
            local = self._rescaled(jnp.sum(own * others, axis=0)) + bias
            new = update(local[None], unit[None])
            return others + own * new, new[0]

        overlaps = matmul(xi, states.reshape(self.n, -1)).reshape(-1, *states.shape[1:])
        return jax.lax.scan(visit, overlaps, (jnp.arange(self.n), xi.T, biases, states))[1]
