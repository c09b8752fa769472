"""Solving one model from many annealed starts."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from .._batching.layout import laid_out
from .._fixed_point.anderson import Anderson
from .._fixed_point.driver import Plan, begin, iterate
from .._fixed_point.implicit import stop_gradient
from .._free_energy.base import AbstractFreeEnergy
from .._free_energy.plefka import Weiss
from .._models.base import AbstractModel, check_model
from .._models.clamp import Clamp, as_clamp
from .._support.arrays import cast, fixed_noise
from .._support.checks import check_count, check_instance, check_key, check_temperature
from .._support.memory import check_device_memory
from .setting import Setting, bind, prepare
from .solution import Solution
from .solve import check_max_steps, solve

_STAGES, _STAGE_STEPS, _NOISE = 40, 8, 0.1


def solve_starts(
    model: AbstractModel,
    free_energy: AbstractFreeEnergy,
    key: PRNGKeyArray,
    n_starts: int,
    *,
    temperature: ArrayLike = 1.0,
    clamp: Any = None,
    max_steps: ArrayLike = 1000,
) -> Solution:
    """Every start's solution, converged or not."""
    check_model(model, values=True)
    check_instance(free_energy, AbstractFreeEnergy, "free_energy", "plefka.Weiss()")
    check_key(key)
    check_temperature(temperature)
    check_max_steps(max_steps)
    n_starts, dtype = check_count(n_starts, "n_starts"), model.fields.dtype
    each = model.fields.nbytes + 2 * model.couplings.nbytes
    check_device_memory((n_starts + 50) * each, f"Solving from {n_starts:,} starts", "Use fewer.")
    setting = Setting(free_energy, cast(temperature, dtype), as_clamp(clamp, model))
    # Starts are annealed from ever lower temperatures. Cooling can miss a narrow valley, such as
    # silence in a model of spikes, so the last few are not cooled: see `_start`.
    ordered = [-1, -2] * (n_starts >= 8)
    heats = np.r_[np.linspace(1, 0, n_starts - len(ordered)) ** 0.3, ordered].astype(dtype)
    return _solve_starts(model, setting, key, heats, cast(max_steps, np.int32))


@eqx.filter_jit
def _solve_starts(
    model: AbstractModel, setting: Setting, key: PRNGKeyArray, heats: Any, max_steps: Array
) -> Solution:
    finite, held = stop_gradient(prepare(model, setting)[0])
    hot = jnp.maximum(_ordering_temperature(finite), held.temperature)

    def one(key: PRNGKeyArray, heat: Array) -> Solution:
        means = laid_out(_start, finite, held.clamp, held.temperature, hot, key, heat)
        options: Any = {"clamp": setting.clamp, "init": means, "max_steps": max_steps}
        return solve(model, setting.whole, temperature=setting.temperature, **options)

    return jax.vmap(one)(jax.random.split(key, len(heats)), heats)


def _start(
    model: AbstractModel, clamp: Clamp, cold: Array, hot: Array, key: PRNGKeyArray, heat: Array
) -> Array:
    """Means annealed under Weiss, from the fraction `heat` of the way from `cold` to `hot`."""
    shape, plan = model.fields.shape, Plan(jnp.asarray(1e-3, cold.dtype), jnp.int32(_STAGE_STEPS))

    def stage(x: Array, item: tuple[Array, PRNGKeyArray]) -> tuple[Array, None]:
        weiss = bind((model, Setting(Weiss(), item[0], clamp)))
        x += clamp.free(_NOISE * jax.random.normal(item[1], shape, x.dtype))
        return iterate(Anderson(2), weiss, begin(weiss, x, plan), plan).point.x, None

    keys = jax.random.split(key, _STAGES + 1)
    temperatures = cold * (hot / cold) ** jnp.linspace(jnp.abs(heat), 0, _STAGES, dtype=cold.dtype)
    x = clamp.free(jax.random.normal(keys[0], shape, cold.dtype))
    x = jax.lax.scan(stage, x, (temperatures, keys[1:]))[0]
    # Heat 0 stands for the start of `solve`, and -1 and -2 for the two ordered states.
    x = jnp.select([heat > 0, heat == 0], [x, model.fields / cold], model._ordered(2 * heat + 3))
    return model._activation(model._restricted(x, clamp))


def _ordering_temperature(model: AbstractModel) -> Array:
    """About the highest eigenvalue of the couplings, above which Weiss has one minimum."""
    noise = fixed_noise(model.fields)
    product = jax.linearize(jax.grad(model._coupled_weight), model._activation(noise))[1]

    def power(shift: Array) -> Array:
        def step(_: int, x: Array) -> Array:
            x /= jnp.maximum(jnp.linalg.norm(x), 1e-30)
            return product(x) + shift * x

        return jnp.linalg.norm(jax.lax.fori_loop(0, 30, step, noise)) - shift

    return power(power(jnp.zeros_like(model.offset)))  # the shift makes the highest the largest
