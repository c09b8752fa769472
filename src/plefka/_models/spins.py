"""What all families of ±1 units share."""

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, ArrayLike, Float

from .._arrays import epsilon
from .base import AbstractModel


class AbstractSpinModel(AbstractModel):
    """p(s) ∝ exp(½ sᵀWs + hᵀs + offset) for s = ±1, however W is stored."""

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

    def _activation(self, local: Array) -> Array:
        return _tanh(local)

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


# tanh rounds to ±1 from about 8 in float32, where its usual derivative 1 - tanh² is exactly zero.
@jax.custom_jvp
def _tanh(x: Array) -> Array:
    return jnp.tanh(x)


@jax.custom_jvp
def _sech(x: Array) -> Array:
    decay = jnp.exp(-jnp.abs(x))
    return 2 * decay / (1 + decay**2)


_tanh.defjvps(lambda dx, _, x: _sech(x) ** 2 * dx)
_sech.defjvps(lambda dx, _, x: -_sech(x) * _tanh(x) * dx)
