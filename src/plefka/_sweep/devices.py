"""Running a chunk on this host's devices, within a memory budget."""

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
_WIDEST_ON_CPU, _WIDEST = 128, 2**16  # a CPU gains nothing from a batch that outgrows its caches
_NARROWEST_ON_CPU = 32  # fewer experiments at once would leave vector lanes idle
_FEWEST_CHUNKS = 16  # into which a block is cut on a CPU, if they would not be too narrow
_KEPT = 32  # compiled programs
_BATCHED_LAPACK = re.compile(r'@lapack_.*num_batch_dims = "[1-9]')

_compiled: collections.OrderedDict[str, Any] = collections.OrderedDict()


def device_count() -> int:
    """Return the number of devices, on all hosts, over which each chunk is split."""
    return len(device.local_devices()) * jax.process_count()


def default_width(block: Block) -> int:
    """Return the most experiments to put on a device at once, unless memory allows fewer.

    On a CPU there should be enough chunks to share among the cores. The width does not depend on
    the number of cores or threads, since it can change how the results are rounded.
    """
    share = -(-len(block.indices) // _FEWEST_CHUNKS)
    return device.sized(min(max(share, _NARROWEST_ON_CPU), _WIDEST_ON_CPU), _WIDEST)


def default_budget() -> float:
    """The bytes for a chunk on each device: half of an accelerator, or a share of the host."""
    return device_memory() / device.sized(4 * len(device.local_devices()), 2)


class BlockProgram:
    """A block's code for `width` experiments on each device, compiled when it is first needed.

    A whole chunk, on all the devices of all hosts, has `size` experiments.
    """

    def __init__(self, block: Block, width: int) -> None:
        mesh = Mesh(device.local_devices(), (_AXIS,), axis_types=(AxisType.Auto,))
        whole, split = PartitionSpec(), PartitionSpec(_AXIS)
        # Devices exchange nothing. The check would only refuse loops that start from a constant.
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
        """The memory that a run takes on each device, from its trace alone."""
        return footprint(self._traced.jaxpr.jaxpr)

    @functools.cached_property
    def nbytes(self) -> int:
        """The memory that a run takes on each device, as the compiler reports it."""
        memory, parts = self._code.memory_analysis(), ("argument", "output", "temp")
        return sum(getattr(memory, f"{part}_size_in_bytes", 0) for part in parts)

    def threads(self, memory_gb: float | None) -> int:
        """Return how many chunks may run at once. Together they stay within `memory_gb`."""
        # A user's callback need not be safe in threads. A batched LAPACK call waits for XLA's own
        # threads, and hangs if they are all running such calls: see `_support/linalg.py`.
        if self._has_callback or _BATCHED_LAPACK.search(self._text):
            return 1
        devices = len(device.local_devices())  # each takes a core for its part of a chunk
        count = min(thread_count() // devices, thread_count(self.nbytes * devices))
        if memory_gb is not None:
            count = min(count, int(1e9 * memory_gb / self.nbytes))
        return max(1, count)

    def __call__(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        # Threads take turns to run this code, so it leaves out `device_put` and `device_get`,
        # which cost a third as much as a chunk of small solves.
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
        # Code is found again by all that the compiler would be given, and never by a function's
        # identity. The text does not show what a Python callback does.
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
    """The widest program that fits, first by its estimate and then by the compiler's report.

    Every host chooses the same width.
    """
    budget = -largest(-(default_budget() if memory_gb is None else 1e9 * memory_gb))
    each = -(-len(block.pending) // device_count())

    def at_most(width: int) -> BlockProgram:
        return BlockProgram(
            block, -(-each // -(-each // width))
        )  # as many chunks, the least padding

    program = at_most(min(widest, each))
    for measure in attrgetter("estimate"), attrgetter("nbytes"):
        program, needed = _shrunk(program, measure, budget, at_most)
    if memory_gb is not None and needed > budget:
        raise ValueError(
            f"One experiment needs {needed / 1e9:.3g} GB, and memory_gb is {memory_gb:.3g}. "
            "Raise it, or make the experiment smaller."
        )
    sharing = device.sized(len(device.local_devices()), 1)
    job = "One experiment on each device"
    check_device_memory(needed * sharing, job, "Make the experiment smaller.")
    return program


def _shrunk(
    program: BlockProgram, measure: Callable, budget: float, at_most: Callable[[int], BlockProgram]
) -> tuple[BlockProgram, float]:
    """Memory is nearly linear in width, so few widths are tried."""
    fixed, last = 0.0, None
    while (needed := largest(measure(program))) > budget and (width := program.width) > 1:
        if last is not None:
            fixed = max(0.0, needed - width * (last[1] - needed) / (last[0] - width))
        last = (width, needed)
        # A tenth is kept spare, for what does not shrink with the chunk.
        fits = 0.9 * width * (budget - fixed) / (needed - fixed) if fixed < budget else 1
        program = at_most(max(1, int(fits)))
    return program, needed
