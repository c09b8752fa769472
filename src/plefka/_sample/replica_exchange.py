"""The driver of parallel tempering, which every method that uses tempering calls.

A *replica* is a Markov chain that samples the model with its log-weight multiplied by some beta. A
*set* has one replica for each beta, from 0 (independent units) to 1 (the model itself). Several
independent sets run at once, and their spread gives the standard errors. A *round* is a few sweeps
of every replica. After each sweep, replicas at neighbouring temperatures may swap states.

Swaps alternate between even and odd pairs, and the betas are tuned until all swaps are rejected
equally often (Syed, Bouchard-Côté, Deligiannidis and Doucet 2022).
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._models.model import AbstractModel
from .._support.memory import check_device_memory
from .._support.noise import Seed, derive_seeds, draw_seeds, unit_noise
from .._support.options import in_command
from ..units._base import Update, are_categories, are_spins
from ..units._clamp import NEVER
from .chains import Chains
from .replica_statistics import Replicas, Summary, Totals, summarise

SWEEPS_PER_ROUND = 4
TUNING_ROUNDS = 200

# A function that is called after each round, and whose results are stacked.
Observer = Callable[[Replicas], Any]


class Sampled(NamedTuple):
    """The result of `ReplicaExchange.sample`."""

    betas: Float[Array, " temperatures"]  # after tuning
    summary: Summary
    observed: Any  # the observer's results, with a first axis of rounds


class ReplicaExchange(eqx.Module):
    """A parallel-tempering sampler for one model at one temperature.

    Create it with `ReplicaExchange.of`. The method `sample` performs a whole run. A caller that
    must pause, or that changes the model between rounds, calls `start` once and then `run`
    repeatedly, and keeps the replicas between those calls.

    Attributes:
        chains: The `Chains` for the part of the model that beta multiplies.
        reference_fields: Fields that are not multiplied by beta, or None.
    """

    chains: Chains
    reference_fields: Array | None

    @classmethod
    def of(
        cls, chains: Chains, temperature: Any = 1.0, reference_fields: Array | None = None
    ) -> "ReplicaExchange":
        """Create a sampler whose coldest replica samples the model of `chains` at `temperature`.

        The hottest replica samples independent units in `reference_fields`, which are zero by
        default. If those fields roughly reproduce the model's means, fewer temperatures are needed.
        """
        model = chains.model.scaled(1 / temperature)
        model = model.replace(operator=model.operator.softened(model.fields))
        if reference_fields is not None:
            model = model.with_fields(model.fields - reference_fields)
        return cls(Chains(model, chains.clamp), reference_fields)

    @property
    def coldest(self) -> Chains:
        """The chains at beta = 1. Their model is already divided by the temperature."""
        if self.reference_fields is None:
            return self.chains
        model = self.chains.model
        return Chains(model.with_fields(model.fields + self.reference_fields), self.chains.clamp)

    @property
    def tempers_base_measure(self) -> bool:
        """A flag that is true if beta also multiplies the log of the units' base measure.

        It is true only for units with a finite list of states. Other units might not have a
        normalisable distribution if their base measure were flattened.
        """
        return self.chains.model.units.offers("states")

    def sample(
        self,
        key: PRNGKeyArray,
        n_samples: int,
        observe: Observer,
        *,
        n_temperatures: int,
        n_sets: int,
        init: Array | None = None,
    ) -> Sampled:
        """Start the replicas, tune the temperatures, and observe the measurement rounds.

        There are at least `n_samples / n_sets` measurement rounds.
        """
        start_key, key = jax.random.split(key)
        replicas = self.start(draw_seeds(start_key), n_temperatures, n_sets, init)
        # R-hat compares the two halves of the measurement. The tuning is split into stages that are
        # as long as one half, so that one compiled loop runs all the stages.
        length, dtype = max(math.ceil(n_samples / (2 * n_sets)), 2), replicas.betas.dtype
        tuning_stages = math.ceil(TUNING_ROUNDS / length)
        rates = tuning_rate(np.linspace(1, 0, tuning_stages * length))
        rates = np.concatenate([rates, np.zeros(2 * length)]).astype(dtype).reshape(-1, length)

        def stage(replicas: Replicas, setting: tuple[Array, Array]) -> tuple[Replicas, Any]:
            key, rates = setting
            replicas, totals, observed = self.run(replicas, draw_seeds(key, length), rates, observe)
            return replicas, (totals, observed)

        settings = jax.random.split(key, len(rates)), jnp.asarray(rates)
        replicas, (totals, observed) = jax.lax.scan(stage, replicas, settings)
        halves = (jax.tree.map(lambda x, k=k: x[k], totals) for k in (-2, -1))
        observed = jax.tree.map(lambda x: jax.lax.collapse(x[-2:], 0, 2), observed)
        return Sampled(replicas.betas, self.summarise(*halves), observed)

    def start(
        self, seed: Seed, n_temperatures: int, n_sets: int, init: Array | None = None
    ) -> Replicas:
        """Return replicas in random states, at temperatures that are not yet tuned.

        `init` may have a column for each of the first few sets. All replicas of such a set start in
        that state.
        """
        shape = (*self.chains.model.fields.shape, n_temperatures, n_sets)
        count, fields = n_temperatures * n_sets, self.reference_fields
        states = self.chains.start(seed, count, fields=fields).reshape(shape)
        if init is not None:
            states = states.at[..., : init.shape[-1]].set(init[..., None, :])
            columns = jax.lax.collapse(states, states.ndim - 2)
            states = self.chains.start(seed, count, columns, fields=fields).reshape(shape)
        betas = jnp.linspace(0, 1, n_temperatures, dtype=states.dtype)
        # Without reference fields, the distribution changes fastest at small beta.
        return Replicas(states, betas**2 if fields is None else betas)

    def run(
        self,
        replicas: Replicas,
        seeds: Seed,
        rates: Any,
        observe: Observer,
        *,
        with_totals: bool = True,
    ) -> tuple[Replicas, Any, Any]:
        """Run one round for each seed, and tune the temperatures after each round.

        Args:
            replicas: The replicas to continue from. They may come from another model of the same
                shape.
            seeds: A seed for each round.
            rates: For each round, the fraction of the way that the betas move towards their best
                values. Only rounds with a rate of zero give unbiased estimates.
            observe: A function of the replicas, which is called after each round.
            with_totals: If false, the totals are not computed, and None is returned for them.

        Returns:
            The new replicas, the `Totals` of all rounds, and the stacked results of `observe`.
        """

        def one_round(carry: tuple[Replicas, Any], setting: tuple[Seed, Array]) -> tuple[Any, Any]:
            (replicas, totals), (seed, rate) = carry, setting
            replicas = self._sweep_and_swap(replicas, seed)
            if with_totals:
                totals += Totals.of_round(self.coldest, replicas)
            tuned = Replicas(replicas.states, _tuned_betas(replicas, rate))
            return (tuned, totals), observe(replicas)

        totals = Totals.empty(self.coldest, replicas) if with_totals else None
        (replicas, totals), observed = jax.lax.scan(one_round, (replicas, totals), (seeds, rates))
        return replicas, totals, observed

    def summarise(self, first: Totals, second: Totals) -> Summary:
        """Return the estimates and their errors, from the totals of the two halves of a run."""
        return summarise(self.coldest, self._hottest_log_z(), first, second)

    def _sweep_and_swap(self, replicas: Replicas, seed: Seed) -> Replicas:
        """Run one round, and return the replicas with their new states and log-weights."""
        model, (n_temperatures, n_sets) = self.chains.model, replicas.states.shape[-2:]
        axes, gaps = model.fields.ndim, jnp.diff(replicas.betas)[:, None]
        betas = jnp.repeat(replicas.betas, n_sets)
        weigh = model.column_log_weights if self.tempers_base_measure else model.coupled_log_weights

        def sweep(states: Array, setting: tuple[Array, Seed]) -> tuple[Array, Array]:
            parity, seed = setting
            columns = self.chains.sweep(
                jax.lax.collapse(states, axes),
                self._heat_bath(seed, betas),
                jax.lax.broadcast_to_rank(betas, axes + 1),
            )
            log_weights = weigh(columns).reshape(n_temperatures, n_sets)
            # The swaps use the noise of one more unit beyond the last, which no update has used.
            noise = unit_noise(seed, np.array([len(columns)]), len(betas), columns.dtype)
            noise = noise.reshape(n_temperatures, n_sets)[1:]
            swaps = jnp.log((1 + noise) / 2) < -gaps * jnp.diff(log_weights, axis=0)
            swaps &= (np.arange(n_temperatures - 1) % 2 == parity)[:, None]
            return _swapped(columns.reshape(states.shape), swaps), _swapped(log_weights, swaps)

        settings = jnp.arange(SWEEPS_PER_ROUND) % 2, derive_seeds(seed, SWEEPS_PER_ROUND)
        states, log_weights = jax.lax.scan(sweep, replicas.states, settings)
        return Replicas(states, replicas.betas, log_weights[-1])

    def _heat_bath(self, seed: Seed, betas: Array) -> Update:
        """Return the heat-bath update for all replicas at once, given the beta of each."""
        model, reference = self.chains.model, self.reference_fields
        draw: Update
        # Spins and categories have no base measure to temper, and their usual update is faster.
        has_base_measure = not (are_spins(model.units) or are_categories(model.units))
        if self.tempers_base_measure and has_base_measure:
            draw = functools.partial(model.state_table("Tempering").draw, seed=seed, betas=betas)
        else:
            draw = self.chains.heat_bath(seed)
        if reference is None:
            return draw
        return lambda fields, indices: draw(fields + reference[indices, ..., None], indices)

    def _hottest_log_z(self) -> Float[Array, ""]:
        """Return log Z at beta = 0, where the units are independent."""
        model, clamp, reference = self.chains.model, self.chains.clamp, self.reference_fields
        if not self.tempers_base_measure:
            fields = jnp.zeros_like(model.fields) if reference is None else reference
            return model.units.clamped_log_partitions(fields, model.beta, clamp).sum()
        table = model.state_table("Tempering").within(clamp)
        possible = table.log_weights > NEVER / 2
        if reference is None:
            return jnp.log(possible.sum(axis=1, dtype=model.fields.dtype)).sum()
        logits = table._replace(log_weights=jnp.zeros_like(table.log_weights)).logits(reference)
        return jax.nn.logsumexp(logits, axis=1, where=possible).sum()


def default_n_temperatures(model: AbstractModel) -> int:
    """Return enough temperatures for neighbouring replicas to overlap, which is about √n."""
    return int(np.clip(4 * math.ceil(len(model.fields) ** 0.5 / 3), 12, 64))


def tuning_rate(remaining: Any) -> Any:
    """Return the tuning rate for the point where this fraction of the tuning remains.

    The rate falls to zero, which averages out the noise of individual rounds.
    """
    return remaining**2 / 4


def check_replica_memory(model: AbstractModel, n_replicas: int, n_samples: int = 0) -> None:
    """Raise an error if a run would not fit in memory.

    Only `parallel_tempering` passes `n_samples`, and only its users can choose the number of
    replicas.
    """
    for_products = 0 if model.operator.stored_matrix is not None else 3 * model.product_cost
    cells = n_replicas * (6 * model.fields.size + for_products) + 3 * n_samples * len(model.fields)
    can_resize = n_samples and not in_command()
    check_device_memory(
        cells * model.fields.dtype.itemsize,
        f"Parallel tempering with {n_replicas:,} replicas",
        "Lower n_rungs, n_ladders or n_samples." if can_resize else "Use a smaller model.",
    )


def _tuned_betas(replicas: Replicas, rate: Array) -> Array:
    """Move the betas a fraction `rate` towards the values that equalise the rejection rates."""
    betas, failures = replicas.betas, 1.001 - replicas.swap_probabilities().mean(axis=1)
    barrier = jnp.cumulative_sum(failures, include_initial=True)
    even = jnp.linspace(0, barrier[-1], len(barrier), dtype=barrier.dtype)
    # This equals jnp.interp(even, barrier, betas), but avoids compiling that function's search
    # loop.
    crossed = jnp.clip((even[:, None] - barrier[None, :-1]) / failures[None], 0, 1)
    goal = jnp.sum(crossed * jnp.diff(betas)[None], axis=1).at[-1].set(1)
    return betas + rate * (goal - betas)


def _swapped(x: Array, swaps: Bool[Array, "temperatures-1 sets"]) -> Array:
    """Exchange the entries of x at temperatures k and k + 1, wherever `swaps[k]` is true."""
    up, down = (
        jax.lax.broadcast_to_rank(jnp.pad(swaps, [ends, (0, 0)]), x.ndim)
        for ends in ((0, 1), (1, 0))
    )
    return jnp.where(up, jnp.roll(x, -1, -2), jnp.where(down, jnp.roll(x, 1, -2), x))
