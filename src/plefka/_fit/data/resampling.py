"""Random reweightings of a table, by single rows or by blocks of autocorrelated rows.

The functions run on the host, and return weights for the distinct rows in `inputs.data`.
"""

from typing import Any

import numpy as np

from .inputs import Inputs
from .reweighting import families


def resample(inputs: Inputs, generator: np.random.Generator) -> np.ndarray:
    """Draw rows or blocks with replacement. A block may wrap around the end of the table."""
    length, total = inputs.memory.block_length, inputs.weights.sum()
    if length == 1:
        counts = inputs.rows.counts
        return generator.multinomial(round(total), counts / counts.sum())
    # Draw fewer blocks than the table has, which makes the resamples vary more. This compensates
    # for two underestimates of the variance: blocks cut the correlations at their ends, and a
    # variance estimated from few blocks is too small.
    rows = np.count_nonzero(inputs.weights)
    starts = generator.integers(rows, size=round(inputs.memory.captured * (rows / length - 2)))
    edges = np.bincount(starts, minlength=2 * rows) - np.bincount(starts + length, None, 2 * rows)
    drawn = merged(inputs, _spread(inputs, np.cumsum(edges).reshape(2, rows).sum(axis=0)))
    return drawn * total / drawn.sum()


def subset(inputs: Inputs, fraction: float, generator: np.random.Generator) -> np.ndarray:
    """Draw a fraction of the rows or blocks, without replacement.

    If the weights are whole numbers and the block length is 1, each copy of a row is drawn
    separately. Otherwise a row is kept or dropped with all its weight.
    """
    length, weights = inputs.memory.block_length, inputs.weights
    if length == 1 and np.abs(weights - np.rint(weights)).max() < 1e-3:
        counts = np.rint(inputs.rows.counts).astype(np.int64)
        return generator.multivariate_hypergeometric(counts, max(round(fraction * counts.sum()), 1))
    blocks = block_numbers(np.count_nonzero(weights), length)
    kept = generator.permutation(blocks[-1] + 1) < max(round(fraction * (blocks[-1] + 1)), 1)
    return merged(inputs, _spread(inputs, np.roll(kept[blocks], generator.integers(length))))


def partition(inputs: Inputs, count: int, generator: np.random.Generator) -> np.ndarray:
    """Split rows, blocks or clusters of similar sequences into `count` random folds.

    The folds have about the same size. Each row of the result holds the weights of one fold.
    """
    if inputs.is_alignment and inputs.measured is None:
        weights, cells = inputs.rows.counts, np.asarray(inputs.rows.cells)
        numbers = np.zeros(len(weights), int)
        numbers[weights > 0] = families(cells.reshape(len(weights), -1)[weights > 0])
        owners = generator.permutation(numbers.max() + 1)[numbers] % count
        return weights * (owners == np.arange(count)[:, None])
    if (length := inputs.memory.block_length) > 1:
        blocks = block_numbers(np.count_nonzero(inputs.weights), length)
        owners = _spread(inputs, generator.permutation(blocks[-1] + 1)[blocks] % count)
        return np.array([merged(inputs, owners == part) for part in range(count)])
    weights = inputs.rows.counts
    whole = np.floor(weights)
    if whole.sum() <= 1e6:
        owners = np.repeat(np.arange(len(weights)), whole.astype(int))
        slots = owners * count + generator.permutation(len(owners)) % count
        parts = np.bincount(slots, minlength=count * len(weights)).reshape(-1, count).astype(float)
    else:
        parts = generator.multinomial(whole.astype(np.int64), [1 / count] * count).astype(float)
    parts[np.arange(len(weights)), generator.integers(count, size=len(weights))] += weights - whole
    return parts.T


def block_numbers(rows: Any, length: int) -> np.ndarray:
    """Return the block number of each row, for nearly equal blocks of at least `length` rows."""
    return np.arange(rows) * max(rows // length, 1) // rows


def merged(inputs: Inputs, copies: Any) -> np.ndarray:
    """Return the weights of the distinct rows, if each original row is taken `copies` times."""
    return np.bincount(inputs.places, inputs.weights * copies, inputs.rows.weights.size)


def _spread(inputs: Inputs, values: np.ndarray) -> np.ndarray:
    """Assign the values to the rows of positive weight, and zero to the other rows."""
    spread = np.zeros(len(inputs.weights), values.dtype)
    spread[inputs.weights > 0] = values
    return spread
