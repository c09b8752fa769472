"""Using a model with hidden units: the likelihood of patterns, and the outputs for inputs."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._fixed_point.implicit import nan_unless, stop_gradient
from .._free_energy.base import AbstractFreeEnergy
from .._free_energy.exact import Exact
from .._models.model import AbstractModel
from .._sample.importance import annealed_importance_sampling
from .._solve.solve import solve
from .._support.arrays import aligned, concrete
from .._support.checks import check_count, check_instance, check_key, check_temperature
from .._support.noise import draw_seeds
from .annealed import ProductOfMeans
from .clamping import is_restricted, pattern_clamps, patterns_at_once, solve_clamped
from .patterns import as_patterns, check_inputs
from .step import AbstractEstimator
from .two_phases import Phase, check_takes_inputs

_MAX_STARTS = 32  # the search for an RBM's best mode starts from at most this many rows


def log_likelihood(
    model: AbstractModel,
    data: ArrayLike,
    free_energy: AbstractFreeEnergy | None = None,
    *,
    n_inputs: int = 0,
    temperature: ArrayLike = 1.0,
    key: PRNGKeyArray | None = None,
) -> Float[Array, " rows"]:
    """Compute log p(outputs | inputs) for each row of data, with the hidden units summed out.

    With no inputs, the result is log p(row). The units are ordered as in `train`. Each value is a
    difference of two values of log Z: with the whole row clamped, and with only its inputs clamped.
    With a free energy, the result is differentiable.

    For an `RBM` with an approximate free energy, the log Z with no unit clamped is the highest that
    is found by solves that start from up to 32 of the rows.

    Args:
        model: The model.
        data: The patterns, of shape `(rows, inputs + outputs)`, or a table, as in `train`.
        free_energy: The free energy that gives both values of log Z. The default is `Exact()`.
        n_inputs: How many of the first columns are inputs.
        temperature: The temperature, which must be positive.
        key: A random key, to pass instead of `free_energy`. Both values of log Z are then estimated
            by annealed importance sampling, as is needed for a deep Boltzmann machine. The result
            is then more often too high than too low.

    Returns:
        The log-likelihood of each row in nats, of shape `(rows,)`. It is NaN where a solve did not
        converge.
    """
    patterns = as_patterns(data, model)
    n_inputs = check_inputs(n_inputs, patterns.shape[1])
    check_temperature(temperature)
    check_takes_inputs(model, n_inputs)
    if key is not None:
        if free_energy is not None:
            raise ValueError(
                "Pass either key, to estimate log Z by sampling, or free_energy, to solve for it, "
                "but not both."
            )
        check_key(key)
        clamped_key, free_key = jax.random.split(key)
        log_z = sampled_log_z(model, patterns, clamped_key, temperature)
        return log_z - sampled_log_z(model, _inputs(patterns, n_inputs), free_key, temperature)
    free_energy = Exact() if free_energy is None else free_energy
    check_instance(free_energy, AbstractFreeEnergy, "free_energy", "plefka.TAP()")
    z_is_one = model.normalised_operator is not None and bool(concrete(temperature) == 1)
    free_energy = free_energy._prepared(model)
    temperature = jnp.asarray(temperature, patterns.dtype)
    return _log_likelihood(model, patterns, free_energy, n_inputs, temperature, z_is_one)


def sampled_log_z(
    model: AbstractModel, patterns: Array, key: PRNGKeyArray, temperature: Any
) -> Float[Array, " rows"]:
    """Estimate log Z with the visible units clamped to each row, by importance sampling."""
    # With nothing clamped the chains must cross between modes, which takes more steps.
    n_chains, steps = (16, 200) if patterns.shape[1] else (128, 5000)

    def one_row(row: tuple[Any, PRNGKeyArray]) -> Array:
        clamp, key = row
        return annealed_importance_sampling(
            model, key, temperature=temperature, clamp=clamp, n_chains=n_chains, steps=steps
        ).log_z

    rows = pattern_clamps(model, patterns), jax.random.split(key, len(patterns))
    return jax.lax.map(one_row, rows, batch_size=min(len(patterns), patterns_at_once() // 16))


def _inputs(patterns: Array, n_inputs: int) -> Array:
    """Return each row's inputs. Without inputs all rows are alike, so return one empty row."""
    return patterns[:, :n_inputs] if n_inputs else patterns[:1, :0]


