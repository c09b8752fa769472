"""A function over seeds and a grid of parameters."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Key, PRNGKeyArray, PyTree

from .._support.checks import check_count, check_key, check_scalar
from .._support.device import on_automatic_axes
from .._support.fingerprint import fingerprint
from .._support.memory import check_memory
from .._support.progress import bar, is_watched
from . import checkpoint, hosts
from .block import Block, check_signature
from .chunks import chunks_of, run_chunks
from .devices import compile_within, default_width, device_count
from .grid import ExperimentGrid, as_grid
from .result import Sweep, assemble

_FEWEST_SAVES = 10


@on_automatic_axes
def sweep(
    function: Callable[..., PyTree],
    grid: Mapping[str, Any] | None = None,
    *,
    n_seeds: int = 1,
    key: PRNGKeyArray | None = None,
    static: Collection[str] = (),
    folder: str | os.PathLike | None = None,
    chunk_size: int | None = None,
    memory_gb: float | None = None,
    progress: bool | None = None,
) -> Sweep:
    """Run `function(key, **parameters)` for each seed at each point of a grid, on all devices.

    Seed `s` gets `jax.random.fold_in(key, s)` at every point, so comparisons along a parameter are
    paired, and chunks and devices change nothing but rounding. On a CPU, chunks run side by side
    on all cores, or in as many threads as PLEFKA_THREADS says; the results are the same, bit for
    bit. After `jax.distributed.initialize`, make the same call on every host; each gets all the
    results.

    Args:
        function: Returns a pytree, and must work under `jit` and `vmap`.
        grid: Each parameter's values, as a list or along an array's first axis. Arrays, floats,
            and pytrees of floats in one shape are traced, and share compiled code. Anything else,
            such as a list of integers, strings or free energies, is static: the function gets
            the value itself, and is compiled for each.
        n_seeds: The number of experiments at each point.
        key: The root of their keys; `jax.random.key(0)` by default.
        static: Parameters to treat as static although they could be traced.
        folder: Where finished chunks are saved, and found again by the same call. One that holds
            another sweep is refused.
        chunk_size: The most experiments that one device runs as one batch.
        memory_gb: The most memory for the chunks that are running on one device. If need be,
            fewer run at once, and then they are made smaller. By default a chunk may use a quarter
            of a CPU's memory, and running chunks together may use half of any device's. The
            results are held on the host, beside that.
        progress: By default a bar on a terminal or in a notebook. True also writes to a log, and
            False shows nothing.

    Returns:
        A `Sweep`, whose arrays have shape `(*lengths of the parameters, n_seeds, ...)`.
    """
    if chunk_size is not None:
        check_count(chunk_size, "chunk_size")
    if memory_gb is not None:
        check_scalar(memory_gb, "memory_gb", "positive", lambda x: x > 0)
    checked = as_grid(grid, n_seeds, static)
    key = jax.random.key(0) if key is None else key
    blocks = _trace(function, checked, key)
    widths = [chunk_size or default_width(block) for block in blocks]
    if folder is not None and chunk_size is None:
        tenth = -(-checked.size // (_FEWEST_SAVES * device_count()))
        widths = [min(width, tenth) for width in widths]
    place = None if folder is None else Path(folder).expanduser()
    about = _resume(place, blocks, key, widths)

    chunks = (
        chunks_of(block, compile_within(block, width, memory_gb), memory_gb)
        for block, width in zip(blocks, widths, strict=True)
        if not block.done.all()
    )
    seconds, begun = 0.0, any(block.done.any() for block in blocks)
    with _progress(blocks, progress) as advance:
        for chunk, arrays, added in run_chunks(chunks):
            if place is not None:
                save = checkpoint.save if begun else checkpoint.save_first
                hosts.on_first(save, place, about, chunk.indices, arrays)
            chunk.block.store(chunk.indices, arrays)
            seconds, begun = seconds + added, True
            advance(len(chunk.indices))
    return assemble(blocks, seconds)


def compile_sweep(function: Callable, n_seeds: int, key: PRNGKeyArray) -> Callable[[], Sweep]:
    """Compile `sweep(function, n_seeds=n_seeds, key=key)`, and return a function that runs it once.

    This lets several sweeps be compiled side by side, and then timed one at a time.
    """
    (block,) = _trace(function, as_grid(None, n_seeds, ()), key)
    program = compile_within(block, default_width(block), None)

    def run() -> Sweep:
        seconds = 0.0
        for chunk, arrays, added in run_chunks([chunks_of(block, program, None)]):
            block.store(chunk.indices, arrays)
            seconds += added
        return assemble([block], seconds)

    return run


def _trace(function: Callable, grid: ExperimentGrid, key: PRNGKeyArray) -> list[Block]:
    """Every block, so that a mistake in the last shows before the first has run."""
    check_key(key)
    check_signature(function, grid)
    job, remedy = f"Holding {grid.size:,} results", "Return less, or use fewer seeds or values."
    needed, blocks = 0, []
    keys = _seed_keys(key, grid.shape[-1])
    for static, indices in grid.blocks():
        blocks.append(Block(function, grid, keys, static, indices))
        needed += blocks[-1].nbytes * (1 if len(indices) == grid.size else 2)  # joining copies
        check_memory(needed, job, remedy)
    for block in blocks:
        block.allocate()
    return blocks


@functools.partial(jax.jit, static_argnums=1)
def _seed_keys(key: PRNGKeyArray, seeds: int) -> Key[Array, " seeds"]:
    """Made apart from the experiments, each of whose programs would compile the generator again."""
    key = jax.random.wrap_key_data(key) if key.dtype == np.uint32 else key
    return jax.vmap(functools.partial(jax.random.fold_in, key))(jnp.arange(seeds))


def _resume(
    folder: Path | None, blocks: list[Block], key: PRNGKeyArray, widths: list[int]
) -> dict[str, Any]:
    """Give every host what the first finds saved. Returns the description of the sweep."""
    if folder is None and jax.process_count() == 1:
        return {}
    about = checkpoint.describe(blocks, key)
    hosts.check_agreement(fingerprint(repr(about | {"environment": None}), widths, folder is None))
    if folder is not None:
        hosts.on_first(checkpoint.resume, folder, about, blocks)
        for block in blocks:
            block.done = hosts.broadcast(block.done)
            if block.done.any():
                block.arrays = {name: hosts.broadcast(x) for name, x in block.arrays.items()}
    return about


@contextlib.contextmanager
def _progress(blocks: list[Block], wanted: bool | None) -> Iterator[Callable[[int], None]]:
    """A function to call with the number of experiments that have just finished."""
    if jax.process_index() > 0 or not (is_watched() if wanted is None else wanted):
        yield lambda _: None
        return
    total, done = blocks[0].grid.size, sum(int(block.done.sum()) for block in blocks)
    log = contextlib.nullcontext(lambda _, caption: print(caption, file=sys.stderr))
    with bar(total) if is_watched() else log as show:

        def advance(count: int) -> None:
            nonlocal done
            done += count
            show(done, f"{done:,} of {total:,} experiments")

        advance(0)
        yield advance
