"""Column names, and the lists of names or positions with which users select columns."""

import itertools
import re
from collections.abc import Sequence

from .table import listed

_POSITIONS = re.compile(r"(\d+)(?:-(\d+))?", re.ASCII)


def distinct(names: Sequence[str]) -> tuple[str, ...]:
    """Make the names unique by numbering the repeats: a, a (2), a (3)."""
    taken: dict[str, None] = {}
    original = set(names)
    for name in names:
        numbered = (f"{name} ({copy})" for copy in itertools.count(2))
        free = (x for x in numbered if x not in taken and x not in original)
        taken[next(free) if name in taken else name] = None
    return tuple(taken)


def items_of(wanted: Sequence[str], names: Sequence[str]) -> list[str]:
    """Split the items of a list at commas, except an item that is itself one of `names`."""
    items = (str(item).strip() for item in wanted)
    return [x.strip() for y in items for x in ([y] if named(y, names) else y.split(","))]


def named(item: str, names: Sequence[str]) -> list[int]:
    """Return the indices of the columns named `item`.

    Letter case is ignored, unless it is the only difference between two column names.
    """
    if item and item in names:
        return [k for k, name in enumerate(names) if name == item]
    found = [k for k, name in enumerate(names) if name and name.lower() == item.lower()]
    if len(spellings := sorted({repr(names[k]) for k in found})) > 1:
        raise ValueError(
            f"The name {item!r} could mean {listed(spellings)}. Write it exactly as it appears in "
            "the table."
        )
    if not found and item.endswith(")"):
        return [k for k, name in enumerate(distinct(names)) if name == item]
    return found


def find(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the indices of the columns given by a list of names or a list of positions.

    Positions count from 1, and may be ranges such as 3-7. A column without a name has "" in
    `names`.
    """
    items = items_of(wanted, names)
    by_name = [named(item, names) for item in items]
    if all(by_name):
        return [k for found in by_name for k in found]
    by_position = [_positions(item, names) for item in items]
    for item, matches, places in zip(items, by_name, by_position, strict=True):
        if not matches and not places:
            shown = listed([name for name in names if name], 12)
            choices = [f"by position, from 1 to {len(names)}"] * (not _are_numbers(names))
            choices += [f"by name: {shown}"] * bool(shown)
            raise ValueError(
                f"There is no column {item!r}. Choose columns {', or '.join(choices)}."
            )
    for item, matches, places in zip(items, by_name, by_position, strict=True):
        if matches and matches != places:
            position = items[by_name.index([])]
            raise ValueError(
                f"{item!r} is the name of a column, but {position!r} is a position. List only "
                "names, or only positions."
            )
    return [k for found in by_position for k in found]


def _positions(item: str, names: Sequence[str]) -> list[int]:
    """Return the columns at a position or in a range, or an empty list if `item` is neither."""
    if not (match := _POSITIONS.fullmatch(item)):
        return []
    first, last = int(match[1]), int(match[2] or match[1])
    places = [*range(first - 1, last)] if 1 <= first <= last <= len(names) else []
    if first == last:
        # If the columns are named by numbers, such as the IDs of neurons from spike sorting, a
        # number is read as a name and not as a position.
        return [] if places and names[first - 1] and _are_numbers(names) else places
    within = [k for k, x in enumerate(names) if x.isdecimal() and first <= int(x) <= last]
    if within and within != places and len(places) < len(names):
        raise ValueError(
            f"The range {item!r} could refer to positions, or to the columns named "
            f"{listed([names[k] for k in within])}. List the names instead, separated by commas."
        )
    return places


def _are_numbers(names: Sequence[str]) -> bool:
    """Return whether the columns are named by whole numbers that differ from their positions."""
    pairs = [(name, str(k)) for k, name in enumerate(names, 1) if name]
    return all(name.isdecimal() for name, _ in pairs) and any(a != b for a, b in pairs)
