"""Sampling from a fitted model, and checking that the samples resemble the data.

A fitted model can put most of its probability in a mode that is far from the data. The held-out
pseudolikelihood cannot detect this, because it involves only states that differ from a row of the
data in one unit.
"""

import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..._kinetic.simulate import simulate
from ..._models.kinetic_ising import KineticIsing
from ..._models.model import AbstractModel
from ..._sample.chains import sweep_seconds
from ..._sample.importance import annealed_importance_sampling
from ..._sample.replica_exchange import SWEEPS_PER_ROUND, default_n_temperatures
from ..._sample.sample import sample
from ..._sample.tempering import parallel_tempering
from .enumerated import MAX_ENUMERATED, exact_statistics

UNLIKE = "The model does not reproduce the data"
_OLD_UNLIKE = "The model does not generate its data"  # in fits saved by earlier releases
_GROUPS = 16  # The spread between these independent groups of chains gives the standard errors.
_SECONDS = 2  # the approximate time budget of each sampler
_SIGMAS = 3
_SIMULATED_CELLS = 2**23


class Drawn(NamedTuple):
    """NumPy samples of shape `(rounds, groups, n)`, and an estimate of log Z if one was made."""

    states: np.ndarray
    log_z: float = np.nan
    log_z_error: float = np.nan

    def average(self, values: np.ndarray) -> tuple[Any, Any]:
        """Return the mean of `values`, which has an entry per sample, and its standard error."""
        means = values.mean(axis=0, dtype=float)
        return means.mean(axis=0), means.std(axis=0, ddof=1) / _GROUPS**0.5


def cooled(model: AbstractModel, key: PRNGKeyArray) -> Drawn:
    """Draw samples with `sample` and its default burn-in, which cools the chains."""
    sweeps = _SECONDS / sweep_seconds(model)
    chains = _GROUPS * int(np.clip(sweeps / 400 / _GROUPS, 2, 64))
    rounds = int(np.clip(sweeps / 8 / chains, 16, 100))
    with warnings.catch_warnings(action="ignore"):  # Stuck chains give large standard errors.
        states = sample(model, key, rounds * chains, n_chains=chains, thin=4)
    return Drawn(np.asarray(states).reshape(-1, _GROUPS, len(model.fields)))


def tempered(model: AbstractModel, key: PRNGKeyArray) -> Drawn | None:
    """Draw by parallel tempering, which weights the modes correctly. Return None if too slow."""
    sweeps = SWEEPS_PER_ROUND * default_n_temperatures(model) * _GROUPS  # per round
    rounds = _SECONDS / (2 * sweeps * sweep_seconds(model))  # The burn-in doubles the time.
    if rounds < 50:
        return None
    with warnings.catch_warnings(action="ignore"):
        found = parallel_tempering(model, key, _GROUPS * min(int(rounds), 4000))
    states = np.asarray(found.samples).reshape(-1, _GROUPS, len(model.fields))
    return Drawn(states, float(found.log_z), float(found.log_z_error))


