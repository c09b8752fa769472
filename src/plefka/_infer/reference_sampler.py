"""The sampler against which `infer` checks its approximations."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._sample.chains import clamped_chains, for_chains, sweep_seconds
from .._sample.replica_exchange import (
    SWEEPS_PER_ROUND,
    TUNING_ROUNDS,
    ReplicaExchange,
    check_replica_memory,
    default_n_temperatures,
    tuning_rate,
)
from .._sample.replica_statistics import Replicas, Summary, Totals
from .._support.arrays import epsilon
from .._support.noise import Seed
from .bounds import rounding
from .estimates import STARTS, Inference, Question

_SETS = 2 * STARTS
_RUN_SECONDS = 0.1  # the approximate time between two checks of the clock
_MAX_SEGMENTS = 16
# If an estimate's squared distance from the samples is at most this many sampling variances, its
# error is no larger than the error of the samples.
_MAX_VARIANCES = 2


class ReferenceSampler:
    """A parallel-tempering sampler that runs in short pieces, so that `infer` can stop it.

    Half of the independent sets of replicas start in the given states, and half start at random. If
    only some of the sets find a mode, R-hat then reveals the disagreement.

    Args:
        question: The model, its temperature and its clamp.
        key: The random key.
        starts: The starting states, as `STARTS` columns.
        left: A function that returns the unused fraction of the time budget.

    Attributes:
        estimate: The sampled means, marginals and log Z.
        error: The mean standard error of the marginals.
        variance: The mean squared standard error of the marginals.
        log_z_error: The standard error of log Z.
        r_hat: The largest split R-hat.
        best_log_weight: The highest log-weight of any sample, which is a lower bound on log Z.
    """

    def __init__(
        self, question: Question, key: PRNGKeyArray, starts: Array, left: Callable[[], float]
    ) -> None:
        model = for_chains(question.model)
        self.question, self.best_log_weight = question, -np.inf
        # Seeds are drawn with NumPy, because each use of JAX's generator is another loop to
        # compile.
        self._generator = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        n_temperatures = default_n_temperatures(model)
        # This is the time of one round at one temperature.
        seconds = _SETS * SWEEPS_PER_ROUND * sweep_seconds(model)
        # A model this large will not mix anyway, so use fewer temperatures to keep the rounds short
        # enough that the sampler can stop on time.
        while n_temperatures > 4 and n_temperatures * seconds > 10 * _RUN_SECONDS:
            n_temperatures //= 2
        check_replica_memory(model, n_temperatures * _SETS)
        self._rounds_per_run = int(np.clip(_RUN_SECONDS / (n_temperatures * seconds), 1, 50))
        self._sampler, self._replicas = _start(
            question._replace(model=model), self._seeds(), n_temperatures, starts
        )
        # The totals are kept in segments of equal length, so that the early ones can be dropped.
        self._segments: list[Totals] = []
        self._runs_per_segment = 1
        self._tune(left)
        self.advance()

    def advance(self) -> None:
        """Sample two more segments, and update the estimates."""
        if len(self._segments) == _MAX_SEGMENTS:
            self._segments = [*map(_add, self._segments[::2], self._segments[1::2])]
            self._runs_per_segment *= 2
        for _ in range(2):
            runs = (self._run(rate=0) for _ in range(self._runs_per_segment))
            self._segments.append(functools.reduce(_add, runs))
        # The first fifth of the segments is discarded as additional burn-in.
        kept = self._segments[len(self._segments) // 5 :]
        middle = len(kept) // 2
        halves = (functools.reduce(_add, half) for half in (kept[:middle], kept[middle:]))
        found = jax.device_get(_summarise(self._sampler, *halves))
        self.estimate = Inference("sampling", found.means, found.marginals, float(found.log_z))
        self.error = float(np.nan_to_num(found.marginals_error.mean(), nan=np.inf))
        self.variance = float(np.mean(found.marginals_error**2))
        self.log_z_error = float(found.log_z_error)
        self.r_hat = float(np.nan_to_num(found.r_hat, nan=np.inf, posinf=np.inf))

    def distance(self, estimate: Inference) -> float:
        """Return the mean squared difference between an estimated and a sampled marginal."""
        return float(np.mean((estimate.marginals - self.estimate.marginals) ** 2))

    def accepts(self, estimate: Inference) -> bool:
        """Return whether an estimate's marginals lie within the noise of the sampled ones."""
        # If the units are independent or frozen, the only noise is rounding error.
        least = (100 * epsilon(self.question.temperature.dtype)) ** 2
        return self.distance(estimate) <= _MAX_VARIANCES * self.variance + least

    def _tune(self, left: Callable[[], float]) -> None:
        """Tune the temperatures for `TUNING_ROUNDS` rounds, or at most a fifth of the budget."""
        rounds, progress, left_at_first = 0, 0.0, left()
        while progress < 1:
            self._run(tuning_rate(1 - progress))
            rounds += self._rounds_per_run
            progress = max(rounds / TUNING_ROUNDS, 5 * (left_at_first - left()))

    def _run(self, rate: float) -> Totals:
        """Run a few rounds with this tuning rate, and return their totals."""
        rates = np.full(self._rounds_per_run, rate, self._replicas.betas.dtype)
        self._replicas, totals, best = _run(
            self._sampler, self._replicas, self._seeds(len(rates)), rates
        )
        bound = float(best) - rounding(self.question, float(best))
        self.best_log_weight = max(self.best_log_weight, bound)
        return totals

    def _seeds(self, *shape: int) -> Any:
        return tuple(self._generator.integers(2**32, size=(2, *shape), dtype=np.uint32))


@eqx.filter_jit
def _start(
    question: Question, seed: Seed, n_temperatures: int, starts: Array
) -> tuple[ReplicaExchange, Replicas]:
    chains, _ = clamped_chains(question.model, question.clamp)
    sampler = ReplicaExchange.of(chains, question.temperature)
    return sampler, sampler.start(seed, n_temperatures, _SETS, starts)


@eqx.filter_jit
def _run(
    sampler: ReplicaExchange, replicas: Replicas, seeds: Seed, rates: Any
) -> tuple[Replicas, Totals, Array]:
    def best_log_weight(replicas: Replicas) -> Array:
        allowed = sampler.coldest.model.operator.obeys(replicas.coldest_states)
        return jnp.max(jnp.where(allowed, replicas.log_weights[-1], -jnp.inf))

    replicas, totals, best = sampler.run(replicas, seeds, rates, best_log_weight)
    return replicas, totals, best.max()


@eqx.filter_jit
def _summarise(sampler: ReplicaExchange, first: Totals, second: Totals) -> Summary:
    """Return the summary without its unused fields, so that they are not compiled."""
    unused: Any = dict.fromkeys(("means_error", "swap_rates", "log_z_at_betas"))
    return sampler.summarise(first, second)._replace(**unused)


_add = jax.jit(operator.add)
