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
    """The Potts model: categorical units with q states each, and dense couplings.

    The distribution is p(s) ∝ exp(½ Σᵢⱼ W[i, sᵢ, j, sⱼ] + Σᵢ h[i, sᵢ]). A state is an integer from
    0 to q - 1. The means are the probabilities of the states, and have shape `(n, q)`.

    Each coupling appears twice in W. In a gradient with respect to `couplings`, each of the two
    entries holds half of the derivative for that coupling.

    Args:
        couplings: The array W, of shape `(n, q, n, q)`. It must be finite, be zero where i = j,
            and satisfy W[i, a, j, b] = W[j, b, i, a].
        fields: The fields h, of shape `(n, q)`. They are zero by default. A field of -inf rules a
            state out, which lets a unit have fewer than q states. A field of +inf clamps its unit
            to that state.
        offset: A constant that is added to the log-weight of every state, and so to log Z.

    Examples:
        Two units with three states prefer to agree, and the first unit prefers state 0:

        >>> couplings = np.zeros((2, 3, 2, 3))
        >>> couplings[0, :, 1, :] = couplings[1, :, 0, :] = np.eye(3)
        >>> model = pf.Potts(couplings, fields=[[1.0, 0.0, 0.0], [0.0, 0.0, 0.0]])
        >>> means = pf.solve(model, pf.Exact()).means
        >>> print(f"{means[1, 0]:.2f}")  # the probability that the second unit is in state 0
        0.42
    """

    _unnamed_part: ClassVar[str] = "operator"

    def __init__(
        self, couplings: ArrayLike, fields: ArrayLike | None = None, offset: ArrayLike = 0.0
    ) -> None:
        tensor, dtype = as_array(couplings, "couplings"), float_dtype(couplings, fields)
        table = as_fields(fields, tensor.shape[:2], dtype)
        _check_shapes(tensor, table)
        check_categories(table)
        tensor = check_symmetric(tensor, "Add half of each couplings[i, a, i, a] to fields[i, a].")
        units, operator = Categorical(table.shape[1]), Dense.of_matrix(cast(tensor, dtype))
        super().__init__(units, operator, table, offset)

    @staticmethod
    def of_arrays(couplings: Array, fields: Array, offset: Array) -> "Potts":
        """Build a model from arrays that are known to be valid, skipping the checks."""
        units = Categorical(fields.shape[-1])
        return unchecked(Potts, units, Dense.of_matrix(couplings), fields, offset)

    @property
    def couplings(self) -> Float[Array, "n q n q"]:
        """The coupling array W, of shape `(n, q, n, q)`."""
        return self.operator.couplings

    def zero_sum_gauge(self) -> "Potts":
        """Return the equivalent model in the zero-sum gauge.

        In this gauge, the fields and couplings sum to zero over the states of each unit. States
        that are ruled out are excluded from the sums, and get zero couplings.
        """
        possible = possible_states(self).astype(self.fields.dtype)
        return self._gauged(possible / possible.sum(axis=1, keepdims=True))

    def reference_gauge(self, states: ArrayLike) -> "Potts":
        """Return the equivalent model whose fields and couplings are zero at reference states.

        If the reference is a wild-type sequence, each field of the result is the change in
        log-weight that one point mutation causes.

        Args:
            states: The reference state of each unit, of shape `(n,)`, or one state for all units.
        """
        everywhere = np.ones(len(self.fields), bool)
        if np.shape(states) not in ((), everywhere.shape):
            raise ValueError(f"states has shape {np.shape(states)}. Pass one state per unit.")
        return self._gauged(as_clamp((everywhere, states), self).values)

    def _size(self, batch_axes: int) -> str:
        return "{:,} units of {:,} states".format(*self.fields.shape[batch_axes:])

    def _gauged(self, centre: Array) -> "Potts":
        """Return the gauge in which `centre`-weighted averages over a unit's states are zero."""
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
    """Return a mask of the states of categorical units that no infinite field rules out."""
    mask, values = model.units.clamp_from_fields(model.fields)
    return ~mask | (values > 0)


def _check_shapes(couplings: Any, fields: Any) -> None:
    shape = couplings.shape
    if len(shape) != 4 or shape[:2] != shape[2:] or 0 in shape:
        raise ValueError(
            f"couplings must have shape (n, q, n, q), but has shape {shape}. If its layout is "
            "(n, n, q, q), pass couplings.transpose(0, 2, 1, 3). For a batch, use jax.vmap."
        )
    if fields.shape != shape[:2]:
        raise ValueError(
            f"fields has shape {fields.shape}, but couplings has shape {shape}. Pass one field "
            f"for each state of each unit, in shape {shape[:2]}, or use jax.vmap for a batch."
        )
