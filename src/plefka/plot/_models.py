"""A model's couplings."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from .._fit.result import Fit
from .._models.model import AbstractModel, check_model
from ..io._export import as_matrix, is_directed, is_of_spins, named_pairwise
from ..io._read_model import NamedModel
from ._canvas import or_current

_MAX_LABELS, _MAX_EDGES, _MAX_SPARSE = 50, 150, 5000
_ONE_WAY = "coupling of the row on the column (±1 coding)"
_POSITIVE, _NEGATIVE = "#b2182b", "#2166ac"


def _as_matrix(source: AbstractModel | Fit | NamedModel) -> tuple[np.ndarray, list[str], str]:
    """The pairs' couplings or strengths, the units' names, and which of the two it is."""
    names, model = named_pairwise(source)
    label = "coupling (±1 coding)" if is_of_spins(model) else "coupling"
    if is_directed(model):
        label = _ONE_WAY
    elif model.operator.block_shape:
        label = "strength"
    return as_matrix(model, "Drawing"), _drawable(tuple(map(str, names))), label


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


def network(
    model: AbstractModel | Fit | NamedModel,
    *,
    groups: Sequence | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The units, drawn together by their couplings, and coloured by a label each in `groups`.

    A sparse network shows every edge, up to 5,000. One in which nearly all pairs are coupled shows
    the strongest: three a unit, up to 150. A kinetic model has arrows, and none from a spin to
    itself.
    """
    (couplings, names, label), axes = _as_matrix(model), or_current(ax)
    n, arrows = len(names), label == _ONE_WAY
    pairs = np.argwhere(np.triu(couplings, 1) + arrows * np.tril(couplings, -1))
    if groups is not None and np.shape(groups) != (n,):
        raise ValueError(
            f"groups has shape {np.shape(groups)}. Pass a label for each of {n} units."
        )
    total, is_sparse = len(pairs), len(pairs) <= 0.9 * n * (n - 1) / (2 - arrows)
    most = _MAX_SPARSE if is_sparse else min(3 * n, _MAX_EDGES)
    pairs = pairs[np.argsort(np.abs(couplings[tuple(pairs.T)]))[-most:]]
    weights = couplings[tuple(pairs.T)]
    sizes = np.abs(weights) / np.abs(weights).max(initial=1e-12)
    places, colours = _spring(n, pairs, sizes), np.where(weights > 0, _POSITIVE, _NEGATIVE).tolist()
    ends, widths = list(places[pairs]), 0.2 + 3 * sizes
    if arrows:
        bent: Any = {"connectionstyle": "arc3,rad=0.12", "mutation_scale": 9, "shrinkB": 5}
        for end, width, colour in zip(ends, widths, colours, strict=True):
            shape: Any = {"arrowstyle": "-|>", "lw": width, "color": colour, "alpha": 0.7}
            axes.add_patch(FancyArrowPatch(end[0], end[1], **shape, **bent))
    else:
        axes.add_collection(LineCollection(ends, linewidths=widths, colors=colours, alpha=0.7))
    keys: list[Any] = [Line2D([], [], color=colour) for colour in (_POSITIVE, _NEGATIVE)]
    labels = np.array([""] * n if groups is None else [*map(str, groups)])
    kinds = list(dict.fromkeys(labels.tolist()))
    for number, kind in enumerate(kinds):
        style: Any = {"s": min(70, 2500 / n), "color": "0.2" if groups is None else f"C{number}"}
        keys.append(axes.scatter(*places[labels == kind].T, zorder=3, **style))
    style = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center", "parse_math": False}
    for name, place in zip(names, places, strict=True) if n <= _MAX_LABELS else ():
        axes.annotate(name, place, fontsize=7, **style)
    texts = ["positive", "negative", *([] if groups is None else _drawable(tuple(kinds)))]
    legend = axes.legend(keys[: len(texts)], texts, fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)
    axes.set(xlim=(-1.25, 1.25), ylim=(-1.25, 1.25), aspect=1)
    shown = f"{total} couplings" if len(pairs) == total else f"the {len(pairs)} strongest couplings"
    axes.set_title(f"Network: {shown}")
    axes.set_axis_off()
    return axes


def _spring(n: int, pairs: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Fruchterman and Reingold's layout. An unseen hub keeps lone units from flying off."""
    import networkx

    graph = networkx.Graph()
    graph.add_weighted_edges_from((unit, n, 0.1) for unit in range(n))
    graph.add_weighted_edges_from(
        (i, j, w) for (i, j), w in zip(pairs.tolist(), sizes, strict=True)
    )
    found = networkx.spring_layout(graph, k=2 / n**0.5, iterations=200 if n < 500 else 30, seed=0)
    return networkx.rescale_layout(np.array([found[unit] for unit in range(n)]))


def features(model: AbstractModel | Fit, shape: tuple[int, int], *, ax: Axes | None = None) -> Axes:
    """Each hidden unit's weights, as a picture of `shape`, which holds the visible units."""
    machine: Any = model.model if isinstance(model, Fit) else model
    check_model(machine)
    if not (layers := machine.operator.stored_layers):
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
