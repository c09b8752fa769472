"""Estimators for an RBM, whose hidden units are independent once its visible ones are clamped."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._free_energy.base import inherits_interaction
from .._free_energy.plefka import TAP, Plefka
from .._models.base import AbstractModel, system_of, with_fields
from .._models.system import System
from .._support.arrays import epsilon, inner, matmul, select
from .._support.checks import check_count, check_scalar
from .._support.noise import Seed, derive_seeds, draw_seeds, unit_noise
from ..units._spin import log_2cosh
from ..units._states import Update
from .held import clamps, is_restricted
from .step import AbstractEstimator, Batch, Step

_MAX_CHAINS = 256


class Layers(NamedTuple):
    """States or means of an RBM, one chain a row."""

    visible: Float[Array, "chains visible"]
    hidden: Float[Array, "chains hidden"]


class _Machine(NamedTuple):
    """A system of two layers, by its layers."""

    system: System
    weights: Array
    visible_fields: Array
    hidden_fields: Array

    @classmethod
    def of(cls, model: AbstractModel) -> "_Machine":
        system = system_of(model)
        (weights,) = system.links.layers
        return cls(system, weights, system.fields[: len(weights)], system.fields[len(weights) :])

    def upward(self, visible: Array) -> Array:
        """The hidden units' local fields."""
        return matmul(visible, self.weights) + self.hidden_fields[None]

    def downward(self, hidden: Array) -> Array:
        return matmul(hidden, self.weights.T) + self.visible_fields[None]

    def on_hidden(self, update: Update, local: Array) -> Array:
        if self.system.law.is_spin:  # all are alike, so rows can stand for units, untransposed
            past_visible = -(-len(local) * len(self.weights) // local.shape[1])
            return update(local, past_visible + jnp.arange(len(local)))
        return update(local.T, len(self.weights) + jnp.arange(local.shape[1])).T

    def on_visible(self, update: Update, local: Array) -> Array:
        if self.system.law.is_spin:
            return update(local, jnp.arange(len(local)))
        return update(local.T, jnp.arange(local.shape[1])).T

    def given(self, visible: Array) -> Layers:
        """With the hidden units' exact means."""
        return Layers(visible, self.on_hidden(self.system.law.averager(), self.upward(visible)))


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
        self, model: _Machine, data: Layers, shares: Array, seed: Seed, chains: Layers | None
    ) -> _Free: ...

    def _check_use(self, model: AbstractModel, n_inputs: int) -> None:
        if not is_restricted(system_of(model)) or n_inputs:
            raise ValueError(
                f"{type(self).__name__} trains an RBM, with no inputs. Use another estimator, "
                "such as plefka.ProductOfMeans()."
            )

    def _step(self, model: AbstractModel, batch: Batch, chains: Layers | None) -> Step:
        machine = _Machine.of(model)
        data = machine.given(batch.patterns)
        free = self._free_phase(machine, data, batch.shares, batch.seeds[0], chains)
        centre = Layers(*(matmul(batch.shares, x) for x in data))
        # Both phases go into one matrix product.
        shares = jnp.concatenate([free.shares, -batch.shares])
        both = Layers(*(jnp.concatenate(x) for x in zip(free.means, data, strict=True)))
        visible, hidden = (x - middle[None] for x, middle in zip(both, centre, strict=True))
        by_weights = matmul(visible.T, shares[:, None] * hidden) + free.beyond_products
        by_fields = jnp.concatenate([matmul(shares, x) for x in (visible, hidden)])

        def potential(model: AbstractModel) -> Array:
            """Its gradient is those, in the model's shape, and the statistics of the units."""
            system = system_of(model)
            total = inner(system.links.layers[0], by_weights) + inner(system.fields, by_fields)
            if not jax.tree.leaves(system.law.units):
                return total
            local = jnp.pad(machine.upward(both.visible), [(0, 0), (len(machine.weights), 0)])
            sums = jax.vmap(system.law.clamped_log_partition)(local, clamps(system, both.visible))
            return total + inner(shares, sums.sum(axis=1))

        def uncentred(move: Any) -> Any:
            weights = _Machine.of(move).weights
            shifts = [matmul(weights, centre.hidden), matmul(centre.visible, weights)]
            return with_fields(move, move.fields - jnp.concatenate(shifts))

        score = None
        if free.log_z is not None:
            clamped = log_2cosh(machine.upward(batch.patterns)).sum(axis=1)
            clamped += matmul(batch.patterns, machine.visible_fields)
            score = matmul(batch.shares, clamped) - free.log_z
        gradient = eqx.filter_grad(potential)(model)
        return Step(gradient, log_likelihood=score, chains=free.chains, finish=uncentred)

    def _first_chains(self, model: AbstractModel, batch: Batch) -> Layers | None:
        return _Machine.of(model).given(_spaced(batch.patterns))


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
        if not (series and inherits_interaction(self.free_energy, Plefka)):
            raise ValueError(
                "free_energy must be plefka.Weiss(), TAP() or Plefka(3). For any other, use "
                "plefka.FreeEnergyGradient(free_energy)."
            )

    def _check_use(self, model: AbstractModel, n_inputs: int) -> None:
        super()._check_use(model, n_inputs)
        if not system_of(model).law.is_spin:
            raise ValueError("PersistentMeans is for spins. Use plefka.ContrastiveDivergence().")

    def _free_phase(
        self, model: _Machine, data: Layers, shares: Array, seed: Seed, chains: Layers | None
    ) -> _Free:
        assert chains is not None
        orders = range(1, self.free_energy.order + 1)
        powers = [model.weights**order for order in orders]

        def inputs(other: Array, matrices: list[Array]) -> list[Array]:
            return [matmul(_cumulant(other, k), w) for k, w in zip(orders, matrices, strict=True)]

        def moved(m: Array, fields: Array, inputs: list[Array]) -> Array:
            slopes = [jnp.ones_like(m), -m, 2 / 3 - 2 * m**2]  # of the weighted cumulants
            local = sum(map(jnp.multiply, slopes, inputs), fields[None])
            edge = 1 - epsilon(m.dtype)  # at ±1 the entropy has no derivative
            return jnp.clip((m + jnp.tanh(local)) / 2, -edge, edge)

        def sweep(_: int, carry: tuple[Layers, list[Array]]) -> tuple[Layers, list[Array]]:
            visible, hidden = carry[0]
            visible = moved(visible, model.visible_fields, inputs(hidden, [w.T for w in powers]))
            upward = inputs(visible, powers)
            return Layers(visible, moved(hidden, model.hidden_fields, upward)), upward

        count = len(chains.visible)
        fresh = unit_noise(seed, np.arange(count), 1, shares.dtype) < 2 * self.restart - 1
        chains = select(fresh, _spaced(data), chains)
        start = (chains, [jnp.zeros_like(chains.hidden) for _ in orders])
        means, upward = jax.lax.fori_loop(0, self.sweeps, sweep, start)
        visible, hidden = means
        minus_g = jax.vmap(model.system.law.entropy)(jnp.hstack(means))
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

    Its layers may be of any scalar units that can be drawn. With `persistent`, up to 256 chains go
    on from step to step instead.
    """

    sweeps: int = eqx.field(static=True)
    persistent: bool = eqx.field(static=True)

    def __init__(self, *, sweeps: int = 1, persistent: bool = False) -> None:
        self.sweeps, self.persistent = check_count(sweeps, "sweeps"), bool(persistent)

    def _check_use(self, model: AbstractModel, n_inputs: int) -> None:
        super()._check_use(model, n_inputs)
        system_of(model).law.require("sample", "ContrastiveDivergence")

    def _first_chains(self, model: AbstractModel, batch: Batch) -> Layers | None:
        return super()._first_chains(model, batch) if self.persistent else None

    def _free_phase(
        self, model: _Machine, data: Layers, shares: Array, seed: Seed, chains: Layers | None
    ) -> _Free:
        def sweep(carry: tuple[Array, Array], seed: Seed) -> tuple[tuple[Array, Array], None]:
            draw = model.system.law.drawer(seed)
            visible = model.on_visible(draw, model.downward(model.on_hidden(draw, carry[1])))
            return (visible, model.upward(visible)), None

        visible = (data if chains is None else chains).visible
        start = (visible, model.upward(visible))
        visible, local = jax.lax.scan(sweep, start, derive_seeds(seed, self.sweeps))[0]
        last = Layers(visible, model.on_hidden(model.system.law.averager(), local))
        return _Free(last, shares) if chains is None else _Free(last, _even(last), chains=last)


def tap_log_likelihood(model: AbstractModel, rows: Array) -> Array:
    """Of an RBM of spins, with Z from the valleys that these rows lead to."""
    estimator, shares = PersistentMeans(sweeps=20), jnp.full(len(rows), 1 / len(rows))
    batch = Batch(rows, shares, [draw_seeds(jax.random.key(0))], 0, None)
    score: Any = estimator._step(model, batch, estimator._first_chains(model, batch)).log_likelihood
    return score
