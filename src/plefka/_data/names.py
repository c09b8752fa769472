"""The names of columns, and the lists by which users choose among them."""

import itertools
import re
from collections.abc import Sequence

from .table import listed

_POSITIONS = re.compile(r"(\d+)(?:-(\d+))?", re.ASCII)


def distinct(names: Sequence[str]) -> tuple[str, ...]:
    """The names, with a number after each one that repeats an earlier one: a, a (2), a (3)."""
    taken: dict[str, None] = {}
    own = set(names)
    for name in names:
        numbered = (f"{name} ({copy})" for copy in itertools.count(2))
        free = (x for x in numbered if x not in taken and x not in own)
        taken[next(free) if name in taken else name] = None
    return tuple(taken)


def items_of(wanted: Sequence[str], names: Sequence[str]) -> list[str]:
    """The items of a list, split at the commas that are not part of one of these names."""
    items = (str(item).strip() for item in wanted)
    return [x.strip() for y in items for x in ([y] if named(y, names) else y.split(","))]


def named(item: str, names: Sequence[str]) -> list[int]:
    """The columns of this name. Letter case matters only between names that differ in no more."""
    if item and item in names:
        return [k for k, name in enumerate(names) if name == item]
    found = [k for k, name in enumerate(names) if name and name.lower() == item.lower()]
    if len(spellings := sorted({repr(names[k]) for k in found})) > 1:
        raise ValueError(f"{item!r} could mean {listed(spellings)}. Write it as the table does.")
    if not found and item.endswith(")"):
        return [k for k, name in enumerate(distinct(names)) if name == item]
    return found


def find(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """The columns meant by a list of names, or by a list of positions from 1 and ranges (3-7).

    A column with no name has "" in `names`.
    """
    items = items_of(wanted, names)
    by_name = [named(item, names) for item in items]
    if all(by_name):
        return [k for found in by_name for k in found]
    by_position = [_positions(item, names) for item in items]
    for item, own, places in zip(items, by_name, by_position, strict=True):
        if not own and not places:
            shown = listed([name for name in names if name], 12)
            choices = [f"by position, from 1 to {len(names)}"] * (not _are_numbers(names))
            choices += [f"by name: {shown}"] * bool(shown)
            raise ValueError(f"There is no column {item!r}. Choose {', or '.join(choices)}.")
    for item, own, places in zip(items, by_name, by_position, strict=True):
        if own and own != places:
            position = items[by_name.index([])]
            raise ValueError(
                f"{item!r} is a column's name, but {position!r} is not. List only names, or only "
                "positions."
            )
    return [k for found in by_position for k in found]


def _positions(item: str, names: Sequence[str]) -> list[int]:
    """The columns at a position or in a range; none if the item is neither."""
    if not (match := _POSITIONS.fullmatch(item)):
        return []
    first, last = int(match[1]), int(match[2] or match[1])
    places = [*range(first - 1, last)] if 1 <= first <= last <= len(names) else []
    if first == last:
        # Among columns that are named by numbers, as units are, a number is always a name.
        return [] if places and names[first - 1] and _are_numbers(names) else places
    within = [k for k, x in enumerate(names) if x.isdecimal() and first <= int(x) <= last]
    if within and within != places and len(places) < len(names):
        raise ValueError(
            f"{item!r} could count positions, or span the columns named "
            f"{listed([names[k] for k in within])}. List the names, with commas between them."
        )
    return places


def _are_numbers(names: Sequence[str]) -> bool:
    """Whether the columns are named by whole numbers, other than their own positions."""
    pairs = [(name, str(k)) for k, name in enumerate(names, 1) if name]
    return all(name.isdecimal() for name, _ in pairs) and any(a != b for a, b in pairs)
