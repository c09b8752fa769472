"""The training loop, which passes an estimator's gradient to an optimiser."""

import re
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from .._models.model import AbstractModel
from .._sample.schedule import Schedule
from .._support.arrays import concrete
from .._support.checks import as_mask, as_weights, check_count, check_instance, check_key, is_key
from .._support.choice import choice_bounds, choose
from .._support.device import on_each_device
from .._support.noise import draw_seeds, seeds_at
from ..units._base import are_spins, state_arrays
from .annealed import ProductOfMeans
from .clamping import is_restricted
from .contrastive_divergence import ContrastiveDivergence
from .patterns import as_patterns, check_inputs
from .persistent_means import PersistentMeans
from .solved import FreeEnergyGradient
from .step import AbstractEstimator, Batch, has_matrix, scale_matrix
from .training import Training

# A belief network is trained on a lower bound that holds at any means, so a few sweeps are enough.
_BOUND_COOLING = (3, 2, 1.4, 1, 1, 1)


def train(
    model: AbstractModel | Training,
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
) -> Training:
    """Train a Boltzmann machine, with or without hidden units, by gradient steps.

    The model's units are ordered as inputs, then outputs, then hidden units. Each step measures
    ⟨sᵢsⱼ⟩ in two phases: the clamped phase, with the inputs and outputs clamped to the data, and
    the free phase, with only the inputs clamped. The gradient that the optimiser gets is the free
    value minus the clamped value, averaged over the rows. With `optax.sgd(η)` this is eq. 2.9 of
    Peterson and Anderson, with no factor of ½ or 1/T.

    The whole training is one `lax.scan`, so you can `vmap` it over keys, models, learning rates or
    schedules.

    Args:
        model: The model to start from. All its parameters are trained, except the units' list of
            states. Hidden units need non-zero initial couplings, or they would all stay identical.
            You can instead pass an earlier `Training`, which continues as if it had never stopped
            if the other arguments are the same.
        data: The patterns, as states like those that `sample` returns, of shape `(rows, inputs +
            outputs)`. It can also be a table from `io.read_table`. For a `BeliefNetwork`, the
            columns are the last units of the model instead of the first.
        optimizer: Any optax optimiser that needs only gradients and parameters.
        key: The random key for minibatches, starting states and the heat bath.
        steps: The number of updates.
        n_inputs: How many of the first columns are inputs. With 0, the model learns the joint
            distribution of all the columns.
        estimator: How ⟨sᵢsⱼ⟩ is estimated in each phase. The default is `ProductOfMeans()`, with
            these exceptions. If there are no inputs, layers of spins get `PersistentMeans()`, and
            two layers of other units get `ContrastiveDivergence()`. Units that cannot be sampled
            get `FreeEnergyGradient()`. A `BeliefNetwork` gets `ProductOfMeans(Schedule([3, 2, 1.4,
            1, 1, 1]))`.
        mask: Symmetric booleans of shape `(n, n)`, true where two units are connected. All other
            couplings are set to zero. If the mask is not traced, units that are not connected can
            be updated at the same time, which is faster.
        batch_size: The number of rows to draw, with replacement, for each step. By default every
            step uses all rows.
        weights: The weight of each row in the gradient. With `batch_size`, the weights instead set
            how often each row is drawn.

    Returns:
        A `Training`, which holds the trained model and a record of each step.

    Examples:
        Learn XOR, and predict the output for each of the four inputs.

        >>> import optax
        >>> task = pf.papers.parity(2)
        >>> start = task.random_model(jax.random.key(0), 1.0)
        >>> options = {"n_inputs": task.n_inputs, "mask": task.mask, "steps": 200}
        >>> training = pf.train(start, task.data, optax.sgd(0.2), key=jax.random.key(1), **options)
        >>> outputs = pf.predict(training.model, task.data[:, :2], n_outputs=1)
        >>> print(np.sign(outputs[:, 0]).astype(int))
        [-1  1  1 -1]
    """
    import optax

    earlier = model if isinstance(model, Training) else None
    machine: Any = model if earlier is None else earlier.model
    patterns = as_patterns(data, machine)
    (count, n_visible), dtype = patterns.shape[:2], patterns.dtype
    n_inputs, steps = check_inputs(n_inputs, n_visible), check_count(steps, "steps")
    if estimator is None:
        estimator = _default_estimator(machine, n_inputs, n_visible)
    check_instance(estimator, AbstractEstimator, "estimator", "plefka.ProductOfMeans()")
    estimator._check_use(machine, n_inputs)
    estimator = estimator._prepared(machine)
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optimizer.gradient_transformation()
    check_instance(optimizer, optax.GradientTransformation, "optimizer", "optax.sgd(0.1)")
    check_key(key)
    if batch_size is not None:
        batch_size = check_count(batch_size, "batch_size")
    row_weights, valid = as_weights(weights, count)
    row_weights = jnp.asarray(jnp.where(valid, row_weights / row_weights.sum(), jnp.nan), dtype)
    mask = _as_mask(mask, machine)
    known = None if mask is None else concrete(mask)
    mask_bytes = None if known is None else known.tobytes()
    static = _Static(steps, n_inputs, batch_size, weights is not None, mask_bytes)
    resumed = None if earlier is None else (earlier.steps, earlier._optimizer, earlier._chains)
    return _train(machine, resumed, patterns, row_weights, mask, key, optimizer, estimator, static)


