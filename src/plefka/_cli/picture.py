"""Writing figures to files."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..io._files import write_atomically
from .console import say


def check_picture(path: Path | None) -> None:
    """Raise an error if the file name has a suffix other than .png, .pdf or .svg."""
    if path is not None and _kind(path) not in ("png", "pdf", "svg"):
        raise ValueError(
            f"Cannot write a figure to {path}. Give --plot a file name that ends in .png, .pdf or "
            ".svg."
        )


def write_picture(path: Path, figure: Any) -> None:
    """Write a figure in the format given by the suffix of the file name."""
    from ..plot._canvas import render

    write_atomically(path, render(figure, _kind(path)))


def write_pages(path: Path, make_pages: Callable[[], Any]) -> None:
    """Write several figures to one file, and print each warning, such as a missing font, once."""
    from ..plot._canvas import render_pages

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        content = render_pages(make_pages(), _kind(path))
    write_atomically(path, content)
    for message in dict.fromkeys(str(x.message) for x in caught):
        say(f"Warning: {message}")


def _kind(path: Path) -> str:
    return path.suffix[1:].lower() or "png"
