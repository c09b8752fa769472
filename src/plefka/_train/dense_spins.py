"""Fast implementations of the annealed phases, for spins with dense couplings.

In this module each pattern is a column. Every array may end in the batch axes that `batch_last`
adds.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._sample.sweeps import anneal, random_states
from .._support.arrays import aligned
from .._support.batch_last import product, sum_of_outer_products
from .._support.noise import Seed, derive_seeds
from .clamping import free_network


class DenseAnnealing(NamedTuple):
    """The static settings with which a phase is annealed from a random state."""

    n_visible: int
    mask: np.ndarray | None  # which couplings can be non-zero, if that is known
    is_noisy: bool  # whether the sweeps draw states, or set each spin to its mean
    n_measured: int  # how many of the last sweeps are measured

    def states(
        self, couplings: Array, fields: Array, columns: Array, temperatures: Array, seed: Seed
    ) -> Float[Array, "sweeps n patterns *batch"]:
        """Anneal one phase, and return every spin's state after each sweep that is measured."""
        n_clamped, n = len(columns), len(fields)
        if n_clamped == n:
            return columns[None]
        order = np.r_[self.n_visible : n, n_clamped : self.n_visible]
        free = anneal(
            *free_network(couplings, fields, columns, self.n_visible),
            random_states(seed, n - n_clamped, columns.shape[1], columns.dtype),
            temperatures,
            derive_seeds(seed, len(temperatures)) if self.is_noisy else None,
            mask=None if self.mask is None else self.mask[np.ix_(order, order)],
            keep=self.n_measured,
        )
        hidden, outputs = jnp.split(free, [n - self.n_visible], axis=1)
        clamped = jnp.broadcast_to(columns, (len(free), n_clamped, *free.shape[2:]))
        return jnp.concatenate([clamped, outputs, hidden], axis=1)

    def statistics(
        self,
        couplings: Array,
        fields: Array,
        columns: Array,
        weights: Array,
        temperatures: Array,
        seeds: list[Seed],
        *,
        n_inputs: int,
    ) -> tuple[Array, Array, Array]:
        """Return free minus clamped ⟨sᵢsⱼ⟩ and ⟨sᵢ⟩, and each pattern's means in the free phase.

        The differences are averaged over the patterns, with the given weights.
        """
        clamped, free = (
            self.states(couplings, fields, given, temperatures, seed)
            for given, seed in zip((columns, columns[:n_inputs]), seeds, strict=True)
        )
        # Each measured sweep of each pattern, in either phase, is one row of a weighted sum.
        batch = jnp.broadcast_shapes(clamped.shape[3:], free.shape[3:])
        phases = [jnp.broadcast_to(x, (*x.shape[:3], *batch)) for x in (clamped, free)]
        rows = jax.lax.collapse(jnp.concatenate(phases).swapaxes(1, 2), 0, 2)
        by_sweep = np.r_[[-1 / len(clamped)] * len(clamped), [1 / len(free)] * len(free)]
        by_row = aligned(by_sweep.astype(weights.dtype), weights[None]) * weights[None]
        weighted = jax.lax.collapse(by_row, 0, 2)[:, None] * rows
        return sum_of_outer_products(weighted, rows), weighted.sum(axis=0), free.mean(axis=0)


def pair_covariances(
    couplings: Array, fields: Array, means: Array, beta: Array, *, steps: int
) -> Float[Array, "free free patterns *batch"]:
    """Return ⟨sᵢsⱼ⟩ - mᵢmⱼ of free spins, by damped steps of Peterson and Anderson's eq. 3.14."""
    diagonal = aligned(np.eye(len(means), dtype=bool), means[None])
    # The paper treats fields as couplings to a bias unit, whose row of the pair matrix is the
    # means. The diagonal of the pair matrix is 1.
    constant = fields[:, None] * means[None] + couplings[:, :, None]

    def step(_: int, pairs: Array) -> Array:
        induced = product(couplings, jax.lax.collapse(pairs, 1, 3)).reshape(pairs.shape)
        image = jnp.tanh(beta[None, None, None] * (induced + constant))
        return pairs / 2 + jnp.where(diagonal, 0, image + image.swapaxes(0, 1)) / 4

    products = jnp.where(diagonal, 0, means[:, None] * means[None])
    start = jnp.broadcast_to(products, jnp.broadcast_shapes(constant.shape, beta.shape))
    return jax.lax.fori_loop(0, steps, step, start) - products
