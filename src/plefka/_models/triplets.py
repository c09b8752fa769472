"""The Ising model with three-spin terms."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._support.arrays import (
    as_array,
    as_indices,
    cast,
    concrete,
    float_dtype,
    inner,
    matmul,
    unchecked,
)
from .._support.memory import check_device_memory
from .._support.summary import span
from ..operators import Dense
from ..operators._colouring import ragged_table
from ..operators._dense_links import DenseLinks
from ..operators._groups import Groups
from ..operators._links import Graph, Links, Scopes, unit_by_unit
from ..units import Spin
from ..units._states import Update
from ..units._table import Table
from .base import AbstractModel
from .ising import Ising

_TRIPLETS = Groups(3, "triplets", "strengths")


class TripletIsing(AbstractModel):
    """p(s) ∝ exp(Σₜ Kₜ sᵢsⱼsₖ + ½ sᵀWs + hᵀs) over triplets t = (i, j, k), for s = ±1.

    Args:
        triplets: Spin numbers from 0, of shape `(T, 3)`. Each triplet appears once, in any order.
        strengths: K, of shape `(T,)`, or one number for all.
        couplings: W, of shape `(n, n)`, as for `Ising`; zero by default.
        fields: h, of shape `(n,)`. By default zero, up to the highest spin that is named.
        offset: A constant log-weight. It is part of log Z.

    The triplets are integers, so differentiate a whole model with `equinox.filter_grad`.
    """

    triplets: Int[Array, "T 3"]
    strengths: Float[Array, " T"]
    couplings: Float[Array, "n n"]
    fields: Float[Array, " n"]
    offset: Float[Array, ""]

    def __init__(
        self,
        triplets: ArrayLike,
        strengths: ArrayLike,
        couplings: ArrayLike | None = None,
        fields: ArrayLike | None = None,
        offset: ArrayLike = 0.0,
    ) -> None:
        dtype = float_dtype(strengths, couplings, fields)
        members, values = _TRIPLETS.read(triplets, strengths)
        if couplings is None:
            n = len(_TRIPLETS.zero_fields(members)) if fields is None else np.size(fields)
            check_device_memory(3 * n**2 * dtype.itemsize, f"Coupling {n:,} spins", "Use fewer.")
            couplings = np.zeros((n, n), dtype)
        pairs = Ising(as_array(couplings, "couplings"), fields, offset)
        _TRIPLETS.check_values(members, values, len(pairs.fields))
        self.triplets = as_indices(members)
        self.strengths = cast(values, dtype)
        self.couplings = cast(pairs.couplings, dtype)
        self.fields = cast(pairs.fields, dtype)
        self.offset = cast(offset, dtype)

    @property  # type: ignore[misc]
    def units(self) -> Spin:  # type: ignore[override]
        """Spins."""
        return Spin()

    @property  # type: ignore[misc]
    def operator(self) -> Dense:  # type: ignore[override]
        """The pairs. The triplets are a further term of the log-weight."""
        return unchecked(Dense, self.couplings)

    def _size(self, batch_axes: int) -> str:
        count = self.strengths.shape[-1]
        return f"{super()._size(batch_axes)}, {count:,} triplets of {span(self.strengths)}"

    def _links(self, pairs: Links) -> Links:
        return _TripletLinks(DenseLinks(pairs.matrix(self.fields)), self.triplets, self.strengths)

    def _check(self, values: bool) -> None:
        _TRIPLETS.check_shapes(self.triplets, self.strengths)
        unchecked(Ising, self.couplings, self.fields, self.offset)._check(values)
        if values:
            _TRIPLETS.check_values(self.triplets, self.strengths, self.fields.size)


class _TripletLinks(Links):
    pairs: DenseLinks
    triplets: Int[Array, "T 3"]
    strengths: Float[Array, " T"]
    places: Int[Array, "n most"] | None = None  # where each spin stands in the flattened triplets
    is_pairwise: ClassVar[bool] = False
    stores_zeros: ClassVar[bool] = True

    @property
    def size(self) -> int:
        return self.pairs.size + self.triplets.size

    def product(self, x: Array) -> Array:
        return self.pairs.product(x)

    def raised(self, power: int) -> Links:
        return self.pairs.raised(power)

    def scaled(self, factor: Array) -> Links:
        return _TripletLinks(self.pairs.scaled(factor), self.triplets, factor * self.strengths)

    def graph(self, like: Array) -> Graph:
        raise ValueError(
            "This is defined for units that are coupled in pairs, and the model has triplets. Use "
            "Weiss, TAP or Exact."
        )

    def weight(self, x: Array, axes: int) -> Array:
        first, second, third = self._members(x)
        return self.pairs.weight(x, axes) + matmul(self.strengths, first * second * third)

    def at_means(self, means: Array) -> Links:
        """The pairs, with what each triplet adds to them when its third spin is at its mean."""
        rows, columns = (jnp.roll(self.triplets.T, shift, axis=0) for shift in (1, 2))
        added, pairs = self.strengths[None] * self._members(means), self.pairs.couplings
        half = jnp.zeros_like(added, shape=pairs.shape).at[rows, columns].add(added)
        return DenseLinks(pairs + half + half.T)

    def variance_beyond_pairs(self, means: Array) -> Array:
        first, second, third = self._members(1 - means**2)
        return inner(self.strengths**2, first * second * third)

    def row_sums(self, fields: Array) -> Array:
        return jax.grad(self.weight)(self.row_weights(fields), 1)

    def valid_units(self, fields: Array) -> Bool[Array, " n"]:
        sound = _TRIPLETS.are_valid(self.triplets, self.strengths, len(fields))
        return sound & self.pairs.valid_units(fields)

    def influence(self, like: Array, x: Array) -> Array:
        return self.at_means(jnp.ones_like(like)).influence(like, x)

    def scopes(self, like: Array) -> Scopes | None:
        pairs, triplets = self.pairs.scopes(like), concrete(self.triplets)
        return (
            None if pairs is None or triplets is None else (*pairs, *map(tuple, triplets.tolist()))
        )

    def tables(self, like: Array, table: Table, scopes: Scopes) -> Array:
        pairs = self.pairs.tables(like, table, tuple(x for x in scopes if len(x) == 2))
        signs = jnp.array([-1, 1, 1, -1, 1, -1, -1, 1], like.dtype)
        return jnp.concatenate([pairs, jnp.outer(self.strengths, signs).ravel()])

    def left_out(self, like: Array, scopes: Scopes) -> Array:
        listed = np.array([x for x in scopes if len(x) == 3], np.int32).reshape(-1, 3)
        pairs = self.pairs.left_out(like, tuple(x for x in scopes if len(x) == 2))
        return jnp.where(jnp.array_equal(self.triplets, listed), pairs, jnp.nan)

    def ceiling(self, like: Array, table: Table) -> Array:
        return self.pairs.ceiling(like, table) + jnp.abs(self.strengths).sum()

    def for_sweeps(self, like: Array) -> Links:
        triplets = concrete(self.triplets)
        if triplets is None or not triplets.size:
            return self
        _TRIPLETS.check_values(triplets, self.strengths, len(like))
        places = ragged_table(triplets.ravel(), np.arange(triplets.size), -1, len(like))[0]
        return dataclasses.replace(self, places=places)

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        """Without `places`, each spin looks through all the triplets."""
        spins, strengths = self.triplets.ravel(), jnp.repeat(self.strengths, 3)
        second, third = (jnp.roll(self.triplets, shift, axis=1).ravel() for shift in (1, 2))

        def local_field(unit: Array, states: Array) -> Array:
            own = jnp.arange(spins.size) if self.places is None else self.places[unit]
            weights = jnp.where((own >= 0) & (spins[own] == unit.astype(int)), strengths[own], 0)
            local = matmul(weights, states[second[own]] * states[third[own]]) + biases[unit]
            return self.pairs.row(unit, states) + local[None]

        return unit_by_unit(states, local_field, update)

    def _members(self, x: Array) -> Array:
        """For each place in a triplet, and each triplet, that spin's entry of x."""
        return x.at[self.triplets.T].get(mode="clip", wrap_negative_indices=False)
