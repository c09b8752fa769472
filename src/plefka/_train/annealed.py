"""The estimators that measure each phase by running a schedule of sweeps from a random state."""

import abc
import functools
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._models.model import AbstractModel
from .._sample.chains import Chains, is_dense_ising
from .._sample.schedule import Schedule, each_sweep
from .._support.arrays import inner, without_diagonal
from .._support.batch_last import batch_last
from .._support.checks import check_instance
from .._support.noise import Seed, derive_seeds
from ..units._clamp import Clamp
from .clamping import Measurement, free_network, pattern_clamps
from .dense_spins import DenseAnnealing, pair_covariances
from .step import AbstractEstimator, Batch, Step
from .two_phases import (
    Phase,
    Phases,
    boltzmann_step,
    check_takes_inputs,
    independent_potential,
    potential_gap,
    with_covariances,
)


def _default_schedule() -> Schedule:
    return Schedule([4, 2, 1.4, 1], [2, 4, 8, 32])


def _as_schedule(value: Schedule) -> Schedule:
    check_instance(value, Schedule, "schedule", "plefka.Schedule([4, 2, 1], sweeps=10)")
    return value


class _AbstractAnnealed(AbstractEstimator):
    """An estimator that averages sᵢsⱼ over the last sweeps of an annealing schedule."""

    schedule: Schedule = eqx.field(default_factory=_default_schedule, converter=_as_schedule)
    _is_noisy: eqx.AbstractClassVar[bool]  # whether sweeps draw states, or set units to their means

    @abc.abstractmethod
    def _measure(self, model: Any, fixed: Any, phase: Phase) -> Measurement:
        """Measure one phase. `fixed` is a copy of the model through which no gradient is taken."""

    def _check_use(self, model: Any, n_inputs: int) -> None:
        check_takes_inputs(model, n_inputs)
        model.units.require("sample", type(self).__name__)

    def _step(self, model: AbstractModel, batch: Batch, chains: None) -> Step:
        general = functools.partial(potential_gap, self._measure)
        gap: Any = self._dense_gap if is_dense_ising(model) else general
        return boltzmann_step(model, batch, self._measure, gap)

    @property
    def _n_measured(self) -> int:
        """The number of sweeps at the end of the schedule that are measured."""
        return self.schedule.sweeps[-1] if self._is_noisy else 1

    def _temperatures(self, like: Array) -> Float[Array, " sweeps"]:
        return each_sweep(self.schedule).astype(like.dtype)

    def _dense_gap(self, model: Any, fixed: Any, batch: Batch) -> tuple[Array, Phases]:
        """Return a gap with the same gradient as `potential_gap`, for spins on a stored matrix.

        The statistics of such spins have a closed form. A `vmap` batch can therefore stay on the
        last axis from the sweeps to the sums, which is several times faster for small networks.
        """
        fixed, columns = fixed.with_valid_tangents(), batch.patterns.T
        annealing = DenseAnnealing(len(columns), batch.mask, self._is_noisy, self._n_measured)
        pairs, singles, means = batch_last(
            functools.partial(annealing.statistics, n_inputs=batch.n_inputs),
            fixed.as_matrix(),
            fixed.fields,
            columns,
            batch.weights,
            self._temperatures(columns),
            batch.seeds,
        )
        # The pairs are symmetric already, so this gradient does not need `with_valid_tangents`.
        gap = inner(model.as_matrix(), without_diagonal(pairs)) / 2
        gap += inner(model.finite_fields, singles)
        return gap, Phases(means.T, jnp.ones(len(batch.patterns), bool))

    def _states(self, model: AbstractModel, phase: Phase) -> Float[Array, "sweeps n *d patterns"]:
        """Run the schedule, and return the states after each sweep that is measured."""
        patterns, temperatures = phase.patterns, self._temperatures(phase.patterns)
        if patterns.shape[1] == len(model.fields):
            return jnp.moveaxis(patterns, 0, -1)[None]
        if is_dense_ising(model):
            dense = DenseAnnealing(phase.n_visible, phase.mask, self._is_noisy, self._n_measured)
            matrix = model.as_matrix()
            return dense.states(matrix, model.fields, patterns.T, temperatures, phase.seed)
        ruled_out = model.units.clamp_from_fields(model.fields).for_columns()
        mask, values = (jnp.moveaxis(x, 0, -1) for x in pattern_clamps(model, patterns))
        ready = model.replace(
            operator=model.operator.for_sweeps(model.fields), fields=model.finite_fields
        )
        chains = Chains(ready, Clamp(mask | ruled_out.mask, values))

        def sweep(states: Array, setting: tuple[Array, Seed]) -> tuple[Array, Array]:
            beta, seed = 1 / setting[0], setting[1]
            if self._is_noisy:
                update = chains.heat_bath(seed, beta)
            else:
                update = model.units.mean_update(model.fields, beta)
            states = chains.sweep(states, update, beta)
            return states, states

        settings = temperatures, derive_seeds(phase.seed, len(temperatures))
        start = chains.start(phase.seed, len(patterns))
        return jax.lax.scan(sweep, start, settings)[1][-self._n_measured :]


