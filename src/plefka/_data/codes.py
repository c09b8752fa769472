"""Codes such as 99 and -99, which mean no answer but would count as the most extreme one."""

import itertools
import re
from collections.abc import Mapping, Sequence

from .cells import meaning, spelled
from .table import listed

_USUAL = re.compile(r"-?(9+[6-9]|55+|66+|77+|88+)|-[789]")
_LONGEST = 11  # levels of a rating scale, which may run from 0 to 10


def check_codes(
    names: Sequence[str], columns: Sequence[Mapping[float, str]], *, ratings: bool
) -> None:
    """Refuse values that stand far outside the scale that the other values of the table form.

    Each column gives the label of each of its values. If they are not known to be `ratings`, they
    could be counts or measurements, and only the usual codes beside a short scale are refused.

    A column on another scale, such as age, would hide a code in the others. So the columns that
    look like ratings are checked by themselves first, and then those of them with a negative value.
    """
    short = tuple(k for k, column in enumerate(columns) if _could_be_ratings(column))
    signed = tuple(k for k in short if min(columns[k]) < 0)
    for group in dict.fromkeys([short, signed, tuple(range(len(columns)))]):
        _check_together([names[k] for k in group], [columns[k] for k in group], ratings)


def _could_be_ratings(column: Mapping[float, str]) -> bool:
    """Whether it holds a few whole numbers, at least half of them small, beside any usual codes."""
    if len(column) > 2 * _LONGEST or any(x % 1 for x in column):
        return False
    own = [x for x in column if not _USUAL.fullmatch(spelled(x))]
    return 0 < len(own) <= min(_LONGEST, 2 * sum(abs(x) < _LONGEST for x in own))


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
    scale = min(scales, key=lambda run: (len(run), abs(run[0])))  # which leaves out every code
    far = {x: (k, own[x]) for k, own in [*enumerate(columns)][::-1] for x in own if x not in scale}
    found = [
        f"{spelled(x)}{f' ({label!r})' * isinstance(meaning(label), str)} in column {names[k]!r}"
        for x, (k, label) in sorted(far.items())
    ]
    options = " ".join(f"--missing {spelled(x)}" for x in sorted(far)[:5])
    other = "write the ratings as consecutive numbers" if ratings else "code the spins as 0 and 1"
    raise ValueError(
        f"Far outside the scale from {scale[0]:g} to {scale[-1]:g} stands {listed(found)}. "
        f"If that means no answer, give {options} (in Python, missing= or NaN). Otherwise {other}."
    )


def _stands_apart(
    run: list[float], values: list[float], columns: Sequence[Mapping[float, str]], ratings: bool
) -> bool:
    """Whether consecutive values form a scale, from which all of the others are far away."""
    low, high = run[0], run[-1]
    far = [x for x in values if not low <= x <= high]
    if not far or (len(run) > _LONGEST and not ratings):
        return False
    span, step = high - low, (high - low) / (len(run) - 1)
    # A scale that counts from 1 has no negative side, unless that is about as long, as in -2 to 2.
    negative = [x for x in far if x < 0]
    is_unsigned = low == step == 1 and len(run) > len(negative) + 1
    if is_unsigned and any(own and min(own) < 0 and max(own) > 1 for own in columns):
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
    # A column that has none of the scale's values is on another scale, and holds no code.
    return all(not own.keys().isdisjoint(run) for own in columns)
