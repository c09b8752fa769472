"""Packing of a loop's small arrays into stacks, so that a few kernels update them all.

XLA compiles a kernel for each array that a loop carries, and on a CPU each kernel takes about 15 ms
to compile. A stack of arrays needs only one kernel.
"""

from collections import defaultdict
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

# Larger arrays are not stacked, so that XLA can update them in place or drop unused ones.
_LARGEST = 2**12
_MOST_ROWS = 8  # XLA fuses at most this many rows into the kernel that stacks them.
# Booleans and integers are stored in the last of these dtypes that has an array of their shape.
_HOSTS = (np.int32, np.float32, np.float64)
# Flipping this bit turns the bits of a small integer into a normal, not a subnormal, float.
_EXPONENT = np.int32(2**30)


class Packing:
    """A conversion between pytrees shaped like `like` and a short list of stacked arrays."""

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
        """Stack the leaves that have the same shape, storing booleans and integers among floats."""
        leaves = self.structure.flatten_up_to(tree)
        return [
            jax.lax.concatenate([_stored(leaves[i], dtype)[None] for i in indices], 0)
            for dtype, indices in self.groups
        ]

    def unpack(self, stacks: list[Array]) -> Any:
        """Rebuild the pytree from the stacks that `pack` returned."""
        leaves = {
            index: _stored(jax.lax.index_in_dim(stack, row, 0, False), self.leaves[index].dtype)
            for (_, indices), stack in zip(self.groups, stacks, strict=True)
            for row, index in enumerate(indices)
        }
        return self.structure.unflatten(leaves[index] for index in range(len(leaves)))


def _stored(x: Array, dtype: np.dtype) -> Array:
    """Convert `x` to or from the dtype of its stack, without loss.

    A float32 cannot represent every integer above 2²⁴, so it stores an integer's bits instead.
    """
    if (x.dtype, dtype) == (np.int32, np.float32):
        return jax.lax.bitcast_convert_type(jax.lax.bitwise_xor(x, _EXPONENT), dtype)
    if (x.dtype, dtype) == (np.float32, np.int32):
        return jax.lax.bitwise_xor(jax.lax.bitcast_convert_type(x, dtype), _EXPONENT)
    return jax.lax.convert_element_type(x, dtype)