class ProductOfMeans(_AbstractAnnealed):
    """An estimator for `train` that approximates ⟨sᵢsⱼ⟩ by the product of the means, mᵢmⱼ.

    This is the mean-field learning rule of Peterson and Anderson (eqs. 3.11 and 3.15). The means
    come from a fixed number of sweeps, and are not solved to a tolerance. For a `BeliefNetwork`,
    both the sweeps and the training maximise the lower bound of `Weiss`, which holds at any means.

    Attributes:
        schedule: The temperatures and numbers of sweeps to run in each phase, from a random state.
            The default cools from T = 4 to T = 1 in 46 sweeps.
    """

    _is_noisy: ClassVar[bool] = False

    def _measure(self, model: Any, fixed: Any, phase: Phase) -> Measurement:
        patterns, temperatures = phase.patterns, self._temperatures(phase.patterns)
        if (operator := model.normalised_operator) is not None:
            each = jax.vmap(operator.annealed_bound, (None, 0, None))
            clamps = pattern_clamps(model, patterns)
            potential, means = each(fixed.normalised_operator, clamps, temperatures)
        else:
            means = jnp.moveaxis(self._states(fixed, phase)[-1], -1, 0)
            potential = independent_potential(model, means, patterns, temperatures[-1])
        return Measurement(potential, means, jnp.ones(len(patterns), bool))


class HeatBath(_AbstractAnnealed):
    """An estimator for `train` that measures ⟨sᵢsⱼ⟩ by Gibbs sampling.

    This is the stochastic Boltzmann machine. It averages over all sweeps at the last temperature of
    the schedule. It cannot train a `BeliefNetwork`.

    Attributes:
        schedule: The temperatures and numbers of sweeps to run in each phase, from a random state.
            The default cools from T = 4 in 14 sweeps, and then measures 32 sweeps at T = 1.
    """

    _is_noisy: ClassVar[bool] = True

    def _check_use(self, model: Any, n_inputs: int) -> None:
        super()._check_use(model, n_inputs)
        if model.normalised_operator is not None:  # training it needs the clamped log Z
            raise ValueError(
                f"A {type(model).__name__} needs ProductOfMeans, FreeEnergyGradient or "
                "Enumeration as its estimator. HeatBath cannot train it."
            )

    def _measure(self, model: Any, fixed: Any, phase: Phase) -> Measurement:
        states, temperature = self._states(fixed, phase), self._temperatures(phase.patterns)[-1]
        base = jax.vmap(model.units.base_log_weights, (0, None))(states, 1 / temperature)
        log_weights = jax.vmap(model.mean_log_weights)(states) + temperature * base.sum(axis=1)
        means = jnp.moveaxis(states.mean(axis=0), -1, 0)
        return Measurement(log_weights.mean(axis=0), means, jnp.ones(len(means), bool))


class PairEquations(AbstractEstimator):
    """An estimator for `train` that finds ⟨sᵢsⱼ⟩ from eq. 3.14 of Peterson and Anderson.

    The means are computed as in `ProductOfMeans`. The equations for the pairs are then iterated at
    the last temperature of the schedule, with one damped step for each sweep in the schedule. Each
    step costs O(n³) per pattern. The equations are inexact in strong fields, even without
    couplings. The model must be spins with dense couplings.

    Attributes:
        schedule: The temperatures and numbers of sweeps to run in each phase, from a random state.
            The default cools from T = 4 to T = 1 in 46 sweeps.
    """

    schedule: Schedule = eqx.field(default_factory=_default_schedule, converter=_as_schedule)

    def _check_use(self, model: Any, n_inputs: int) -> None:
        if not is_dense_ising(model):
            raise ValueError(
                "PairEquations needs an Ising model, or spins on a Dense operator. For other "
                "models, use plefka.FreeEnergyGradient()."
            )

    def _step(self, model: AbstractModel, batch: Batch, chains: None) -> Step:
        gap = functools.partial(potential_gap, self._measure)
        return boltzmann_step(model, batch, self._measure, gap)

    def _measure(self, model: Any, fixed: Any, phase: Phase) -> Measurement:
        found, columns = (
            ProductOfMeans(self.schedule)._measure(model, fixed, phase),
            phase.patterns.T,
        )
        if (width := len(columns)) == len(model.fields):
            return found
        network = free_network(fixed.as_matrix(), fixed.fields, columns, width)
        beta = 1 / self.schedule.temperatures[-1].astype(columns.dtype)
        solve_pairs = functools.partial(pair_covariances, steps=sum(self.schedule.sweeps))
        covariances = batch_last(solve_pairs, *network, found.means[:, width:].T, beta)
        couplings = model.as_matrix()[width:, width:]
        return with_covariances(found, couplings, jnp.moveaxis(covariances, -1, 0))
