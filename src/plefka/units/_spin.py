"""Ising spins, whose states are ±1."""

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
from ._base import AbstractUnits, Hint, Update, check_unit_shape
from ._clamp import Clamp


class Spin(AbstractUnits):
    """Ising spins, whose states are s = ±1. An infinite field clamps a spin to the field's sign."""

    means_rule: ClassVar[str] = "means between -1 and 1"

    def log_partition(self, field: Array, beta: Array) -> Array:
        """Return log 2 cosh(`field`). It does not depend on `beta`."""
        return log_2cosh(field)

    def log_weight(self, state: Array, beta: Array) -> Array:
        """Return zero for any `state` and any `beta`: the base measure is uniform."""
        return abs(0 * state)

    @property
    def states(self) -> np.ndarray:
        """The states -1 and +1."""
        return np.array([-1.0, 1.0])

    def from_noise(self, fields: Array, noise: Array, indices: Any, beta: Array) -> Array:
        """Sample spins: return +1 where tanh(field) exceeds the noise, and -1 elsewhere.

        Args:
            fields: The local fields divided by T, with a row per unit and a column per chain.
            noise: Random numbers that are uniform on (-1, 1), in the shape of `fields`.
            indices: The index of the unit in each row.
            beta: The inverse temperature 1/T, which spins do not need.
        """
        return spins_from_noise(jnp.tanh(fields), noise)

    def log_partitions_at(self, fields: Array, beta: Array) -> Array:
        """Return log 2 cosh(fields)."""
        return log_2cosh(fields)

    def means_at(self, fields: Array, beta: Array) -> Array:
        """Return tanh(fields)."""
        return tanh(fields)

    def deviations_at(self, fields: Array, beta: Array) -> Array:
        """Return 1/cosh(fields), which stays accurate even where the mean rounds to ±1."""
        return _sech(fields)

    def entropies_at(self, fields: Array, beta: Array, clamp: Clamp) -> Array:
        """Return each spin's entropy, which is zero if it is clamped."""
        # The kink of |·| is harmless, because callers take only values, and first derivatives at
        # fixed fields.
        size = jnp.abs(fields)
        odds = jnp.exp(-2 * size)
        return clamp.free(jnp.log(1 + odds) + 2 * size * odds / (1 + odds))

    def fields_for(self, means: Array, beta: Array, hint: Hint) -> Array:
        """Return arctanh(means), kept finite."""
        edge = 1 - epsilon(means.dtype)
        m = jnp.clip(means, -edge, edge)
        # jnp.arctanh would take three times as long to compile.
        return jnp.log((1 + m) / (1 - m)) / 2

    def entropy_of(self, means: Array, beta: Array, hint: Hint) -> Float[Array, ""]:
        """Return -Σ p log p, with p = (1 ± m)/2."""
        up, down = (jnp.where(hint.mask(means), 1, (1 + x) / 2) for x in (means, -means))
        return -jnp.sum(xlogy(up, up) + xlogy(down, down))

    def variances_of(self, means: Array, beta: Array, hint: Hint) -> Array:
        """Return 1 - m²."""
        return 1 - means**2

    def cumulants_of(self, means: Array, beta: Array, hint: Hint, order: int) -> list[Array]:
        """Return v = 1 - m², and then the polynomials in m that equal κ₃/v to κ_order/v."""
        ratios = (np.array(cumulant_ratio(k)[::-1], means.dtype) for k in range(3, order + 1))
        horner = (functools.reduce(lambda total, c: total * means + c, x) for x in ratios)
        return [1 - means**2, *horner]

    def are_means(self, means: Any, beta: Array) -> Any:
        """Return whether each mean lies between -1 and 1."""
        return abs(means) <= 1

    def saturated(self, means: Array, hint: Hint) -> Clamp:
        """Return a clamp of the spins whose means are ±1."""
        mask = jnp.abs(means) >= 1
        return Clamp(mask, jnp.where(mask, jnp.sign(means), 0))

    def scale_of(self, means: Array) -> int:
        """Return 1, the largest possible mean."""
        return 1

    def base_log_weights(self, columns: Array, beta: Array) -> Array:
        """Return zeros, because the base measure is uniform."""
        return jnp.zeros_like(columns)

    def as_columns(self, states: Any, like: Array, name: str) -> Array:
        """Check that the states are ±1, and return them as columns."""
        return jax.lax.collapse(jnp.atleast_2d(as_spins(states, name, like.dtype)), 0, -1).T

    def as_clamp(self, mask: Any, values: Any, fields: Array) -> Clamp:
        """Return a `Clamp`, after checking that the values are ±1 and obey any infinite field."""
        _check_clamp(concrete(mask), concrete(values), concrete(fields))
        return Clamp(jnp.asarray(mask), jnp.where(mask, jnp.asarray(values, fields.dtype), 0))

    def allows(self, clamp: Clamp) -> Bool[Array, " n"]:
        """Return whether each spin is free, or clamped to ±1."""
        return (jnp.abs(clamp.values) == 1) | ~clamp.mask

    def clamp_from_fields(self, fields: Array) -> Clamp:
        """Return a clamp of each spin whose field is infinite, to the sign of that field."""
        mask = jnp.isinf(fields)
        return Clamp(mask, jnp.where(mask, jnp.sign(fields), 0))

    def greedy_update(self, like: Any, beta: Array, present: Array, margin: Array) -> Update:
        """Return the update that gives +1 in a positive field, and -1 otherwise."""

        def update(fields: Array, indices: Array) -> Array:
            # Subtracting the margin makes a field that is only rounding error count as zero.
            lowered = fields - margin[indices, None]
            return jnp.where(lowered == 0, -1, jnp.sign(lowered))

        return update

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise an error unless the fields have shape `(n,)`."""
        check_unit_shape(self, shape)

    def check_fields(self, fields: Array) -> None:
        """Accept any fields, because an infinite field clamps its spin."""

    def are_valid(self, fields: Array) -> Bool[Array, " n"]:
        """Return for each spin whether its field is not NaN. The field may be infinite."""
        return ~jnp.isnan(fields)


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
            f"Spin {at[0]} is clamped to {values[at]:g}, but its field is {fields[at]}. "
            "Remove the clamp or make the field finite."
        )


def spins_from_noise(means: Array, noise: Array) -> Array:
    """Sample ±1 spins with these means, from noise that is uniform on (-1, 1). NaN propagates."""
    return jnp.where(means > noise, 1, jnp.where(means <= noise, -1, means))


@functools.cache
def cumulant_ratio(k: int) -> np.ndarray:
    """Return κₖ/v, a spin's k-th cumulant over its variance, as a polynomial in its mean m.

    The result lists the coefficients of 1, m, m², …, for k ≥ 2. It follows from κₖ₊₁ = v dκₖ/dm.
    """
    if k == 2:
        return np.array([1], object)
    return polynomial.polyder(polynomial.polymul(cumulant_ratio(k - 1), VARIANCE))


VARIANCE = np.array([1, 0, -1], object)


@jax.custom_jvp
def log_2cosh(x: Array) -> Array:
    """Return log(2 cosh x), without overflow."""
    return jnp.abs(x) + jnp.log(1 + jnp.exp(-2 * jnp.abs(x)))


@jax.custom_jvp
def tanh(x: Array) -> Array:
    """Return tanh(x), with a derivative that stays accurate for large x.

    In float32, tanh(x) rounds to ±1 above about |x| = 8, so the usual derivative 1 - tanh² would be
    exactly zero there.
    """
    return jnp.tanh(x)


@jax.custom_jvp
def _sech(x: Array) -> Array:
    decay = jnp.exp(-jnp.abs(x))
    return 2 * decay / (1 + decay**2)


log_2cosh.defjvps(lambda dx, _, x: tanh(x) * dx)
tanh.defjvps(lambda dx, _, x: _sech(x) ** 2 * dx)
_sech.defjvps(lambda dx, _, x: -_sech(x) * tanh(x) * dx)
