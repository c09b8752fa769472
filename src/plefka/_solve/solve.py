"""The front door: from a model and a free energy to means and log Z.

`bind` asks the free energy for its equations. By default they are a `MeanField`, whose `means_at`
asks the units for their means, such as tanh, and imposes the clamp. A solver iterates them, and
`differentiable` gives the result its derivatives.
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
    """Find a stable stationary point of a free energy: the means, and an estimate of log Z.

    Works under `jit`, `vmap` and derivatives of any order, which by default are implicit and so
    need no memory for the steps. Concrete bad input raises `ValueError`; traced bad input shows in
    `status`. Check `converged` before you use the result. At strong coupling it is one local
    minimum of many, and `infer` gives a better answer.

    Args:
        model: The model, such as an `Ising`.
        free_energy: The approximation; `TAP()` by default.
        temperature: T > 0. The whole log-weight is divided by it.
        clamp: `(mask, values)`, each of shape `(n,)`. Units where `mask` is true are held at
            their value, and keep their energy in `log_z`. A value is a state, such as ±1.
        init: Means in the shape of the fields, or an earlier solution, to start from.
        solver: `Automatic()` by default, or a named solver, or your own `AbstractUpdateRule`.
        tol: The residual to reach; by default 2e-6 in float32 and 1e-12 in float64, or more
            where couplings far above T make the local fields round coarsely.
        max_steps: The most steps to take.
        history: Whether to keep each step's residual and free energy.
        adjoint: How derivatives are found: `Implicit()` by default, or `Unrolled()`.
        stable: If false, find the stationary point near `init` by Newton's method, whether it is
            a minimum or a saddle. `stability` then tells which.
    """
    free_energy = TAP() if free_energy is None else free_energy
    check_instance(stable, bool | np.bool_, "stable", "False")
    if not stable and (solver is not None or isinstance(adjoint, Unrolled)):
        raise ValueError(
            "stable=False has its own solver and implicit derivatives, since the other solvers "
            "find only minima. Leave out solver and adjoint."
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
    if not is_concrete((model, setting, start, solver, plan)):  # under jit, `plan` is traced
        return solve_traced(model, setting, start, solver, replace(plan, is_cold=init is None))

    # In an eager call one program serves with and without `init`, so the fields stand in for none.
    start, is_cold = model.fields if start is None else start, np.asarray(init is None)
    solution = solve_traced(model, setting, start, solver, replace(plan, is_cold=is_cold))
    status = concrete(solution.status)
    if status == Status.INVALID_INPUT:  # a model edited as a pytree has passed no constructor
        check_model(model, values=True)
    elif status == Status.NO_DISTRIBUTION and model.units.offers("states"):
        raise ValueError(IMPOSSIBLE)
    return solution


def make_plan(
    tol: Any, max_steps: Any, dtype: np.dtype, history: bool = False, adjoint: Any = None
) -> Plan:
    """Check a user's limits on a solver. The plan's `tol` is NaN if the default is wanted."""
    if tol is not None:
        check_non_negative(tol, "tol")
    check_max_steps(max_steps)
    check_instance(history, bool | np.bool_, "history", "True")
    check_instance(adjoint, Implicit | Unrolled | None, "adjoint", "plefka.Unrolled()")
    unrolled, count = isinstance(adjoint, Unrolled), None
    if history or unrolled:
        if not is_concrete(max_steps):
            raise ValueError(
                "max_steps is being traced, but with history or Unrolled it fixes the size of "
                "arrays. Pass a Python number."
            )
        count = int(max_steps)
        check_device_memory(
            4.0 * count * dtype.itemsize, f"Keeping {count:,} steps", "Lower max_steps."
        )
    limits = cast(np.nan if tol is None else tol, dtype), cast(max_steps, np.int32)
    return Plan(*limits, recorded=count if history else None, unrolled=count if unrolled else None)


def check_max_steps(value: Any) -> None:
    """Refuse what is no count of steps."""
    rule = "a whole number from 0 to 2³¹ - 1"
    check_scalar(value, "max_steps", rule, lambda x: 0 <= x < 2**31 and x == np.floor(x))


@eqx.filter_jit
@on_any_mesh
def solve_traced(
    model: AbstractModel, setting: Setting, init: Array | None, solver: AbstractSolver, plan: Plan
) -> Solution:
    """Find the solution, and then give it its derivatives."""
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
    """Solve, and judge the result.

    Return the fixed point, whether it is fit to differentiate, and the fields of the `Solution`
    that have no derivatives.
    """
    parameters, clamp_is_valid = prepare(model, setting)
    frozen = finite, held = stop_gradient(parameters)
    init_is_valid = init is None or finite.units.are_means(init, finite.beta) | plan.is_cold
    valid, failed = run_checks(frozen, clamp_is_valid, init_is_valid)
    exists = has_distribution(finite, held.clamp)
    reachable = reachable_tolerance(frozen)
    plan = replace(plan, tol=jnp.where(jnp.isnan(plan.tol), reachable, plan.tol))
    if plan.unrolled is not None:  # bad input must leave finite numbers for the way back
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
        x = jnp.where(valid & exists, x, jnp.nan)  # which ends the loop at once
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
    # A tolerance too tight to reach still leaves a point that is fit to differentiate.
    trusted = is_close & ~found.unstable
    root = Root(found.x, found.output, found.value, equations.beliefs(found.x))
    report = {"status": status, "steps": found.steps, "residual": stop_gradient(found.residual)}
    return root, trusted, report | {"history": found.history, "_failed_check": failed}
