"""What all families of ±1 units share."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from jaxtyping import Array, ArrayLike, Bool, Float

from .._support.arrays import concrete, epsilon
from .._support.checks import as_spins
from .base import AbstractModel
from .clamp import Clamp


class AbstractBinaryModel(AbstractModel):
    """A model of ±1 spins, whose means and fields have the shape `(n,)`."""

    _entries_a_pair: ClassVar[int] = 1  # in `couplings`
    _means_rule: ClassVar[str] = "means between -1 and 1"

    def entropy(self, means: ArrayLike) -> Float[Array, ""]:
        """The entropy of independent spins with these `(n,)` means, in nats."""
        m = jnp.asarray(means, self.fields.dtype)
        up, down = (1 + m) / 2, (1 - m) / 2
        return -jnp.sum(xlogy(up, up) + xlogy(down, down))

    def _activation(self, local: Array) -> Array:
        return tanh(local)

    def _local_fields(self, means: Array) -> Array:
        edge = 1 - epsilon(means.dtype)
        m = jnp.clip(means, -edge, edge)
        return jnp.log((1 + m) / (1 - m)) / 2  # arctanh takes three times as long to compile

    def _held_fields(self, values: Array) -> Array:
        return jnp.copysign(jnp.inf, values).astype(values.dtype)

    def _deviation(self, local: Array) -> Array:
        return _sech(local)

    def _local_entropy(self, local: Array) -> Array:
        # Only values and first derivatives at a fixed `local` are taken, so |·| does no harm.
        size = jnp.abs(local)
        odds = jnp.exp(-2 * size)
        return jnp.log(1 + odds) + 2 * size * odds / (1 + odds)

    def _are_means(self, means: Any) -> Any:
        return abs(means) <= 1

    def _as_columns(self, states: Any) -> Array:
        return jnp.asarray(states, self.fields.dtype).reshape(-1, self.fields.size).T

    def _as_states(self, value: Any, name: str) -> Array:
        return as_spins(value, name, self.fields.dtype)

    def _rounded(self, means: Array) -> Array:
        return jnp.where(means > 0, jnp.ones_like(means), -1)

    def _uniform_field(self) -> Array:
        return jnp.ones_like(self.fields)

    def _clamp(self, mask: Any, values: Any) -> Clamp:
        _check_clamp(concrete(mask), concrete(values), concrete(self.fields))
        return Clamp(jnp.asarray(mask), jnp.where(mask, jnp.asarray(values, self.fields.dtype), 0))

    def _pinned(self) -> Clamp:
        mask = jnp.isinf(self.fields)
        return Clamp(mask, jnp.where(mask, jnp.sign(self.fields), 0))

    def _saturated(self, means: Array) -> Clamp:
        mask = jnp.abs(means) >= 1
        return Clamp(mask, jnp.where(mask, jnp.sign(means), 0))

    def _allows(self, clamp: Clamp) -> Bool[Array, " n"]:
        return (jnp.abs(clamp.values) == 1) | ~clamp.mask


def _check_clamp(mask: Any, values: Any, fields: Any) -> None:
    if mask is None or values is None:
        return
    values = np.broadcast_to(values, mask.shape).astype(float)
    for i in np.flatnonzero(mask & (np.abs(values) != 1))[:1]:
        raise ValueError(
            f"Spin {i} is clamped to {values[i]:g}, but a spin is +1 or -1. "
            "Convert 0/1 values x with 2 * x - 1."
        )
    if fields is not None:
        for i in np.flatnonzero(mask & np.isinf(fields) & (np.sign(fields) != values))[:1]:
            raise ValueError(
                f"Spin {i} is clamped to {values[i]:g} against its field of {fields[i]}. "
                "Remove the clamp or make the field finite."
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
