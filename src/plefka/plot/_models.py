"""A model's couplings."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.lines import Line2D

from .._fit.result import Fit
from .._models.base import AbstractModel, check_model, system_of
from .._support.memory import check_memory
from ..io._export import named_pairwise, strongest_first
from ..io._read_model import NamedModel
from ._canvas import or_current

_MAX_LABELS, _MAX_EDGES = 50, 150
_POSITIVE, _NEGATIVE = "#b2182b", "#2166ac"


def _as_matrix(source: AbstractModel | Fit | NamedModel) -> tuple[np.ndarray, list[str], str]:
    """The pairs' couplings or strengths, the units' names, and which of the two it is."""
    names, model = named_pairwise(source)
    check_memory(50.0 * len(names) ** 2, f"Drawing {len(names):,} units", "Draw a part of them.")
    matrix, (pairs, weights) = np.zeros((len(names), len(names))), strongest_first(model)
    matrix[tuple(pairs.T)] = weights
    system = system_of(model)
    label = "coupling (±1 coding)" if system.law.is_spin else "coupling"
    label = "strength" if system.links.has_blocks else label
    return matrix + matrix.T, _drawable(tuple(map(str, names))), label


def _drawable(names: tuple[str, ...]) -> list[str]:
    """The names, shortened; a column's number stands in where the font lacks its letters."""
    glyphs = get_font(findfont(FontProperties())).get_charmap()
    short = [" ".join(name.split()) for name in names]
    short = [name if len(name) <= 20 else name[:19] + "…" for name in short]
    return [
        name if all(ord(letter) in glyphs for letter in name) else f"spin {number}"
        for number, name in enumerate(short, 1)
    ]


def couplings(model: AbstractModel | Fit | NamedModel, *, ax: Axes | None = None) -> Axes:
    """The matrix of pair couplings; for `Potts`, of the norms of their zero-sum blocks."""
    (couplings, names, label), axes = _as_matrix(model), or_current(ax)
    limit = np.abs(couplings).max() or 1
    image = axes.imshow(couplings, cmap="RdBu_r", vmin=-limit, vmax=limit)
    axes.figure.colorbar(image, ax=axes, label=label, shrink=0.8)
    axes.set_title("Couplings")
    if len(names) > _MAX_LABELS:
        axes.set(xlabel="spin", ylabel="spin")
        return axes
    text = {"fontsize": 8 if len(names) <= 25 else 5, "parse_math": False}
    axes.set_xticks(range(len(names)), names, rotation=90, **text)
    axes.set_yticks(range(len(names)), names, **text)
    return axes


def network(model: AbstractModel | Fit | NamedModel, *, ax: Axes | None = None) -> Axes:
    """The units on a ring, joined by their strongest couplings: three a unit, up to 150."""
    (couplings, names, _), axes = _as_matrix(model), or_current(ax)
    n = len(names)
    # Ordering the ring by the two leading eigenvectors puts positively coupled spins together.
    leading = np.linalg.eigh(couplings)[1][:, -2:]
    angles = 2 * np.pi * np.argsort(np.argsort(np.arctan2(leading[:, 0], leading[:, -1]))) / n
    places = np.c_[np.cos(angles), np.sin(angles)]
    pairs = np.argwhere(np.triu(couplings))
    pairs = pairs[np.argsort(np.abs(couplings[tuple(pairs.T)]))[-min(3 * n, _MAX_EDGES) :]]
    weights = couplings[tuple(pairs.T)]
    widths = 0.2 + 3 * np.abs(weights) / np.abs(weights).max(initial=1e-12)
    colours = np.where(weights > 0, _POSITIVE, _NEGATIVE).tolist()
    axes.add_collection(
        LineCollection(list(places[pairs]), linewidths=widths, colors=colours, alpha=0.7)
    )
    axes.scatter(*places.T, s=min(40, 2000 / n), color="0.2", zorder=3)
    for name, (x, y) in zip(names, places, strict=True) if n <= _MAX_LABELS else ():
        turn = np.degrees(np.arctan2(y, x)) + 180 * (x < 0)
        side = "right" if x < 0 else "left"
        style = {"rotation_mode": "anchor", "va": "center", "fontsize": 7, "parse_math": False}
        axes.text(1.05 * x, 1.05 * y, name, rotation=turn, ha=side, **style)
    keys = [Line2D([], [], color=colour) for colour in (_POSITIVE, _NEGATIVE)]
    axes.legend(keys, ["positive", "negative"], fontsize="small", loc="lower right")
    reach = 1.15 + (0.04 * max(map(len, names)) if n <= _MAX_LABELS else 0)
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect=1)
    axes.set_title(f"Network: the {len(pairs)} strongest couplings")
    axes.set_axis_off()
    return axes


def features(model: AbstractModel | Fit, shape: tuple[int, int], *, ax: Axes | None = None) -> Axes:
    """Each hidden unit's weights, as a picture of `shape`, which holds the visible units."""
    machine: Any = model.model if isinstance(model, Fit) else model
    check_model(machine)
    if not (layers := system_of(machine).links.layers):
        raise ValueError("model must have layers, such as plefka.RBM(weights). Use couplings.")
    visible, hidden = layers[0].shape
    if np.shape(shape) != (2,) or math.prod(shape) != visible:
        raise ValueError(f"shape is {shape}. Pass a height and a width whose product is {visible}.")
    columns = math.ceil(hidden**0.5)
    tiles = np.asarray(layers[0], float).T.reshape(hidden, *shape)
    tiles = np.pad(tiles, [(0, -hidden % columns), (1, 0), (1, 0)], constant_values=np.nan)
    image = np.block([[*row] for row in tiles.reshape(-1, columns, *tiles.shape[1:])])[1:, 1:]
    axes, limit = or_current(ax), np.nanmax(np.abs(image)) or 1
    shown = axes.imshow(image, cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest")
    axes.figure.colorbar(shown, ax=axes, label="weight", shrink=0.8)
    axes.set_axis_off()
    return axes
