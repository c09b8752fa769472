"""Conversions between the tables, extended tables and coefficients that `layout.py` describes.

Each conversion acts on one unit's axis after another. Its argument and its result are flat arrays,
which concatenate the tensors for all region sizes.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..._support.arrays import matmul, once

_WIDEST = 100  # the most columns of a matrix that acts on several axes at once


class Tensors(NamedTuple):
    """The units of the outer regions, and the number of states per unit."""

    units: tuple[Int[Array, "size regions"], ...]
    q: int

    def size(self, side: int) -> int:
        """Return the length of a flat array whose tensors have axes of this length."""
        return sum(side ** len(units) * units.shape[1] for units in self.units)

    def tables_of(self, coefficients: Array) -> Array:
        """Return the tables that have these coefficients."""
        return self._times(contrasts(self.q), coefficients)

    def coefficients_of_sum(self, cells: Array) -> Array:
        """Sum the tables of each region's subsets, and return the coefficients of that sum."""
        return self._times(np.c_[contrasts(self.q).T / self.q, np.eye(self.q, 1)], cells)

    def log_sums(self, tables: Array, fields: Float[Array, "n q"]) -> Array:
        """Return the extended tables of log-weights, by summing out every subset of the units.

        A unit's field is included only in the cells in which that unit is summed out.
        """

        def extend(x: Array, units: Array) -> Array:
            terms = x + fields[units].T[None, :, None]
            # On a CPU this is several times faster than a reduction over so short an axis.
            total = functools.reduce(jnp.logaddexp, jnp.split(terms, self.q, axis=1))
            return jnp.concatenate([x, once(total)], axis=1)

        return self._along_axes(extend, tables, self.q)

    def sums(self, fields: Float[Array, "n side"]) -> Array:
        """Return for each entry the sum of these fields over the region's units."""
        zeros = jnp.zeros_like(fields, shape=self.size(1))
        return self._along_axes(lambda x, units: x + fields[units].T[None, :, None], zeros, 1)

    def normalised(self, tables: Array, fields: Array) -> tuple[Array, Array]:
        """Return the tables with each table's log Z subtracted, and the sum of all those log Z.

        Each log Z includes `fields`, which must be a result of `sums`.
        """
        parts = self._split(tables, self.q)
        logs = [jax.nn.logsumexp(x, 0, keepdims=True) for x in self._split(tables + fields, self.q)]
        rest = jnp.concatenate([(x - log_z).ravel() for x, log_z in zip(parts, logs, strict=True)])
        return rest, jnp.concatenate(logs, axis=1).sum()

    def _times(self, matrix: np.ndarray, flat: Array) -> Array:
        """Multiply each unit's axis by the matrix. Short axes are taken several at a time."""
        side, results = matrix.shape[1], []
        most = max(int(math.log(_WIDEST, max(side, 2))), 1)
        for group, x in zip(self.units, self._split(flat, side), strict=True):
            for done in range(0, len(group), most):
                count = min(most, len(group) - done)
                joint = jnp.asarray(functools.reduce(np.kron, [matrix] * count), x.dtype)
                x = x.reshape(len(matrix) ** done, side**count, -1)
                x = jax.vmap(matmul, (None, 0))(joint, x) if done else matmul(joint, x[0])
            results.append(x.ravel())
        return jnp.concatenate(results)

    def _along_axes(self, apply: Callable[[Array, Array], Array], flat: Array, side: int) -> Array:
        """Call `apply` for each unit's axis in turn.

        It receives a tensor of shape (earlier axes, this axis, later axes, regions), and the units
        of that axis.
        """
        results = []
        for group, x in zip(self.units, self._split(flat, side), strict=True):
            for k, units in enumerate(group, 1):
                x = apply(x.reshape(-1, side, side ** (len(group) - k), len(units)), units)
            results.append(x.ravel())
        return jnp.concatenate(results)

    def _split(self, flat: Array, side: int) -> list[Array]:
        ends = np.cumsum([side ** len(units) * units.shape[1] for units in self.units])
        parts = zip(jnp.split(flat, ends[:-1]), self.units, strict=True)
        return [x.reshape(-1, units.shape[1]) for x, units in parts]


def contrasts(q: int) -> np.ndarray:
    """Return q orthogonal columns of mean square 1, of which the first is constant."""
    mirror = np.eye(q, 1) + q**-0.5
    return q**0.5 * (mirror * mirror.T / mirror[0] - np.eye(q))
