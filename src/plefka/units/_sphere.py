"""Unit vectors.

With t = |field|² and ν = d/2 - 1, a unit's partition function is g_ν(t) = Γ(ν + 1) (2/r)^ν I_ν(r)
at r = √t. All its derivatives follow from ρ_ν = I_ν₊₁/(r I_ν), and are smooth at a zero field.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from .._support.arrays import inner
from .._support.checks import check_count
from ._base import AbstractUnits, check_unit_shape
from ._spin import log_2cosh

_TERMS = 56  # of Perron's continued fraction, which is slowest near r = 15


class Sphere(AbstractUnits):
    """A unit vector in `d` dimensions, under the uniform measure of mass 1. Fields are `(n, d)`.

    d = 2 is the XY model, and d = 3 Heisenberg's.
    """

    d: int = eqx.field(static=True)

    def __init__(self, d: int) -> None:
        self.d = check_count(d, "d", minimum=2)

    def log_partition(self, field: Array, beta: Array) -> Array:
        """Return log ⟨exp(field·s)⟩ over the sphere, which is log I₀(|field|) for d = 2."""
        return _log_partition(self.d / 2 - 1, jnp.sum(field**2, axis=-1))

    def log_weight(self, state: Array, beta: Array) -> Array:
        """Return zero on the sphere, to within 1e-4, and -inf off it."""
        square = jnp.sum(state**2, axis=-1)
        return jnp.where(jnp.abs(square - 1) <= 2e-4, jnp.zeros_like(square), -jnp.inf)

    def sample(self, key: PRNGKeyArray, field: Array, beta: Array) -> Array:
        """Draw from the von Mises-Fisher distribution, by Wood's rejection method (1994)."""
        r, k, dtype = jnp.linalg.norm(field), self.d - 1, field.dtype
        b = k / (2 * r + jnp.sqrt(4 * r**2 + k**2))

        def propose(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            key, direction_key, test_key = jax.random.split(carry[0], 3)
            uniform = jax.random.normal(direction_key, (self.d,), dtype)
            z = (1 + uniform[0] / jnp.linalg.norm(uniform)) / 2  # Beta(k/2, k/2)
            below = 1 - (1 - b) * z
            drop = 2 * b * z / below  # 1 - cos, which keeps its digits in a strong field
            chance = r * (2 * b / (1 + b) - drop) + k * jnp.log((1 + b) / (2 * below))
            rejected = chance < jnp.log(jax.random.uniform(test_key, (), dtype))
            aside = jnp.sqrt(jnp.maximum(drop * (2 - drop), 0)) / jnp.linalg.norm(uniform[1:])
            return key, jnp.r_[1 - drop, aside * uniform[1:]], rejected

        start: tuple[Array, ...] = (key, field, r >= 0)
        state = jax.lax.while_loop(lambda carry: carry[2], propose, start)[1]
        # A reflection takes the first axis to the field's, or to its opposite.
        sign = jnp.where(field[0] < 0, -1, 1).astype(dtype)
        mirror = (field / jnp.where(r > 0, r, 1)).at[0].add(sign)
        return sign * (2 * inner(mirror, state) / inner(mirror, mirror) * mirror - state)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse fields that are not a vector of length d for each unit."""
        check_unit_shape(self, shape, (self.d,))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_partition(order: float, t: Array) -> Array:
    r = jnp.sqrt(t)
    lowest = (
        jnp.log(jax.scipy.special.i0e(r)) + r if order % 1 == 0 else log_2cosh(r) - log_2cosh(0 * r)
    )

    def lower(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        twice = 2 * (order - k.astype(t.dtype))
        ratio = 1 / (twice + t * carry[0])  # ρ_ν₋₁, from ρ_ν; in this direction it is stable
        return ratio, carry[1] + jnp.log(twice * ratio)

    return jax.lax.fori_loop(0, int(order + 0.5), lower, (_ratio(order, t), lowest))[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@functools.partial(jax.jit, static_argnums=0)
def _ratio(order: float, t: Array) -> Array:
    r, twice = jnp.sqrt(t), 2 * order + 2

    def outward(done: Array, tail: Array) -> Array:
        k = _TERMS - done.astype(t.dtype)
        return (twice + 2 * k - 1) * r / (twice + k + 2 * r - tail)

    return 1 / (twice + r - jax.lax.fori_loop(0, _TERMS, outward, jnp.zeros_like(t)))


_log_partition.defjvp(
    lambda order, t, dt: (_log_partition(order, *t), _ratio(order, *t) / 2 * dt[0])
)


@_ratio.defjvp
def _ratio_jvp(order: float, t: tuple[Array], dt: tuple[Array]) -> tuple[Array, Array]:
    ratio = _ratio(order, *t)
    return ratio, ratio * (_ratio(order + 1, *t) - ratio) / 2 * dt[0]
