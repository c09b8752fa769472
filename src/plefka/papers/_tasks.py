"""Patterns and connectivities."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, PRNGKeyArray

from .._exact.enumeration import all_states
from .._models.ising import Ising
from .._support.checks import check_count

_MAX_BITS = 20


@dataclass(frozen=True, eq=False)
class Task:
    """What to pass to `plefka.train`. Units are the inputs, then the outputs, then hidden ones.

    Attributes:
        data: Every ±1 pattern, of shape `(rows, inputs + outputs)`.
        n_inputs: The number of input columns.
        mask: Which units are connected, of shape `(n, n)`.
        weights: How often each pattern is presented; None if all equally.
    """

    data: np.ndarray
    n_inputs: int
    mask: np.ndarray
    weights: np.ndarray | None = None

    def __repr__(self) -> str:
        patterns, visible = self.data.shape
        return (
            f"<Task: {patterns:,} patterns; {self.n_inputs:,} input, {visible - self.n_inputs:,} "
            f"output and {len(self.mask) - visible:,} hidden units>"
        )

    def random_model(
        self, key: PRNGKeyArray, scale: ArrayLike, *, dtype: DTypeLike = float
    ) -> Ising:
        """A machine whose couplings and biases are uniform on [-scale, scale]."""
        draws = jax.random.uniform(key, self.mask.shape, dtype, -1, 1)
        draws *= jnp.asarray(scale, draws.dtype)
        upper = jnp.where(self.mask, jnp.triu(draws, 1), 0)
        is_input = np.arange(len(self.mask)) < self.n_inputs
        return Ising(upper + upper.T, jnp.where(is_input, 0, jnp.diagonal(draws)))


def parity(size: int = 2, *, n_hidden: int | None = None) -> Task:
    """Whether an odd number of `size` inputs is on: by default XOR, with 2·size hidden units."""
    inputs = _all_inputs(size)
    odd = np.sum(inputs > 0, axis=1) % 2
    return Task(
        np.c_[inputs, 2 * odd - 1],
        size,
        _layers(size, 1, 2 * size if n_hidden is None else n_hidden),
    )


def encoder(size: int = 4, *, n_hidden: int | None = None) -> Task:
    """Copy which one of `size` inputs is on through `n_hidden` units, log₂ size by default.

    Hidden units are linked to each other, and so are outputs.
    """
    size = check_count(size, "size", minimum=2)
    hidden = (size - 1).bit_length() if n_hidden is None else n_hidden
    one_on = 2 * np.eye(size, dtype=int) - 1
    return Task(np.c_[one_on, one_on], size, _layers(size, size, hidden, lateral=True))


def symmetry(size: int = 6, *, n_hidden: int | None = None) -> Task:
    """Whether an even number of inputs reads the same backwards; `size` hidden units by default.

    The weights present symmetric patterns as often as the others.
    """
    inputs = _all_inputs(size)
    if size % 2:
        raise ValueError(f"size is {size}. Line symmetry needs an even number of inputs.")
    mirrored = np.all(inputs == inputs[:, ::-1], axis=1)
    weights = 0.5 / np.where(mirrored, mirrored.sum(), (~mirrored).sum())
    mask = _layers(size, 1, size if n_hidden is None else n_hidden)
    return Task(np.c_[inputs, 2 * mirrored - 1], size, mask, weights)


def _all_inputs(size: int) -> np.ndarray:
    if check_count(size, "size") > _MAX_BITS:
        raise ValueError(f"size is {size}, which lists 2^{size} patterns. Use at most {_MAX_BITS}.")
    return all_states(size)


def _layers(inputs: int, outputs: int, hidden: int, *, lateral: bool = False) -> np.ndarray:
    layer = np.repeat([0, 2, 1], [inputs, outputs, check_count(hidden, "n_hidden")])
    gap = np.abs(layer[:, None] - layer[None])
    within = (gap == 0) & (layer > 0) & ~np.eye(len(layer), dtype=bool)
    return (gap == 1) | (within & lateral)
