"""Figures of a network's bootstrap intervals and centralities, and of how two groups differ."""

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

# The second marker is smaller, since it lies on top of the first if no coupling is negative.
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
    """Draw the coupling of each pair with its bootstrap interval, from the largest coupling down.

    Args:
        model: The fit that was resampled.
        intervals: The result of `bootstrap`.
        part: The range of the sorted pairs to draw, such as `slice(30)` for the first 30. The pairs
            are labelled with their names if there are at most 150.
        labels: Text to show in place of each unit's name: a list in the order of the units, or a
            dict keyed by name.
        ax: The axes to draw on. By default, matplotlib's current axes.

    Returns:
        The axes that were drawn on.
    """
    check_instance(intervals, Intervals, "intervals", "plefka.bootstrap(fit, data)")
    check_instance(part, slice, "part", "slice(30)")
    matrix, names, quantity = named_matrix(model)
    check_intervals(intervals, len(names))
    (texts, style), directed = drawable(names, labels), quantity == ONE_WAY
    pairs = all_pairs(len(names), directed)
    # The intervals are indexed by target and then source, like the model's couplings.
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
        joiner = " → " if directed else " – "
        words = [wrapped(texts[i] + joiner + texts[j], 72) for i, j in pairs[order]]
        name_ticks(axes.yaxis, words, style)
    else:
        axes.fill_betweenx(rows, low, high, color="0.8", lw=0, label=span, rasterized=True)
        axes.set_ylabel("pairs, by rank")
    axes.plot(means, rows, marker="|", color="0.15", ms=2 * size, label="bootstrap mean", **dots)
    axes.plot(fitted, rows, marker="o", color="#b2182b", ms=size, label="fitted value", **dots)
    axes.axvline(0, color="0.3", lw=0.6, zorder=1)
    axes.set(xlabel="coupling (±1 coding)" if directed else quantity, ylim=(len(rows), -1))
    axes.set_title("Edges")
    axes.grid(alpha=0.2, lw=0.5)
    axes.legend(fontsize="small", loc="lower right")
    return axes


def centrality(model: Source, *, labels: Labels = None, ax: Axes | None = None) -> Axes:
    """Draw the strength, Σⱼ |Wᵢⱼ|, and the expected influence, Σⱼ Wᵢⱼ, of each node.

    The nodes are sorted from the strongest down. In a kinetic model, the sums are over the
    couplings that act on the node.

    Args:
        model: A model with pairwise couplings, or a fit.
        labels: Text to show in place of each unit's name: a list in the order of the units, or a
            dict keyed by name.
        ax: The axes to draw on. By default, matplotlib's current axes.

    Returns:
        The axes that were drawn on.
    """
    matrix, names, quantity = named_matrix(model)
    (texts, style), values, axes = drawable(names, labels), centralities(matrix.T), or_current(ax)
    order, rows = np.argsort(-values[0], kind="stable"), np.arange(len(names))
    size = float(np.clip(45 / len(names) ** 0.5, 2, 8))
    axes.hlines(rows, *values[:, order], color="0.75", lw=1)
    for value, (measure, color, marker, scale) in zip(values, _MEASURES, strict=True):
        axes.plot(value[order], rows, marker, color=color, ms=scale * size, label=measure)
    axes.axvline(0, color="0.3", lw=0.6, zorder=1)
    name_ticks(axes.yaxis, [wrapped(texts[k], 56) for k in order], style)
    coding = " (±1 coding)" * ("±1" in quantity)
    axes.set(xlabel=f"sum of couplings{coding}", ylim=(len(rows) - 0.3, -0.7), title="Centrality")
    axes.grid(alpha=0.2, lw=0.5)
    _legend_below(axes)
    return axes


def stability(strength: Strength, *, ax: Axes | None = None) -> Axes:
    """Draw how stable the centralities of the nodes are when rows of the data are dropped.

    Each line is the mean correlation between the centralities from a subset of the rows and those
    from all rows. Its band covers 95% of the subsets. The legend gives the CS coefficient, which is
    the largest fraction of rows that can be dropped while 95% of the subsets stay above the dotted
    line.

    Args:
        strength: The result of `node_strength`.
        ax: The axes to draw on. By default, matplotlib's current axes.

    Returns:
        The axes that were drawn on.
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
    axes.set(xlabel="rows dropped", ylabel="correlation with the full data", xlim=(0, 0.8))
    axes.set(ylim=(min(axes.get_ylim()[0], 0), 1.02), title="Stability of centrality")
    axes.grid(alpha=0.2, lw=0.5)
    _legend_below(axes)
    return axes


def differences(comparison: Comparison, *, labels: Labels = None, ax: Axes | None = None) -> Axes:
    """Draw a heat map of the second group's couplings minus the first group's.

    The units are ordered by community. A star marks each pair whose p-value, corrected for the
    number of pairs, is below 0.05.

    Args:
        comparison: The result of `compare`.
        labels: Text to show in place of each unit's name: a list in the order of the units, or a
            dict keyed by name.
        ax: The axes to draw on. By default, matplotlib's current axes.

    Returns:
        The axes that were drawn on.
    """
    check_instance(comparison, Comparison, "comparison", "plefka.compare(rows_a, rows_b)")
    (texts, style), axes = drawable(comparison.names, labels), or_current(ax)
    first, second = comparison.couplings
    blocks = communities_of(first + second)
    heat_map(axes, second - first, blocks, texts, style, "second group minus first group")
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
