"""A contact map."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from ._canvas import canvas


def contact_map(
    scores: np.ndarray, best: np.ndarray, positions: Sequence[int], score: str, axis: str
) -> Figure:
    """Every pair's score above the diagonal, and below it the pairs in `best`, as rows of i < j."""
    figure, (axes,) = canvas("Predicted contacts", width=6.8)
    figure.set_figheight(6.6)
    places = np.asarray(positions)
    low, size = places.min(), np.ptp(places) + 1
    # Residues that have no column stay blank, so that the axes are to scale.
    image = np.full((size, size), np.nan)
    image[np.ix_(places - low, places - low)] = scores
    image[np.tril_indices(size)] = np.nan
    ends = (low - 0.5, low + size - 0.5)
    # Neighbours along the chain can outscore every contact, and would wash the others out.
    top = max(scores[tuple(best.T)].max() if len(best) else scores.max(), 1e-12)
    shown = axes.imshow(image, cmap="Blues", vmin=0, vmax=top, extent=(*ends, *ends[::-1]))
    figure.colorbar(shown, ax=axes, label=score, shrink=0.8, extend="both")
    axes.plot(ends, ends, color="0.6", lw=0.8)
    area = float(np.clip((300 / size) ** 2, 3, 40))
    axes.scatter(*places[best.T], s=area, color="#b2182b", linewidths=0)
    title = f"Above: every pair. Below: the {len(best)} best that are over 4 apart"
    axes.set(xlabel=axis, ylabel=axis, xlim=ends, ylim=ends[::-1])
    axes.set_title(title, fontsize="medium")
    return figure
