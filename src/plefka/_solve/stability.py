"""The stability of a solution, measured by the lowest eigenvalues of the free energy's Hessian."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._fixed_point.eigen import lowest_eigenpairs
from .._fixed_point.gmres import solve_general
from .._fixed_point.implicit import finite_part, nan_unless, stop_gradient
from .._fixed_point.linear import Operator, solve_spd
from .._fixed_point.minimise import differentiable_minimum
from .._free_energy.mean_field import MeanField
from .._models.model import AbstractModel, check_model
from .._support.arrays import concrete, epsilon, fixed_noise, inner
from .._support.batching import in_chunks
from .._support.checks import check_count
from .._support.device import on_any_mesh
from .._support.memory import check_device_memory
from .._support.summary import batch_of, span, summary
from ..units._base import uniform_field
from .response import check_arguments, recheck
from .setting import Parameters, bind
from .solution import Solution
from .status import WITHOUT_MEANS, Status


class Stability(eqx.Module):
    """The result of `stability`: the lowest eigenpairs of the free energy's scaled Hessian.

    The scaled Hessian is Sᵀ ∇²G S, where G is the free energy and SSᵀ is the covariance of
    independent units with the same means. For scalar units, S is the diagonal matrix of standard
    deviations. For categorical units with probabilities p, it is diag(√p)(I - √p √pᵀ). For other
    vector units, it is the Cholesky factor of each unit's covariance.

    Attributes:
        eigenvalue: The lowest eigenvalue. It is 1 without couplings, 0 at a transition, and
            negative at a saddle point.
        direction: The eigenvector that belongs to `eigenvalue`, with length 1 and in the shape of
            the means. For spins, the corresponding change of the means is √(1 - m²) times this
            vector.
        eigenvalues: The `k` lowest eigenvalues, in ascending order.
        directions: The orthonormal eigenvectors, with one row for each of the `eigenvalues`.
    """

    eigenvalue: Float[Array, ""]
    direction: Float[Array, " n *q"]
    # These are the other k - 1 eigenvalues and their eigenvectors.
    _higher: tuple[Array, Array] | None = eqx.field(default=None, repr=False)

    @property
    def eigenvalues(self) -> Float[Array, " k"]:
        """The `k` lowest eigenvalues, in ascending order.

        If `k` exceeds the number of directions in which the means can move, for example because
        some units are clamped, the extra eigenvalues are infinite.
        """
        return self._with_higher(self.eigenvalue, 0)

    @property
    def directions(self) -> Float[Array, "k n *q"]:
        """The orthonormal eigenvectors, with one row for each of the `eigenvalues`."""
        return self._with_higher(self.direction, 1)

    def _with_higher(self, lowest: Array, part: int) -> Array:
        axis = self.eigenvalue.ndim  # The new axis comes after any batch axes.
        higher = [] if self._higher is None else [self._higher[part]]
        return jnp.concatenate([jnp.expand_dims(lowest, axis), *higher], axis)

    @summary
    def __repr__(self) -> str:
        higher = "" if self._higher is None else f"the next {span(self._higher[0])}, "
        return (
            f"{batch_of(self.eigenvalue.shape)}lowest eigenvalue {span(self.eigenvalue)}, "
            f"{higher}direction {span(self.direction)}"
        )


def stability(model: AbstractModel, solution: Solution, *, k: int = 1) -> Stability:
    """Find the lowest eigenvalues and eigenvectors of the free energy's Hessian at a solution.

    The solution is stable if the lowest eigenvalue is positive. The number of negative eigenvalues
    is the index of a saddle point. The Hessian is scaled as described in `Stability`, and only its
    products with vectors are needed. Clamped units are left out.

    Args:
        model: The model that was solved.
        solution: The result of `solve` on this model. An unconverged solution is accepted, but the
            derivatives of the result are then NaN.
        k: The number of eigenvalues to find.

    Returns:
        A `Stability` with the `k` lowest eigenvalues and their eigenvectors.

    Raises:
        ValueError: If the solution's means are NaN, or the solution belongs to another model. Under
            `jit` or `vmap`, the result is NaN instead.

    Examples:
        For two spins with coupling W and no field, naive mean field has the eigenvalue 1 - W/T.

        >>> model = pf.Ising([[0.0, 0.8], [0.8, 0.0]])
        >>> solution = pf.solve(model, pf.Weiss())
        >>> print(f"{pf.stability(model, solution).eigenvalue:.2f}")
        0.20
    """
    check_arguments(model, solution)
    if check_count(k, "k") > model.fields.size:
        raise ValueError(f"k is {k}, but the means have only {model.fields.size} entries. Lower k.")
    check_device_memory(4.0 * k * model.fields.nbytes, f"Finding {k:,} eigenvectors", "Lower k.")
    result, belongs = _stability(model, solution, int(k))
    if concrete(belongs) is not None and not belongs:
        check_model(model, values=True)
        if (status := Status(int(solution.status))) in WITHOUT_MEANS:
            raise ValueError(f"The solution has no means. {status.message}")
        raise ValueError("The solution belongs to another model. Call solve on this model.")
    return result


@eqx.filter_jit
@on_any_mesh
def _stability(model: AbstractModel, solution: Solution, k: int) -> tuple[Stability, Array]:
    parameters, root, _, belongs = recheck(model, solution)
    at = parameters, root.x
    values, vectors = (nan_unless(belongs, x) for x in with_derivatives(at, find_modes(at, k)))
    return Stability(values[0], vectors[0], (values[1:], vectors[1:]) if k > 1 else None), belongs


State = tuple[Parameters, Array]  # a state x, with the parameters of its equations


class Modes(NamedTuple):
    """The lowest eigenvalues of the equations' `hessian`, and their eigenvectors."""

    values: Float[Array, " k"]
    vectors: Float[Array, "k n *q"]


