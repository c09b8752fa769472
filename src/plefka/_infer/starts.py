"""Solving one model from many annealed starts."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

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
from .._support.noise import Seed, draw_seeds, seeds_at, symmetric_uniform
from ..operators._layered import layer_slices
from ..units._clamp import Clamp

_STAGES, _STAGE_STEPS = 40, 8
_NOISE = 0.1  # the standard deviation of what each stage adds to the local fields
_SHRINK, _GROW = 0.7, 1.2  # factors of a unit's step size, when its update reverses and otherwise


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

    def one(seed: Seed, start: tuple[Array, Array]) -> Solution:
        means = _start(finite, held.clamp, held.temperature, hot, seed, start)
        options: Any = {"clamp": setting.clamp, "init": means, "max_steps": max_steps}
        return solve(model, setting.whole, temperature=setting.temperature, **options)

    return jax.vmap(one)(draw_seeds(key, len(starts[0])), starts)


def _start(
    model: AbstractModel, clamp: Clamp, cold: Array, hot: Array, seed: Seed, start: Any
) -> Array:
    """Return means annealed under Weiss, from the fraction `heat` of the way from `cold` to `hot`.

    With no heat they are the start of `solve`, and with a `sign` they are ordered.

    Annealing need not converge at any stage, so it takes damped steps and compiles no solver. Each
    unit has its own step size, which shrinks when the unit oscillates.
    """
    (heat, sign), system = start, system_of(model)
    positions = jnp.arange(model.fields.size, dtype=np.uint32).reshape(model.fields.shape)

    def noise(stage: Array) -> Array:
        uniform = symmetric_uniform(seeds_at(seed, stage), positions, cold.dtype)
        return clamp.free(3**0.5 * uniform)  # of unit variance

    def cool(stage: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        remaining = 1 - stage.astype(cold.dtype) / (_STAGES - 1)
        weiss = bind((model, Setting(Weiss(), cold * (hot / cold) ** (heat * remaining), clamp)))

        def advance(_: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            x, rates, last = carry
            step = weiss.evaluate(x).step
            step = jnp.where(jnp.isfinite(step), step, 0)
            rates = jnp.where(step * last < 0, _SHRINK * rates, jnp.minimum(_GROW * rates, 1))
            return x + rates * step, rates, step

        shaken = carry[0] + _NOISE * noise(stage)
        return jax.lax.fori_loop(0, _STAGE_STEPS, advance, (shaken, *carry[1:]))

    x = noise(jnp.int32(_STAGES))
    carry = x, jnp.full_like(x, 0.5), jnp.zeros_like(x)
    x = jax.lax.fori_loop(0, _STAGES, cool, carry)[0]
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

    def power(_: int, shift: Array) -> Array:
        def step(_: int, x: Array) -> Array:
            x /= jnp.maximum(jnp.linalg.norm(x), 1e-30)
            return scale * induced(x) + shift * x

        return jnp.linalg.norm(jax.lax.fori_loop(0, 30, step, noise)) - shift

    # The first pass finds the spectral radius. Shifted by that, the highest eigenvalue is also the
    # largest in magnitude, and the second pass finds it.
    return jax.lax.fori_loop(0, 2, power, jnp.zeros_like(system.offset))
