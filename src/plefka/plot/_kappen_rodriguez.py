"""Figure 1 of Kappen and Rodríguez, and the figures of the open questions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..papers._spin_glass import PAPER_NAMES
from ._canvas import canvas, finish

_KL, _SCALE = "KL divergence (nats)", "coupling strength J"


def figure_one(results: dict[str, Any]) -> Figure:
    """Return figure 1 of the paper, with its panels a to d."""
    count = results["settings"]["experiments"]
    title = f"Kappen and Rodríguez, figure 1: learning {count} SK models of 10 spins for each J"
    figure, (a, b, c, d) = canvas(title, 2, 2, width=5.4)
    _mean_divergences(a, results)
    finish(a, _SCALE, f"mean {_KL}", "a) All methods; exact learning gives zero")
    scales, tap = _instances(results, "tap-lsq")
    b.fill_between(
        scales, tap.min(axis=1), tap.max(axis=1), color="C3", alpha=0.2, label="minimum to maximum"
    )
    b.plot(scales, tap.mean(axis=1), "o-", color="C3", label="mean")
    finish(b, _SCALE, _KL, "b) TAP: the range over instances")
    weiss, diagonal = (_instances(results, method)[1] for method in ("weiss-lsq", "nmf"))
    for axes, gain, title in (
        (c, weiss - tap, "c) Gain of TAP over Weiss"),
        (d, weiss - diagonal, "d) Gain from adding diagonal weights to Weiss"),
    ):
        error = 1.96 * gain.std(axis=1) / np.sqrt(gain.count(axis=1))
        axes.errorbar(scales, gain.mean(axis=1), error, fmt="o-", label="mean, with 95% interval")
        axes.axhline(0, color="black", linewidth=0.8)
        finish(axes, _SCALE, f"reduction in {_KL}", title)
    return figure


def open_questions(answers: dict[str, Any]) -> Iterator[tuple[str, Figure]]:
    """Yield the name and the figure of each open question."""
    figure, (axes,) = canvas("Learning a ferromagnet (SK, 10 spins, J = 1.5)")
    _mean_divergences(axes, answers["ferromagnet"])
    finish(axes, "mean coupling J₀", f"mean {_KL}")
    yield "ferromagnet", figure

    figure, (axes,) = canvas("Learning SK models by linear response at orders 1 to 4")
    _mean_divergences(axes, answers["higher-orders"])
    finish(axes, _SCALE, f"mean {_KL}")
    yield "higher-orders", figure

    figure, (axes,) = canvas("Learning with 5 visible and 3 hidden units")
    hidden = answers["hidden-units"]
    for name, (low, median, high) in hidden["kl_quartiles"].items():
        (line,) = axes.semilogy(hidden["steps"], median, "o-", label=name)
        axes.fill_between(hidden["steps"], low, high, color=line.get_color(), alpha=0.15)
    finish(axes, "learning steps", f"{_KL}: median and quartiles")
    yield "hidden-units", figure

    figure, panels = canvas("Larger tasks: mean-field learning and back-propagation", 2, width=5)
    for axes, (task, curves) in zip(panels, answers["larger-tasks"].items(), strict=True):
        for name, label in ("mft", "mean field (MFT)"), ("backprop", "back-propagation"):
            axes.plot(np.arange(1, len(curves[name]) + 1), curves[name], label=label)
        axes.set_ylim(-2, 102)
        finish(axes, "learning cycles", "experiments that have learned completely (%)", task)
    yield "larger-tasks", figure


def _instances(results: dict[str, Any], method: str) -> tuple[list[float], Any]:
    by_setting = results["kl_instances"][method]
    return [float(x) for x in by_setting], np.ma.masked_invalid(list(by_setting.values()))


def _mean_divergences(axes: Any, results: dict[str, Any]) -> None:
    for method in results["kl"]:
        if method != "exact":
            settings, values = _instances(results, method)
            label = PAPER_NAMES.get(method, method)
            for flaw in ("singular", "not_converged"):
                if count := sum(results[flaw][method].values()):
                    label += f" ({count} of {values.size} {flaw.replace('_', ' ')})"
            axes.semilogy(settings, values.mean(axis=1), "o-", label=label)
