"""Variants: labels that differ only in letter case or form, such as AA and Aa, or 01 and 1.

Variants have the same `meaning`. They are kept as different labels, unless the column makes sense
only if they are the same label.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._support.options import option
from .cells import Value, as_name, meaning, spelled
from .table import listed, table_option

Variants = list[list[str]]
_NAME_LIKE = re.compile(r"0\d+|\d+[eE]\d+|\d+\.\d*[1-9]0+")  # such as 01, 1E2 and 1.10
_TICKS = ("x", "v")  # letters with which people tick a box


def _is_symbol(text: str) -> bool:
    """Return whether text is too short to be a word, so that its letter case may be significant."""
    return len(spelled(text)) < 3


def named_by(items: Sequence[str], known: Sequence[Any]) -> Callable[[Any], bool]:
    """Return a function that tests whether a cell matches one of `items`.

    Matching ignores letter case, except for a short item that is spelled exactly like one of the
    `known` cells. For example, if aa is a known cell, the item aa does not match AA.
    """
    exact = {item for item in items if _is_symbol(item) and item in known}
    names = {*map(as_name, exact)}
    # Keep the types, because in Python True equals 1.
    loose = {(type(x), x) for x in map(meaning, {*items} - exact)}
    close = {*map(meaning, exact)}

    def is_named(cell: Any) -> bool:
        value = meaning(cell)
        return (type(value), value) in loose or (value in close and as_name(cell) in names)

    return is_named if items else lambda cell: False


def told_apart(
    cells: list[Any], values: list[Value], *, categorical: bool, measured: bool
) -> tuple[list[Value], Variants]:
    """Return the values with variants kept as separate labels, and the groups of variants.

    If `measured` is true, numbers are measurements, so 01 and 1 are the same value.
    """
    levels, pairs = {*values} - {None}, [*zip(cells, values, strict=True)]
    numbers = [] if measured or (len(levels) > 2 and not categorical) else pairs
    odd = {v for c, v in numbers if type(v) is float and _NAME_LIKE.fullmatch(spelled(c))}
    names = defaultdict(set)
    for cell, value in pairs:
        if isinstance(value, str) or (type(value) is float and value in odd):
            names[value].add(as_name(cell))
    variants = {
        value: sorted(group)
        for value, group in names.items()
        if len(group) > (1 if value in odd else len({name.casefold() for name in group}))
    }
    # In binary data, Male, male and Female can only be two labels.
    is_pair = len(levels) == 2 and not categorical
    apart = {v for v, group in variants.items() if not is_pair or v in odd or _is_symbol(group[0])}
    if apart & odd:  # If some numbers are labels, all of them are.
        apart |= {level for level in levels if type(level) is float}
    return [as_name(c) if v in apart else v for c, v in pairs], [*variants.values()]


def check_variants(column: str, values: list[Value], variants: Variants) -> None:
    """Raise an error if it is unclear whether the variants in a binary column are the same label.

    That is so if merging them would make the column binary, or if they may be marks in a tick box.
    """
    levels = {*values} - {None}
    names = next((group for group in variants if {*group} <= levels), None)
    if names is None or len({*map(meaning, levels)}) > 2:
        return
    value = meaning(names[0])
    is_ambiguous = isinstance(value, bool) or (None in values and value in _TICKS)
    if len(levels) > 2 or is_ambiguous or not all(map(_is_symbol, names)):
        raise ValueError(
            f"{_difference(column, names)}. If they are the same label, spell them identically. "
            f"Otherwise rename them, keep them as categories with {option('categorical', True)}, "
            f"or leave the column out with {table_option('exclude')}."
        )


def notes_on_variants(column: str, values: list[Value], variants: Variants) -> Iterator[str]:
    """Yield notes on whether the first few groups of variants were read as the same label."""
    for names in variants[:3]:
        taken = (
            "different labels. If they are the same, spell them identically"
            if {*names} <= {*values}
            else f"the same label. If they are different, use {option('categorical', True)}"
        )
        yield f"{_difference(column, names)}, and were read as {taken}."


def _difference(column: str, names: list[str]) -> str:
    how = "how the number is written" if type(meaning(names[0])) is float else "letter case"
    return f"In column {column!r}, {listed([*map(repr, names)])} differ only in {how}"
