"""Running a chunk on this host's devices, within a memory budget."""

import collections
import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from .._support import device
from .._support.memory import check_device_memory, device_memory
from .block import Block
from .fingerprint import fingerprint
from .footprint import footprint
from .hosts import largest

_AXIS = "experiments"
_WIDEST_ON_CPU, _WIDEST = 128, 2**16  # a CPU gains nothing from a batch that outgrows its caches
_KEPT = 32  # compiled programs

_compiled: collections.OrderedDict[str, Any] = collections.OrderedDict()


def default_width() -> int:
    """The most experiments to put on a device at once, unless memory allows fewer."""
    return device.sized(_WIDEST_ON_CPU, _WIDEST)


def default_budget() -> float:
    """The bytes for a chunk on each device: half of an accelerator, or a share of the host."""
    return device_memory() / device.sized(4 * jax.local_device_count(), 2)


class Program:
    """A block's code for `width` experiments on each device, compiled when it is first needed."""

    def __init__(self, block: Block, width: int) -> None:
        mesh = Mesh(jax.local_devices(), (_AXIS,), axis_types=(AxisType.Auto,))
        whole, split = PartitionSpec(), PartitionSpec(_AXIS)
        # Devices exchange nothing. The check would only refuse loops that start from a constant.
        sharded = jax.shard_map(
            jax.vmap(block.experiment, in_axes=(None, 0)),
            mesh=mesh,
            in_specs=(whole, split),
            out_specs=split,
            check_vma=False,
        )
        self.width, self._split = width, NamedSharding(mesh, split)
        self._shared = jax.device_put(block.shared, NamedSharding(mesh, whole))
        indices = jax.ShapeDtypeStruct((width * mesh.size,), np.int32, sharding=self._split)
        self._traced = jax.jit(sharded).trace(self._shared, indices)

    @property
    def estimate(self) -> int:
        """The memory that a run takes on each device, from its trace alone."""
        return footprint(self._traced.jaxpr.jaxpr)

    @property
    def nbytes(self) -> int:
        """The same as the compiler reports it."""
        memory, parts = self._code.memory_analysis(), ("argument", "output", "temp")
        return sum(getattr(memory, f"{part}_size_in_bytes", 0) for part in parts)

    def __call__(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return jax.device_get(self._code(self._shared, jax.device_put(indices, self._split)))

    @functools.cached_property
    def _code(self) -> Any:
        # Code is found again by all that the compiler would be given, and never by a function's
        # identity. The text does not show what a Python callback does.
        lowered = self._traced.lower()
        if "callback" in (text := lowered.as_text()):
            return lowered.compile()
        trees = (lowered.in_tree, lowered.out_tree, self._split)
        key = fingerprint(text, self._traced.jaxpr, repr(trees))
        _compiled[key] = _compiled.pop(key, None) or lowered.compile()
        if len(_compiled) > _KEPT:
            _compiled.popitem(last=False)
        return _compiled[key]


def compile_within(block: Block, widest: int, memory_gb: float | None) -> Program:
    """The widest program that fits, first by its estimate and then by the compiler's report.

    Every host chooses the same width.
    """
    budget = -largest(-(default_budget() if memory_gb is None else 1e9 * memory_gb))
    each = -(-len(block.pending) // jax.device_count())

    def at_most(width: int) -> Program:
        return Program(block, -(-each // -(-each // width)))  # as many chunks, the least padding

    program = at_most(min(widest, each))
    for measure in attrgetter("estimate"), attrgetter("nbytes"):
        program, needed = _shrunk(program, measure, budget, at_most)
    if memory_gb is not None and needed > budget:
        raise ValueError(
            f"One experiment needs {needed / 1e9:.3g} GB, and memory_gb is {memory_gb:.3g}. "
            "Raise it, or make the experiment smaller."
        )
    sharing = device.sized(jax.local_device_count(), 1)
    job = "One experiment on each device"
    check_device_memory(needed * sharing, job, "Make the experiment smaller.")
    return program


def _shrunk(
    program: Program, measure: Callable, budget: float, at_most: Callable[[int], Program]
) -> tuple[Program, float]:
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
