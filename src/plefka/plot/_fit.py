"""Figures that compare a fitted model with the data."""

import functools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .._fit.diagnostics.assess import Report
from .._fit.diagnostics.potts_report import PottsReport
from .._support.checks import check_instance
from ._canvas import finish, or_current
from ._correlations import against_data

_MAX_POINTS = 20_000


def moments(
    report: Report | PottsReport, *, kind: str = "covariances", ax: Axes | None = None
) -> Axes:
    """Draw a scatter plot of the model's moments against the data's.

    The points of a model that matches the data lie on the diagonal line.

    Args:
        report: The result of `assess`.
        kind: The moments to draw: "means", "covariances", or "triplets" for third central moments.
            A Potts fit has only "means", its frequencies, and "covariances", its connected
            correlations.
        ax: The axes to draw on. By default, matplotlib's current axes.

    Returns:
        The axes that were drawn on.
    """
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
    label = points if np.isfinite(data).any() else None
    ax.scatter(data[::every], model[::every], s=14, alpha=0.6, label=label, rasterized=True)
    ax.axline(
        (np.nan_to_num(data).mean() if data.size else 0,) * 2,
        slope=1,
        color="black",
        lw=0.8,
        label="model = data",
    )
    finish(ax, "data", "model", kind.capitalize())
    return ax


def activity(report: Report, *, ax: Axes | None = None) -> Axes:
    """Draw P(K), the probability that exactly K spins are +1, for the model and the data.

    A third curve is for independent spins with the data's means. The data's P(K) is counted over
    the rows that have no missing values, and is left out if there are none. Its bars show one
    standard error.

    Args:
        report: The result of `assess`, for binary data.
        ax: The axes to draw on. By default, matplotlib's current axes.

    Returns:
        The axes that were drawn on.
    """
    check_instance(report, Report, "report", "plefka.assess(fit, data)")
    ax, rates = or_current(ax), (1 + report.data_means) / 2
    independent = functools.reduce(np.convolve, np.c_[1 - rates, rates])
    seen = np.nan_to_num(report.data_activity)
    curves = (("model", report.model_activity, "-"), ("independent", independent, ":"))
    for label, probabilities, style in curves:
        ax.semilogy(np.where(probabilities > 0, probabilities, np.nan), style, label=label)
    if len(counts := np.flatnonzero(seen)):
        errors = report.data_activity_error[counts]
        ax.errorbar(counts, seen[counts], errors, fmt="ko", ms=3, elinewidth=0.8, label="data")
    floor = np.min(seen, where=seen > 0, initial=0.1 if len(counts) else 1e-3) / 10
    last = np.flatnonzero(np.maximum(seen, report.model_activity) > floor).max(initial=1)
    ax.set(xlim=(-0.5, last + 0.5), ylim=(floor, 1.5))
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    finish(ax, "K, the number of spins at +1", "P(K)", "Activity")
    return ax
