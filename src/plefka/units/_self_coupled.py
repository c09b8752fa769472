"""Self-couplings, stored in the units' base measure so that no algorithm has to handle them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._support.arrays import first_index, with_members
from .._support.checks import check_finite
from ._base import AbstractUnits
from ._clamp import NEVER
from ._stacked import Stacked
from ._table import StateTable


class SelfCoupled(AbstractUnits):
    """Scalar `units` whose base measure has the additional log-weight ½ dᵢsᵢ².

    Construct it with `self_coupled`.
    """

    units: Any
    self_couplings: Float[Array, " n"]

    def log_partition(self, field: Array, beta: Array) -> Array:
        fields = jnp.broadcast_to(jnp.asarray(field, self.self_couplings.dtype), self._shape)
        beta = jnp.asarray(beta, fields.dtype)
        if (table := self.state_table(fields, beta)) is not None:
            return table.log_partitions(fields)
        precisions = -beta * self.self_couplings
        return self.units._for_each_unit(self.units.tilted_log_partition, fields, precisions, beta)

    def offers(self, extra: str) -> bool:
        return self.units.offers("tilted_from_noise" if extra == "sample" else extra)

    def require(self, extra: str, user: str) -> None:
        self.units.require("tilted_from_noise" if extra == "sample" else extra, user)

    def base_log_weights(self, columns: Array, beta: Array) -> Array:
        added = beta * self.self_couplings[:, None] * columns**2 / 2
        return self.units.base_log_weights(columns, beta) + added

    def state_table(self, like: Any, beta: Array, part: slice = slice(None)) -> StateTable | None:
        if (table := self.units.state_table(like, beta, part)) is None:
            return None
        weights = table.log_weights + beta * self.self_couplings[part, None] * table.states**2 / 2
        return StateTable(table.states, jnp.where(table.log_weights <= NEVER / 2, NEVER, weights))

    @property
    def from_noise(self) -> Any:
        """The function that samples the units from noise, or None if they have `states`."""

        def draw(fields: Array, noise: Array, indices: Any, beta: Array) -> Array:
            precisions = -beta * self.self_couplings[indices, None]
            return self.units.tilted_from_noise(fields, precisions, noise, indices, beta)

        return None if self.units.offers("states") else draw

    def tail_variances(self, like: Array, beta: Array) -> Array | None:
        tails = self.units.tail_variances(like, beta)
        return None if tails is None else tails / (1 - beta * self.self_couplings * tails)

    def are_means(self, means: Any, beta: Array) -> Any:
        return self.units.are_means(means, beta)

    def are_states(self, columns: Array) -> Bool[Array, "n count"]:
        return self.units.are_states(columns)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        self.units.check_shape(shape)
        if shape != self._shape:
            raise ValueError(
                f"fields has shape {shape}, but self_couplings has shape {self._shape}. Pass one "
                "field and one self-coupling for each scalar unit, and use jax.vmap for a batch."
            )

    def check_fields(self, fields: Array) -> None:
        check_finite(self.self_couplings, "self_couplings", "Use 0 for a unit that has none.")
        if at := first_index(np.isinf(fields)):
            raise ValueError(
                f"fields{list(at)} is infinite, which is not allowed with self-couplings. To fix "
                "the state of a unit, use a clamp."
            )
        self.units.check_fields(fields)
        if at := first_index(~np.asarray(self.are_valid(fields))):
            raise ValueError(
                f"self_couplings{list(at)} is {self.self_couplings[at]:g}, so the distribution "
                f"of that {type(self.units).__name__} unit cannot be normalised. Keep the "
                "self-coupling below 1/variance."
            )

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.self_couplings.shape


def self_coupled(units: AbstractUnits, added: Float[Array, " n"]) -> AbstractUnits:
    """Return the units with their self-couplings increased by `added`.

    The parts of `Stacked` units are wrapped separately, so that the result is still `Stacked`.
    """
    if isinstance(units, Stacked):
        parts = tuple(self_coupled(part, added[run]) for part, run in units._runs())
        return with_members(units, parts=parts)
    if isinstance(units, SelfCoupled):
        return SelfCoupled(units.units, units.self_couplings + added)
    return SelfCoupled(units, added)


def self_couplings_of(units: AbstractUnits, like: Array) -> Array | None:
    """Return the units' self-couplings in the shape of `like`, or None if they have none."""
    if not isinstance(units, Stacked):
        return units.self_couplings if isinstance(units, SelfCoupled) else None
    found = [(self_couplings_of(part, like[..., run]), run) for part, run in units._runs()]
    if all(d is None for d, _ in found):
        return None
    pieces = [jnp.zeros_like(like[..., run]) if d is None else d for d, run in found]
    return jnp.concatenate(pieces, axis=-1)
