"""How a fitted model compares with the data."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._fit.assess import Report
from .._fit.result import Fit
from .._support.checks import check_instance
from ._canvas import canvas, finish, or_current
from ._models import couplings, network

_MAX_POINTS = 20_000


def moments(report: Report, *, kind: str = "covariances", ax: Axes | None = None) -> Axes:
    """The model's "means" or "covariances" against the data's, from the result of `assess`."""
    check_instance(report, Report, "report", "plefka.assess(fit, data)")
    if kind not in ("means", "covariances"):
        raise ValueError(f"kind is {kind!r}. Choose 'means' or 'covariances'.")
    data, model, points = report.data_means, report.model_means, "spins"
    if kind == "covariances":
        pairs, points = np.triu_indices(len(data), 1), "pairs"
        data, model = report.data_covariance[pairs], report.model_covariance[pairs]
    ax, every = or_current(ax), 1 + len(data) // _MAX_POINTS
    ax.scatter(data[::every], model[::every], s=14, alpha=0.6, label=points, rasterized=True)
    ax.axline((data.mean() if data.size else 0,) * 2, slope=1, color="black", lw=0.8, label="equal")
    finish(ax, "data", "model", kind.capitalize())
    return ax


def overview(fit: Fit, report: Report) -> Figure:
    """The coupling matrix, the network, and the model's moments against the data's."""
    figure, panels = canvas(f"Ising model of {len(fit.names)} spins, fitted by {fit.method}", 2, 2)
    figure.set_figheight(11)
    couplings(fit, ax=panels[0])
    network(fit, ax=panels[1])
    moments(report, kind="means", ax=panels[2])
    moments(report, ax=panels[3])
    return figure
