"""The `sweep` function, which runs an experiment over seeds and a grid of parameters."""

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

    Seed `s` gets the key `jax.random.fold_in(key, s)` at every point of the grid, so experiments
    that differ only in their parameters use the same random numbers. The experiments run in batches
    called chunks. The chunk size and the number of devices affect only the rounding of the results.

    On a CPU, chunks run in parallel on all cores, or in the number of threads that the environment
    variable PLEFKA_THREADS sets. The results are bitwise identical for any number of threads.

    To use several hosts, call `jax.distributed.initialize` and then make the same call on every
    host. Each host receives all the results.

    Args:
        function: The experiment to run. It takes a random key, followed by the grid's parameters as
            keyword arguments, and returns a pytree. It must work under `jit` and `vmap`.
        grid: A dictionary from each parameter's name to its values, given as a list or along the
            first axis of an array. A parameter is traced, so that all its values share one compiled
            program, if it is given as a numeric array, a list of floats, or a list of pytrees of
            floats with the same structure and shapes. Any other parameter, such as a list of
            integers, strings or free energies, is static. The function then receives the value
            itself, and is compiled once per value.
        n_seeds: The number of experiments at each point of the grid.
        key: The random key from which the experiments' keys are derived, `jax.random.key(0)` by
            default.
        static: The names of parameters to treat as static although they could be traced.
        folder: A folder in which finished chunks are saved. Repeating the same call reuses them, so
            an interrupted sweep resumes. A folder that contains a different sweep raises an error.
        chunk_size: The maximum number of experiments that one device runs as one batch.
        memory_gb: The memory limit, in gigabytes, for the chunks that are running on one device. To
            meet it, fewer chunks are run at once, and if necessary the chunks are made smaller. By
            default all running chunks together may use half of the memory of the host or the
            accelerator. On a CPU, one chunk may use at most a quarter. The results are stored on
            the host, and do not count towards this limit.
        progress: By default a progress bar is shown in a terminal or a notebook. If true, progress
            is also printed when the output goes to a log. If false, nothing is shown.

    Returns:
        A `Sweep`, whose arrays have one axis per parameter, then an axis of `n_seeds`, and then the
            axes of the array that the function returned.

    Examples:
        Estimate the mean log Z of four random spin glasses at each of two temperatures.

        >>> def experiment(key, temperature):
        ...     model = pf.sherrington_kirkpatrick(key, 12, scale=0.5, field_scale=0.3)
        ...     return pf.solve(model, temperature=temperature).log_z
        >>> result = pf.sweep(experiment, {"temperature": [1.0, 2.0]}, n_seeds=4)
        >>> result
        <Sweep (temperature: 2, seed: 4), 0 of 8 diverged>
        >>> print([f"{x:.1f}" for x in result.values.mean(axis=1)])
        ['9.4', '8.6']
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

    This lets several sweeps be compiled in parallel, and then timed one at a time.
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
    """Trace all the blocks, so that an error in the last block is raised before any block runs."""
    check_key(key)
    check_signature(function, grid)
    job = f"Storing {grid.size:,} results"
    remedy = "Return less data, or use fewer seeds or values."
    needed, blocks = 0, []
    keys = _seed_keys(key, grid.shape[-1])
    for static, indices in grid.blocks():
        blocks.append(Block(function, grid, keys, static, indices))
        # Joining several blocks copies their results, which doubles the memory.
        needed += blocks[-1].nbytes * (1 if len(indices) == grid.size else 2)
        check_memory(needed, job, remedy)
    for block in blocks:
        block.allocate()
    return blocks


@functools.partial(jax.jit, static_argnums=1)
def _seed_keys(key: PRNGKeyArray, seeds: int) -> Key[Array, " seeds"]:
    """Return the key of each seed.

    The keys are computed separately, so that each block's program need not compile the generator
    again.
    """
    key = jax.random.wrap_key_data(key) if key.dtype == np.uint32 else key
    return jax.vmap(functools.partial(jax.random.fold_in, key))(jnp.arange(seeds))


def _resume(
    folder: Path | None, blocks: list[Block], key: PRNGKeyArray, widths: list[int]
) -> dict[str, Any]:
    """Load saved results on the first host, send them to all hosts, and describe the sweep."""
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
    """Yield a function to call with the number of experiments that have just finished."""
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
