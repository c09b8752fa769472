"""Scalar units of several kinds."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._support.checks import check_count, check_instance
from .._support.noise import Seed
from ._base import AbstractUnits, law_of
from ._clamp import NEVER
from ._law import Law
from ._states import Update
from ._table import Table


class Stacked(AbstractUnits):
    """Runs of scalar units, one after another: `Stacked((Gaussian(), 784), (Binary(), 100))`.

    It has the extras that all its `parts` have. `counts` holds the length of each run.
    """

    parts: tuple[AbstractUnits, ...]
    counts: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, *runs: tuple[AbstractUnits, int]) -> None:
        if not runs or not all(isinstance(run, tuple | list) and len(run) == 2 for run in runs):
            raise ValueError("Stacked takes pairs. Pass Stacked((units, count), (units, count)).")
        for units, _ in runs:
            check_instance(units, AbstractUnits, "Each part", "plefka.units.Gaussian()")
        self.parts = tuple(units for units, _ in runs)
        self.counts = tuple(check_count(count, "Each count") for _, count in runs)

    def log_partition(self, field: Array, beta: Array) -> Array:
        """Each unit's own, for one field or for one at each unit."""
        fields = jnp.broadcast_to(field, sum(self.counts))
        return self._law(fields.shape, jnp.asarray(beta, fields.dtype)).log_partition(fields)

    def _law(self, shape: tuple[int, ...], beta: Any) -> Law:
        return _StackedLaw(self, shape, beta)

    def _check(self, shape: tuple[int, ...]) -> None:
        if shape != (sum(self.counts),):
            raise ValueError(
                f"fields has shape {shape}, but the stack has {sum(self.counts)} scalar units. "
                "Pass one field for each."
            )
        for units, count in zip(self.parts, self.counts, strict=True):
            units._check((count,))


class _StackedLaw(Law):
    def offers(self, extra: str) -> bool:
        return all(law.offers(extra) for law, _ in self._runs())

    def require(self, extra: str, user: str) -> None:
        for law, _ in self._runs():
            law.require(extra, user)

    def log_partition(self, local: Array) -> Array:
        return self._joined("log_partition", local)

    def means(self, local: Array) -> Array:
        return self._joined("means", local)

    def fields_of(self, means: Array) -> Array:
        return self._joined("fields_of", means)

    def cumulants(self, means: Array, order: int) -> list[Array]:
        found = (law.cumulants(means[run], order) for law, run in self._runs())
        return [jnp.concatenate(same) for same in zip(*found, strict=True)]

    def variances(self, means: Array) -> Array:
        return self._joined("variances", means)

    def are_means(self, means: Any) -> Any:
        return self._joined("are_means", means)

    def log_weights(self, columns: Array) -> Array:
        return self._joined("log_weights", columns)

    def are_states(self, columns: Array) -> Bool[Array, "n count"]:
        return self._joined("are_states", columns)

    def table(self, part: slice = slice(None)) -> Table | None:
        start, stop, _ = part.indices(self.shape[0])
        tables: list[Any] = [
            law.table(slice(max(start - run.start, 0), stop - run.start))
            for law, run in self._runs()
            if run.start < stop and start < run.stop
        ]
        if any(table is None for table in tables):
            return None
        most = max(table.states.shape[1] for table in tables)
        pads = [[(0, 0), (0, most - table.states.shape[1])] for table in tables]
        pairs = list(zip(tables, pads, strict=True))
        return Table(
            jnp.concatenate([jnp.pad(x.states, pad, "edge") for x, pad in pairs]),
            jnp.concatenate(
                [jnp.pad(x.log_weights, pad, constant_values=NEVER) for x, pad in pairs]
            ),
        )

    def tail_variances(self) -> Array | None:
        tails = [(law.tail_variances(), law.shape) for law, _ in self._runs()]
        if all(tail is None for tail, _ in tails):
            return None
        dtype = self.beta.dtype
        return jnp.concatenate([jnp.zeros(n, dtype) if x is None else x for x, n in tails])

    def averager(self) -> Update:
        return self._by_kind(lambda law, _: law.averager())

    def drawer(self, seed: Seed) -> Update:
        return self._by_kind(lambda law, run: law.drawer((seed[0], seed[1] + run.start)))

    def _by_kind(self, make: Callable[[Law, slice], Update]) -> Update:
        def update(local: Array, units: Array) -> Array:
            states, units = local, units.astype(jnp.int32)
            for own, run in updates:
                inside = (units >= run.start) & (units < run.stop)
                places = jnp.where(inside, units, run.stop) - run.start  # the others out of range
                states = jnp.where(inside[:, None], own(local, places), states)
            return states

        updates = [(make(law, run), run) for law, run in self._runs()]
        return update

    def _joined(self, method: str, x: Array) -> Array:
        return jnp.concatenate([getattr(law, method)(x[run]) for law, run in self._runs()])

    def _runs(self) -> Iterator[tuple[Law, slice]]:
        ends = itertools.pairwise([0, *itertools.accumulate(self.units.counts)])
        for units, run in zip(self.units.parts, itertools.starmap(slice, ends), strict=True):
            law = law_of(units, (run.stop - run.start,), self.beta.dtype).tempered(self.beta)
            held, near = (x if x is None else x[run] for x in (self.held, self.near))
            yield law.around(held, near, self.is_at), run
