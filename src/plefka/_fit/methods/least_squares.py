"""The fits of Kappen and Rodríguez (eq. 7), which match the off-diagonal covariances."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._fixed_point.implicit import stop_gradient
from ..._fixed_point.minimise import differentiable_minimum, trust_region, unit_diagonal
from ..._fixed_point.quasi_newton import Preconditioner, lbfgs
from ..._support.arrays import epsilon, matmul
from ..._support.linalg import inverse_spd
from ..data.moments import Moments
from .closed_forms import tap_fields, weiss_fields
from .estimate import Estimate, FitOptions, allowed


def weiss_lsq(moments: Moments, options: FitOptions) -> Estimate:
    """Solve eq. 7 with the linear response of the Weiss equations.

    Only the predicted variances are unknown. They must make the diagonal of the inverse covariance
    equal to 1/v, where v = 1 - m². With the covariance A in units of √v, the solution minimises the
    convex function tr A - log det A over the diagonal of A.
    """
    m = moments.means
    scale = jnp.sqrt(jnp.outer(1 - m**2, 1 - m**2))
    correlation = allowed(moments.covariance / scale, options)

    frozen = stop_gradient(correlation)
    variances, found = trust_region(
        lambda x: unit_diagonal(frozen, x), jnp.full_like(m, 2), options.tol
    )
    variances = differentiable_minimum(lambda x: unit_diagonal(correlation, x).gradient, variances)
    couplings = allowed(-inverse_spd(correlation + jnp.diag(variances)) / scale, options)
    residual = jnp.max(jnp.abs(found.gradient))
    return Estimate(couplings, weiss_fields(couplings, m), residual <= options.tol, residual)


def tap_lsq(moments: Moments, options: FitOptions) -> Estimate:
    """Solve eq. 7 with the linear response of the TAP equations.

    At strong coupling the equation has no solution, so this minimises its squared residual,
    starting from W = 0.
    """
    deviations = jnp.sqrt(1 - moments.means**2)
    scale = jnp.outer(deviations, deviations)

    def mismatch(x: Array, moments: Moments, scale: Array) -> Array:
        m, w = moments.means, allowed(x, options) / scale
        v = 1 - m**2
        hessian = jnp.diag(1 / v + matmul(w**2, v)) - w - 2 * jnp.outer(m, m) * w**2  # eq. 5
        return allowed(inverse_spd(hessian) - moments.covariance, options)

    def loss(x: Array, moments: Moments, scale: Array) -> Array:
        idle = x - allowed(x, options)  # This term keeps the Hessian regular in unused directions.
        return (jnp.sum(mismatch(x, moments, scale) ** 2) + jnp.sum(idle**2)) / 2

    # The unknowns are W√(vᵢvⱼ), in which the Hessian at W = 0 is diagonal, with entries vᵢvⱼ.
    frozen = stop_gradient((moments, scale))
    found = lbfgs(
        lambda x: jax.value_and_grad(loss)(x, *frozen),
        jnp.zeros_like(frozen[1]),
        tol=options.tol * jnp.max(frozen[1]) ** 2,
        max_steps=3000,
        longest=0.05,
        preconditioner=Preconditioner(lambda _, gradient: gradient / frozen[1] ** 2),
    )
    x = differentiable_minimum(lambda x: jax.grad(loss)(x, moments, scale), found.x)
    couplings, errors = allowed(x, options) / scale, jnp.abs(mismatch(found.x, *frozen))
    rootless = jnp.sum(errors > 3 * epsilon(x.dtype) ** 0.5 * frozen[1] + 100 * options.tol) // 2
    fields = tap_fields(couplings, moments.means)
    return Estimate(couplings, fields, found.residual <= options.tol, errors.max(), rootless)
