"""The restricted Boltzmann machine."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._support.arrays import as_array, cast, float_dtype, matmul, unchecked, with_members
from .._support.checks import as_spins, check_count, check_finite, check_key, check_non_negative
from .._support.memory import check_device_memory
from .._support.options import option
from ..operators import Layered
from ..units import Spin
from ..units._base import Hint
from ..units._spin import tanh
from .ising import Ising
from .model import AbstractModel, as_fields, check_fields


class RBM(AbstractModel):
    """The restricted Boltzmann machine: p(v, h) ∝ exp(vᵀWh + aᵀv + bᵀh), for units of ±1.

    Means, samples, clamps and `fields` list the visible units v first, and then the hidden units h.

    Args:
        weights: The matrix W, of shape `(visible, hidden)`.
        visible_fields: The fields a on the visible units, of shape `(visible,)`. They are zero by
            default.
        hidden_fields: The fields b on the hidden units, of shape `(hidden,)`. They are zero by
            default.
        offset: A constant that is added to the log-weight of every state, and so to log Z.
    """

    # This is not a `Model`, which has a single array of fields. A saved training run stores the
    # optimiser's state for each pytree leaf, so the two arrays of fields must stay separate leaves.
    weights: Float[Array, "visible hidden"]
    visible_fields: Float[Array, " visible"]
    hidden_fields: Float[Array, " hidden"]
    offset: Float[Array, ""]

    def __init__(
        self,
        weights: ArrayLike,
        visible_fields: ArrayLike | None = None,
        hidden_fields: ArrayLike | None = None,
        offset: ArrayLike = 0.0,
    ) -> None:
        dtype = float_dtype(weights, visible_fields, hidden_fields)
        matrix = as_array(weights, "weights")
        a = as_fields(visible_fields, matrix.shape[:1], dtype, "visible_fields")
        b = as_fields(hidden_fields, matrix.shape[1:2], dtype, "hidden_fields")
        _check_shapes(matrix, a, b)
        _check_values(matrix, a, b, offset)
        self.weights = cast(matrix, dtype)
        self.visible_fields = cast(a, dtype)
        self.hidden_fields = cast(b, dtype)
        self.offset = cast(offset, dtype)

    @classmethod
    def from_data(
        cls, key: PRNGKeyArray, data: ArrayLike, n_hidden: int, *, scale: ArrayLike = 0.01
    ) -> Self:
        """Initialise an RBM from data, as a starting point for `train`.

        The weights are small and random, and the visible fields match the means of the data, shrunk
        by a pseudocount of one. The hidden fields cancel the field that those means exert on the
        hidden units, so the hidden means start near zero even if most of the data are -1.

        Args:
            key: A JAX random key.
            data: The training data as ±1 values, with a row for each sample and a column for each
                visible unit.
            n_hidden: The number of hidden units.
            scale: The standard deviation of the weights, which are Gaussian with mean zero.

        Returns:
            The initialised `RBM`.
        """
        check_key(key)
        check_non_negative(scale, "scale")
        spins = as_spins(data, "data", float_dtype(data))
        if spins.ndim != 2 or spins.size == 0:
            raise ValueError(f"data has shape {spins.shape}. Pass a row for each sample.")
        shape = (spins.shape[1], check_count(n_hidden, "n_hidden"))
        job = f"An RBM of {shape[0]:,} × {shape[1]:,} units"
        remedy = f"Lower {option('n_hidden')}."
        check_device_memory(8.0 * shape[0] * shape[1] * spins.dtype.itemsize, job, remedy)
        weights = jnp.asarray(scale, spins.dtype) * jax.random.normal(key, shape, spins.dtype)
        means = spins.sum(axis=0) / (len(spins) + 1)  # A pseudocount of one keeps them inside ±1.
        return cls(weights, jnp.arctanh(means), -matmul(means, weights))

    @property  # type: ignore[misc]
    def fields(self) -> Float[Array, " n"]:  # type: ignore[override]
        """The visible fields followed by the hidden fields, as one vector."""
        return jnp.concatenate([self.visible_fields, self.hidden_fields], axis=-1)

    @property  # type: ignore[misc]
    def units(self) -> Spin:  # type: ignore[override]
        """The type of the units, which is `Spin`: each state is ±1."""
        return Spin()

    @property  # type: ignore[misc]
    def operator(self) -> Layered:  # type: ignore[override]
        """The weights, as a `Layered` operator with two layers."""
        return unchecked(Layered, (self.weights,))

    def features(self, data: ArrayLike) -> Float[Array, "*batch hidden"]:
        """Return the exact means of the hidden units, given the visible states in `data`.

        `data` holds ±1 values, and has shape `(..., visible)`. The result has shape
        `(..., hidden)`.
        """
        visible = as_spins(data, "data", self.weights.dtype)
        if visible.shape[-1:] != self.weights.shape[:1]:
            raise ValueError(
                f"data has shape {visible.shape}. Put the {len(self.weights)} visible units on "
                "the last axis."
            )
        induced = matmul(visible, self.weights)
        return tanh(induced + jnp.broadcast_to(self.hidden_fields, induced.shape))

    def to_dense(self) -> Ising:
        """Return the equivalent `Ising` model, which stores the full square coupling matrix."""
        return Ising.of_arrays(self.as_matrix(), self.fields, self.offset)

    def _size(self, batch_axes: int) -> str:
        return "{:,} visible and {:,} hidden units".format(*self.weights.shape[batch_axes:])

    def with_fields(self, fields: Array) -> Self:
        visible, hidden = jnp.split(fields, [len(self.visible_fields)])
        return with_members(self, visible_fields=visible, hidden_fields=hidden)

    def scaled(self, beta: Array, known: tuple[Array, Hint] | None = None) -> Self:
        names = ("weights", "visible_fields", "hidden_fields", "offset")
        return with_members(self, **{name: beta * getattr(self, name) for name in names})


def _check_shapes(weights: Any, visible: Any, hidden: Any) -> None:
    if weights.ndim != 2 or weights.size == 0:
        raise ValueError(
            f"weights has shape {weights.shape}. Pass a row for each visible unit and a column "
            "for each hidden one, and use jax.vmap for a batch."
        )
    if (visible.shape, hidden.shape) != (weights.shape[:1], weights.shape[1:]):
        raise ValueError(
            f"The fields have shapes {visible.shape} and {hidden.shape}, but weights has shape "
            f"{weights.shape}. Pass one visible field per row of weights, and one hidden field per "
            "column."
        )


def _check_values(weights: Any, visible: Any, hidden: Any, offset: Any) -> None:
    check_finite(weights, "weights")
    check_fields(visible, offset, "visible_fields")
    check_fields(hidden, offset, "hidden_fields")
