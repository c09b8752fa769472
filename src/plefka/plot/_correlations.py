"""The statistics of a Potts model's samples, against the data's."""

import numpy as np
from matplotlib.axes import Axes

from .._fit.diagnostics.correlations import Correlations
from ._canvas import finish, or_current


def against_data(found: Correlations, kind: str = "covariances", ax: Axes | None = None) -> Axes:
    """Draw the connected correlations ("covariances"), or the frequencies ("means")."""
    if kind not in ("means", "covariances"):
        raise ValueError(f"kind is {kind!r}. For a Potts fit, choose 'means' or 'covariances'.")
    ax, is_pairs = or_current(ax), kind == "covariances"
    data = found.data if is_pairs else found.data_frequencies
    model = found.model if is_pairs else found.model_frequencies
    # Nearly all of a protein's million points lie at the origin. One for each pixel will do.
    width = max(np.abs(data).max(initial=0), np.abs(model).max(initial=0), 1e-12) / 500
    shown = np.unique(np.round(data / width) + 1j * np.round(model / width), return_index=True)[1]
    label = "pairs of states" if is_pairs else "states"
    ax.scatter(data[shown], model[shown], s=8, alpha=0.6, lw=0, label=label, rasterized=True)
    ax.axline((0, 0), slope=1, color="black", lw=0.8, label="equal")
    if is_pairs and np.isfinite(found.slope):
        label = f"slope {found.slope:.2f}, r = {found.pearson:.3f}"
        ax.axline((0, 0), slope=found.slope, color="#b2182b", lw=1, ls="--", label=label)
    finish(ax, "data", "model's samples", "Connected correlations" if is_pairs else "Frequencies")
    return ax
