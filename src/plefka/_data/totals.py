"""Rows of totals, which would pass for one more sample or spike."""

import re
from dataclasses import replace

import numpy as np

from .cells import is_filled, meaning, spelled
from .grid import Grid, is_sparse

SUMMARY = re.compile(r"((grand |sub)?totals?|sum(me)?|mean|median|average|gesamt):?", re.IGNORECASE)
_SAMPLE = 100
_LAST = 3  # rows at the end of a table that may be labelled as summaries


def check_totals(grid: Grid) -> None:
    """Refuse a first or last row that is labelled as a summary, or that adds up the others."""
    count = grid.cells.shape[0]
    if is_sparse(grid.cells) or count < 3:
        return
    for row in [0, *range(count - _LAST, count)]:
        (cells,) = replace(grid, cells=grid.cells[[row]]).rows(1)
        label = _summary_label(grid, cells)
        if label or (row in (0, count - 1) and count > 3 and _adds_up(grid, row, cells)):
            reason = f"is labelled {label!r}" if label else "adds up the other rows"
            raise ValueError(
                f"A row of totals seems to stand on {grid.place(row)}, which {reason}. Remove it, "
                "since it would count as data."
            )


def check_total_spins(turned: Grid) -> None:
    """Refuse a summary among the last spins of a transposed table, which were its file's rows."""
    if name := next(filter(SUMMARY.fullmatch, turned.labels[-_LAST:]), None):
        raise ValueError(
            f"The row {name!r} seems to hold totals, and no spin. Leave it out with --exclude, or "
            "if it is a spin, choose it with --columns."
        )


def _summary_label(grid: Grid, cells: list) -> str | None:
    """The row's first cell, if it is a word such as Total in a column of ids or of blanks."""
    j = next((j for j, cell in enumerate(cells) if is_filled(cell)), 0)
    if not SUMMARY.fullmatch(label := spelled(cells[j])):
        return None
    others, which = grid.column(j)
    answers = np.array([is_filled(x) and not SUMMARY.fullmatch(spelled(x)) for x in others])
    is_once = np.count_nonzero(which == others.index(cells[j])) == 1
    # Among labels that recur, Average or Total may be an answer.
    return label if is_once and answers.sum() == answers[which].sum() else None


def _adds_up(grid: Grid, row: int, cells: list) -> bool:
    """Whether its numbers sum their columns or count their fractions. One may be an index."""
    sums = misses = 0
    for j, total in enumerate(map(meaning, cells)):
        if type(total) is not float:
            continue
        rest = _others(replace(grid, cells=grid.cells[:_SAMPLE]), row, j)
        # The first rows mostly show that it is no total, which saves a pass over the column.
        is_past = rest.min(initial=0) == 0 and rest.sum() > 2 * total
        if not is_past or (total > 0 and total % 1 == 0 and (rest % 1).any()):
            rest = _others(grid, row, j)
        has_fractions = bool((rest % 1).any())  # whose total may be rounded
        is_sum = abs(rest.sum() - total) <= 1e-3 * has_fractions * abs(total) < np.inf
        if is_sum or (has_fractions and total == len(rest)):
            # Numbers of both signs, and a single number among zeros, add up by chance.
            sums += bool(np.count_nonzero(rest) > 1 and (has_fractions or rest.min() >= 0))
        elif (misses := misses + 1) > 1:
            return False
    return sums > 1 + misses


def _others(grid: Grid, row: int, column: int) -> np.ndarray:
    """The finite numbers of a column, except that of this row."""
    distinct, which = grid.column(column)
    values = np.array([x if type(x) is float else np.nan for x in map(meaning, distinct)])[which]
    return values[np.isfinite(values) & (np.arange(len(values)) != row)]
