"""Maximum likelihood by enumeration and Newton's method."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._fixed_point.implicit import stop_gradient
from ..._fixed_point.minimise import Quadratic, differentiable_minimum, trust_region
from ..._models.enumeration import check_enumerable, product_moments
from ..._models.ising import Ising
from ..._support.arrays import epsilon, inner, unchecked, without_diagonal
from ..._support.linalg import solve_dense
from ..data.moments import Moments
from .estimate import Estimate, Options

MAX_SPINS = 24


def exact(moments: Moments, options: Options) -> Estimate:
    """The parameters are the upper triangle of one matrix, with the fields on its diagonal."""
    n = moments.means.size
    check_enumerable(n, MAX_SPINS, instead='Use method="pseudolikelihood"')
    i, j = np.triu_indices(n)
    subsets, is_field = 1 << i | 1 << j, i == j
    second = moments.covariance + jnp.outer(moments.means, moments.means)
    target = jnp.where(is_field, moments.means[i], (second[i, j] + second[j, i]) / 2)
    free, penalty = is_field | options.mask[i, j], jnp.where(is_field, 0, options.l2)

    places = np.zeros((n, n), int)
    places[i, j] = places[j, i] = np.arange(len(i))

    def unpack(theta: Array) -> Ising:
        theta, offset = jnp.where(free, theta, 0), np.zeros((), theta.dtype)
        return unchecked(Ising, without_diagonal(theta[places]), theta[places.diagonal()], offset)

    def slope(theta: Array, first: Array, target: Array, penalty: Array) -> Array:
        return jnp.where(free, first - target + penalty * theta, theta)

    def expand(theta: Array) -> Quadratic:
        # The product of two features is the product over their symmetric difference.
        wanted = np.vstack([subsets, subsets[:, None] ^ subsets[None]])
        log_z, products = product_moments(unpack(theta), wanted)
        first, (goal, ridge) = products[0], stop_gradient((target, penalty))
        hessian = products[1:] - jnp.outer(first, first) + jnp.diag(ridge)
        identity = jnp.eye(len(theta), dtype=theta.dtype)
        return Quadratic(
            log_z - inner(theta, goal - ridge * theta / 2),
            slope(theta, first, goal, ridge),
            jnp.where(free[:, None] & free[None], hessian, identity),
        )

    is_warm = jnp.any(options.start.couplings != 0)
    warm = jnp.where(free, (options.start.couplings + jnp.diag(options.start.fields))[i, j], 0)
    start = stop_gradient(jnp.where(is_warm, warm, jnp.where(is_field, jnp.arctanh(target), 0)))
    theta, found = trust_region(
        expand, start, stop_gradient(options.tol), ridge=jnp.where(is_warm, 1e-3, 0.1)
    )
    if options.traced:
        theta = differentiable_minimum(
            lambda theta: slope(theta, product_moments(unpack(theta), subsets)[1], target, penalty),
            theta,
            lambda _, rhs: solve_dense(found.hessian, rhs, epsilon(rhs.dtype)),
        )
    model, residual = unpack(theta), jnp.max(jnp.abs(found.gradient))
    return Estimate(model.couplings, model.fields, residual <= options.tol, residual)
