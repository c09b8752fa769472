"""A coupling for every pair."""

import itertools
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._fixed_point.implicit import spoil_unless
from .._support.arrays import aligned, concrete, matmul, matvec
from ..units._states import Update
from ..units._table import Table
from ._links import MAX_TERMS, Graph, Scopes, unit_by_unit
from ._symmetric import is_symmetric

_FEW = 20  # units


class DenseLinks(Graph):
    """The arcs are (target, source)."""

    couplings: Array
    entries_a_pair: ClassVar[int] = 2
    stores_zeros: ClassVar[bool] = True

    @property
    def has_blocks(self) -> bool:
        return self.couplings.ndim == 4

    def product(self, x: Array) -> Array:
        return _times(self.couplings, x)

    def row_product(self, unit: Array, x: Array) -> Array:
        return self.row(unit, x)[0]

    def row(self, unit: Array, x: Array) -> Array:
        """The same with a first axis of one."""
        return _times(jax.lax.dynamic_slice_in_dim(self.couplings, unit, 1), x)

    def row_weights(self, fields: Array) -> Array:
        # Under vmap, each matrix then has its own vector. To multiply them all by one shared
        # vector, XLA would transpose them.
        return super().row_weights(fields) + 0 * self.couplings[(0,) * self.couplings.ndim]

    def valid_units(self, fields: Array) -> Bool[Array, " n"]:
        return is_symmetric(self.couplings, self.row_sums(fields), self.row_weights(fields))

    def scopes(self, like: Array) -> Scopes | None:
        known, n = concrete(self.couplings), len(like)
        if known is None or n <= _FEW:  # then no values ever need another program
            return tuple(itertools.combinations(range(n), 2)) if n <= MAX_TERMS else None
        coupled = known.any(axis=(1, 3)) if self.has_blocks else known != 0
        if np.count_nonzero(coupled) > 2 * MAX_TERMS * n:
            return None
        return tuple(map(tuple, np.argwhere(np.triu(coupled, 1)).tolist()))

    def tables(self, like: Array, table: Table, scopes: Scopes) -> Array:
        return self.arc_tables(table)[*np.array(scopes, int).reshape(-1, 2).T].ravel()

    def left_out(self, like: Array, scopes: Scopes) -> Array:
        listed, arcs = np.eye(len(like), dtype=bool), self.arcs()
        listed[*np.array(scopes, int).reshape(-1, 2).T] = True
        return _must_be_zero(jnp.where(aligned(listed | listed.T, arcs), 0, arcs))

    def for_sweeps(self, like: Array) -> Self:
        return self

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        def local_field(unit: Array, states: Array) -> Array:
            return self.row(unit, states) + jax.lax.dynamic_slice_in_dim(biases, unit, 1)

        return unit_by_unit(states, local_field, update)

    def arcs(self) -> Array:
        return self.like_couplings(self.couplings)

    def at_sources(self, x: Array) -> Array:
        return jnp.broadcast_to(x, (len(x), *x.shape))

    def into_targets(self, arcs: Array) -> Array:
        return arcs.sum(axis=1)

    def reversed(self, arcs: Array) -> Array:
        return arcs.swapaxes(0, 1)

    def by_pair(self, arcs: Array) -> Array:
        return arcs

    def like_couplings(self, arcs: Array) -> Array:
        return arcs.swapaxes(1, 2) if arcs.ndim == 4 else arcs

    def as_matrix(self, arcs: Array) -> Array:
        return self.like_couplings(arcs)

    def matrix(self, like: Array) -> Array:
        return self.couplings

    def edge_list(self) -> tuple[np.ndarray, np.ndarray]:
        upper = np.triu(self.couplings, 1)
        return np.argwhere(upper), upper[upper != 0]


@jax.custom_jvp
def _must_be_zero(x: Array) -> Array:
    return jnp.where(jnp.any(x != 0), jnp.nan, jnp.zeros((), x.dtype))


_must_be_zero.defjvps(lambda dx, _, x: spoil_unless(jnp.array(False), dx).sum())


def _times(rows: Array, x: Array) -> Array:
    half = rows.ndim // 2
    if half == 1 and x.ndim <= 2:
        return matmul(rows, x) if x.ndim == 2 else matvec(rows, x)
    matrix = jax.lax.collapse(jax.lax.collapse(rows, half), 0, half)
    return matmul(matrix, x.reshape(matrix.shape[1], -1)).reshape(len(rows), *x.shape[1:])
