"""Annealed starting points, and a batch of solves that begin at them."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from .._fixed_point.implicit import stop_gradient
from .._free_energy.base import AbstractFreeEnergy
from .._free_energy.plefka import Weiss
from .._models.clamp import as_clamp
from .._models.model import AbstractModel, check_model
from .._solve.setting import Setting, bind, prepare
from .._solve.solution import Solution
from .._solve.solve import check_max_steps, solve
from .._support.arrays import cast, fixed_noise
from .._support.checks import check_count, check_instance, check_key, check_temperature
from .._support.memory import check_device_memory
from .._support.noise import Seed, draw_seeds, seeds_at, symmetric_uniform
from ..operators._layered import layer_slices
from ..units._base import are_categories, uniform_field
from ..units._clamp import Clamp

_STAGES, _STAGE_STEPS = 40, 8
_NOISE = 0.1  # the standard deviation of the noise that each stage adds to the local fields
# A unit's step size is multiplied by `_SHRINK` if its update changes sign, and otherwise by
# `_GROW`.
_SHRINK, _GROW = 0.7, 1.2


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
    """Return a batch with the solution from each start, whether or not it converged."""
    check_model(model, values=True)
    check_instance(free_energy, AbstractFreeEnergy, "free_energy", "plefka.Weiss()")
    check_key(key)
    check_temperature(temperature)
    check_max_steps(max_steps)
    n_starts, dtype = check_count(n_starts, "n_starts"), model.fields.dtype
    each = model.fields.nbytes + 2 * model.product_cost * dtype.itemsize
    remedy = "Use fewer starts, or a smaller model."
    check_device_memory((n_starts + 50) * each, f"Solving from {n_starts:,} starts", remedy)
    conditions = cast(temperature, dtype), as_clamp(clamp, model)
    setting = Setting(free_energy._prepared(model, conditions), *conditions)
    # Each start is annealed from a lower temperature than the one before. Annealing can miss a
    # narrow minimum, such as the silent state of a model of spikes, so the last few starts are not
    # annealed, and two of them are ordered states.
    signs = np.zeros(n_starts, dtype)
    signs[-2:] = (1, -1) if n_starts >= 8 else 0
    heats = np.zeros(n_starts, dtype)
    heats[signs == 0] = np.linspace(1, 0, np.sum(signs == 0)) ** 0.3
    return _solve_starts(model, setting, key, (heats, signs), cast(max_steps, np.int32))


@eqx.filter_jit
def _solve_starts(
    model: AbstractModel, setting: Setting, key: PRNGKeyArray, starts: Any, max_steps: Array
) -> Solution:
    finite, frozen = stop_gradient(prepare(model, setting)[0])
    hot = jnp.maximum(_ordering_temperature(finite), frozen.temperature)

    def one(seed: Seed, start: tuple[Array, Array]) -> Solution:
        means = _start(finite, frozen.clamp, frozen.temperature, hot, seed, start)
        options: Any = {"clamp": setting.clamp, "init": means, "max_steps": max_steps}
        return solve(model, setting.whole, temperature=setting.temperature, **options)

    return jax.vmap(one)(draw_seeds(key, len(starts[0])), starts)


def _start(
    model: AbstractModel, clamp: Clamp, cold: Array, hot: Array, seed: Seed, start: Any
) -> Array:
    """Return starting means, annealed with naive mean field down to the temperature `cold`.

    `start` is a pair `(heat, sign)`. Annealing begins a fraction `heat` of the way from `cold` to
    `hot`, on a logarithmic scale. If `heat` is zero there is no annealing: the result is the
    default start of `solve` if `sign` is zero too, and an ordered state with that sign otherwise.

    Annealing need not converge at any stage, so it takes damped steps and compiles no solver. Each
    unit has a separate step size, which shrinks when the unit oscillates.
    """
    heat, sign = start
    positions = jnp.arange(model.fields.size, dtype=np.uint32).reshape(model.fields.shape)

    def noise(stage: Array) -> Array:
        uniform = symmetric_uniform(seeds_at(seed, stage), positions, cold.dtype)
        return clamp.free(3**0.5 * uniform)  # The factor gives the noise a variance of 1.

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
    x = jnp.select([heat > 0, sign == 0], [x, model.fields / cold], _ordered(model, sign))
    return model.units.means_at(model.units.restrict(x, clamp), model.beta / cold)


def _ordered(model: AbstractModel, sign: Array) -> Array:
    """Return local fields that all point along the uniform field, or all against it.

    In a layered model only the first layer is set in this way. The other layers get their fields
    plus the input from the first layer.
    """
    along = sign * uniform_field(model.fields)
    if not model.operator.stored_layers:
        return 4 * along
    first = layer_slices(model.operator.stored_layers)[0]
    along = jnp.zeros_like(along).at[first].set(along[first])
    return (
        (model.pairwise_operator().multiply(along) + model.fields).at[first].set(4 * along[first])
    )


def _ordering_temperature(model: AbstractModel) -> Array:
    """Estimate the temperature above which the Weiss free energy has only one minimum."""
    noise, units, beta = fixed_noise(model.fields), model.units, model.beta
    coupled = functools.partial(model.operator.mean_log_weight, axes=noise.ndim)
    induced = jax.linearize(jax.grad(coupled), units.means_at(noise, beta))[1]
    scale = 1 if are_categories(units) else jnp.max(units.deviations_at(0 * noise, beta)) ** 2

    def power(_: int, shift: Array) -> Array:
        def step(_: int, x: Array) -> Array:
            x /= jnp.maximum(jnp.linalg.norm(x), 1e-30)
            return scale * induced(x) + shift * x

        return jnp.linalg.norm(jax.lax.fori_loop(0, 30, step, noise)) - shift

    # The first power iteration finds the spectral radius. After a shift by that radius, the highest
    # eigenvalue is also the largest in magnitude, so the second power iteration finds it.
    return jax.lax.fori_loop(0, 2, power, jnp.zeros_like(model.offset))
