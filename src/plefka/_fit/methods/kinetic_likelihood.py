"""Kinetic maximum likelihood: a logistic regression of each spin on the previous row.

All the regressions run in one matrix product. The parameters have one row for each earlier spin,
and a last row of biases. The biases are the local fields when all the earlier spins are at their
means.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.special import entr
from jaxtyping import Array

from ..._fixed_point.quasi_newton import Preconditioner
from ..._support.arrays import epsilon, inner, matmul, select
from ..._support.linalg import inverse_spd
from ..data.transitions import TransitionMoments, Transitions
from .estimate import Estimate, FitOptions
from .kinetic_closed_forms import gaussian
from .pseudolikelihood import logistic_errors
from .regression import Regression, by_cell, regress


def likelihood(rows: Transitions, moments: TransitionMoments, options: FitOptions) -> Estimate:
    """Minimise -mean log P(row | the previous row) + Σ (l2 Jᵢⱼ²/2 + l1 |Jᵢⱼ|)."""
    return regress(_OnTransitions(rows, moments.before, options, moments))


class _OnTransitions(Regression):
    moments: TransitionMoments

    def loss_and_gradient(self, theta: Array) -> tuple[Array, Array]:
        couplings, biases, options = theta[:-1], theta[-1:], self.options

        def chunk(spins: Array, weights: Array) -> tuple[Array, Array, Array]:
            local = matmul(inputs := _inputs(spins, self.centres), couplings) + biases
            target = (1 - options.pseudocount) * spins[:, len(couplings) :]
            loss, errors = logistic_errors(local, target, self.rows.later_weights(spins, weights))
            return loss, matmul(inputs.T, errors), matmul(jnp.ones_like(weights), errors)

        loss, products, sums = self.rows.total(chunk)
        gradient = self.projected(jnp.vstack([products + options.l2 * couplings, sums]))
        return loss + options.l2 / 2 * inner(couplings, couplings), gradient

    def projected(self, theta: Array) -> Array:
        return jnp.vstack([jnp.where(self.options.mask.T, theta[:-1], 0), theta[-1:]])

    def l1_factors(self) -> Array:
        n = len(self.centres)
        return (jnp.arange(n + 1)[:, None] < n).astype(self.centres.dtype)

    def prepared(self) -> tuple[Array, Preconditioner]:
        start = self._start()
        return start, _preconditioner(self.rows, self.moments, self.options, start)

    def parts(self, theta: Array) -> tuple[Array, Array]:
        return theta[:-1].T, theta[-1] - matmul(self.centres, theta[:-1])

    def _start(self) -> Array:
        """Return the warm start, or else the better of the Gaussian fit and zero couplings."""
        moments, options = self.moments, self.options

        def as_parameters(estimate: Estimate) -> Array:
            couplings = jnp.where(options.mask, estimate.couplings, 0)
            return jnp.vstack([couplings.T, estimate.fields + matmul(couplings, moments.before)])

        means = jnp.clip(moments.after, -0.9999, 0.9999)
        start = as_parameters(Estimate(0 * moments.delayed, jnp.arctanh(means)))
        if options.l1 is None:
            guess = as_parameters(gaussian(moments))
            alone = inner(moments.seen, entr((1 + means) / 2) + entr((1 - means) / 2))
            start = select(self.loss_and_gradient(guess)[0] < alone, guess, start)
        return select(jnp.any(options.start.couplings != 0), as_parameters(options.start), start)


def _inputs(spins: Array, means: Array) -> Array:
    return spins[:, : len(means)] - means[None]


class _Curvature(NamedTuple):
    """The curvature of each regression, in which rows are weighted by predictive variance."""

    total: Array  # the sum of those weights, which is the curvature along the bias
    centres: Array  # the weighted means of the predictors
    scale: Array  # one over the square root of the curvature along each coupling


def _preconditioner(
    rows: Transitions, moments: TransitionMoments, options: FitOptions, start: Array
) -> Preconditioner:
    """Approximate each Hessian by the correlation matrix of the predictors, centred and scaled."""
    means, floor = moments.before, 100 * epsilon(moments.before.dtype)
    before = 1 - means**2 + floor
    correlation = moments.covariance / jnp.sqrt(jnp.outer(before, before))
    inverse = inverse_spd(correlation + 0.02 * jnp.eye(len(means), dtype=means.dtype))

    def update(theta: Array, gradient: Array) -> _Curvature:
        def chunk(spins: Array, weights: Array) -> tuple[Array, Array]:
            local = matmul(inputs := _inputs(spins, means), theta[:-1]) + theta[-1:]
            uncertainty = by_cell(rows.later_weights(spins, weights)) * (1 - jnp.tanh(local) ** 2)
            return uncertainty.sum(axis=0), matmul(inputs.T, uncertainty)

        total, sums = rows.total(chunk)
        centres = sums / (total[None] + floor**2)
        spread = total[None] * jnp.maximum(1 - (centres + means[:, None]) ** 2, 0)
        damping = jnp.abs(gradient) + floor  # This keeps every step below about 1.
        return _Curvature(
            total + damping[-1], centres, (spread + options.l2 + damping[:-1]) ** -0.5
        )

    def apply(curvature: _Curvature, gradient: Array) -> Array:
        total, centres, scale = curvature
        scale = jnp.where(options.mask.T, scale, 0)
        step = scale * matmul(inverse, scale * (gradient[:-1] - centres * gradient[-1:]))
        return jnp.vstack([step, gradient[-1] / total - jnp.sum(step * centres, axis=0)])

    return Preconditioner(apply, update(start, jnp.zeros_like(start)), update)
