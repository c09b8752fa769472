"""Figures 3 to 16 of Peterson and Anderson."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..papers._learning import STREAK
from ._canvas import canvas, finish

_BM: dict[str, Any] = {"color": "C1", "label": "Boltzmann machine (BM)"}
_MFT: dict[str, Any] = {"color": "C0", "label": "mean field (MFT)"}
_DEVIATION = "Δ: mean deviation from MFT's ⟨sᵢsⱼ⟩"
_AVERAGES = {
    3: ("output", "the output unit's mean", "⟨s⟩ of the output unit"),
    4: ("hidden", "a hidden unit's mean", "⟨s⟩ of the hidden unit"),
    5: ("pair", "a hidden-output correlation", "⟨sᵢsⱼ⟩ of the hidden and the output unit"),
    6: ("deviation", "deviation from mean field (MFT)", _DEVIATION),
}
_TASKS = {
    9: ("xor", "XOR"),
    11: ("encoder-4-2-4", "4-2-4 encoder"),
    13: ("encoder-4-3-4", "4-3-4 encoder"),
    15: ("symmetry", "line symmetry"),
}
_MEASURES = {
    "completed": "error-free cycles among the last 25 (%)",
    "learned": f"experiments with {STREAK} correct patterns in a row (%)",
}


def figures(results: dict[str, Any]) -> Iterator[tuple[int, Figure]]:
    """Yield each figure, preceded by its number in the paper."""
    validity, count = results["validity"], results["settings"]["experiments"]
    for number, (name, subject, label) in _AVERAGES.items():
        yield number, _running_average(number, subject, label, validity["sweeps"], validity[name])
    yield 7, _by_size(validity["by_size"])
    yield 8, _learning(8, f"XOR, {count} experiments", results["curves"]["xor"], "completed")
    for first, (task, name) in _TASKS.items():
        for number, measure in enumerate(_MEASURES, first):
            subject = f"{name}, {count} experiments"
            yield number, _learning(number, subject, results["curves"][task], measure)


def _start(number: int, subject: str) -> tuple[Figure, Any]:
    figure, (axes,) = canvas(f"Peterson and Anderson, figure {number}\n{subject}")
    return figure, axes


def _running_average(number: int, subject: str, label: str, sweeps: Any, series: dict) -> Figure:
    figure, axes = _start(number, f"Random XOR network: {subject}")
    band = "BM, 10th to 90th percentile of chains"
    axes.fill_between(sweeps, *series["band"], color="C1", alpha=0.2, linewidth=0, label=band)
    axes.semilogx(sweeps, series["bm"], color="C1", label="Boltzmann machine (BM), one chain")
    if "mft" in series:
        axes.axhline(series["mft"], **_MFT)
    axes.axhline(series["exact"], color="black", linestyle="--", label="exact (enumeration)")
    finish(axes, "sweeps at the final temperature", label)
    return figure


def _by_size(sizes: dict[str, Any]) -> Figure:
    count = sizes["bm"].shape[1]
    figure, axes = _start(7, f"Error of mean field (MFT) in {count} random XOR networks")
    styles = {
        "bm": ("C1", "o-", "Boltzmann machine, 1,000 sweeps"),
        "exact": ("black", "s--", "exact"),
    }
    for name, (colour, line, label) in styles.items():
        values = sizes[name]
        error = values.std(axis=1) / np.sqrt(count)
        axes.errorbar(
            sizes["hidden"], values.mean(axis=1), error, color=colour, fmt=line, label=label
        )
    axes.set_ylim(bottom=0)
    finish(axes, "hidden units", f"{_DEVIATION}, ± s.e.")
    return figure


def _learning(number: int, subject: str, curves: dict[str, Any], measure: str) -> Figure:
    figure, axes = _start(number, subject)
    by_cycle = number == 8
    for algorithm, style in ("mft", _MFT), ("bm", _BM):
        curve = curves[algorithm]
        cycles = np.arange(1, len(curve[measure]) + 1)
        axes.plot(cycles * (1 if by_cycle else curve["sweeps_per_cycle"]), curve[measure], **style)
    axes.set(ylim=(-2, 102), xscale="linear" if by_cycle else "log")
    finish(
        axes, "learning cycles" if by_cycle else "cumulative sweeps per pattern", _MEASURES[measure]
    )
    return figure
