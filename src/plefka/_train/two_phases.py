"""The Boltzmann rule: statistics with inputs and outputs clamped, and with the inputs alone."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._models.binary import AbstractBinaryModel
from .._models.ising import Ising
from .._sample.noise import Seed
from .._support.arrays import inner, unchecked
from .held import Held
from .phase import Phase, Statistics, all_units, averages, clamped
from .step import AbstractEstimator, Batch, Step


class AbstractTwoPhases(AbstractEstimator):
    """Measures both phases in the same way: by products for an `Ising`, or else by autodiff."""

    _is_random: ClassVar[bool] = True
    _needs_ising: ClassVar[bool] = False

    @abc.abstractmethod
    def _measure(self, phase: Phase, seed: Seed) -> Statistics:
        """The statistics of an `Ising` model's free units, for each pattern."""

    @abc.abstractmethod
    def _observe(self, model: AbstractBinaryModel, patterns: Array, seed: Seed) -> Held:
        """The same for any family, with a row of `patterns` for each."""

    def _check_use(self, model: Any, n_inputs: int) -> None:
        if self._needs_ising and not isinstance(model, Ising):
            raise ValueError(
                f"{type(self).__name__} needs an Ising model, and this is a "
                f"{type(model).__name__}. Use plefka.FreeEnergyGradient()."
            )

    def _means(self, model: Any, inputs: Array, n_visible: int, seed: Seed) -> tuple[Array, Array]:
        """The outputs' means for each row of `inputs`, and whether they were found."""
        outputs = slice(inputs.shape[1], n_visible)
        if not isinstance(model, Ising):
            found = self._observe(model, inputs, seed)
            return found.means[:, outputs], found.solved
        statistics = self._measure(clamped(model, inputs.T, n_visible, None), seed)
        means = all_units(statistics.states, inputs.T, n_visible)[:, outputs].mean(axis=0)
        return means.T, jnp.broadcast_to(statistics.solved, len(inputs))

    def _step(self, model: Any, batch: Batch, chains: None) -> Step:
        # Without inputs every pattern has the same free phase, which a solver need find only once.
        once = batch.n_inputs == 0 and not self._is_random
        inputs = batch.patterns[: 1 if once else None, : batch.n_inputs]
        find = self._by_products if isinstance(model, Ising) else self._by_autodiff
        gradient, outputs, solved = find(model, batch, inputs)
        completed = jnp.all(outputs * batch.patterns.T[batch.n_inputs :] > 0, axis=0)
        errors = jnp.sum(jnp.where(completed, 0, batch.shares))
        return Step(gradient, errors, jnp.sum(~solved, dtype=jnp.int32))

    def _by_products(self, model: Ising, batch: Batch, inputs: Array) -> tuple[Ising, Array, Array]:
        patterns, inputs = batch.patterns.T, inputs.T
        n_inputs, n_visible = len(inputs), len(patterns)

        def measure(held: Array, seed: Seed) -> Statistics:
            phase = clamped(model, held, n_visible, batch.links)
            return (
                self._measure(phase, seed) if len(phase.biases) else Statistics(phase.biases[None])
            )

        awake, asleep = map(measure, (patterns, inputs), batch.seeds)
        solved = jnp.broadcast_to(jnp.asarray(awake.solved) & asleep.solved, batch.shares.shape)
        kept = jnp.where(solved, batch.shares, 0)
        pooled = kept if inputs.shape[1] == len(kept) else kept.sum()[None]
        rows = averages(asleep, inputs, n_inputs, n_visible, pooled)
        rows -= averages(awake, patterns, n_inputs, n_visible, kept)
        rows = jnp.pad(rows, [(n_inputs, 0), (0, 0)])  # inputs are the same in both phases
        lower = jnp.tril(rows[:, :-1], -1)
        gradient = unchecked(Ising, lower + lower.T, rows[:, -1], jnp.zeros_like(model.offset))
        outputs = all_units(asleep.states, inputs, n_visible)[:, n_inputs:n_visible].sum(axis=0)
        return gradient, outputs, solved

    def _by_autodiff(self, model: Any, batch: Batch, inputs: Array) -> tuple[Any, Array, Array]:
        def gap(model: Any) -> tuple[Array, tuple[Array, Array]]:
            awake = self._observe(model, batch.patterns, batch.seeds[0])
            asleep = self._observe(model, inputs, batch.seeds[1])
            solved = awake.solved & asleep.solved
            gaps = jnp.where(solved, asleep.potential - awake.potential, 0)
            outputs = asleep.means[:, batch.n_inputs : batch.patterns.shape[1]]
            return inner(batch.shares, gaps), (outputs.T, solved)

        gradient, (outputs, solved) = eqx.filter_grad(gap, has_aux=True)(model)
        return gradient._with_couplings(model._entries_a_pair * gradient.couplings), outputs, solved
