"""Mean-field fits of a kinetic Ising model.

Let C be the equal-time covariance, D the covariance at a delay of one step, and B = DC⁻¹. Row i of
the couplings is Bᵢ divided by the gain of spin i. The methods differ in how they approximate the
gain.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._support.arrays import epsilon, matmul
from ..._support.averages import smoothed
from ..._support.linalg import inverse_spd
from ..data.transitions import TransitionMoments
from .estimate import Estimate

_WIDEST = 16.0  # The Gaussian averages are accurate up to this variance of the local field.


def independent(moments: TransitionMoments) -> Estimate:
    """Fit the fields of a model with no couplings."""
    return Estimate(jnp.zeros_like(moments.delayed), jnp.arctanh(moments.after))


def nmf(moments: TransitionMoments) -> Estimate:
    """Fit by naive mean field, in which the gain is the variance of the spin."""
    couplings = _slopes(moments) / (1 - moments.after**2)[:, None]
    return Estimate(couplings, jnp.arctanh(moments.after) - matmul(couplings, moments.before))


def tap(moments: TransitionMoments) -> Estimate:
    """Fit by TAP, in which the gain is the variance times 1 - F (Roudi and Hertz, 2011).

    The data determines F(1 - F)². If that value exceeds 4/27 there is no solution, and F is set to
    1/3, which comes closest.
    """
    naive, v = nmf(moments).couplings, 1 - moments.before**2
    known = 27 / 4 * (1 - moments.after**2) * matmul(naive**2, v)
    safe = jnp.where((known > 0) & (known < 1), known, 0.5)
    loss = 4 / 3 * jnp.sin(jnp.arcsin(jnp.sqrt(safe)) / 3) ** 2
    couplings = naive / (1 - jnp.select([known >= 1, known > 0], [1 / 3, loss]))[:, None]
    rootless = jnp.sum(known > 1)
    local = jnp.arctanh(moments.after) + moments.after * matmul(couplings**2, v)
    return Estimate(couplings, local - matmul(couplings, moments.before), rootless=rootless)


def gaussian(moments: TransitionMoments) -> Estimate:
    """Fit with the gain ⟨1 - tanh²⟩, averaged over a Gaussian local field.

    This follows Mézard and Sakellariou (2011). The data determines the variance of the field times
    the squared gain. That product rises to a limit as the variance grows. Beyond the limit there is
    no solution, and the variance is set to `_WIDEST`.
    """
    slopes = _slopes(moments)
    known = jnp.stack([moments.after, jnp.sum(slopes * moments.delayed, axis=1)], axis=1)
    frozen = jax.lax.stop_gradient(known)

    def implied(field: Array) -> Array:
        """Return one spin's row of `known`, given the mean and variance of its local field."""
        return jnp.stack([smoothed(1, *field), smoothed(2, *field) ** 2 * field[1]])

    def with_mean(variance: Array) -> Array:
        def newton(_: int, u: Array) -> Array:  # Starting from below, it never overshoots.
            return u + (frozen[:, 0] - smoothed(1, u, variance)) / smoothed(2, u, variance)

        return jnp.stack([jax.lax.fori_loop(0, 20, newton, jnp.arctanh(frozen[:, 0])), variance], 1)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        short = jax.vmap(implied)(with_mean(middle))[:, 1] < frozen[:, 1]
        return jnp.where(short, middle, ends[0]), jnp.where(short, ends[1], middle)

    zero = jnp.zeros_like(frozen[:, 0])
    low, high = jax.lax.fori_loop(0, 22, halve, (zero, zero + _WIDEST))
    fields, rootless = with_mean(low), high == _WIDEST

    def polish(field: Array, known: Array, rootless: Array) -> Array:
        """Take a Newton step, which also supplies derivatives. If `rootless`, keep the variance."""
        ((a, b), (c, d)), (first, second) = jax.jacfwd(implied)(field), known - implied(field)
        wider = jnp.where(rootless, 0, (a * second - c * first) / (a * d - b * c))
        return field + jnp.stack([(first - b * wider) / a, wider])

    fields = jax.lax.fori_loop(0, 2, lambda _, x: jax.vmap(polish)(x, known, rootless), fields)
    couplings = slopes / smoothed(2, *fields.T)[:, None]
    biases = fields[:, 0] - matmul(couplings, moments.before)
    return Estimate(couplings, biases, rootless=rootless.sum())


def _slopes(moments: TransitionMoments) -> Array:
    inverse = inverse_spd(moments.covariance)
    sound = jnp.max(jnp.diagonal(inverse)) * epsilon(inverse.dtype) < 0.01
    return jnp.where(sound, matmul(moments.delayed, inverse), jnp.nan)
