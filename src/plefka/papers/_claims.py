"""A paper's claim, held against a figure of this run and its 95% confidence interval."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Interval(NamedTuple):
    """An estimate and its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Claim:
    """One row of the closing table."""

    claim: str
    measure: str
    value: float
    low: float
    high: float
    verdict: str  # yes, no, exceeded (more than claimed), or unclear


def about(claim: str, measure: str, found: Interval, low: float, high: float) -> Claim:
    """A claim that a gain lies in a range. It holds if the interval meets that range."""
    verdict = "exceeded" if found.low > high else "no" if found.high < low else "yes"
    return Claim(claim, measure, *found, verdict if math.isfinite(found.value) else "unclear")


def above(claim: str, measure: str, found: Interval, bound: float = 0) -> Claim:
    """A claim that a quantity exceeds a bound. It holds if the whole interval does."""
    verdict = "yes" if found.low > bound else "no" if found.high < bound else "unclear"
    return Claim(claim, measure, *found, verdict)


def below(claim: str, measure: str, found: Interval, bound: float = 0) -> Claim:
    """A claim that a quantity stays under a bound."""
    flipped = Interval(-found.value, -found.high, -found.low)
    return Claim(claim, measure, *found, above(claim, measure, flipped, -bound).verdict)


def percentage(successes: np.ndarray) -> Interval:
    """The percentage of true entries, with Wilson's interval, which is sound at 0 and 100 too."""
    n, share, z = len(successes), float(np.mean(successes)), 1.96
    centre = (share + z**2 / (2 * n)) / (1 + z**2 / n)
    half = z * math.sqrt(share * (1 - share) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    return Interval(100 * share, 100 * max(centre - half, 0), 100 * min(centre + half, 1))


def bootstrap(statistic: Callable[..., float], *samples: np.ndarray, rounds: int = 400) -> Interval:
    """The percentile interval of a statistic of independent samples, each resampled by rows."""
    generator = np.random.default_rng(0)

    def resampled() -> list[np.ndarray]:
        return [sample[generator.integers(len(sample), size=len(sample))] for sample in samples]

    if min(map(len, samples)) == 0:
        return Interval(math.nan, math.nan, math.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        value = float(statistic(*samples))
        draws = np.array([statistic(*resampled()) for _ in range(rounds)], float)
    draws = draws[~np.isnan(draws)]
    if min(map(len, samples)) < 2 or len(draws) < rounds / 2:
        return Interval(value, -math.inf, math.inf)
    low, high = np.percentile(draws, [2.5, 97.5], method="inverted_cdf")
    return Interval(value, float(low), float(high))
