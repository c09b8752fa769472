"""Ways to estimate ⟨sᵢ⟩ and ⟨sᵢsⱼ⟩ in the clamped and the free phase."""

import functools
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import entr
from jaxtyping import Array, ArrayLike, Float

from .._free_energy.base import AbstractFreeEnergy
from .._free_energy.exact import Exact
from .._free_energy.plefka import TAP
from .._models.model import AbstractModel
from .._sample.chains import Chains, is_dense_ising
from .._sample.schedule import Schedule, each_sweep
from .._support.arrays import inner, with_members, without_diagonal
from .._support.batch_last import batch_last
from .._support.checks import check_instance, check_temperature
from .._support.noise import Seed, derive_seeds
from ..operators._directed import Directed
from ..units._base import Hint, are_spins
from ..units._clamp import Clamp
from .held import Observed, clamps, solve_held
from .phase import Annealing, clamped, pair_covariances
from .step import Batch
from .two_phases import AbstractTwoPhases


def _independent(model: AbstractModel, means: Array, patterns: Array, temperature: Array) -> Array:
    """For each row of means, a potential whose gradient is the statistics of independent units."""
    potential = model.mean_log_weights(jnp.moveaxis(means, 0, -1))
    if not jax.tree.leaves(model.units):
        return potential
    beta, hint = model.beta / temperature, Hint(clamps(model, patterns).mask[0])
    entropies = jax.vmap(lambda m: model.units.entropy_of(m, beta, hint))(means)
    return potential + temperature * entropies


def _with_pairs(held: Observed, couplings: Array, covariances: Array) -> Observed:
    """With these covariances added to the products of the free units' means."""
    pairs = jnp.sum(couplings[None] * covariances, axis=(1, 2))
    return held._replace(potential=held.potential + pairs / 2)


class _AbstractAnnealing(AbstractTwoPhases):
    """Runs a schedule from a random state, and measures at its last temperature."""

    schedule: Schedule = eqx.field(default_factory=lambda: Schedule([4, 2, 1.4, 1], [2, 4, 8, 32]))
    _is_noisy: ClassVar[bool] = False

    def __check_init__(self) -> None:
        check_instance(self.schedule, Schedule, "schedule", "plefka.Schedule([4, 2, 1], sweeps=10)")

    def _kept(self) -> int:
        return self.schedule.sweeps[-1] if self._is_noisy else 1

    def _check_use(self, model: Any, n_inputs: int) -> None:
        super()._check_use(model, n_inputs)
        model.units.require("sample", type(self).__name__)
        if isinstance(model.operator, Directed) and self._is_noisy:
            raise ValueError(
                "A BeliefNetwork needs ProductOfMeans, FreeEnergyGradient or Enumeration. Pass one."
            )

    def _gap(self, model: Any, fixed: Any, batch: Batch) -> tuple[Array, tuple[Array, Array]]:
        frozen = fixed.with_valid_tangents()
        if not is_dense_ising(model):
            return super()._gap(model, fixed, batch)
        # The statistics have a closed form, so a batch keeps one layout from sweeps to sums.
        patterns = batch.patterns.T
        annealing = Annealing(len(patterns), batch.links, self._is_noisy, self._kept())
        pairs, singles, means = batch_last(
            functools.partial(annealing.statistics, n_inputs=batch.n_inputs),
            frozen.as_matrix(),
            frozen.fields,
            patterns,
            batch.shares,
            each_sweep(self.schedule).astype(patterns.dtype),
            batch.seeds,
        )
        # The pairs are symmetric already, so their gradient needs no `constrained` model.
        gap = inner(model.as_matrix(), without_diagonal(pairs)) / 2
        gap += inner(model.finite_fields, singles)
        return gap, (means.T, jnp.ones(len(batch.patterns), bool))

    def _observe(
        self, model: Any, fixed: Any, patterns: Array, seed: Seed, n_visible: int, links: Any
    ) -> Observed:
        solved = jnp.ones(len(patterns), bool)
        frozen, temperatures = fixed, each_sweep(self.schedule).astype(patterns.dtype)
        if patterns.shape[1] == len(model.fields):
            states = jnp.moveaxis(patterns, 0, -1)[None]
        elif is_dense_ising(model):
            annealing = Annealing(n_visible, links, self._is_noisy, self._kept())
            arrays = (frozen.as_matrix(), frozen.fields, patterns.T, temperatures, seed)
            states = annealing.states(*arrays)
        else:
            seeds = derive_seeds(seed, len(temperatures))
            states = self._sweeps(frozen, patterns, seed, (temperatures, seeds))
        means = jnp.moveaxis(states.mean(axis=0), -1, 0)
        if not self._is_noisy:
            return Observed(_independent(model, means, patterns, temperatures[-1]), means, solved)
        base = jax.vmap(model.units.base_log_weights, (0, None))(states, 1 / temperatures[-1])
        own = temperatures[-1] * base.sum(axis=1)
        return Observed(
            jnp.mean(jax.vmap(model.mean_log_weights)(states) + own, axis=0), means, solved
        )

    def _sweeps(self, model: AbstractModel, patterns: Array, seed: Seed, settings: tuple) -> Array:
        """The states after each of the sweeps that are kept."""
        pinned = model.units.clamp_from_fields(model.fields).for_columns()
        mask, values = (jnp.moveaxis(x, 0, -1) for x in clamps(model, patterns))
        ready = model.replace(
            operator=model.operator.for_sweeps(model.fields), fields=model.finite_fields
        )
        chains = Chains(ready, Clamp(mask | pinned.mask, values))

        def sweep(states: Array, setting: tuple[Array, Seed]) -> tuple[Array, Array]:
            beta, units = 1 / setting[0], model.units
            if self._is_noisy:
                update = chains.heat_bath(setting[1], beta)
            else:
                update = units.mean_update(model.fields, beta)
            return (chains.sweep(states, update, beta),) * 2

        start = chains.start(seed, len(patterns))
        return jax.lax.scan(sweep, start, settings)[1][-self._kept() :]