def _default_estimator(model: AbstractModel, n_inputs: int, n_visible: int) -> AbstractEstimator:
    """Return the default estimator for this model, as described in the docstring of `train`."""
    if model.normalised_operator is not None:
        return ProductOfMeans(Schedule(_BOUND_COOLING))
    if not model.units.offers("sample"):
        return FreeEnergyGradient()
    layers = model.operator.stored_layers
    if are_spins(model.units) and not n_inputs and layers and n_visible == len(layers[0]):
        return PersistentMeans()
    return ProductOfMeans() if n_inputs or not is_restricted(model) else ContrastiveDivergence()


def _as_mask(mask: Any, model: AbstractModel) -> Any:
    """Check a user's mask and return it as booleans, or None if the model stores no matrix."""
    if has_matrix(model):
        return as_mask(mask, len(model.fields))
    if mask is not None:
        raise ValueError(
            f"A {type(model).__name__} has a fixed set of connections, so mask does not apply to "
            "it. Leave out mask, or train model.to_dense()."
        )
    return None


class _Static(NamedTuple):
    """The settings for which the loop is compiled."""

    steps: int
    n_inputs: int
    batch_size: int | None
    is_weighted: bool
    mask_bytes: bytes | None  # a concrete mask, in a form that can be hashed


@eqx.filter_jit
@on_each_device
def _train(
    model: Any,
    resumed: tuple[Array, list[Array], list[Array]] | None,
    patterns: Array,
    weights: Array,
    mask: Any,
    key: PRNGKeyArray,
    optimizer: Any,
    estimator: AbstractEstimator,
    static: _Static,
) -> Training:
    """Run the training loop.

    `resumed` is None, or holds the step count, optimiser state and chains of an earlier training.
    """
    known_mask = None
    if static.mask_bytes is not None:
        known_mask = np.frombuffer(static.mask_bytes, bool).reshape(mask.shape)
    seed, bounds = draw_seeds(key), choice_bounds(weights) if static.is_weighted else None

    def batch_at(number: Array) -> Batch:
        seeds = [seeds_at(seed, 2 * number + phase) for phase in range(2)]
        if (size := static.batch_size) is None:
            return Batch(patterns, weights, seeds, static.n_inputs, known_mask)
        step_key = jax.random.fold_in(key, number)
        if bounds is None:
            rows = jax.random.randint(step_key, (size,), 0, len(patterns))
        else:
            rows = choose(step_key, bounds, size)
        equal = jnp.full(size, 1 / size + 0 * weights[0])  # NaN if the weights were invalid
        return Batch(patterns[rows], equal, seeds, static.n_inputs, known_mask)

    def masked(tree: Any) -> Any:
        return tree if mask is None else scale_matrix(tree, mask, model)

    def with_valid_tangents(parameters: Any) -> Any:
        return eqx.filter(eqx.combine(parameters, constants).with_valid_tangents(), learns)

    def advance(carry: tuple, number: Array) -> tuple[tuple, tuple]:
        parameters, state, chains = carry
        step = estimator._step(eqx.combine(parameters, constants), batch_at(number), chains)
        gradient = masked(eqx.filter(step.gradient, learns))
        update, state = _update(optimizer, gradient, state, parameters)
        # Symmetrise the update, since an optimiser that adds noise or clips by rows would otherwise
        # make the couplings asymmetric.
        update = step.to_model(jax.jvp(with_valid_tangents, (parameters,), (update,))[1])
        moved = masked(jax.tree.map(lambda x, dx: (x + dx).astype(x.dtype), parameters, update))
        if model.normalised_operator is None:  # a model whose Z is 1 stores no offset
            moved = eqx.tree_at(lambda model: model.offset, moved, parameters.offset)
        return (moved, state, step.chains), (step.errors, step.skipped, step.log_likelihood)

    model, first = masked(model), jnp.int32(0) if resumed is None else resumed[0]
    # The units' lists of states are not trained, or the data would no longer be valid states.
    state_lists = {*map(id, state_arrays(model))}
    learns = jax.tree.map(lambda x: eqx.is_inexact_array(x) and id(x) not in state_lists, model)
    parameters, constants = eqx.partition(model, learns)
    state = optimizer.init(jax.tree.map(jnp.atleast_1d, parameters))
    chains = estimator._first_chains(model, batch_at(first))
    if resumed is not None:
        state = _from_arrays(state, resumed[1], "optimizer")
        chains = _from_arrays(chains, resumed[2], "estimator and batch_size")
    numbers = first + jnp.arange(static.steps, dtype=jnp.int32)
    (parameters, *kept), records = jax.lax.scan(advance, (parameters, state, chains), numbers)
    model = eqx.combine(parameters, constants)
    return Training(model, first + static.steps, *records, *map(_to_arrays, kept))


