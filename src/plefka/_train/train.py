"""The Boltzmann learning rule."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from .._arrays import concrete, unchecked
from .._checks import as_mask, as_weights, check_count, check_instance, check_key
from .._models.ising import Ising
from .._sample.noise import Seed, draw_seeds
from .estimators import AbstractEstimator, ProductOfMeans
from .patterns import as_patterns, check_inputs
from .phase import Phase, Statistics, all_units, averages, clamped


class Training(eqx.Module):
    """The result of `train`.

    Attributes:
        model: The trained model.
        errors: For each step, the share of its patterns in which the mean of some output, in the
            free phase and before the update, lacked the target's sign.
        skipped: For each step, how many patterns were left out because a solve failed.
        optimizer_state: To pass back to `train`, with a new key, to go on.
    """

    model: Ising
    errors: Float[Array, " steps"]
    skipped: Int[Array, " steps"]
    optimizer_state: PyTree = eqx.field(repr=False)


def train(
    model: Ising,
    data: ArrayLike,
    optimizer: Any,
    *,
    key: PRNGKeyArray,
    steps: int = 500,
    n_inputs: int = 0,
    estimator: AbstractEstimator | None = None,
    mask: ArrayLike | None = None,
    batch_size: int | None = None,
    weights: ArrayLike | None = None,
    optimizer_state: PyTree = None,
) -> Training:
    """Train a Boltzmann machine, whose units are its inputs, then its outputs, then hidden ones.

    Each step measures ⟨sᵢsⱼ⟩ with inputs and outputs clamped, and with the inputs alone, and hands
    the optimiser minus the mean difference. `optax.sgd(η)` is thus eq. 2.9 of Peterson and
    Anderson, with no ½ and no 1/T. It is one `lax.scan`: `vmap` it over keys, models, learning
    rates or schedules.

    Args:
        model: The starting point. Hidden units need non-zero couplings to tell them apart.
        data: ±1 patterns, of shape `(rows, inputs + outputs)`.
        optimizer: Any optax optimiser that needs only gradients and parameters.
        key: For minibatches, starting states and the heat bath.
        steps: The number of updates.
        n_inputs: With 0, the machine learns the joint distribution of the columns.
        estimator: How the phases are measured; `ProductOfMeans()` by default.
        mask: Symmetric booleans of shape `(n, n)`, true where units are connected. Other couplings
            are set to zero. A concrete mask lets unconnected units be updated at once.
        batch_size: Rows drawn, with replacement, for each step. By default all rows are used.
        weights: How much each row counts, or with `batch_size` how often it is drawn.
        optimizer_state: From an earlier `Training`.
    """
    import optax

    patterns = as_patterns(data, model)
    (count, n_visible), dtype = patterns.shape, patterns.dtype
    n_inputs, steps = check_inputs(n_inputs, n_visible), check_count(steps, "steps")
    estimator = ProductOfMeans() if estimator is None else estimator
    check_instance(estimator, AbstractEstimator, "estimator", "plefka.ProductOfMeans()")
    check_instance(optimizer, optax.GradientTransformation, "optimizer", "optax.sgd(0.1)")
    check_key(key)
    links = as_mask(mask, model.fields.size)
    shares, valid = as_weights(weights, count)
    shares = jnp.asarray(jnp.where(valid, shares / shares.sum(), jnp.nan), dtype)

    batch_key, *phase_keys = jax.random.split(key, 3)
    batches = None
    if batch_size is not None:
        shape = (steps, check_count(batch_size, "batch_size"))
        batches = jax.random.choice(batch_key, count, shape, p=None if weights is None else shares)
        shares = jnp.where(valid, jnp.full(batch_size, 1 / batch_size, dtype), jnp.nan)

    known = concrete(links)
    layout = _Layout(n_inputs, None if known is None else known.tobytes())
    draws = ([draw_seeds(key, steps) for key in phase_keys], batches)
    return _train(
        model, optimizer_state, patterns, shares, links, draws, optimizer, estimator, layout
    )


class _Layout(NamedTuple):
    """What the compiled loop is specialised to."""

    n_inputs: int
    links: bytes | None


@eqx.filter_jit
def _train(
    model: Ising,
    state: PyTree,
    patterns: Array,
    shares: Array,
    links: Array,
    draws: tuple[list[Seed], Array | None],
    optimizer: Any,
    estimator: AbstractEstimator,
    layout: _Layout,
) -> Training:
    import optax

    n_inputs, known = layout.n_inputs, None
    if layout.links is not None:
        known = np.frombuffer(layout.links, bool).reshape(links.shape)

    def connected(model: Ising) -> Ising:
        return model._with_couplings(jnp.where(links, model.couplings, 0))

    def step(carry: tuple[Ising, PyTree], draws: tuple[list[Seed], Array | None]) -> Any:
        (current, state), (seeds, rows) = carry, draws
        batch = patterns.T if rows is None else patterns[rows].T
        gradient, record = _gradient(current, batch, shares, n_inputs, estimator, known, seeds)
        updates, state = optimizer.update(connected(gradient), state, current)
        moved = connected(optax.apply_updates(current, updates))
        return (eqx.tree_at(lambda m: m.offset, moved, current.offset), state), record

    model = connected(model)
    state = optimizer.init(model) if state is None else state
    (model, state), records = jax.lax.scan(step, (model, state), draws)
    return Training(model, records[0], records[1], state)


def _gradient(
    model: Ising,
    batch: Float[Array, "visible patterns"],
    shares: Array,
    n_inputs: int,
    estimator: AbstractEstimator,
    links: np.ndarray | None,
    seeds: list[Seed],
) -> tuple[Ising, tuple[Array, Array]]:
    """Free minus clamped statistics, in the shape of a model; and the step's errors and skips."""
    n_visible = len(batch)

    def measure(phase: Phase, seed: Seed) -> Statistics:
        return (
            estimator._measure(phase, seed) if len(phase.biases) else Statistics(phase.biases[None])
        )

    # Without inputs every pattern has the same free phase, which a solver need find only once.
    once = n_inputs == 0 and not estimator._is_random
    inputs = batch[:n_inputs, :1] if once else batch[:n_inputs]
    awake = measure(clamped(model, batch, n_visible, links), seeds[0])
    asleep = measure(clamped(model, inputs, n_visible, links), seeds[1])
    solved = jnp.broadcast_to(jnp.asarray(awake.solved) & asleep.solved, shares.shape)
    kept = jnp.where(solved, shares, 0)
    rows = averages(asleep, inputs, n_inputs, n_visible, kept.sum()[None] if once else kept)
    rows -= averages(awake, batch, n_inputs, n_visible, kept)
    rows = jnp.pad(rows, [(n_inputs, 0), (0, 0)])  # inputs are the same in both phases
    lower = jnp.tril(rows[:, :-1], -1)
    gradient = unchecked(Ising, lower + lower.T, rows[:, -1], jnp.zeros_like(model.offset))

    outputs = all_units(asleep.states, inputs, n_visible)[:, n_inputs:n_visible].sum(axis=0)
    completed = jnp.all(outputs * batch[n_inputs:] > 0, axis=0)
    record = (jnp.sum(jnp.where(completed, 0, shares)), jnp.sum(~solved, dtype=jnp.int32))
    return gradient, record
