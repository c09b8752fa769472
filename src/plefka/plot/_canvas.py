"""Figures that need no display and change no global setting."""

import io
from typing import Any

from matplotlib.figure import Figure


def canvas(
    title: str, columns: int = 1, rows: int = 1, width: float = 6.0
) -> tuple[Figure, list[Any]]:
    """A figure and its panels, in reading order."""
    figure = Figure(figsize=(width * columns + 0.6, 4.3 * rows + 0.3), layout="constrained")
    figure.suptitle(title, parse_math=False)
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def or_current(ax: Any) -> Any:
    """The given axes, or pyplot's current ones."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.gca()


def finish(axes: Any, x: str, y: str, title: str = "") -> None:
    """Label a panel, and give it a grid and a legend."""
    axes.set(xlabel=x, ylabel=y, title=title)
    axes.grid(alpha=0.25)
    axes.legend(fontsize="small")


def render(figure: Figure, kind: str = "png") -> bytes:
    """The figure as the content of a file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=130)
    return buffer.getvalue()
