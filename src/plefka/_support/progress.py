"""A progress bar, for a terminal or a notebook."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from .device import can_call_back

_PATIENCE = 2  # seconds


def is_watched() -> bool:
    """Whether there is a terminal or a notebook to draw on, rather than a log."""
    return _in_notebook() or (sys.stderr is not None and sys.stderr.isatty())


@contextlib.contextmanager
def bar(total: int | None) -> Iterator[Callable[[int, str], None]]:
    """A function to call with the amount done and a caption. The bar vanishes at the end."""
    from tqdm import tqdm

    layout = "{bar:30} {elapsed} {desc}" if total else "{elapsed} {desc}"
    stream = sys.stdout if _in_notebook() else sys.stderr  # which a notebook would show in red
    with tqdm(total=total, leave=False, bar_format=layout, file=stream) as display:

        def show(done: int, caption: str) -> None:
            display.n = done
            display.set_description_str(caption)

        yield show


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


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
    """Report progress from compiled code, which then cannot be kept in a cache on disk.

    Nothing is reported if JAX has no CPU device, without which compiled code cannot call Python.
    """
    if can_call_back():
        jax.debug.callback(lambda *known: tell(template.format(*map(float, known))), *values)
