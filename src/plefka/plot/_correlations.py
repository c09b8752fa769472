"""Scatter plots that compare the samples of a Potts model with the data."""

import numpy as np
from matplotlib.axes import Axes

from .._fit.diagnostics.correlations import Correlations
from ._canvas import finish, or_current


def against_data(found: Correlations, kind: str = "covariances", ax: Axes | None = None) -> Axes:
    """Draw the connected correlations ("covariances") or frequencies ("means") against the data."""
    if kind not in ("means", "covariances"):
        raise ValueError(f"kind is {kind!r}. For a Potts fit, choose 'means' or 'covariances'.")
    ax, is_pairs = or_current(ax), kind == "covariances"
    data = found.data if is_pairs else found.data_frequencies
    model = found.model if is_pairs else found.model_frequencies
    # A protein has about a million points, nearly all at the origin, so draw one per pixel.
    width = max(np.abs(data).max(initial=0), np.abs(model).max(initial=0), 1e-12) / 500
    shown = np.unique(np.round(data / width) + 1j * np.round(model / width), return_index=True)[1]
    label = "pairs of states" if is_pairs else "states"
    ax.scatter(data[shown], model[shown], s=8, alpha=0.6, lw=0, label=label, rasterized=True)
    ax.axline((0, 0), slope=1, color="black", lw=0.8, label="model = data")
    if is_pairs and np.isfinite(found.slope):
        label = f"slope {found.slope:.2f}, r = {found.pearson:.3f}"
        ax.axline((0, 0), slope=found.slope, color="#b2182b", lw=1, ls="--", label=label)
    finish(ax, "data", "model's samples", "Connected correlations" if is_pairs else "Frequencies")
    return ax
