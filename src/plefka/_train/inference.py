"""Using a machine with hidden units: the likelihood of patterns, and outputs for inputs."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._checks import check_count, check_instance, check_key, check_temperature
from .._fixed_point.implicit import nan_unless
from .._free_energy.base import AbstractFreeEnergy
from .._free_energy.exact import Exact
from .._models.ising import Ising
from .._sample.noise import draw_seeds
from .._solve.solve import solve
from .estimators import AbstractEstimator, ProductOfMeans
from .patterns import as_patterns, check_inputs
from .phase import all_units, clamped

_BATCH = 256  # patterns solved at once


def log_likelihood(
    model: Ising,
    data: ArrayLike,
    free_energy: AbstractFreeEnergy | None = None,
    *,
    n_inputs: int = 0,
    temperature: ArrayLike = 1.0,
) -> Float[Array, " rows"]:
    """log p(outputs | inputs) for each ±1 row of `data`, in nats; with no inputs, log p(row).

    Units are ordered as in `train`, and the hidden ones are summed out. Each value is a difference
    of two log Z under `free_energy`, which is `Exact()` by default. It is differentiable, and NaN
    where a solve did not converge.
    """
    patterns = as_patterns(data, model)
    n_inputs = check_inputs(n_inputs, patterns.shape[1])
    check_temperature(temperature)
    free_energy = Exact() if free_energy is None else free_energy
    temperature = jnp.asarray(temperature, patterns.dtype)
    return _log_likelihood(model, patterns, free_energy, n_inputs, temperature)


@eqx.filter_jit
def _log_likelihood(
    model: Ising,
    patterns: Array,
    free_energy: AbstractFreeEnergy,
    n_inputs: int,
    temperature: Array,
) -> Array:
    model = model._constrained()

    def log_z(held: Array) -> Array:
        width = held.shape[1]
        padded = jnp.pad(held, ((0, 0), (0, model.fields.size - width)))
        own = model.log_weight(padded) / temperature
        if width == model.fields.size:
            return own
        phase = clamped(model, held.T, width, None)

        def rest(biases: Array) -> Array:
            solution = solve(Ising(phase.couplings, biases), free_energy, temperature=temperature)
            return nan_unless(solution.converged, solution.log_z)

        return own + jax.lax.map(rest, phase.biases.T, batch_size=_BATCH)

    return log_z(patterns) - log_z(patterns[:, :n_inputs] if n_inputs else patterns[:1, :0])


def predict(
    model: Ising,
    inputs: ArrayLike,
    n_outputs: int,
    *,
    estimator: AbstractEstimator | None = None,
    key: PRNGKeyArray | None = None,
) -> Float[Array, "rows n_outputs"]:
    """The means of the `n_outputs` units that follow the inputs, for each ±1 row of `inputs`.

    Their signs are the prediction. Pass the `estimator` that the machine was trained with;
    the default is that of `train`. `key` is fixed by default. A failed solve gives NaN.
    """
    patterns = as_patterns(inputs, model, "inputs").T
    n_visible = len(patterns) + check_count(n_outputs, "n_outputs")
    if n_visible > model.fields.size:
        raise ValueError(
            f"{len(patterns)} inputs and {n_outputs} outputs exceed the model's "
            f"{model.fields.size} units. Pass the input columns alone."
        )
    estimator = ProductOfMeans() if estimator is None else estimator
    check_instance(estimator, AbstractEstimator, "estimator", "plefka.ProductOfMeans()")
    key = jax.random.key(0) if key is None else key
    check_key(key)
    return _predict(model, patterns, n_visible, estimator, key)


@eqx.filter_jit
def _predict(
    model: Ising, patterns: Array, n_visible: int, estimator: AbstractEstimator, key: PRNGKeyArray
) -> Array:
    phase = clamped(model._constrained(), patterns, n_visible, None)
    statistics = estimator._measure(phase, draw_seeds(key))
    means = all_units(statistics.states, patterns, n_visible)[:, len(patterns) : n_visible].mean(
        axis=0
    )
    return jnp.where(jnp.reshape(statistics.solved, (-1, 1)), means.T, jnp.nan)
