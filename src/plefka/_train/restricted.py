"""Estimators for layers, whose units are independent once the layers beside them are given."""

import abc
from itertools import pairwise
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._free_energy.plefka import TAP, Plefka
from .._models.model import AbstractModel
from .._support.arrays import epsilon, inner, matmul, select
from .._support.checks import check_count, check_scalar
from .._support.noise import Seed, derive_seeds, draw_seeds, unit_noise
from ..operators._layered import layer_slices
from ..units._base import Update, are_spins
from ..units._spin import log_2cosh
from .held import clamps, is_restricted
from .step import AbstractEstimator, Batch, Step

_MAX_CHAINS = 256


Layers = tuple[Array, ...]  # states or means, from the visible layer up, with a row for each chain


class _Machine(NamedTuple):
    """A model of layers, with its weights and its fields by layer."""

    model: AbstractModel
    weights: tuple[Array, ...]
    fields: list[Array]

    @classmethod
    def of(cls, model: AbstractModel) -> "_Machine":
        weights = model.operator.stored_layers
        return cls(model, weights, [model.fields[layer] for layer in layer_slices(weights)])

    def upward(self, visible: Array) -> Array:
        """The first hidden layer's local fields, from below."""
        return matmul(visible, self.weights[0]) + self.fields[1][None]

    def downward(self, hidden: Array) -> Array:
        return matmul(hidden, self.weights[0].T) + self.fields[0][None]

    def mean_update(self) -> Update:
        return self.model.units.mean_update(self.model.fields, self.model.beta)

    def on_hidden(self, update: Update, local: Array) -> Array:
        if are_spins(self.model.units):  # all are alike, so rows can stand for units, untransposed
            past_visible = -(-len(local) * len(self.fields[0]) // local.shape[1])
            return update(local, past_visible + jnp.arange(len(local)))
        return update(local.T, len(self.fields[0]) + jnp.arange(local.shape[1])).T

    def on_visible(self, update: Update, local: Array) -> Array:
        if are_spins(self.model.units):
            return update(local, jnp.arange(len(local)))
        return update(local.T, jnp.arange(local.shape[1])).T

    def given(self, visible: Array) -> Layers:
        """With each hidden layer's means from the one below, which in an RBM are exact."""
        layers = [visible, self.on_hidden(self.mean_update(), self.upward(visible))]
        for weights, fields in zip(self.weights[1:], self.fields[2:], strict=True):
            layers.append(jnp.tanh(matmul(layers[-1], weights) + fields[None]))
        return tuple(layers)


class _Phase(NamedTuple):
    """What was measured in a phase."""

    means: Layers
    shares: Float[Array, " chains"]
    beyond_products: Any  # for each matrix, what ⟨sᵢsⱼ⟩ has besides the products of `means`
    log_z: Array | None = None  # in the clamped phase, its mean
    chains: Layers | None = None


class AbstractRestricted(AbstractEstimator):
    """Each layer is centred on the batch's means, so that no field has to chase the weights.

    In an RBM the optimiser thus works on W, a + Wλ and b + Wᵀμ, for visible means μ and hidden
    means λ.
    """

    @abc.abstractmethod
    def _free_phase(
        self, machine: _Machine, data: Layers, shares: Array, seed: Seed, chains: Layers | None
    ) -> _Phase: ...

    def _clamped_phase(self, machine: _Machine, batch: Batch) -> _Phase:
        return _Phase(machine.given(batch.patterns), batch.shares, [0.0])

    def _check_use(self, model: AbstractModel, n_inputs: int) -> None:
        if not model.operator.stored_layers or model.fields.ndim > 1 or n_inputs:
            raise ValueError(
                f"{type(self).__name__} trains an RBM, with no inputs. Use another estimator, "
                "such as plefka.ProductOfMeans()."
            )

    def _step(self, model: AbstractModel, batch: Batch, chains: Layers | None) -> Step:
        machine = _Machine.of(model)
        if batch.patterns.shape[1] != len(machine.fields[0]):
            raise ValueError(
                f"data has {batch.patterns.shape[1]} columns. Pass one for each of the "
                f"{len(machine.fields[0])} units of the first layer."
            )
        data = self._clamped_phase(machine, batch)
        free = self._free_phase(machine, data.means, batch.shares, batch.seeds[0], chains)
        centres = [matmul(batch.shares, x) for x in data.means]
        # Both phases go into one matrix product.
        shares = jnp.concatenate([free.shares, -batch.shares])
        both = [jnp.concatenate(x) for x in zip(free.means, data.means, strict=True)]
        centred = [x - centre[None] for x, centre in zip(both, centres, strict=True)]
        extras = zip(free.beyond_products, data.beyond_products, strict=True)
        by_weights = [
            matmul(lower.T, shares[:, None] * upper) + (asleep - awake)
            for (lower, upper), (asleep, awake) in zip(pairwise(centred), extras, strict=True)
        ]
        by_fields = jnp.concatenate([matmul(shares, x) for x in centred])

        def potential(model: AbstractModel) -> Array:
            """Its gradient is those, in the model's shape, and the statistics of the units."""
            total = sum(
                map(inner, model.operator.stored_layers, by_weights), inner(model.fields, by_fields)
            )
            if not jax.tree.leaves(model.units):
                return total
            local = jnp.pad(machine.upward(both[0]), [(0, 0), (both[0].shape[1], 0)])
            sums = jax.vmap(model.units.clamped_log_partitions, (0, None, 0))(
                local, model.beta, clamps(model, both[0])
            )
            return total + inner(shares, sums.sum(axis=1))

        def uncentred(move: Any) -> Any:
            shifts = move.pairwise_operator().multiply(jnp.concatenate(centres))
            return move.with_fields(move.fields - shifts)

        score = None if free.log_z is None or data.log_z is None else data.log_z - free.log_z
        gradient = eqx.filter_grad(potential)(model)
        return Step(gradient, log_likelihood=score, chains=free.chains, finish=uncentred)

    def _first_chains(self, model: AbstractModel, batch: Batch) -> Layers | None:
        machine = _Machine.of(model)
        return machine.given(_spaced(batch.patterns)[:, : len(machine.fields[0])])


def _spaced(rows: Any) -> Any:
    """A row for each chain, from all parts of a batch."""
    return jax.tree.map(lambda x: x[:: -(-len(x) // _MAX_CHAINS)], rows)


def _even(layers: Layers) -> Array:
    return jnp.full_like(layers[0][:, 0], 1 / len(layers[0]))


class PersistentMeans(AbstractRestricted):
    """Layers of spins by mean-field theory, from means that persist from step to step.

    There is a chain for each row of a batch, up to 256, and ⟨vh⟩ is -∂G/∂W at its means.
    Half of the chains' weight is shared evenly, and half by their valleys' exp(-G). In a deep
    machine the clamped phase is by the same free energy, in twice the sweeps from an upward pass.

    Args:
        free_energy: `Weiss()`, `TAP()`, which is the default, or `Plefka(3)`.
        sweeps: The damped sweeps of all layers at each step.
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
        if not (series and type(self.free_energy).interaction is Plefka.interaction):
            raise ValueError(
                "free_energy must be plefka.Weiss(), TAP() or Plefka(3). For any other, use "
                "plefka.FreeEnergyGradient(free_energy)."
            )

    def _check_use(self, model: AbstractModel, n_inputs: int) -> None:
        super()._check_use(model, n_inputs)
        if not are_spins(model.units):
            raise ValueError("PersistentMeans is for spins. Use plefka.ContrastiveDivergence().")

    def _clamped_phase(self, machine: _Machine, batch: Batch) -> _Phase:
        means, shares = machine.given(batch.patterns), batch.shares
        if len(means) == 2:
            log_z = log_2cosh(machine.upward(means[0])).sum(axis=1) + matmul(
                means[0], machine.fields[0]
            )
            return _Phase(means, shares, [0.0], matmul(shares, log_z))
        means, minus_g = self._relaxed(machine, means, 1, 2 * self.sweeps)
        return _Phase(means, shares, self._beyond(machine, means, shares), matmul(shares, minus_g))

    def _free_phase(
        self, machine: _Machine, data: Layers, shares: Array, seed: Seed, chains: Layers | None
    ) -> _Phase:
        assert chains is not None
        fresh = unit_noise(seed, np.arange(len(chains[0])), 1, shares.dtype) < 2 * self.restart - 1
        means, minus_g = self._relaxed(
            machine, select(fresh, _spaced(data), chains), 0, self.sweeps
        )
        valleys = minus_g - _log_crowding(means)
        # Chains visit valleys as often as the data does, so even shares would never correct a
        # valley's weight. Shares by that weight alone often fall to one chain, which is noisy.
        shares = (_even(means) + jax.nn.softmax(valleys)) / 2
        beyond = self._beyond(machine, means, shares)
        return _Phase(means, shares, beyond, jax.nn.logsumexp(valleys), means)

    def _relaxed(
        self, machine: _Machine, start: Layers, first: int, sweeps: int
    ) -> tuple[Layers, Array]:
        """The means after damped sweeps of the layers from `first` up, and each chain's -G."""
        orders = range(1, self.free_energy.order + 1)
        powers = [[weights**k for k in orders] for weights in machine.weights]

        def inputs(other: Array, matrices: list[Array]) -> list[Array]:
            return [matmul(_cumulant(other, k), w) for k, w in zip(orders, matrices, strict=True)]

        def moved(m: Array, fields: Array, sides: list[list[Array]]) -> Array:
            slopes = [jnp.ones_like(m), -m, 2 / 3 - 2 * m**2]  # of the weighted cumulants
            local = sum(
                (x for side in sides for x in map(jnp.multiply, slopes, side)), fields[None]
            )
            edge = 1 - epsilon(m.dtype)  # at ±1 the entropy has no derivative
            return jnp.clip((m + jnp.tanh(local)) / 2, -edge, edge)

        def sweep(_: int, carry: tuple[Layers, list]) -> tuple[Layers, list]:
            means, upward = list(carry[0]), []
            for k in range(first, len(means)):
                upward += [inputs(means[k - 1], powers[k - 1])] if k else []
                above = [inputs(means[k + 1], [w.T for w in x]) for x in powers[k : k + 1]]
                means[k] = moved(means[k], machine.fields[k], upward[-1:] + above)
            return tuple(means), upward

        blank = [[jnp.zeros_like(layer) for _ in orders] for layer in start[1:]]
        means, upward = jax.lax.fori_loop(0, sweeps, sweep, (start, blank))
        minus_g = jax.vmap(machine.model.entropy)(jnp.hstack(means[first:]))
        minus_g += sum(map(matmul, means, machine.fields))
        for layer, own in zip(means[1:], upward, strict=True):
            minus_g += sum(_WEIGHTS[k] * (_cumulant(layer, k) * own[k - 1]).sum(1) for k in orders)
        return means, minus_g

    def _beyond(self, machine: _Machine, means: Layers, shares: Array) -> list[Any]:
        def term(k: int, weights: Array, lower: Array, upper: Array) -> Array:
            pairs = matmul(_cumulant(lower, k).T, shares[:, None] * _cumulant(upper, k))
            return k * _WEIGHTS[k] * weights ** (k - 1) * pairs

        orders = range(2, self.free_energy.order + 1)
        matrices = zip(machine.weights, pairwise(means), strict=True)
        return [sum(term(k, weights, *sides) for k in orders) for weights, sides in matrices]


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
        if not is_restricted(model):
            raise ValueError("ContrastiveDivergence is for two layers. Use PersistentMeans().")
        model.units.require("sample", "ContrastiveDivergence")

    def _first_chains(self, model: AbstractModel, batch: Batch) -> Layers | None:
        return super()._first_chains(model, batch) if self.persistent else None

    def _free_phase(
        self, machine: _Machine, data: Layers, shares: Array, seed: Seed, chains: Layers | None
    ) -> _Phase:
        def sweep(carry: tuple[Array, Array], seed: Seed) -> tuple[tuple[Array, Array], None]:
            draw = machine.model.units.heat_bath_update(
                machine.model.fields, machine.model.beta, seed
            )
            visible = machine.on_visible(draw, machine.downward(machine.on_hidden(draw, carry[1])))
            return (visible, machine.upward(visible)), None

        visible = (data if chains is None else chains)[0]
        start = (visible, machine.upward(visible))
        visible, local = jax.lax.scan(sweep, start, derive_seeds(seed, self.sweeps))[0]
        last = (visible, machine.on_hidden(machine.mean_update(), local))
        if chains is None:
            return _Phase(last, shares, [0.0])
        return _Phase(last, _even(last), [0.0], chains=last)


def tap_log_likelihood(model: AbstractModel, rows: Array) -> Array:
    """Of layers of spins, with Z from the valleys that these rows lead to."""
    estimator, shares = PersistentMeans(sweeps=20), jnp.full(len(rows), 1 / len(rows))
    batch = Batch(rows, shares, [draw_seeds(jax.random.key(0))], 0, None)
    score: Any = estimator._step(model, batch, estimator._first_chains(model, batch)).log_likelihood
    return score
