"""Figures of a network's intervals and central nodes, and of how two groups differ."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from .._fit.diagnostics.bootstrap import Intervals
from .._fit.diagnostics.networks import CORRELATION, Comparison, Strength, centralities
from .._support.checks import check_instance
from ..io._export import all_pairs, check_intervals
from ._arrange import communities_of
from ._canvas import or_current
from ._models import ONE_WAY, Source, heat_map, named_matrix
from ._names import MAX_TICKS, Labels, drawable, name_ticks, wrapped

# The second marker is smaller, since with no negative coupling it lies on the first.
_MEASURES = (("strength", "#1b7f5c", "o", 1), ("expected influence", "#e89c1c", "s", 0.5))
_LEVEL = 0.05


def intervals(
    model: Source,
    intervals: Intervals,
    *,
    part: slice = slice(None),
    labels: Labels = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each pair's coupling with its interval from `bootstrap`, from the largest down.

    Args:
        model: The fit that was resampled.
        intervals: The result of `bootstrap`.
        part: Which rows to draw, such as `slice(30)` for the first 30. Up to 150 have names.
        labels: A text for each unit, in place of its name: a list, or a dict by name.
        ax: The axes to draw on.
    """
    check_instance(intervals, Intervals, "intervals", "plefka.bootstrap(fit, data)")
    check_instance(part, slice, "part", "slice(30)")
    matrix, names, quantity = named_matrix(model)
    check_intervals(intervals, len(names))
    (texts, style), directed = drawable(names, labels), quantity == ONE_WAY
    pairs = all_pairs(len(names), directed)
    # The intervals are indexed as the model's couplings, which is by target and then source.
    columns = [matrix, intervals.coupling_draws.mean(axis=0).T, *(x.T for x in intervals.couplings)]
    table = np.array([column[tuple(pairs.T)] for column in columns])
    order = np.lexsort(-table[1::-1])[part]
    (fitted, means, low, high), rows = table[:, order], np.arange(len(order))
    axes, is_named = or_current(ax), len(rows) <= MAX_TICKS
    size = 3 if is_named else 1
    span = f"{100 * intervals.level:g}% interval"
    dots: Any = {"ls": "", "rasterized": len(rows) > 5000}
    if is_named:
        axes.hlines(rows, low, high, color="0.72", lw=2.2, label=span)
        link = " → " if directed else " – "
        words = [wrapped(texts[i] + link + texts[j], 72) for i, j in pairs[order]]
        name_ticks(axes.yaxis, words, style)
    else:
        axes.fill_betweenx(rows, low, high, color="0.8", lw=0, label=span, rasterized=True)
        axes.set_ylabel("pairs, by rank")
    axes.plot(means, rows, marker="|", color="0.15", ms=2 * size, label="bootstrap mean", **dots)
    axes.plot(fitted, rows, marker="o", color="#b2182b", ms=size, label="fit", **dots)
    axes.axvline(0, color="0.3", lw=0.6, zorder=1)
    axes.set(xlabel="coupling (±1 coding)" if directed else quantity, ylim=(len(rows), -1))
    axes.set_title("Edges")
    axes.grid(alpha=0.2, lw=0.5)
    axes.legend(fontsize="small", loc="lower right")
    return axes


def centrality(model: Source, *, labels: Labels = None, ax: Axes | None = None) -> Axes:
    """Draw each node's strength, Σⱼ |Wᵢⱼ|, and expected influence, Σⱼ Wᵢⱼ, from the strongest down.

    In a kinetic model these sum the couplings that act on the node. `labels` is as in `network`.
    """
    matrix, names, quantity = named_matrix(model)
    (texts, style), values, axes = drawable(names, labels), centralities(matrix.T), or_current(ax)
    order, rows = np.argsort(-values[0], kind="stable"), np.arange(len(names))
    size = float(np.clip(45 / len(names) ** 0.5, 2, 8))
    axes.hlines(rows, *values[:, order], color="0.75", lw=1)
    for own, (measure, color, marker, scale) in zip(values, _MEASURES, strict=True):
        axes.plot(own[order], rows, marker, color=color, ms=scale * size, label=measure)
    axes.axvline(0, color="0.3", lw=0.6, zorder=1)
    name_ticks(axes.yaxis, [wrapped(texts[k], 56) for k in order], style)
    coding = " (±1 coding)" * ("±1" in quantity)
    axes.set(xlabel=f"sum of couplings{coding}", ylim=(len(rows) - 0.3, -0.7), title="Centrality")
    axes.grid(alpha=0.2, lw=0.5)
    _legend_below(axes)
    return axes


def stability(strength: Strength, *, ax: Axes | None = None) -> Axes:
    """Draw how well the nodes' centralities stand when rows are dropped, from `node_strength`.

    Each line is the mean correlation with the centralities of all rows, and its band spans 95% of
    the subsets. CS is the most that can be dropped while 95% of them stay above the dotted line.
    """
    check_instance(strength, Strength, "strength", "plefka.node_strength(fit, data)")
    axes, dropped = or_current(ax), strength.dropped
    found = (
        (strength.correlations, strength.stability),
        (strength.influence_correlations, strength.influence_stability),
    )
    for (correlations, limit), (measure, color, marker, scale) in zip(
        found, _MEASURES, strict=True
    ):
        band = np.quantile(correlations, [0.025, 0.975], axis=1)
        axes.fill_between(dropped, *band, color=color, alpha=0.18, lw=0)
        label = f"{measure} (CS = {limit:.2f})"
        line: Any = {"color": color, "marker": marker, "ms": 7 * scale, "lw": 2.4 * scale}
        axes.plot(dropped, correlations.mean(axis=1), label=label, **line)
    axes.axhline(CORRELATION, color="0.3", lw=0.8, ls=":")
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlabel="rows dropped", ylabel="correlation with all rows", xlim=(0, 0.8))
    axes.set(ylim=(min(axes.get_ylim()[0], 0), 1.02), title="Stability of centrality")
    axes.grid(alpha=0.2, lw=0.5)
    _legend_below(axes)
    return axes


def differences(comparison: Comparison, *, labels: Labels = None, ax: Axes | None = None) -> Axes:
    """Draw the second group's couplings less the first's, from `compare`, by community.

    A star marks each pair whose corrected p-value is below 0.05. `labels` is as in `network`.
    """
    check_instance(comparison, Comparison, "comparison", "plefka.compare(rows_a, rows_b)")
    (texts, style), axes = drawable(comparison.names, labels), or_current(ax)
    first, second = comparison.couplings
    blocks = communities_of(first + second)
    heat_map(axes, second - first, blocks, texts, style, "second group less first")
    order = np.concatenate(blocks)
    marked = np.argwhere(comparison.p_edges[np.ix_(order, order)] < _LEVEL)
    if len(marked):
        star: Any = {"ms": min(200 / len(order), 10), "mfc": "white", "mec": "black", "mew": 0.6}
        axes.plot(*marked.T, "*", **star)
    which = "A star marks" if len(marked) else "No pair has"
    axes.set_xlabel(f"{which} p < {_LEVEL}, corrected for the number of pairs", fontsize="small")
    axes.set_title(
        f"Differences: p = {comparison.p_structure:.2g} for structure, "
        f"{comparison.p_strength:.2g} for strength"
    )
    return axes


def _legend_below(axes: Axes) -> None:
    """Put the legend under the label of the x axis, where it hides no point."""
    place: Any = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 4}
    axes.legend(fontsize="small", ncols=2, frameon=False, **place)
