"""Maximum pseudolikelihood for ratings, which regresses each column on the others.

The parameters are the matrix of couplings, with the biases beside it. A bias is the log-weight of a
level when all the other columns are at their means.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._fixed_point.quasi_newton import Preconditioner
from ..._support.arrays import epsilon, inner, matmul
from ...units._clamp import NEVER
from ..data.scores import Scores
from ..data.states import log_where_possible, zero_sum
from .estimate import Estimate, FitOptions, allowed
from .regression import Regression, by_cell, regress


def pseudolikelihood(data: Scores, frequencies: Array, options: FitOptions) -> Estimate:
    """Minimise -mean Σᵢ log p(xᵢ | rest) + Σ_{i<j} (l2 Wᵢⱼ²/2 + l1 |Wᵢⱼ|)."""
    return regress(_OnRatings(data.normalised(), frequencies, options))


class _OnRatings(Regression):
    @property
    def smoothed(self) -> Float[Array, "n k"]:
        return self.rows.smoothed(self.centres, self.options.pseudocount)

    def split(self, theta: Array) -> tuple[Float[Array, "n n"], Float[Array, "n k"]]:
        """Return the couplings and the log-weights, which rule out the levels that never occur."""
        return theta[:, : len(theta)], jnp.where(self.smoothed > 0, theta[:, len(theta) :], NEVER)

    def projected(self, theta: Array) -> Array:
        couplings, biases = jnp.split(theta, [len(theta)], axis=1)
        return jnp.hstack([allowed(couplings, self.options), zero_sum(biases, self.smoothed > 0)])

    def l1_factors(self) -> Array:
        n, k = self.centres.shape
        return (np.arange(n + k) < n)[None].astype(self.centres.dtype) / 2

    def loss_and_gradient(self, theta: Array) -> tuple[Array, Array]:
        data, pseudocount = self.rows, self.options.pseudocount
        deviations = data.deviations(self.centres)[..., None]

        def loss(theta: Array) -> Array:
            couplings, biases = self.split(self.projected(theta))

            def chunk(states: Array, weights: Array) -> Array:
                x = data.indicators(states)
                local = matmul(couplings, jnp.sum(x * deviations, axis=1))
                logs = jax.nn.log_softmax(biases[..., None] + deviations * local[:, None], axis=1)
                target = (1 - pseudocount) * x + pseudocount * data.uniform[..., None]
                counted = target * by_cell(weights).T[:, None]
                return inner(counted, jnp.where(counted > 0, logs, 0))

            return self.options.l2 / 4 * inner(couplings, couplings) - data.total(chunk)

        return jax.value_and_grad(loss)(theta)

    def prepared(self) -> tuple[Array, Preconditioner]:
        p, floor, given = self.smoothed, 100 * epsilon(self.centres.dtype), self.options.start
        couplings, log_weights = (
            allowed(given.operator.couplings, self.options),
            given.units.log_weights,
        )
        warm = jnp.where(log_weights > NEVER / 2, log_weights, 0) + self._shift(couplings)
        biases = jnp.where(jnp.any(couplings != 0), warm, log_where_possible(p))
        variances = jnp.sum(p * self.rows.deviations(self.centres) ** 2, axis=1) + floor
        scales = jnp.hstack([jnp.outer(variances, variances) + self.options.l2 / 2, p + floor])
        scaled = Preconditioner(lambda _, gradient: self.projected(gradient / scales))
        return self.projected(jnp.hstack([couplings, biases])), scaled

    def parts(self, theta: Array) -> tuple[Array, Array]:
        couplings, biases = self.split(theta)
        return couplings, biases - self._shift(couplings)

    def _shift(self, couplings: Array) -> Float[Array, "n k"]:
        """Return what the other columns add to each level's log-weight, at their means."""
        values = self.rows.values
        return jnp.outer(matmul(couplings, matmul(self.centres, values)), values)
