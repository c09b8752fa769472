"""The Potts model, whose units have any number of states."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._support.arrays import as_array, cast, float_dtype, unchecked
from ..operators import Dense
from ..operators._symmetric import check_symmetric
from ..units import Categorical
from ..units._categorical import check_categories
from .base import AbstractModel, check_fields, system_of
from .clamp import as_clamp


class Potts(AbstractModel):
    """p(s) ∝ exp(½ Σᵢⱼ W[i, sᵢ, j, sⱼ] + Σᵢ h[i, sᵢ]) for integer states s from 0 to q - 1.

    Its means are the probabilities of the states, of shape `(n, q)`.

    Args:
        couplings: W, of shape `(n, q, n, q)`: finite, with W[i, a, j, b] = W[j, b, i, a], and
            zero where i = j. As for `Ising`, each entry of a gradient holds half of its pair's.
        fields: h, of shape `(n, q)`; zero by default. -inf rules a state out, which is how a
            unit has fewer than q. +inf clamps its unit to that state.
        offset: A constant log-weight. It is part of log Z.
    """

    couplings: Float[Array, "n q n q"]
    fields: Float[Array, "n q"]
    offset: Float[Array, ""]

    def __init__(
        self, couplings: ArrayLike, fields: ArrayLike | None = None, offset: ArrayLike = 0.0
    ) -> None:
        dtype = float_dtype(couplings, fields)
        tensor = as_array(couplings, "couplings")
        table = np.zeros(tensor.shape[:2]) if fields is None else as_array(fields, "fields")
        _check_shapes(tensor, table)
        self.couplings = cast(_check_values(tensor, table, offset), dtype)
        self.fields = cast(table, dtype)
        self.offset = cast(offset, dtype)

    def zero_sum_gauge(self) -> "Potts":
        """The same log-weights, with fields and couplings that sum to zero over each unit's states.

        States that are ruled out are left out of the sums, and get zero couplings.
        """
        possible = possible_states(self).astype(self.fields.dtype)
        return self._gauged(possible / possible.sum(axis=1, keepdims=True))

    def reference_gauge(self, states: ArrayLike) -> "Potts":
        """The same log-weights, with zero fields and couplings at one state of each unit.

        `states` is one state or `(n,)` of them. With a wild type as the reference, the fields
        are the changes of log-weight of its point mutations.
        """
        everywhere = np.ones(len(self.fields), bool)
        if np.shape(states) not in ((), everywhere.shape):
            raise ValueError(f"states has shape {np.shape(states)}. Pass one for each unit.")
        return self._gauged(as_clamp((everywhere, states), self).values)

    @property  # type: ignore[misc]
    def units(self) -> Categorical:  # type: ignore[override]
        """Units of q categories."""
        return Categorical(self.fields.shape[-1])

    @property  # type: ignore[misc]
    def operator(self) -> Dense:  # type: ignore[override]
        """The couplings, as a block for each pair."""
        return unchecked(Dense, self.couplings)

    def _size(self, batch_axes: int) -> str:
        return "{:,} units of {:,} states".format(*self.fields.shape[batch_axes:])

    def _gauged(self, centre: Array) -> "Potts":
        """The gauge in which every average over a unit's states, weighted by `centre`, is zero."""
        model, possible = self._constrained(), possible_states(self)
        system, rows = system_of(model), jnp.sum(model.couplings * centre[None, None], axis=3)
        pairs = jnp.sum(rows * centre[..., None], axis=1)
        w = model.couplings - (rows[..., None] + rows.transpose(2, 0, 1)[:, None])
        w += ((pairs + pairs.T) / 2)[:, None, :, None]
        local = system.finite_fields + rows.sum(axis=2)
        fields = local - jnp.sum(local * centre, axis=1, keepdims=True)
        return unchecked(
            Potts,
            jnp.where(possible[:, :, None, None] & possible[None, None], w, 0),
            jnp.where(jnp.isinf(model.fields), model.fields, fields),
            system.mean_weight(centre[..., None])[0],
        )

    def _check(self, values: bool) -> None:
        _check_shapes(self.couplings, self.fields)
        if values:
            _check_values(self.couplings, self.fields, self.offset)


def possible_states(model: AbstractModel) -> Bool[Array, "n q"]:
    """The states of categorical units that no infinite field rules out."""
    mask, values = system_of(model).law.pinned(model.fields)
    return ~mask | (values > 0)


def _check_shapes(couplings: Any, fields: Any) -> None:
    shape = couplings.shape
    if len(shape) != 4 or shape[:2] != shape[2:] or 0 in shape:
        hint = "For (n, n, q, q), pass couplings.transpose(0, 2, 1, 3); for a batch, use jax.vmap."
        raise ValueError(f"couplings must have the shape (n, q, n, q), but has {shape}. {hint}")
    if fields.shape != shape[:2]:
        raise ValueError(
            f"fields has shape {fields.shape}, but couplings has shape {shape}. Pass one field "
            f"for each state of each unit, in shape {shape[:2]}, or use jax.vmap for a batch."
        )


def _check_values(couplings: Any, fields: Any, offset: Any) -> Any:
    check_fields(fields, offset)
    check_categories(fields)
    return check_symmetric(couplings, "half of each couplings[i, a, i, a] belongs in the fields")
