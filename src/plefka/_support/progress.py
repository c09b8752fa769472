"""Progress reports for long computations, shown as a bar in a terminal or a notebook."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from .device import can_call_back

_PATIENCE = 2  # the seconds that work must last before a bar appears


def is_watched() -> bool:
    """Return whether output goes to a terminal or a notebook, rather than to a log."""
    return _in_notebook() or (sys.stderr is not None and sys.stderr.isatty())


@contextlib.contextmanager
def bar(total: int | None) -> Iterator[Callable[[int, str], None]]:
    """Show a progress bar, and yield a function that takes the amount done and a caption.

    The bar is removed when the context ends.
    """
    from tqdm import tqdm

    layout = "{bar:30} {elapsed} {desc}" if total else "{elapsed} {desc}"
    # A notebook would show standard error in red.
    stream = sys.stdout if _in_notebook() else sys.stderr
    with tqdm(total=total, leave=False, bar_format=layout, file=stream) as display:

        def show(done: int, caption: str) -> None:
            display.n = done
            display.set_description_str(caption)

        yield show


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


# This is not a context variable, because compiled code reports from other threads.
_listeners: list[Callable[[str], Any]] = []


@contextlib.contextmanager
def listening(listener: Callable[[str], Any] | None = None) -> Iterator[None]:
    """Send the progress reports of `tell` to `listener` while this context is active.

    Without a listener, the reports go to the listener that is already active. If there is none, a
    terminal or a notebook shows them on a bar, once the work has lasted `_PATIENCE` seconds.
    """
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
    """Report the current stage of a long computation to the active listener, if there is one."""
    if _listeners:
        _listeners[-1](stage)


# The time and the residual of each step of the fit that is running.
_steps: list[tuple[float, float]] = []


def begin_steps() -> None:
    """Reset the step count of `tell_step`, before a fit starts."""
    _steps.clear()


def tell_step(template: str, residual: Any, target: Any) -> None:
    """Report a step of a compiled fit, with its target and an estimate of the time left.

    `template` is formatted with `step` and `residual`. The report is a Python callback, so code
    that uses it cannot be stored in JAX's persistent compilation cache. Nothing is reported if JAX
    has no CPU device, because callbacks need one.
    """

    def report(residual: Any, target: Any) -> None:
        _steps.append((time.monotonic(), float(residual)))
        stage = template.format(step=len(_steps), residual=float(residual))
        left = seconds_left(_steps[:], float(target))
        tell(f"{stage} (target: {float(target):.3g}){_in_words(left)}")

    if can_call_back():
        jax.debug.callback(report, residual, target)


def seconds_left(steps: Sequence[tuple[float, float]], target: float) -> float:
    """Estimate the seconds until a residual reaches `target`, from each step's time and residual.

    The estimate assumes that the smallest residual so far keeps falling by the same factor per
    second as it did in the last three quarters of the steps. It is infinite if that residual did
    not fall.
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
