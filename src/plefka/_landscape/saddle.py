"""The search for the transition state between two minima of a free energy."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._fixed_point.driver import Plan
from .._fixed_point.implicit import nan_unless, stop_gradient
from .._fixed_point.problem import AbstractProblem
from .._fixed_point.string_method import ClimbingString
from .._models.model import AbstractModel
from .._solve.response import check_arguments, recheck
from .._solve.setting import bind, prepare
from .._solve.solution import Solution
from .._solve.solve import make_plan, solve_traced
from .._solve.stability import find_modes
from .._solve.status import WITHOUT_MEANS, Status
from .._support.arrays import concrete, epsilon, peak, with_members
from .._support.device import on_any_mesh


def saddle(
    model: AbstractModel,
    solution_a: Solution,
    solution_b: Solution,
    *,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = 5000,
) -> Solution:
    """Find the transition state between two minima of a free energy.

    The transition state is the highest point on a path of steepest descent that joins the minima,
    and it has exactly one unstable direction. The height of the barrier from the first minimum, in
    units of T, is `solution_a.log_z - saddle(...).log_z`.

    The path is found by relaxing the straight line between the minima (the climbing string method).
    In a rugged landscape, another path may therefore have a lower barrier.

    Args:
        model: The model that both solutions come from.
        solution_a: A minimum from `solve`. The search uses its free energy, temperature and clamp.
        solution_b: A different minimum, found with the same free energy, temperature and clamp.
        tol: The residual to reach, with the same default as in `solve`.
        max_steps: The maximum number of steps. Each step evaluates the equations at 17 points of
            the path.

    Returns:
        A `Solution` at the saddle, with implicit derivatives. If no such saddle was found, its
            `status` says so, and its means and `log_z` are NaN.
    """
    for solution in (solution_a, solution_b):
        check_arguments(model, solution)
    if len({jax.tree.structure(x._setting) for x in (solution_a, solution_b)}) > 1:
        raise ValueError(_OTHER_CONDITIONS)
    plan = make_plan(tol, max_steps, model.fields.dtype)
    found, are_minima, are_distinct = _saddle(model, solution_a, solution_b, plan)
    if concrete(are_minima) is not None and not are_minima:
        for name, solution in (("solution_a", solution_a), ("solution_b", solution_b)):
            if (status := Status(int(solution.status))) not in _SETTLED:
                raise ValueError(f"{name} is not a minimum. {status.message}")
        raise ValueError(_OTHER_CONDITIONS)
    if concrete(are_distinct) is not None and not are_distinct:
        raise ValueError(
            "The two solutions are the same minimum. Find a different one by passing another init "
            "to solve, or by calling minima."
        )
    return found


_SETTLED = (Status.CONVERGED, Status.OUTSIDE_VALIDITY)
_OTHER_CONDITIONS = (
    "The solutions must both be minima of this model, with the same free energy, temperature and "
    "clamp. Call solve twice, changing only init."
)


@eqx.filter_jit
@on_any_mesh
def _saddle(
    model: AbstractModel, first: Solution, second: Solution, plan: Plan
) -> tuple[Solution, Array, Array]:
    """Return the saddle, whether the two solutions are minima, and whether they differ."""
    setting, eps = first._setting, epsilon(model.fields.dtype)
    frozen, a, b = stop_gradient((model, first, with_members(second, _setting=setting)))
    parameters = prepare(frozen, a._setting)[0]
    if not isinstance(bind(parameters), AbstractProblem):
        raise ValueError(
            f"{type(setting.free_energy).__name__} sums over all minima, and so has no barrier "
            "between them. Use a free energy such as Weiss, TAP or Bethe."
        )
    are_minima = recheck(frozen, a)[2] & recheck(frozen, b)[2]
    if not setting.stable:  # With `stable=False`, a converged solution may be a saddle.
        are_minima &= (_lowest(parameters, a, 1)[0] > 0) & (_lowest(parameters, b, 1)[0] > 0)
    are_distinct = peak(a.means - b.means) > 10 * eps**0.5
    init = jnp.where(are_minima & are_distinct, a.means, jnp.nan)
    search = with_members(setting, stable=False)
    top = solve_traced(model, search, init, ClimbingString(a._state, b._state), plan)

    values, margin = _lowest(parameters, top, 2), eps**0.5
    is_above = top.log_z <= jnp.minimum(a.log_z, b.log_z) + 100 * eps * (1 + jnp.abs(a.log_z))
    is_pass = (values[0] < 0) & (values[1] > -margin) & is_above
    is_settled = top.converged | (top.status == Status.OUTSIDE_VALIDITY.value)
    status = jnp.where(is_settled & ~is_pass, np.int32(Status.NOT_FOUND), top.status)
    parts = {name: getattr(top, name) for name in ("means", "log_z", "_local_fields", "_logits")}
    parts = jax.tree.map(lambda x: nan_unless(is_settled & is_pass, x), parts)
    return with_members(top, status=status, **parts), are_minima, are_distinct


def _lowest(parameters: tuple, solution: Solution, k: int) -> Array:
    needed = ~jnp.isin(solution.status, np.array(WITHOUT_MEANS, np.int32))
    return find_modes((parameters, solution._state), k, needed=needed).values
