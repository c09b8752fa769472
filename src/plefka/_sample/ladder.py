"""Ladders of chains at rising strengths of the model, whose neighbours swap their states.

Swaps alternate between even and odd pairs, and the rungs are moved until all swaps fail equally
often (Syed, Bouchard-Côté, Deligiannidis and Doucet 2022). The first rung is independent units.
"""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._models.model import AbstractModel
from .._support.noise import Seed, derive_seeds, unit_noise
from ..units._base import fields_give_marginals
from ..units._clamp import NEVER
from .chains import Chains

SWEEPS = 4  # of a round, after which the chains are looked at


class Ladders(NamedTuple):
    """Independent copies of one ladder."""

    states: Float[Array, "n *d rungs ladders"]
    strengths: Float[Array, " rungs"]  # from 0 to 1


class Tally(NamedTuple):
    """Sums over rounds, with a last axis of ladders. The first three are of the top rung."""

    allowed: Array  # the rounds in which no zero forbade its state
    sums: Array  # of the log-weight, and then of each state's chance or of each mean
    squares: Array
    rounds: Array
    swaps: Array  # each pair's chance to swap
    bridges: Array  # log sums of the weight of half a step: up from each rung, and down to it

    def __add__(self, other: Any) -> "Tally":
        total = Tally(*map(jnp.add, self, other))
        return total._replace(bridges=jnp.logaddexp(self.bridges, other.bridges))


class Tempered(eqx.Module):
    """The chains of a model that is divided by its temperature."""

    chains: Chains
    reference: Array | None = None  # fields of spins beside the model's, which no rung weakens

    @classmethod
    def of(cls, chains: Chains, temperature: Array) -> "Tempered":
        model = chains.model.scaled(1 / temperature)
        return cls(
            Chains(model.replace(operator=model.operator.softened(model.fields)), chains.clamp)
        )

    @property
    def model(self) -> AbstractModel:
        return self.chains.model

    @property
    def tempers_own(self) -> bool:
        """Whether own(s) is weakened too. Without a list of states there might then be no sum."""
        return self.model.units.offers("states")

    def start(self, seed: Seed, rungs: int, count: int, given: Array | None) -> Ladders:
        """Random states; or for the first ladders, one given column on all the rungs of each."""
        shape = (*self.model.fields.shape, rungs, count)
        states = self.chains.start(seed, rungs * count).reshape(shape)
        if given is not None:
            states = states.at[..., : given.shape[-1]].set(given[..., None, :])
            flat = jax.lax.collapse(states, states.ndim - 2)
            states = self.chains.start(seed, rungs * count, flat).reshape(shape)
        return Ladders(states, jnp.linspace(0, 1, rungs, dtype=states.dtype) ** 2)

    def base(self) -> Float[Array, ""]:
        """log Z of the first rung."""
        model, clamp = self.model, self.chains.clamp
        if not self.tempers_own:
            return model.units.clamped_log_partitions(
                jnp.zeros_like(model.fields), model.beta, clamp
            ).sum()
        possible = model.state_table("Tempering").within(clamp).log_weights > NEVER / 2
        return jnp.log(possible.sum(axis=1, dtype=model.fields.dtype)).sum()

    def round(self, ladders: Ladders, seed: Seed) -> tuple[Ladders, Float[Array, "rungs ladders"]]:
        """A few sweeps, each with swaps; and the log-weights that the strengths multiply."""
        (rungs, count), gaps = ladders.states.shape[-2:], jnp.diff(ladders.strengths)[:, None]
        axes = self.model.fields.ndim
        betas = jnp.repeat(ladders.strengths, count)

        def sweep(states: Array, setting: tuple[Array, Seed]) -> tuple[Array, Array]:
            parity, seed = setting
            update = draw = self.chains.heat_bath(seed)
            if (reference := self.reference) is not None:

                def update(local: Array, units: Array) -> Array:
                    return draw(local + reference[units, None], units)

            elif self.tempers_own and not fields_give_marginals(self.model.units):
                table = self.model.state_table("Tempering")

                def update(local: Array, units: Array) -> Array:
                    return table.draw(local, units, seed, betas)

            flat = jax.lax.collapse(states, axes)
            flat = self.chains.sweep(flat, update, jax.lax.broadcast_to_rank(betas, axes + 1))
            weigh = (
                self.model.column_log_weights
                if self.tempers_own
                else self.model.coupled_log_weights
            )
            weights = weigh(flat).reshape(rungs, count)
            # As of one more unit of all the chains, so that no spin's noise is used again.
            noise = unit_noise(seed, np.array([len(flat)]), rungs * count, flat.dtype)
            noise = noise.reshape(rungs, count)[1:]
            swaps = jnp.log((1 + noise) / 2) < -gaps * jnp.diff(weights, axis=0)
            swaps &= (np.arange(rungs - 1) % 2 == parity)[:, None]
            return _swapped(flat.reshape(states.shape), swaps), _swapped(weights, swaps)

        settings = (jnp.arange(SWEEPS) % 2, derive_seeds(seed, SWEEPS))
        states, weights = jax.lax.scan(sweep, ladders.states, settings)
        return ladders._replace(states=states), weights[-1]

    def tally(self, ladders: Ladders, weights: Array) -> Tally:
        """Of one round. A unit counts by its distribution given the others, which varies less."""
        model, top, clamp = self.model, ladders.states[..., -1, :], self.chains.clamp
        local = model.operator.induced_fields(top, model.fields.ndim) + model.fields[..., None]
        if self.tempers_own:
            found = jax.nn.softmax(model.state_table("Tempering").within(clamp).logits(local), 1)
        else:
            found = clamp.for_columns().impose(
                jax.vmap(model.units.means_at, (-1, None), -1)(local, model.beta)
            )
        counts = jnp.where(model.operator.obeys(top), jnp.ones_like(weights[-1]), 0)
        # Less a constant, the squares of the log-weight keep their digits.
        own = weights[-1:] - model.offset
        values = counts[None] * jnp.concatenate([own, found.reshape(-1, len(counts))])
        gaps = jnp.diff(ladders.strengths)[:, None]
        bridges = jnp.stack([gaps * weights[:-1], -gaps * weights[1:]]) / 2
        rounds = jnp.ones_like(counts)
        return Tally(counts, values, values**2, rounds, _swap_chances(ladders, weights), bridges)


