"""Estimating the autocorrelation between the rows of a table. Runs on the host.

The code calls this autocorrelation the "memory" of the rows. The columns, and some of their
products, are summed over blocks of 1, 2, 4, ... rows. The rows are autocorrelated if the sums of
neighbouring blocks are correlated. Blocks for resampling must be several times as long as the
longest blocks that show such a correlation.

In a table that was merely sorted, neighbouring rows are also correlated, although the samples are
independent. A sorted table is recognised by any of three signs: a column only rises or only falls,
all copies of each row are adjacent, or the correlation does not decay with distance.

A short recording that hardly changes shows the same signs. It differs from a sorted table in that
its values change one at a time, and then stay the same for a while.
"""

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from ..._support.checks import check_count
from ..._support.options import option

_FALSE_ALARMS = 0.002  # the allowed probability of finding autocorrelation in independent rows
_FEWEST_BLOCKS = 8  # An estimated block length leaves at least this many blocks.
_FEWEST_GIVEN = 5  # A block length from the user must leave one block for each fold.
_FEWEST_TESTED = 24  # With fewer blocks, a correlation cannot be distinguished from chance.
_TREND_BLOCKS = 16  # If the table is cut into only this many blocks, correlation means a trend.
# Only the start of a large table is read: about this many values, but at least this many rows.
_CELLS, _FEWEST_READ = 2**23, 2**13
_ROUGH_CELLS = 2**16  # Reading this many values takes a few milliseconds.


class Memory(NamedTuple):
    """The block length and autocorrelation times of a table. The defaults mean independent rows.

    An integrated autocorrelation time is the number of rows that are equivalent to one independent
    row.

    Attributes:
        block_length: The number of consecutive rows to hold out or resample together.
        time_of_means: The integrated autocorrelation time, averaged over the columns.
        time_of_pairs: The integrated autocorrelation time, averaged over products of two columns.
        captured: The fraction of the variance of the slowest statistic that blocks of this length
            preserve.
    """

    block_length: int = 1
    time_of_means: float = 1.0
    time_of_pairs: float = 1.0
    captured: float = 1.0


