"""What the commands print. Results go to standard output, and all else to standard error."""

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

_QUIET = 10  # seconds between the lines of a log whose stages are not counted
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Encoding = Annotated[str | None, typer.Option(help="Of a text file, such as cp1251.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The random seed.")]


def is_given(context: typer.Context, name: str) -> bool:
    """Return whether the user gave this option, even if at its default value."""
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def say(message: str) -> None:
    """A note, a warning or an error."""
    print(message, file=sys.stderr)


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Aligned columns, in which no cell is cut or read as markup."""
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
    """Strict JSON: a number that is not finite becomes null."""

    def plain(item: Any) -> Any:
        if dataclasses.is_dataclass(item):
            item = vars(item)
        item = item.tolist() if hasattr(item, "tolist") else item
        if isinstance(item, dict):
            return {key: plain(entry) for key, entry in item.items()}
        if isinstance(item, list | tuple):
            return [plain(entry) for entry in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    try:  # most results need no more than this, which is far quicker
        return json.dumps(value, allow_nan=False, default=lambda item: item.tolist())
    except (AttributeError, ValueError):
        return json.dumps(plain(value), allow_nan=False)


@contextlib.contextmanager
def progress(total: int | None = None) -> Iterator[Callable[[str], None]]:
    """A function to call as each stage begins: a bar on a terminal, and lines in a log."""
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


def check_outputs(source: Path, *targets: Path | None) -> None:
    """Refuse, before any work is done, outputs that cannot be written or would destroy a file."""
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
