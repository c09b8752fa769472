"""Searches for critical points and for the coexistence of two phases.

Each search solves the family's equations together with one more equation, which determines the
parameter.
"""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._fixed_point.driver import Plan, Run, begin
from .._fixed_point.gmres import linearised, solve_general
from .._fixed_point.implicit import Root, differentiable, finite_part, nan_unless, stop_gradient
from .._fixed_point.problem import Point
from .._fixed_point.root_finder import RootFinder
from .._free_energy.base import AbstractFreeEnergy
from .._solve.solve import make_plan
from .._solve.stability import find_modes, smoothed, with_derivatives
from .._solve.status import Status, describe_statuses, first_failure
from .._support.arrays import cast, epsilon, peak
from .._support.batching import in_chunks, repeat_while
from .._support.device import on_any_mesh
from .._support.summary import batch_of, span, summary
from .family import Family, as_family, as_start

_WINDOW = 4
_UNSATURATED = 2.0  # A second attempt starts from a state whose largest entry is this.


class Transition(eqx.Module):
    """The result of `critical_point` or `coexistence`: the location of a phase transition.

    `parameter`, `means` and `log_z` can be differentiated with respect to the arrays from which
    `family` builds the model. All three are NaN if the search failed. The status `OUTSIDE_VALIDITY`
    means that the point was found, but that the approximation cannot be trusted there.

    Attributes:
        parameter: The value of the parameter, which is the argument of `family`, at the transition.
        means: The means of the units at the transition. For `coexistence`, there is a first axis of
            length two for the two phases.
        log_z: The estimate of log Z at the transition, which is minus the free energy G. For
            `coexistence`, both phases have this value.
        status: A `Status` code.
        steps: The number of Newton steps taken.
        converged: True if the status is `CONVERGED`.
    """

    parameter: Float[Array, ""]
    means: Float[Array, "..."]
    log_z: Float[Array, ""]
    status: Int[Array, ""]
    steps: Int[Array, ""]

    @property
    def converged(self) -> Bool[Array, ""]:
        """A flag that is true if the transition was found and the approximation is valid there."""
        return self.status == Status.CONVERGED.value

    @summary
    def __repr__(self) -> str:
        return (
            f"{batch_of(self.status.shape)}{describe_statuses(self.status)}; parameter "
            f"{span(self.parameter)}, log Z {span(self.log_z)}, means {span(self.means)}"
        )


def critical_point(
    family: Callable,
    near: ArrayLike,
    free_energy: AbstractFreeEnergy | None = None,
    *,
    init: Any = None,
    clamp: tuple[ArrayLike, ArrayLike] | None = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = 200,
) -> Transition:
    """Find the value of a parameter at which a solution loses its stability.

    At that value, the lowest eigenvalue of `stability` is zero. This happens at a fold, such as a
    spinodal, and where a symmetry breaks. A symmetry-breaking point exists only while the model has
    the symmetry, so its derivatives are meaningful only in directions that preserve the symmetry.

    Args:
        family: A function that takes a scalar parameter and returns a model, or a pair
            `(model, temperature)`. It must work under `jit`.
        near: An initial guess of the parameter. If you pass `init`, the solution that it selects
            need not exist at this value.
        free_energy: The approximation, `TAP()` by default.
        init: Means, or a `Solution`, on the branch to follow. By default the search starts from the
            solution that `solve` finds at `near`.
        clamp: A pair `(mask, values)` that fixes the units where `mask` is true, as in `solve`.
        tol: The residual to reach, with the same default as in `solve`.
        max_steps: The maximum number of Newton steps.

    Returns:
        A `Transition` with the critical value of the parameter, and the means and log Z there.

    Examples:
        In naive mean field, the Curie temperature is the sum of the couplings of one spin.

        >>> magnet = pf.Ising(0.5 * (1 - jnp.eye(4)))
        >>> found = pf.critical_point(lambda t: (magnet, t), 2.0, pf.Weiss(), init=np.zeros(4))
        >>> print(f"{found.parameter:.2f}")
        1.50
    """
    bound, model = as_family(family, near, "near", free_energy, clamp)
    dtype = model.fields.dtype
    plan = make_plan(tol, max_steps, dtype)
    return _locate(_Critical, bound, cast(near, dtype), as_start(init, model), plan)


def coexistence(
    family: Callable,
    near: ArrayLike,
    free_energy: AbstractFreeEnergy | None = None,
    *,
    init: tuple[Any, Any],
    clamp: tuple[ArrayLike, ArrayLike] | None = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = 200,
) -> Transition:
    """Find the value of a parameter at which two different minima have the same free energy.

    This is the location of a first-order phase transition.

    Args:
        family: A function that takes a scalar parameter and returns a model, or a pair
            `(model, temperature)`. It must work under `jit`.
        near: An initial guess of the parameter, ideally a value at which both phases exist.
        free_energy: The approximation, `TAP()` by default.
        init: A pair with a starting point for each phase: either means near that phase, or a
            `Solution`.
        clamp: A pair `(mask, values)` that fixes the units where `mask` is true, as in `solve`.
        tol: The residual to reach, with the same default as in `solve`.
        max_steps: The maximum number of Newton steps.

    Returns:
        A `Transition` with the value of the parameter, the means of both phases, and their log Z.
    """
    bound, model = as_family(family, near, "near", free_energy, clamp)
    if not isinstance(init, tuple | list) or len(init) != 2 or any(x is None for x in init):
        raise ValueError("init must give a start for both phases. Pass init=(means_a, means_b).")
    starts = jnp.stack([as_start(x, model, f"init[{i}]") for i, x in enumerate(init)])  # type: ignore[misc]
    plan = make_plan(tol, max_steps, starts.dtype)
    return _locate(_Coexisting, bound, cast(near, starts.dtype), starts, plan)


