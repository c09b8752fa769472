"""Figures as files."""

from pathlib import Path
from typing import Any

from ..io._files import write_atomically


def check_picture(path: Path | None) -> None:
    """Refuse, before any work is done, a kind of picture that cannot be drawn."""
    if path is not None and _kind(path) not in ("png", "pdf", "svg"):
        raise ValueError(f"Cannot draw {path}. End the name in .png, .pdf or .svg.")


def write_picture(path: Path, figure: Any) -> None:
    """Write a figure in the format that its name ends in."""
    from ..plot._canvas import render

    write_atomically(path, render(figure, _kind(path)))


def _kind(path: Path) -> str:
    return path.suffix[1:].lower() or "png"
