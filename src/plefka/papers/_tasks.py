"""The patterns and the network connectivity of each learning task."""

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
    """A supervised learning task, with the arguments that `plefka.train` needs for it.

    The network's units are ordered as inputs, then outputs, then hidden units. The arguments are
    also available as attributes.

    Args:
        data: All the ±1 patterns, of shape `(rows, inputs + outputs)`.
        n_inputs: The number of input columns.
        mask: Booleans of shape `(n, n)`, true where two units are connected.
        weights: How often each pattern is presented, or None if all are presented equally often.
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
        """Return a network for this task with random couplings and fields.

        Units that `mask` does not connect have no coupling, and the inputs have no field.

        Args:
            key: The random key.
            scale: The couplings and fields are drawn uniformly from [-scale, scale].
            dtype: The floating-point type of the model.

        Returns:
            An `Ising` model, from which `plefka.train` can start.
        """
        draws = jax.random.uniform(key, self.mask.shape, dtype, -1, 1)
        draws *= jnp.asarray(scale, draws.dtype)
        upper = jnp.where(self.mask, jnp.triu(draws, 1), 0)
        is_input = np.arange(len(self.mask)) < self.n_inputs
        return Ising(upper + upper.T, jnp.where(is_input, 0, jnp.diagonal(draws)))


def parity(size: int = 2, *, n_hidden: int | None = None) -> Task:
    """Return the task of deciding whether an odd number of the inputs are +1.

    The default, with two inputs, is XOR. Each hidden unit is connected to every input and to the
    single output.

    Args:
        size: The number of inputs, at most 20.
        n_hidden: The number of hidden units. The default is `2 * size`.

    Returns:
        A `Task` with all 2^`size` patterns. The output is +1 if the number is odd.
    """
    inputs = _all_inputs(size)
    odd = np.sum(inputs > 0, axis=1) % 2
    return Task(
        np.c_[inputs, 2 * odd - 1],
        size,
        _layers(size, 1, 2 * size if n_hidden is None else n_hidden),
    )


def encoder(size: int = 4, *, n_hidden: int | None = None) -> Task:
    """Return the task of copying a one-hot input to the outputs, through a narrow hidden layer.

    Each hidden unit is connected to every input and every output. The hidden units are also
    connected to each other, and so are the outputs.

    Args:
        size: The number of inputs, and also of outputs. It must be at least 2.
        n_hidden: The number of hidden units. The default is log₂ `size`, rounded up.

    Returns:
        A `Task` with `size` patterns, in each of which one input and the matching output are +1.
    """
    size = check_count(size, "size", minimum=2)
    hidden = (size - 1).bit_length() if n_hidden is None else n_hidden
    one_on = 2 * np.eye(size, dtype=int) - 1
    return Task(np.c_[one_on, one_on], size, _layers(size, size, hidden, lateral=True))


def symmetry(size: int = 6, *, n_hidden: int | None = None) -> Task:
    """Return the task of deciding whether the inputs read the same forwards and backwards.

    Each hidden unit is connected to every input and to the single output.

    Args:
        size: The number of inputs. It must be even, and at most 20.
        n_hidden: The number of hidden units. The default is `size`.

    Returns:
        A `Task` with all 2^`size` patterns. The output is +1 if the pattern is symmetric. The
        `weights` present symmetric patterns as often as asymmetric ones.
    """
    inputs = _all_inputs(size)
    if size % 2:
        raise ValueError(f"size is {size}, but the symmetry task needs an even number of inputs.")
    mirrored = np.all(inputs == inputs[:, ::-1], axis=1)
    weights = 0.5 / np.where(mirrored, mirrored.sum(), (~mirrored).sum())
    mask = _layers(size, 1, size if n_hidden is None else n_hidden)
    return Task(np.c_[inputs, 2 * mirrored - 1], size, mask, weights)


def _all_inputs(size: int) -> np.ndarray:
    if check_count(size, "size") > _MAX_BITS:
        raise ValueError(
            f"size is {size}, which would give 2^{size} patterns. Use a size of at most "
            f"{_MAX_BITS}."
        )
    return all_states(size)


def _layers(inputs: int, outputs: int, hidden: int, *, lateral: bool = False) -> np.ndarray:
    layer = np.repeat([0, 2, 1], [inputs, outputs, check_count(hidden, "n_hidden")])
    gap = np.abs(layer[:, None] - layer[None])
    within = (gap == 0) & (layer > 0) & ~np.eye(len(layer), dtype=bool)
    return (gap == 1) | (within & lateral)
