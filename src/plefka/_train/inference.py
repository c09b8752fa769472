"""Using a machine with hidden units: the likelihood of patterns, and outputs for inputs."""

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
from ..operators._directed import Directed
from .estimators import ProductOfMeans
from .held import batch_size, clamps, is_restricted, solve_held
from .patterns import as_patterns, check_inputs
from .two_phases import AbstractTwoPhases

_STARTS = 32


def log_likelihood(
    model: AbstractModel,
    data: ArrayLike,
    free_energy: AbstractFreeEnergy | None = None,
    *,
    n_inputs: int = 0,
    temperature: ArrayLike = 1.0,
    key: PRNGKeyArray | None = None,
) -> Float[Array, " rows"]:
    """log p(outputs | inputs) for each row of `data`, in nats; with no inputs, log p(row).

    Units are ordered as in `train`, and the hidden ones are summed out. Each value is a difference
    of two log Z under `free_energy`, which is `Exact()` by default. It is differentiable, and NaN
    where a solve did not converge. An `RBM`'s approximate log Z is the best from up to 32 rows.

    With a `key` in place of the free energy, both come from annealed importance sampling, as a deep
    machine needs. That errs high more often than low.
    """
    patterns = as_patterns(data, model)
    n_inputs = check_inputs(n_inputs, patterns.shape[1])
    check_temperature(temperature)
    if n_inputs and isinstance(model.operator, Directed):
        raise ValueError("A BeliefNetwork takes no inputs. Use solve with a clamp.")
    if key is not None:
        if free_energy is not None:
            raise ValueError("log Z is either sampled or solved for. Pass key or free_energy.")
        check_key(key)
        joint, given = jax.random.split(key)
        inputs = patterns[:, :n_inputs] if n_inputs else patterns[:1, :0]
        log_z = sampled_log_z(model, patterns, joint, temperature)
        return log_z - sampled_log_z(model, inputs, given, temperature)
    free_energy = Exact() if free_energy is None else free_energy
    check_instance(free_energy, AbstractFreeEnergy, "free_energy", "plefka.TAP()")
    at_one = bool(concrete(temperature) == 1)
    free_energy, temperature = (
        free_energy._prepared(model),
        jnp.asarray(temperature, patterns.dtype),
    )
    is_normalised = isinstance(model.operator, Directed) and at_one
    return _log_likelihood(model, patterns, free_energy, n_inputs, temperature, is_normalised)


def sampled_log_z(model: AbstractModel, held: Array, key: PRNGKeyArray, temperature: Any) -> Array:
    """For each row of held units. With none held there are valleys to cross, which takes longer."""
    effort = {"n_chains": 16, "steps": 200} if held.shape[1] else {"n_chains": 128, "steps": 5000}

    def one(row: tuple[Any, PRNGKeyArray]) -> Array:
        options: Any = {"temperature": temperature, "clamp": row[0], **effort}
        return annealed_importance_sampling(model, row[1], **options).log_z

    rows = clamps(model, held), jax.random.split(key, len(held))
    return jax.lax.map(one, rows, batch_size=min(len(held), batch_size() // 16))


@eqx.filter_jit
def _log_likelihood(
    model: AbstractModel,
    patterns: Array,
    free_energy: AbstractFreeEnergy,
    n_inputs: int,
    temperature: Array,
    is_normalised: bool,
) -> Array:
    def log_z(held: Array) -> Array:
        found = solve_held(model, held, free_energy, temperature)
        return jax.vmap(nan_unless)(found.solved, found.potential)

    if is_normalised:
        return log_z(patterns)
    if is_restricted(model) and not n_inputs and not isinstance(free_energy, Exact):
        return log_z(patterns) - _best_valley(model, patterns, free_energy, temperature)
    return log_z(patterns) - log_z(patterns[:, :n_inputs] if n_inputs else patterns[:1, :0])


def _best_valley(
    model: AbstractModel, patterns: Array, free_energy: AbstractFreeEnergy, temperature: Array
) -> Array:
    """log Z from the best of several starts: a trained machine has a valley near each pattern."""
    rows = jax.lax.stop_gradient(patterns[:: -(-len(patterns) // _STARTS)])
    near = solve_held(stop_gradient(model), rows, free_energy, jnp.ones_like(temperature)).means
    starts = jnp.vstack([stop_gradient(model.units).means_at(0 * near[0], model.beta), near])
    found = jax.vmap(lambda x: solve(model, free_energy, temperature=temperature, init=x))(starts)
    best = jnp.argmax(jnp.where(found.converged, found.log_z, -jnp.inf))
    return nan_unless(found.converged[best], found.log_z[best])


def predict(
    model: AbstractModel,
    inputs: ArrayLike,
    n_outputs: int,
    *,
    estimator: AbstractTwoPhases | None = None,
    key: PRNGKeyArray | None = None,
) -> Float[Array, "rows n_outputs"]:
    """The means of the `n_outputs` units that follow the inputs, for each row of `inputs`.

    For spins, their signs are the prediction. Pass the `estimator` that the machine was trained
    with, if it takes inputs; the default is `ProductOfMeans()`. `key` is fixed by default. A failed
    solve gives NaN.
    """
    patterns = as_patterns(inputs, model, "inputs")
    n_visible = patterns.shape[1] + check_count(n_outputs, "n_outputs")
    if n_visible > len(model.fields):
        raise ValueError(
            f"{patterns.shape[1]} inputs and {n_outputs} outputs exceed the model's "
            f"{len(model.fields)} units. Pass the input columns alone."
        )
    estimator = ProductOfMeans() if estimator is None else estimator
    check_instance(estimator, AbstractTwoPhases, "estimator", "plefka.ProductOfMeans()")
    estimator._check_use(model, 1)
    key = jax.random.key(0) if key is None else key
    check_key(key)
    return _predict(model, patterns, n_visible, estimator._prepared(model), key)


@eqx.filter_jit
def _predict(
    model: AbstractModel,
    patterns: Array,
    n_visible: int,
    estimator: AbstractTwoPhases,
    key: PRNGKeyArray,
) -> Array:
    model = model.with_valid_tangents()
    found = estimator._observe(model, model, patterns, draw_seeds(key), n_visible, None)
    means = found.means[:, patterns.shape[1] : n_visible]
    return jnp.where(aligned(found.solved, means), means, jnp.nan)
