"""plefka fit --weights"""

import numpy as np

from .._data.cells import meaning
from .console import say
from .fit_run import AnyTable


def weights_of(table: AnyTable, column: str) -> np.ndarray:
    """Return the weights in a column that was set aside, and say what they were taken to mean.

    Whole numbers count copies of a row. Others are survey weights, whose scale means nothing: they
    become shares, which a fit counts by their effective number.
    """
    cells = table.aside[column]
    numbers = cells
    if cells.dtype == object:
        numbers = np.array([x if type(x) is float else np.nan for x in map(meaning, cells)])
    if len(wrong := np.flatnonzero(~(np.isfinite(numbers) & (numbers >= 0)))):
        cell = cells.tolist()[wrong[0]]
        is_missing = cell is None or cell != cell
        fault = "is missing" if is_missing else f"is {cell!r}"
        hint = " A value that --missing names is missing in this column too." * is_missing
        raise ValueError(
            f"The weight in column {column!r} {fault} in row {wrong[0] + 1:,} of the data. Give "
            f"each row a number of 0 or more; 0 leaves it out.{hint}"
        )
    if not (total := numbers.sum()):
        raise ValueError(f"Every weight in column {column!r} is 0. Give some rows a larger one.")
    shares = numbers / total
    if np.any(numbers % 1):
        worth = 1 / np.sum(shares**2)
        say(f"Note: Took {column!r} as survey weights. The rows are worth {worth:,.0f} equal ones.")
        return shares
    say(
        f"Note: The weights in {column!r} are whole numbers, so they count copies: {total:,.0f} "
        "rows in all. If they are survey weights, divide them by their sum."
    )
    return numbers
