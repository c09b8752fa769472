"""The restricted Boltzmann machine."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._support.arrays import as_array, cast, float_dtype, matmul, unchecked
from .._support.checks import as_spins, check_count, check_finite, check_key, check_non_negative
from .._support.memory import check_device_memory
from ..operators import Layered
from ..units import Spin
from ..units._spin import tanh
from .base import AbstractModel, check_fields, system_of
from .ising import Ising


class RBM(AbstractModel):
    """p(v, h) ∝ exp(vᵀWh + aᵀv + bᵀh) for visible and hidden units of ±1.

    Means, samples, clamps and `fields` list the visible units, and then the hidden ones.

    Args:
        weights: W, of shape `(visible, hidden)`. It is also the model's `couplings`.
        visible_fields: a, of shape `(visible,)`; zero by default.
        hidden_fields: b, of shape `(hidden,)`; zero by default.
        offset: A constant log-weight. It is part of log Z.
    """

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
        a, b = (
            np.zeros(matrix.shape[axis : axis + 1]) if x is None else as_array(x, f"{name}_fields")
            for axis, (name, x) in enumerate(
                [("visible", visible_fields), ("hidden", hidden_fields)]
            )
        )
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
        """A start for `train`, from ±1 rows: weights N(0, scale²), and the data's log-odds.

        The hidden fields cancel the induced field of the data's means, so that hidden units start
        unsaturated however sparse the data is.
        """
        check_key(key)
        check_non_negative(scale, "scale")
        spins = as_spins(data, "data", float_dtype(data))
        if spins.ndim != 2 or spins.size == 0:
            raise ValueError(f"data has shape {spins.shape}. Pass a row for each pattern.")
        shape = (spins.shape[1], check_count(n_hidden, "n_hidden"))
        job = f"An RBM of {shape[0]:,} × {shape[1]:,} units"
        check_device_memory(8.0 * shape[0] * shape[1] * spins.dtype.itemsize, job, "Use fewer.")
        weights = jnp.asarray(scale, spins.dtype) * jax.random.normal(key, shape, spins.dtype)
        means = spins.sum(axis=0) / (len(spins) + 1)  # one imaginary row keeps them off ±1
        return cls(weights, jnp.arctanh(means), -matmul(means, weights))

    @property
    def couplings(self) -> Float[Array, "visible hidden"]:
        """The weights."""
        return self.weights

    @property  # type: ignore[misc]
    def fields(self) -> Float[Array, " n"]:  # type: ignore[override]
        """The visible fields, and then the hidden ones."""
        return jnp.concatenate([self.visible_fields, self.hidden_fields], axis=-1)

    @property  # type: ignore[misc]
    def units(self) -> Spin:  # type: ignore[override]
        """Spins."""
        return Spin()

    @property  # type: ignore[misc]
    def operator(self) -> Layered:  # type: ignore[override]
        """The two layers."""
        return unchecked(Layered, (self.weights,))

    def features(self, data: ArrayLike) -> Float[Array, "*batch hidden"]:
        """The exact means of the hidden units, given ±1 visible ones of shape `(..., visible)`."""
        visible = as_spins(data, "data", self.weights.dtype)
        if visible.shape[-1:] != self.weights.shape[:1]:
            raise ValueError(
                f"data has shape {visible.shape}. Put the {len(self.weights)} visible units on "
                "the last axis."
            )
        induced = matmul(visible, self.weights)
        return tanh(induced + jnp.broadcast_to(self.hidden_fields, induced.shape))

    def to_dense(self) -> Ising:
        """The same distribution as an `Ising`, which holds the whole square matrix."""
        return unchecked(Ising, system_of(self).couplings, self.fields, self.offset)

    def _size(self, batch_axes: int) -> str:
        return "{:,} visible and {:,} hidden units".format(*self.weights.shape[batch_axes:])

    def _couplings(self) -> Array:
        return self.weights

    def _with_fields(self, fields: Array) -> Self:
        parts = (fields[: len(self.visible_fields)], fields[len(self.visible_fields) :])
        return eqx.tree_at(lambda model: (model.visible_fields, model.hidden_fields), self, parts)

    def _constrained(self) -> Self:
        return self

    def _check(self, values: bool) -> None:
        _check_shapes(self.weights, self.visible_fields, self.hidden_fields)
        if values:
            _check_values(self.weights, self.visible_fields, self.hidden_fields, self.offset)


def _check_shapes(weights: Any, visible: Any, hidden: Any) -> None:
    if weights.ndim != 2 or weights.size == 0:
        raise ValueError(
            f"weights has shape {weights.shape}. Pass a row for each visible unit and a column "
            "for each hidden one, and use jax.vmap for a batch."
        )
    if (visible.shape, hidden.shape) != (weights.shape[:1], weights.shape[1:]):
        raise ValueError(
            f"The fields have shapes {visible.shape} and {hidden.shape}, but weights has shape "
            f"{weights.shape}. Pass one visible field a row, and one hidden field a column."
        )


def _check_values(weights: Any, visible: Any, hidden: Any, offset: Any) -> None:
    check_finite(weights, "weights")
    check_fields(visible, offset, "visible_fields")
    check_fields(hidden, offset, "hidden_fields")
