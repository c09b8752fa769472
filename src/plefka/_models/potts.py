"""The Potts model, whose units have any number of states."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._support.arrays import as_array, cast, float_dtype, unchecked
from ..operators._dense import Dense, check_symmetric
from ..units._categorical import Categorical, check_categories
from .clamp import as_clamp
from .model import AbstractModel, Model, as_fields


class Potts(Model):
    """Categories with dense couplings: p(s) ∝ exp(½ Σᵢⱼ W[i, sᵢ, j, sⱼ] + Σᵢ h[i, sᵢ]).

    States are integers from 0 to q - 1. The means are their probabilities, of shape `(n, q)`.

    Args:
        couplings: W, of shape `(n, q, n, q)`: finite, with W[i, a, j, b] = W[j, b, i, a], and
            zero where i = j. As for `Ising`, each entry of a gradient holds half of its pair's.
        fields: h, of shape `(n, q)`; zero by default. -inf rules a state out, which is how a
            unit has fewer than q. +inf clamps its unit to that state.
        offset: A constant log-weight. It is part of log Z.
    """

    _unnamed_part: ClassVar[str] = "operator"

    def __init__(
        self, couplings: ArrayLike, fields: ArrayLike | None = None, offset: ArrayLike = 0.0
    ) -> None:
        tensor, dtype = as_array(couplings, "couplings"), float_dtype(couplings, fields)
        table = as_fields(fields, tensor.shape[:2], dtype)
        _check_shapes(tensor, table)
        check_categories(table)
        tensor = check_symmetric(tensor, "half of each couplings[i, a, i, a] belongs in the fields")
        units, operator = Categorical(table.shape[1]), Dense.of_matrix(cast(tensor, dtype))
        super().__init__(units, operator, table, offset)

    @staticmethod
    def of_arrays(couplings: Array, fields: Array, offset: Array) -> "Potts":
        """Return the model of arrays that are known to be valid, without the checks."""
        units = Categorical(fields.shape[-1])
        return unchecked(Potts, units, Dense.of_matrix(couplings), fields, offset)

    @property
    def couplings(self) -> Float[Array, "n q n q"]:
        """The array W."""
        return self.operator.couplings

    def zero_sum_gauge(self) -> "Potts":
        """Return an equal model whose fields and couplings sum to zero over each unit's states.

        States that are ruled out are left out of the sums, and get zero couplings.
        """
        possible = possible_states(self).astype(self.fields.dtype)
        return self._gauged(possible / possible.sum(axis=1, keepdims=True))

    def reference_gauge(self, states: ArrayLike) -> "Potts":
        """Return an equal model with zero fields and couplings at one state of each unit.

        `states` is one state or `(n,)` of them. With a wild type as the reference, the fields
        are the changes of log-weight of its point mutations.
        """
        everywhere = np.ones(len(self.fields), bool)
        if np.shape(states) not in ((), everywhere.shape):
            raise ValueError(f"states has shape {np.shape(states)}. Pass one for each unit.")
        return self._gauged(as_clamp((everywhere, states), self).values)

    def _size(self, batch_axes: int) -> str:
        return "{:,} units of {:,} states".format(*self.fields.shape[batch_axes:])

    def _gauged(self, centre: Array) -> "Potts":
        """Return the gauge in which averages over a unit's states, weighted by `centre`, vanish."""
        model, possible = self.with_valid_tangents(), possible_states(self)
        rows = jnp.sum(model.couplings * centre[None, None], axis=3)
        pairs = jnp.sum(rows * centre[..., None], axis=1)
        w = model.couplings - (rows[..., None] + rows.transpose(2, 0, 1)[:, None])
        w += ((pairs + pairs.T) / 2)[:, None, :, None]
        local = model.finite_fields + rows.sum(axis=2)
        fields = local - jnp.sum(local * centre, axis=1, keepdims=True)
        return Potts.of_arrays(
            jnp.where(possible[:, :, None, None] & possible[None, None], w, 0),
            jnp.where(jnp.isinf(model.fields), model.fields, fields),
            model.mean_log_weights(centre[..., None])[0],
        )


def possible_states(model: AbstractModel) -> Bool[Array, "n q"]:
    """Return the states of categorical units that no infinite field rules out."""
    mask, values = model.units.clamp_from_fields(model.fields)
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
