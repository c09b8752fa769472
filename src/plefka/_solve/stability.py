"""How far a solution is from losing its stability."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._fixed_point.eigen import lowest_eigenpair
from .._fixed_point.implicit import finite_part, nan_unless, stop_gradient
from .._fixed_point.linear import Operator
from .._fixed_point.minimise import differentiable_minimum
from .._free_energy.mean_field import MeanField
from .._models.model import AbstractModel, check_model
from .._support.arrays import concrete, fixed_noise, inner
from .._support.batching import in_chunks
from .._support.device import on_any_mesh
from .._support.summary import batch_of, span, summary
from ..units._base import uniform_field
from .response import check_arguments, recheck
from .setting import Parameters, bind
from .solution import Solution
from .status import WITHOUT_MEANS, Status


class Stability(eqx.Module):
    """The result of `stability`.

    Attributes:
        eigenvalue: The lowest of D^½ ∇²G D^½, where D is the covariance of independent units. It
            is 1 without couplings, 0 at a transition, and negative at a saddle.
        direction: Its eigenvector, of length 1 and in the shape of the means. For spins, the
            means give way along √(1 - m²) times it. For vectors other than categories, D^½ is
            each unit's Cholesky factor.
    """

    eigenvalue: Float[Array, ""]
    direction: Float[Array, " n *q"]

    @summary
    def __repr__(self) -> str:
        return (
            f"{batch_of(self.eigenvalue.shape)}lowest eigenvalue {span(self.eigenvalue)}, "
            f"direction {span(self.direction)}"
        )


def stability(model: AbstractModel, solution: Solution) -> Stability:
    """The softest mode of the free energy where `solve` stopped on this `model`, with no matrix.

    That may be a saddle, or a point that has not converged; derivatives are NaN there. Clamped
    units are left out. If `solution` failed or is another model's, the call raises `ValueError`,
    or gives NaN under a trace.
    """
    check_arguments(model, solution)
    result, belongs = _stability(model, solution)
    if concrete(belongs) is not None and not belongs:
        check_model(model, values=True)
        if (status := Status(int(solution.status))) in WITHOUT_MEANS:
            raise ValueError(f"The solution has no means. {status.message}")
        raise ValueError("The solution belongs to another model. Call solve on this one.")
    return result


@eqx.filter_jit
@on_any_mesh
def _stability(model: AbstractModel, solution: Solution) -> tuple[Stability, Array]:
    parameters, root, _, belongs = recheck(model, solution)
    at = jax.tree.map(finite_part, (parameters, root.x))
    value, vector = in_chunks(_softest, stop_gradient(at))

    def gradient(y: Array) -> Array:
        # Of a quartic whose minimum lies along the eigenvector, which so gets its derivatives.
        hessian, project = _operators(at)
        inside = project(y)
        return project(hessian(inside)) + (inner(inside, inside) - value - 2) * inside + y

    vector = differentiable_minimum(gradient, vector)
    vector /= jnp.sqrt(jnp.where(jnp.isinf(value), 1, inner(vector, vector)))
    value = _eigenvalue(at, vector, value)
    return Stability(nan_unless(belongs, value), nan_unless(belongs, vector)), belongs


def _softest(at: tuple[Parameters, Array]) -> tuple[Array, Array]:
    project = _operators(at)[1]
    fields = at[0][0].fields
    start = fixed_noise(fields) + uniform_field(fields) / 2
    return lowest_eigenpair(bind(at[0]).hessian(at[1]), start, project)


def _operators(at: tuple[Parameters, Array]) -> tuple[Operator, Operator]:
    """The scaled Hessian in a form that has derivatives, and the projection on what can move."""
    (model, setting), equations = at[0], bind(at[0])
    units, clamp, x, beta = model.units, setting.clamp, at[1], 1 / setting.temperature
    local = clamp.free(equations.beliefs(x).local_fields)
    if not equations.hessian_is_smooth:
        equations, x = MeanField(model, beta, clamp, setting.whole, has_limits=False), local
    deviation = clamp.free(units.deviations_at(units.restrict(local, clamp), beta * model.beta))
    return lambda y: equations.hessian(x)(y), lambda y: units.project(deviation, clamp.free(y))


@eqx.filter_custom_jvp
def _eigenvalue(at: Any, vector: Array, value: Array) -> Array:
    return value


@_eigenvalue.def_jvp
def _eigenvalue_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # By Hellmann and Feynman's theorem, the vector's own change adds nothing.
    at, vector, value = primals
    _, slope = eqx.filter_jvp(
        lambda x: inner(vector, _operators(x)[0](vector)), (at,), tangents[:1]
    )
    return _eigenvalue(*primals), jnp.zeros_like(value) if slope is None else slope
