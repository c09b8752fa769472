"""Rows in time order, as pairs of a row and the next."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._data.grid import as_grid, is_sparse
from ..._data.table import CategoricalTable, Table
from ..._support.arrays import concrete, float_dtype, matmul
from ..data.inputs import as_counts, as_one_table, as_table, traced_spins
from ..data.moments import Moments
from ..data.rows import Spins, pack

_BLOCKS, _ONE_IN = 20, 5  # so many stretches of time, of which one in five is held out


class Transitions(NamedTuple):
    """Each pair of rows side by side, with its weight: zero where it crosses an end or a gap."""

    cells: Any
    weights: Any
    table: Table  # without rows, if they are traced
    dtype: np.dtype
    valid: Any

    def rows(self, chosen: Any = 1) -> Spins:
        """With weights that sum to 1. Every choice has the same shape, and so compiles nothing."""
        weights = self.weights * chosen
        cells, shares, _ = pack(self.cells, weights / weights.sum(), self.dtype)[0]
        return Spins(cells, shares, complete=True)  # a transition with a gap has no weight

    def held_out(self) -> np.ndarray:
        """Which are in the held-out blocks. Single ones would be told by their neighbours."""
        counts = np.cumsum(self.weights > 0) - 1
        return counts * _BLOCKS // (counts[-1] + 1) % _ONE_IN == _ONE_IN // 2


def as_transitions(data: Any, weights: Any, trials: Any) -> Transitions:
    """`data` is rows, or several trials of them. A transition has the weight of its later row."""
    if isinstance(data, Moments | CategoricalTable):
        raise ValueError("A kinetic fit needs rows of binary data, in time order. Pass those.")
    dtype = float_dtype(data, weights)
    data, parts = _joined(data)
    spins: Any
    valid: Any
    if isinstance(data, jax.core.Tracer):
        spins, valid = traced_spins(data, dtype)
        n = data.shape[1]
        table = Table(np.zeros((0, n), np.int8), (*map(str, range(1, n + 1)),), (("-1", "1"),) * n)
    else:
        table = as_table(data)
        spins, valid = table.spins, True
    library: Any = np if concrete(spins) is not None else jnp
    counts, sound = as_counts(weights, len(spins))
    usable = (spins != 0).all(axis=1)
    usable = usable[:-1] & usable[1:]
    for labels in (x for x in (parts, table.trials, trials) if x is not None):
        labels = labels if isinstance(labels, jax.core.Tracer) else np.asarray(labels)
        if labels.shape != (len(spins),):
            raise ValueError(f"trials has shape {labels.shape}. Pass a label for each row.")
        usable &= labels[:-1] == labels[1:]
    counts = counts[1:] * usable
    if len(spins) < 2 or (concrete(counts) is not None and not counts.any()):
        raise ValueError(
            "No complete row follows another within a trial, so there is no transition to fit. "
            "Pass longer trials, or leave out the columns with many missing cells."
        )
    cells = library.hstack([spins[:-1], spins[1:]])
    return Transitions(cells, counts, table, dtype, valid & sound)


def _joined(data: Any) -> tuple[Any, np.ndarray | None]:
    """The rows of all trials, and each row's trial."""
    if getattr(data, "ndim", 0) == 3:
        return data.reshape(-1, data.shape[2]), np.repeat(np.arange(len(data)), data.shape[1])
    first = data[0] if isinstance(data, list | tuple) and data else None
    if isinstance(first, Table | CategoricalTable):
        tables = [*map(as_table, data)]
        own = (np.zeros(len(x.spins), int) if x.trials is None else x.trials for x in tables)
        return as_one_table(tables), np.hstack([k + len(data) * x for k, x in enumerate(own)])
    if np.ndim(first) != 2:  # type: ignore[arg-type]
        return data, None
    if len({(np.shape(x)[1:], *getattr(x, "columns", ())) for x in data}) > 1:
        raise ValueError("The trials differ in their columns. Give each the same, in one order.")
    return _concatenated(data), np.repeat(np.arange(len(data)), [np.shape(x)[0] for x in data])


def _concatenated(parts: Any) -> Any:
    """With their masks, and the first one's names and orders of categories."""
    if any(isinstance(x, jax.core.Tracer) for x in parts):
        return jnp.concatenate(parts)
    library: Any = np.ma if any(map(np.ma.isMaskedArray, parts)) else np
    rows = library.concatenate([x.toarray() if is_sparse(x) else np.asanyarray(x) for x in parts])
    if not hasattr(parts[0], "columns"):
        return rows
    first = as_grid(parts[0])
    return dataclasses.replace(as_grid(rows, first.names), orders=first.orders)


class Lagged(NamedTuple):
    """The moments of transitions."""

    before: Array  # the means
    after: Array
    covariance: Array  # of the earlier rows
    delayed: Array  # of the later with the earlier


def lagged_moments(rows: Spins, pseudocount: Array) -> Lagged:
    """With a share of uniformly random transitions mixed in."""
    n, means, kept = rows.shape[0] // 2, rows.total(lambda s, w: matmul(w, s)), 1 - pseudocount

    def products(spins: Array, weights: Array) -> Array:
        centred = spins - means[None]
        return matmul(centred.T, weights[:, None] * centred[:, :n])

    extra = kept * jnp.outer(means, means[:n]) + jnp.eye(2 * n, n, dtype=means.dtype)
    both = kept * rows.total(products) + pseudocount * extra
    return Lagged(kept * means[:n], kept * means[n:], both[:n], both[n:])
