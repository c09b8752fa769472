"""A thread pool that runs independent chunks of work on all the cores of a CPU.

XLA runs the loops of one program on one core, but programs that are called from different Python
threads run in parallel.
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

from . import device
from .memory import memory_limit

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")

# Several chunks are queued per thread, so that one slow chunk does not leave other threads idle.
_QUEUED_PER_THREAD = 4
# In a worker thread, this is an event that is set when the pool shuts down. Elsewhere it is None.
_pool_closed = contextvars.ContextVar[threading.Event | None]("pool_closed", default=None)


def thread_count(bytes_each: float = 0) -> int:
    """Return how many chunks can run at once, if each needs `bytes_each` bytes while it runs.

    The count is PLEFKA_THREADS, or by default the number of cores that the process may use, but no
    more chunks than fit in half of the memory limit. It is 1 on an accelerator, under a JAX
    transformation, and inside a thread of the pool.

    Do not choose the size of a chunk from this count. The size can change rounding, and results
    must not depend on the number of threads.
    """
    is_traced = get_opaque_trace_state() != _eager_state()
    if device.is_accelerator() or is_traced or _pool_closed.get() is not None:
        return 1
    return max(1, int(min(_allowed_threads(), memory_limit() / 2 / max(bytes_each, 1))))


def map_in_threads(
    function: Callable[[Chunk], Result], chunks: Iterable[Chunk], *, threads: int | None = None
) -> Generator[Result, None, None]:
    """Yield `function(chunk)` for each chunk, in order, computing several of them at once.

    The calling thread iterates over `chunks` in order, a few ahead of the results, so a generator
    of chunks may safely use a random number generator. The function runs under the caller's JAX
    settings, and threads that call the same jitted function share its compiled code.

    The function should not warn, report progress or change warning filters; do that in the loop
    over the results. It must factorise matrices through `linalg.lapack`, because batched LAPACK
    calls can deadlock.

    If a chunk fails, its exception is raised where its result would have been yielded. After that,
    or after Ctrl-C, the running chunks finish and no others start.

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
    """Yield a call for each chunk. If the iterator of chunks fails, the last call re-raises."""
    try:
        for chunk in chunks:
            yield functools.partial(function, chunk)
    except Exception as error:
        failed: Future = Future()
        failed.set_exception(error)
        yield failed.result


def _in_turn(calls: Iterator[Callable]) -> Iterator:
    for call in calls:
        # If this loop runs inside a worker of an outer pool, stop early after Ctrl-C or an error.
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
            # JAX computes asynchronously. Waiting keeps only one chunk per thread in memory.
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
    """Return the JAX context managers that are active in this thread, each with its value.

    JAX keeps these settings per thread, so a worker has to enter them again.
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
    import joblib  # joblib is imported here, because it would slow down `import plefka`.

    return joblib.cpu_count()  # This count respects the CPU affinity and a container's CPU quota.


@functools.cache
def _eager_state() -> Any:
    """Return JAX's trace state outside all transformations, which is the state of a new thread."""
    return _in_new_thread(get_opaque_trace_state)


def _in_new_thread(function: Callable[[], Result]) -> Result:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()
