"""How far back the rows of a table remember each other. Runs on the host.

The columns, and some products of them, are summed over blocks of 1, 2, 4, ... rows. The rows have
memory if neighbouring blocks are correlated, and blocks for resampling must be several times as
long as the longest for which that is so.

A table that was merely sorted has correlated neighbours too, but its rows are still independent.
It is recognised in three ways: by a column that only rises or falls, by copies of a row that all
stand together, and by a correlation that does not fade with distance.

A short recording that barely moves shows the same signs. It is told from a sorted table by its
cells, which change one at a time and then stay.
"""

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from ..._support.checks import check_count

_FALSE_ALARMS = 0.002  # the share of tables of independent rows in which memory may be found
_FEWEST_BLOCKS = 8  # into which an estimated length cuts the rows
_FEWEST_GIVEN = 5  # the same for a given length: one block for each fold
_FEWEST_TESTED = 24  # blocks, whose correlation could still be told from chance
_TREND_BLOCKS = 16  # a correlation between blocks so long is a trend
_CELLS, _FEWEST_READ = 2**23, 2**13  # of a larger table, only the first rows are read
_ROUGH_CELLS = 2**16  # which take a few milliseconds


class Memory(NamedTuple):
    """The block length for a table, and what its rows are worth. The default is no memory.

    The two times are integrated autocorrelation times: the number of rows that are worth one
    independent row, on average over the columns or their pairs.
    """

    block_length: int = 1
    time_of_means: float = 1.0
    time_of_pairs: float = 1.0
    captured: float = 1.0  # the share of the slowest statistic's variance that lies within blocks


def estimate_memory(
    cells: Any, places: np.ndarray, weights: np.ndarray, given: Any, *, roughly: bool = False
) -> Memory:
    """Measure the memory of the rows `cells[places]`, in which 0 is a missing cell.

    `given` is the block length, or None to choose one. Rows of weight zero are passed over.
    `roughly` reads only a sample of a large table's columns. That is enough for the two times,
    which are averages, but the blocks may be too short for the slowest column.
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
    # With under four columns, the rows of a list often differ from the next in one cell by chance.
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
    """Refuse a length that is no count, or that leaves too few blocks."""
    length = check_count(given, "block_length")
    if length > (longest := max(rows // _FEWEST_GIVEN, 1)):
        raise ValueError(
            f"block_length is {length:,}, which cuts {rows:,} rows into fewer than "
            f"{_FEWEST_GIVEN} blocks. Pass at most {longest:,}."
        )
    return length


def _is_list_of_counts(table: np.ndarray) -> bool:
    """Whether the table looks like distinct rows that were each repeated by their own count."""
    starts = np.flatnonzero(np.r_[True, (table[1:] != table[:-1]).any(axis=1)])
    if len(starts) > len(table) / 2 or not np.ptp(np.diff(starts, append=len(table))):
        return False
    return len({row.tobytes() for row in table[starts]}) == len(starts)


def _barely_moves(table: np.ndarray, keys: np.ndarray) -> bool:
    """Whether cells mostly change one at a time, and hardly ever in two rows running.

    Among independent rows, whatever their chances, at least half of a column's changes are followed
    at once by another. Only the columns that the rows are sorted by, the `keys`, are exempt.
    """
    changes = table[1:] != table[:-1]
    if np.count_nonzero(changes) >= 1.5 * np.count_nonzero(changes.any(axis=1)):
        return False
    changes = changes[:, ~keys]
    return bool(np.count_nonzero(changes[1:] & changes[:-1]) < np.count_nonzero(changes) / 10)


def _sort_keys(table: np.ndarray) -> np.ndarray:
    """Find the columns by which the rows are sorted. The first key may be the rows' sum."""
    steps = np.diff(table, axis=0)
    totals = np.sign(steps.sum(axis=1, dtype=np.int32)).astype(steps.dtype)
    steps, keys = np.c_[steps, totals], np.zeros(table.shape[1] + 1, bool)
    while (new := ~keys & ~((steps > 0).any(axis=0) & (steps < 0).any(axis=0))).any():
        keys |= new
        steps = steps[~steps[:, new].any(axis=1)]  # the next key orders only the ties
    return keys[:-1]


