"""`plefka fit --weights`: read the weights of the rows from a column."""

import numpy as np

from .._data.cells import meaning
from .console import say
from .fit_run import AnyTable


def weights_of(table: AnyTable, column: str) -> np.ndarray:
    """Return the weights in a column of `table.aside`, and print how they were interpreted.

    Whole numbers count copies of a row. Other numbers are survey weights, whose scale is arbitrary.
    These are normalised to sum to 1, and the fit then uses their effective sample size.
    """
    cells, column = table.aside[column], table._aside_names[column]
    numbers = cells
    if cells.dtype == object:
        numbers = np.array([x if type(x) is float else np.nan for x in map(meaning, cells)])
    if len(wrong := np.flatnonzero(~(np.isfinite(numbers) & (numbers >= 0)))):
        cell = cells.tolist()[wrong[0]]
        is_missing = cell is None or cell != cell
        fault = "is missing" if is_missing else f"is {cell!r}"
        hint = " Note that --missing also applies to this column." * is_missing
        raise ValueError(
            f"The weight in column {column!r} {fault} in row {wrong[0] + 1:,} of the data. Give "
            f"each row a weight of 0 or more. A weight of 0 leaves the row out.{hint}"
        )
    if not (total := numbers.sum()):
        raise ValueError(
            f"Every weight in column {column!r} is 0. Give at least one row a positive weight."
        )
    fractions = numbers / total
    if np.any(numbers % 1):
        effective = 1 / np.sum(fractions**2)
        say(
            f"Note: The weights in {column!r} are not all whole numbers, so they are treated as "
            f"survey weights. The effective sample size is {effective:,.0f} rows."
        )
        return fractions
    say(
        f"Note: The weights in {column!r} are whole numbers, so they are treated as counts, which "
        f"gives {total:,.0f} rows in all. If they are survey weights, divide them by their sum."
    )
    return numbers