@eqx.filter_jit
def _log_likelihood(
    model: AbstractModel,
    patterns: Array,
    free_energy: AbstractFreeEnergy,
    n_inputs: int,
    temperature: Array,
    z_is_one: bool,
) -> Array:
    def log_z(clamped: Array) -> Array:
        found = solve_clamped(model, clamped, free_energy, temperature)
        return jax.vmap(nan_unless)(found.solved, found.potential)

    if z_is_one:
        return log_z(patterns)
    if is_restricted(model) and not n_inputs and not isinstance(free_energy, Exact):
        return log_z(patterns) - _best_mode_log_z(model, patterns, free_energy, temperature)
    return log_z(patterns) - log_z(_inputs(patterns, n_inputs))


def _best_mode_log_z(
    model: AbstractModel, patterns: Array, free_energy: AbstractFreeEnergy, temperature: Array
) -> Array:
    """Return the highest log Z among solves that start near the patterns.

    Training puts a mode near each pattern, so a single start could miss the most probable mode.
    """
    rows = jax.lax.stop_gradient(patterns[:: -(-len(patterns) // _MAX_STARTS)])
    near = solve_clamped(stop_gradient(model), rows, free_energy, jnp.ones_like(temperature)).means
    starts = jnp.vstack([stop_gradient(model.units).means_at(0 * near[0], model.beta), near])
    found = jax.vmap(lambda x: solve(model, free_energy, temperature=temperature, init=x))(starts)
    best = jnp.argmax(jnp.where(found.converged, found.log_z, -jnp.inf))
    return nan_unless(found.converged[best], found.log_z[best])


def predict(
    model: AbstractModel,
    inputs: ArrayLike,
    n_outputs: int,
    *,
    estimator: AbstractEstimator | None = None,
    key: PRNGKeyArray | None = None,
) -> Float[Array, "rows n_outputs"]:
    """Compute the means of the output units, with the inputs clamped to each row.

    Args:
        model: The trained model. Its units are ordered as in `train`: inputs, outputs, and then
            hidden units.
        inputs: The states of the input units, of shape `(rows, inputs)`.
        n_outputs: The number of output units.
        estimator: How the means are computed. The default is `ProductOfMeans()`. Pass the estimator
            that the model was trained with, unless that was `PersistentMeans` or
            `ContrastiveDivergence`, which take no inputs.
        key: The random key for starting states and sampling. By default a fixed key is used.

    Returns:
        The means of the outputs, of shape `(rows, n_outputs)`. For spins, their signs are the
        prediction. A row whose solve failed is NaN.
    """
    patterns = as_patterns(inputs, model, "inputs")
    n_visible = patterns.shape[1] + check_count(n_outputs, "n_outputs")
    if n_visible > len(model.fields):
        raise ValueError(
            f"{patterns.shape[1]} inputs and {n_outputs} outputs exceed the model's "
            f"{len(model.fields)} units. Pass only the input columns as inputs, or lower n_outputs."
        )
    estimator = ProductOfMeans() if estimator is None else estimator
    check_instance(estimator, AbstractEstimator, "estimator", "plefka.ProductOfMeans()")
    if not hasattr(estimator, "_measure"):
        raise ValueError(
            f"{type(estimator).__name__} takes no inputs, so it cannot predict. Pass an estimator "
            "such as plefka.ProductOfMeans()."
        )
    estimator._check_use(model, n_inputs=1)
    key = jax.random.key(0) if key is None else key
    check_key(key)
    return _predict(model, patterns, n_visible, estimator._prepared(model), key)


@eqx.filter_jit
def _predict(
    model: AbstractModel,
    patterns: Array,
    n_visible: int,
    estimator: Any,
    key: PRNGKeyArray,
) -> Array:
    model = model.with_valid_tangents()
    found = estimator._measure(model, model, Phase(patterns, draw_seeds(key), n_visible))
    means = found.means[:, patterns.shape[1] : n_visible]
    return jnp.where(aligned(found.solved, means), means, jnp.nan)
