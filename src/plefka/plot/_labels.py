"""Labels for a network's nodes that overlap neither each other nor any node."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.colors import to_rgb
from matplotlib.patches import FancyArrowPatch
from scipy.spatial import KDTree

from ._names import small_size

# All lengths are in points.
_SMALLEST, _PAD, _CELL = 4.5, 0.8, 2.0
# The gaps to try between a node and its label. With any but the first, a line joins the two.
_GAPS = np.array([0.5, 4, 9, 16])
_ANGLES = np.pi / 2 + np.arange(16) * np.pi / 8
_SHORT = 3  # names of up to this many letters can go inside their nodes
MAX_LABELS = 400


class NodeLabels(Artist):
    """An artist that sizes the nodes and places their labels whenever the axes change size.

    The available room is known only when the figure is drawn. Short names go inside their nodes.
    Longer names are placed one at a time, each at the free position beside its node that covers the
    fewest edges. The font shrinks until every label has a position. Labels that do not fit at the
    smallest size are hidden, and a note says how many are shown.

    Args:
        axes: The axes that hold the network.
        places: The positions of the nodes, in data coordinates.
        names: The labels of the nodes. An empty label is not drawn.
        style: The text properties of the labels.
        fills: The colours of the nodes.
        marks: The collections that draw the nodes, and any arrows that must end at a node's rim.
        edges: The indices of the two nodes of each edge, and the width times the opacity of each.
    """

    zorder = 0  # it must be drawn before the artists that it changes

    def __init__(
        self,
        axes: Axes,
        places: np.ndarray,
        names: Sequence[str],
        style: dict[str, Any],
        fills: Sequence[Any],
        marks: Sequence[PathCollection | FancyArrowPatch],
        edges: tuple[np.ndarray, np.ndarray],
    ) -> None:
        super().__init__()
        self.places, self.marks, self.edges, self.fills = places, marks, edges, fills
        strengths = np.bincount(edges[0].ravel(), edges[1].repeat(2), len(places))
        named = [k for k in np.argsort(-strengths, kind="stable") if names[k]]
        self.total, self.labelled, self.size = len(named), named[:MAX_LABELS], small_size()
        centred = {"ha": "center", "va": "center", "zorder": 4, "in_layout": False, **style}
        backing = {"boxstyle": "round,pad=0.08", "color": "white", "alpha": 0.75, "lw": 0}
        x, y = places.T
        self.texts = {
            k: axes.text(x[k], y[k], names[k], bbox=backing, linespacing=1.0, **centred)
            for k in sorted(self.labelled)
        }
        self.are_short = all(len(name) <= _SHORT for name in names)
        self.leaders = LineCollection([], colors="black", linewidths=0.6, zorder=2.5)
        axes.add_collection(self.leaders, autolim=False)
        self.note = axes.text(1, 0, "", transform=axes.transAxes, ha="right", va="top", size=6)
        self.done: Any = None
        self.set_in_layout(False)

    def draw(self, renderer: Any) -> None:
        """Place the labels, which the axes then draw."""
        axes: Any = self.axes
        pixels = renderer.points_to_pixels(1.0)
        centres = axes.transData.transform(self.places) / pixels
        frame = axes.bbox.extents / pixels
        if (state := (pixels, np.r_[centres.ravel(), frame].round(2).tobytes())) == self.done:
            return
        self.done, n = state, len(centres)
        nearest = KDTree(centres).query(centres, [2])[0].min()
        radius = min(0.4 * nearest, 1.1 * self.size)
        is_inside = self.are_short and self._put_inside(radius, renderer)
        if not is_inside:
            radius = float(np.clip(0.11 * (np.prod(frame[2:] - frame[:2]) / n) ** 0.5, 1, 7))
            self._put_beside(centres, radius, frame, renderer)
        for mark in self.marks:
            if isinstance(mark, PathCollection):
                mark.set_sizes([(2 * radius) ** 2])
            else:
                mark.shrinkA = mark.shrinkB = radius
        for k, text in self.texts.items():
            is_dark = np.dot(to_rgb(self.fills[k]), [0.3, 0.6, 0.1]) < 0.45
            text.set_color("white" if is_inside and is_dark else "black")
            text.get_bbox_patch().set_visible(not is_inside)  # type: ignore[union-attr]
        shown = sum(text.get_visible() for text in self.texts.values())
        self.note.set_text(f"{shown} of {self.total:,} names fit" if shown < self.total else "")

    def _halves(self, size: float, renderer: Any) -> np.ndarray:
        """Set the font size, and return half the width and half the height of each label."""
        for text in self.texts.values():
            text.set(fontsize=size, visible=True)
        boxes = [self.texts[k].get_window_extent(renderer).size for k in self.labelled]
        return np.reshape(boxes, (-1, 2)) / renderer.points_to_pixels(2.0)

    def _put_inside(self, radius: float, renderer: Any) -> bool:
        reach = np.linalg.norm(self._halves(self.size, renderer), axis=1).max(initial=1)
        size = self.size * min(radius / reach, 1)
        if not self.labelled or size < 1.2 * _SMALLEST:
            return False
        for k, text in self.texts.items():
            text.set(fontsize=size, position=self.places[k], va="center_baseline")
        self.leaders.set_segments([])
        return True

    def _put_beside(
        self, centres: np.ndarray, radius: float, frame: np.ndarray, renderer: Any
    ) -> None:
        ink = _Ink(centres[self.edges[0]], self.edges[1], frame)
        area = np.prod(frame[2:] - frame[:2])
        filled = 4 * np.prod(self._halves(self.size, renderer) + _PAD, axis=1).sum() / area
        size = self.size * min(0.18 / max(filled, 1e-9), 1) ** 0.5
        while True:
            size = max(size, _SMALLEST)
            halves = self._halves(size, renderer) + _PAD
            spots, starts = _placed(centres, radius, self.labelled, halves, frame, ink)
            if size == _SMALLEST or not np.isnan(spots).any():
                break
            size *= 0.9
        axes: Any = self.axes

        def in_data(points: np.ndarray) -> np.ndarray:
            return axes.transData.inverted().transform(points * renderer.points_to_pixels(1.0))

        for k, spot in zip(self.labelled, in_data(spots), strict=True):
            fits = not np.isnan(spot).any()
            self.texts[k].set(visible=fits, position=spot if fits else self.places[k], va="center")
        lines = np.stack([in_data(starts), self.places[self.labelled]], axis=1)
        self.leaders.set_segments([*lines[~np.isnan(starts[:, 0])]])


class _Ink:
    """A summed-area table, which gives the area that edges cover within any rectangle."""

    def __init__(self, ends: np.ndarray, widths: np.ndarray, frame: np.ndarray) -> None:
        along = np.linspace(0, 1, 64)[:, None, None]
        points = (ends[:, 0] * (1 - along) + ends[:, 1] * along).reshape(-1, 2)
        areas = np.tile(widths * np.linalg.norm(ends[:, 0] - ends[:, 1], axis=1) / 64, 64)
        self.corner = frame[:2]
        bins = [np.arange(frame[k], frame[k + 2] + 2 * _CELL, _CELL) for k in (0, 1)]
        cells = np.histogram2d(points[:, 0], points[:, 1], bins, weights=areas)[0]
        self.sums = np.pad(cells.cumsum(axis=0).cumsum(axis=1), (1, 0))

    def within(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        last, sums = np.array(self.sums.shape) - 1, self.sums
        (a, b), (c, d) = (
            np.clip(np.rint((x - self.corner) / _CELL), 0, last).astype(int).T for x in (low, high)
        )
        return sums[c, d] - sums[a, d] - sums[c, b] + sums[a, b]


def _placed(
    centres: np.ndarray,
    radius: float,
    labelled: Sequence[int],
    halves: np.ndarray,
    frame: np.ndarray,
    ink: _Ink,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre of each label, and the start of the line that joins it to its node.

    The centre is NaN if the label does not fit, and the start is NaN if it needs no line.
    """
    ways = np.tile(np.c_[np.cos(_ANGLES), np.sin(_ANGLES)], (len(_GAPS), 1))
    gaps = _GAPS.repeat(len(_ANGLES))
    spots, starts = np.full((2, len(labelled), 2), np.nan)
    for label in [*range(len(labelled))] * 2:  # a second pass can use any room left over
        centre, half = centres[labelled[label]], halves[label]
        spots[label] = starts[label] = np.nan
        touching = centre + ways * (radius + gaps)[:, None]
        tried = touching + half * np.clip(2**0.5 * ways, -1, 1)
        others = np.delete(centres, labelled[label], axis=0)
        others = others[
            np.all(np.abs(others - centre) < 2 * half + 3 * radius + 2 * gaps[-1], axis=1)
        ]
        outside = np.maximum(np.abs(tried[:, None] - others) - half, 0)
        clearance = np.linalg.norm(outside, axis=2).min(axis=1, initial=np.inf) - radius
        free = (clearance > 0.5) & np.all(
            (tried - half > frame[:2]) & (tried + half < frame[2:]), 1
        )
        free &= ~np.all(np.abs(tried[:, None] - spots) < half + halves, axis=2).any(axis=1)
        if free.any():
            # Penalise positions close to another node, where the label could seem to belong to it.
            ambiguity = np.maximum(6 - clearance, 0) * 4
            costs = (
                ink.within(tried - half - 2, tried + half + 2) * 3 / half[1] + 3 * gaps + ambiguity
            )
            best = np.argmin(np.where(free, costs + 2 * np.abs(ways.prod(axis=1)), np.inf))
            spots[label] = tried[best]
            starts[label] = touching[best] if gaps[best] > _GAPS[0] else np.nan
    return spots, starts
