"""Transposition of tables that have a row for each variable."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .cells import is_filled, meaning, spelled
from .grid import Grid
from .header import with_header
from .names import items_of, named


def transposed(grid: Grid, header: bool | None, exclude: Sequence[str]) -> tuple[Grid, list[str]]:
    """Return the transposed grid, and the items of `exclude` that refer to its new columns.

    The other items of `exclude` name columns of the file, such as metadata, which are left out
    before transposing. If the file has no row names, its first remaining column may supply the
    names of the variables; `header` says whether it does, or is None to detect that.
    """
    names = [*(grid.names or _headings(grid))]
    headings = [] if grid.names else [name for name in names[1:] if name]
    spins = grid.row_names or ([*map(spelled, grid.column(0)[0])] if names and exclude else [])
    if grid.names is None and names:
        spins = [name for name in spins if name != names[0]]
    dropped, rest = set(), []
    for item in items_of(exclude, [*names, *spins]):
        # A number, or a name that a row also has, refers to a variable, as in any other table.
        found = [] if item.isdecimal() or item in spins else named(item, names)
        dropped.update(found)
        rest += [] if found else [item]
    if grid.names is None and grid.vocabulary is not None:
        # A separator at the end of each line leaves an empty column, which is not a sample.
        filled = np.array([*map(is_filled, grid.vocabulary)])[grid.cells].any(axis=0)
        dropped.update(np.flatnonzero(~filled).tolist())
    if dropped:
        kept = [k for k in range(grid.cells.shape[1]) if k not in dropped]
        grid, names = grid.take(kept, grid.names), names and [names[k] for k in kept]
    turned = Grid(grid.cells.T, grid.vocabulary, grid.row_names, row_names=names or None)
    turned = replace(turned, orders=_shared_order(grid), is_transposed=True)
    is_array = grid.names is None and grid.vocabulary is None
    if grid.row_names is not None or is_array or not turned.cells.size:
        return turned, rest
    turned = with_header(turned, header)
    # The headings name the samples, so they are not a variable.
    if len({*headings}) > len(headings) / 2:
        turned = turned.take([*range(1, turned.cells.shape[1])], turned.names)
    return turned, rest


def _headings(grid: Grid) -> list[str]:
    """Return the first line of a text file or a sheet if it names or numbers the columns."""
    if grid.vocabulary is None or len(grid.cells) < 2:
        return []
    values = [*map(meaning, grid.rows(1)[0])]
    numbers = [x for x in values[1:] if type(x) is float and x % 1 == 0]
    # With fewer rows below it, any line of increasing numbers could be mistaken for a header.
    counts = len(numbers) > 1 and bool((np.diff(numbers) > 0).all())
    counts = counts and len(grid.cells) > (2 if numbers[0] in (0, 1) else 3)
    may_name = counts or sum(isinstance(x, str) for x in values) > 1
    names = with_header(replace(grid, cells=grid.cells[:300]), None).names if may_name else None
    return [*(names or ())]


def _shared_order(grid: Grid) -> list | None:
    """Return an order of labels for each row, if all ordered columns have the same order."""
    orders = [order for order in grid.orders or () if order]
    shared = orders and all(order == orders[0] for order in orders)
    return [orders[0]] * grid.cells.shape[0] if shared else None
