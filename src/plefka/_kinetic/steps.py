"""One time step of a kinetic Ising model, for its moments or for its whole distribution."""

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
    """The statistics of the spins after a step. The matrices are None unless requested."""

    means: Float[Array, " n"]
    covariance: Float[Array, "n n"] | None
    delayed: Float[Array, "n n"] | None  # The covariance of spin i with spin j one step earlier.


class Dynamics(Protocol):
    """A method of evolving a kinetic Ising model, whose state is one flat array."""

    def start(self, means: Array) -> Array:
        """Return the state that represents independent spins with these means."""

    def step(self, couplings: Array, fields: Array, state: Array) -> tuple[Array, StepStatistics]:
        """Return the state after one time step, and its statistics."""


def dynamics_for(method: str, n: int, covariances: bool) -> Dynamics:
    """Return the named method. Raise an error if it is unknown, or too costly for `n` spins."""
    if method not in METHODS:
        raise ValueError(f"There is no method {method!r}. Choose from {', '.join(METHODS)}.")
    if method == "exact" and n > MAX_EXACT:
        raise ValueError(
            f"An exact step of {n} spins sums over 4^{n} transitions, and the limit is {MAX_EXACT} "
            "spins. Use the method 'gaussian', or average over trajectories from simulate."
        )
    return _Exact(covariances) if method == "exact" else _MeanField(method, covariances)


class _MeanField(NamedTuple):
    """Mean-field dynamics. The state is the means, followed by the covariance if requested."""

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
            onsager = variance * (self.method == "tap")
            means = jnp.tanh(reacted(field, onsager) if self.method == "tap" else field)
            gains = (1 - means**2) / (1 + onsager * (1 - means**2))
        if not self.covariances:
            return means, StepStatistics(means, None, None)
        response = gains[:, None] * couplings
        delayed = matmul(response, state[n:].reshape(n, n))
        # Linear response diverges at strong coupling, but a covariance of spins lies in [-1, 1].
        pairs = jnp.clip(without_diagonal(matmul(delayed, response.T)), -1, 1)
        covariance = (pairs + pairs.T) / 2 + jnp.diag(1 - means**2)
        return jnp.append(means, covariance), StepStatistics(means, covariance, delayed)


class _Exact(NamedTuple):
    """Exact dynamics. The state is the probability of each of the 2ⁿ configurations."""

    covariances: bool

    def start(self, means: Array) -> Array:
        return _products(means[None])[0]

    def step(self, couplings: Array, fields: Array, state: Array) -> tuple[Array, StepStatistics]:
        states, half = jnp.asarray(all_states(len(fields)), state.dtype), len(fields) // 2
        p, expected = state / state.sum(), jnp.tanh(matmul(states, couplings.T) + fields[None])
        # Given the previous state, the two halves of the spins are independent. Using that avoids
        # forming the transition matrix.
        low, high = _products(expected[:, :half]), _products(expected[:, half:])
        following, means = matmul(high.T, p[:, None] * low).ravel(), matmul(p, expected)
        if not self.covariances:
            return following, StepStatistics(means, None, None)
        centred = expected - means[None]
        pairs = without_diagonal(matmul(centred.T, p[:, None] * centred))
        delayed = matmul(centred.T, p[:, None] * states)
        return following, StepStatistics(means, pairs + jnp.diag(1 - means**2), delayed)


def _products(means: Array) -> Array:
    """Return the distribution of independent spins for each row of means, in `all_states` order."""
    table = jnp.ones_like(means, shape=(len(means), 1))
    for k in np.arange(means.shape[1]):
        table = jnp.hstack([table * (1 + sign * means[:, k, None]) / 2 for sign in (1, -1)])
    return table