def estimate_memory(
    cells: Any, places: np.ndarray, weights: np.ndarray, given: Any, *, roughly: bool = False
) -> Memory:
    """Measure the autocorrelation of the rows `cells[places]`, in which 0 is a missing value.

    `given` is the block length, or None to choose one. Rows of zero weight are skipped. With
    `roughly`, only some columns of a large table are read. That is enough for the two
    autocorrelation times, which are averages, but the blocks may be too short for the slowest
    column.
    """
    places, weights = places[weights > 0], weights[weights > 0]
    if given is not None and check_block_length(given, len(places)) == 1:
        return Memory()
    most = _ROUGH_CELLS if roughly else _CELLS
    read = max(most // cells.shape[1], _FEWEST_READ, _FEWEST_BLOCKS * (given or 1))
    table, weights = np.asarray(cells[places[:read]]), weights[:read].astype(np.float32)
    if given is not None:
        return _at_length(_series(table, weights), int(given))
    if len(table) < _FEWEST_TESTED or (keys := _sort_keys(table)).all():
        return Memory()
    barely_moves = _barely_moves(table, keys)
    # With fewer than four columns, consecutive distinct rows often differ in one value by chance.
    if _is_list_of_counts(table) and not (barely_moves and table.shape[1] >= 4):
        return Memory()
    columns = np.flatnonzero(~keys)[:: -(-table.size // most) if roughly else 1]
    series, longest = _series(table[:, columns], weights), len(table) // _FEWEST_BLOCKS
    if not (reach := _reach(series) or barely_moves * longest):
        return Memory()
    found = _at_length(series, min(4 * reach, longest))
    while found.captured < 0.75 and found.block_length < longest:
        found = _at_length(series, min(2 * found.block_length, longest))
    return found


def check_block_length(given: Any, rows: int) -> int:
    """Return the block length. Raise an error unless it is a count that leaves enough blocks."""
    length = check_count(given, "block_length")
    if length > (longest := max(rows // _FEWEST_GIVEN, 1)):
        raise ValueError(
            f"{option('block_length')} is {length:,}, which cuts the {rows:,} rows into fewer than "
            f"{_FEWEST_GIVEN} blocks. Pass at most {longest:,}."
        )
    return length


def _is_list_of_counts(table: np.ndarray) -> bool:
    """Return whether the table looks like distinct rows, each repeated some number of times."""
    starts = np.flatnonzero(np.r_[True, (table[1:] != table[:-1]).any(axis=1)])
    if len(starts) > len(table) / 2 or not np.ptp(np.diff(starts, append=len(table))):
        return False
    return len({row.tobytes() for row in table[starts]}) == len(starts)


def _barely_moves(table: np.ndarray, keys: np.ndarray) -> bool:
    """Return whether values mostly change one at a time, and rarely in two consecutive rows.

    If the rows are independent, then whatever their distribution, at least half of the changes in a
    column are followed at once by another change. The only exceptions are the `keys`, the columns
    by which the rows are sorted.
    """
    changes = table[1:] != table[:-1]
    if np.count_nonzero(changes) >= 1.5 * np.count_nonzero(changes.any(axis=1)):
        return False
    changes = changes[:, ~keys]
    return bool(np.count_nonzero(changes[1:] & changes[:-1]) < np.count_nonzero(changes) / 10)


def _sort_keys(table: np.ndarray) -> np.ndarray:
    """Find the columns by which the rows are sorted. The first key may be the sum of each row."""
    steps = np.diff(table, axis=0)
    totals = np.sign(steps.sum(axis=1, dtype=np.int32)).astype(steps.dtype)
    steps, keys = np.c_[steps, totals], np.zeros(table.shape[1] + 1, bool)
    while (new := ~keys & ~((steps > 0).any(axis=0) & (steps < 0).any(axis=0))).any():
        keys |= new
        steps = steps[~steps[:, new].any(axis=1)]  # The next key orders only the ties.
    return keys[:-1]


def _series(table: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the contribution of each row to some statistics, with shape `(2, n + 1, rows)`.

    The first half holds the columns and their sum. The second half holds the square of that sum,
    and the product of each column with the next slowest column, so that the slowest pair is
    included.
    """

    def standardised(x: np.ndarray, seen: Any) -> np.ndarray:
        seen_weights = np.broadcast_to(weights * seen, x.shape)
        means = _dots(x, seen_weights) / np.maximum(seen_weights.sum(axis=1), 1e-30)
        x = (x - means[:, None]) * seen
        sizes = np.sqrt(x**2 @ weights)
        varies = sizes > 1e-4 * np.abs(means) * weights.sum() ** 0.5  # ignores mere rounding
        return x * np.divide(1, sizes, out=np.zeros_like(sizes), where=varies)[:, None]

    cells = np.ascontiguousarray(table.T)
    columns = standardised(cells.astype(np.float32), cells != 0)
    columns = columns[np.argsort(_dots(columns[:, 1:], columns[:, :-1]))]
    total = standardised(columns.sum(axis=0, keepdims=True), True)
    products = np.r_[columns * np.roll(columns, 1, axis=0), total**2]
    return weights * np.stack([np.r_[columns, total], standardised(products, True)])


def _reach(series: np.ndarray) -> int:
    """Return the length of the longest blocks whose neighbours are correlated, or 0 if none are.

    Each series is tested separately, and the series in each half are also tested jointly.
    """

    def with_totals(x: np.ndarray) -> np.ndarray:
        return np.concatenate([x, x.sum(axis=1, keepdims=True)], axis=1)

    rows = series.shape[-1]
    lengths = 2 ** np.arange((rows // _FEWEST_TESTED).bit_length())
    threshold = -NormalDist().inv_cdf(_FALSE_ALARMS / (len(lengths) * 2 * (series.shape[1] + 1)))
    # A slow drift, or groups of rows that follow each other, add about the same covariance at every
    # lag. It is measured at a long lag, where it has decayed somewhat, so twice it is subtracted.
    long = _block_sums(series, rows // _TREND_BLOCKS) / (rows // _TREND_BLOCKS)
    trend = 2 * np.maximum(with_totals(np.mean(long[..., 1:] * long[..., :-1], axis=-1)), 0)
    reach, sums = 0, series
    for length in lengths.tolist():
        excess = with_totals(sums[..., 1:] * sums[..., :-1]) - trend[..., None] * length**2
        # The noise includes the spread of the terms themselves, so that a single coincidence of
        # rare events is not significant.
        by_chance = with_totals(_dots(sums, sums) ** 2) / sums.shape[-1]
        noise = np.sqrt(np.maximum(_dots(excess, excess), by_chance))
        reach = length if np.any(excess.sum(axis=-1) > threshold * noise) else reach
        sums = sums[..., :-1:2] + sums[..., 1::2]
    return reach


def _at_length(series: np.ndarray, length: int) -> Memory:
    """Measure the autocorrelation times from half blocks and their neighbours."""
    sums = _block_sums(series, length // 2)
    times = _dots(sums, sums) + 2 * _dots(sums[..., 1:], sums[..., :-1])
    times /= 1 - 3 / sums.shape[-1]  # This corrects the bias from subtracting the mean.
    varies = series[:, :-1].any(axis=-1)
    means, pairs = np.maximum((times[:, :-1] * varies).sum(1) / np.maximum(varies.sum(1), 1), 1)
    # If correlations decay geometrically, this fraction of the variance is lost at block ends.
    slowest = max(float(times.max()), 1)
    lost = (slowest - 1 / slowest) / (2 * length)
    return Memory(length, float(means), float(pairs), max(1 - lost, 0.5))


def _block_sums(series: np.ndarray, length: int) -> np.ndarray:
    count = series.shape[-1] // length
    return series[..., : count * length].reshape(*series.shape[:-1], count, length).sum(axis=-1)


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", a, b)
