"""Drawing a model as a network of nodes and edges."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import is_color_like, to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from .._support.checks import check_count, check_scalar
from ._arrange import communities_of, positions_of, routes_of
from ._canvas import or_current
from ._labels import NodeLabels
from ._models import NEGATIVE, ONE_WAY, POSITIVE, Source, named_matrix
from ._names import Labels, drawable, for_each, wrapped

_DENSE, _MAX_SPARSE, _MAX_KEYS = (45, 200), 5000, 12
# Node colours avoid red and blue, which the edges use. If there are more groups than colours, the
# colours repeat with another shape of node.
_FILLS = ("#f2c744", "#59b88a", "#c3aae8", "#a07d50", "#d3e88f", "#707070")
_PLAIN, _SHAPES, _ALONE = "#e4e4e4", "oshDp^v", "no community"


def layout(model: Source, *others: Source) -> np.ndarray:
    """Compute the positions at which `network` draws the units.

    Positive couplings pull units together, and negative couplings push them apart.

    Args:
        model: A model with pairwise couplings, or a fit.
        *others: More models of the same units. The layout then comes from the mean couplings of all
            the models, so that their figures can be compared.

    Returns:
        The x and y of each unit, of shape `(n, 2)`, to pass to `network` as `positions`.
    """
    matrices, names, _ = zip(*map(named_matrix, (model, *others)), strict=True)
    if any(other != names[0] for other in names):
        raise ValueError("The models have different units. Fit them to the same columns.")
    return positions_of(np.mean(matrices, axis=0))


def network(
    model: Source,
    *,
    groups: Labels | str = None,
    positions: Any = None,
    labels: Labels = None,
    colors: Any = None,
    edge_colors: tuple[Any, Any] = (POSITIVE, NEGATIVE),
    max_edges: int | None = None,
    maximum: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the model as a network, with a node for each unit and an edge for each coupling.

    A stronger coupling has a wider edge. A kinetic model is drawn with arrows, and without its
    self-couplings.

    Labels never overlap each other or a node, at any size of the figure. They shrink to fit, and if
    some still do not fit, a note says how many are shown.

    An argument with an entry for each unit can be a list in the order of the units, or a dict keyed
    by their names.

    Args:
        model: A model with pairwise couplings, or a fit.
        groups: The group of each unit, which sets its colour. "community" finds the groups by the
            Louvain method on the positive couplings.
        positions: The x and y of each unit, which are drawn to scale. By default they come from
            `layout`.
        labels: Text to show in place of each unit's name. An empty string hides the label.
        colors: One colour for all nodes, or a colour for each unit. With `groups`, a dict gives the
            colour of each group.
        edge_colors: The colours of positive and of negative couplings.
        max_edges: The number of couplings to draw, starting from the strongest. By default a sparse
            network shows all of them, up to 5,000. If nearly all pairs are coupled, the default is
            twice the number of units, but at least 45 and at most 200.
        maximum: The size of coupling that gets the widest edge. The default is the largest
            coupling. Pass the same value for two figures to make their widths comparable.
        ax: The axes to draw on. By default, matplotlib's current axes.

    Returns:
        The axes that were drawn on.
    """
    couplings, names, quantity = named_matrix(model)
    n, directed = len(names), quantity == ONE_WAY
    if np.ndim(edge_colors) == 0 or [*map(is_color_like, edge_colors)] != [True, True]:
        raise ValueError(
            f"edge_colors is {edge_colors!r}. Pass two colours, for positive and for negative "
            "couplings."
        )
    if maximum is not None:
        check_scalar(maximum, "maximum", "positive", lambda x: 0 < x < np.inf)
    members = _members(groups, couplings, names)
    fills = _fills(colors, members, names)
    places = positions_of(couplings) if positions is None else _given_places(positions, names)
    texts, style = drawable(names, labels)
    pairs = np.argwhere(np.triu(couplings, 1) + directed * np.tril(couplings, -1))
    total = len(pairs)
    if max_edges is None:
        is_sparse = total <= 0.9 * n * (n - 1) / (2 - directed)
        max_edges = _MAX_SPARSE if is_sparse else int(np.clip(2 * n, *_DENSE))
    most = check_count(max_edges, "max_edges")
    pairs = pairs[np.argsort(np.abs(couplings[tuple(pairs.T)]), kind="stable")[-most:]]
    weights = couplings[tuple(pairs.T)]
    # If weak edges are left out, the edges that are drawn fade as they approach that threshold.
    cut = 0.8 * abs(weights[0]) if len(pairs) < total and maximum is None else 0
    maximum = maximum or np.abs(weights).max(initial=0) or 1

    axes, widest = or_current(ax), np.clip(21 / n**0.5, 1, 3 if directed else 5)
    sizes = np.minimum(np.abs(weights) / maximum, 1)
    widths, inks = 0.25 + widest * sizes, to_rgba_array([*edge_colors])[1 * (weights < 0)]
    inks[:, 3] *= 0.15 + 0.75 * ((sizes - cut / maximum) / (1 - cut / maximum)) ** 0.7
    marks = _draw_edges(axes, places, pairs, widths, inks, directed)
    entries = []
    for sign, word in (1, "strength" if quantity == "strength" else "positive"), (-1, "negative"):
        for k in np.flatnonzero(sign * weights > 0)[-1:]:  # the strongest, if there is any
            key = Line2D([], [], color=inks[k], lw=widths[k], solid_capstyle="butt")
            entries.append((f"{word}, up to {abs(weights[k]):.2g}", key))
    kinds, kind_style = drawable([*members])
    for number, (kind, units) in enumerate(zip(kinds, members.values(), strict=True)):
        shape = "o" if kind == _ALONE else _SHAPES[number // len(_FILLS) % len(_SHAPES)]
        dots: Any = {"c": to_rgba_array([fills[k] for k in units]), "marker": shape, "zorder": 3}
        marks.append(axes.scatter(*places[units].T, edgecolors="0.2", linewidths=0.5, **dots))
        if groups is not None and len(members) <= _MAX_KEYS:
            key = Line2D([], [], ls="", marker=shape, mfc=fills[units[0]], mec="0.2", mew=0.5, ms=7)
            entries.append((wrapped(kind, 24), key))
    texts = [wrapped(text, 20) for text in texts]
    edges = pairs, widths * inks[:, 3]
    axes.add_artist(NodeLabels(axes, places, texts, style, fills, marks, edges))
    _frame(axes, places, texts, to_scale=positions is not None)
    _legend(axes, entries, kind_style)
    shown = f"{total:,}" if len(pairs) == total else f"the {len(pairs):,} strongest of {total:,}"
    axes.set_title(f"Network: {shown} coupling{'s' * (total != 1)}")
    return axes


def _members(groups: Any, couplings: np.ndarray, names: Sequence[str]) -> dict[str, list[int]]:
    """Return the units of each group."""
    members: dict[str, list[int]] = {}
    if isinstance(groups, str) and groups == "community":
        for number, units in enumerate(communities_of(couplings), 1):
            members.setdefault(f"community {number}" if units[1:] else _ALONE, []).extend(units)
        return members
    each = [""] * len(names) if groups is None else for_each(groups, names, "groups")
    for unit, group in enumerate(each):
        members.setdefault(str(group), []).append(unit)
    return members


def _fills(colors: Any, members: dict[str, list[int]], names: Sequence[str]) -> list[Any]:
    """Return each unit's colour."""
    of_group = {
        group: _PLAIN if group in ("", _ALONE) else _FILLS[k % len(_FILLS)]
        for k, group in enumerate(members)
    }
    if isinstance(colors, Mapping) and [*members] != [""]:
        chosen = for_each(colors, [*of_group], "colors", [*of_group.values()])
        of_group, colors = dict(zip(of_group, chosen, strict=True)), None
    of_unit = {unit: of_group[group] for group, units in members.items() for unit in units}
    fills = [of_unit[unit] for unit in range(len(names))]
    if colors is not None:
        is_one = not isinstance(colors, Mapping) and is_color_like(colors)
        fills = [colors] * len(names) if is_one else for_each(colors, names, "colors", fills)
    if wrong := [x for x in fills if not is_color_like(x)]:
        raise ValueError(
            f"colors contains {wrong[0]!r}, which is not a colour. Pass colours such as 'gold' or "
            "'#59b88a'."
        )
    return fills


def _given_places(positions: Any, names: Sequence[str]) -> np.ndarray:
    each = for_each(
        positions if isinstance(positions, Mapping) else np.asarray(positions), names, "positions"
    )
    if any(np.shape(x) != (2,) for x in each) or not np.isfinite(np.array(each, float)).all():
        raise ValueError("positions needs two finite numbers for each unit, its x and its y.")
    return np.array(each, float)


def _draw_edges(
    axes: Axes,
    places: np.ndarray,
    pairs: np.ndarray,
    widths: np.ndarray,
    inks: np.ndarray,
    directed: bool,
) -> list[Any]:
    """Draw the edges as lines or as arrows, and return the arrows."""
    if not directed:
        axes.add_collection(
            LineCollection(routes_of(places, pairs), linewidths=widths, colors=inks)
        )
        return []
    bent: Any = {"connectionstyle": "arc3,rad=0.12", "mutation_scale": 9, "arrowstyle": "-|>"}
    return [
        axes.add_patch(FancyArrowPatch(start, stop, lw=width, color=ink, **bent))
        for (start, stop), width, ink in zip(places[pairs], widths, inks, strict=True)
    ]


def _frame(axes: Axes, places: np.ndarray, texts: Sequence[str], to_scale: bool) -> None:
    """Set the limits of the axes, with a margin for the labels.

    Unless `to_scale` is true, the layout is stretched to fill the axes.
    """
    middle, spans = (places.max(axis=0) + places.min(axis=0)) / 2, np.ptp(places, axis=0)
    longest = spans.max() or 1
    letters = min(max(len(line) for text in texts for line in text.split("\n")), 20)
    margins = np.array([0.04 + 0.008 * letters * min(20 / len(texts), 1) ** 0.3, 0.06])
    reach = np.maximum(spans, longest / 2) / 2 + longest * margins
    (left, bottom), (right, top) = middle - reach, middle + reach
    axes.set(xlim=(left, right), ylim=(bottom, top), aspect=1 if to_scale else "auto")
    axes.set_axis_off()


def _legend(axes: Axes, entries: list[tuple[str, Any]], style: dict[str, Any]) -> None:
    """Put the legend below the network, where it hides nothing."""
    if not entries:
        return
    words, keys = zip(*entries, strict=True)
    most = max(int(axes.bbox.width / axes.figure.dpi / 1.45), 1)
    columns = -(-len(keys) // -(-len(keys) // most))
    place: Any = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.01), "ncols": columns}
    legend = axes.legend(keys, words, fontsize="small", frameon=False, columnspacing=1.2, **place)
    for text in legend.get_texts():
        text.set(**style)
