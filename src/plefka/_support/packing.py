"""Stacking the small arrays that a loop carries, so that a few kernels update them all.

XLA compiles a kernel for each array that a loop carries, and on a CPU each kernel takes about 15 ms
to compile. A stack of arrays takes one kernel.
"""

from collections import defaultdict
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

_LARGEST = 2**12  # larger arrays stay apart, where XLA updates them in place or drops unused ones
_MOST_ROWS = 8  # that XLA computes in the kernel that stacks them
_HOSTS = (np.int32, np.float32, np.float64)  # flags and counts join the last that has their shape
_EXPONENT = np.int32(2**30)  # flipping this bit makes the bits of a small integer a normal float


class Packing:
    """Converts pytrees like the given one to and from a short list of stacked arrays."""

    def __init__(self, like: Any) -> None:
        self.leaves = jax.tree.leaves(like)
        self.structure: Any = jax.tree.structure(like)
        hosts = {x.shape: x.dtype for dtype in _HOSTS for x in self.leaves if x.dtype == dtype}
        alike = defaultdict(list)
        for index, x in enumerate(self.leaves):
            is_small = isinstance(x.size, int) and x.size <= _LARGEST
            dtype = hosts.get(x.shape, x.dtype) if x.dtype in (bool, np.int32) else x.dtype
            alike[(dtype, x.shape) if is_small else (x.dtype, index)].append(index)
        self.groups = [
            (dtype, indices[first : first + _MOST_ROWS])
            for (dtype, _), indices in alike.items()
            for first in range(0, len(indices), _MOST_ROWS)
        ]

    def pack(self, tree: Any) -> list[Array]:
        """Stack the leaves of each shape. Flags and counts are stored among the floats."""
        leaves = self.structure.flatten_up_to(tree)
        return [
            jax.lax.concatenate([_stored(leaves[i], dtype)[None] for i in indices], 0)
            for dtype, indices in self.groups
        ]

    def unpack(self, stacks: list[Array]) -> Any:
        """Return the pytree that `pack` was given."""
        leaves = {
            index: _stored(jax.lax.index_in_dim(stack, row, 0, False), self.leaves[index].dtype)
            for (_, indices), stack in zip(self.groups, stacks, strict=True)
            for row, index in enumerate(indices)
        }
        return self.structure.unflatten(leaves[index] for index in range(len(leaves)))


def _stored(x: Array, dtype: np.dtype) -> Array:
    """Convert x without loss. A float32 cannot count beyond 2²⁴, so it holds an integer's bits."""
    if (x.dtype, dtype) == (np.int32, np.float32):
        return jax.lax.bitcast_convert_type(jax.lax.bitwise_xor(x, _EXPONENT), dtype)
    if (x.dtype, dtype) == (np.float32, np.int32):
        return jax.lax.bitwise_xor(jax.lax.bitcast_convert_type(x, dtype), _EXPONENT)
    return jax.lax.convert_element_type(x, dtype)
