"""Spins of ±1."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from jaxtyping import Array, Bool, Float
from numpy.polynomial import polynomial

from .._support.arrays import concrete, epsilon, first_index
from .._support.checks import as_spins
from .._support.noise import Seed, unit_noise
from ._base import AbstractUnits
from ._clamp import Clamp
from ._law import Law
from ._states import Update


class Spin(AbstractUnits):
    """s = ±1. An infinite field clamps its spin."""

    def log_partition(self, field: Array, beta: Array) -> Array:
        """log 2 cosh(field)."""
        return log_2cosh(field)

    def log_weight(self, state: Array, beta: Array) -> Array:
        """Zero for both states."""
        return jnp.zeros_like(state)

    @property
    def states(self) -> np.ndarray:
        """-1 and +1."""
        return np.array([-1.0, 1.0])

    def _law(self, shape: tuple[int, ...], beta: Any) -> Law:
        return _SpinLaw(self, shape, beta)

    def _check(self, shape: tuple[int, ...]) -> None:
        self._check_shape(shape)


class _SpinLaw(Law):
    is_spin: ClassVar[bool] = True
    means_rule: ClassVar[str] = "means between -1 and 1"

    def log_partition(self, local: Array) -> Array:
        return log_2cosh(local)

    def log_weights(self, columns: Array) -> Array:
        return jnp.zeros_like(columns)

    def means(self, local: Array) -> Array:
        return tanh(local)

    def local_entropy(self, local: Array, clamp: Clamp) -> Array:
        # Only values and first derivatives at a fixed `local` are taken, so |·| does no harm.
        size = jnp.abs(local)
        odds = jnp.exp(-2 * size)
        return clamp.free(jnp.log(1 + odds) + 2 * size * odds / (1 + odds))

    def deviation(self, local: Array) -> Array:
        return _sech(local)

    def fields_of(self, means: Array) -> Array:
        edge = 1 - epsilon(means.dtype)
        m = jnp.clip(means, -edge, edge)
        return jnp.log((1 + m) / (1 - m)) / 2  # arctanh takes three times as long to compile

    def entropy(self, means: Array) -> Float[Array, ""]:
        up, down = (jnp.where(self._is_held(means), 1, (1 + x) / 2) for x in (means, -means))
        return -jnp.sum(xlogy(up, up) + xlogy(down, down))

    def variances(self, means: Array) -> Array:
        return 1 - means**2

    def cumulants(self, means: Array, order: int) -> list[Array]:
        ratios = (np.array(cumulant_ratio(k)[::-1], means.dtype) for k in range(3, order + 1))
        horner = (functools.reduce(lambda total, c: total * means + c, x) for x in ratios)
        return [1 - means**2, *horner]

    def are_means(self, means: Any) -> Any:
        return abs(means) <= 1

    def saturated(self, means: Array) -> Clamp:
        mask = jnp.abs(means) >= 1
        return Clamp(mask, jnp.where(mask, jnp.sign(means), 0))

    def magnitude(self, means: Array) -> int:
        return 1

    def valid_units(self, fields: Array) -> Bool[Array, " n"]:
        return ~jnp.isnan(fields)

    def as_columns(self, states: Any, name: str) -> Array:
        spins = as_spins(states, name, self.beta.dtype)
        return jax.lax.collapse(jnp.atleast_2d(spins), 0, -1).T

    def clamp(self, mask: Any, values: Any, fields: Any) -> Clamp:
        _check_clamp(concrete(mask), concrete(values), concrete(fields))
        return Clamp(jnp.asarray(mask), jnp.where(mask, jnp.asarray(values, fields.dtype), 0))

    def allows(self, clamp: Clamp) -> Bool[Array, " n"]:
        return (jnp.abs(clamp.values) == 1) | ~clamp.mask

    def pinned(self, fields: Array) -> Clamp:
        mask = jnp.isinf(fields)
        return Clamp(mask, jnp.where(mask, jnp.sign(fields), 0))

    def held_fields(self, values: Array) -> Array:
        return jnp.copysign(jnp.inf, values).astype(values.dtype)

    def averager(self) -> Update:
        return lambda local, _: jnp.tanh(local)

    def drawer(self, seed: Seed) -> Update:
        return lambda local, units: heat_bath(jnp.tanh(local), units, seed)

    def descender(self, present: Array, margin: Array) -> Update:
        # A field that is zero but for rounding counts as zero, or ties could flip for ever.
        def update(local: Array, units: Array) -> Array:
            lowered = local - margin[units, None]
            return jnp.where(lowered == 0, -1, jnp.sign(lowered))

        return update


def _check_clamp(mask: Any, values: Any, fields: Any) -> None:
    if mask is None or values is None:
        return
    values = np.broadcast_to(values, mask.shape).astype(float)
    if at := first_index(mask & (np.abs(values) != 1)):
        raise ValueError(
            f"Spin {at[0]} is clamped to {values[at]:g}, but a spin is +1 or -1. "
            "Convert 0/1 values x with 2 * x - 1."
        )
    against = fields is not None and np.isinf(fields) & (np.sign(fields) != values)
    if at := first_index(mask & against):
        raise ValueError(
            f"Spin {at[0]} is clamped to {values[at]:g} against its field of {fields[at]}. "
            "Remove the clamp or make the field finite."
        )


def heat_bath(means: Array, units: Any, seed: Seed) -> Array:
    """±1 with these means, which have a row for each of `units`. NaN stays NaN."""
    noise = unit_noise(seed, units, means.shape[1], means.dtype)
    return jnp.where(means > noise, 1, jnp.where(means <= noise, -1, means))


@functools.cache
def cumulant_ratio(k: int) -> np.ndarray:
    """κₖ/v for k ≥ 2, as the integer coefficients of 1, m, m², …; from κₖ₊₁ = v dκₖ/dm."""
    if k == 2:
        return np.array([1], object)
    return polynomial.polyder(polynomial.polymul(cumulant_ratio(k - 1), VARIANCE))


VARIANCE = np.array([1, 0, -1], object)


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
