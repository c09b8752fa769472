"""The estimators that measure each phase by solving a free energy for each pattern."""

import functools
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._free_energy.base import AbstractFreeEnergy
from .._free_energy.exact import Exact
from .._free_energy.plefka import TAP
from .._models.model import AbstractModel
from .._support.arrays import with_members
from .._support.checks import check_instance, check_temperature
from ..units._base import are_spins
from .clamping import Measurement, pattern_clamps, solve_clamped
from .step import AbstractEstimator, Batch, Step
from .two_phases import (
    Phase,
    boltzmann_step,
    check_takes_inputs,
    independent_potential,
    potential_gap,
    with_covariances,
)


def _as_temperature(value: ArrayLike) -> Float[Array, ""]:
    check_temperature(value)
    return jnp.asarray(value, float)


class _AbstractSolved(AbstractEstimator):
    """An estimator that solves a free energy. It leaves out a pattern whose solve fails."""

    free_energy: AbstractFreeEnergy = eqx.field(default_factory=TAP)
    temperature: Float[Array, ""] = eqx.field(default=1.0, kw_only=True, converter=_as_temperature)

    def __check_init__(self) -> None:
        check_instance(self.free_energy, AbstractFreeEnergy, "free_energy", "plefka.TAP()")

    def _check_use(self, model: Any, n_inputs: int) -> None:
        check_takes_inputs(model, n_inputs)

    def _prepared(self, model: Any) -> Any:
        return with_members(self, free_energy=self.free_energy._prepared(model))

    def _step(self, model: AbstractModel, batch: Batch, chains: None) -> Step:
        gap = functools.partial(potential_gap, self._measure, is_deterministic=True)
        return boltzmann_step(model, batch, self._measure, gap)

    def _measure(self, model: Any, fixed: Any, phase: Phase) -> Measurement:
        """Measure one phase. By default the potential is T log Z under the free energy."""
        temperature = self.temperature.astype(phase.patterns.dtype)
        found = solve_clamped(model, phase.patterns, self.free_energy, temperature)
        return found._replace(potential=temperature * found.potential)


class FreeEnergyGradient(_AbstractSolved):
    """An estimator for `train` that takes ⟨sᵢsⱼ⟩ to be -∂G/∂Wᵢⱼ, for a free energy G.

    For TAP this is mᵢmⱼ + Wᵢⱼvᵢvⱼ/T, where m are the means and v the variances. It costs one solve
    per pattern and phase, and needs no matrix inverse. The training maximises `log_likelihood`
    under the same free energy. A pattern whose solve fails is left out, and counted in
    `Training.skipped`.

    Attributes:
        free_energy: The approximation to solve. The default is `TAP()`.
        temperature: The temperature at which both phases are measured.
    """


class Enumeration(_AbstractSolved):
    """An estimator for `train` that computes ⟨sᵢsⱼ⟩ exactly, by summing over the unclamped units.

    It uses `Exact`, and has the same limits on the size of the model.

    Args:
        temperature: The temperature at which both phases are measured.
    """

    def __init__(self, *, temperature: ArrayLike = 1.0) -> None:
        self.free_energy, self.temperature = Exact(), _as_temperature(temperature)


class LinearResponse(_AbstractSolved):
    """An estimator for `train` that adds the linear-response `covariance` to mᵢmⱼ to get ⟨sᵢsⱼ⟩.

    This is the learning rule of Kappen and Rodríguez. It costs O(n³) per pattern, and needs scalar
    units with pairwise couplings. A pattern whose solve fails is left out, and counted in
    `Training.skipped`.

    Attributes:
        free_energy: The approximation to solve, which can be any free energy. The default is
            `TAP()`.
        temperature: The temperature at which both phases are measured.
    """

    def _check_use(self, model: Any, n_inputs: int) -> None:
        if model.fields.ndim > 1 or not model.is_pairwise:
            raise ValueError(
                "LinearResponse needs scalar units that are coupled in pairs. For other models, "
                "use plefka.FreeEnergyGradient()."
            )

    def _measure(self, model: Any, fixed: Any, phase: Phase) -> Measurement:
        patterns, width = phase.patterns, phase.patterns.shape[1]
        temperature = self.temperature.astype(patterns.dtype)
        _, means, solved, covariances = solve_clamped(
            fixed, patterns, self.free_energy, temperature, covariances=True
        )
        if covariances is not None:
            solved &= jnp.all(jnp.isfinite(covariances), axis=(1, 2))
        # A failed solve may have left NaN, which would spoil the gradient even with no weight.
        means = jnp.where(solved[:, None], means, pattern_clamps(model, patterns).values)
        potential = independent_potential(model, means, patterns, temperature)
        found = Measurement(potential, means, solved)
        if covariances is None:
            return found
        covariances = jnp.where(solved[:, None, None], covariances, 0)
        if are_spins(model.units):  # the response diverges near a transition, but |⟨sᵢsⱼ⟩| ≤ 1
            products = means[:, width:, None] * means[:, None, width:]
            covariances = jnp.clip(covariances, -1 - products, 1 - products)
        return with_covariances(found, model.as_matrix()[width:, width:], covariances)
