"""Translation-invariant couplings on a lattice."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._support.arrays import (
    as_array,
    cast,
    concrete,
    epsilon,
    float_dtype,
    peak,
    unchecked,
    with_members,
)
from .._support.checks import check_count, check_finite
from ._base import AbstractOperator, as_operand, check_size
from ._sparse import Sparse

# The size of a kernel is limited because each entry becomes a separate term to compile.
_MAX_ENTRIES = 1000


class Convolution(AbstractOperator):
    """Translation-invariant couplings on a lattice or an image, defined by a convolution kernel.

    The sites are numbered in C (row-major) order.

    Args:
        kernel: The couplings of a site to the sites around it, with at most 1,000 entries. Every
            axis must have odd length. The kernel must be zero at its centre, and unchanged when all
            its axes are flipped. Gradients with respect to it are also zero at the centre and
            unchanged by the flip.
        shape: The shape of the lattice, with one length for each axis of the kernel.
        periodic: Whether the lattice wraps around at its boundaries. A periodic lattice must be at
            least as long as the kernel along every axis.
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
        self._check_sides(array)
        _check_values(array)
        self.kernel = cast(array, float_dtype(kernel))

    def apply(self, x: ArrayLike, power: int = 1) -> Array:
        """Return `(W**power) @ x`, where `power` is applied to each coupling separately.

        `x` has the flattened sites on its first axis, and may have any further axes.
        """
        return Convolution.multiply(self.with_valid_tangents(), as_operand(self, x), power)

    def pairs(self, n: int) -> tuple[Int[Array, "E 2"], Float[Array, " E"]]:
        """Return `(edges, couplings)` for the pairs of the `n` sites that the kernel connects."""
        sites = jnp.arange(n, dtype=jnp.int32).reshape(self.shape)
        edges, couplings = [jnp.zeros((0, 2), jnp.int32)], [self.kernel.ravel()[:0]]
        for place, shifts in _half(self.kernel):
            ends = jnp.stack([sites, jnp.roll(sites, -shifts, range(len(shifts)))], axis=-1)
            if not self.periodic:
                ends = ends[tuple(slice(-k, None) if k <= 0 else slice(-k) for k in shifts)]
            edges.append(ends.reshape(-1, 2))
            couplings.append(jnp.full(len(edges[-1]), self.kernel[place]))
        return jnp.concatenate(edges), jnp.concatenate(couplings)

    def multiply(self, x: Array, power: int = 1) -> Array:
        image = x.reshape(*self.shape, -1)
        return _convolve(self.periodic, self.kernel**power, image).reshape(x.shape)

    def scaled(self, factor: Array) -> Self:
        return with_members(self, kernel=factor * self.kernel)

    def as_graph(self, like: Array) -> Sparse:
        # No pair is listed twice, so this skips the default method's search for duplicates.
        return unchecked(Sparse, *self.pairs(len(like)), len(like))

    def with_valid_tangents(self) -> Self:
        return with_members(self, kernel=_valid_tangent(self.kernel))

    def check_shape(self, shape: tuple[int, ...]) -> None:
        self._check_sides(self.kernel)
        check_size(self, math.prod(self.shape), shape)

    def check_values(self) -> None:
        _check_values(self.kernel)

    def are_valid(self, like: Array) -> Bool[Array, ""]:
        slack = epsilon(self.kernel.dtype) ** (2 / 3) * peak(self.kernel)
        is_symmetric = peak(self.kernel - _symmetrised(self.kernel)) <= slack
        return is_symmetric & jnp.isfinite(self.row_sums(like)).all()

    def _check_sides(self, kernel: Any) -> None:
        sides = np.array(kernel.shape)
        if kernel.ndim != len(self.shape) or np.any(sides % 2 == 0) or kernel.size > _MAX_ENTRIES:
            raise ValueError(
                f"kernel has shape {kernel.shape}. It must have an odd length along each of the "
                f"lattice's {len(self.shape)} axes, and at most {_MAX_ENTRIES:,} entries."
            )
        if self.periodic and np.any(sides > self.shape):
            raise ValueError(
                f"A kernel of shape {kernel.shape} would wrap onto itself on a periodic lattice "
                f"of shape {self.shape}. Use a smaller kernel, or pass periodic=False."
            )


def _check_values(kernel: Any) -> None:
    if (known := concrete(kernel)) is None:
        return
    check_finite(known, "kernel")
    if known[tuple(side // 2 for side in known.shape)] != 0:
        raise ValueError("The kernel's centre would couple a site to itself. Set it to zero.")
    slack = epsilon(float_dtype(known)) ** (2 / 3) * np.abs(1.0 * known).max()
    if np.abs(1.0 * known - np.flip(known)).max() > slack:
        raise ValueError("kernel is not symmetric. Pass (kernel + np.flip(kernel)) / 2.")


def _half(kernel: Array) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Yield the index and the offset from the centre of each entry in the kernel's first half."""
    for place in itertools.islice(np.ndindex(kernel.shape), kernel.size // 2):
        yield place, np.subtract(place, np.array(kernel.shape) // 2)


def _neighbours(periodic: bool, kernel: Array, image: Array) -> Callable[[Any], Array]:
    """Return a function that maps an offset to the sum of the image shifted by ± that offset."""
    reach = np.array([*kernel.shape, 0]) // 2
    padded = jnp.pad(image, np.c_[reach, reach], "wrap" if periodic else "constant")

    def shifted(by: Any) -> Array:
        starts = [*(reach[:-1] + by), 0 * by[0]]
        return jax.lax.dynamic_slice(padded, starts, image.shape, allow_negative_indices=False)

    return lambda by: shifted(by) + shifted(-by)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _convolve(periodic: bool, kernel: Array, image: Array) -> Array:
    # XLA fuses these shifted sums into one pass, many times faster than XLA's convolution.
    both = _neighbours(periodic, kernel, image)
    return sum((kernel[place] * both(by) for place, by in _half(kernel)), jnp.zeros_like(image))


def _by_kernel(periodic: bool, change: Array, kernel: Array, image: Array) -> Array:
    """Convolve in a loop, so that reverse mode does not store a shifted image per kernel entry."""
    both, shifts = _neighbours(periodic, kernel, image), [by for _, by in _half(kernel)]
    term = jax.checkpoint(lambda weight, by: weight * both(by))
    items = change.ravel()[: len(shifts)], np.array(shifts, int).reshape(-1, kernel.ndim)
    return jax.lax.scan(lambda total, x: (total + term(*x), None), jnp.zeros_like(image), items)[0]


def _convolve_jvp(periodic: bool, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    moving = [not isinstance(x, jax.custom_derivatives.SymbolicZero) for x in tangents]
    terms = [_by_kernel(periodic, tangents[0], *primals)] if moving[0] else []
    terms += [_convolve(periodic, primals[0], tangents[1])] if moving[1] else []
    return _convolve(periodic, *primals), functools.reduce(jnp.add, terms)


_convolve.defjvp(_convolve_jvp, symbolic_zeros=True)


def _symmetrised(kernel: Array) -> Array:
    return ((kernel + jnp.flip(kernel)) / 2).at[tuple(np.array(kernel.shape) // 2)].set(0)


@jax.custom_jvp
def _valid_tangent(kernel: Array) -> Array:
    return kernel


_valid_tangent.defjvp(lambda kernel, change: (_valid_tangent(*kernel), _symmetrised(*change)))
