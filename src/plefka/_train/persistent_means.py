"""Training layers of spins by Plefka's expansion, from means that persist between steps.

A layered graph has no triangles, so up to order 3 the expansion consists only of the `pair_term` of
each order. Its derivatives are taken here by autodiff, one layer at a time and with the matrix
products treated as constants. Differentiating the whole free energy would repeat every product for
each layer.
"""

from itertools import pairwise
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._free_energy.plefka import TAP, Plefka, pair_term
from .._models.model import AbstractModel
from .._support.arrays import epsilon, matmul, select
from .._support.checks import check_count, check_scalar
from .._support.noise import Seed, draw_seeds, unit_noise
from ..units import Spin
from ..units._base import NO_HINT, are_spins
from .clamping import is_restricted, sum_out_hidden
from .layers import (
    AbstractLayerwise,
    LayeredModel,
    Layers,
    LayerStatistics,
    equal_weights,
    rows_for_chains,
    start_chains,
)
from .step import Batch

ByOrder = list[Array]  # an array for each order of the expansion, from the first


class PersistentMeans(AbstractLayerwise):
    """An estimator for `train` that trains layers of spins by persistent mean-field iteration.

    It is the mean-field counterpart of persistent contrastive divergence. Each chain is a set of
    means that is carried from step to step, and there is one chain for each row of a batch, up to
    256. In the free phase, ⟨sᵢsⱼ⟩ is a weighted average of -∂G/∂Wᵢⱼ over the chains, where G is the
    free energy. Half of the total weight is divided equally among the chains, and the other half in
    proportion to exp(-G) of the minima that they are in.

    In a deep Boltzmann machine the clamped phase uses the same free energy. It starts from an
    upward pass through the layers, and runs twice as many sweeps. The training cannot have inputs.

    Args:
        free_energy: `Weiss()`, `TAP()` or `Plefka(3)`. The default is `TAP()`.
        sweeps: The number of damped sweeps of all layers in each training step.
        restart: The fraction of the chains that restart from rows of the batch at each step. The
            iteration has no noise, so with 0 the chains all end in one minimum and never separate.
    """

    free_energy: Plefka
    restart: Float[Array, ""]
    sweeps: int = eqx.field(static=True)

    def __init__(
        self, free_energy: Plefka | None = None, *, sweeps: int = 3, restart: ArrayLike = 0.5
    ) -> None:
        check_scalar(restart, "restart", "a fraction from 0 to 1", lambda x: 0 <= x <= 1)
        self.free_energy = TAP() if free_energy is None else free_energy
        self.sweeps, self.restart = check_count(sweeps, "sweeps"), jnp.asarray(restart, float)
        is_low_order = isinstance(self.free_energy, Plefka) and self.free_energy.order <= 3
        if not (is_low_order and type(self.free_energy).interaction is Plefka.interaction):
            raise ValueError(
                "free_energy must be plefka.Weiss(), TAP() or Plefka(3). For other free energies, "
                "use plefka.FreeEnergyGradient(free_energy)."
            )

    def _check_use(self, model: AbstractModel, n_inputs: int) -> None:
        super()._check_use(model, n_inputs)
        if not are_spins(model.units):
            raise ValueError(
                "PersistentMeans is for spins only. For other units, use "
                "plefka.ContrastiveDivergence()."
            )

    def _first_chains(self, model: AbstractModel, batch: Batch) -> Layers:
        return start_chains(model, batch)

    def _clamped_phase(self, layered: LayeredModel, batch: Batch) -> LayerStatistics:
        model, means, weights = layered.model, layered.upward_pass(batch.patterns), batch.weights
        if is_restricted(model):
            log_z = sum_out_hidden(model, batch.patterns, model.beta).potential
            return LayerStatistics(means, weights, log_z=matmul(weights, log_z))
        means, log_z = self._relax(layered, means, first_free=1, sweeps=2 * self.sweeps)
        covariances = self._covariances(layered, means, weights)
        return LayerStatistics(means, weights, covariances, matmul(weights, log_z))

    def _free_phase(
        self, layered: LayeredModel, clamped: LayerStatistics, seed: Seed, chains: Layers
    ) -> LayerStatistics:
        noise = unit_noise(seed, np.arange(len(chains[0])), 1, clamped.weights.dtype)
        start = select(noise < 2 * self.restart - 1, rows_for_chains(clamped.means), chains)
        means, log_z = self._relax(layered, start, first_free=0, sweeps=self.sweeps)
        log_z -= _log_chains_in_mode(means)  # so that a sum over chains counts each mode once
        # Chains visit each mode as often as the data does, so equal weights would never correct a
        # mode's probability. Weights of exp(-G) alone often fall on one chain, which is noisy.
        weights = (equal_weights(means) + jax.nn.softmax(log_z)) / 2
        covariances = self._covariances(layered, means, weights)
        return LayerStatistics(means, weights, covariances, jax.nn.logsumexp(log_z), chains=means)

    def _cumulants(self, means: Array) -> ByOrder:
        """Return each spin's cumulants κₖ, of which the first is its mean."""
        order = self.free_energy.order
        v, *ratios = Spin().cumulants_of(means, np.ones((), means.dtype), NO_HINT, order)  # type: ignore[arg-type]
        return [means, v, *(v * ratio for ratio in ratios)][:order]

    def _pair_terms(self, means: Array, products: ByOrder) -> Float[Array, " chains"]:
        """Return the terms of -G that couple a layer to its neighbours, given Wᵏκₖ from them."""
        pairs = enumerate(zip(self._cumulants(means), products, strict=True), start=1)
        return sum(pair_term(order, *pair) for order, pair in pairs).sum(axis=1)  # type: ignore[union-attr]

    def _relax(
        self, layered: LayeredModel, start: Layers, *, first_free: int, sweeps: int
    ) -> tuple[Layers, Float[Array, " chains"]]:
        """Run damped sweeps of the layers from `first_free` up. Return the means, and -G."""
        orders = range(1, self.free_energy.order + 1)
        powers = [[matrix**order for order in orders] for matrix in layered.couplings]

        def products(means: Array, matrices: ByOrder) -> ByOrder:
            return [*map(matmul, self._cumulants(means), matrices)]

        def updated(means: Array, fields: Array, sides: list[ByOrder]) -> Array:
            total = jax.tree.map(lambda first, *rest: sum(rest, first), *sides)
            local = fields[None] + jax.grad(lambda m: self._pair_terms(m, total).sum())(means)
            edge = 1 - epsilon(means.dtype)  # at ±1 the entropy has no derivative
            return jnp.clip((means + jnp.tanh(local)) / 2, -edge, edge)

        def sweep(_: int, carry: tuple[Layers, list[ByOrder]]) -> tuple[Layers, list[ByOrder]]:
            means, from_below = list(carry[0]), []
            for layer in range(first_free, len(means)):
                sides = []
                if layer > 0:
                    from_below.append(products(means[layer - 1], powers[layer - 1]))
                    sides.append(from_below[-1])
                if layer < len(powers):
                    sides.append(products(means[layer + 1], [w.T for w in powers[layer]]))
                means[layer] = updated(means[layer], layered.fields[layer], sides)
            return tuple(means), from_below

        # A sweep goes upward, so each product with the layer below is still up to date when the
        # sweep ends, and can be reused to compute G.
        blank = [[jnp.zeros_like(layer) for _ in orders] for layer in start[1:]]
        means, from_below = jax.lax.fori_loop(0, sweeps, sweep, (start, blank))
        minus_g = jax.vmap(layered.model.entropy)(jnp.hstack(means[first_free:]))
        minus_g += sum(map(matmul, means, layered.fields))
        return means, minus_g + sum(map(self._pair_terms, means[1:], from_below))

    def _covariances(self, layered: LayeredModel, means: Layers, weights: Array) -> list[Array]:
        """Return the weighted mean of -∂G/∂W without its first order, for each matrix W."""

        def higher_orders(matrix: Array, lower: Array, upper: Array) -> Array:
            pairs = enumerate(zip(self._cumulants(lower), self._cumulants(upper), strict=True), 1)
            total = jnp.zeros((), matrix.dtype)
            for order, (below, above) in list(pairs)[1:]:
                mean_products = matmul(below.T, weights[:, None] * above)
                total += pair_term(order, matrix**order, mean_products).sum()
            return total

        matrices = zip(layered.couplings, pairwise(means), strict=True)
        return [jax.grad(higher_orders)(matrix, *sides) for matrix, sides in matrices]


def _log_chains_in_mode(means: Layers) -> Float[Array, " chains"]:
    """Estimate for each chain the logarithm of the number of chains that are in its mode."""
    # In terms of the angles arcsin(m), the overlap of two product distributions is close to
    # exp(-distance²/8).
    angles = jnp.arcsin(jnp.hstack(means))
    angles -= angles[:1]
    products = matmul(angles, angles.T)
    norms = jnp.diagonal(products)
    return jax.nn.logsumexp((2 * products - norms[:, None] - norms[None]) / 8, axis=1)


def tap_log_likelihood(model: AbstractModel, rows: Array) -> Array:
    """Return the rows' mean log-likelihood under TAP, with Z summed over the modes near them."""
    estimator, weights = PersistentMeans(sweeps=20), jnp.full(len(rows), 1 / len(rows))
    batch = Batch(rows, weights, [draw_seeds(jax.random.key(0))], n_inputs=0, mask=None)
    score: Any = estimator._step(model, batch, start_chains(model, batch)).log_likelihood
    return score
