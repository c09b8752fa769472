"""Models with many minima: annealing from many starts, and rounding to a ground state."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, Shaped

from .._arrays import fixed_noise, is_concrete
from .._checks import check_count, check_instance, check_key, check_temperature
from .._fixed_point.anderson import Anderson
from .._fixed_point.driver import iterate
from .._free_energy.base import AbstractFreeEnergy
from .._free_energy.plefka import Weiss
from .._memory import check_memory
from .._models.base import AbstractModel, check_model
from .._models.clamp import Clamp, as_clamp
from .._sample.chains import chains_of
from .._sample.hopfield import relax
from .setting import Setting, bind, prepare
from .solution import Solution
from .solve import solve

_STAGES, _STAGE_STEPS, _NOISE = 40, 8, 0.1
_SAME = 0.01  # two solutions whose means differ by no more are one
_BATCH_BYTES = 1e8


def minima(
    model: AbstractModel,
    free_energy: AbstractFreeEnergy | None = None,
    *,
    key: PRNGKeyArray | None = None,
    n_starts: int = 64,
    temperature: ArrayLike = 1.0,
    clamp: tuple[ArrayLike, ArrayLike] | None = None,
    max_steps: ArrayLike = 1000,
) -> Solution:
    """The distinct converged solutions from many starts, as a batch with the highest log Z first.

    Most starts are random, and annealed under Weiss from a temperature of their own. Each is solved
    under `free_energy`, which is `Weiss()` by default. The batch is empty if none converged. The
    starts run in a `vmap`, but the result's size is not known beforehand, so this cannot be traced.
    `key` is fixed by default, and the other arguments are those of `solve`. The best solution is
    `jax.tree.map(lambda x: x[0], found)`.
    """
    free_energy = Weiss() if free_energy is None else free_energy
    key = jax.random.key(0) if key is None else key
    options: Any = {"temperature": temperature, "clamp": clamp, "max_steps": max_steps}
    return distinct(solve_starts(model, free_energy, key, n_starts, **options))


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
    if not is_concrete((model, free_energy, key, temperature, clamp, max_steps)):
        raise ValueError(
            "minima counts the solutions, so it cannot be traced. Call it outside jit, vmap and "
            "grad, and differentiate solve(model, init=means)."
        )
    n_starts = check_count(n_starts, "n_starts")
    each = model.fields.nbytes + 2 * model.couplings.nbytes
    check_memory((n_starts + 50) * each, f"Solving from {n_starts:,} starts", "Use fewer.")
    batches = -(-n_starts // max(1, int(_BATCH_BYTES // (30 * each))))
    setting = Setting(
        free_energy, jnp.asarray(temperature, model.fields.dtype), as_clamp(clamp, model)
    )
    # Starts are annealed from ever lower temperatures. Cooling can miss a narrow valley, such as
    # silence in a model of spikes, so the last few are not cooled: see `_solve_batch`.
    ordered = [-1, -2] * (n_starts >= 8)
    heats = np.r_[np.linspace(1, 0, n_starts - len(ordered)) ** 0.3, ordered]
    heats = np.resize(heats, (batches, -(-n_starts // batches)))
    parts = [
        _solve_batch(model, setting, keys, heat.astype(model.fields.dtype), jnp.asarray(max_steps))
        for keys, heat in zip(jax.random.split(key, heats.shape), heats, strict=True)
    ]
    return jax.tree.map(
        lambda *x: jnp.concatenate(x)[:n_starts] if eqx.is_array(x[0]) else x[0], *parts
    )


@eqx.filter_jit
def _solve_batch(
    model: AbstractModel, setting: Setting, keys: PRNGKeyArray, heats: Any, max_steps: Array
) -> Solution:
    (finite, held), _ = prepare(model, setting)
    cold, shape = setting.temperature, model.fields.shape
    hot = jnp.maximum(_ordering_temperature(finite), cold)

    def one(key: PRNGKeyArray, heat: Array) -> Solution:
        def stage(x: Array, item: tuple[Array, PRNGKeyArray]) -> tuple[Array, None]:
            weiss = bind((finite, Setting(Weiss(), item[0], held.clamp)))
            x += held.clamp.free(_NOISE * jax.random.normal(item[1], shape, x.dtype))
            zero = jnp.zeros_like(heat, jnp.int32)
            point, _ = iterate(Anderson(2), weiss, x, zero, 0 * heat + 1e-3, zero + _STAGE_STEPS)
            return point.x, None

        keys = jax.random.split(key, _STAGES + 1)
        temperatures = cold * (hot / cold) ** jnp.linspace(
            jnp.abs(heat), 0, _STAGES, dtype=cold.dtype
        )
        x = held.clamp.free(jax.random.normal(keys[0], shape, cold.dtype))
        x = jax.lax.scan(stage, x, (temperatures, keys[1:]))[0]
        # Heat 0 stands for the start of `solve`, and -1 and -2 for the two ordered states.
        x = jnp.select(
            [heat > 0, heat == 0], [x, finite.fields / cold], finite._ordered(2 * heat + 3)
        )
        means = model._activation(model._restricted(x, held.clamp))
        options: Any = {"clamp": setting.clamp, "init": means, "max_steps": max_steps}
        return solve(model, setting.free_energy, temperature=cold, **options)

    return eqx.filter_vmap(one)(keys, heats)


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


def distinct(solutions: Solution) -> Solution:
    """The converged members of a batch, each once, with the highest log Z first."""
    means, converged = np.asarray(solutions.means), np.asarray(solutions.converged)
    kept: list[int] = []
    for i in np.argsort(-np.asarray(solutions.log_z), kind="stable"):
        if converged[i] and all(np.abs(means[i] - means[j]).max() > _SAME for j in kept):
            kept.append(i)
    return jax.tree.map(lambda x: x[np.array(kept, int)] if eqx.is_array(x) else x, solutions)


def ground_state(model: AbstractModel, solutions: Solution) -> Shaped[Array, " n"]:
    """The best state that a solution, or a batch such as `minima` gives, rounds to.

    The likeliest states are relaxed until no change of one unit raises `model.log_weight`; clamps
    are kept. Solutions at a low temperature give the best states, but none is proven the best.
    """
    check_model(model, values=True)
    check_instance(solutions, Solution, "solutions", "plefka.minima(model)")
    shape = model.fields.shape
    if solutions.means.shape[-len(shape) :] != shape or solutions.means.size == 0:
        raise ValueError(
            f"The solutions' means have shape {solutions.means.shape}. Pass at least one solution "
            f"of this model, which has {shape[0]} spins; if none converged, use Weiss."
        )
    means, masks, sides = (
        x.reshape(-1, *shape) for x in (solutions.means, *solutions._setting.clamp)
    )
    if is_concrete(sides) and np.any(np.asarray(sides) != np.asarray(sides)[:1]):
        raise ValueError("The solutions have different clamps. Round each of them on its own.")
    chains = chains_of(model)
    states = relax(chains, model._rounded(means).T, Clamp(masks[0], sides[0])).T
    best = jnp.argmax(model.log_weight(states))
    return jnp.where(jnp.isnan(means[best]).any(), chains.invalid, states[best])
