"""Three-spin interactions, in addition to dense pairwise couplings."""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._support.arrays import concrete, inner, matmul
from ..units._base import Update
from ..units._table import StateTable
from ._base import probe_vector
from ._beside_pairs import AbstractBesidePairs
from ._colouring import ragged_table
from ._couplings import Scopes, unit_by_unit
from ._dense import Dense
from ._groups import Groups

TRIPLETS = Groups(3, "triplets", "strengths")


class Triplets(AbstractBesidePairs):
    """The terms Σₜ Kₜ sᵢsⱼsₖ + ½ sᵀWs, for spins."""

    triplets: Int[Array, "T 3"]
    strengths: Float[Array, " T"]
    pairs: Dense
    # `for_sweeps` caches each spin's positions in the flattened triplets here, padded with -1.
    places: Int[Array, "n most"] | None = None
    beyond_pairs: ClassVar[tuple[str, str]] = ("this model has triplets", "Weiss, TAP or Exact")

    def product_cost(self, n: int) -> int:
        return self.pairs.product_cost(n) + self.triplets.size

    def scaled(self, factor: Array) -> Self:
        strengths, pairs = factor * self.strengths, self.pairs.scaled(factor)
        return dataclasses.replace(self, strengths=strengths, pairs=pairs)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        TRIPLETS.check_shapes(self.triplets, self.strengths)
        self.pairs.check_shape(shape)

    def check_values(self) -> None:
        self.pairs.check_values()
        TRIPLETS.check_values(self.triplets, self.strengths, len(self.pairs.couplings))

    def mean_log_weight(self, x: Array, axes: int) -> Array:
        first, second, third = self._members(x)
        return self.pairs.mean_log_weight(x, axes) + matmul(self.strengths, first * second * third)

    def pairs_at(self, means: Array) -> Dense:
        """Return the pairwise couplings, plus those from each triplet with one spin at its mean."""
        rows, columns = (jnp.roll(self.triplets.T, shift, axis=0) for shift in (1, 2))
        added, pairs = self.strengths[None] * self._members(means), self.pairs.couplings
        half = jnp.zeros_like(added, shape=pairs.shape).at[rows, columns].add(added)
        return Dense.of_matrix(pairs + half + half.T)

    def variance_beyond_pairs(self, means: Array) -> Array:
        first, second, third = self._members(1 - means**2)
        return inner(self.strengths**2, first * second * third)

    def row_sums(self, like: Array) -> Array:
        return jax.grad(self.mean_log_weight)(probe_vector(like), 1)

    def are_valid(self, like: Array) -> Bool[Array, " n"]:
        sound = TRIPLETS.are_valid(self.triplets, self.strengths, len(like))
        return sound & self.pairs.are_valid(like)

    def influence(self, like: Array, x: Array) -> Array:
        return self.pairs_at(jnp.ones_like(like)).influence(like, x)

    def as_tables(self, like: Array) -> Self:
        return self

    def term_scopes(self, like: Array) -> Scopes | None:
        pairs, triplets = self.pairs.term_scopes(like), concrete(self.triplets)
        return (
            None if pairs is None or triplets is None else (*pairs, *map(tuple, triplets.tolist()))
        )

    def log_tables(self, like: Array, table: StateTable, scopes: Scopes) -> Array:
        pairs = self.pairs.log_tables(like, table, tuple(x for x in scopes if len(x) == 2))
        signs = jnp.array([-1, 1, 1, -1, 1, -1, -1, 1], like.dtype)
        return jnp.concatenate([pairs, jnp.outer(self.strengths, signs).ravel()])

    def left_out(self, like: Array, scopes: Scopes) -> Array:
        listed = np.array([x for x in scopes if len(x) == 3], np.int32).reshape(-1, 3)
        pairs = self.pairs.left_out(like, tuple(x for x in scopes if len(x) == 2))
        return jnp.where(jnp.array_equal(self.triplets, listed), pairs, jnp.nan)

    def highest_log_weight(self, like: Array, table: StateTable) -> Array:
        return self.pairs.highest_log_weight(like, table) + jnp.abs(self.strengths).sum()

    def for_sweeps(self, like: Array) -> Self:
        triplets = concrete(self.triplets)
        if triplets is None or not triplets.size:
            return self
        TRIPLETS.check_values(triplets, self.strengths, len(like))
        places = ragged_table(triplets.ravel(), np.arange(triplets.size), -1, len(like))[0]
        return dataclasses.replace(self, places=places)

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        """Update each spin in turn. Without `places`, each update scans all the triplets."""
        spins, strengths = self.triplets.ravel(), jnp.repeat(self.strengths, 3)
        second, third = (jnp.roll(self.triplets, shift, axis=1).ravel() for shift in (1, 2))

        def local_field(unit: Array, states: Array) -> Array:
            at = jnp.arange(spins.size) if self.places is None else self.places[unit]
            weights = jnp.where((at >= 0) & (spins[at] == unit.astype(int)), strengths[at], 0)
            local = matmul(weights, states[second[at]] * states[third[at]]) + biases[unit]
            return self.pairs.row_times(unit, states) + local[None]

        return unit_by_unit(states, local_field, update)

    def _members(self, x: Array) -> Array:
        """Return the entries of `x` at the three spins of each triplet, shaped `(3, T, ...)`."""
        return x.at[self.triplets.T].get(mode="clip", wrap_negative_indices=False)
