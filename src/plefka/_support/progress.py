"""A progress bar, for a terminal or a notebook."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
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


# The time and the residual of each step of the fit that is running.
_steps: list[tuple[float, float]] = []


def begin_steps() -> None:
    """Start the count of `tell_step` afresh, before a fit runs."""
    _steps.clear()


def tell_step(template: str, residual: Any, target: Any) -> None:
    """Report a step of a compiled fit, with its target and an estimate of the time left.

    `template` is formatted with `step` and `residual`. Code that reports cannot be kept in a cache
    on disk. Nothing is reported if JAX has no CPU device, without which it cannot call Python.
    """

    def report(residual: Any, target: Any) -> None:
        _steps.append((time.monotonic(), float(residual)))
        stage = template.format(step=len(_steps), residual=float(residual))
        left = seconds_left(_steps[:], float(target))
        tell(f"{stage} (target: {float(target):.3g}){_in_words(left)}")

    if can_call_back():
        jax.debug.callback(report, residual, target)


def seconds_left(steps: Sequence[tuple[float, float]], target: float) -> float:
    """Estimate when a residual will reach its target, from the time and residual of each step.

    The least residual so far is taken to keep falling by the same factor each second as in the
    last three quarters of the steps. The result is infinite if it did not fall.
    """
    if len(steps) < 3:
        return math.inf
    skipped = max(len(steps) // 4, 1)
    earlier, now = (min(x for _, x in part) for part in (steps[:skipped], steps))
    if not 0 < target < now < earlier < math.inf:
        return math.inf
    elapsed = steps[-1][0] - steps[skipped - 1][0]
    return elapsed * math.log(now / target) / math.log(earlier / now)


def _in_words(seconds: float) -> str:
    if not math.isfinite(seconds):
        return ""
    if seconds < 90:
        return f"; about {5 * math.ceil(seconds / 5)} s left"
    return f"; about {round(seconds / 60):,} min left"
