"""Figures of a model's parameters: its coupling matrix, and the weights of its hidden units."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from .._fit.result import Fit
from .._models.model import AbstractModel, check_model
from ..io._export import as_matrix, is_directed, is_of_spins, named_pairwise
from ..io._read_model import NamedModel
from ._arrange import communities_of
from ._canvas import or_current
from ._names import Labels, drawable, name_ticks, wrapped

ONE_WAY = "coupling from row to column (±1 coding)"
POSITIVE, NEGATIVE = "#b2182b", "#2166ac"
_LONG = 24  # if a name has more letters than this, the columns of a matrix show numbers instead
Source = AbstractModel | Fit | NamedModel


def named_matrix(source: Source) -> tuple[np.ndarray, list[str], str]:
    """Return the matrix of couplings, the names of the units, and an axis label for the entries.

    If each pair has a block of couplings, its entry is the norm of that block, called its strength.
    """
    names, model = named_pairwise(source)
    quantity = "coupling (±1 coding)" if is_of_spins(model) else "coupling"
    if is_directed(model):
        quantity = ONE_WAY
    elif model.operator.block_shape:
        quantity = "strength"
    return as_matrix(model, "Drawing"), [*map(str, names)], quantity


def couplings(
    model: Source, *, order: str | None = None, labels: Labels = None, ax: Axes | None = None
) -> Axes:
    """Draw the matrix of couplings as a heat map.

    For a `Potts` model, each entry is the norm of a pair's block of couplings in the zero-sum
    gauge.

    Args:
        model: A model with pairwise couplings, or a fit.
        order: The order of the units. "community" groups them by community and frames each
            community, and is the default for a fit. "given" keeps their order in the model, and is
            the default for a model.
        labels: Text to show in place of each unit's name: a list in the order of the units, or a
            dict keyed by name.
        ax: The axes to draw on. By default, matplotlib's current axes.

    Returns:
        The axes that were drawn on.
    """
    matrix, names, quantity = named_matrix(model)
    if order not in (None, "community", "given"):
        raise ValueError(f"order is {order!r}. Choose 'community' or 'given'.")
    by_community = isinstance(model, Fit) if order is None else order == "community"
    blocks = communities_of(matrix) if by_community else [[*range(len(names))]]
    texts, style = drawable(names, labels)
    axes = or_current(ax)
    heat_map(axes, matrix, blocks, texts, style, quantity)
    axes.set_title("Couplings, by community" if by_community else "Couplings")
    return axes


def heat_map(
    axes: Axes,
    matrix: np.ndarray,
    blocks: Sequence[Sequence[int]],
    names: Sequence[str],
    style: dict[str, Any],
    quantity: str,
    limit: float | None = None,
) -> None:
    """Draw a signed matrix with its units in the order of `blocks`, and a frame around each block.

    The colour scale runs from `-limit` to `limit`, which by default is the largest absolute entry.
    """
    order, limit = np.concatenate(blocks), limit or np.abs(matrix).max() or 1
    scale: Any = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}
    image = axes.imshow(matrix[np.ix_(order, order)], **scale)
    axes.figure.colorbar(image, ax=axes, label=quantity, shrink=0.7, aspect=30, pad=0.02)
    corner = -0.5
    for size in map(len, blocks):
        if 1 < size < len(order):
            axes.add_patch(Rectangle((corner, corner), size, size, fill=False, ec="0.2", lw=0.7))
        corner += size
    rows = columns = [names[k] for k in order]
    is_long = max(map(len, rows)) > _LONG
    if is_long:
        columns = [str(k + 1) for k in range(len(rows))]
        rows = [wrapped(f"{name} ({k})", 56) for name, k in zip(rows, columns, strict=True)]
    name_ticks(axes.yaxis, rows, style)
    name_ticks(axes.xaxis, columns, style | {"rotation": 90})


def features(model: AbstractModel | Fit, shape: tuple[int, int], *, ax: Axes | None = None) -> Axes:
    """Draw the weights of each hidden unit as a small image, with all the images in a grid.

    Args:
        model: A model with layers, such as an `RBM`, or a fit of one. Only the first hidden layer
            is drawn.
        shape: The height and width of one image. Their product is the number of visible units.
        ax: The axes to draw on. By default, matplotlib's current axes.

    Returns:
        The axes that were drawn on.
    """
    machine: Any = model.model if isinstance(model, Fit) else model
    check_model(machine)
    if not (layers := machine.operator.stored_layers):
        raise ValueError(
            "model must have layers, such as plefka.RBM(weights). For other models, use "
            "plefka.plot.couplings."
        )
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
