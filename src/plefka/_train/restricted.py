"""Estimators for an RBM, whose hidden units are independent once its visible ones are clamped."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._free_energy.plefka import TAP, Plefka
from .._models.binary import log_2cosh
from .._models.rbm import RBM
from .._sample.noise import Seed, derive_seeds
from .._sample.sweeps import heat_bath, unit_noise
from .._support.arrays import epsilon, matmul, select, unchecked
from .._support.checks import check_count, check_scalar
from .step import AbstractEstimator, Batch, Step

_MAX_CHAINS = 256


class Layers(NamedTuple):
    """States or means of an RBM, one chain a row."""

    visible: Float[Array, "chains visible"]
    hidden: Float[Array, "chains hidden"]


class _Free(NamedTuple):
    """What was measured in the free phase."""

    means: Layers
    shares: Float[Array, " chains"]
    beyond_products: Array | float = 0.0  # what ⟨vh⟩ has besides the products of `means`
    log_z: Array | None = None
    chains: Layers | None = None


class AbstractRestricted(AbstractEstimator):
    """Both layers are centred on the batch's means, so that no field has to chase the weights.

    The optimiser thus works on W, a + Wλ and b + Wᵀμ, for visible means μ and hidden means λ.
    """

    @abc.abstractmethod
    def _free_phase(
        self, model: RBM, data: Layers, shares: Array, seed: Seed, chains: Layers | None
    ) -> _Free: ...

    def _check_use(self, model: RBM, n_inputs: int) -> None:
        if not isinstance(model, RBM) or n_inputs:
            raise ValueError(
                f"{type(self).__name__} trains an RBM, with no inputs. Use another estimator, "
                "such as plefka.ProductOfMeans()."
            )

    def _step(self, model: RBM, batch: Batch, chains: Layers | None) -> Step:
        local = matmul(batch.patterns, model.weights) + model.hidden_fields[None]
        data = Layers(batch.patterns, jnp.tanh(local))
        free = self._free_phase(model, data, batch.shares, batch.seeds[0], chains)
        centre = Layers(*(matmul(batch.shares, x) for x in data))
        # Both phases go into one matrix product.
        shares = jnp.concatenate([free.shares, -batch.shares])
        visible, hidden = (
            jnp.concatenate(both) - middle[None]
            for *both, middle in zip(free.means, data, centre, strict=True)
        )
        by_weights = matmul(visible.T, shares[:, None] * hidden) + free.beyond_products
        by_fields = (matmul(shares, x) for x in (visible, hidden))
        gradient = unchecked(RBM, by_weights, *by_fields, jnp.zeros_like(model.offset))

        def uncentred(move: RBM) -> RBM:
            a = move.visible_fields - matmul(move.weights, centre.hidden)
            b = move.hidden_fields - matmul(centre.visible, move.weights)
            return unchecked(RBM, move.weights, a, b, move.offset)

        score = None
        if free.log_z is not None:
            clamped = log_2cosh(local).sum(axis=1) + matmul(batch.patterns, model.visible_fields)
            score = matmul(batch.shares, clamped) - free.log_z
        return Step(gradient, log_likelihood=score, chains=free.chains, finish=uncentred)

    def _first_chains(self, model: RBM, batch: Batch) -> Layers | None:
        visible = _spaced(batch.patterns)
        return Layers(visible, model.features(visible))


def _spaced(rows: Any) -> Any:
    """A row for each chain, from all parts of a batch."""
    return jax.tree.map(lambda x: x[:: -(-len(x) // _MAX_CHAINS)], rows)


def _even(layers: Layers) -> Array:
    return jnp.full_like(layers.visible[:, 0], 1 / len(layers.visible))


class PersistentMeans(AbstractRestricted):
    """An RBM's free phase by mean-field theory, from means that persist from step to step.

    There is a chain for each row of a batch, up to 256, and ⟨vh⟩ is -∂G/∂W at its means.
    Half of the chains' weight is shared evenly, and half by their valleys' exp(-G).

    Args:
        free_energy: `Weiss()`, `TAP()`, which is the default, or `Plefka(3)`.
        sweeps: The damped sweeps of both layers at each step.
        restart: The share of the chains that start again from the batch at each step. Means
            have no noise, so with 0 they all end in one valley and never part.
    """

    free_energy: Plefka
    restart: Float[Array, ""]
    sweeps: int = eqx.field(static=True)

    def __init__(
        self, free_energy: Plefka | None = None, *, sweeps: int = 3, restart: ArrayLike = 0.5
    ) -> None:
        check_scalar(restart, "restart", "a share from 0 to 1", lambda x: 0 <= x <= 1)
        self.free_energy = TAP() if free_energy is None else free_energy
        self.sweeps, self.restart = check_count(sweeps, "sweeps"), jnp.asarray(restart, float)
        series = isinstance(self.free_energy, Plefka) and self.free_energy.order <= 3
        if not (series and self.free_energy._inherits_interaction(Plefka)):
            raise ValueError(
                "free_energy must be plefka.Weiss(), TAP() or Plefka(3). For any other, use "
                "plefka.FreeEnergyGradient(free_energy)."
            )

    def _free_phase(
        self, model: RBM, data: Layers, shares: Array, seed: Seed, chains: Layers | None
    ) -> _Free:
        assert chains is not None
        orders = range(1, self.free_energy.order + 1)
        powers = [model.weights**order for order in orders]

        def pulls(other: Array, matrices: list[Array]) -> list[Array]:
            return [matmul(_cumulant(other, k), w) for k, w in zip(orders, matrices, strict=True)]

        def moved(m: Array, fields: Array, pulls: list[Array]) -> Array:
            slopes = [jnp.ones_like(m), -m, 2 / 3 - 2 * m**2]  # of the weighted cumulants
            local = sum(map(jnp.multiply, slopes, pulls), fields[None])
            edge = 1 - epsilon(m.dtype)  # at ±1 the entropy has no derivative
            return jnp.clip((m + jnp.tanh(local)) / 2, -edge, edge)

        def sweep(_: int, carry: tuple[Layers, list[Array]]) -> tuple[Layers, list[Array]]:
            visible, hidden = carry[0]
            visible = moved(visible, model.visible_fields, pulls(hidden, [w.T for w in powers]))
            upward = pulls(visible, powers)
            return Layers(visible, moved(hidden, model.hidden_fields, upward)), upward

        count = len(chains.visible)
        fresh = unit_noise(seed, np.arange(count), 1, shares.dtype) < 2 * self.restart - 1
        chains = select(fresh, _spaced(data), chains)
        start = (chains, [jnp.zeros_like(chains.hidden) for _ in orders])
        means, upward = jax.lax.fori_loop(0, self.sweeps, sweep, start)
        visible, hidden = means
        minus_g = jax.vmap(model.entropy)(jnp.hstack(means))
        minus_g += matmul(visible, model.visible_fields) + matmul(hidden, model.hidden_fields)
        minus_g += sum(_WEIGHTS[k] * (_cumulant(hidden, k) * upward[k - 1]).sum(1) for k in orders)
        valleys = minus_g - _log_crowding(means)
        # Chains visit valleys as often as the data does, so even shares would never correct a
        # valley's weight. Shares by that weight alone often fall to one chain, which is noisy.
        shares = (_even(means) + jax.nn.softmax(valleys)) / 2

        def term(k: int) -> Array:
            pairs = matmul(_cumulant(visible, k).T, shares[:, None] * _cumulant(hidden, k))
            return k * _WEIGHTS[k] * powers[k - 2] * pairs

        return _Free(means, shares, sum(map(term, orders[1:])), jax.nn.logsumexp(valleys), means)


def _log_crowding(means: Layers) -> Array:
    """For each chain, about the log of the number that share its valley."""
    # In these angles, the overlap of two product distributions is near exp(-distance²/8).
    angles = jnp.arcsin(jnp.hstack(means))
    angles -= angles[:1]
    products = matmul(angles, angles.T)
    sizes = jnp.diagonal(products)
    return jax.nn.logsumexp((2 * products - sizes[:, None] - sizes[None]) / 8, axis=1)


# With no triangles, -G's term of order k is its weight times Σ Wᵏ cₖ(visible) cₖ(hidden).
_WEIGHTS = {1: 1, 2: 1 / 2, 3: 2 / 3}


def _cumulant(m: Array, order: int) -> Array:
    return m if order == 1 else (1 - m**2) * (1 if order == 2 else m)


class ContrastiveDivergence(AbstractRestricted):
    """An RBM's free phase by `sweeps` sweeps of the heat bath that start from the batch.

    With `persistent`, up to 256 chains go on from step to step instead.
    """

    sweeps: int = eqx.field(static=True)
    persistent: bool = eqx.field(static=True)

    def __init__(self, *, sweeps: int = 1, persistent: bool = False) -> None:
        self.sweeps, self.persistent = check_count(sweeps, "sweeps"), bool(persistent)

    def _first_chains(self, model: RBM, batch: Batch) -> Layers | None:
        return super()._first_chains(model, batch) if self.persistent else None

    def _free_phase(
        self, model: RBM, data: Layers, shares: Array, seed: Seed, chains: Layers | None
    ) -> _Free:
        def sweep(last: Layers, seed: Seed) -> tuple[Layers, None]:
            rows = np.arange(len(last.hidden))
            first, second = zip(*derive_seeds(seed, 2), strict=True)
            hidden = heat_bath(last.hidden, rows, first)
            local = matmul(hidden, model.weights.T) + model.visible_fields[None]
            visible = heat_bath(jnp.tanh(local), rows, second)
            local = matmul(visible, model.weights) + model.hidden_fields[None]
            return Layers(visible, jnp.tanh(local)), None

        start = data if chains is None else chains
        last = jax.lax.scan(sweep, start, derive_seeds(seed, self.sweeps))[0]
        return _Free(last, shares) if chains is None else _Free(last, _even(last), chains=last)
