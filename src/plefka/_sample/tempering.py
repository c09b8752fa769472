"""Parallel tempering."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Shaped

from .._fixed_point.implicit import stop_gradient
from .._models.clamp import as_clamp
from .._models.model import AbstractModel, check_model
from .._support.arrays import aligned, concrete
from .._support.checks import check_count, check_key, check_temperature, warn
from .._support.memory import check_device_memory
from .._support.noise import draw_seeds
from .._support.summary import batch_of, span, summary
from ..units._clamp import Clamp
from . import ladder
from .chains import explain_failure, for_chains, held_chains

MIXED = 1.1  # the highest R-hat of chains that agree


class Tempering(eqx.Module):
    """The result of `parallel_tempering`. Errors are standard errors, from independent ladders.

    Attributes:
        samples: States as `sample` gives them. Row r is from ladder `r % n_ladders`. A state that
            a zero forbids is -1 throughout, and counts in no other figure.
        means: In the shape of the fields.
        means_error: In the same shape.
        log_z: In nats.
        log_z_error: Of that.
        r_hat: The largest split R-hat, over the units and the log-weight. Above 1.1 the ladders
            disagree, and no figure can be trusted.
        temperatures: The tuned ladder, from infinity down.
        swap_rates: How often each two neighbours swap. If they are near zero, add rungs.
    """

    samples: Shaped[Array, "n_samples n"]
    means: Float[Array, " n *q"]
    means_error: Float[Array, " n *q"]
    log_z: Float[Array, ""]
    log_z_error: Float[Array, ""]
    r_hat: Float[Array, ""]
    temperatures: Float[Array, " rungs"]
    swap_rates: Float[Array, " rungs-1"]

    @summary
    def __repr__(self) -> str:
        return (
            f"{batch_of(self.log_z.shape)}log Z {span(self.log_z)} ± {span(self.log_z_error)}, "
            f"means {span(self.means)}, R-hat {span(self.r_hat)}, "
            f"swap rates {span(self.swap_rates)}"
        )


def parallel_tempering(
    model: AbstractModel,
    key: PRNGKeyArray,
    n_samples: int = 8192,
    *,
    temperature: ArrayLike = 1.0,
    clamp: tuple[ArrayLike, ArrayLike] | None = None,
    init: ArrayLike | None = None,
    n_rungs: int | None = None,
    n_ladders: int = 16,
) -> Tempering:
    """Sample a model with several valleys, each by its true weight, and estimate log Z.

    Chains at ever weaker couplings and fields swap their states, so that a hot one carries a cold
    one across a barrier. The ladder tunes itself during a burn-in of half the run's length, or 800
    sweeps. A sample is taken every four sweeps. It warns if the ladders disagree. No error can see
    a valley that no chain has found, as at a first-order transition: give those as `init`.

    Args:
        model: The model.
        key: The random key.
        n_samples: How many states to draw, over all ladders.
        temperature: T > 0, that of the coldest rung.
        clamp: `(mask, values)`, as in `solve`.
        init: Starting states for the first ladders, one a row; the others start at random.
        n_rungs: From 12 to 64 by default, with the root of the number of units.
        n_ladders: Independent copies, at least 2.
    """
    check_model(model)
    check_key(key)
    check_temperature(temperature)
    model, held = for_chains(model), as_clamp(clamp, model)
    rungs = ladder.default_rungs(model) if n_rungs is None else check_count(n_rungs, "n_rungs", 2)
    sizes = check_count(n_samples, "n_samples"), rungs, check_count(n_ladders, "n_ladders", 2)
    check_room(model, rungs * n_ladders, n_samples)
    starts, shape = None, model.state_shape
    if init is not None:
        if np.shape(init)[1:] != shape or np.shape(init)[0] > n_ladders:
            raise ValueError(
                f"init has shape {np.shape(init)}. Pass up to {n_ladders} rows of shape {shape}."
            )
        starts = model.units.as_columns(init, model.fields, "init")
    found = _temper(model, key, jnp.asarray(temperature, model.fields.dtype), held, starts, *sizes)
    if (r_hat := concrete(found.r_hat)) is not None and not r_hat <= MIXED:
        explain_failure(model, held)
        warn(
            f"The ladders disagree (R-hat is {r_hat:.3g}), so trust no figure. Raise n_samples or "
            "n_rungs."
        )
    return found


def check_room(model: AbstractModel, chains: int, n_samples: int = 0) -> None:
    """Refuse a run that would not fit in memory."""
    cells = 6 * model.fields.size + (
        0 if model.operator.stored_matrix is not None else 3 * model.product_cost
    )
    needed = (chains * cells + 3 * n_samples * len(model.fields)) * model.fields.dtype.itemsize
    check_device_memory(needed, f"Tempering {chains:,} chains", "Use fewer rungs or samples.")


def burn_in_and_run(
    tempered: ladder.Tempered, ladders: ladder.Ladders, key: PRNGKeyArray, rounds: int, look: Any
) -> tuple[ladder.Ladders, ladder.Summary, Any]:
    """Tune, and then look at so many rounds or one more."""
    half, dtype = max(-(-rounds // 2), 2), ladders.strengths.dtype
    parts = -(-200 // half)  # of the burn-in, each as long as a half, so that one loop serves
    rates = np.r_[ladder.tuning_rates(parts * half, dtype), np.zeros(2 * half, dtype)]

    def part(ladders: ladder.Ladders, setting: tuple[Array, Array]) -> tuple[Any, Any]:
        seeds = draw_seeds(setting[0], half)
        ladders, *found = ladder.run(tempered, ladders, seeds, setting[1], look)
        return ladders, found

    settings = jax.random.split(key, parts + 2), rates.reshape(-1, half)
    ladders, (tallies, seen) = jax.lax.scan(part, ladders, settings)
    halves = (jax.tree.map(lambda x, k=k: x[k], tallies) for k in (-2, -1))
    seen = jax.tree.map(lambda x: jax.lax.collapse(x[-2:], 0, 2), seen)
    return ladders, ladder.summarise(tempered, *halves), seen


@eqx.filter_jit
def _temper(
    model: AbstractModel,
    key: PRNGKeyArray,
    temperature: Array,
    clamp: Clamp,
    starts: Array | None,
    n_samples: int,
    rungs: int,
    count: int,
) -> Tempering:
    (chains, valid), temperature = (
        held_chains(stop_gradient(model), clamp),
        stop_gradient(temperature),
    )
    tempered, keys, units = (
        ladder.Tempered.of(chains, temperature),
        jax.random.split(key),
        model.units,
    )
    valid &= (temperature > 0) & (starts is None or jnp.all(jnp.isfinite(starts)))

    def look(ladders: ladder.Ladders, _: Array) -> Array:
        states = units.as_states(top := ladders.states[..., -1, :])
        sound = jnp.broadcast_to(valid & chains.model.operator.obeys(top), count)
        return jnp.where(aligned(sound, states), states, units.failed_state)

    ladders = tempered.start(draw_seeds(keys[0]), rungs, count, starts)
    ladders, found, seen = burn_in_and_run(tempered, ladders, keys[1], -(-n_samples // count), look)
    figures = (found.means, found.means_error, found.log_z, found.log_z_error, found.r_hat)
    figures += (temperature / ladders.strengths, found.swap_rates)  # type: ignore[assignment]
    samples = jax.lax.collapse(seen, 0, 2)[:n_samples]
    return Tempering(samples, *(jnp.where(valid, x, jnp.nan) for x in figures))
