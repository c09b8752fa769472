"""Maximum likelihood: one logistic regression a spin on the row before, all in one product.

The parameters have a row for each earlier spin, and a last one of biases: the local fields when
all earlier spins are at their means.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.special import entr
from jaxtyping import Array

from ..._fixed_point.implicit import stop_gradient
from ..._fixed_point.minimise import differentiable_minimum
from ..._fixed_point.quasi_newton import Preconditioner, lbfgs
from ..._support.arrays import epsilon, inner, matmul, select
from ..._support.linalg import inverse_spd
from ..data.rows import Spins
from ..methods.estimate import Estimate, Options
from .closed_forms import gaussian
from .transitions import Lagged

_MAX_STEPS = 1000


def likelihood(rows: Spins, moments: Lagged, options: Options) -> Estimate:
    """Minimise -mean log P(row | the row before) + Σ (l2 Jᵢⱼ²/2 + l1 |Jᵢⱼ|)."""
    means, n = moments.before, len(moments.before)
    free = jnp.vstack([options.mask.T, jnp.ones((1, n), bool)])
    is_coupling = jnp.arange(n + 1)[:, None] < n
    l1 = None if options.l1 is None else jnp.where(free & is_coupling, options.l1, 0)
    frozen = stop_gradient((rows, means, options))
    fixed = (frozen[0], stop_gradient(moments), frozen[2])
    start = _start(*fixed)
    found = lbfgs(
        lambda theta: _loss_and_gradient(theta, *frozen),
        start,
        tol=frozen[2].tol,
        max_steps=_MAX_STEPS,
        preconditioner=_preconditioner(*fixed, start),
        l1=stop_gradient(l1),
    )
    active = free if l1 is None else free & ((l1 == 0) | (found.x != 0))

    def stationarity(theta: Array) -> Array:
        gradient = _loss_and_gradient(jnp.where(active, theta, 0), rows, means, options)[1]
        return jnp.where(active, gradient + (0 if l1 is None else l1 * jnp.sign(found.x)), theta)

    theta = differentiable_minimum(stationarity, found.x) if options.traced else found.x
    fields = theta[n] - matmul(means, theta[:n])
    return Estimate(theta[:n].T, fields, found.residual <= options.tol, found.residual)


def mean_log_likelihood(estimate: Estimate, rows: Spins) -> Array:
    """In nats a transition."""
    n = len(estimate.fields)

    def chunk(spins: Array, weights: Array) -> Array:
        local = matmul(spins[:, :n], estimate.couplings.T) + estimate.fields[None]
        return -matmul(weights, jnp.logaddexp(0, -2 * spins[:, n:] * local)).sum()

    return rows.total(chunk)


def _start(rows: Spins, moments: Lagged, options: Options) -> Array:
    """The given start; or else the Gaussian closed form, unless no couplings do better."""

    def as_parameters(estimate: Estimate) -> Array:
        couplings = jnp.where(options.mask, estimate.couplings, 0)
        return jnp.vstack([couplings.T, estimate.fields + matmul(couplings, moments.before)])

    means = jnp.clip(moments.after, -0.9999, 0.9999)
    start = as_parameters(Estimate(0 * moments.delayed, jnp.arctanh(means)))
    if options.l1 is None:
        guess = as_parameters(gaussian(moments))
        alone = jnp.sum(entr((1 + means) / 2) + entr((1 - means) / 2))
        start = select(
            _loss_and_gradient(guess, rows, moments.before, options)[0] < alone, guess, start
        )
    return select(jnp.any(options.start.couplings != 0), as_parameters(options.start), start)


def _inputs(spins: Array, means: Array) -> Array:
    return spins[:, : len(means)] - means[None]


def _loss_and_gradient(theta: Array, rows: Spins, means: Array, options: Options) -> tuple:
    couplings, biases = theta[:-1], theta[-1:]

    def chunk(spins: Array, weights: Array) -> tuple[Array, Array, Array]:
        local = matmul(inputs := _inputs(spins, means), couplings) + biases
        target, predicted = (1 - options.pseudocount) * spins[:, len(means) :], jnp.tanh(local)
        loss = jnp.abs(local) - target * local - jnp.log((1 + jnp.abs(predicted)) / 2)
        errors = weights[:, None] * (predicted - target)
        return (
            matmul(weights, loss).sum(),
            matmul(inputs.T, errors),
            matmul(weights, predicted - target),
        )

    loss, products, sums = rows.total(chunk)
    slopes = jnp.where(options.mask.T, products + options.l2 * couplings, 0)
    return loss + options.l2 / 2 * inner(couplings, couplings), jnp.vstack([slopes, sums])


class _Curvature(NamedTuple):
    """Each regression, with its rows weighted by how uncertain its prediction is."""

    total: Array  # the sum of those weights, which is the curvature along the bias
    centres: Array  # the weighted means of its inputs
    scale: Array  # one over the root of the curvature along each coupling


def _preconditioner(rows: Spins, moments: Lagged, options: Options, start: Array) -> Preconditioner:
    """Each regression's Hessian is about the inputs' correlation matrix, centred and scaled."""
    means, floor = moments.before, 100 * epsilon(moments.before.dtype)
    before = 1 - means**2 + floor
    correlation = moments.covariance / jnp.sqrt(jnp.outer(before, before))
    inverse = inverse_spd(correlation + 0.02 * jnp.eye(len(means), dtype=means.dtype))

    def update(theta: Array, gradient: Array) -> _Curvature:
        def chunk(spins: Array, weights: Array) -> tuple[Array, Array]:
            local = matmul(inputs := _inputs(spins, means), theta[:-1]) + theta[-1:]
            uncertainty = weights[:, None] * (1 - jnp.tanh(local) ** 2)
            return uncertainty.sum(axis=0), matmul(inputs.T, uncertainty)

        total, sums = rows.total(chunk)
        centres = sums / (total[None] + floor**2)
        spread = total[None] * jnp.maximum(1 - (centres + means[:, None]) ** 2, 0)
        damping = jnp.abs(gradient) + floor  # which keeps every step below about 1
        return _Curvature(
            total + damping[-1], centres, (spread + options.l2 + damping[:-1]) ** -0.5
        )

    def apply(curvature: _Curvature, gradient: Array) -> Array:
        total, centres, scale = curvature
        scale = jnp.where(options.mask.T, scale, 0)
        step = scale * matmul(inverse, scale * (gradient[:-1] - centres * gradient[-1:]))
        return jnp.vstack([step, gradient[-1] / total - jnp.sum(step * centres, axis=0)])

    return Preconditioner(apply, update(start, jnp.zeros_like(start)), update)