def _series(table: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each row's part in some statistics, of shape `(2, n + 1, rows)`.

    The first half has the columns and their sum. The second has products: of each column with the
    next slowest, so that the slowest pair is among them, and of the sum with itself.
    """

    def standardised(x: np.ndarray, seen: Any) -> np.ndarray:
        shares = np.broadcast_to(weights * seen, x.shape)
        means = _dots(x, shares) / np.maximum(shares.sum(axis=1), 1e-30)
        x = (x - means[:, None]) * seen
        sizes = np.sqrt(x**2 @ weights)
        varies = sizes > 1e-4 * np.abs(means) * weights.sum() ** 0.5  # by more than rounding
        return x * np.divide(1, sizes, out=np.zeros_like(sizes), where=varies)[:, None]

    cells = np.ascontiguousarray(table.T)
    columns = standardised(cells.astype(np.float32), cells != 0)
    columns = columns[np.argsort(_dots(columns[:, 1:], columns[:, :-1]))]
    total = standardised(columns.sum(axis=0, keepdims=True), True)
    products = np.r_[columns * np.roll(columns, 1, axis=0), total**2]
    return weights * np.stack([np.r_[columns, total], standardised(products, True)])


def _reach(series: np.ndarray) -> int:
    """Return the length of the longest blocks whose neighbours are correlated, or 0 if none are.

    Each series is tested alone, and each half of them together.
    """

    def with_totals(x: np.ndarray) -> np.ndarray:
        return np.concatenate([x, x.sum(axis=1, keepdims=True)], axis=1)

    rows = series.shape[-1]
    lengths = 2 ** np.arange((rows // _FEWEST_TESTED).bit_length())
    threshold = -NormalDist().inv_cdf(_FALSE_ALARMS / (len(lengths) * 2 * (series.shape[1] + 1)))
    # Groups that follow each other, or a slow drift, add about the same covariance at every lag.
    # It has fallen somewhat at the lag at which it is measured, so twice that is discounted.
    long = _block_sums(series, rows // _TREND_BLOCKS) / (rows // _TREND_BLOCKS)
    trend = 2 * np.maximum(with_totals(np.mean(long[..., 1:] * long[..., :-1], axis=-1)), 0)
    reach, sums = 0, series
    for length in lengths.tolist():
        excess = with_totals(sums[..., 1:] * sums[..., :-1]) - trend[..., None] * length**2
        # The spread of the terms themselves keeps one coincidence of rare events from counting.
        by_chance = with_totals(_dots(sums, sums) ** 2) / sums.shape[-1]
        noise = np.sqrt(np.maximum(_dots(excess, excess), by_chance))
        reach = length if np.any(excess.sum(axis=-1) > threshold * noise) else reach
        sums = sums[..., :-1:2] + sums[..., 1::2]
    return reach


def _at_length(series: np.ndarray, length: int) -> Memory:
    """Measure the autocorrelation times from half blocks and their neighbours."""
    sums = _block_sums(series, length // 2)
    times = _dots(sums, sums) + 2 * _dots(sums[..., 1:], sums[..., :-1])
    times /= 1 - 3 / sums.shape[-1]  # what subtracting the mean took away
    varies = series[:, :-1].any(axis=-1)
    means, pairs = np.maximum((times[:, :-1] * varies).sum(1) / np.maximum(varies.sum(1), 1), 1)
    # If correlations fade geometrically, this much of the variance crosses the ends of blocks.
    slowest = max(float(times.max()), 1)
    lost = (slowest - 1 / slowest) / (2 * length)
    return Memory(length, float(means), float(pairs), max(1 - lost, 0.5))


def _block_sums(series: np.ndarray, length: int) -> np.ndarray:
    count = series.shape[-1] // length
    return series[..., : count * length].reshape(*series.shape[:-1], count, length).sum(axis=-1)


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", a, b)
