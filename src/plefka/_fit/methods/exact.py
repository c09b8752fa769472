"""Exact maximum likelihood, by enumeration and Newton's method.

If values are missing, the likelihood of the observed values is maximised by L-BFGS. Newton's method
then only provides the starting point, and the Fisher matrix for complete rows is the
preconditioner.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._exact.enumeration import check_enumerable, product_moments
from ..._fixed_point.implicit import stop_gradient
from ..._fixed_point.linear import Operator, solve_spd
from ..._fixed_point.minimise import Quadratic, differentiable_minimum, trust_region
from ..._fixed_point.quasi_newton import Preconditioner, lbfgs
from ..._models.ising import Ising
from ..._support.arrays import epsilon, inner, matmul, without_diagonal
from ..._support.linalg import inverse_factor, solve_dense
from ..._support.options import option
from ..data.marginals import observed_log_likelihood
from ..data.moments import Moments
from ..data.rows import Spins
from .estimate import Estimate, FitOptions

MAX_SPINS = 24
_MAX_STEPS = 500


def exact(moments: Moments, options: FitOptions, rows: Spins | None) -> Estimate:
    """Fit an Ising model by exact maximum likelihood.

    The parameters are the upper triangle of one matrix, which has the fields on its diagonal.
    `rows` is needed only if values are missing.
    """
    n = moments.means.size
    check_enumerable(n, MAX_SPINS, instead=f"Use {option('method', 'pseudolikelihood')}")
    i, j = np.triu_indices(n)
    subsets, is_field = 1 << i | 1 << j, i == j
    second = moments.covariance + jnp.outer(moments.means, moments.means)
    target = jnp.where(is_field, moments.means[i], (second[i, j] + second[j, i]) / 2)
    free, penalty = is_field | options.mask[i, j], jnp.where(is_field, 0, options.l2)

    places = np.zeros((n, n), int)
    places[i, j] = places[j, i] = np.arange(len(i))

    def unpack(theta: Array) -> Ising:
        theta, offset = jnp.where(free, theta, 0), np.zeros((), theta.dtype)
        return Ising.of_arrays(without_diagonal(theta[places]), theta[places.diagonal()], offset)

    def slope(theta: Array, first: Array, target: Array, penalty: Array) -> Array:
        return jnp.where(free, first - target + penalty * theta, theta)

    def expand(theta: Array) -> Quadratic:
        # Each feature is a product over a set of spins. As s² = 1, the product of two features is
        # the product over the symmetric difference of their sets.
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
    tol, ridge = stop_gradient(options.tol), jnp.where(is_warm, 1e-3, 0.1)
    if rows is not None:

        def loss(theta: Array, rows: Spins, penalty: Array, pseudocount: Array) -> Array:
            allowed = jnp.where(free, theta, 0)
            observed, log_z = observed_log_likelihood(allowed[places], rows)
            penalty_term = inner(theta, jnp.where(free, penalty, 1) * theta) / 2
            return pseudocount * log_z - (1 - pseudocount) * observed + penalty_term

        # A warm start is nearer to the answer than the fit of the filled-in moments would be.
        has_gaps = jnp.any((rows.cells == 0) & (rows.weights[..., None] > 0))
        rough = jnp.where(has_gaps, jnp.where(is_warm, jnp.inf, 1e-3), tol)
        theta, found = trust_region(expand, start, rough, ridge=ridge)
        problem = rows, penalty, options.pseudocount
        theta, residual = _with_gaps(loss, problem, expand, theta, found.hessian, options)
    else:
        theta, found = trust_region(expand, start, tol, ridge=ridge)
        residual = jnp.max(jnp.abs(found.gradient))
        if options.traced:
            theta = differentiable_minimum(
                lambda x: slope(x, product_moments(unpack(x), subsets)[1], target, penalty),
                theta,
                lambda _, rhs: solve_dense(found.hessian, rhs, epsilon(rhs.dtype)),
            )
    model = unpack(theta)
    return Estimate(model.couplings, model.fields, residual <= options.tol, residual)


def _with_gaps(
    loss: Callable[..., Array],
    problem: tuple,
    expand: Callable[[Array], Quadratic],
    start: Array,
    fisher: Array,
    options: FitOptions,
) -> tuple[Array, Array]:
    """Return the minimum of `loss(theta, *problem)`, with its derivatives, and its residual."""
    frozen, identity = stop_gradient(problem), jnp.eye(len(start), dtype=start.dtype)

    def whitening(fisher: Array) -> Array:
        return inverse_factor(fisher + epsilon(start.dtype) ** 0.75 * identity)

    scaled = Preconditioner(
        lambda half, gradient: matmul(half.T, matmul(half, gradient)),
        whitening(fisher),
        lambda theta, _: whitening(expand(theta).hessian),
    )
    found = lbfgs(
        lambda theta: jax.value_and_grad(loss)(theta, *frozen),
        start,
        tol=stop_gradient(options.tol),
        max_steps=_MAX_STEPS,
        preconditioner=scaled,
    )
    if not options.traced:
        return found.x, found.residual
    half = whitening(expand(found.x).hessian)

    def solve(hessian: Operator, rhs: Array) -> Array:
        white = solve_spd(lambda x: matmul(half, hessian(matmul(half.T, x))), matmul(half, rhs))
        return matmul(half.T, white)

    theta = differentiable_minimum(lambda x: jax.grad(loss)(x, *problem), found.x, solve)
    return theta, found.residual
