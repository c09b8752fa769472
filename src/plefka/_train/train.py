"""The loop of learning."""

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
from ..operators._directed import Directed
from ..units._base import are_spins, state_arrays
from .estimators import FreeEnergyGradient, ProductOfMeans
from .held import is_restricted
from .patterns import as_patterns, check_inputs
from .restricted import ContrastiveDivergence, PersistentMeans
from .step import AbstractEstimator, Batch, has_matrix, with_dense
from .training import Training

_DIRECTED_COOLING = (3, 2, 1.4, 1, 1, 1)  # one sweep at each temperature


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
    """Train a Boltzmann machine, whose units are its inputs, then its outputs, then hidden ones.

    Each step measures ⟨sᵢsⱼ⟩ with inputs and outputs clamped, and with the inputs alone, and hands
    the optimiser minus the mean difference. `optax.sgd(η)` is thus eq. 2.9 of Peterson and
    Anderson, with no ½ and no 1/T. It is one `lax.scan`: `vmap` it over keys, models, learning
    rates or schedules.

    Args:
        model: The starting point. All its parameters are trained, but for a list of states. Hidden
            units need non-zero couplings to tell them apart. An earlier `Training` goes on as if it
            had never stopped, given the same other arguments.
        data: States as `sample` gives them, in the shape `(rows, inputs + outputs)`; or a table.
            For a `BeliefNetwork` they are its last units.
        optimizer: Any optax optimiser that needs only gradients and parameters.
        key: For minibatches, starting states and the heat bath.
        steps: The number of updates.
        n_inputs: With 0, the machine learns the joint distribution of the columns.
        estimator: How the phases are measured. By default `ProductOfMeans()`. With no inputs,
            layers of spins get `PersistentMeans()`, and two of other units
            `ContrastiveDivergence()`. Units that cannot be drawn get `FreeEnergyGradient()`, and a
            `BeliefNetwork` gets `ProductOfMeans(Schedule([3, 2, 1.4, 1, 1, 1]))`.
        mask: Symmetric booleans of shape `(n, n)`, true where units are connected. Other couplings
            are set to zero. A concrete mask lets unconnected units be updated at once.
        batch_size: Rows drawn, with replacement, for each step. By default all rows are used.
        weights: How much each row counts, or with `batch_size` how often it is drawn.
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
    shares, valid = as_weights(weights, count)
    shares = jnp.asarray(jnp.where(valid, shares / shares.sum(), jnp.nan), dtype)
    links = _as_links(mask, machine)
    known = None if links is None else concrete(links)
    plan = _Plan(
        steps, n_inputs, batch_size, weights is not None, None if known is None else known.tobytes()
    )
    memory = None if earlier is None else (earlier.steps, earlier._optimizer, earlier._chains)
    return _train(machine, memory, patterns, shares, links, key, optimizer, estimator, plan)


def _default_estimator(model: AbstractModel, n_inputs: int, n_visible: int) -> AbstractEstimator:
    if isinstance(model.operator, Directed):
        return ProductOfMeans(Schedule(_DIRECTED_COOLING))
    if not model.units.offers("sample"):
        return FreeEnergyGradient()
    layers = model.operator.stored_layers
    if are_spins(model.units) and not n_inputs and layers and n_visible == len(layers[0]):
        return PersistentMeans()
    return ProductOfMeans() if n_inputs or not is_restricted(model) else ContrastiveDivergence()


def _as_links(mask: Any, model: AbstractModel) -> Any:
    if has_matrix(model):
        return as_mask(mask, len(model.fields))
    if mask is not None:
        raise ValueError(
            f"A {type(model).__name__} has its own connections. Leave out mask, or train "
            "model.to_dense()."
        )
    return None


class _Plan(NamedTuple):
    """What the compiled loop is specialised to."""

    steps: int
    n_inputs: int
    batch_size: int | None
    weighted: bool
    links: bytes | None


@eqx.filter_jit
@on_each_device
def _train(
    model: Any,
    memory: tuple[Array, list[Array], list[Array]] | None,
    patterns: Array,
    shares: Array,
    links: Any,
    key: PRNGKeyArray,
    optimizer: Any,
    estimator: AbstractEstimator,
    plan: _Plan,
) -> Training:
    known = None if plan.links is None else np.frombuffer(plan.links, bool).reshape(links.shape)
    seed, bounds = draw_seeds(key), choice_bounds(shares) if plan.weighted else None

    def batch_at(number: Array) -> Batch:
        seeds = [seeds_at(seed, 2 * number + phase) for phase in range(2)]
        if plan.batch_size is None:
            return Batch(patterns, shares, seeds, plan.n_inputs, known)
        own, shape = jax.random.fold_in(key, number), (plan.batch_size,)
        if bounds is None:
            rows = jax.random.randint(own, shape, 0, len(patterns))
        else:
            rows = choose(own, bounds, plan.batch_size)
        even = jnp.full(shape, 1 / plan.batch_size + 0 * shares[0])  # NaN for bad weights
        return Batch(patterns[rows], even, seeds, plan.n_inputs, known)

    def connected(tree: Any) -> Any:
        return tree if links is None else with_dense(tree, links, model)

    def valid(parameters: Any) -> Any:
        return eqx.filter(eqx.combine(parameters, layout).with_valid_tangents(), learns)

    def advance(carry: tuple, number: Array) -> tuple[tuple, tuple]:
        parameters, state, chains = carry
        found = estimator._step(eqx.combine(parameters, layout), batch_at(number), chains)
        gradient = connected(eqx.filter(found.gradient, learns))
        move, state = _update(optimizer, gradient, state, parameters)
        # Noise, and clipping by rows, move the two entries of a pair apart.
        move = jax.jvp(valid, (parameters,), (move,))[1]
        moved = jax.tree.map(lambda x, dx: (x + dx).astype(x.dtype), parameters, found.finish(move))
        moved = connected(moved)
        if not isinstance(model.operator, Directed):  # which stores none
            moved = eqx.tree_at(lambda model: model.offset, moved, parameters.offset)
        return (moved, state, found.chains), (found.errors, found.skipped, found.log_likelihood)

    model, first = connected(model), jnp.int32(0) if memory is None else memory[0]
    fixed = {*map(id, state_arrays(model))}  # the data must stay among the states
    learns = jax.tree.map(lambda x: eqx.is_inexact_array(x) and id(x) not in fixed, model)
    parameters, layout = eqx.partition(model, learns)
    state = optimizer.init(jax.tree.map(jnp.atleast_1d, parameters))
    chains = estimator._first_chains(model, batch_at(first))
    if memory is not None:
        state = _refilled(state, memory[1], "optimizer")
        chains = _refilled(chains, memory[2], "estimator and batch_size")
    numbers = first + jnp.arange(plan.steps, dtype=jnp.int32)
    (parameters, *kept), records = jax.lax.scan(advance, (parameters, state, chains), numbers)
    model = eqx.combine(parameters, layout)
    return Training(model, first + plan.steps, *records, *map(_numbers, kept))


def _update(optimizer: Any, gradient: Any, state: Any, parameters: Any) -> tuple[Any, Any]:
    """The optimiser's move and next state. It sees scalars as vectors, which `sm3` needs."""
    slopes, values = jax.tree.map(jnp.atleast_1d, (gradient, parameters))
    try:
        move, state = optimizer.update(slopes, state, values)
    except TypeError as error:
        # optax takes the loss and its function as the keywords value, grad, value_fn or obj_fn.
        if not re.search(r"required keyword-only .*'(value|grad|value_fn|obj_fn)'", str(error)):
            raise
        raise ValueError(
            f"The optimizer needs more than gradients and parameters ({error}). Learning gives no "
            "value to search along: use one such as optax.adam, or lbfgs with linesearch=None."
        ) from error
    return jax.tree.map(lambda dx, x: dx.reshape(x.shape).astype(x.dtype), move, parameters), state


def _numbers(tree: Any) -> list[Array]:
    """The leaves as arrays that can be saved."""
    return [jax.random.key_data(x) if is_key(x) else jnp.asarray(x) for x in jax.tree.leaves(tree)]


def _refilled(tree: Any, numbers: list[Array], what: str) -> Any:
    """The inverse of `_numbers`, for a tree like this one."""
    if [x.shape or (1,) for x in _numbers(tree)] != [x.shape or (1,) for x in numbers]:
        raise ValueError(
            f"This Training was made with another {what}. Pass the same, or start afresh from its "
            "model."
        )

    def refilled(blank: Any, x: Array) -> Array:
        if is_key(blank):
            return jax.random.wrap_key_data(x, impl=jax.random.key_impl(blank))
        return x.astype(jnp.result_type(blank)).reshape(jnp.shape(blank))

    blanks, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, map(refilled, blanks, numbers))
