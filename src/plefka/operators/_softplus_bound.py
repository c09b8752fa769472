"""Saul, Jaakkola and Jordan's bound on the normalisers of one layer of a belief network."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._support.arrays import matmul
from .._support.averages import reacted


class SoftplusBound(NamedTuple):
    """The bound ⟨softplus z⟩ ≤ ξ⟨z⟩ + log⟨exp(-ξz) + exp((1 - ξ)z)⟩, for each child in a layer.

    A child's input is z = Ws + b, and the averages are over independent 0/1 parents s. The bound
    holds for any value of the variational parameter ξ.
    """

    weights: Float[Array, "children parents"]
    biases: Float[Array, " children"]
    means: Float[Array, " parents"]

    def value(self, xi: Array) -> Float[Array, " children"]:
        """Return the upper bound on ⟨softplus z⟩ for each child."""
        return xi * self._mean_inputs() + jnp.logaddexp(*self._tilted(xi)[0])

    def good_xi(self) -> Float[Array, " children"]:
        """Return the optimal ξ for a Gaussian z, refined by one Newton step on the true bound."""
        variance = matmul(self.weights**2, self.means * (1 - self.means))
        xi = jax.nn.sigmoid(2 * reacted(self._mean_inputs() / 2, variance / 4))
        (logs, p), w = self._tilted(xi), self.weights.T[None]
        fractions = jax.nn.sigmoid(jnp.stack([logs[0] - logs[1], logs[1] - logs[0]]))
        shifts = jnp.sum(w * (p - self.means[None, :, None]), axis=1)
        spreads = jnp.sum(w**2 * p * (1 - p), axis=1)
        slope, spread = (fractions[0] * x[0] + fractions[1] * x[1] for x in (shifts, spreads))
        curvature = spread + fractions[0] * fractions[1] * (shifts[1] - shifts[0]) ** 2
        return jnp.clip(xi + slope / (curvature + 1e-3), 0, 1)

    def sweep(self, xi: Array, children: Array, inputs: Array, beta: Array) -> Array:
        """Update the mean of each parent in turn, and return the new means.

        `children` holds the children's means, and `inputs` holds the mean input of each parent. At
        fixed ξ, the children's part of the lower bound on the log-weight is convex in each mean. An
        update replaces that part by its tangent, and maximises the result. The tangent lies below
        the convex function, so an update cannot lower the bound.
        """

        def visit(log_odds: Array, parent: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            w, old, mean_input = parent
            factors = [jnp.exp(tilt * w) for tilt in (-xi, 1 - xi)]
            before = [1 - old + old * x for x in factors]
            first, second = ((x - 1) / mean for x, mean in zip(factors, before, strict=True))
            # This is ⟨exp((1 - ξ)z)⟩ as a fraction of the sum of the two averages.
            fraction = jax.nn.sigmoid(log_odds)
            slopes = w * (children - xi) - (1 - fraction) * first - fraction * second
            new = jax.nn.sigmoid(beta * (mean_input + slopes.sum()))
            after = [1 - new + new * x for x in factors]
            return log_odds + jnp.log(after[1] / before[1] * (before[0] / after[0])), new

        logs = self._tilted(xi)[0]
        return jax.lax.scan(visit, logs[1] - logs[0], (self.weights.T, self.means, inputs))[1]

    def _mean_inputs(self) -> Float[Array, " children"]:
        return matmul(self.weights, self.means) + self.biases

    def _tilted(self, xi: Array) -> tuple[Float[Array, "2 children"], Array]:
        """Return log⟨exp(-ξz)⟩ and log⟨exp((1 - ξ)z)⟩, and the parents' tilted means.

        The tilted means are the means under the distribution reweighted by each exponential.
        """
        # The children's axis is last, because it is usually long enough to fill the SIMD lanes.
        tilts, m = jnp.stack([-xi, 1 - xi]), self.means[None, :, None]
        on = m * jnp.exp(tilts[:, None] * self.weights.T[None])
        return tilts * self.biases[None] + jnp.log(1 - m + on).sum(axis=1), on / (1 - m + on)
