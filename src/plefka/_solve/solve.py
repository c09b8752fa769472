"""The `solve` function, which turns a model and a free energy into means and log Z.

`bind` gets the equations from the free energy. By default they are a `MeanField`, whose `means_at`
computes the means of the units (tanh for spins) and imposes the clamp. A solver iterates the
equations, and `differentiable` attaches derivatives to the result.
"""

import functools
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from .._fixed_point.adjoints import Implicit, Unrolled
from .._fixed_point.automatic import Automatic
from .._fixed_point.driver import AbstractSolver, Plan
from .._fixed_point.implicit import Root, differentiable, finite_part, nan_unless, stop_gradient
from .._fixed_point.root_finder import RootFinder
from .._free_energy.base import AbstractFreeEnergy, as_means
from .._free_energy.equations import AbstractEquations
from .._free_energy.plefka import TAP
from .._models.clamp import IMPOSSIBLE, as_clamp, has_distribution
from .._models.model import AbstractModel, check_model
from .._support.arrays import cast, concrete, is_concrete
from .._support.batching import in_chunks
from .._support.checks import check_instance, check_non_negative, check_scalar, check_temperature
from .._support.device import on_any_mesh
from .._support.memory import check_device_memory
from .._support.options import option
from .setting import Setting, bind, prepare, reachable_tolerance, run_checks
from .solution import Solution
from .status import WITHOUT_MEANS, Status, first_failure


def solve(
    model: AbstractModel,
    free_energy: AbstractFreeEnergy | None = None,
    *,
    temperature: ArrayLike = 1.0,
    clamp: tuple[ArrayLike, ArrayLike] | None = None,
    init: ArrayLike | Solution | None = None,
    solver: AbstractSolver | None = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = 1000,
    history: bool = False,
    adjoint: Implicit | Unrolled | None = None,
    stable: bool = True,
) -> Solution:
    """Find a local minimum of a free energy, which gives the means and an estimate of log Z.

    Check `converged` before you use the result. At strong coupling the free energy has many local
    minima and `solve` finds only one, so `infer` gives a better answer.

    The function works under `jit` and `vmap`, and can be differentiated to any order. By default it
    uses implicit differentiation, which needs the same memory for any number of steps.

    Args:
        model: The model, such as an `Ising`.
        free_energy: The approximation. The default is `TAP()`.
        temperature: The temperature T > 0. The model's whole log-weight is divided by T.
        clamp: A pair `(mask, values)` of arrays of shape `(n,)`. Units where `mask` is true are
            clamped to their entry of `values`, which must be a state, such as ±1. The energy of the
            clamped units still counts in `log_z`.
        init: The starting point, given as means in the shape of the fields, or as an earlier
            `Solution`.
        solver: The method of iteration: a built-in solver such as `Anderson()`, or a custom
            `AbstractUpdateRule`. The default is `Automatic()`.
        tol: The solver stops when `Solution.residual` is at most this tolerance. The default is
            2e-6 in float32 and 1e-12 in float64. The default is larger when the couplings are much
            larger than T, because large local fields have larger rounding errors.
        max_steps: The maximum number of solver steps.
        history: Whether to record the residual and the free energy at each step.
        adjoint: The method of differentiation: `Implicit()`, which is the default, or `Unrolled()`.
        stable: If false, use Newton's method to find the stationary point near `init`, whether it
            is a minimum or a saddle point. Call `stability` to tell which it is.

    Returns:
        A `Solution` with the means, log Z and a status.

    Raises:
        ValueError: If the input is invalid. Invalid values that are traced, as under `jit` or
            `vmap`, are reported in the solution's `status` instead.

    Examples:
        >>> model = pf.sherrington_kirkpatrick(jax.random.key(0), 12, scale=0.5, field_scale=0.3)
        >>> solution = pf.solve(model)
        >>> print(solution.converged, solution.means.shape)
        True (12,)
        >>> print(f"log Z = {solution.log_z:.2f}")
        log Z = 10.21
    """
    free_energy = TAP() if free_energy is None else free_energy
    check_instance(stable, bool | np.bool_, "stable", "False")
    if not stable and (solver is not None or isinstance(adjoint, Unrolled)):
        raise ValueError(
            "stable=False always uses Newton's method with implicit derivatives, because the other "
            "solvers find only minima. Leave out solver and adjoint."
        )
    solver = solver if solver is not None else Automatic() if stable else RootFinder()
    check_model(model)
    check_instance(free_energy, AbstractFreeEnergy, "free_energy", "plefka.TAP()")
    check_instance(solver, AbstractSolver, "solver", "plefka.Anderson()")
    check_temperature(temperature)
    dtype = model.fields.dtype
    plan = make_plan(tol, max_steps, dtype, history, adjoint)
    conditions = cast(temperature, dtype), as_clamp(clamp, model)
    setting = Setting(free_energy._prepared(model, conditions), *conditions, bool(stable))
    start = None if init is None else as_means(init, model, "init")
    # Under `jit` the plan is traced, even if the other arguments are concrete.
    if not is_concrete((model, setting, start, solver, plan)):
        return solve_traced(model, setting, start, solver, replace(plan, is_cold=init is None))

    # An eager call uses one compiled program with and without `init`. Without it, the fields are
    # passed as a placeholder, and `is_cold` says to ignore them.
    start, is_cold = model.fields if start is None else start, np.asarray(init is None)
    solution = solve_traced(model, setting, start, solver, replace(plan, is_cold=is_cold))
    status = concrete(solution.status)
    # A model that was edited as a pytree has skipped the checks in its constructor.
    if status == Status.INVALID_INPUT:
        check_model(model, values=True)
    elif status == Status.NO_DISTRIBUTION and model.units.offers("states"):
        raise ValueError(IMPOSSIBLE)
    return solution