class _AbstractExtended(eqx.Module):
    """A fixed-point problem whose unknowns z are a solver state and the parameter, in one vector.

    The last unknown and the last equation are scaled to have as much weight as all the others
    together.
    """

    family: Family
    unit: Float[Array, ""]  # The parameter is this value times the last unknown.
    shape: tuple[int, ...] = eqx.field(static=True)  # the shape of the solver state
    # This is what `evaluate` saved at the root, so that derivatives need not search for it again.
    known: Any = None

    @staticmethod
    @abc.abstractmethod
    def first_state(family: Family, near: Array, init: Any) -> tuple[Array, Bool[Array, ""]]:
        """Return the state to start from, and whether the input is valid."""

    @abc.abstractmethod
    def solution(self, x: Array, parameter: Array) -> Point:
        """Evaluate the family's fixed-point equations, without the extra equation."""

    @abc.abstractmethod
    def condition(self, point: Point, parameter: Array) -> tuple[Float[Array, ""], Any]:
        """Return the value of the extra equation, and any data to save for the derivatives.

        The value is zero at the transition, and of order 1 elsewhere.
        """

    @abc.abstractmethod
    def judge(self, x: Array, parameter: Array, needed: Array) -> tuple[Array, Array]:
        """Return whether a root is the requested type of transition, and whether it is valid."""

    def split(self, z: Array) -> tuple[Array, Array]:
        """Split z into the solver state and the parameter."""
        return z[:-1].reshape(self.shape), self.unit * z[-1]

    def evaluate(self, z: Array) -> Point:
        x, parameter = self.split(z)
        point = self.solution(x, parameter)
        gap, saved = self.condition(point, parameter)
        step = jnp.append(point.step, max(x.size, 1) ** 0.5 * gap)
        residual = jnp.maximum(point.residual, jnp.abs(jax.lax.stop_gradient(gap)) / 4)
        return Point(z, step, jnp.ones_like(gap), parameter, jnp.zeros_like(gap), residual, saved)

    def solve_linear(self, z: Array, rhs: Array, *, transpose: bool) -> Array:
        return solve_general(linearised(self, z, transpose=transpose), rhs)


class _Critical(_AbstractExtended):
    """The system for a critical point, whose last equation sets the lowest eigenvalue to zero."""

    @staticmethod
    def first_state(family: Family, near: Array, init: Any) -> tuple[Array, Bool[Array, ""]]:
        x = family.minimum(near, None).x if init is None else family.equations(near).start(init)
        return x, family.is_valid_input(near, init)

    def solution(self, x: Array, parameter: Array) -> Point:
        return self.family.evaluate(x, parameter)

    def condition(self, point: Point, parameter: Array) -> tuple[Float[Array, ""], Any]:
        at, modes = (self.family.at(parameter), point.x), self.known
        if modes is None:
            modes = smoothed(at, find_modes(at, 1, needed=point.residual >= 0))
        return with_derivatives(at, modes).values[0], modes

    def judge(self, x: Array, parameter: Array, needed: Array) -> tuple[Array, Array]:
        is_wanted = self.family.turns_unstable(x, parameter, self.known.vectors[0])
        return is_wanted, self.family.examine(x, parameter, needed).valid

    def solve_linear(self, z: Array, rhs: Array, *, transpose: bool) -> Array:
        # Where a symmetry breaks, the system is singular, but it is regular on the subspace of
        # symmetric states. GMRES stays in that subspace if the right-hand side lies in it. A
        # cotangent need not, so it is first projected onto the range. That changes no derivative in
        # a direction that preserves the symmetry.
        operator, eps = linearised(self, z, transpose=transpose), epsilon(z.dtype)
        if not transpose:
            return solve_general(operator, rhs)
        accuracies = jnp.array([eps**0.75, eps**0.6, 10 * eps**0.6], z.dtype)

        def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            """Solve directly in round 0. If that fails, project in round 1 and solve in round 2."""
            last, number = carry
            target = jnp.select([number == 0, number == 1], [rhs, operator(rhs)], last)
            found = solve_general(operator, target, accuracies[number])
            return found, jnp.where((number == 0) & ~jnp.isnan(found[0]), 3, number + 1)

        first = rhs, jnp.zeros_like(rhs, jnp.int32, shape=())
        return repeat_while(lambda carry: carry[1] < 3, attempt, first, is_long=True)[0]


