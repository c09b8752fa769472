"""Shared options and output of the commands.

Results go to standard output. Progress, notes, warnings and errors go to standard error.
"""

import contextlib
import dataclasses
import itertools
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from .._support.progress import bar, is_watched, listening
from ..io._files import check_writable

_QUIET = 10  # the minimum seconds between progress lines in a log, unless stages are numbered
ENCODING_HELP = (
    "Read a text file in this encoding, such as cp1251. By default UTF-8, UTF-16 or Windows-1252 "
    "is detected."
)
AsJson = Annotated[bool, typer.Option("--json", help="Print the results as one JSON object.")]
Encoding = Annotated[str | None, typer.Option(help=ENCODING_HELP)]
Seed = Annotated[
    int,
    typer.Option(min=0, max=2**32 - 1, metavar="N", help="Use this seed for all random numbers."),
]


def is_given(context: typer.Context, name: str) -> bool:
    """Return whether the user gave this option, even if at its default value."""
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def say(message: str) -> None:
    """Print a note, a warning or an error to standard error."""
    print(message, file=sys.stderr)


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a table with aligned columns. No cell is truncated or interpreted as markup."""
    from rich.cells import cell_len

    cells = [[_printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        padded = (
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        )
        print("  ".join(padded).rstrip())


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def to_json(value: Any) -> str:
    """Return a value as strict JSON, in which NaN and infinities become null."""

    def plain(item: Any) -> Any:
        if dataclasses.is_dataclass(item):
            item = vars(item)
        item = item.tolist() if hasattr(item, "tolist") else item
        if isinstance(item, dict):
            return {key: plain(entry) for key, entry in item.items()}
        if isinstance(item, list | tuple):
            return [plain(entry) for entry in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    try:  # this is far faster than `plain`, and is enough for most results
        return json.dumps(value, allow_nan=False, default=lambda item: item.tolist())
    except (AttributeError, ValueError):
        return json.dumps(plain(value), allow_nan=False)


@contextlib.contextmanager
def progress(total: int | None = None) -> Iterator[Callable[[str], None]]:
    """Yield a function to call with the name of each stage as it begins.

    A terminal shows a progress bar, and a log gets lines of text. If the number of stages is given
    as `total`, the stages are numbered. Otherwise the progress that the library reports is shown
    too.
    """
    numbers, last = itertools.count(1), [time.monotonic()]

    def log(stage: str) -> None:
        if total:
            say(f"[{next(numbers)}/{total}] {stage}")
        elif time.monotonic() - last[0] > _QUIET:
            last[0] = time.monotonic()
            say(f"Working: {stage}")

    with bar(total) if is_watched() else contextlib.nullcontext() as show:
        announce = (lambda stage: show(next(numbers) - 1, stage)) if show else log
        with listening((lambda _: None) if total else announce):
            yield announce


@contextlib.contextmanager
def labelled(label: str, announce: Callable[[str], None]) -> Iterator[Callable[[str], None]]:
    """Put a label before the library's progress messages, and yield an `announce` that adds it."""

    def with_label(stage: str) -> None:
        announce(f"{label}, {stage}")

    with listening(with_label):
        yield with_label


def check_outputs(source: Path, *targets: Path | None) -> None:
    """Raise an error if a target cannot be written, or would overwrite `source` or another target.

    Commands call this before they do any work.
    """
    taken = [source]
    for target in filter(None, targets):
        if target.is_dir() or not target.resolve().parent.is_dir():
            problem = "is a folder" if target.is_dir() else "is in a folder that does not exist"
            raise ValueError(f"{target} {problem}. Name a file in an existing folder.")
        for other in taken:
            linked = target.exists() and other.exists() and target.samefile(other)
            if linked or target.resolve() == other.resolve():
                raise ValueError(f"Writing {target} would overwrite {other}. Choose another name.")
        check_writable(target)
        taken.append(target)