def _update(optimizer: Any, gradient: Any, state: Any, parameters: Any) -> tuple[Any, Any]:
    """Return the optimiser's update of the parameters, and its next state."""
    # Scalars are passed as vectors, which `optax.sm3` needs.
    slopes, values = jax.tree.map(jnp.atleast_1d, (gradient, parameters))
    try:
        update, state = optimizer.update(slopes, state, values)
    except TypeError as error:
        # optax takes the loss and its function as the keywords value, grad, value_fn or obj_fn.
        if not re.search(r"required keyword-only .*'(value|grad|value_fn|obj_fn)'", str(error)):
            raise
        raise ValueError(
            f"The optimizer needs more than gradients and parameters ({error}). Training computes "
            "no loss, so it cannot run a line search. Use an optimiser such as optax.adam, or "
            "optax.lbfgs with linesearch=None."
        ) from error
    update = jax.tree.map(lambda dx, x: dx.reshape(x.shape).astype(x.dtype), update, parameters)
    return update, state


def _to_arrays(tree: Any) -> list[Array]:
    """Return the leaves of a tree as arrays that can be saved."""
    return [jax.random.key_data(x) if is_key(x) else jnp.asarray(x) for x in jax.tree.leaves(tree)]


def _from_arrays(tree: Any, arrays: list[Array], what: str) -> Any:
    """Return `tree` with its leaves replaced by arrays from `_to_arrays`, if their shapes agree."""
    if [x.shape or (1,) for x in _to_arrays(tree)] != [x.shape or (1,) for x in arrays]:
        raise ValueError(
            f"This Training was made with another {what}. Pass the same {what} to continue it, or "
            "pass training.model to start a new training."
        )

    def restored(blank: Any, x: Array) -> Array:
        if is_key(blank):
            return jax.random.wrap_key_data(x, impl=jax.random.key_impl(blank))
        return x.astype(jnp.result_type(blank)).reshape(jnp.shape(blank))

    blanks, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, map(restored, blanks, arrays))
