"""A progress bar, for a terminal or a notebook."""

import contextlib
import html
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

_PATIENCE = 2  # seconds


def is_watched() -> bool:
    """Whether there is a terminal or a notebook to draw on, rather than a log."""
    return _in_notebook() or (sys.stderr is not None and sys.stderr.isatty())


@contextlib.contextmanager
def bar(total: int | None) -> Iterator[Callable[[int, str], None]]:
    """A function to call with the amount done and a caption. The bar vanishes at the end."""
    with (_notebook_bar if _in_notebook() else _terminal_bar)(total) as show:
        yield show


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


@contextlib.contextmanager
def _terminal_bar(total: int | None) -> Iterator[Callable[[int, str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=Console(stderr=True), transient=True) as display:
        task = display.add_task("", total=total)
        yield lambda done, caption: display.update(task, completed=done, description=caption)


@contextlib.contextmanager
def _notebook_bar(total: int | None) -> Iterator[Callable[[int, str], None]]:
    """Plain HTML, since rich draws in a notebook only if ipywidgets is installed."""
    from IPython.display import display

    handle = display({"text/plain": ""}, raw=True, display_id=True)

    def show(done: int, caption: str) -> None:
        amount = f' value="{done}" max="{total}"' if total else ""
        markup = f"<progress{amount}></progress> {html.escape(caption)}"
        handle.update({"text/html": markup, "text/plain": caption}, raw=True)

    try:
        yield show
    finally:
        handle.update({"text/plain": ""}, raw=True)


# Compiled code reports from threads of its own, so a context variable would not reach it.
_listeners: list[Callable[[str], Any]] = []


@contextlib.contextmanager
def listening(listener: Callable[[str], Any] | None = None) -> Iterator[None]:
    """Pass on what long work tells. By default a bar shows it, once the work has proved long."""
    with contextlib.ExitStack() as stack:
        start, bars = time.monotonic(), list[Any]()

        def on_a_bar(stage: str) -> None:
            if time.monotonic() - start > _PATIENCE:
                bars.extend([] if bars else [stack.enter_context(bar(None))])
                bars[0](0, stage)

        if listener or (not _listeners and is_watched()):
            _listeners.append(listener or on_a_bar)
            stack.callback(_listeners.pop)
        yield


def tell(stage: str) -> None:
    """Say how far some long work has come."""
    if _listeners:
        _listeners[-1](stage)


def tell_traced(template: str, *values: Any) -> None:
    """The same from compiled code, which no cache on disk can then keep."""
    jax.debug.callback(lambda *known: tell(template.format(*map(float, known))), *values)