class ProductOfMeans(_AbstractAnnealing):
    """⟨sᵢsⱼ⟩ ≈ mᵢmⱼ: the mean-field rule of Peterson and Anderson (eqs. 3.11 and 3.15).

    The means come from the sweeps of `schedule`, and are not solved to a tolerance. The default
    schedule cools from T = 4 to T = 1 in 46 sweeps. For a `BeliefNetwork`, the sweeps and the
    training both climb the lower bound of `Weiss`, which holds at any means.
    """

    def _observe(
        self, model: Any, fixed: Any, patterns: Array, seed: Seed, n_visible: int, links: Any
    ) -> Observed:
        live, frozen = model.operator, fixed.operator
        if not (isinstance(live, Directed) and isinstance(frozen, Directed)):
            return super()._observe(model, fixed, patterns, seed, n_visible, links)
        temperatures = each_sweep(self.schedule).astype(patterns.dtype)

        def sweep(carry: tuple[Array, list[Array]], temperature: Array) -> tuple[Any, None]:
            return jax.vmap(frozen.mean_field_sweep, (0, None))(carry[0], 1 / temperature), None

        held = clamps(model, patterns)
        start = held.impose(jnp.full_like(held.values, 0.5))
        blank = [start[:, part] for part in frozen.slices[1:]]  # the first sweep replaces these
        means, xis = jax.lax.scan(sweep, (start, blank), temperatures)[0]
        entropy = jnp.sum(entr(means) + entr(1 - means), axis=1)
        bound = jax.vmap(live.bound)(means, xis) + temperatures[-1] * entropy
        return Observed(bound, means, jnp.ones(len(patterns), bool))


class HeatBath(_AbstractAnnealing):
    """The stochastic machine: averages over the sweeps at the last temperature of `schedule`.

    The default schedule cools from T = 4 in 14 sweeps, and measures 32 at T = 1.
    """

    _is_noisy: ClassVar[bool] = True


