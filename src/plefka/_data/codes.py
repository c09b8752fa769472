"""Detection of missing-value codes such as 99 and -99, which would be read as extreme answers."""

import itertools
import re
from collections.abc import Mapping, Sequence

from .._support.options import in_command
from .cells import meaning, spelled
from .table import listed, table_option

_USUAL = re.compile(r"-?(9+[6-9]|55+|66+|77+|88+)|-[789]")
_LONGEST = 11  # the most levels of a rating scale, which may run from 0 to 10


def check_codes(
    names: Sequence[str], columns: Sequence[Mapping[float, str]], *, ratings: bool
) -> None:
    """Raise an error if some values lie far outside the range of the table's other values.

    Each entry of `columns` maps a column's values to their labels. Unless `ratings` is true, the
    values could be counts or measurements, so the only values rejected are common codes, such as
    99, in a table whose other values span a short scale.

    A column on a different scale, such as age, would widen the range so that a code in another
    column no longer stood out. So the columns that look like ratings are checked first by
    themselves, then those among them that have a negative value, and then all columns together.
    """
    short = tuple(k for k, column in enumerate(columns) if _could_be_ratings(column))
    signed = tuple(k for k in short if min(columns[k]) < 0)
    for group in dict.fromkeys([short, signed, tuple(range(len(columns)))]):
        _check_together([names[k] for k in group], [columns[k] for k in group], ratings)


def _could_be_ratings(column: Mapping[float, str]) -> bool:
    """Return whether a column holds a few whole numbers, at least half of them small.

    The common missing-value codes are not counted.
    """
    if len(column) > 2 * _LONGEST or any(x % 1 for x in column):
        return False
    answers = [x for x in column if not _USUAL.fullmatch(spelled(x))]
    return 0 < len(answers) <= min(_LONGEST, 2 * sum(abs(x) < _LONGEST for x in answers))


def _check_together(
    names: Sequence[str], columns: Sequence[Mapping[float, str]], ratings: bool
) -> None:
    values = sorted({value for column in columns for value in column})
    if not ratings and (len(values) > 2 * _LONGEST or any(value % 1 for value in values)):
        return
    runs = (values[i : j + 1] for i, j in itertools.combinations(range(len(values)), 2))
    scales = [run for run in runs if _stands_apart(run, values, columns, ratings)]
    if not scales:
        return
    # A longer candidate scale could include some of the codes, so take the shortest.
    scale = min(scales, key=lambda run: (len(run), abs(run[0])))
    far = {
        x: (k, labels[x])
        for k, labels in [*enumerate(columns)][::-1]
        for x in labels
        if x not in scale
    }
    found = [
        f"{spelled(x)}{f' ({label!r})' * isinstance(meaning(label), str)} in column {names[k]!r}"
        for x, (k, label) in sorted(far.items())
    ]
    remedy = f"use {table_option('missing', [*map(spelled, sorted(far)[:5])])}"
    remedy += "" if in_command() else " or replace them with NaN"
    other = (
        "write the ratings as consecutive numbers" if ratings else "code the variables as 0 and 1"
    )
    raise ValueError(
        f"Some values lie far outside the scale from {scale[0]:g} to {scale[-1]:g}: "
        f"{listed(found)}. If they are codes for a missing answer, {remedy}. Otherwise {other}."
    )


def _stands_apart(
    run: list[float], values: list[float], columns: Sequence[Mapping[float, str]], ratings: bool
) -> bool:
    """Return whether `run`, a slice of the sorted `values`, is a scale far from all the rest."""
    low, high = run[0], run[-1]
    far = [x for x in values if not low <= x <= high]
    if not far or (len(run) > _LONGEST and not ratings):
        return False
    span, step = high - low, (high - low) / (len(run) - 1)
    # If the scale starts at 1, negative values are taken to be codes, unless there are about as
    # many of them as positive values, as in a scale from -2 to 2.
    negative = [x for x in far if x < 0]
    is_unsigned = low == step == 1 and len(run) > len(negative) + 1
    if is_unsigned and any(column and min(column) < 0 and max(column) > 1 for column in columns):
        far = [x for x in far if x >= 0]
    if not far:
        return True
    gap = min(max(low - x, x - high) for x in far)
    digits = (7, 8, 9) if ratings and far != [7] else ()
    if all(_USUAL.fullmatch(spelled(x)) or x in digits for x in far):
        is_short_scale = ratings and len(far) < len(run) <= _LONGEST
        return gap >= 3 * step if is_short_scale else gap >= span and gap >= 4 * step
    if not (ratings and len(run) > len(far) and gap > 2 * span and gap >= 8 * step):
        return False
    # A column with none of the scale's values is on a different scale, so its values are not codes.
    return all(not column.keys().isdisjoint(run) for column in columns)
