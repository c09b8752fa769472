"""Compilation and execution of chunks on this host's devices, within a memory budget.

The *width* of a chunk is the number of experiments that one device runs as a batch.
"""

import collections
import functools
import re
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from .._support import device
from .._support.fingerprint import fingerprint
from .._support.memory import check_device_memory, device_memory
from .._support.threads import thread_count
from .block import Block
from .footprint import footprint
from .hosts import largest

_AXIS = "experiments"
# A CPU gains nothing from a batch that is larger than its caches.
_WIDEST_ON_CPU, _WIDEST = 128, 2**16
_NARROWEST_ON_CPU = 32  # Fewer experiments at once would leave vector lanes idle.
# On a CPU a block is split into at least this many chunks, unless they would be too narrow.
_FEWEST_CHUNKS = 16
_KEPT = 32  # the number of compiled programs that are cached
_BATCHED_LAPACK = re.compile(r'@lapack_.*num_batch_dims = "[1-9]')

_compiled: collections.OrderedDict[str, Any] = collections.OrderedDict()


def device_count() -> int:
    """Return the number of devices, on all hosts, over which each chunk is split."""
    return len(device.local_devices()) * jax.process_count()


def default_width(block: Block) -> int:
    """Return the most experiments to run on a device at once, if memory allows.

    On a CPU there should be enough chunks to share among the cores. The width must not depend on
    the number of cores or threads, because it can change how the results are rounded.
    """
    per_chunk = -(-len(block.indices) // _FEWEST_CHUNKS)
    return device.sized(min(max(per_chunk, _NARROWEST_ON_CPU), _WIDEST_ON_CPU), _WIDEST)


def default_budget() -> float:
    """Return the default memory budget of a chunk on each device, in bytes.

    It is half of an accelerator's memory, or a quarter of the host's divided among its CPU devices.
    """
    return device_memory() / device.sized(4 * len(device.local_devices()), 2)


class BlockProgram:
    """A block's code for `width` experiments per device, compiled when it is first needed.

    A whole chunk, across all the devices of all hosts, has `size` experiments.
    """

    def __init__(self, block: Block, width: int) -> None:
        mesh = Mesh(device.local_devices(), (_AXIS,), axis_types=(AxisType.Auto,))
        whole, split = PartitionSpec(), PartitionSpec(_AXIS)
        # The devices do not communicate, so `check_vma` would only reject valid loops that start
        # from a constant.
        sharded = jax.shard_map(
            jax.vmap(block.experiment, in_axes=(None, 0)),
            mesh=mesh,
            in_specs=(whole, split),
            out_specs=split,
            check_vma=False,
        )
        self.width, self.size = width, width * device_count()
        self._split = NamedSharding(mesh, split)
        self._shared = jax.device_put(block.shared, NamedSharding(mesh, whole))
        indices = jax.ShapeDtypeStruct((width * mesh.size,), np.int32, sharding=self._split)
        self._traced = jax.jit(sharded).trace(self._shared, indices)

    @property
    def estimate(self) -> int:
        """The bytes that a run needs on each device, estimated from the trace without compiling."""
        return footprint(self._traced.jaxpr.jaxpr)

    @functools.cached_property
    def nbytes(self) -> int:
        """The bytes that a run needs on each device, as the compiler reports them."""
        memory, parts = self._code.memory_analysis(), ("argument", "output", "temp")
        return sum(getattr(memory, f"{part}_size_in_bytes", 0) for part in parts)

    def threads(self, memory_gb: float | None) -> int:
        """Return how many chunks may run at once, so that together they fit in `memory_gb`."""
        # A user's callback might not be thread-safe. A batched LAPACK call waits for XLA's threads,
        # and hangs if they are all running such calls; see `_support/linalg.py`.
        if self._has_callback or _BATCHED_LAPACK.search(self._text):
            return 1
        devices = len(device.local_devices())  # Each device uses one core for its part of a chunk.
        count = min(thread_count() // devices, thread_count(self.nbytes * devices))
        if memory_gb is not None:
            count = min(count, int(1e9 * memory_gb / self.nbytes))
        return max(1, count)

    def __call__(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        # Only one thread at a time can run this Python code, so it avoids `device_put` and
        # `device_get`, which cost a third as much as a chunk of small solves.
        arrays = self._code(self._shared, indices)
        return {name: np.asarray(array) for name, array in arrays.items()}

    @functools.cached_property
    def _lowered(self) -> Any:
        return self._traced.lower()

    @functools.cached_property
    def _text(self) -> str:
        return self._lowered.as_text()

    @property
    def _has_callback(self) -> bool:
        return "callback" in self._text

    @functools.cached_property
    def _code(self) -> Any:
        # Compiled programs are cached by their traced code, never by a function's identity, so a
        # changed function is always recompiled. A program with a Python callback is not cached,
        # because its code does not show what the callback does.
        lowered = self._lowered
        if self._has_callback:
            return lowered.compile()
        trees = (lowered.in_tree, lowered.out_tree, self._split, self._split.mesh.devices)
        key = fingerprint(self._text, self._traced.jaxpr, repr(trees))
        _compiled[key] = code = _compiled.pop(key, None) or lowered.compile()
        if len(_compiled) > _KEPT:
            _compiled.popitem(last=False)
        return code


def compile_within(block: Block, widest: int, memory_gb: float | None) -> BlockProgram:
    """Compile the widest program that fits in the memory budget.

    The width is reduced first by the estimate from the trace, and then by the compiler's report.
    Every host chooses the same width.
    """
    budget = -largest(-(default_budget() if memory_gb is None else 1e9 * memory_gb))
    each = -(-len(block.pending) // device_count())

    def at_most(width: int) -> BlockProgram:
        # Use the smallest width that gives the same number of chunks, to minimise padding.
        return BlockProgram(block, -(-each // -(-each // width)))

    program = at_most(min(widest, each))
    for measure in attrgetter("estimate"), attrgetter("nbytes"):
        program, needed = _shrunk(program, measure, budget, at_most)
    if memory_gb is not None and needed > budget:
        raise ValueError(
            f"One experiment needs {needed / 1e9:.3g} GB, but memory_gb is {memory_gb:.3g}. "
            "Raise memory_gb, or make the experiment smaller."
        )
    sharing = device.sized(len(device.local_devices()), 1)
    job = "Running one experiment on each device"
    check_device_memory(needed * sharing, job, "Make the experiment smaller.")
    return program


def _shrunk(
    program: BlockProgram, measure: Callable, budget: float, at_most: Callable[[int], BlockProgram]
) -> tuple[BlockProgram, float]:
    """Reduce the width until `measure(program)` fits the budget. Return the program and its size.

    Memory is nearly linear in the width, so only a few widths need to be tried.
    """
    fixed, last = 0.0, None
    while (needed := largest(measure(program))) > budget and (width := program.width) > 1:
        if last is not None:
            fixed = max(0.0, needed - width * (last[1] - needed) / (last[0] - width))
        last = (width, needed)
        # A tenth of the budget is reserved for memory that does not shrink with the width.
        fits = 0.9 * width * (budget - fixed) / (needed - fixed) if fixed < budget else 1
        program = at_most(max(1, int(fits)))
    return program, needed
