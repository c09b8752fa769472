"""Units whose states are unit vectors.

Let t = |field|², r = √t and ν = d/2 - 1. The partition function of one unit is
g_ν(t) = Γ(ν + 1) (2/r)^ν I_ν(r), where I_ν is a modified Bessel function. All its derivatives
follow from the ratio ρ_ν = I_ν₊₁/(r I_ν), and are smooth at zero field.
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

# The number of terms of Perron's continued fraction, which converges most slowly near r = 15.
_TERMS = 56


class Sphere(AbstractUnits):
    """Units that are vectors of length 1 in `d` dimensions, as in the XY and Heisenberg models.

    Fields and means have shape `(n, d)`. Before any field or coupling acts, all directions have the
    same weight. This base measure has total mass 1.

    Args:
        d: The number of dimensions, at least 2. Use 2 for the XY model, and 3 for the Heisenberg
            model.
    """

    d: int = eqx.field(static=True)

    def __init__(self, d: int) -> None:
        self.d = check_count(d, "d", minimum=2)

    def log_partition(self, field: Array, beta: Array) -> Array:
        """Return the logarithm of the average of exp(`field`·s) over the sphere.

        For d = 2 this is log I₀(|field|). It does not depend on `beta`.
        """
        return _log_partition(self.d / 2 - 1, jnp.sum(field**2, axis=-1))

    def log_weight(self, state: Array, beta: Array) -> Array:
        """Return zero if `state` has length 1 to within 1e-4, and -inf otherwise.

        The result does not depend on `beta`.
        """
        square = jnp.sum(state**2, axis=-1)
        return jnp.where(jnp.abs(square - 1) <= 2e-4, jnp.zeros_like(square), -jnp.inf)

    def sample(self, key: PRNGKeyArray, field: Array, beta: Array) -> Array:
        """Use `key` to draw a state from the von Mises-Fisher distribution in this `field`.

        This uses the rejection method of Wood (1994), and does not depend on `beta`.
        """
        r, k, dtype = jnp.linalg.norm(field), self.d - 1, field.dtype
        b = k / (2 * r + jnp.sqrt(4 * r**2 + k**2))

        def propose(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            key, direction_key, test_key = jax.random.split(carry[0], 3)
            uniform = jax.random.normal(direction_key, (self.d,), dtype)
            z = (1 + uniform[0] / jnp.linalg.norm(uniform)) / 2  # Beta(k/2, k/2)
            below = 1 - (1 - b) * z
            drop = 2 * b * z / below  # This is 1 - cos θ, which stays accurate in a strong field.
            chance = r * (2 * b / (1 + b) - drop) + k * jnp.log((1 + b) / (2 * below))
            rejected = chance < jnp.log(jax.random.uniform(test_key, (), dtype))
            aside = jnp.sqrt(jnp.maximum(drop * (2 - drop), 0)) / jnp.linalg.norm(uniform[1:])
            return key, jnp.r_[1 - drop, aside * uniform[1:]], rejected

        start: tuple[Array, ...] = (key, field, r >= 0)
        state = jax.lax.while_loop(lambda carry: carry[2], propose, start)[1]
        # The state was drawn around the first axis. Reflect it so that it lies around the field.
        sign = jnp.where(field[0] < 0, -1, 1).astype(dtype)
        mirror = (field / jnp.where(r > 0, r, 1)).at[0].add(sign)
        return sign * (2 * inner(mirror, state) / inner(mirror, mirror) * mirror - state)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise an error unless the fields have shape `(n, d)`."""
        check_unit_shape(self, shape, (self.d,))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_partition(order: float, t: Array) -> Array:
    r = jnp.sqrt(t)
    lowest = (
        jnp.log(jax.scipy.special.i0e(r)) + r if order % 1 == 0 else log_2cosh(r) - log_2cosh(0 * r)
    )

    def lower(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        twice = 2 * (order - k.astype(t.dtype))
        ratio = 1 / (twice + t * carry[0])  # The recurrence from ρ_ν down to ρ_ν₋₁ is stable.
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
