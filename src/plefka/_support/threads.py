"""Running independent chunks of work on all the cores of a CPU.

XLA runs the loops of one program on one core, but programs that are called from different Python
threads run side by side.
"""

import collections
import contextlib
import contextvars
import functools
import itertools
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
from jax.extend.core import get_opaque_trace_state

from .device import is_accelerator
from .memory import memory_limit

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")

_QUEUED_PER_THREAD = 4  # so that the other threads have work while one runs a slow chunk
# In a worker, an event that is set once its pool wants no more results. Elsewhere, None.
_pool_closed = contextvars.ContextVar[threading.Event | None]("pool_closed", default=None)


def thread_count(bytes_each: float = 0) -> int:
    """Return how many chunks can run at once, if each needs `bytes_each` bytes while it runs.

    That is PLEFKA_THREADS, or else the number of cores that the process may use, but no more than
    fit in half of the memory limit. It is 1 on an accelerator, under a JAX transformation, and in
    a thread of the pool. Do not choose the size of a chunk from it: the size can change rounding,
    and results must not depend on the number of threads.
    """
    is_traced = get_opaque_trace_state() != _eager_state()
    if is_accelerator() or is_traced or _pool_closed.get() is not None:
        return 1
    return max(1, int(min(_allowed_threads(), memory_limit() / 2 / max(bytes_each, 1))))


def map_in_threads(
    function: Callable[[Chunk], Result], chunks: Iterable[Chunk], *, threads: int | None = None
) -> Generator[Result, None, None]:
    """Yield `function(chunk)` for each chunk, in order, computing several of them at once.

    The calling thread draws the chunks in order, a few ahead of the results, so a generator of
    chunks may use a random number generator. The function runs under the caller's JAX settings.
    Threads that call one jitted function share one compilation of it. The function should not
    warn, report progress or change warning filters; do those in the loop over the results.
    It must factorise matrices through `linalg.lapack`, since batched LAPACK calls can deadlock.

    An exception is raised in its chunk's turn. After that, or after Ctrl-C, the chunks that are
    running finish and no others start.

    Args:
        function: The work for one chunk. It should spend its time in compiled code.
        chunks: The argument of each call.
        threads: The size of the pool, from `thread_count(bytes_each)`; by default `thread_count()`.
            With one thread, or one chunk, the function runs in the calling thread.
    """
    calls, threads = _calls(function, chunks), threads or thread_count()
    first = list(itertools.islice(calls, 2)) if threads > 1 else []
    calls = itertools.chain(first, calls)
    yield from _in_turn(calls) if len(first) < 2 else _in_pool(calls, threads)


def _calls(function: Callable, chunks: Iterable) -> Iterator[Callable]:
    """Yield a call for each chunk. If drawing a chunk fails, the last call raises that error."""
    try:
        for chunk in chunks:
            yield functools.partial(function, chunk)
    except Exception as error:
        failed: Future = Future()
        failed.set_exception(error)
        yield failed.result


def _in_turn(calls: Iterator[Callable]) -> Iterator:
    for call in calls:
        # Within a chunk of an outer pool, this is a place to stop soon after Ctrl-C or an error.
        if (closed := _pool_closed.get()) is not None and closed.is_set():
            raise CancelledError
        yield call()


def _in_pool(calls: Iterator[Callable], threads: int) -> Iterator:
    settings, closed = _caller_settings(), threading.Event()

    def run(call: Callable) -> Any:
        _pool_closed.set(closed)
        with contextlib.ExitStack() as stack:
            for manager, value in settings:
                stack.enter_context(manager(value))
            # JAX returns before it has computed. Waiting keeps one chunk in memory per thread.
            return jax.block_until_ready(call())

    pool = ThreadPoolExecutor(threads, thread_name_prefix="plefka")
    queue: collections.deque[Future] = collections.deque()
    try:
        for call in calls:
            queue.append(pool.submit(contextvars.copy_context().run, run, call))
            while queue and (queue[0].done() or len(queue) == _QUEUED_PER_THREAD * threads):
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
    finally:
        closed.set()
        pool.shutdown(cancel_futures=True)


def _caller_settings() -> list[tuple[Callable, Any]]:
    """Return the JAX context managers that are in force in this thread, each with its value.

    JAX keeps them for each thread separately, so a worker has to enter them again.
    """
    defaults = _in_new_thread(lambda: jax.config.values)
    # The context manager for the option jax_enable_x64 is jax.enable_x64, and so on.
    settings = [
        (getattr(jax, name), value)
        for option, value in jax.config.values.items()
        if value != defaults[option] and hasattr(jax, name := option.removeprefix("jax_"))
    ]
    mesh = jax.sharding.get_mesh()
    # Setting an empty mesh is not the same as setting none: JAX would compile everything again.
    return settings if mesh.empty else [*settings, (jax.set_mesh, mesh)]


def _allowed_threads() -> int:
    if setting := os.environ.get("PLEFKA_THREADS"):
        if not setting.strip().isdecimal() or int(setting) < 1:
            raise ValueError(
                f"PLEFKA_THREADS is {setting!r}. Set it to a whole number of at least 1, or unset "
                "it to use every core."
            )
        return int(setting)
    import joblib  # here, because it would add to the time that importing plefka takes

    return joblib.cpu_count()  # which respects the CPU affinity and a container's CPU quota


@functools.cache
def _eager_state() -> Any:
    """Return JAX's trace state outside all transformations, which is the state of a new thread."""
    return _in_new_thread(get_opaque_trace_state)


def _in_new_thread(function: Callable[[], Result]) -> Result:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()
