"""The Boltzmann rule, which compares the statistics of two phases.

In the clamped phase the inputs and the outputs are clamped, and in the free phase only the inputs.
An estimator measures a potential in each phase, whose gradient by the model is that phase's
statistics. The gradient of the gap between the two potentials is then the rule, for any parameters.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._models.model import AbstractModel
from .._support.arrays import inner
from .._support.noise import Seed
from ..units._base import Hint, are_spins
from .clamping import Measurement, pattern_clamps
from .step import Batch, Step, scale_matrix


class Phase(NamedTuple):
    """One phase to measure, once for each row of `patterns`."""

    patterns: Float[Array, "rows clamped *d"]
    seed: Seed
    n_visible: int  # the number of inputs and outputs, whether or not the outputs are clamped
    mask: np.ndarray | None = None  # which couplings can be non-zero, if that is known


class Phases(NamedTuple):
    """What is known about each pattern once both phases are measured."""

    free_means: Float[Array, "rows n *d"]
    solved: Bool[Array, " rows"]  # in both phases


# Both kinds of function take the model twice. The gradient is by the first, and the second is for
# whatever that gradient must treat as constant, such as sampled states. Unlike `stop_gradient`,
# this leaves the training as a whole differentiable.
Measure = Callable[[Any, Any, Phase], Measurement]
Gap = Callable[[Any, Any, Batch], tuple[Array, Phases]]


def boltzmann_step(model: AbstractModel, batch: Batch, measure: Measure, gap: Gap) -> Step:
    """Return the gradient of `gap`. If the model's Z is 1, only `measure` the clamped phase."""
    if model.normalised_operator is not None:
        return _clamped_step(model, batch, measure)
    gradient, (means, solved) = eqx.filter_grad(gap, has_aux=True)(model, model, batch)
    # The inputs are the same in both phases, so their own parameters would get only rounding. The
    # factor 2 gives both entries of a pair the pair's whole derivative.
    learns = np.arange(len(model.fields)) >= batch.n_inputs
    gradient = scale_matrix(gradient, (learns[:, None] | learns[None]) * 2, model)
    gradient = gradient.with_fields(gradient.fields.at[: batch.n_inputs].set(0))
    outputs = slice(batch.n_inputs, batch.patterns.shape[1])
    correct = _are_correct(model, outputs, means[:, outputs], batch.patterns[:, outputs])
    errors = None if correct is None else jnp.sum(jnp.where(correct, 0, batch.weights))
    return Step(gradient, errors, skipped=jnp.sum(~solved, dtype=jnp.int32))


def potential_gap(
    measure: Measure, model: Any, fixed: Any, batch: Batch, *, is_deterministic: bool = False
) -> tuple[Array, Phases]:
    """Return the mean over the patterns of the free phase's potential minus the clamped one's."""
    # Without inputs every pattern has the same free phase, which a solver need find only once.
    n_free_runs = 1 if is_deterministic and batch.n_inputs == 0 else len(batch.patterns)
    inputs = batch.patterns[:n_free_runs, : batch.n_inputs]
    model, fixed = model.with_valid_tangents(), fixed.with_valid_tangents()
    clamped, free = (
        measure(model, fixed, Phase(patterns, seed, batch.patterns.shape[1], batch.mask))
        for patterns, seed in zip((batch.patterns, inputs), batch.seeds, strict=True)
    )
    solved = clamped.solved & free.solved
    gaps = jnp.where(solved, free.potential - clamped.potential, 0)
    return inner(batch.weights, gaps), Phases(free.means, solved)


def check_takes_inputs(model: AbstractModel, n_inputs: int) -> None:
    """Refuse inputs for a model whose Z is 1, since it is trained with no free phase."""
    if n_inputs and model.normalised_operator is not None:
        raise ValueError(f"A {type(model).__name__} takes no inputs. Use solve with a clamp.")


def independent_potential(
    model: AbstractModel, means: Array, patterns: Array, temperature: Array
) -> Float[Array, " rows"]:
    """Return for each row of means a potential that gives the statistics of independent units."""
    potential = model.mean_log_weights(jnp.moveaxis(means, 0, -1))
    if not jax.tree.leaves(model.units):  # at fixed means, the entropy then has no gradient
        return potential
    beta, hint = model.beta / temperature, Hint(pattern_clamps(model, patterns).mask[0])
    entropies = jax.vmap(lambda m: model.units.entropy_of(m, beta, hint))(means)
    return potential + temperature * entropies


def with_covariances(found: Measurement, couplings: Array, covariances: Array) -> Measurement:
    """Add the free units' covariances to the ⟨sᵢsⱼ⟩ that a potential gives for their couplings."""
    pairs = jnp.sum(couplings[None] * covariances, axis=(1, 2))
    return found._replace(potential=found.potential + pairs / 2)


def _clamped_step(model: AbstractModel, batch: Batch, measure: Measure) -> Step:
    """Return the step of a model whose Z is 1, where the clamped log Z is the log-likelihood."""
    phase = Phase(batch.patterns, batch.seeds[0], batch.patterns.shape[1])

    def loss(varied: AbstractModel) -> tuple[Array, Array]:
        found = measure(varied, model, phase)
        return -inner(batch.weights, jnp.where(found.solved, found.potential, 0)), found.solved

    (value, solved), gradient = eqx.filter_value_and_grad(loss, has_aux=True)(model)
    skipped, solved_weight = jnp.sum(~solved, dtype=jnp.int32), inner(batch.weights, solved)
    return Step(gradient, skipped=skipped, log_likelihood=-value / solved_weight)


def _are_correct(model: AbstractModel, outputs: slice, means: Array, targets: Array) -> Any:
    """Return for each pattern whether the states nearest to the outputs' means are the targets.

    The result is None if the outputs have no list of states.
    """
    if are_spins(model.units):  # this is faster, and counts a mean of zero as wrong for both signs
        return jnp.all(means * targets > 0, axis=1)
    if (table := model.units.state_table(model.fields, model.beta, outputs)) is None:
        return None
    found, wanted = (table.nearest(jnp.moveaxis(x, 0, -1)) for x in (means, targets))
    return jnp.all(found == wanted, axis=0)
