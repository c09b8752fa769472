"""A fitted model, and how it compares with the data."""

from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.lines import Line2D

from .._fit.assess import Report
from .._fit.result import Fit
from ._canvas import canvas, finish

_MAX_LABELS, _MAX_EDGES, _MAX_POINTS = 50, 150, 20_000
_POSITIVE, _NEGATIVE = "#b2182b", "#2166ac"


def overview(fit: Fit, report: Report) -> Figure:
    """The coupling matrix, the network, and the model's moments against the data's."""
    figure, panels = canvas(f"Ising model of {len(fit.names)} spins, fitted by {fit.method}", 2, 2)
    figure.set_figheight(11)
    couplings = np.asarray(fit.model.couplings)
    names = _drawable(fit.names)
    _matrix(panels[0], couplings, names)
    _network(panels[1], couplings, names)
    pairs = np.triu_indices(len(names), 1)
    _against(panels[2], report.data_means, report.model_means, "Means", "spins")
    _against(
        panels[3],
        report.data_covariance[pairs],
        report.model_covariance[pairs],
        "Covariances",
        "pairs",
    )
    return figure


def _drawable(names: tuple[str, ...]) -> list[str]:
    """The names, shortened; a column's number stands in where the font lacks its letters."""
    glyphs = get_font(findfont(FontProperties())).get_charmap()
    short = [" ".join(name.split()) for name in names]
    short = [name if len(name) <= 20 else name[:19] + "…" for name in short]
    return [
        name if all(ord(letter) in glyphs for letter in name) else f"spin {number}"
        for number, name in enumerate(short, 1)
    ]


def _matrix(axes: Any, couplings: np.ndarray, names: list[str]) -> None:
    limit = np.abs(couplings).max() or 1
    image = axes.imshow(couplings, cmap="RdBu_r", vmin=-limit, vmax=limit)
    axes.figure.colorbar(image, ax=axes, label="coupling (±1 coding)", shrink=0.8)
    axes.set_title("Couplings")
    if len(names) > _MAX_LABELS:
        axes.set(xlabel="spin", ylabel="spin")
        return
    text = {"fontsize": 8 if len(names) <= 25 else 5, "parse_math": False}
    axes.set_xticks(range(len(names)), names, rotation=90, **text)
    axes.set_yticks(range(len(names)), names, **text)


def _network(axes: Any, couplings: np.ndarray, names: list[str]) -> None:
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


def _against(axes: Any, data: np.ndarray, model: np.ndarray, title: str, points: str) -> None:
    every = 1 + len(data) // _MAX_POINTS
    axes.scatter(data[::every], model[::every], s=14, alpha=0.6, label=points, rasterized=True)
    axes.axline(
        (data.mean() if data.size else 0,) * 2, slope=1, color="black", lw=0.8, label="equal"
    )
    finish(axes, "data", "model", title)
