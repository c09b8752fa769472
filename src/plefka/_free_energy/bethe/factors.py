"""Belief propagation on a factor graph.

A slot is a position in a factor's list of units. The messages have shape (slots, factors, states).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_softmax
from jaxtyping import Array, Bool, Float

from ..._fixed_point.linear import Operator
from ..._fixed_point.problem import Point
from ..._models.model import AbstractModel
from ..._support.arrays import epsilon
from ..._support.linalg import inverse_spd
from ...units._clamp import NEVER, Clamp
from .categories import CategoryMessages


class FactorMessages(CategoryMessages):
    """Belief propagation for factor tables.

    A zero in a table is replaced by a large finite penalty, which keeps every message finite.
    """

    @classmethod
    def of(cls, model: AbstractModel, clamp: Clamp) -> "FactorMessages":
        return cls(model.replace(operator=model.operator.softened(model.fields)), clamp)

    def within_validity(self, point: Point, needed: Array) -> Bool[Array, ""]:
        forbidden = jnp.sum(jnp.where(self.graph.zeros, self._joint(point.x), 0))
        return self._has_entropy(point.x) & (forbidden < 1e-6)

    def _sent(self, local: Array, x: Array) -> Array:
        terms = self._at_entries(log_softmax(self.graph.at_targets(local) - x))
        # Sum over the other slots directly. Subtracting a slot's term from the total would lose all
        # precision when that term is NEVER.
        before = jnp.cumsum(jnp.pad(terms[:-1], [(1, 0), (0, 0)]), axis=0)
        after = jax.lax.cumsum(jnp.pad(terms[1:], [(0, 1), (0, 0)]), reverse=True)
        weights = self.graph.values[None] + before + after
        messages = _log_sums(weights.ravel(), self._cells().ravel(), x.size).reshape(x.shape)
        sides = self.graph.layout.sides[..., None]
        exists = np.arange(x.shape[2])[None, None] < sides
        level = jnp.where(exists, messages, 0).sum(axis=2, keepdims=True) / sides.astype(x.dtype)
        return jnp.where(exists, messages - level, 0)

    def _pair_sums(self, beliefs: Array, x: Array) -> Array:
        return _log_sums(self._weights(beliefs, x), self.graph.layout.factors, x.shape[1]).sum()

    def _hessian(self, x: Array) -> Operator:
        # If I + R is the matrix of correlations within a factor, the scaled Hessian of G is
        # I + Σ ((I + R)⁻¹ - I).
        (slots, count, q), layout, p = x.shape, self.graph.layout, self._joint(x)
        cells = np.arange(slots)[:, None] * q + layout.states
        places = (layout.factors[None, None], cells[:, None], cells[None])
        joint = jnp.zeros_like(x, shape=(count, slots * q, slots * q)).at[places].add(p[None, None])
        roots = jnp.sqrt(jnp.diagonal(joint, 0, 1, 2))
        scale, slot_of = roots[:, :, None] * roots[:, None], np.arange(slots * q) // q
        apart = (slot_of[:, None] != slot_of[None])[None] & (scale > 0)
        correlations = jnp.where(apart, joint / jnp.where(apart, scale, 1) - scale, 0)
        identity = jnp.eye(slots * q, dtype=x.dtype)[None]
        shrunk = identity + (1 - 4 * epsilon(x.dtype) ** 0.5) * correlations
        blocks = jax.vmap(inverse_spd)(shrunk) - identity

        def hessian(y: Array) -> Array:
            rows = self.graph.at_targets(y).swapaxes(0, 1).reshape(count, 1, -1)
            inputs = jnp.sum(blocks * rows, axis=2).reshape(count, slots, q)
            return y + self.graph.into_targets(inputs.swapaxes(0, 1))

        return hessian

    def _cells(self) -> np.ndarray:
        """Return the index into the flattened messages for each slot and each table entry."""
        layout, q = self.graph.layout, self.model.fields.shape[1]
        slots = np.arange(layout.units.size, dtype=np.int32).reshape(layout.units.shape)
        return slots[:, layout.factors] * q + layout.states

    def _at_entries(self, slots: Array) -> Float[Array, "slots entries"]:
        used = self.graph.layout.units < len(self.model.fields)
        return jnp.where(used[..., None], slots, 0).ravel()[self._cells()]

    def _weights(self, beliefs: Array, x: Array) -> Array:
        return self.graph.values + self._at_entries(self.graph.at_targets(beliefs) - x).sum(axis=0)

    def _joint(self, x: Array) -> Array:
        """Return the probability of each table entry under its factor's belief."""
        weights, factors = self._weights(log_softmax(self._local(x)), x), self.graph.layout.factors
        return jnp.exp(weights - _log_sums(weights, factors, x.shape[1])[factors])


def _log_sums(terms: Array, segments: np.ndarray, count: int) -> Array:
    tops = jnp.maximum(jax.ops.segment_max(jax.lax.stop_gradient(terms), segments, count), NEVER)
    sums = jax.ops.segment_sum(jnp.exp(terms - tops[segments]), segments, count)
    return tops + jnp.log(jnp.where(sums == 0, 1, sums))