def make_plan(
    tol: Any, max_steps: Any, dtype: np.dtype, history: bool = False, adjoint: Any = None
) -> Plan:
    """Check the solver options and return them as a `Plan`. A `tol` of None becomes NaN."""
    if tol is not None:
        check_non_negative(tol, "tol")
    check_max_steps(max_steps)
    check_instance(history, bool | np.bool_, "history", "True")
    check_instance(adjoint, Implicit | Unrolled | None, "adjoint", "plefka.Unrolled()")
    unrolled, count = isinstance(adjoint, Unrolled), None
    if history or unrolled:
        if not is_concrete(max_steps):
            raise ValueError(
                "max_steps is being traced, but with history=True or Unrolled it sets the size of "
                "arrays, and so must be static. Pass it as a Python number."
            )
        count = int(max_steps)
        check_device_memory(
            4.0 * count * dtype.itemsize,
            f"Keeping {count:,} steps",
            f"Lower {option('max_steps')}.",
        )
    limits = cast(np.nan if tol is None else tol, dtype), cast(max_steps, np.int32)
    return Plan(*limits, recorded=count if history else None, unrolled=count if unrolled else None)


def check_max_steps(value: Any) -> None:
    """Raise an error if the value is not a valid number of steps."""
    rule = "a whole number from 0 to 2³¹ - 1"
    check_scalar(value, "max_steps", rule, lambda x: 0 <= x < 2**31 and x == np.floor(x))


@eqx.filter_jit
@on_any_mesh
def solve_traced(
    model: AbstractModel, setting: Setting, init: Array | None, solver: AbstractSolver, plan: Plan
) -> Solution:
    """Find the solution and attach its derivatives. This is the compiled part of `solve`."""
    parameters, _ = prepare(model, setting)
    plan = stop_gradient(plan)
    if plan.unrolled is None:
        workspace = setting.whole._workspace(model)
        frozen = stop_gradient((model, setting, init, solver))
        root, trusted, report = in_chunks(_find, *frozen, plan, workspace=workspace)
        root = differentiable(
            bind, parameters, root, trusted, workspace, any_index=not setting.stable
        )
    else:
        root, _, report = _find(model, setting, init, solver, plan)
    finite = functools.reduce(jnp.logical_and, (report["status"] != x.value for x in WITHOUT_MEANS))
    (mask, values), units = parameters[1].clamp, model.units
    local = jnp.where(mask, units.clamping_fields(stop_gradient(values)), root.beliefs.local_fields)
    no_states = jnp.zeros_like(local, shape=(len(local), 0))
    logits = root.beliefs.logits if units.offers("states") else no_states
    means, log_z, local, logits = jax.tree.map(
        functools.partial(nan_unless, finite), (root.output, -root.value, local, logits)
    )
    private = {"_state": stop_gradient(root.x), "_local_fields": local, "_logits": logits}
    return Solution(means, log_z, _setting=setting, **private, **report)


def _find(
    model: AbstractModel, setting: Setting, init: Array | None, solver: AbstractSolver, plan: Plan
) -> tuple[Root, Bool[Array, ""], dict[str, Any]]:
    """Run the solver and determine the status of its result.

    Return the fixed point, a flag that says whether it can be differentiated, and the fields of the
    `Solution` that have no derivatives.
    """
    parameters, clamp_is_valid = prepare(model, setting)
    frozen = finite, conditions = stop_gradient(parameters)
    init_is_valid = init is None or finite.units.are_means(init, finite.beta) | plan.is_cold
    valid, failed = run_checks(frozen, clamp_is_valid, init_is_valid)
    exists = has_distribution(finite, conditions.clamp)
    reachable = reachable_tolerance(frozen)
    plan = replace(plan, tol=jnp.where(jnp.isnan(plan.tol), reachable, plan.tol))
    if plan.unrolled is not None:  # The backward pass needs finite numbers, even for invalid input.
        parameters, init = jax.tree.map(finite_part, (parameters, init))

    def at_temperature(temperature: Array) -> AbstractEquations:
        return bind(eqx.tree_at(lambda p: p[1].temperature, parameters, temperature))

    equations = bind(parameters)
    exists &= equations.is_possible
    if isinstance(plan.is_cold, bool):
        x = equations.start(init)
    else:
        x = jax.lax.cond(plan.is_cold, lambda: equations.start(None), lambda: equations.start(init))
    if plan.unrolled is None:
        x = jnp.where(valid & exists, x, jnp.nan)  # NaN ends the loop at once.
    found = equations.run(solver, at_temperature, x, plan)
    is_close = found.residual <= jnp.maximum(plan.tol, reachable)
    is_stuck = (
        {} if setting.stable else {Status.NOT_FOUND: ~is_close & (found.steps < plan.max_steps)}
    )
    status = first_failure(
        {
            Status.INVALID_INPUT: ~valid,
            Status.NO_DISTRIBUTION: jnp.logical_not(exists),
            Status.NOT_FINITE: ~jnp.isfinite(found.residual + found.value),
            **is_stuck,
            Status.OUT_OF_STEPS: ~(found.residual <= plan.tol),
            Status.UNSTABLE: found.unstable,
            Status.OUTSIDE_VALIDITY: ~found.valid,
        }
    )
    # If `tol` is too tight to reach, a point within the default tolerance can still be
    # differentiated.
    trusted = is_close & ~found.unstable
    root = Root(found.x, found.output, found.value, equations.beliefs(found.x))
    report = {"status": status, "steps": found.steps, "residual": stop_gradient(found.residual)}
    return root, trusted, report | {"history": found.history, "_failed_check": failed}
