"""Linear response and the Hessian of the Kikuchi free energy, from the linearised equations.

The Hessian with respect to the beliefs b of all regions has entries 1/b, which span too many orders
of magnitude for an iterative solver. The equations use logarithms instead, so their derivatives
stay of order 1.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._fixed_point.linear import Operator
from ..._fixed_point.nonsymmetric import solve_by_runs
from ..._models.model import AbstractModel
from ..._support.arrays import epsilon
from ...units._clamp import Clamp

SOFTNESS = 0.25  # δ in `softened_hessian`
_RATE = 0.25  # This damps the plain updates of the fields, which would otherwise overshoot.

# A function that takes a change of the fields and a state, and returns the step F(x) - x and a
# result for each unit.
Pushed = Callable[[Array, Array], tuple[Array, Array]]


def linear_response(means_at: Pushed, x: Array, clamp: Clamp) -> Array:
    """Return the derivative of the means with respect to the fields, at the solution x."""
    zero = jnp.zeros_like(clamp.values)
    linear = jax.linearize(means_at, zero, x)[1]

    def column(push: Array) -> Array:
        push = clamp.free(push.reshape(zero.shape))
        change = _solve(lambda dx: -linear(zero, dx)[0], linear(push, jnp.zeros_like(x))[0])
        return linear(push, change)[1].ravel()

    matrix = jax.lax.map(column, jnp.eye(zero.size, dtype=x.dtype))
    return ((matrix + matrix.T) / 2).reshape(2 * zero.shape)


def softened_hessian(local_at: Pushed, x: Array, model: AbstractModel, clamp: Clamp) -> Operator:
    """Return a function that multiplies by H/(1 + δH), a softened form of the scaled Hessian H.

    This form equals (C + δ)⁻¹, where C is the scaled covariance. With strong couplings, H has
    eigenvalues of about a million, which are too large for an iterative solver. The eigenvalues of
    the softened form are all below 1/δ. Each product solves one linear system for the changes of
    both the fields and the state. That system stays non-singular at a transition, where the
    covariance diverges. An entry of the means whose variance is almost zero is treated as
    uncoupled.
    """
    units, zero = model.units, jnp.zeros_like(clamp.values)
    (_, local), linear = jax.linearize(local_at, zero, x)
    root = units.covariance_root(units.restrict(local, clamp), model.beta, clamp)
    moves = root.deviation**2 > epsilon(x.dtype) ** 0.75 * jnp.max(root.deviation**2)
    scale = jnp.where(moves, root.deviation, 1)

    def movable(y: Array) -> Array:
        return units.project(root.deviation, y)

    def fields_of(unknowns: Array) -> Array:
        """Return the change of the fields, times the deviations."""
        return scale * unknowns[x.size :].reshape(zero.shape)

    def system(unknowns: Array) -> Array:
        fields = fields_of(unknowns)
        push = jnp.where(moves, movable(fields) / scale, 0)
        step, d_local = linear(push, unknowns[: x.size])
        total = fields + jnp.where(moves, movable(root.deviation * (d_local - push)), 0)
        moved = root.mix(root.mix_transposed(total + SOFTNESS * fields))
        return jnp.concatenate(
            [-step, _RATE * ((moved + fields - movable(fields)) / scale).ravel()]
        )

    def product(y: Array) -> Array:
        goal = jnp.concatenate([jnp.zeros_like(x), _RATE * (root.mix(y) / scale).ravel()])
        idle = (y - movable(y)) / (1 + SOFTNESS)
        return root.mix_transposed(fields_of(_solve(system, goal))) + idle

    return product


def _solve(operator: Operator, rhs: Array) -> Array:
    """Return operator⁻¹ rhs by `solve_by_runs`, in a form that can be differentiated."""
    return jax.lax.custom_linear_solve(operator, rhs, solve_by_runs, solve_by_runs)
