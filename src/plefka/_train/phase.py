"""The phases of learning for spins with dense couplings, whose first units are clamped to patterns.

Patterns are columns here. Every array may end in the batch axes that `batch_last` adds.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._sample.sweeps import anneal, random_states
from .._support.arrays import aligned, once
from .._support.batch_last import product, sum_of_outer_products
from .._support.noise import Seed, derive_seeds


class Phase(NamedTuple):
    """The network of the free units, in the order of their updates: hidden ones, then outputs."""

    couplings: Float[Array, "free free *batch"]
    biases: Float[Array, "free patterns *batch"]  # the fields, plus those of the clamped units


def clamped(couplings: Array, fields: Array, patterns: Array, n_visible: int) -> Phase:
    """Return the network that is left once the first units are clamped to `patterns`."""
    held = len(patterns)

    def free(array: Array, axis: int = 0) -> Array:
        ends = (n_visible, len(fields)), (held, n_visible)
        return jnp.concatenate([jax.lax.slice_in_dim(array, *x, axis=axis) for x in ends], axis)

    # Without `once`, XLA would join the fields inside the product, and then not vectorise it.
    rows, biases = free(couplings), once(free(fields))[:, None]
    biases = jnp.broadcast_to(biases, (len(rows), patterns.shape[1], *fields.shape[1:]))
    if held:
        biases += product(rows[:, :held], patterns)
    return Phase(free(rows, axis=1), biases)


def pair_covariances(
    couplings: Array, biases: Array, means: Array, beta: Array, *, steps: int
) -> Float[Array, "free free patterns *batch"]:
    """Return ⟨sᵢsⱼ⟩ - mᵢmⱼ in a phase, by damped steps of Peterson and Anderson's eq. 3.14."""
    diagonal = aligned(np.eye(len(means), dtype=bool), means[None])
    # The bias unit's row of the pair matrix is the means, and each unit's own entry is 1.
    constant = biases[:, None] * means[None] + couplings[:, :, None]

    def step(_: int, pairs: Array) -> Array:
        induced = product(couplings, jax.lax.collapse(pairs, 1, 3)).reshape(pairs.shape)
        image = jnp.tanh(beta[None, None, None] * (induced + constant))
        return pairs / 2 + jnp.where(diagonal, 0, image + image.swapaxes(0, 1)) / 4

    products = jnp.where(diagonal, 0, means[:, None] * means[None])
    start = jnp.broadcast_to(products, jnp.broadcast_shapes(constant.shape, beta.shape))
    return jax.lax.fori_loop(0, steps, step, start) - products


class Annealing(NamedTuple):
    """The static settings with which a phase is annealed from a random state."""

    n_visible: int
    links: np.ndarray | None  # which couplings can be non-zero, if that is known
    is_noisy: bool  # whether the sweeps are the heat bath's, or mean field's
    keep: int  # how many of the last sweeps are measured

    def states(
        self, couplings: Array, fields: Array, patterns: Array, temperatures: Array, seed: Seed
    ) -> Float[Array, "sweeps n patterns *batch"]:
        """Anneal one phase, and return every unit's state after each sweep that is measured."""
        held, n = len(patterns), len(fields)
        if held == n:
            return patterns[None]
        order = np.r_[self.n_visible : n, held : self.n_visible]
        free = anneal(
            *clamped(couplings, fields, patterns, self.n_visible),
            random_states(seed, n - held, patterns.shape[1], patterns.dtype),
            temperatures,
            derive_seeds(seed, len(temperatures)) if self.is_noisy else None,
            links=None if self.links is None else self.links[np.ix_(order, order)],
            keep=self.keep,
        )
        hidden, outputs = jnp.split(free, [n - self.n_visible], axis=1)
        inputs = jnp.broadcast_to(patterns, (len(free), held, *free.shape[2:]))
        return jnp.concatenate([inputs, outputs, hidden], axis=1)

    def statistics(
        self,
        couplings: Array,
        fields: Array,
        patterns: Array,
        shares: Array,
        temperatures: Array,
        seeds: list[Seed],
        *,
        n_inputs: int,
    ) -> tuple[Array, Array, Array]:
        """Return free minus clamped ⟨sᵢsⱼ⟩ and ⟨sᵢ⟩, and each pattern's means in the free phase.

        The differences are averaged over the patterns, with the weights `shares`.
        """
        awake, asleep = (
            self.states(couplings, fields, held, temperatures, seed)
            for held, seed in zip((patterns, patterns[:n_inputs]), seeds, strict=True)
        )
        # Each measured sweep of each pattern, in either phase, is one row of a weighted sum.
        batch = jnp.broadcast_shapes(awake.shape[3:], asleep.shape[3:])
        phases = [jnp.broadcast_to(x, (*x.shape[:3], *batch)) for x in (awake, asleep)]
        rows = jax.lax.collapse(jnp.concatenate(phases).swapaxes(1, 2), 0, 2)
        signed = np.r_[[-1 / len(awake)] * len(awake), [1 / len(asleep)] * len(asleep)]
        weights = aligned(signed.astype(shares.dtype), shares[None]) * shares[None]
        weighted = jax.lax.collapse(weights, 0, 2)[:, None] * rows
        return sum_of_outer_products(weighted, rows), weighted.sum(axis=0), asleep.mean(axis=0)
