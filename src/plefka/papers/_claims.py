"""Testing a paper's claim against a result of this run and its 95% confidence interval."""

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
    """A claim with its result and verdict: one row of the last table of `plefka reproduce`."""

    claim: str
    measure: str
    value: float
    low: float
    high: float
    verdict: str  # yes, no, exceeded (more than claimed), or unclear


def about(claim: str, measure: str, found: Interval, low: float, high: float) -> Claim:
    """Test a claim that a quantity is from `low` to `high`. It holds if the interval overlaps."""
    verdict = "exceeded" if found.low > high else "no" if found.high < low else "yes"
    return Claim(claim, measure, *found, verdict if math.isfinite(found.value) else "unclear")


def above(claim: str, measure: str, found: Interval, bound: float = 0) -> Claim:
    """Test a claim that a quantity is above `bound`. It holds if the whole interval is."""
    verdict = "yes" if found.low > bound else "no" if found.high < bound else "unclear"
    return Claim(claim, measure, *found, verdict)


def below(claim: str, measure: str, found: Interval, bound: float = 0) -> Claim:
    """Test a claim that a quantity is below `bound`. It holds if the whole interval is."""
    flipped = Interval(-found.value, -found.high, -found.low)
    return Claim(claim, measure, *found, above(claim, measure, flipped, -bound).verdict)


def percentage(successes: np.ndarray) -> Interval:
    """Return the percentage of true entries with Wilson's interval, which is valid at 0 and 100."""
    n, fraction, z = len(successes), float(np.mean(successes)), 1.96
    centre = (fraction + z**2 / (2 * n)) / (1 + z**2 / n)
    half = z * math.sqrt(fraction * (1 - fraction) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    return Interval(100 * fraction, 100 * max(centre - half, 0), 100 * min(centre + half, 1))


def bootstrap(statistic: Callable[..., float], *samples: np.ndarray, rounds: int = 400) -> Interval:
    """Return a statistic of independent samples, with its percentile bootstrap interval.

    The rows of each sample are resampled separately.
    """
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
