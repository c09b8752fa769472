"""The Potts model, whose units have any number of states."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from jaxtyping import Array, ArrayLike, Bool, Float

from .._fixed_point.linear import Operator
from .._support.arrays import as_array, cast, concrete, float_dtype, inner, matmul, unchecked
from .base import AbstractModel, check_fields
from .clamp import Clamp
from .symmetric import check_symmetric, is_symmetric, symmetric_tangent, without_self

NEVER = -1e30  # the local field of a state that is ruled out; -inf would give 0 · inf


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
    _means_rule: ClassVar[str] = "probabilities that sum to 1 for each unit"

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
        possible = self._possible().astype(self.fields.dtype)
        return self._gauged(possible / possible.sum(axis=1, keepdims=True))

    def reference_gauge(self, states: ArrayLike) -> "Potts":
        """The same log-weights, with zero fields and couplings at one state of each unit.

        `states` is one state or `(n,)` of them. With a wild type as the reference, the fields
        are the changes of log-weight of its point mutations.
        """
        everywhere = np.ones(len(self.fields), bool)
        if np.shape(states) not in ((), everywhere.shape):
            raise ValueError(f"states has shape {np.shape(states)}. Pass one for each unit.")
        return self._gauged(self._clamp(everywhere, as_array(states, "states")).values)

    def entropy(self, means: ArrayLike) -> Float[Array, ""]:
        """The entropy of independent units with these `(n, q)` probabilities, in nats."""
        p = jnp.asarray(means, self.fields.dtype)
        return -jnp.sum(xlogy(p, jnp.where(p == 0, 1, p)))

    def _size(self, batch_axes: int) -> str:
        return "{:,} units of {:,} states".format(*self.fields.shape[batch_axes:])

    def _gauged(self, centre: Array) -> "Potts":
        """The gauge in which every average over a unit's states, weighted by `centre`, is zero."""
        model, possible = self._constrained(), self._possible()
        rows, pairs = model._averages(centre)
        w = model.couplings - (rows[..., None] + rows.transpose(2, 0, 1)[:, None])
        w += pairs[:, None, :, None]
        local = model._finite_fields() + rows.sum(axis=2)
        fields = local - jnp.sum(local * centre, axis=1, keepdims=True)
        return unchecked(
            Potts,
            jnp.where(possible[:, :, None, None] & possible[None, None], w, 0),
            jnp.where(jnp.isinf(model.fields), model.fields, fields),
            model._mean_weight(centre[..., None])[0],
        )

    def _possible(self) -> Bool[Array, "n q"]:
        mask, values = self._pinned()
        return ~mask | (values > 0)

    def _averages(self, p: Array) -> tuple[Float[Array, "n q n"], Float[Array, "n n"]]:
        """Each pair's couplings averaged over the second unit's states, and over both units'."""
        rows = jnp.sum(self.couplings * p[None, None], axis=3)
        pairs = jnp.sum(rows * p[..., None], axis=1)
        return rows, (pairs + pairs.T) / 2

    def _product(self, x: Array) -> Array:
        size = self.fields.size
        return matmul(self.couplings.reshape(size, size), x.reshape(size, -1)).reshape(x.shape)

    def _fluctuation(self, means: Array) -> Array:
        # Σ tr(Wᵢⱼ Cⱼ Wᵢⱼᵀ Cᵢ) over pairs, with C = diag(p) - ppᵀ multiplied out.
        rows, pairs = self._averages(means)
        squares = inner(means, self._raised(2)._product(means))
        return (squares + jnp.sum(pairs**2)) / 2 - inner(means, jnp.sum(rows**2, axis=2))

    def _feedback(self, means: Array) -> tuple[Operator, Array]:
        root = jnp.sqrt(means)
        links = self._gauged(means).couplings * root[:, :, None, None] * root[None, None]

        def feedback(x: Array) -> Array:
            return jnp.einsum("iajb,jbc,idjc->iad", links, x, links, precision="highest")

        n, q = means.shape
        return feedback, jnp.broadcast_to(jnp.eye(q, dtype=means.dtype), (n, q, q))

    def _pair_tables(self, slopes: Array, means: Array) -> Array:
        own = jnp.diag(means.ravel()).reshape(slopes.shape)
        return (without_self(2 * slopes) + own).transpose(0, 2, 1, 3)

    def _activation(self, local: Array) -> Array:
        return jax.nn.softmax(local, axis=-1)

    def _local_fields(self, means: Array) -> Array:
        return jnp.log(jnp.maximum(means, 1e-30))

    def _held_fields(self, values: Array) -> Array:
        return jnp.where(values > 0, 0 * values, -jnp.inf)

    def _local_entropy(self, local: Array) -> Array:
        logs = jax.nn.log_softmax(local, axis=-1)
        return -jnp.exp(logs) * logs

    def _deviation(self, local: Array) -> Array:
        return jnp.exp(jax.nn.log_softmax(local, axis=-1) / 2)

    def _project(self, direction: Array, y: Array) -> Array:
        return y - direction * jnp.sum(direction * y, axis=-1, keepdims=True)

    def _are_means(self, means: Any) -> Any:
        return (means >= 0).all(axis=-1) & (abs(means.sum(axis=-1) - 1) <= 1e-3)

    def _as_columns(self, states: Any) -> Array:
        n, q = self.fields.shape
        known = self._as_states(states, "states").reshape(-1, n).T
        columns = jax.nn.one_hot(known, q, dtype=self.fields.dtype, axis=1)
        return jnp.where(known[:, None] < 0, jnp.nan, columns)

    def _as_states(self, value: Any, name: str) -> Array:
        array, q = as_array(value, name), self.fields.shape[1]
        known = concrete(array)
        if known is None:
            number = array.astype(jnp.int32)
            return jnp.where((number == array) & (number >= 0) & (number < q), number, -1)
        for wrong in known[~np.isin(known, np.arange(q))][:1]:
            raise ValueError(f"{name} holds {wrong}. Number the states from 0 to {q - 1}.")
        return cast(known, np.int32)

    def _rounded(self, means: Array) -> Array:
        return jnp.argmax(means, axis=-1).astype(jnp.int32)

    def _uniform_field(self) -> Array:
        return jnp.zeros_like(self.fields).at[:, 0].set(1)

    def _clamp(self, mask: Any, values: Any) -> Clamp:
        shape, dtype = self.fields.shape, self.fields.dtype
        library: Any = jnp if concrete(mask) is None or concrete(values) is None else np
        if values.ndim == 2:
            one_hot = ((values == 1).sum(axis=1) == 1) & ((values != 0).sum(axis=1) == 1)
            values = library.where(one_hot, values.argmax(axis=1), np.nan)
        chosen = library.where(mask, values, 0)
        states, fields = self._as_states(chosen, "The clamp"), concrete(self.fields)
        if library is np and fields is not None:
            own = fields[np.arange(shape[0]), chosen.astype(int)]
            ruled_out = (own == -np.inf) | ((fields.max(axis=1) == np.inf) & (own < np.inf))
            for i in np.flatnonzero(np.asarray(mask) & ruled_out)[:1]:
                raise ValueError(
                    f"Unit {i} is held at state {chosen[i]:g}, which an infinite field rules out. "
                    "Choose another state, or make the field finite."
                )
        held = jnp.broadcast_to(jnp.asarray(mask)[:, None], shape)
        return Clamp(held, jnp.where(held, jax.nn.one_hot(states, shape[1], dtype=dtype), 0))

    def _pinned(self) -> Clamp:
        chosen = self.fields == jnp.inf
        mask = (self.fields == -jnp.inf) | chosen.any(axis=1, keepdims=True)
        return Clamp(mask, chosen.astype(self.fields.dtype))

    def _saturated(self, means: Array) -> Clamp:
        return Clamp(means <= 0, jnp.zeros_like(means))

    def _allows(self, clamp: Clamp) -> Bool[Array, " n"]:
        return clamp.values.sum(axis=1) == clamp.mask.all(axis=1)

    def _restricted(self, local: Array, clamp: Clamp) -> Array:
        return jnp.where(clamp.mask & (clamp.values == 0), NEVER, local)

    def _constrained(self) -> Self:
        return self._with_couplings(symmetric_tangent(self.couplings))

    def _valid_units(self) -> Bool[Array, " n"]:
        symmetric = is_symmetric(self.couplings, self._row_sums(), self._row_weights())
        return symmetric & self._has_sound_fields()

    def _check(self, *, values: bool = True) -> None:
        _check_shapes(self.couplings, self.fields)
        if values:
            _check_values(self.couplings, self.fields, self.offset)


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
    known = concrete(fields)
    if known is not None:
        stuck = (known == -np.inf).all(axis=1) | ((known == np.inf).sum(axis=1) > 1)
        for i in np.flatnonzero(stuck)[:1]:
            raise ValueError(
                f"The infinite fields of unit {i} leave it no state. Make one field above -inf, "
                "and at most one +inf."
            )
    return check_symmetric(couplings, "half of each couplings[i, a, i, a] belongs in the fields")
