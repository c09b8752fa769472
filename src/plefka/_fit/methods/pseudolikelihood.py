"""Maximum pseudolikelihood: one logistic regression per spin, all in one matrix product.

The parameters form one symmetric matrix, with the couplings off the diagonal and the biases on it.
The bias of a spin is its local field when all the other spins are at their means.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._fixed_point.quasi_newton import Preconditioner
from ..._support.arrays import epsilon, inner, matmul, without_diagonal
from ..._support.linalg import lapack
from ..data.rows import Spins, centred, observed
from .estimate import Estimate, FitOptions, allowed
from .regression import Regression, by_cell, regress


def pseudolikelihood(rows: Spins, options: FitOptions) -> Estimate:
    """Minimise -mean Σᵢ log p(sᵢ | rest) + Σ_{i<j} (l2 Wᵢⱼ²/2 + l1 |Wᵢⱼ|)."""
    rows = rows.normalised()
    return regress(OnSpins(rows, rows.means(), options))


class OnSpins(Regression):
    """The regression of each spin on the others."""

    def loss_and_gradient(self, theta: Array) -> tuple[Array, Array]:
        couplings, biases, options = without_diagonal(theta), jnp.diagonal(theta), self.options

        def chunk(spins: Array, weights: Array) -> tuple[Array, Array, Array]:
            inputs = spins - self.centres[None]
            local = matmul(inputs, couplings) + biases[None]
            loss, errors = logistic_errors(local, (1 - options.pseudocount) * spins, weights)
            return loss, matmul(inputs.T, errors), errors.sum(axis=0)

        loss, products, sums = self.rows.total(chunk)
        gradient = allowed(products, options) + options.l2 / 2 * couplings + jnp.diag(sums)
        return loss + options.l2 / 4 * inner(couplings, couplings), gradient

    def projected(self, theta: Array) -> Array:
        return allowed(theta, self.options) + jnp.diag(jnp.diagonal(theta))

    def l1_factors(self) -> Array:
        return (1 - jnp.eye(len(self.centres), dtype=self.centres.dtype)) / 2

    def prepared(self) -> tuple[Array, Preconditioner]:
        means, options = self.centres, self.options
        couplings = allowed(options.start.couplings, options)
        cold = jnp.arctanh(jnp.clip((1 - options.pseudocount) * means, -0.9999, 0.9999))
        warm = options.start.fields + matmul(couplings, means)
        start = couplings + jnp.diag(jnp.where(jnp.any(couplings != 0), warm, cold))
        return start, _preconditioner(self.rows, means, options)

    def parts(self, theta: Array) -> tuple[Array, Array]:
        couplings = without_diagonal(theta)
        return couplings, jnp.diagonal(theta) - matmul(couplings, self.centres)


def logistic_errors(local: Array, target: Array, weights: Array) -> tuple[Array, Array]:
    """Return the weighted cross-entropy of spins, and its gradient with respect to `local`."""
    predicted = jnp.tanh(local)
    # log 2cosh(u) = |u| + log 2 - log(1 + |tanh u|), which reuses the tanh.
    losses = jnp.abs(local) - target * local - jnp.log((1 + jnp.abs(predicted)) / 2)
    loss = matmul(weights, losses).sum() if weights.ndim == 1 else inner(weights, losses)
    return loss, by_cell(weights) * (predicted - target)


class _Curvature(NamedTuple):
    """The curvature of each regression, with rows weighted by the predicted spin's variance."""

    total: Float[Array, " n"]  # the sum of those weights, which is the curvature along the bias
    centres: Float[Array, "n n"]  # the weighted means of the predictors
    scale: Float[Array, "n n"]  # one over the square root of the curvature along each coupling


def _preconditioner(rows: Spins, means: Array, options: FitOptions) -> Preconditioner:
    """Return an approximate inverse Hessian, based on the Hessian at zero couplings.

    That Hessian maps Δ to (VΔC + CΔV)/2, where C is the covariance and V = diag(1 - m²). The
    eigenvectors of the correlation matrix diagonalise this map, at a cost of O(n³) per use. The
    curvature comes from the rows in which a spin is hard to predict. In sparse data these are only
    the rows in which its neighbours are active, so the Hessian changes during the fit. Each update
    therefore recomputes the centring and the scaling.
    """
    floor = 100 * epsilon(means.dtype)
    variances = 1 - ((1 - options.pseudocount) * means) ** 2 + floor
    products = jnp.outer(variances, variances)

    def gram(spins: Array, weights: Array) -> Array:
        inputs = centred(spins, means)
        return matmul(inputs.T, weights[:, None] * inputs)

    correlation = rows.total(gram) * jax.lax.rsqrt(products)
    values, vectors = lapack(
        lambda a: tuple(jnp.linalg.eigh(a, symmetrize_input=False)), correlation
    )
    eigenvalues = (values[:, None] + values[None]) / 2 + 0.05

    def update(theta: Array, gradient: Array) -> _Curvature:
        def chunk(spins: Array, weights: Array) -> tuple[Array, Array]:
            inputs = centred(spins, means)
            local = matmul(inputs, without_diagonal(theta)) + jnp.diagonal(theta)[None]
            uncertainty = weights[:, None] * observed(spins) * (1 - jnp.tanh(local) ** 2)
            return uncertainty.sum(axis=0), matmul(uncertainty.T, inputs)

        total, sums = rows.total(chunk)
        centres = sums / (total[:, None] + floor**2)
        spread = total[:, None] * jnp.maximum(1 - (centres + means[None]) ** 2, 0)
        damping = jnp.abs(gradient) + floor  # This keeps every step below about 1.
        scale = jax.lax.rsqrt((spread + spread.T + options.l2) / 2 + damping)
        return _Curvature(total + jnp.diagonal(damping), without_diagonal(centres), scale)

    def apply(curvature: _Curvature, gradient: Array) -> Array:
        total, centres, scale = curvature
        through_biases = jnp.diagonal(gradient)[:, None] * centres
        pairs = allowed(gradient - through_biases, options) * scale
        rotated = matmul(vectors.T, matmul(pairs, vectors)) / eigenvalues
        step = allowed(matmul(vectors, matmul(rotated, vectors.T)) * scale, options)
        return step + jnp.diag(jnp.diagonal(gradient) / total - jnp.sum(step * centres, axis=1))

    scale = jax.lax.rsqrt(products + options.l2 / 2)
    return Preconditioner(apply, _Curvature(variances, jnp.zeros_like(scale), scale), update)
