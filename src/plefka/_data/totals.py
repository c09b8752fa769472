"""Detection of rows of totals, which would otherwise be read as one more sample or spike."""

import re
from dataclasses import replace

import numpy as np

from .._support.options import option
from .cells import is_filled, meaning, spelled
from .grid import Grid, is_sparse

SUMMARY = re.compile(r"((grand |sub)?totals?|sum(me)?|mean|median|average|gesamt):?", re.IGNORECASE)
_SAMPLE = 100
_LAST = 3  # the number of final rows that are checked for a label such as Total


def check_totals(grid: Grid) -> None:
    """Raise an error if a first or last row is labelled as a summary, or is the sum of the rest."""
    count = grid.cells.shape[0]
    if is_sparse(grid.cells) or count < 3:
        return
    for row in [0, *range(count - _LAST, count)]:
        (cells,) = replace(grid, cells=grid.cells[[row]]).rows(1)
        label = _summary_label(grid, cells)
        if label or (row in (0, count - 1) and count > 3 and _adds_up(grid, row, cells)):
            reason = f"is labelled {label!r}" if label else "is the sum of the other rows"
            raise ValueError(
                f"There seems to be a row of totals on {grid.place(row)}, because it {reason}. "
                "Remove it, or it would be counted as data."
            )


def check_total_spins(turned: Grid) -> None:
    """Raise an error if one of the last columns of a transposed table has a name such as Total.

    These columns were the last rows of the file.
    """
    if name := next(filter(SUMMARY.fullmatch, turned.labels[-_LAST:]), None):
        raise ValueError(
            f"The row {name!r} seems to hold totals rather than a variable. Leave it out with the "
            f"{option('exclude')} option. If it is a variable, select it with the "
            f"{option('columns')} option."
        )


def _summary_label(grid: Grid, cells: list) -> str | None:
    """Return the row's first filled cell, if it is a word such as Total among IDs or blanks."""
    j = next((j for j, cell in enumerate(cells) if is_filled(cell)), 0)
    if not SUMMARY.fullmatch(label := spelled(cells[j])):
        return None
    others, which = grid.column(j)
    answers = np.array([is_filled(x) and not SUMMARY.fullmatch(spelled(x)) for x in others])
    is_once = np.count_nonzero(which == others.index(cells[j])) == 1
    # In a column whose labels recur, Average or Total may be a real answer.
    return label if is_once and answers.sum() == answers[which].sum() else None


def _adds_up(grid: Grid, row: int, cells: list) -> bool:
    """Return whether a row's numbers are the totals of their columns.

    For a column with fractional values, the number of its entries also counts as a total. One cell
    may fail to match, since it could be an index.
    """
    sums = misses = 0
    for j, total in enumerate(map(meaning, cells)):
        if type(total) is not float:
            continue
        rest = _others(replace(grid, cells=grid.cells[:_SAMPLE]), row, j)
        # The first rows usually sum to more than the supposed total, which saves a pass over the
        # whole column.
        is_past = rest.min(initial=0) == 0 and rest.sum() > 2 * total
        if not is_past or (total > 0 and total % 1 == 0 and (rest % 1).any()):
            rest = _others(grid, row, j)
        has_fractions = bool((rest % 1).any())  # A total of fractions may have been rounded.
        is_sum = abs(rest.sum() - total) <= 1e-3 * has_fractions * abs(total) < np.inf
        if is_sum or (has_fractions and total == len(rest)):
            # Do not count whole numbers of both signs, or a single number among zeros, because they
            # can match by chance.
            sums += bool(np.count_nonzero(rest) > 1 and (has_fractions or rest.min() >= 0))
        elif (misses := misses + 1) > 1:
            return False
    return sums > 1 + misses


def _others(grid: Grid, row: int, column: int) -> np.ndarray:
    """Return the finite numbers in a column, except the one in `row`."""
    distinct, which = grid.column(column)
    values = np.array([x if type(x) is float else np.nan for x in map(meaning, distinct)])[which]
    return values[np.isfinite(values) & (np.arange(len(values)) != row)]