def default_rungs(model: AbstractModel) -> int:
    """Neighbours' distributions overlap less with the root of the number of units."""
    return int(np.clip(4 * math.ceil(len(model.fields) ** 0.5 / 3), 12, 64))


def retuned(ladders: Ladders, weights: Array, rate: Any) -> Ladders:
    """With the rungs moved some of the way to where all swaps would fail equally often."""
    failures = 1.001 - _swap_chances(ladders, weights).mean(axis=1)
    barrier = jnp.cumulative_sum(failures, include_initial=True)
    even = jnp.linspace(0, barrier[-1], len(barrier), dtype=barrier.dtype)
    # This is jnp.interp(even, barrier, strengths), whose search would be a loop to compile.
    crossed = jnp.clip((even[:, None] - barrier[None, :-1]) / failures[None], 0, 1)
    goal = jnp.sum(crossed * jnp.diff(ladders.strengths)[None], axis=1).at[-1].set(1)
    return ladders._replace(strengths=ladders.strengths + rate * (goal - ladders.strengths))


def run(
    tempered: Tempered, ladders: Ladders, seeds: Seed, rates: Array, look: Any = None
) -> tuple[Ladders, Tally, Any]:
    """Run one round for each seed and rate of tuning.

    Return the ladders, the tally of all rounds, and `look(ladders, weights)` after each round.
    """

    def one(carry: tuple[Ladders, Tally], setting: tuple[Seed, Array]) -> tuple[Any, Any]:
        ladders, weights = tempered.round(carry[0], setting[0])
        total = carry[1] + tempered.tally(ladders, weights)
        return (retuned(ladders, weights, setting[1]), total), look and look(ladders, weights)

    weights = jnp.zeros_like(ladders.states, shape=ladders.states.shape[-2:])
    shapes = jax.eval_shape(tempered.tally, ladders, weights)
    empty = Tally(*(jnp.zeros_like(weights, shape=x.shape) for x in shapes))
    empty = empty._replace(bridges=empty.bridges + NEVER)
    (ladders, total), seen = jax.lax.scan(one, (ladders, empty), (seeds, rates))
    return ladders, total, seen


