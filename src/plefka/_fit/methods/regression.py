"""The code shared by all fits that regress each column on other columns.

Each kind of data supplies a loss and its parameters. The minimisation, the L1 penalty, the missing
values and the implicit derivative are handled here.
"""

import abc
import dataclasses
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._fixed_point.implicit import stop_gradient
from ..._fixed_point.minimise import differentiable_minimum
from ..._fixed_point.quasi_newton import Minimum, Preconditioner, lbfgs
from ..._support.progress import tell_step
from ..data.rows import Rows
from . import imputation
from .estimate import Estimate, FitOptions

_MAX_STEPS = 2000
_PROGRESS = "regression step {step}: the largest gradient component is {residual:.2g}"


class Regression(eqx.Module):
    """A convex loss over rows whose weights sum to 1, as a function of one array of parameters.

    If the data has missing values, they are filled in before the loss is evaluated. The weights are
    then per value instead of per row.
    """

    rows: Any
    centres: Array  # the means or frequencies of the columns, which centre the predictors
    options: FitOptions

    @abc.abstractmethod
    def loss_and_gradient(self, theta: Array) -> tuple[Float[Array, ""], Array]:
        """Return the loss with its L2 penalty, and its gradient among the allowed parameters."""

    @abc.abstractmethod
    def projected(self, theta: Array) -> Array:
        """Return the nearest parameters that have the model's symmetry, gauge and mask."""

    @abc.abstractmethod
    def prepared(self) -> tuple[Array, Preconditioner]:
        """Return the starting parameters, and an approximation of the inverse Hessian."""

    @abc.abstractmethod
    def parts(self, theta: Array) -> tuple[Array, Array]:
        """Return the model's couplings and fields."""

    def l1_factors(self) -> Any:
        """Return the factor on the L1 penalty for each parameter, if the method accepts `l1`."""
        raise NotImplementedError

    def on(self, rows: Rows) -> Self:
        """Return the same regression on other rows."""
        return dataclasses.replace(self, rows=rows)


def regress(problem: Regression) -> Estimate:
    """Minimise the loss of a regression. The result is differentiable in all inputs of the loss.

    The derivatives are correct only if no missing value was sampled. See
    `imputation.without_derivatives`.
    """
    options, frozen = problem.options, stop_gradient(problem)
    l1 = None if options.l1 is None else options.l1 * problem.l1_factors()
    start, preconditioner = frozen.prepared()

    def minimise(rows: Rows, start: Array, reduction: Array | None = None) -> Minimum:
        def evaluate(theta: Array) -> tuple[Array, Array]:
            found = frozen.on(rows).loss_and_gradient(theta)
            if options.tells:
                slope = found[1] if l1 is None else _with_l1(theta, found[1], stop_gradient(l1))
                tell_step(_PROGRESS, jnp.max(jnp.abs(slope)), frozen.options.tol)
            return found

        limits: Any = {"tol": frozen.options.tol, "reduction": reduction, "max_steps": _MAX_STEPS}
        return lbfgs(evaluate, start, preconditioner=preconditioner, l1=stop_gradient(l1), **limits)

    if not problem.rows.has_missing_predictors:
        found, has_settled = minimise(frozen.rows, start), jnp.array(True)
    else:
        rows = imputation.repeated(problem.rows, options.copies)
        found, cells, has_settled = imputation.in_rounds(
            minimise,
            lambda theta: frozen.rows.conditionals(*frozen.parts(theta), frozen.centres),
            stop_gradient(rows),
            start,
            options.key,
        )
        problem = problem.on(imputation.completed(rows, cells))

    def stationarity(theta: Array) -> Array:
        """Return a residual that is zero at the minimum.

        For a parameter that is not allowed, or that the L1 penalty keeps at zero, the residual is
        the parameter itself.
        """
        active = True if l1 is None else (l1 == 0) | (found.x != 0)
        moving = jnp.where(active, problem.projected(theta), 0)
        gradient = problem.loss_and_gradient(moving)[1]
        gradient += 0 if l1 is None else l1 * jnp.sign(found.x)
        return jnp.where(active, gradient, 0) + (theta - moving)

    theta = differentiable_minimum(stationarity, found.x) if options.traced else found.x
    converged = has_settled & (found.residual <= options.tol)
    return Estimate(*problem.parts(problem.projected(theta)), converged, found.residual)


def _with_l1(theta: Array, gradient: Array, l1: Array) -> Array:
    """Return the absolute value of the smallest subgradient of the L1-penalised loss."""
    at_zero = jnp.maximum(jnp.abs(gradient) - l1, 0)
    return jnp.where(theta == 0, at_zero, jnp.abs(gradient + l1 * jnp.sign(theta)))


def by_cell(weights: Array) -> Float[Array, "rows n_or_1"]:
    """Reshape a chunk's weights, given per row or per value, to broadcast against its values."""
    return weights.reshape(len(weights), -1)
