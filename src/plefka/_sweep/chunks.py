"""The division of a sweep's blocks into chunks, which run in parallel."""

import itertools
import time
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

import jax
import numpy as np

from .._support.threads import map_in_threads
from . import hosts
from .block import Block
from .devices import BlockProgram


class Chunk(NamedTuple):
    """The experiments for one call of a program, and how many such calls may run at once."""

    block: Block
    program: BlockProgram
    indices: np.ndarray
    threads: int


class Finished(NamedTuple):
    """A chunk with its results, and its running time that did not overlap earlier chunks."""

    chunk: Chunk
    arrays: dict[str, np.ndarray]
    seconds: float


def chunks_of(block: Block, program: BlockProgram, memory_gb: float | None) -> Iterator[Chunk]:
    """Yield the experiments of a block that have no result yet, as chunks for its program."""
    pending, size = block.pending, program.size
    threads = program.threads(memory_gb)
    for start in range(0, len(pending), size):
        yield Chunk(block, program, pending[start : start + size], threads)


def run_chunks(blocks: Iterable[Iterable[Chunk]]) -> Iterator[Finished]:
    """Run the chunks of each block, and yield them in order, with the results from all hosts.

    On one host the blocks share a pool of threads, so the next block can be compiled and started
    while the last chunks of the current block run. Several hosts run one block at a time instead,
    because they exchange messages both to compile and to gather results, and must all send them in
    the same order.
    """
    if jax.process_count() == 1:
        blocks = [itertools.chain.from_iterable(blocks)]
    busy_until = 0.0
    for chunks in blocks:
        for threads, group in itertools.groupby(chunks, attrgetter("threads")):
            for chunk, local, start, end in map_in_threads(_run_locally, group, threads=threads):
                arrays = {name: hosts.gather(x)[: len(chunk.indices)] for name, x in local.items()}
                yield Finished(chunk, arrays, max(0.0, end - max(start, busy_until)))
                busy_until = max(busy_until, end)


def _run_locally(chunk: Chunk) -> tuple[Chunk, dict[str, np.ndarray], float, float]:
    """Run this host's part of a chunk, and return the chunk, results, start time and end time."""
    start, indices = time.perf_counter(), chunk.indices
    if missing := chunk.program.size - len(indices):
        indices = np.pad(indices, (0, missing), "edge")
    arrays = chunk.program(indices.reshape(jax.process_count(), -1)[jax.process_index()])
    return chunk, arrays, start, time.perf_counter()
