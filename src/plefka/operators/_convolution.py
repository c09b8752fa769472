"""The same couplings around every site of a lattice."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._support.arrays import as_array, cast, concrete, epsilon, float_dtype, peak
from .._support.checks import check_count, check_finite
from ._applied import TrustedLinks
from ._base import AbstractOperator
from ._links import Links

_MAX_ENTRIES = 1000  # of a kernel: each is a term to compile


class Convolution(AbstractOperator):
    """An image or a lattice, whose sites are numbered in C order.

    Args:
        kernel: A site's couplings to those around it, with odd sides and up to 1,000 entries. It is
            zero at its centre, and the same when all its axes are flipped. So is its gradient.
        shape: The lattice's sides, one for each axis of the kernel.
        periodic: Whether the lattice wraps around. No side may then be shorter than the kernel's.
    """

    kernel: Float[Array, "*sides"]
    shape: tuple[int, ...] = eqx.field(static=True)
    periodic: bool = eqx.field(static=True)

    def __init__(
        self, kernel: ArrayLike, shape: int | Sequence[int], *, periodic: bool = False
    ) -> None:
        array = as_array(kernel, "kernel")
        self.shape = tuple(check_count(side, "each side of shape") for side in np.atleast_1d(shape))
        self.periodic = bool(periodic)
        self._check_kernel(array, values=True)
        self.kernel = cast(array, float_dtype(kernel))

    def apply(self, x: ArrayLike, power: int = 1) -> Array:
        """`(W**power) @ x`, for x with the sites on its first axis, and any further ones."""
        return self._apply(x, power)

    def pairs(self, n: int) -> tuple[Int[Array, "E 2"], Float[Array, " E"]]:
        """Each two sites that the kernel reaches across, and their coupling."""
        sites = jnp.arange(n, dtype=jnp.int32).reshape(self.shape)
        edges, couplings = [jnp.zeros((0, 2), jnp.int32)], [self.kernel.ravel()[:0]]
        for place, shifts in self._half():
            ends = jnp.stack([sites, jnp.roll(sites, -shifts, range(len(shifts)))], axis=-1)
            if not self.periodic:
                ends = ends[tuple(slice(-k, None) if k <= 0 else slice(-k) for k in shifts)]
            edges.append(ends.reshape(-1, 2))
            couplings.append(jnp.full(len(edges[-1]), self.kernel[place]))
        return jnp.concatenate(edges), jnp.concatenate(couplings)

    def _half(self) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
        """One of each two opposite places in the kernel, and its distances from the centre."""
        for place in itertools.islice(np.ndindex(self.kernel.shape), self.kernel.size // 2):
            yield place, np.subtract(place, np.array(self.kernel.shape) // 2)

    def _product(self, x: Array, power: int) -> Array:
        # XLA fuses these shifted sums into one pass, many times faster than its own convolution.
        image, reach = x.reshape(*self.shape, -1), np.array(self.kernel.shape) // 2
        widths = [*((r, r) for r in reach), (0, 0)]
        padded = jnp.pad(image, widths, "wrap" if self.periodic else "constant")
        weights, total = self.kernel**power, jnp.zeros_like(image)

        def shifted(by: np.ndarray) -> Array:
            return padded[tuple(map(slice, reach + by, reach + by + self.shape))]

        for place, shifts in self._half():
            total += weights[place] * (shifted(shifts) + shifted(-shifts))
        return total.reshape(x.shape)

    def _is_symmetric(self) -> Bool[Array, ""]:
        slack = epsilon(self.kernel.dtype) ** (2 / 3) * peak(self.kernel)
        return peak(self.kernel - _symmetrised(self.kernel)) <= slack

    def _links(self, n: int) -> Links:
        return TrustedLinks(self, n)

    def _constrained(self) -> Self:
        return eqx.tree_at(lambda convolution: convolution.kernel, self, replace_fn=_valid_tangent)

    def _check(self, shape: tuple[int, ...], values: bool) -> None:
        self._check_kernel(self.kernel, values)
        self._check_size(math.prod(self.shape), shape)

    def _check_kernel(self, kernel: Any, values: bool) -> None:
        sides = np.array(kernel.shape)
        if kernel.ndim != len(self.shape) or np.any(sides % 2 == 0) or kernel.size > _MAX_ENTRIES:
            raise ValueError(
                f"kernel has shape {kernel.shape}. Pass an odd side for each of the lattice's "
                f"{len(self.shape)} axes, and at most {_MAX_ENTRIES:,} entries."
            )
        if self.periodic and np.any(sides > self.shape):
            raise ValueError(
                f"A kernel of shape {kernel.shape} would wrap onto itself on a periodic lattice "
                f"of shape {self.shape}. Make the kernel smaller, or the lattice open."
            )
        if not values or (known := concrete(kernel)) is None:
            return
        check_finite(known, "kernel")
        if known[tuple(sides // 2)] != 0:
            raise ValueError("The kernel's centre would couple a site to itself. Set it to zero.")
        slack = epsilon(float_dtype(known)) ** (2 / 3) * np.abs(1.0 * known).max()
        if np.abs(1.0 * known - np.flip(known)).max() > slack:
            raise ValueError("kernel is not symmetric. Pass (kernel + np.flip(kernel)) / 2.")


def _symmetrised(kernel: Array) -> Array:
    return ((kernel + jnp.flip(kernel)) / 2).at[tuple(np.array(kernel.shape) // 2)].set(0)


@jax.custom_jvp
def _valid_tangent(kernel: Array) -> Array:
    return kernel


_valid_tangent.defjvp(lambda kernel, change: (_valid_tangent(*kernel), _symmetrised(*change)))
