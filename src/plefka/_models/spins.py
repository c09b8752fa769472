"""What all families of ±1 units share."""

import abc
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from jaxtyping import Array, ArrayLike, Float

from .._arrays import concrete, epsilon
from .._checks import check_scalar
from .base import AbstractModel


class AbstractSpinModel(AbstractModel):
    """p(s) ∝ exp(½ sᵀWs + hᵀs + offset) for s = ±1, however W is stored.

    An arc is a pair of spins in one direction, from its source to its target. An array over the
    arcs has a layout of the family's choosing, and may hold pairs whose coupling is zero.
    """

    _entries_a_pair: ClassVar[int] = 1  # in `couplings`

    def entropy(self, means: ArrayLike) -> Float[Array, ""]:
        """The entropy of independent spins with these `(n,)` means, in nats."""
        m = jnp.asarray(means, self.fields.dtype)
        up, down = (1 + m) / 2, (1 - m) / 2
        return -jnp.sum(xlogy(up, up) + xlogy(down, down))

    def log_weight(self, states: ArrayLike) -> Float[Array, "*batch"]:
        """½ sᵀWs + hᵀs + offset for ±1 states of shape `(..., n)`.

        An infinite field adds nothing to a state that obeys it, and -inf to one that does not.
        """
        spins = jnp.asarray(states, self.fields.dtype)
        if spins.shape[-1:] != self.fields.shape:
            raise ValueError(
                f"states has shape {spins.shape}, but the model has {self.fields.size} spins. "
                "Put the spins on the last axis."
            )
        columns, fields = spins.reshape(-1, self.fields.size).T, self.fields[:, None]
        pinned = jnp.isinf(fields)
        total = jnp.sum(columns * (self.apply(columns) / 2 + jnp.where(pinned, 0, fields)), axis=0)
        forbidden = jnp.any(pinned & (columns * jnp.sign(fields) < 0), axis=0)
        return jnp.where(forbidden, -jnp.inf, total + self.offset).reshape(spins.shape[:-1])

    @abc.abstractmethod
    def _arcs(self) -> Array:
        """The coupling of each arc."""

    @abc.abstractmethod
    def _at_sources(self, x: Array) -> Array:
        """For each arc, its source's entry of x."""

    @abc.abstractmethod
    def _into_targets(self, arcs: Array) -> Array:
        """For each spin, the sum over the arcs that end there."""

    @abc.abstractmethod
    def _reversed(self, arcs: Array) -> Array:
        """For each arc, the entry of the opposite one."""

    @abc.abstractmethod
    def _like_couplings(self, arcs: Array) -> Array:
        """In the shape of `couplings`: for each pair (i, j), the entry of the arc from j to i."""

    @abc.abstractmethod
    def _matrix(self, arcs: Array) -> Array:
        """The arcs as a matrix, with a row for each target."""

    @abc.abstractmethod
    def _edge_list(self) -> tuple[np.ndarray, np.ndarray]:
        """On the host: each coupled pair once as a row, and its coupling."""

    def _raised(self, power: int) -> Self:
        return self._with_couplings(self.couplings if power == 1 else self.couplings**power)

    def _without(self, units: Array) -> Self:
        cut = self._at_sources(units)
        cut = self._like_couplings(cut | self._reversed(cut))
        return self._with_couplings(jnp.where(cut, 0, self.couplings))

    def _activation(self, local: Array) -> Array:
        return tanh(local)

    def _local_fields(self, means: Array) -> Array:
        edge = 1 - epsilon(means.dtype)
        return jnp.arctanh(jnp.clip(means, -edge, edge))

    def _deviation(self, local: Array) -> Array:
        return _sech(local)

    def _local_entropy(self, local: Array) -> Array:
        # Only values and first derivatives at a fixed `local` are taken, so |·| does no harm.
        size = jnp.abs(local)
        odds = jnp.exp(-2 * size)
        return jnp.log1p(odds) + 2 * size * odds / (1 + odds)


def check_fields(fields: Any, offset: Any) -> None:
    """Refuse concrete NaN fields, and an offset that is not one finite number."""
    check_scalar(offset, "offset", "finite", np.isfinite)
    vector = concrete(fields)
    if vector is not None and np.isnan(vector).any():
        raise ValueError(
            f"fields[{np.argmax(np.isnan(vector))}] is NaN. Use 0 for no field, "
            "or ±inf to clamp a spin."
        )


@jax.custom_jvp
def log_2cosh(x: Array) -> Array:
    """log(2 cosh x), which does not overflow."""
    return jnp.abs(x) + jnp.log(1 + jnp.exp(-2 * jnp.abs(x)))


# tanh rounds to ±1 from about 8 in float32, where its usual derivative 1 - tanh² is exactly zero.
@jax.custom_jvp
def tanh(x: Array) -> Array:
    return jnp.tanh(x)


@jax.custom_jvp
def _sech(x: Array) -> Array:
    decay = jnp.exp(-jnp.abs(x))
    return 2 * decay / (1 + decay**2)


log_2cosh.defjvps(lambda dx, _, x: tanh(x) * dx)
tanh.defjvps(lambda dx, _, x: _sech(x) ** 2 * dx)
_sech.defjvps(lambda dx, _, x: -_sech(x) * tanh(x) * dx)
