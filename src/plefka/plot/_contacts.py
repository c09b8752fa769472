"""A contact map."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._dca.scores import NEIGHBOURS, ranked_pairs
from .._fit.diagnostics.correlations import Correlations
from ._canvas import canvas, or_current
from ._correlations import against_data


def contacts(
    scores: ArrayLike, *, positions: Sequence[int] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a contact map, with all scores above the diagonal and the best pairs below it.

    For n columns, the dots below the diagonal mark the n highest-scoring pairs with |i − j| > 4.

    Args:
        scores: The `(n, n)` matrix from `contact_scores`.
        positions: The number of each column, such as `Alignment.positions`. By default the columns
            are numbered from 1.
        ax: The axes to draw on. By default, matplotlib's current axes.

    Returns:
        The axes that were drawn on.
    """
    matrix = np.asarray(scores, float)
    places = (
        np.arange(1, len(np.atleast_1d(matrix)) + 1) if positions is None else np.asarray(positions)
    )
    if places.ndim != 1 or matrix.shape != 2 * places.shape or not places.size:
        raise ValueError(
            f"scores has shape {matrix.shape}, and there are {places.size} positions. Pass the "
            "square matrix from plefka.contact_scores, and one position for each of its rows."
        )
    ax, best = or_current(ax), ranked_pairs(matrix, places)[1][: len(places)]
    low, size = places.min(), int(np.ptp(places)) + 1
    # Residues that have no column stay blank, so that the axes are to scale.
    image = np.full((size, size), np.nan)
    image[np.ix_(places - low, places - low)] = matrix
    image[np.tril_indices(size)] = np.nan
    ends = (low - 0.5, low + size - 0.5)
    # Neighbours along the chain can score higher than any contact, so they are left out of the
    # colour scale. Otherwise the contacts would be too pale to see.
    top = max(matrix[tuple(best.T)].max() if len(best) else matrix.max(), 1e-12)
    shown = ax.imshow(image, cmap="Blues", vmin=0, vmax=top, extent=(*ends, *ends[::-1]))
    ax.figure.colorbar(shown, ax=ax, label="score", shrink=0.8, extend="both")
    ax.plot(ends, ends, color="0.6", lw=0.8)
    area = float(np.clip((300 / size) ** 2, 3, 40))
    ax.scatter(*places[best.T], s=area, color="#b2182b", linewidths=0)
    title = f"Above: all scores. Below: the {len(best)} best pairs with |i − j| > {NEIGHBOURS}"
    ax.set(xlabel="position", ylabel="position", xlim=ends, ylim=ends[::-1])
    ax.set_title(title, fontsize="medium")
    return ax


def contact_map(
    scores: np.ndarray,
    positions: Sequence[int],
    score: str,
    axis: str,
    samples: Correlations | None,
) -> Figure:
    """Return the figure of `plefka contacts --plot`.

    It has the contact map and, if `samples` is given, their correlations against the data's.
    """
    figure, (ax, *rest) = canvas(f"Predicted contacts: {score}", 2 if samples else 1, width=6.8)
    figure.set_figheight(6.6)
    contacts(scores, positions=positions, ax=ax).set(xlabel=axis, ylabel=axis)
    if samples:
        against_data(samples, ax=rest[0]).set_box_aspect(1)
    return figure