class PairEquations(_AbstractAnnealing):
    """⟨sᵢsⱼ⟩ from eq. 3.14 of Peterson and Anderson, at O(n³) a sweep and pattern.

    The means come from `schedule`, as for `ProductOfMeans`. The pairs then take as many damped
    steps at its last temperature. Strong biases make the equations inexact even without couplings.
    """

    def _check_use(self, model: Any, n_inputs: int) -> None:
        if not is_dense_ising(model):
            raise ValueError(
                "PairEquations needs an Ising model, or spins on a Dense operator. Use "
                "plefka.FreeEnergyGradient()."
            )

    _gap = AbstractTwoPhases._gap  # its pairs are not products of states

    def _observe(
        self, model: Any, fixed: Any, patterns: Array, seed: Seed, n_visible: int, links: Any
    ) -> Observed:
        held = super()._observe(model, fixed, patterns, seed, n_visible, links)
        if (width := patterns.shape[1]) == len(model.fields):
            return held
        live, phase = (clamped(x.as_matrix(), x.fields, patterns.T, width) for x in (model, fixed))
        beta = 1 / self.schedule.temperatures[-1].astype(patterns.dtype)
        solve_pairs = functools.partial(pair_covariances, steps=sum(self.schedule.sweeps))
        covariances = batch_last(solve_pairs, *phase, held.means[:, width:].T, beta)
        return _with_pairs(held, live.couplings, jnp.moveaxis(covariances, -1, 0))


def _as_temperature(value: ArrayLike) -> Float[Array, ""]:
    check_temperature(value)
    return jnp.asarray(value, float)


class _AbstractSolved(AbstractTwoPhases):
    """Solves a free energy for each pattern. A pattern that does not converge is left out."""

    free_energy: AbstractFreeEnergy = eqx.field(default_factory=TAP)
    temperature: Float[Array, ""] = eqx.field(default=1.0, kw_only=True, converter=_as_temperature)
    _is_random: ClassVar[bool] = False

    def __check_init__(self) -> None:
        check_instance(self.free_energy, AbstractFreeEnergy, "free_energy", "plefka.TAP()")

    def _prepared(self, model: Any) -> Any:
        return with_members(self, free_energy=self.free_energy._prepared(model))

    def _observe(
        self, model: Any, fixed: Any, patterns: Array, seed: Seed, n_visible: int, links: Any
    ) -> Observed:
        temperature = self.temperature.astype(patterns.dtype)
        held = solve_held(model, patterns, self.free_energy, temperature)
        return held._replace(potential=temperature * held.potential)


class LinearResponse(_AbstractSolved):
    """⟨sᵢsⱼ⟩ ≈ mᵢmⱼ + `covariance`: the rule of Kappen and Rodríguez, at O(n³) a pattern.

    It takes any free energy, `TAP()` by default.
    """

    def _check_use(self, model: Any, n_inputs: int) -> None:
        if model.fields.ndim > 1 or not model.is_pairwise:
            raise ValueError(
                "LinearResponse needs scalar units that are coupled in pairs. Use "
                "plefka.FreeEnergyGradient()."
            )

    def _observe(
        self, model: Any, fixed: Any, patterns: Array, seed: Seed, n_visible: int, links: Any
    ) -> Observed:
        width = patterns.shape[1]
        temperature = self.temperature.astype(patterns.dtype)
        frozen = (fixed, patterns, self.free_energy, temperature)
        _, means, solved, extra = solve_held(*frozen, covariances=True)
        if extra is not None:
            solved &= jnp.all(jnp.isfinite(extra), axis=(1, 2))
            if are_spins(
                model.units
            ):  # near a transition the response diverges, but no product can
                products = means[:, width:, None] * means[:, None, width:]
                extra = jnp.clip(extra, -1 - products, 1 - products)
        means = jnp.where(solved[:, None], means, clamps(model, patterns).values)
        held = Observed(_independent(model, means, patterns, temperature), means, solved)
        if extra is None:
            return held
        extra = jnp.where(solved[:, None, None], extra, 0)
        return _with_pairs(held, model.as_matrix()[width:, width:], extra)


class FreeEnergyGradient(_AbstractSolved):
    """⟨sᵢsⱼ⟩ ≈ -∂G/∂Wᵢⱼ: for TAP, the default, mᵢmⱼ + Wᵢⱼvᵢvⱼ/T, which needs no inverse.

    Training then climbs `log_likelihood` under the same free energy.
    """


class Enumeration(_AbstractSolved):
    """Exact statistics, by summing over the states of the free units, as far as `Exact` can."""

    def __init__(self, *, temperature: ArrayLike = 1.0) -> None:
        self.free_energy, self.temperature = Exact(), _as_temperature(temperature)