def simulated(model: KineticIsing, key: PRNGKeyArray) -> Drawn:
    """Simulate a kinetic model, and discard the first fifth of each run as burn-in."""
    steps = int(np.clip(_SIMULATED_CELLS / _GROUPS / len(model.fields), 500, 5000))
    runs = jax.vmap(lambda key: simulate(model, key, steps))(jax.random.split(key, _GROUPS))
    return Drawn(np.asarray(runs).swapaxes(0, 1)[steps // 5 :])


def with_log_z(model: AbstractModel, key: PRNGKeyArray) -> Drawn:
    """Draw the best samples that a few seconds allow, together with an estimate of log Z."""
    if (drawn := tempered(model, key)) is not None:
        return drawn
    steps = int(np.clip(_SECONDS / 32 / sweep_seconds(model), 100, 2000))
    sampled = annealed_importance_sampling(model, key, n_chains=32, steps=steps)
    return Drawn(cooled(model, key).states, float(sampled.log_z), float(sampled.standard_error))


class Activity(NamedTuple):
    """Each spin's probability of +1, the variance of the count of +1 spins, and their errors."""

    rates: np.ndarray
    variance: float
    rates_error: Any = 0.0
    count_error: float = 0.0
    variance_error: float = 0.0

    @classmethod
    def of_moments(cls, means: Any, covariance: Any, size: float = np.inf) -> "Activity":
        rates, variance = (1 + np.asarray(means, float)) / 2, max(np.sum(covariance) / 4, 0)
        spread = np.maximum(rates * (1 - rates), 1 / size)
        errors = (
            np.sqrt(spread / size),
            np.sqrt((variance + 1) / size),
            variance * (8 / size) ** 0.5,
        )
        return cls(rates, variance, *errors)

    @classmethod
    def of_draws(cls, drawn: Drawn) -> "Activity":
        counts = np.sum(drawn.states > 0, axis=2)
        (rates, rates_error), (count, count_error) = map(drawn.average, (drawn.states > 0, counts))
        variance, variance_error = drawn.average((counts - count) ** 2)
        return cls(rates, variance, rates_error, count_error, variance_error)


class Observed(NamedTuple):
    """The statistics of the data that samples from a fitted model are compared with."""

    centres: Any  # the mean of each spin, or the frequencies of each column's states
    total_variance: Any  # the variance of the sum of the spins
    size: Any  # the number of rows, or their effective number


def how_unlike(model: Any, data: Observed, key: PRNGKeyArray) -> str | None:
    """Describe how the samples of the model differ from the data, or return None if they agree."""
    if np.ndim(data.centres) > 1:
        return _unlike_states(model, np.asarray(data.centres, float), float(data.size), key)
    wanted = Activity.of_moments(data.centres, float(data.total_variance), float(data.size))
    if isinstance(model, KineticIsing):
        return complaint(Activity.of_draws(simulated(model, key)), wanted)
    return _unlike_spins(model, wanted, key)


def _unlike_spins(model: Any, data: Activity, key: PRNGKeyArray) -> str | None:
    if len(model.fields) <= MAX_ENUMERATED:
        exact = exact_statistics(model)
        return complaint(Activity.of_moments(exact.means, exact.covariance), data)
    for draw in cooled, tempered:
        if (drawn := draw(model, key)) and (found := complaint(Activity.of_draws(drawn), data)):
            return found
    return None


def complaint(model: Activity, data: Activity) -> str | None:
    """Describe the first statistic on which the model and the data clearly differ, if any.

    A difference counts if it exceeds three standard errors plus a fixed fraction of the scale of
    the statistic.
    """
    spread, counts = data.rates * (1 - data.rates), (model.rates.sum(), data.rates.sum())
    noise = _SIGMAS * np.hypot(model.count_error, data.count_error)
    if not abs(np.subtract(*counts)) <= noise + 0.03 * spread.sum():
        return (
            f"its samples have {counts[0]:.3g} active units (spins at +1) per row, but the data "
            f"has {counts[1]:.3g}"
        )
    noise = _SIGMAS * np.hypot(model.variance_error, data.variance_error)
    if not abs(model.variance - data.variance) <= noise + 0.25 * data.variance + 0.01:
        return (
            "the number of active units (spins at +1) per row has a standard deviation of "
            f"{model.variance**0.5:.3g} in its samples, but {data.variance**0.5:.3g} in the data"
        )
    return _missed(model.rates, data.rates, np.hypot(model.rates_error, data.rates_error), 0.05)


def _unlike_states(
    model: AbstractModel, frequencies: np.ndarray, size: float, key: PRNGKeyArray
) -> str | None:
    """Compare the frequency of each state, for columns that are categorical or ordinal."""
    drawn, table = cooled(model, key), model.state_table("A fit")
    levels = range(frequencies.shape[1]) if table.states is None else np.asarray(table.states[0])
    found, errors = np.stack([np.array(drawn.average(drawn.states == x)) for x in levels], axis=-1)
    noise = np.sqrt(errors**2 + frequencies * (1 - frequencies) / size)
    # The tolerance is wide, because pseudolikelihood matches these frequencies only roughly.
    return _missed(found, frequencies, noise, 0.5)


def _missed(found: np.ndarray, wanted: np.ndarray, noise: Any, fraction: float) -> str | None:
    miss, noise, spread = map(rms, (found - wanted, noise, wanted * (1 - wanted)))
    if miss <= _SIGMAS * noise + fraction * spread:
        return None
    return (
        f"the frequencies of the values in its samples differ from those in the data by "
        f"{miss:.2g} (RMS), while the sampling error is only {noise:.2g}"
    )


def rms(values: Any) -> float:
    """Return the root mean square, or zero if there are no values."""
    return float(np.sqrt(np.mean(np.square(values)))) if np.size(values) else 0.0


def is_unlike(warning: str) -> bool:
    """Return whether a warning says that the model does not reproduce the data."""
    return warning.startswith((UNLIKE, _OLD_UNLIKE))


def as_warning(fault: str) -> str:
    """Return the warning for a difference that `how_unlike` found."""
    return (
        f"{UNLIKE}: {fault}. Do not rely on its samples. Interpret its couplings only as the "
        "effect of one column on another when all the other columns are fixed."
    )