def tuning_rates(rounds: int, dtype: Any) -> np.ndarray:
    """They fall to zero, which averages out the noise."""
    return (np.linspace(1, 0, rounds) ** 2 / 4).astype(dtype)


class Summary(NamedTuple):
    """Estimates, with standard errors from the spread of the independent ladders."""

    means: Array
    means_error: Array
    marginals: Any  # None unless the units have a list of states, as is the next
    marginals_error: Any
    log_z: Array
    log_z_error: Array
    r_hat: Array
    swap_rates: Array
    rungs_log_z: Array  # with forbidden states at their penalty


def summarise(tempered: Tempered, first: Tally, second: Tally) -> Summary:
    """From the two halves of a run."""
    total, model, count = first + second, tempered.model, len(first.allowed)

    def estimate(sums: Array) -> tuple[Array, Array]:
        share = jax.lax.broadcast_to_rank(total.allowed / total.allowed.mean(), sums.ndim)
        mean = sums.sum(axis=-1, keepdims=True) / total.allowed.sum()
        return mean[..., 0], _standard_error(sums / total.allowed.mean() - share * mean)

    figures: Any
    if tempered.tempers_own:
        chances = total.sums[1:].reshape(model.fields.shape[0], -1, count)
        figures = (*estimate(model.state_table("Tempering").average(chances)), *estimate(chances))
    else:
        figures = (*estimate(total.sums[1:].reshape(*model.fields.shape, count)), None, None)
    pooled = jax.nn.logsumexp(total.bridges, axis=2)
    up, down = count * jnp.exp(total.bridges - pooled[..., None])
    each = tempered.base() + jnp.cumulative_sum(pooled[0] - pooled[1], include_initial=True)
    log_z = each[-1] + jnp.log(total.allowed.sum() / total.rounds.sum())
    log_z_error = _standard_error(jnp.sum(up - down, axis=0) + total.allowed / total.allowed.mean())
    swap_rates = total.swaps.sum(axis=1) / total.rounds.sum()
    return Summary._make([*figures, log_z, log_z_error, _r_hat(first, second), swap_rates, each])


def _standard_error(values: Array) -> Array:
    return jnp.std(values, axis=-1, ddof=1) / values.shape[-1] ** 0.5


def _r_hat(*halves: Tally) -> Array:
    """The largest root of a variance over all chains, against that within a half of one."""
    counts, sums, squares = (jnp.concatenate(x, -1) for x in [*zip(*halves, strict=True)][:3])
    means, squares = sums / counts[None], squares / counts[None]
    within, between = jnp.mean(squares - means**2, axis=1), jnp.var(means, axis=1)
    # What varies by less than this is as good as constant, or is lost in rounding.
    floor = 1e-6 + 100 * jnp.finfo(sums.dtype).eps * squares.mean(axis=1)
    return jnp.sqrt(1 + jnp.max(between / (jnp.maximum(within, 0) + floor)))


def _swap_chances(ladders: Ladders, weights: Array) -> Array:
    return jnp.exp(
        jnp.minimum(-jnp.diff(ladders.strengths)[:, None] * jnp.diff(weights, axis=0), 0)
    )


def _swapped(x: Array, swaps: Array) -> Array:
    up, down = (
        jax.lax.broadcast_to_rank(jnp.pad(swaps, [ends, (0, 0)]), x.ndim)
        for ends in ((0, 1), (1, 0))
    )
    return jnp.where(up, jnp.roll(x, -1, -2), jnp.where(down, jnp.roll(x, 1, -2), x))
