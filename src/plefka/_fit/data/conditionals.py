"""The conditional distributions of a pairwise model, for spins, categories and ratings."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int8

from ..._support.arrays import matmul
from ..._support.noise import Seed, unit_noise
from ...operators._counts import count_fields


class Conditionals(NamedTuple):
    """The distribution of each value, given the rest of its row.

    Each of the q states has d features φ. For spins and ratings the feature is the value of the
    state, and for categories the features are its one-hot indicator. State a of column i has the
    log-weight `log_weights[i, a] + Σⱼ φ(a)ᵀ Wᵢⱼ φ(xⱼ)`.
    """

    couplings: Float[Array, "n d n*d"]
    log_weights: Float[Array, "n q"]
    features: Float[Array, "q d"]
    codes: Int8[Array, " q"]  # the number that represents each state in `Rows.cells`
    centres: Float[Array, "n d"]  # the features of a missing value until it has been sampled
    potential: Float[Array, " n+1"] | None = None  # only for a K-pairwise model of spins

    def log_probabilities(self, cells: Int8[Array, "rows n"]) -> Float[Array, "rows n"]:
        """Return log p(value | the rest of its row) for each value, or 0 if it is missing."""
        x = self._features_of(cells)
        local = matmul(self.couplings, x.reshape(-1, len(cells)))
        local = self._with_potential(local, x, x)
        logs = jax.nn.log_softmax(self.log_weights[..., None] + self._by_state(local), axis=1)
        return jnp.sum(jnp.where(self._is_state(cells), logs, 0), axis=1).T

    def sweep(self, known: Int8[Array, "rows n"], cells: Array, seed: Seed) -> Array:
        """Resample the entries of `cells` that are missing from `known`, one column at a time."""
        dtype, is_missing = self.log_weights.dtype, known.T == 0
        cumulative = jnp.tri(len(self.codes), dtype=dtype)

        def visit(x: Array, column: tuple[Array, ...]) -> tuple[Array, Array]:
            i, couplings, log_weights, missing, old = column
            local = self._with_potential(matmul(couplings, x.reshape(-1, len(cells))), x, x[i])
            logits = log_weights[:, None] + self._by_state(local[None])[0]
            below = matmul(cumulative, jnp.exp(logits - logits.max(axis=0, keepdims=True)))
            uniform = (1 + unit_noise(seed, i[None], len(cells), dtype)) / 2
            state = jnp.sum(below[:-1] < uniform * below[-1:], axis=0)
            new = jnp.where(missing, self.codes[state].astype(old.dtype), old)
            return x.at[i].set(self._sum_features(self._is_state(new[:, None]))[0]), new

        indices = jnp.arange(len(is_missing), dtype=jnp.int32)
        columns = indices, self.couplings, self.log_weights, is_missing, cells.T
        return jax.lax.scan(visit, self._features_of(cells), columns)[1].T

    def _with_potential(self, local: Array, x: Float[Array, "n 1 rows"], spins: Array) -> Array:
        """Add the field of the K-pairwise potential, if any, to the local fields of `spins`."""
        if self.potential is None:
            return local
        rest = jax.lax.broadcast_to_rank(x.sum(axis=0), spins.ndim) - spins
        return local + count_fields(self.potential, jnp.round((rest + len(x) - 1) / 2))

    def _is_state(self, cells: Array) -> Array:
        return cells.T[:, None] == self.codes.astype(cells.dtype)[None, :, None]

    def _features_of(self, cells: Array) -> Float[Array, "n d rows"]:
        drawn = self._sum_features(self._is_state(cells))
        return jnp.where(cells.T[:, None] == 0, self.centres[..., None], drawn)

    def _sum_features(self, is_state: Array) -> Float[Array, "n d rows"]:
        indicators = is_state.astype(self.features.dtype)
        if self.features.shape[1] > 1:
            return indicators
        return jnp.sum(indicators * self.features[None], axis=1, keepdims=True)

    def _by_state(self, local: Float[Array, "n d rows"]) -> Float[Array, "n q rows"]:
        return local if self.features.shape[1] > 1 else self.features[None] * local
