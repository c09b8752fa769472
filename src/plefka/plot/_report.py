"""The pages of figures that `plefka fit --plot` writes."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._fit.diagnostics.analysis import Analysis
from .._fit.diagnostics.assess import Report
from .._fit.diagnostics.bootstrap import Intervals
from .._fit.diagnostics.networks import Comparison
from .._fit.result import Fit
from ..io._export import all_pairs, is_directed
from . import _reliability
from ._arrange import communities_of
from ._canvas import Page
from ._fit import activity, moments
from ._models import couplings, heat_map, named_matrix
from ._names import drawable, wrapped
from ._network import layout, network

_ROWS, _PANELS = 80, 3  # the page of intervals labels up to 80 pairs in each of 3 panels
_LETTER, _ROW = 0.06, 0.125  # the width of a letter and the height of a row, in inches


def pages_of(found: Analysis) -> list[Page]:
    """Return the figures of one fit, starting with the network."""
    side = _network_side(found.fit.names)
    first = _single(side, 0.9 * side, network, found.fit, groups="community")
    return [first, _single(*_matrix_size(found.fit.names), couplings, found.fit), *_details(found)]


def pages_of_groups(groups: dict[str, Analysis], comparison: Comparison) -> list[Page]:
    """Return the figures of `--group`: both networks, their differences, and each group's details.

    The two networks have the same layout and the same scale of edge widths.
    """
    fits, (titles, style) = [x.fit for x in groups.values()], drawable([*groups])
    titles = [wrapped(title, 50) for title in titles]
    largest = max(np.abs(named_matrix(x)[0]).max() for x in fits)

    def networks(figure: Any) -> None:
        places = layout(*fits)
        for axes, fit, title in zip(figure.subplots(1, 2), fits, titles, strict=True):
            network(fit, positions=places, maximum=largest or None, ax=axes).set_aspect("auto")
            count = axes.get_title().removeprefix("Network: ")
            axes.set_title(f"{title}\n{float(fit.n_samples or 0):,.0f} rows, {count}", **style)

    def differences(figure: Any) -> None:
        bar = _reliability.differences(comparison, ax=figure.subplots()).images[0].colorbar
        bar.set_label(f"coupling: ({titles[1]}) − ({titles[0]})", **style)  # type: ignore[union-attr]

    def matrix(fit: Fit, ax: Any) -> None:
        values, names, quantity = named_matrix(fit)
        blocks = communities_of(comparison.couplings.sum(axis=0))  # the order of the differences
        heat_map(ax, values, blocks, *drawable(names), quantity, largest)
        ax.set_title("Couplings, by community (both groups pooled)")

    def titled(draw: Any, title: str, figure: Any) -> None:
        draw(figure)
        figure.suptitle(title, **style)

    side = 0.85 * _network_side(comparison.names)
    pages = [Page(2 * side, side, networks), Page(*_matrix_size(comparison.names), differences)]
    # Corresponding figures of the two groups go on neighbouring pages.
    matrices = [_single(*_matrix_size(fit.names), matrix, fit) for fit in fits]
    for pair in matrices, *zip(*map(_details, groups.values()), strict=True):
        for page, title in zip(pair, titles, strict=True):
            pages.append(page._replace(draw=functools.partial(titled, page.draw, title)))
    return pages


def _details(found: Analysis) -> list[Page]:
    fit, report, intervals, strength = found.fit, found.report, found.intervals, found.strength
    width, lines = _extent(fit.names, 56)
    height = float(np.clip(1.5 + 0.15 * lines * len(fit.names), 4, 14))
    pages = [_single(4.4 + width, height, _reliability.centrality, fit)]
    if strength is not None:
        pages.append(_single(5.5, 4, _reliability.stability, strength))
    if intervals is not None and len(fit.names) > 1:
        pages.append(_edges(fit, intervals))
    if report is not None:
        pages.append(Page(7.5, 6.8, functools.partial(_checks, report)))
    return pages


def _single(width: float, height: float, draw: Any, *arguments: Any, **options: Any) -> Page:
    return Page(width, height, lambda figure: draw(*arguments, ax=figure.subplots(), **options))


def _checks(report: Report, figure: Any) -> None:
    *panels, last = figure.subplots(2, 2).flat
    for axes, kind in zip(panels, ("means", "covariances", "triplets"), strict=True):
        moments(report, kind=kind, ax=axes)
    activity(report, ax=last)


def _edges(fit: Fit, intervals: Intervals) -> Page:
    """Make the page of intervals, in up to three panels so that each pair can be labelled."""
    pairs = all_pairs(len(fit.names), is_directed(fit.model))
    if (count := -(-len(pairs) // _ROWS)) > _PANELS:
        return _single(5.5, 6, _reliability.intervals, fit, intervals)
    rows = -(-len(pairs) // count)
    width, lines = _extent([f"{fit.names[i]} – {fit.names[j]}" for i, j in pairs], 72)

    def draw(figure: Any) -> None:
        for k, axes in enumerate(figure.subplots(1, count, sharex=True, squeeze=False).flat):
            _reliability.intervals(fit, intervals, part=slice(k * rows, (k + 1) * rows), ax=axes)
            axes.set(ylim=(rows, -1), title="Edges, continued" if k else "Edges")
            axes.get_legend().set_visible(k == count - 1)

    return Page(count * (2.8 + width), max(1.2 + _ROW * lines * rows, 3), draw)


def _extent(names: Sequence[str], letters: int) -> tuple[float, int]:
    """Estimate the width in inches and the number of lines of the largest name, once wrapped."""
    parts = [wrapped(name, letters).splitlines() or [""] for name in names]
    return _LETTER * max(len(line) for x in parts for line in x), max(map(len, parts))


def _network_side(names: Sequence[str]) -> float:
    return float(np.clip(4 + 0.14 * sum(len(name) + 3 for name in names) ** 0.5, 6, 14))


def _matrix_size(names: Sequence[str]) -> tuple[float, float]:
    width, lines = _extent(names, 52)
    side = float(np.clip(0.1 * lines * len(names), 4.4, 13))
    return 1.08 * side + width + 1, side + min(width, 1.5) + 0.6
