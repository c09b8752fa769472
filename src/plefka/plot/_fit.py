"""How a fitted model compares with the data."""

import functools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._fit.diagnostics.assess import Report
from .._fit.diagnostics.potts_report import PottsReport
from .._fit.result import Fit
from .._support.checks import check_instance
from ._canvas import canvas, finish, or_current
from ._correlations import against_data
from ._models import couplings, network

_MAX_POINTS = 20_000


def moments(
    report: Report | PottsReport, *, kind: str = "covariances", ax: Axes | None = None
) -> Axes:
    """The model's "means", "covariances" or "triplets" against the data's, from `assess`."""
    if isinstance(report, PottsReport):
        return against_data(report.correlations, kind, ax)
    check_instance(report, Report, "report", "plefka.assess(fit, data)")
    if kind not in ("means", "covariances", "triplets"):
        raise ValueError(f"kind is {kind!r}. Choose 'means', 'covariances' or 'triplets'.")
    data, model, points = report.data_means, report.model_means, "spins"
    if kind == "covariances":
        pairs, points = np.triu_indices(len(data), 1), "pairs"
        data, model = report.data_covariance[pairs], report.model_covariance[pairs]
    if kind == "triplets":
        data, model, points = report.data_triplets, report.model_triplets, kind
    ax, every = or_current(ax), 1 + len(data) // _MAX_POINTS
    ax.scatter(data[::every], model[::every], s=14, alpha=0.6, label=points, rasterized=True)
    ax.axline(
        (np.nan_to_num(data).mean() if data.size else 0,) * 2,
        slope=1,
        color="black",
        lw=0.8,
        label="equal",
    )
    finish(ax, "data", "model", kind.capitalize())
    return ax


def activity(report: Report, *, ax: Axes | None = None) -> Axes:
    """P(K), the chance that K spins are +1: in the data, the model, and independent spins."""
    check_instance(report, Report, "report", "plefka.assess(fit, data)")
    ax, rates = or_current(ax), (1 + report.data_means) / 2
    alone = functools.reduce(np.convolve, np.c_[1 - rates, rates])
    seen = np.nan_to_num(report.data_activity)
    curves = {
        "data": (seen, "ko"),
        "model": (report.model_activity, "-"),
        "independent": (alone, ":"),
    }
    for label, (chances, style) in curves.items():
        ax.semilogy(np.where(chances > 0, chances, np.nan), style, label=label, markersize=4)
    floor = np.min(seen, where=seen > 0, initial=0.1) / 10
    last = np.flatnonzero(np.maximum(seen, report.model_activity) > floor).max(initial=1)
    ax.set(xlim=(-0.5, last + 0.5), ylim=(floor, 1.5))
    finish(ax, "K, the spins at +1", "P(K)", "Activity")
    return ax


def overview(fit: Fit, report: Report | None) -> Figure:
    """The coupling matrix and the network; with a report, the model against the data too."""
    kind = "Ising model" if report else "Network"
    title = f"{kind} of {len(fit.names)} columns, fitted by {fit.method}"
    figure, panels = canvas(title, 2, 3 if report else 1)
    figure.set_figheight(15 if report else 6)
    couplings(fit, ax=panels[0])
    network(fit, ax=panels[1])
    if report:
        for panel, kind in zip(panels[2:], ("means", "covariances", "triplets"), strict=False):
            moments(report, kind=kind, ax=panel)
        activity(report, ax=panels[5])
    return figure
