"""A potential on the number of spins at +1, in addition to dense pairwise couplings."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._support.arrays import concrete, matmul
from .._support.checks import check_finite
from ..units._base import Update
from ..units._table import StateTable
from ._beside_pairs import AbstractBesidePairs
from ._dense import Dense


class Counts(AbstractBesidePairs):
    """The terms V[K] + ½ sᵀWs for spins, where K is the number of spins at +1."""

    pairs: Dense
    potential: Float[Array, " n+1"]
    beyond_pairs: ClassVar[tuple[str, str]] = (
        "this model has a potential on the number of spins at +1",
        "Weiss, Exact or plefka.infer",
    )

    def scaled(self, factor: Array) -> Self:
        pairs, potential = self.pairs.scaled(factor), factor * self.potential
        return dataclasses.replace(self, pairs=pairs, potential=potential)

    def absolute(self) -> Self:
        # A local field contains a difference of two entries of the potential, so its rounding error
        # scales with the entries rather than with their difference.
        rising = jnp.abs(self.potential).max() * jnp.arange(len(self.potential))
        return dataclasses.replace(self, pairs=self.pairs.absolute(), potential=2 * rising)

    def mean_log_weight(self, x: Array, axes: int) -> Array:
        from_counts = matmul(jnp.moveaxis(count_distribution(x), 0, -1), self.potential)
        return self.pairs.mean_log_weight(x, axes) + from_counts

    def state_log_weight(self, columns: Array, axes: int) -> Array:
        from_counts = _at(self.potential, count_active(columns))
        return self.pairs.mean_log_weight(columns, axes) + from_counts

    def induced_fields(self, columns: Array, axes: int) -> Array:
        others = count_active(columns)[None] - (columns > 0)
        return self.pairs.multiply(columns) + count_fields(self.potential, others)

    def pairs_at(self, means: Array) -> None:
        """Return None, because the second order of Plefka's expansion is not implemented here."""

    def row_sums(self, like: Array) -> Array:
        return self.pairs.row_sums(like) + jnp.diff(self.potential).mean() / 2

    def influence(self, like: Array, x: Array) -> Array:
        return self.pairs.influence(like, x)

    def highest_log_weight(self, like: Array, table: StateTable) -> Array:
        return self.pairs.highest_log_weight(like, table) + self.potential.max()

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        """Update each spin in turn, keeping a running count of the spins at +1.

        A mean-field sweep passes means instead of states. The potential is then evaluated at the
        mean count of the other spins, rounded to an integer.
        """

        def visit(unit: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            states, total = carry
            old, bias = (jax.lax.dynamic_slice_in_dim(x, unit, 1) for x in (states, biases))
            rest = total - old
            local = count_fields(self.potential, jnp.round((rest + len(states) - 1) / 2))
            new = update(local + self.pairs.row_times(unit, states) + bias, unit[None])
            return jax.lax.dynamic_update_slice_in_dim(states, new, unit, 0), rest + new

        start = states, states.sum(axis=0, keepdims=True)
        return jax.lax.fori_loop(np.uint32(0), np.uint32(len(states)), visit, start)[0]

    def check_shape(self, shape: tuple[int, ...]) -> None:
        self.pairs.check_shape(shape)
        if self.potential.shape != (shape[0] + 1,):
            raise ValueError(
                f"potential has shape {self.potential.shape}, for {shape[0]:,} spins. Pass "
                f"{shape[0] + 1:,} numbers, one for each count of spins at +1, starting from 0."
            )

    def check_values(self) -> None:
        self.pairs.check_values()
        if (known := concrete(self.potential)) is not None:
            check_finite(known, "potential")

    def are_valid(self, like: Array) -> Bool[Array, " n"]:
        return self.pairs.are_valid(like) & jnp.isfinite(self.potential).all()


def count_active(columns: Array) -> Array:
    """Return the number of spins at +1 in each column of states."""
    return jnp.sum(columns > 0, axis=0, dtype=jnp.int32)


def count_fields(potential: Array, others: Array) -> Array:
    """Return the field that the potential exerts on a spin when `others` other spins are +1."""
    return _at(jnp.diff(potential) / 2, others)


def count_distribution(means: Float[Array, " n *columns"]) -> Float[Array, " n+1 *columns"]:
    """Return the probability of each number of spins at +1, if the spins are independent."""

    def add_spin(p: Array, mean: Array) -> tuple[Array, None]:
        up, down = (1 + mean[None]) / 2, (1 - mean[None]) / 2
        return down * p + up * jnp.roll(p, 1, axis=0), None

    none_yet = jnp.zeros_like(means, shape=(len(means) + 1, *means.shape[1:])).at[0].set(1)
    return jax.lax.scan(add_spin, none_yet, means)[0]


def _at(table: Array, counts: Any) -> Array:
    indices = counts.astype(jnp.int32)
    return jnp.asarray(table).at[indices].get(mode="clip", wrap_negative_indices=False)
