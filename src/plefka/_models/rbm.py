"""The restricted Boltzmann machine."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from .._support.arrays import as_array, cast, float_dtype, matmul, unchecked
from .._support.checks import as_spins, check_count, check_key, check_non_negative
from .._support.memory import check_device_memory
from .base import check_fields, check_finite
from .binary import tanh
from .ising import Ising
from .spins import AbstractSpinModel


class RBM(AbstractSpinModel):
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

        The hidden fields cancel the pull of the data's means, so that hidden units start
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

    @property  # type: ignore[misc]
    def couplings(self) -> Float[Array, "visible hidden"]:  # type: ignore[override]
        """The weights."""
        return self.weights

    @property  # type: ignore[misc]
    def fields(self) -> Float[Array, " n"]:  # type: ignore[override]
        """The visible fields, and then the hidden ones."""
        return jnp.concatenate([self.visible_fields, self.hidden_fields], axis=-1)

    def features(self, data: ArrayLike) -> Float[Array, "*batch hidden"]:
        """The exact means of the hidden units, given ±1 visible ones of shape `(..., visible)`."""
        visible = as_spins(data, "data", self.weights.dtype)
        if visible.shape[-1:] != self.weights.shape[:1]:
            raise ValueError(
                f"data has shape {visible.shape}. Put the {len(self.weights)} visible units on "
                "the last axis."
            )
        pull = matmul(visible, self.weights)
        return tanh(pull + jnp.broadcast_to(self.hidden_fields, pull.shape))

    def to_dense(self) -> Ising:
        """The same distribution as an `Ising`, which holds the whole square matrix."""
        return unchecked(Ising, self._matrix(self._arcs()), self.fields, self.offset)

    def _size(self, batch_axes: int) -> str:
        return "{:,} visible and {:,} hidden units".format(*self.weights.shape[batch_axes:])

    def _layers(self, x: Array) -> tuple[Array, Array]:
        return x[: len(self.weights)], x[len(self.weights) :]

    def _product(self, x: Array) -> Array:
        visible, hidden = self._layers(x.reshape(len(x), -1))
        pulls = [matmul(self.weights, hidden), matmul(self.weights.T, visible)]
        return jnp.concatenate(pulls).reshape(x.shape)

    def _coupled_weight(self, x: Array) -> Array:
        visible, hidden = self._layers(x)
        return jnp.sum(visible * matmul(self.weights, hidden), axis=0)

    def _ordered(self, sign: Array) -> Array:
        visible = jnp.broadcast_to(sign, self.visible_fields.shape)
        return jnp.concatenate([4 * visible, matmul(visible, self.weights) + self.hidden_fields])

    def _triangles(self, v: Array) -> Array:
        return jnp.zeros_like(self.offset)

    def _row_product(self, unit: Array, x: Array) -> Array:
        (visible, hidden), place = self._layers(x), unit - len(self.weights)
        row = self.weights.at[unit].get(mode="clip")
        column = self.weights.at[:, place].get(mode="clip", wrap_negative_indices=False)
        return jnp.where(place < 0, matmul(row, hidden), matmul(column, visible))

    # The arcs are (2, visible, hidden): first those that end in a visible unit.
    def _arcs(self) -> Array:
        return jnp.broadcast_to(self.weights, (2, *self.weights.shape))

    def _at_sources(self, x: Array) -> Array:
        visible, hidden = self._layers(x)
        return jnp.stack(jnp.broadcast_arrays(hidden[None], visible[:, None]))

    def _into_targets(self, arcs: Array) -> Array:
        return jnp.concatenate([arcs[0].sum(axis=1), arcs[1].sum(axis=0)])

    def _reversed(self, arcs: Array) -> Array:
        return arcs[::-1]

    def _like_couplings(self, arcs: Array) -> Array:
        return arcs[0]

    def _matrix(self, arcs: Array) -> Array:
        visible, hidden = self.weights.shape
        top, bottom = jnp.pad(arcs[0], [(0, 0), (visible, 0)]), arcs[1].T
        return jnp.concatenate([top, jnp.pad(bottom, [(0, 0), (0, hidden)])])

    def _edge_list(self) -> tuple[np.ndarray, np.ndarray]:
        weights = np.asarray(self.weights)
        return np.argwhere(weights) + np.array([0, len(weights)]), weights[weights != 0]

    def _with_couplings(self, couplings: Array) -> Self:
        return eqx.tree_at(lambda model: model.weights, self, couplings)

    def _with_fields(self, fields: Array) -> Self:
        return unchecked(type(self), self.weights, *self._layers(fields), self.offset)

    def _valid_units(self) -> Bool[Array, " n"]:
        return jnp.isfinite(self._row_sums()) & self._has_sound_fields()

    def _check(self, *, values: bool = True) -> None:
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
