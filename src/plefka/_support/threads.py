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
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
from jax.extend.core import get_opaque_trace_state

from .device import is_accelerator
from .memory import memory_limit

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")

_QUEUED_PER_THREAD = 4  # so that the other threads have work while one runs a slow chunk
_in_pool = contextvars.ContextVar("in_pool", default=False)


def thread_count(bytes_each: float = 0) -> int:
    """Return how many chunks can run at once, if each needs `bytes_each` bytes while it runs.

    That is PLEFKA_THREADS, or else the number of cores that the process may use, but no more than
    fit in half of the memory limit. It is 1 on an accelerator, under a JAX transformation, and in
    a thread of the pool. Do not choose the size of a chunk from it: the size can change rounding,
    and results must not depend on the number of threads.
    """
    if is_accelerator() or _in_pool.get() or get_opaque_trace_state() != _eager_state():
        return 1
    return max(1, int(min(_allowed_threads(), memory_limit() / 2 / max(bytes_each, 1))))


def map_in_threads(
    function: Callable[[Chunk], Result], chunks: Iterable[Chunk], *, threads: int | None = None
) -> Iterator[Result]:
    """Yield `function(chunk)` for each chunk, in order, computing several of them at once.

    The calling thread draws the chunks in order, a few ahead of the results, so a generator of
    chunks may use a random number generator. The function runs under the caller's JAX settings.
    Threads that call one jitted function share one compilation of it. The function should not
    warn, report progress or change warning filters; do those in the loop over the results.

    An exception is raised in its chunk's turn. After that, or after Ctrl-C, the chunks that are
    running finish and no others start.

    Args:
        function: The work for one chunk. It should spend its time in compiled code.
        chunks: The argument of each call.
        threads: The size of the pool, from `thread_count(bytes_each)`; by default `thread_count()`.
            With one thread, or one chunk, the function runs in the calling thread.
    """
    chunks, threads = iter(chunks), threads or thread_count()
    first = list(itertools.islice(chunks, 2)) if threads > 1 else []
    chunks = itertools.chain(first, chunks)
    if len(first) < 2:
        yield from map(function, chunks)
        return
    run = functools.partial(_run_in_worker, function, jax.config.values, jax.sharding.get_mesh())
    pool = ThreadPoolExecutor(threads, thread_name_prefix="plefka")
    queue: collections.deque[Future[Result]] = collections.deque()
    try:
        for chunk in chunks:
            queue.append(pool.submit(contextvars.copy_context().run, run, chunk))
            if len(queue) == _QUEUED_PER_THREAD * threads:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _run_in_worker(function: Callable, settings: dict[str, Any], mesh: Any, chunk: Any) -> Any:
    """Run one chunk under the caller's settings, which JAX keeps for each thread separately."""
    _in_pool.set(True)
    with contextlib.ExitStack() as stack:
        if not mesh.empty:  # setting an empty mesh would make JAX compile everything again
            stack.enter_context(jax.set_mesh(mesh))
        own = jax.config.values
        for option, value in settings.items():
            # The context manager for the option jax_enable_x64 is jax.enable_x64, and so on.
            name = option.removeprefix("jax_")
            if value != own[option] and hasattr(jax, name):
                stack.enter_context(getattr(jax, name)(value))
        # JAX returns before it has computed. Waiting here keeps one chunk in memory per thread.
        return jax.block_until_ready(function(chunk))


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
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(get_opaque_trace_state).result()
