"""What all families of ±1 spins that are coupled in pairs share."""

import abc
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._fixed_point.linear import Operator
from .._support.arrays import inner
from .binary import AbstractBinaryModel


class AbstractSpinModel(AbstractBinaryModel):
    """p(s) ∝ exp(½ sᵀWs + hᵀs + offset) for s = ±1, however W is stored.

    An arc is a pair of spins in one direction, from its source to its target. An array over the
    arcs has a layout of the family's choosing, and may hold pairs whose coupling is zero.
    """

    @abc.abstractmethod
    def _row_product(self, unit: Array, x: Array) -> Array:
        """(W @ x)[unit], at the cost of one row."""

    @abc.abstractmethod
    def _arcs(self) -> Array:
        """The coupling of each arc."""

    @abc.abstractmethod
    def _at_sources(self, x: Array) -> Array:
        """For each arc, its source's entry of x."""

    @abc.abstractmethod
    def _into_targets(self, arcs: Array) -> Array:
        """For each spin, the sum over the arcs that end there."""

    @abc.abstractmethod
    def _reversed(self, arcs: Array) -> Array:
        """For each arc, the entry of the opposite one."""

    @abc.abstractmethod
    def _like_couplings(self, arcs: Array) -> Array:
        """In the shape of `couplings`: for each pair (i, j), the entry of the arc from j to i."""

    @abc.abstractmethod
    def _matrix(self, arcs: Array) -> Array:
        """The arcs as a matrix, with a row for each target."""

    @abc.abstractmethod
    def _edge_list(self) -> tuple[np.ndarray, np.ndarray]:
        """On the host: each coupled pair once as a row, and its coupling."""

    def _without(self, units: Array) -> Self:
        """The model with the couplings of these units set to zero."""
        cut = self._at_sources(units)
        cut = self._like_couplings(cut | self._reversed(cut))
        return self._with_couplings(jnp.where(cut, 0, self.couplings))

    def _dense_for(self, user: str) -> Any:
        return self.to_dense()

    def _fluctuation(self, means: Array) -> Array:
        v = 1 - means**2
        return inner(v, self._raised(2)._product(v)) / 2

    def _feedback(self, means: Array) -> tuple[Operator, Array]:
        v, squared = 1 - means**2, self._raised(2)
        return lambda y: v * squared._product(v * y), jnp.ones_like(v)

    def _pair_tables(self, slopes: Array, means: Array) -> Array:
        def ends(x: Array) -> list[Array]:
            arcs = self._at_sources(x)
            return [self._like_couplings(y)[..., None, None] for y in (self._reversed(arcs), arcs)]

        (i, j), (first, second) = ends(jnp.arange(means.size)), ends(means)
        products = jnp.where(i == j, 1, self._entries_a_pair * slopes[..., None, None])
        signs = np.mgrid[-1:2:2, -1:2:2].astype(means.dtype)
        a, b = (jax.lax.broadcast_to_rank(x, i.ndim) for x in signs)
        return (1 + a * first + b * second + a * b * products) / 4
