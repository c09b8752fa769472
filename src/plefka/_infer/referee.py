"""Parallel tempering that can be asked as it goes, against which `infer` checks the others."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._models.model import AbstractModel
from .._sample import ladder
from .._sample.chains import for_chains, held_chains, sweep_seconds
from .._sample.tempering import check_room
from .._support.arrays import epsilon
from .._support.noise import Seed
from ..units._clamp import Clamp
from .bounds import rounding
from .estimates import STARTS, Estimate, Question

_SECONDS, _TUNING = 0.1, 200  # about the time of a run without a pause; and the rounds of tuning
_MOST = 16  # stretches that are kept apart
_AGREES = 2  # a squared distance of so many variances leaves an error below the sampler's own


class Referee:
    """Half of its ladders start in the given states, so that a missed valley shows in R-hat."""

    def __init__(
        self, question: Question, key: PRNGKeyArray, starts: Array, left: Callable[[], float]
    ) -> None:
        model, self.question = for_chains(question.model), question
        # Seeds are drawn on the host, since each use of JAX's generator is a loop to compile.
        self.generator = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        rungs, self.best_weight = ladder.default_rungs(model), -np.inf
        each = 2 * STARTS * ladder.SWEEPS * sweep_seconds(model)
        while rungs > 4 and rungs * each > 10 * _SECONDS:  # too large to mix in any case
            rungs //= 2
        check_room(model, rungs * 2 * STARTS)
        self.rounds = int(np.clip(_SECONDS / (rungs * each), 1, 50))
        self.tempered, self.ladders = _start(model, *question[1:], self._seeds(), rungs, starts)
        self.stretches: list[ladder.Tally] = []
        self.length = 1  # of a stretch, in runs
        done, progress, first = 0, 0.0, left()
        while progress < 1:  # by the count of rounds, or by a fifth of the budget
            self._run(np.full(self.rounds, (1 - progress) ** 2 / 4, starts.dtype))
            done += self.rounds
            progress = max(done / _TUNING, 5 * (first - left()))
        self.advance()

    def advance(self) -> None:
        """Run on. The first fifth of the whole run is left out, as more burn-in."""
        if len(self.stretches) == _MOST:
            self.stretches = [*map(_sum, self.stretches[::2], self.stretches[1::2])]
            self.length *= 2
        zeros = np.zeros(self.rounds, self.ladders.strengths.dtype)
        for _ in range(2):
            runs = (self._run(zeros) for _ in range(self.length))
            self.stretches.append(functools.reduce(_sum, runs))
        kept = self.stretches[len(self.stretches) // 5 :]
        halves = (
            functools.reduce(_sum, x) for x in (kept[: len(kept) // 2], kept[len(kept) // 2 :])
        )
        found = jax.device_get(_summarise(self.tempered, *halves))
        self.estimate = Estimate("sampling", found.means, found.marginals, float(found.log_z))
        self.error = float(np.nan_to_num(found.marginals_error.mean(), nan=np.inf))
        self.variance = float(np.mean(found.marginals_error**2))
        self.log_z_error = float(found.log_z_error)
        self.r_hat = float(np.nan_to_num(found.r_hat, nan=np.inf, posinf=np.inf))

    def distance(self, estimate: Estimate) -> float:
        """Return the mean squared difference between an estimate's marginals and the sampled."""
        return float(np.mean((estimate.marginals - self.estimate.marginals) ** 2))

    def accepts(self, estimate: Estimate) -> bool:
        """Return whether an estimate's marginals lie within the noise of the sampled ones."""
        # Where the units are independent or frozen, there is no noise but rounding.
        least = (100 * epsilon(self.question.temperature.dtype)) ** 2
        return self.distance(estimate) <= _AGREES * self.variance + least

    def _run(self, rates: np.ndarray) -> ladder.Tally:
        seeds = self._seeds(len(rates))
        self.ladders, tally, best = _run(self.tempered, self.ladders, seeds, rates)
        # One state's weight is a lower bound on Z.
        self.best_weight = max(self.best_weight, float(best) - rounding(self.question, float(best)))
        return tally

    def _seeds(self, *shape: int) -> Any:
        return tuple(self.generator.integers(2**32, size=(2, *shape), dtype=np.uint32))


@eqx.filter_jit
def _start(
    model: AbstractModel, temperature: Array, clamp: Clamp, seed: Seed, rungs: int, starts: Array
) -> tuple[ladder.Tempered, ladder.Ladders]:
    tempered = ladder.Tempered.of(held_chains(model, clamp)[0], temperature)
    return tempered, tempered.start(seed, rungs, 2 * STARTS, starts)


@eqx.filter_jit
def _run(tempered: ladder.Tempered, ladders: ladder.Ladders, seeds: Seed, rates: Any) -> Any:
    def look(ladders: ladder.Ladders, weights: Array) -> Array:
        allowed = tempered.model.operator.obeys(ladders.states[..., -1, :])
        return jnp.max(jnp.where(allowed, weights[-1], -jnp.inf))

    ladders, tally, seen = ladder.run(tempered, ladders, seeds, rates, look)
    return ladders, tally, seen.max()


@eqx.filter_jit
def _summarise(tempered: ladder.Tempered, *halves: ladder.Tally) -> ladder.Summary:
    """Return the summary without the figures that are not used, which are then not compiled."""
    unused: Any = dict.fromkeys(("means_error", "swap_rates", "rungs_log_z"))
    return ladder.summarise(tempered, *halves)._replace(**unused)


_sum = jax.jit(operator.add)
