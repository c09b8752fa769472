"""Making and rendering figures, without a display and without changing any global setting."""

import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

_DPI, _MAX_PIXELS = 200, 2e7


class Page(NamedTuple):
    """A figure that has not been drawn yet: its size in inches, and a function that draws it."""

    width: float
    height: float
    draw: Callable[[Any], Any]  # it takes a figure or a subfigure


def canvas(
    title: str, columns: int = 1, rows: int = 1, width: float = 6.0
) -> tuple[Figure, list[Any]]:
    """Return a new figure and its panels, ordered from left to right and then downwards."""
    figure = Figure(figsize=(width * columns + 0.6, 4.3 * rows + 0.3), layout="constrained")
    figure.suptitle(title, parse_math=False)
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def or_current(ax: Any) -> Any:
    """Return `ax`, or pyplot's current axes if it is None."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.gca()


def finish(axes: Any, x: str, y: str, title: str = "") -> None:
    """Label a panel, and give it a grid and a legend."""
    axes.set(xlabel=x, ylabel=y, title=title)
    axes.grid(alpha=0.25)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize="small")


def render(figure: Figure, kind: str = "png") -> bytes:
    """Return the figure as the bytes of a file in the format `kind`."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=130)
    return buffer.getvalue()


def render_pages(pages: Sequence[Page], kind: str) -> bytes:
    """Return the bytes of one file with all the pages: a PDF, or else a single large image."""
    buffer = io.BytesIO()
    if kind == "pdf":
        from matplotlib.backends.backend_pdf import PdfPages

        with PdfPages(buffer) as document:
            for page in pages:
                page.draw(figure := _padded(page.width, page.height))
                document.savefig(figure, dpi=_DPI)
    else:
        figure = sheet(pages)
        dpi = min(_DPI, (_MAX_PIXELS / figure.get_size_inches().prod()) ** 0.5)
        figure.savefig(buffer, format=kind, dpi=dpi)
    return buffer.getvalue()


def _padded(width: float, height: float) -> Figure:
    return Figure((width, height), layout=ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.08))


def sheet(pages: Sequence[Page]) -> Figure:
    """Draw the pages in rows on one figure, each at its own size."""
    width = max(2.05 * sorted(x.width for x in pages)[len(pages) // 2], *(x.width for x in pages))
    rows: list[list[Page]] = []
    for page in pages:
        if not rows or sum(x.width for x in rows[-1]) + page.width > width:
            rows.append([])
        rows[-1].append(page)
    width = max(sum(x.width for x in row) for row in rows)
    heights = [max(x.height for x in row) + 0.2 for row in rows]
    figure = _padded(width, sum(heights))
    strips = figure.subfigures(len(rows), squeeze=False, height_ratios=heights).flat
    for strip, row in zip(strips, rows, strict=True):
        widths = [x.width for x in row]
        margin = [(width - sum(widths)) / 2 + 0.01]
        grid = strip.add_gridspec(1, len(row) + 2, width_ratios=margin + widths + margin)
        for k, page in enumerate(row, 1):
            page.draw(strip.add_subfigure(grid[0, k]))
    return figure
