"""Scalar units of several types in one model."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._support.checks import check_count, check_instance
from .._support.noise import Seed
from ._base import AbstractUnits, Hint, Update
from ._clamp import NEVER
from ._table import StateTable


class Stacked(AbstractUnits):
    """A concatenation of groups of scalar units, in which each group has its own type.

    For example, `Stacked((Gaussian(), 784), (Binary(), 100))` is 784 Gaussian units followed by 100
    binary units. An algorithm works on stacked units if it works on every group.

    Args:
        *runs: A pair `(units, count)` for each group.

    Attributes:
        parts: The `units` of each group.
        counts: The number of units in each group.
    """

    parts: tuple[AbstractUnits, ...]
    counts: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, *runs: tuple[AbstractUnits, int]) -> None:
        if not runs or not all(isinstance(run, tuple | list) and len(run) == 2 for run in runs):
            raise ValueError(
                "Stacked takes pairs of (units, count), as in Stacked((Spin(), 3), (Binary(), 2))."
            )
        for units, _ in runs:
            check_instance(units, AbstractUnits, "Each part", "plefka.units.Gaussian()")
        self.parts = tuple(units for units, _ in runs)
        self.counts = tuple(check_count(count, "Each count") for _, count in runs)

    def log_partition(self, field: Array, beta: Array) -> Array:
        """Return the log partition function of every unit, with shape `(n,)`.

        `field` is one number for all units, or one for each unit. `beta` is 1/T.
        """
        fields = jnp.broadcast_to(field, sum(self.counts))
        beta = jnp.asarray(beta, fields.dtype)
        return self._joined(lambda part, run: part.log_partitions_at(fields[run], beta))

    def offers(self, extra: str) -> bool:
        """Return whether every part has the optional member named `extra`."""
        return all(part.offers(extra) for part in self.parts)

    def require(self, extra: str, user: str) -> None:
        """Raise `ValueError` for the first part that lacks the optional member named `extra`."""
        for part in self.parts:
            part.require(extra, user)

    # Each method below calls the same method of every part, on that part's slice of the units.

    def log_partitions_at(self, fields: Array, beta: Array) -> Array:
        return self.log_partition(fields, beta)

    def means_at(self, fields: Array, beta: Array) -> Array:
        return self._joined(lambda part, run: part.means_at(fields[run], beta))

    def tail_variances(self, like: Array, beta: Array) -> Array | None:
        tails = [part.tail_variances(_shaped(like, run), beta) for part, run in self._runs()]
        if all(tail is None for tail in tails):
            return None
        pairs = zip(tails, self.counts, strict=True)
        return jnp.concatenate([jnp.zeros(n, like.dtype) if x is None else x for x, n in pairs])

    def fields_for(self, means: Array, beta: Array, hint: Hint) -> Array:
        return self._joined(lambda part, run: part.fields_for(means[run], beta, _cut(hint, run)))

    def variances_of(self, means: Array, beta: Array, hint: Hint) -> Array:
        return self._joined(lambda part, run: part.variances_of(means[run], beta, _cut(hint, run)))

    def cumulants_of(self, means: Array, beta: Array, hint: Hint, order: int) -> list[Array]:
        return self._joined(
            lambda part, run: part.cumulants_of(means[run], beta, _cut(hint, run), order)
        )

    def are_means(self, means: Any, beta: Array) -> Any:
        return self._joined(lambda part, run: part.are_means(means[run], beta))

    def base_log_weights(self, columns: Array, beta: Array) -> Array:
        return self._joined(lambda part, run: part.base_log_weights(columns[run], beta))

    def are_states(self, columns: Array) -> Bool[Array, "n count"]:
        return self._joined(lambda part, run: part.are_states(columns[run]))

    def state_table(self, like: Any, beta: Array, part: slice = slice(None)) -> StateTable | None:
        start, stop, _ = part.indices(like.shape[0])
        tables: list[Any] = [
            units.state_table(
                _shaped(like, run), beta, slice(max(start - run.start, 0), stop - run.start)
            )
            for units, run in self._runs()
            if run.start < stop and start < run.stop
        ]
        if any(table is None for table in tables):
            return None
        most = max(table.states.shape[1] for table in tables)
        pads = [[(0, 0), (0, most - table.states.shape[1])] for table in tables]
        pairs = list(zip(tables, pads, strict=True))
        return StateTable(
            jnp.concatenate([jnp.pad(x.states, pad, "edge") for x, pad in pairs]),
            jnp.concatenate(
                [jnp.pad(x.log_weights, pad, constant_values=NEVER) for x, pad in pairs]
            ),
        )

    def mean_update(self, like: Any, beta: Array) -> Update:
        return self._by_part(lambda part, run: part.mean_update(_shaped(like, run), beta))

    def heat_bath_update(self, like: Any, beta: Array, seed: Seed) -> Update:
        def update(part: AbstractUnits, run: slice) -> Update:
            return part.heat_bath_update(_shaped(like, run), beta, (seed[0], seed[1] + run.start))

        return self._by_part(update)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if shape != (sum(self.counts),):
            raise ValueError(
                f"fields has shape {shape}, but the stack has {sum(self.counts)} scalar units. "
                "Pass one field for each unit."
            )
        for part, count in zip(self.parts, self.counts, strict=True):
            part.check_shape((count,))

    def _by_part(self, make: Callable[[AbstractUnits, slice], Update]) -> Update:
        """Combine the parts' updates into one that takes the indices of any units."""
        updates = [(make(part, run), run) for part, run in self._runs()]

        def update(fields: Array, indices: Array) -> Array:
            states, indices = fields, indices.astype(jnp.int32)
            for part_update, run in updates:
                inside = (indices >= run.start) & (indices < run.stop)
                # The units of other parts get an index that is out of range.
                places = jnp.where(inside, indices, run.stop) - run.start
                states = jnp.where(inside[:, None], part_update(fields, places), states)
            return states

        return update

    def _joined(self, compute: Callable[[AbstractUnits, slice], Any]) -> Any:
        """Concatenate the results of `compute(part, run)` over the parts."""
        results = itertools.starmap(compute, self._runs())
        return jax.tree.map(lambda *pieces: jnp.concatenate(pieces), *results)

    def _runs(self) -> Iterator[tuple[AbstractUnits, slice]]:
        """Return each part, paired with the slice of the units that it covers."""
        ends = itertools.pairwise([0, *itertools.accumulate(self.counts)])
        return zip(self.parts, itertools.starmap(slice, ends), strict=True)


def _shaped(like: Any, run: slice) -> Any:
    return jax.ShapeDtypeStruct((run.stop - run.start,), like.dtype)


def _cut(hint: Hint, run: slice) -> Hint:
    return jax.tree.map(lambda x: x[run], hint)
