"""Twins: names that differ only in letter case or form, as AA and Aa do, or 01 and 1.

They have one `meaning`, but stay different labels unless they can only be one.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .cells import Value, as_name, meaning, spelled
from .table import listed

Twins = list[list[str]]
_NAME_LIKE = re.compile(r"0\d+|\d+[eE]\d+|\d+\.\d*[1-9]0+")  # such as 01, 1E2 and 1.10
_TICKS = ("x", "v")  # letters with which people tick a box


def _is_symbol(text: str) -> bool:
    """Whether it is too short to be a word, so that its letter case may well carry meaning."""
    return len(spelled(text)) < 3


def named_by(items: Sequence[str], known: Sequence[Any]) -> Callable[[Any], bool]:
    """Test whether these items name a cell. If aa is among the `known` cells, AA is not meant."""
    exact = {item for item in items if _is_symbol(item) and item in known}
    names = {*map(as_name, exact)}
    loose = {(type(x), x) for x in map(meaning, {*items} - exact)}  # Python takes True for 1
    close = {*map(meaning, exact)}

    def is_named(cell: Any) -> bool:
        value = meaning(cell)
        return (type(value), value) in loose or (value in close and as_name(cell) in names)

    return is_named if items else lambda cell: False


def told_apart(
    cells: list[Any], values: list[Value], *, categorical: bool, measured: bool
) -> tuple[list[Value], Twins]:
    """The values, with each twin as its own name; and the twins. `measured` numbers have none."""
    levels, pairs = {*values} - {None}, [*zip(cells, values, strict=True)]
    numbers = [] if measured or (len(levels) > 2 and not categorical) else pairs
    odd = {v for c, v in numbers if type(v) is float and _NAME_LIKE.fullmatch(spelled(c))}
    names = defaultdict(set)
    for cell, value in pairs:
        if isinstance(value, str) or (type(value) is float and value in odd):
            names[value].add(as_name(cell))
    twins = {
        value: sorted(own)
        for value, own in names.items()
        if len(own) > (1 if value in odd else len({name.casefold() for name in own}))
    }
    # Where spins are wanted, Male, male and Female can only be two labels.
    is_pair = len(levels) == 2 and not categorical
    apart = {v for v, own in twins.items() if not is_pair or v in odd or _is_symbol(own[0])}
    if apart & odd:  # then all of the numbers are names
        apart |= {level for level in levels if type(level) is float}
    return [as_name(c) if v in apart else v for c, v in pairs], [*twins.values()]


def check_twins(column: str, values: list[Value], twins: Twins) -> None:
    """Refuse a column that would give a spin if its twins were one label, or may be tick boxes."""
    levels = {*values} - {None}
    names = next((own for own in twins if {*own} <= levels), None)
    if names is None or len({*map(meaning, levels)}) > 2:
        return
    value = meaning(names[0])
    is_doubtful = isinstance(value, bool) or (None in values and value in _TICKS)
    if len(levels) > 2 or is_doubtful or not all(map(_is_symbol, names)):
        raise ValueError(
            f"{_difference(column, names)}. If they are one label, spell them alike. Otherwise "
            "rename them, use --categorical, or leave the column out with --exclude."
        )


def notes_on_twins(column: str, values: list[Value], twins: Twins) -> Iterator[str]:
    """Say whether the first few twins were taken as one label."""
    for names in twins[:3]:
        taken = (
            "different labels. If they are one, spell them alike"
            if {*names} <= {*values}
            else "one label. If they differ, use --categorical"
        )
        yield f"{_difference(column, names)}, and were taken as {taken}."


def _difference(column: str, names: list[str]) -> str:
    how = "how the number is written" if type(meaning(names[0])) is float else "letter case"
    return f"In column {column!r}, {listed([*map(repr, names)])} differ only in {how}"
