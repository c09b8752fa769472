"""One step in time: of the means and covariances, or of the whole distribution."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._exact.enumeration import all_states
from .._support.arrays import matmul, without_diagonal
from .._support.averages import reacted, smoothed

METHODS = ("weiss", "tap", "gaussian", "exact")
MAX_EXACT = 14


class StepStatistics(NamedTuple):
    """Those of the spins after a step. The matrices are None where they are not wanted."""

    means: Float[Array, " n"]
    covariance: Float[Array, "n n"] | None
    delayed: Float[Array, "n n"] | None  # of spin i now with spin j a step before


class Dynamics(Protocol):
    """A way to carry a state, which is one flat array, through time."""

    def start(self, means: Array) -> Array:
        """The state of independent spins."""

    def step(self, couplings: Array, fields: Array, state: Array) -> tuple[Array, StepStatistics]:
        """The next state, and its statistics."""


def dynamics_for(method: str, n: int, covariances: bool) -> Dynamics:
    """The named method, if it can be afforded."""
    if method not in METHODS:
        raise ValueError(f"There is no method {method!r}. Choose from {', '.join(METHODS)}.")
    if method == "exact" and n > MAX_EXACT:
        raise ValueError(
            f"An exact step of {n} spins sums over 4^{n} transitions, and the limit is {MAX_EXACT} "
            "spins. Use the method 'gaussian', or average over simulate."
        )
    return _Exact(covariances) if method == "exact" else _MeanField(method, covariances)


class _MeanField(NamedTuple):
    """The state is the means, and then perhaps the covariance."""

    method: str
    covariances: bool

    def start(self, means: Array) -> Array:
        return jnp.append(means, jnp.diag(1 - means**2)) if self.covariances else means

    def step(self, couplings: Array, fields: Array, state: Array) -> tuple[Array, StepStatistics]:
        n = len(fields)
        field = fields + matmul(couplings, state[:n])
        variance = matmul(couplings**2, jnp.maximum(1 - state[:n] ** 2, 0))
        if self.method == "gaussian":
            means, gains = smoothed(1, field, variance), smoothed(2, field, variance)
        else:
            reaction = variance * (self.method == "tap")
            means = jnp.tanh(reacted(field, reaction) if self.method == "tap" else field)
            gains = (1 - means**2) / (1 + reaction * (1 - means**2))
        if not self.covariances:
            return means, StepStatistics(means, None, None)
        response = gains[:, None] * couplings
        delayed = matmul(response, state[n:].reshape(n, n))
        # At strong coupling linear response runs away, which no covariance of spins can.
        pairs = jnp.clip(without_diagonal(matmul(delayed, response.T)), -1, 1)
        covariance = (pairs + pairs.T) / 2 + jnp.diag(1 - means**2)
        return jnp.append(means, covariance), StepStatistics(means, covariance, delayed)


class _Exact(NamedTuple):
    """The state is each configuration's probability."""

    covariances: bool

    def start(self, means: Array) -> Array:
        return _products(means[None])[0]

    def step(self, couplings: Array, fields: Array, state: Array) -> tuple[Array, StepStatistics]:
        states, half = jnp.asarray(all_states(len(fields)), state.dtype), len(fields) // 2
        p, expected = state / state.sum(), jnp.tanh(matmul(states, couplings.T) + fields[None])
        # Given the last state the halves are independent, so no matrix of transitions is formed.
        low, high = _products(expected[:, :half]), _products(expected[:, half:])
        following, means = matmul(high.T, p[:, None] * low).ravel(), matmul(p, expected)
        if not self.covariances:
            return following, StepStatistics(means, None, None)
        centred = expected - means[None]
        pairs = without_diagonal(matmul(centred.T, p[:, None] * centred))
        delayed = matmul(centred.T, p[:, None] * states)
        return following, StepStatistics(means, pairs + jnp.diag(1 - means**2), delayed)


def _products(means: Array) -> Array:
    """For each row of means, the distribution of independent spins, ordered as `all_states`."""
    table = jnp.ones_like(means, shape=(len(means), 1))
    for k in np.arange(means.shape[1]):
        table = jnp.hstack([table * (1 + sign * means[:, k, None]) / 2 for sign in (1, -1)])
    return table