def find_modes(at: State, k: int, *, needed: Any = True, guess: Array | None = None) -> Modes:
    """Return the k lowest eigenpairs of the scaled Hessian, without derivatives.

    `guess` is a vector close to the lowest eigenvector. If `needed` is false, most of the work is
    skipped and the result is NaN.
    """
    return in_chunks(_softest, jax.tree.map(finite_part, stop_gradient(at)), k, needed, guess)


def smoothed(at: State, modes: Modes) -> Modes:
    """Recompute the eigenvalues with the Hessian that `with_derivatives` differentiates.

    Unless the equations have `hessian_is_smooth`, that is not the Hessian that `find_modes` uses,
    and the two can differ away from a solution.
    """
    if bind(frozen := stop_gradient(at[0])).hessian_is_smooth:
        return modes
    hessian = _operators((frozen, stop_gradient(at[1])))[0]
    return modes._replace(values=jax.vmap(lambda y: inner(y, hessian(y)))(modes.vectors))


def with_derivatives(at: State, modes: Modes) -> Modes:
    """Make `modes`, the eigenpairs found at the state `at`, a differentiable function of `at`.

    If the equations have a `hessian_softness`, also convert the eigenvalues back to those of the
    true Hessian.
    """
    at, solve = (
        jax.tree.map(finite_part, at),
        solve_spd if len(modes.values) == 1 else solve_general,
    )

    def attach(value: Array, vector: Array) -> tuple[Array, Array]:
        def gradient(y: Array) -> Array:
            # This is the gradient of a quartic function that has a stationary point along each
            # eigenvector, and its minimum along the lowest eigenvector.
            hessian, project = _operators(at)
            inside = project(y)
            return project(hessian(inside)) + (inner(inside, inside) - value - 2) * inside + y

        vector = differentiable_minimum(gradient, vector, solve)
        size = inner(vector, vector)
        vector /= jnp.sqrt(jnp.where(size == 0, 1, size))
        return _eigenvalue(at, vector, value), vector

    found = jax.vmap(attach)(*map(finite_part, modes))
    values = found[0]
    if softness := bind(at[0]).hessian_softness:
        values /= jnp.maximum(1 - softness * values, epsilon(values.dtype))
    values = jnp.where(jnp.isfinite(modes.values), values, modes.values)
    return Modes(values, jnp.where(jnp.isnan(modes.vectors), jnp.nan, found[1]))


def _softest(at: State, k: int, needed: Any, guess: Any) -> Modes:
    fields = at[0][0].fields
    start = fixed_noise(jnp.broadcast_to(fields, (k, *fields.shape)))
    start += uniform_field(fields)[None] / 2
    if guess is not None:  # Keep the noise, because another eigenvector may have become the lowest.
        start += 100 * fields.size**0.5 * guess[None]
    equations = bind(at[0])
    hessian = equations.hessian(at[1])
    # The softened Hessian H/(1 + δH) comes from the linearised equations, so it is symmetric only
    # at a solution.
    if equations.hessian_softness:
        hessian = _symmetric_part(hessian)
    return Modes(*lowest_eigenpairs(hessian, start, _operators(at)[1], k, needed))


def _symmetric_part(operator: Operator) -> Operator:
    return lambda y: (operator(y) + jax.linear_transpose(operator, y)(y)[0]) / 2


def _operators(at: State) -> tuple[Operator, Operator]:
    """Return a differentiable product with the scaled Hessian, and a projection.

    The projection is onto the directions in which the means can move.
    """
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
    # By the Hellmann-Feynman theorem, the change of the eigenvector does not contribute.
    at, vector, value = primals
    _, slope = eqx.filter_jvp(
        lambda x: inner(vector, _operators(x)[0](vector)), (at,), tangents[:1]
    )
    return _eigenvalue(*primals), jnp.zeros_like(value) if slope is None else slope
