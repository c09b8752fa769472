"""Couplings that are known only by their products."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._support.arrays import by_unit, epsilon, full_precision, inner, peak
from .._support.trees import offers
from ._dense_links import DenseLinks
from ._links import MAX_TERMS, Graph, Links, Scopes
from ._sparse_links import EDGES, SparseLinks, check_dense_size


class AppliedLinks(Links):
    """(factor·W)**power, for an operator W."""

    operator: Any
    n: int = eqx.field(static=True)
    block: tuple[int, ...] = eqx.field(static=True, default=())
    power: int = eqx.field(static=True, default=1)
    factor: Array | None = None

    @property
    def has_blocks(self) -> bool:
        return bool(self.block)

    @property
    def size(self) -> int:
        return self.n + sum(np.size(x) for x in jax.tree.leaves(self.operator))

    def product(self, x: Array) -> Array:
        return self._rescaled(self._apply(x))

    def raised(self, power: int) -> Self:
        factor = None if self.factor is None else self.factor**power
        return dataclasses.replace(self, power=self.power * power, factor=factor)

    def scaled(self, factor: Array) -> Self:
        return dataclasses.replace(self, factor=self._rescaled(factor))

    def graph(self, like: Array) -> Graph:
        if offers(self.operator, "pairs", "apply"):
            edges, couplings = EDGES.read(*self.operator.pairs(self.n))
            couplings = self._rescaled(jnp.asarray(couplings, like.dtype) ** self.power)
            return SparseLinks(jnp.asarray(edges, jnp.int32), couplings, self.n)
        shape = 2 * (self.n, *self.block)
        check_dense_size(shape, like.dtype)
        identity = jnp.eye(np.prod(shape[: len(shape) // 2]), dtype=like.dtype)
        return DenseLinks(self.product(identity.reshape(shape)))

    @property
    def stores_zeros(self) -> bool:  # type: ignore[override]
        return not offers(self.operator, "pairs", "apply")

    def scopes(self, like: Array) -> Scopes | None:
        return None if self.stores_zeros and self.n > MAX_TERMS**2 else super().scopes(like)

    def valid_units(self, fields: Array) -> Bool[Array, " n"]:
        return super().valid_units(fields).all() & jnp.all(
            jnp.stack([*self.tests(fields).values()])
        )

    def tests(self, fields: Array) -> dict[str, Array]:
        """What can be tested with a few products, by the complaint if it fails."""
        x = self.row_weights(fields) - 1
        y, slack = jnp.roll(x[::-1], 1, axis=0) + x**2, 100 * epsilon(x.dtype) ** (2 / 3)
        (wx, wy), norm = map(self.product, (x, y)), jnp.linalg.norm
        gap = jnp.abs(inner(y, wx) - inner(x, wy)) * self.n**0.5
        # Some columns: the ends, where a boundary goes wrong, and the middle.
        places = np.array([0, self.n // 2, self.n - 1])
        picks = jnp.zeros_like(x, shape=(*x.shape, 3)).at[places, ..., np.arange(3)].set(1)
        picks = picks.at[:, 1:].set(0) if self.block else picks
        columns, squares = self.product(picks), self.raised(2).product(picks)
        own = columns[places, ..., np.arange(3)]
        return {
            "is not symmetric": ~(gap > slack * (norm(y) * norm(wx) + norm(x) * norm(wy))),
            "couples a unit to itself": by_unit(jnp.abs(own) <= slack * peak(columns)).all(),
            "does not square each coupling for power=2": (
                peak(squares - columns**2) <= slack * peak(squares)
            ),
        }

    def _apply(self, x: Array) -> Array:
        """A user's `apply` is given one vector at a time."""
        if x.ndim > 1 + len(self.block):
            return jax.vmap(self._apply, -1, -1)(x)
        with full_precision():
            result = jnp.asarray(self.operator.apply(x, self.power), x.dtype)
        if result.shape != x.shape:
            raise ValueError(
                f"{type(self.operator).__name__}.apply gave shape {result.shape} for x of shape "
                f"{x.shape}. Return an entry for each of x."
            )
        return result

    def _rescaled(self, x: Array) -> Array:
        return x if self.factor is None else self.factor * x


class TrustedLinks(AppliedLinks):
    """For a built-in operator, which is sound by its construction and takes any further axes."""

    def tests(self, fields: Array) -> dict[str, Array]:
        return {"is not symmetric": self.operator._is_symmetric()}

    def _apply(self, x: Array) -> Array:
        return self.operator._product(x, self.power)
