"""Running a chunk on this host's devices, within a memory budget."""

from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from .._memory import check_memory, memory_limit
from .block import Block
from .hosts import largest

_AXIS = "experiments"
_WIDEST_ON_CPU, _WIDEST = 128, 2**16  # a CPU gains nothing from a batch that outgrows its caches


def default_width() -> int:
    """The most experiments to put on a device at once, unless memory allows fewer."""
    return _WIDEST_ON_CPU if jax.default_backend() == "cpu" else _WIDEST


def default_budget() -> float:
    """The bytes for a chunk on each device: half of an accelerator, or a share of the host."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit / 2 if limit else memory_limit() / 4 / jax.local_device_count()


class Program:
    """A block's compiled code, for `width` experiments on each device.

    Attributes:
        nbytes: The memory that a run takes on each device, as the compiler reports it.
    """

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
        self._compiled = jax.jit(sharded).lower(self._shared, indices).compile()
        memory: Any = self._compiled.memory_analysis()
        self.nbytes = sum(
            getattr(memory, f"{part}_size_in_bytes", 0) for part in ("argument", "output", "temp")
        )

    def __call__(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return jax.device_get(self._compiled(self._shared, jax.device_put(indices, self._split)))


def compile_within(block: Block, widest: int, memory_gb: float | None) -> Program:
    """The widest program that fits. Memory is nearly linear in width, so few are compiled.

    Every host chooses the same width.
    """
    budget = -largest(-(default_budget() if memory_gb is None else 1e9 * memory_gb))
    each = -(-len(block.pending) // jax.device_count())
    width, fixed, last = min(widest, each), 0.0, None
    while True:
        width = -(-each // -(-each // width))  # as many chunks, with the least padding
        program = Program(block, width)
        needed = largest(program.nbytes)
        if needed <= budget or width == 1:
            break
        if last is not None:
            fixed = max(0.0, needed - width * (last[1] - needed) / (last[0] - width))
        last = (width, needed)
        # A tenth is kept spare, for what does not shrink with the chunk.
        fits = 0.9 * width * (budget - fixed) / (needed - fixed) if fixed < budget else 1
        width = max(1, int(fits))
    if memory_gb is not None and needed > budget:
        raise ValueError(
            f"One experiment needs {needed / 1e9:.3g} GB, and memory_gb is {memory_gb:.3g}. "
            "Raise it, or make the experiment smaller."
        )
    if jax.default_backend() == "cpu":
        job = "One experiment on each device"
        check_memory(needed * jax.local_device_count(), job, "Make the experiment smaller.")
    return program
