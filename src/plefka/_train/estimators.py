"""Ways to estimate ⟨sᵢ⟩ and ⟨sᵢsⱼ⟩ in the clamped and the free phase."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._fixed_point.implicit import stop_gradient
from .._free_energy.base import AbstractFreeEnergy
from .._free_energy.exact import Exact
from .._free_energy.plefka import TAP
from .._models.binary import AbstractBinaryModel
from .._models.ising import Ising
from .._sample.chains import chains_of
from .._sample.noise import Seed, derive_seeds
from .._sample.schedule import Schedule
from .._sample.sweeps import anneal, random_states
from .._solve.response import covariance
from .._solve.solution import Solution
from .._solve.solve import solve
from .._support.arrays import matmul, without_diagonal
from .._support.checks import check_instance, check_temperature
from .held import Held, solve_held
from .phase import Phase, Statistics
from .two_phases import AbstractTwoPhases


class _AbstractAnnealing(AbstractTwoPhases):
    """Runs a schedule from a random state, and measures at its last temperature."""

    schedule: Schedule = eqx.field(default_factory=lambda: Schedule([4, 2, 1.4, 1], [2, 4, 8, 32]))
    _is_noisy: ClassVar[bool] = False

    def __check_init__(self) -> None:
        check_instance(self.schedule, Schedule, "schedule", "plefka.Schedule([4, 2, 1], sweeps=10)")

    def _kept(self) -> int:
        return self.schedule.sweeps[-1] if self._is_noisy else 1

    def _measure(self, phase: Phase, seed: Seed) -> Statistics:
        temperatures = self.schedule._each_sweep()
        n, patterns = phase.biases.shape
        start = random_states(seed, n, patterns, phase.biases.dtype)
        seeds = derive_seeds(seed, len(temperatures)) if self._is_noisy else None
        states = anneal(
            *phase[:2], start, temperatures, seeds, links=phase.links, keep=self._kept()
        )
        return Statistics(states)

    def _observe(self, model: AbstractBinaryModel, patterns: Array, seed: Seed) -> Held:
        chains, (count, width) = chains_of(stop_gradient(model)), patterns.shape
        free = jnp.broadcast_to(
            chains.model.fields[width:, None], (len(model.fields) - width, count)
        )
        biases = jnp.concatenate([patterns.T * jnp.inf, free])
        temperatures = self.schedule._each_sweep().astype(biases.dtype)

        def sweep(states: Array, setting: tuple[Array, Seed]) -> tuple[Array, Array]:
            def update(local: Array, units: Array) -> Array:
                local /= setting[0]
                return chains.draw(local, units, setting[1]) if self._is_noisy else jnp.tanh(local)

            states = chains.sweep(biases, states, update)
            return states, states

        settings = (temperatures, derive_seeds(seed, len(temperatures)))
        states = jax.lax.scan(sweep, chains.start(biases, seed, count), settings)[1][
            -self._kept() :
        ]
        weights = jax.vmap(model._constrained()._mean_weight)(states)
        return Held(weights.mean(axis=0), states.mean(axis=0).T, jnp.ones(count, bool))


class ProductOfMeans(_AbstractAnnealing):
    """⟨sᵢsⱼ⟩ ≈ mᵢmⱼ: the mean-field rule of Peterson and Anderson (eqs. 3.11 and 3.15).

    The means come from the sweeps of `schedule`, and are not solved to a tolerance. The default
    schedule cools from T = 4 to T = 1 in 46 sweeps.
    """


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

    _needs_ising: ClassVar[bool] = True

    def _measure(self, phase: Phase, seed: Seed) -> Statistics:
        states = super()._measure(phase, seed).states
        beta = 1 / self.schedule.temperatures[-1].astype(states.dtype)
        identity = jnp.eye(len(phase.couplings), dtype=states.dtype)

        def one_pattern(means: Array, biases: Array) -> Array:
            def step(_: int, pairs: Array) -> Array:
                # The bias unit's row of the pair matrix is the means.
                local = matmul(pairs + identity, phase.couplings) + jnp.outer(means, biases)
                image = jnp.tanh(beta * local)
                return pairs / 2 + without_diagonal(image + image.T) / 4

            products = without_diagonal(jnp.outer(means, means))
            return jax.lax.fori_loop(0, sum(self.schedule.sweeps), step, products) - products

        return Statistics(states, jax.vmap(one_pattern, in_axes=1)(states[0], phase.biases))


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

    def _covariance(self, model: Ising, solution: Solution) -> Array:
        return covariance(model, solution)

    def _measure(self, phase: Phase, seed: Seed) -> Statistics:
        def one_pattern(biases: Array) -> tuple[Array, Array, Array]:
            model = Ising(phase.couplings, biases)
            solution = solve(model, self.free_energy, temperature=self.temperature)
            products = jnp.outer(solution.means, solution.means)
            # Near a transition the response diverges, but no correlation can.
            extra = jnp.clip(self._covariance(model, solution), -1 - products, 1 - products)
            solved = solution.converged & jnp.all(jnp.isfinite(extra))
            return jnp.where(solved, solution.means, 0), jnp.where(solved, extra, 0), solved

        means, covariances, solved = jax.vmap(one_pattern, in_axes=1)(phase.biases)
        return Statistics(means.T[None], covariances, solved)

    def _observe(self, model: AbstractBinaryModel, patterns: Array, seed: Seed) -> Held:
        temperature = self.temperature.astype(patterns.dtype)
        held = solve_held(model, patterns, self.free_energy, temperature)
        return held._replace(potential=temperature * held.potential)


class LinearResponse(_AbstractSolved):
    """⟨sᵢsⱼ⟩ ≈ mᵢmⱼ + `covariance`: the rule of Kappen and Rodríguez, at O(n³) a pattern.

    It takes any free energy, `TAP()` by default.
    """

    _needs_ising: ClassVar[bool] = True


class FreeEnergyGradient(_AbstractSolved):
    """⟨sᵢsⱼ⟩ ≈ -∂G/∂Wᵢⱼ: for TAP, the default, mᵢmⱼ + Wᵢⱼvᵢvⱼ/T, which needs no inverse.

    Training then climbs `log_likelihood` under the same free energy.
    """

    def _covariance(self, model: Ising, solution: Solution) -> Array:
        means, beta = solution.means, 1 / self.temperature.astype(model.fields.dtype)
        gradient = jax.grad(lambda scaled: self.free_energy(scaled, means))(model._scaled(beta))
        return -2 * gradient.couplings - jnp.outer(means, means)


class Enumeration(_AbstractSolved):
    """Exact statistics, by summing over the states of the free units, as far as `Exact` can."""

    def __init__(self, *, temperature: ArrayLike = 1.0) -> None:
        self.free_energy, self.temperature = Exact(), _as_temperature(temperature)
