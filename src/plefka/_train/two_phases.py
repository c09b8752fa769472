"""The Boltzmann rule: statistics with inputs and outputs clamped, and with the inputs alone."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._models.model import AbstractModel
from .._support.arrays import inner
from .._support.noise import Seed
from ..operators._directed import Directed
from ..units._base import are_spins
from .held import Observed
from .step import AbstractEstimator, Batch, Step, with_dense


class AbstractTwoPhases(AbstractEstimator):
    """The gradient is that of the gap between the two phases' potentials."""

    _is_random: ClassVar[bool] = True

    @abc.abstractmethod
    def _observe(
        self, model: Any, fixed: Any, patterns: Array, seed: Seed, n_visible: int, links: Any
    ) -> Observed:
        """One phase, with a row of `patterns` for each time that it is run.

        `fixed` is the same model, for what the potential's gradient is to hold constant. Unlike
        `stop_gradient`, that leaves the training itself differentiable.
        """

    def _check_use(self, model: Any, n_inputs: int) -> None:
        if n_inputs and isinstance(model.operator, Directed):
            raise ValueError("A BeliefNetwork takes no inputs. Use solve with a clamp.")

    def _gap(self, model: Any, fixed: Any, batch: Batch) -> tuple[Array, tuple[Array, Array]]:
        """Return the mean over patterns of the free phase's potential minus the clamped one's.

        Beside it are the free phase's means and, for each pattern, whether both phases were solved.
        """
        # Without inputs every pattern has the same free phase, which a solver need find only once.
        once = batch.n_inputs == 0 and not self._is_random
        inputs = batch.patterns[: 1 if once else None, : batch.n_inputs]
        both = model.with_valid_tangents(), fixed.with_valid_tangents()
        awake, asleep = (
            self._observe(*both, held, seed, batch.patterns.shape[1], batch.links)
            for held, seed in zip((batch.patterns, inputs), batch.seeds, strict=True)
        )
        solved = awake.solved & asleep.solved
        gaps = jnp.where(solved, asleep.potential - awake.potential, 0)
        return inner(batch.shares, gaps), (asleep.means, solved)

    def _step(self, model: AbstractModel, batch: Batch, chains: None) -> Step:
        if isinstance(model.operator, Directed):
            return self._clamped_step(model, batch)
        gradient, (means, solved) = eqx.filter_grad(self._gap, has_aux=True)(model, model, batch)
        # The inputs are the same in both phases, which leaves only rounding there.
        learns = np.arange(len(model.fields)) >= batch.n_inputs
        gradient = with_dense(gradient, (learns[:, None] | learns[None]) * 2, model)
        gradient = gradient.with_fields(gradient.fields.at[: batch.n_inputs].set(0))
        outputs = slice(batch.n_inputs, batch.patterns.shape[1])
        completed = _completed(model, outputs, means[:, outputs], batch.patterns[:, outputs])
        errors = None if completed is None else jnp.sum(jnp.where(completed, 0, batch.shares))
        return Step(gradient, errors, jnp.sum(~solved, dtype=jnp.int32))

    def _clamped_step(self, model: AbstractModel, batch: Batch) -> Step:
        """Where Z is 1, there is no free phase."""

        def loss(varied: AbstractModel) -> tuple[Array, Array]:
            width = batch.patterns.shape[1]
            held = self._observe(varied, model, batch.patterns, batch.seeds[0], width, None)
            return -inner(batch.shares, jnp.where(held.solved, held.potential, 0)), held.solved

        (value, solved), gradient = eqx.filter_value_and_grad(loss, has_aux=True)(model)
        skipped, share = jnp.sum(~solved, dtype=jnp.int32), inner(batch.shares, solved)
        return Step(gradient, None, skipped, -value / share)


def _completed(model: AbstractModel, outputs: slice, means: Array, targets: Array) -> Array | None:
    """For each pattern, whether the states nearest to the outputs' means are the targets."""
    if are_spins(model.units):
        return jnp.all(means * targets > 0, axis=1)
    if (table := model.units.state_table(model.fields, model.beta, outputs)) is None:
        return None
    found, wanted = (table.nearest(jnp.moveaxis(x, 0, -1)) for x in (means, targets))
    return jnp.all(found == wanted, axis=0)
