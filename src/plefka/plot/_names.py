"""Drawing users' names in a figure.

A name is never truncated or interpreted as a formula, and is drawn in a font that has its letters.
"""

import functools
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axis import Axis
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.ticker import FuncFormatter, Locator

from .._data.table import listed
from .._support.checks import warn

NO_FONT = "No installed font has the letters"
LINE = 1.2  # the height of a line of text, in units of the font's size
MAX_TICKS = 150
Labels = Sequence[Any] | Mapping[str, Any] | None


def for_each(given: Any, names: Sequence[str], option: str, defaults: Any = None) -> list[Any]:
    """Return an argument's entry for each unit, given as a sequence or as a dict keyed by name."""
    if isinstance(given, Mapping):
        known = {str(name): entry for name, entry in given.items()}
        if unknown := [repr(name) for name in known if name not in names]:
            raise ValueError(
                f"{option} names {listed(unknown)}, but the only valid names are "
                f"{listed([*names])}."
            )
        if defaults is None and (absent := [repr(x) for x in names if x not in known]):
            raise ValueError(
                f"{option} has no entry for {listed(absent)}. Pass an entry for each unit."
            )
        return [known[x] if x in known else defaults[k] for k, x in enumerate(names)]
    if isinstance(given, str) or not hasattr(given, "__len__") or len(given) != len(names):
        raise ValueError(
            f"{option} needs an entry for each of {len(names)} units. Pass a list, or a dict "
            "keyed by their names."
        )
    return list(given)


def drawable(names: Sequence[Any], labels: Labels = None) -> tuple[list[str], dict[str, Any]]:
    """Return the text to draw for each name, and the matplotlib properties to draw it with.

    The text is the name itself, unless `labels` replaces it. Letters that the current font lacks
    are taken from other installed fonts. If no font has one of its letters, a name is replaced by
    its number, with a warning.
    """
    names = [*map(str, names)]
    if labels is not None:
        names = [*map(str, for_each(labels, names, "labels", names))]
    names = [" ".join(name.split()) for name in names]
    lacking = {*map(ord, "".join(names))} - _letters(findfont(FontProperties()))
    families = [*rcParams["font.family"]]
    for family in _other_families() if lacking else ():
        if found := lacking & _letters(findfont(FontProperties(family=[family]))):
            families.append(family)
            if not (lacking := lacking - found):
                break
    if lost := [name for name in names if lacking & {*map(ord, name)}]:
        warn(
            f"{NO_FONT} of {listed([*map(repr, lost)], 3)}, so the figure shows numbers in their "
            "place. Install a font for them, such as one of the Noto family, and delete "
            "matplotlib's font cache."
        )
    names = [f"#{k}" if name in lost else name for k, name in enumerate(names, 1)]
    return names, {"family": families, "parse_math": False, "usetex": False}


def _other_families() -> list[str]:
    """List the installed families that have a regular face, with the sans-serif ones first."""
    regular = {x.name for x in fontManager.ttflist if x.style == "normal" and x.weight == 400}
    # The font Last Resort lists every letter but draws a box for each. The other fonts that are
    # left out here hold TeX's symbols.
    useful = [x for x in regular if not x.startswith(("Last Resort", "cm", "STIXNonUni"))]
    return sorted(useful, key=lambda name: ("Sans" not in name, "Mono" in name, name))


@functools.cache
def _letters(path: str) -> frozenset[int]:
    try:
        return frozenset(get_font(path).get_charmap())
    except (OSError, RuntimeError):  # some fonts, such as colour bitmaps, cannot be loaded
        return frozenset()


def wrapped(name: str, width: int) -> str:
    """Break a long name into lines of about `width` letters, at a space, - or _ if possible."""
    if len(name) <= (width := max(width, math.ceil(2.5 * len(name) ** 0.5))):
        return name
    marked = name.replace("_", "_\v")  # allows a break after _, and is removed below
    return textwrap.fill(marked, width, replace_whitespace=False).replace("\v", "")


def small_size() -> float:
    """Return the font size of names in points, before any shrinking to fit."""
    return FontProperties(size="small").get_size_in_points()


def name_ticks(axis: Axis, names: Sequence[str], style: dict[str, Any]) -> None:
    """Label the ticks 0, 1, ... with the names. If they do not all fit, label only every k-th."""
    lines = max((name.count("\n") + 1 for name in names), default=1)
    size = np.clip(0.9 * _length(axis) / (LINE * lines * max(len(names), 1)), 5, small_size())
    first = names[:MAX_TICKS]
    # matplotlib reuses these ticks and their style when the locator later picks other names.
    axis.set_ticks(range(len(first)), first, fontsize=size, **style)
    axis.set_major_locator(_Spaced(len(names), LINE * lines * size))
    axis.set_major_formatter(FuncFormatter(functools.partial(_name_at, names)))
    axis.set_tick_params(length=2, pad=2)


def _name_at(names: Sequence[str], place: float, _: Any) -> str:
    return names[round(place)] if 0 <= round(place) < len(names) else ""


def _length(axis: Any) -> float:
    """Return the current length of an axis, in points."""
    box = axis.axes.bbox
    return (box.width if axis.axis_name == "x" else box.height) * 72 / axis.axes.figure.dpi


class _Spaced(Locator):
    """A locator of ticks at integers below `count`, at least `pitch` points apart when drawn."""

    def __init__(self, count: int, pitch: float) -> None:
        self.count, self.pitch = count, pitch

    def __call__(self) -> list[float]:
        assert self.axis is not None
        low, high = sorted(self.axis.get_view_interval())
        step = (high - low) * max(self.pitch / max(_length(self.axis), 1), 1 / MAX_TICKS)
        first, last = max(math.ceil(low), 0), min(math.floor(high), self.count - 1)
        return [*range(first, last + 1, math.ceil(step))][:MAX_TICKS]