class _Coexisting(_AbstractExtended):
    """The system for two coexisting phases, whose last equation equates their free energies.

    The solver state is the stack of the two phases' states.
    """

    @staticmethod
    def first_state(family: Family, near: Array, init: Any) -> tuple[Array, Bool[Array, ""]]:
        minima = jax.vmap(family.minimum, (None, 0))(near, init)
        # If one phase does not exist at `near`, its given means are the better start.
        given = jax.vmap(family.equations(near).start)(init)
        x = jnp.where(_differ(minima.output), minima.x, given)
        return x, jax.vmap(family.is_valid_input, (None, 0))(near, init).all()

    def solution(self, x: Array, parameter: Array) -> Point:
        points = jax.vmap(self.family.evaluate, (0, None))(x, parameter)
        return points._replace(
            value=points.value.mean(), residual=points.residual.max(), saved=points.value
        )

    def condition(self, point: Point, parameter: Array) -> tuple[Float[Array, ""], Any]:
        size = point.output.shape[1] + jnp.abs(point.value)
        return (point.saved[0] - point.saved[1]) / size, None

    def judge(self, x: Array, parameter: Array, needed: Array) -> tuple[Array, Array]:
        found = jax.vmap(self.family.examine, (0, None, None))(x, parameter, needed)
        return _differ(found.output) & ~found.unstable.any(), found.valid.all()


def _differ(means: Float[Array, "2 n *q"]) -> Bool[Array, ""]:
    """Return whether two solutions are further apart than rounding allows near a critical point."""
    return peak(means[0] - means[1]) > 4 * epsilon(means.dtype) ** 0.25


@eqx.filter_jit
@on_any_mesh
def _locate(
    kind: type[_AbstractExtended], family: Family, near: Array, init: Any, plan: Plan
) -> Transition:
    """Solve the extended equations, and attach implicit derivatives to the root."""
    frozen = stop_gradient((family, near, init, plan))
    x, z, unit, known, status, steps = in_chunks(_search, kind, *frozen)
    found = (status == Status.CONVERGED.value) | (status == Status.OUTSIDE_VALIDITY.value)
    system = kind(family, unit, x.shape, known)
    z = differentiable(lambda x: x, system, Root(z, unit * z[-1], 0 * unit), found).x
    system = jax.tree.map(finite_part, system)
    x, parameter = system.split(z)
    point = system.solution(x, parameter)
    parameter, means, log_z = (
        nan_unless(found, x) for x in (parameter, point.output, -point.value)
    )
    return Transition(parameter, means, log_z, status, steps)


def _search(
    kind: type[_AbstractExtended], family: Family, near: Array, init: Any, plan: Plan
) -> tuple[Any, ...]:
    """Search for the transition, with no derivatives.

    Return the starting state, the root z, the system's `unit` and `known`, the status and the
    number of steps.
    """
    x, is_valid = kind.first_state(family, near, init)
    # Fields, couplings and temperatures are all energies, for which T is the natural scale.
    scale = jnp.maximum(jnp.abs(near), family.at(near)[1].temperature)
    unit = jnp.where(is_valid, scale, 1) / max(x.size, 1) ** 0.5
    system, start = kind(family, unit, x.shape), jnp.append(x, near / unit)
    enough, reach = family.tolerance(near, plan.tol), start.size**0.5 / 5
    rule = RootFinder(enough, last_reach=reach, window=_WINDOW)
    # Where the means are saturated, the last equation is flat and Newton's method may be stuck. A
    # second attempt then starts from weaker local fields.
    softened = jnp.append(x * jnp.minimum(1, _UNSATURATED / peak(x)), near / unit)
    starts = jnp.where(is_valid, jnp.stack([start, softened]), jnp.nan)

    def attempt(carry: tuple[Run, Array]) -> tuple[Run, Array]:
        before, number = carry
        run = rule.find(system, starts[number], Plan(0 * unit, plan.max_steps - before.steps))
        run = run._replace(steps=before.steps + run.steps)
        is_stuck = ~(run.point.residual <= enough) & (run.steps < plan.max_steps)
        return run, jnp.where(is_stuck & (peak(x) > _UNSATURATED), number + 1, 2)

    blank = begin(system, start, plan)
    point, steps, _ = repeat_while(
        lambda carry: carry[1] < 2, attempt, (blank, blank.steps), is_long=True
    )[0]
    root, parameter = system.split(point.x)
    is_root = point.residual <= family.tolerance(parameter, plan.tol)
    is_wanted, holds = kind(family, unit, x.shape, point.saved).judge(root, parameter, is_root)
    status = first_failure(
        {
            Status.INVALID_INPUT: ~is_valid,
            Status.OUT_OF_STEPS: ~is_root & (steps >= plan.max_steps),
            Status.NOT_FOUND: ~(is_root & is_wanted & family.is_valid_input(parameter)),
            Status.OUTSIDE_VALIDITY: ~holds,
        }
    )
    # A failed search keeps its start, at which the family has finite derivatives.
    z = jnp.where(is_root, point.x, finite_part(start))
    return (
        x,
        z,
        unit,
        jax.tree.map(finite_part, point.saved),
        status,
        jnp.maximum(steps, np.int32(0)),
    )
