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
from .._free_energy.base import AbstractFreeEnergy, prepared
from .._free_energy.plefka import Weiss
from .._models.base import AbstractModel, check_model, system_of
from .._models.clamp import as_clamp
from .._models.system import System
from .._solve.setting import Setting, bind, prepare
from .._solve.solution import Solution
from .._solve.solve import check_max_steps, solve
from .._support.arrays import cast, fixed_noise
from .._support.checks import check_count, check_instance, check_key, check_temperature
from .._support.memory import check_device_memory
from ..operators._layered import layer_slices
from ..units._clamp import Clamp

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
    each = model.fields.nbytes + 2 * system_of(model).links.size * dtype.itemsize
    check_device_memory((n_starts + 50) * each, f"Solving from {n_starts:,} starts", "Use fewer.")
    conditions = cast(temperature, dtype), as_clamp(clamp, model)
    setting = Setting(prepared(free_energy, model, conditions), *conditions)
    # Starts are annealed from ever lower temperatures. Cooling can miss a narrow valley, such as
    # silence in a model of spikes, so the last few are not cooled, and two of them are ordered.
    signs = np.zeros(n_starts, dtype)
    signs[-2:] = (1, -1) if n_starts >= 8 else 0
    heats = np.zeros(n_starts, dtype)
    heats[signs == 0] = np.linspace(1, 0, np.sum(signs == 0)) ** 0.3
    return _solve_starts(model, setting, key, (heats, signs), cast(max_steps, np.int32))


@eqx.filter_jit
def _solve_starts(
    model: AbstractModel, setting: Setting, key: PRNGKeyArray, starts: Any, max_steps: Array
) -> Solution:
    finite, held = stop_gradient(prepare(model, setting)[0])
    hot = jnp.maximum(_ordering_temperature(system_of(finite)), held.temperature)

    def one(key: PRNGKeyArray, start: tuple[Array, Array]) -> Solution:
        means = laid_out(_start, finite, held.clamp, held.temperature, hot, key, start)
        options: Any = {"clamp": setting.clamp, "init": means, "max_steps": max_steps}
        return solve(model, setting.whole, temperature=setting.temperature, **options)

    return jax.vmap(one)(jax.random.split(key, len(starts[0])), starts)


def _start(
    model: AbstractModel, clamp: Clamp, cold: Array, hot: Array, key: PRNGKeyArray, start: Any
) -> Array:
    """Means annealed under Weiss, from the fraction `heat` of the way from `cold` to `hot`.

    With no heat they are the start of `solve`, and with a `sign` they are ordered.
    """
    (heat, sign), system = start, system_of(model)
    shape, plan = model.fields.shape, Plan(jnp.asarray(1e-3, cold.dtype), jnp.int32(_STAGE_STEPS))

    def stage(x: Array, item: tuple[Array, PRNGKeyArray]) -> tuple[Array, None]:
        weiss = bind((model, Setting(Weiss(), item[0], clamp)))
        x += clamp.free(_NOISE * jax.random.normal(item[1], shape, x.dtype))
        return iterate(Anderson(2), weiss, begin(weiss, x, plan), plan).point.x, None

    keys = jax.random.split(key, _STAGES + 1)
    temperatures = cold * (hot / cold) ** jnp.linspace(heat, 0, _STAGES, dtype=cold.dtype)
    x = clamp.free(jax.random.normal(keys[0], shape, cold.dtype))
    x = jax.lax.scan(stage, x, (temperatures, keys[1:]))[0]
    x = jnp.select([heat > 0, sign == 0], [x, model.fields / cold], _ordered(system, sign))
    return system.law.tempered(1 / cold).means(system.law.restricted(x, clamp))


def _ordered(system: System, sign: Array) -> Array:
    """Local fields all along the uniform one, or all against it. Later layers follow."""
    along = sign * system.law.uniform_field(system.fields)
    if not system.links.layers:
        return 4 * along
    first = layer_slices(system.links.layers)[0]
    along = jnp.zeros_like(along).at[first].set(along[first])
    return (system.links.product(along) + system.fields).at[first].set(4 * along[first])


def _ordering_temperature(system: System) -> Array:
    """About the temperature above which Weiss has one minimum."""
    noise, law = fixed_noise(system.fields), system.law
    induced = jax.linearize(jax.grad(system.coupled_weight), law.means(noise))[1]
    scale = 1 if law.is_categorical else jnp.max(law.deviation(0 * noise)) ** 2

    def power(shift: Array) -> Array:
        def step(_: int, x: Array) -> Array:
            x /= jnp.maximum(jnp.linalg.norm(x), 1e-30)
            return scale * induced(x) + shift * x

        return jnp.linalg.norm(jax.lax.fori_loop(0, 30, step, noise)) - shift

    return power(power(jnp.zeros_like(system.offset)))  # the shift makes the highest the largest
