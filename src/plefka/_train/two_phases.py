"""The Boltzmann learning rule, which compares the statistics of two phases.

In the clamped phase the inputs and the outputs are clamped, and in the free phase only the inputs
are. In each phase an estimator computes a potential: a scalar, such as log Z, whose gradient with
respect to the model is the statistics of that phase. The gap is the free potential minus the
clamped one, and its gradient is the learning rule for any parameter of the model.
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
    """The results for each pattern after both phases have been measured."""

    free_means: Float[Array, "rows n *d"]
    solved: Bool[Array, " rows"]  # whether the solves of both phases succeeded


# Both kinds of function take the model twice. The gradient is taken with respect to the first copy.
# The second copy computes whatever that gradient must treat as constant, such as sampled states.
# Unlike `stop_gradient`, this leaves the training as a whole differentiable.
Measure = Callable[[Any, Any, Phase], Measurement]
Gap = Callable[[Any, Any, Batch], tuple[Array, Phases]]


def boltzmann_step(model: AbstractModel, batch: Batch, measure: Measure, gap: Gap) -> Step:
    """Return a training step whose gradient is that of `gap`.

    A normalised model, such as a belief network, has Z = 1 and needs no free phase. For such a
    model, `measure` is called on the clamped phase instead.
    """
    if model.normalised_operator is not None:
        return _clamped_step(model, batch, measure)
    gradient, (means, solved) = eqx.filter_grad(gap, has_aux=True)(model, model, batch)
    # The inputs are the same in both phases, so the gradient of their fields and of the couplings
    # among them is only rounding error, and is set to zero. The factor 2 gives entries (i, j) and
    # (j, i) each the full derivative for that pair.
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
    """Return the free phase's potential minus the clamped phase's, averaged over the patterns."""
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
    """Raise an error if a model whose Z is 1 has inputs, since it is trained with no free phase."""
    if n_inputs and model.normalised_operator is not None:
        raise ValueError(
            f"A {type(model).__name__} takes no inputs. To condition on some of its units, call "
            "solve with a clamp."
        )


def independent_potential(
    model: AbstractModel, means: Array, patterns: Array, temperature: Array
) -> Float[Array, " rows"]:
    """Return a potential for each row of means, whose gradient treats the units as independent."""
    potential = model.mean_log_weights(jnp.moveaxis(means, 0, -1))
    if not jax.tree.leaves(model.units):  # at fixed means, the entropy then has no gradient
        return potential
    beta, hint = model.beta / temperature, Hint(pattern_clamps(model, patterns).mask[0])
    entropies = jax.vmap(lambda m: model.units.entropy_of(m, beta, hint))(means)
    return potential + temperature * entropies


def with_covariances(found: Measurement, couplings: Array, covariances: Array) -> Measurement:
    """Add a term to the potential, so that its gradient includes the free units' covariances."""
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
