"""The front door: from a model and a free energy to means and log Z."""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from .._fixed_point.adjoints import Implicit, Unrolled
from .._fixed_point.automatic import Automatic
from .._fixed_point.driver import AbstractSolver, History, Plan
from .._fixed_point.implicit import Root, differentiable, finite_part, nan_unless, stop_gradient
from .._fixed_point.problem import AbstractProblem
from .._free_energy.base import AbstractFreeEnergy, as_means, prepared, workspace_of
from .._free_energy.plefka import TAP
from .._models.base import AbstractModel, check_model, system_of
from .._models.clamp import as_clamp
from .._models.system import IMPOSSIBLE
from .._support.arrays import cast, concrete, is_concrete
from .._support.batching import in_chunks
from .._support.checks import check_instance, check_non_negative, check_scalar, check_temperature
from .._support.memory import check_device_memory
from .._support.sharding import on_any_mesh
from .setting import Setting, are_valid, bind, prepare, reachable_tolerance
from .solution import Solution
from .status import WITHOUT_MEANS, Status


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
    """
    free_energy = TAP() if free_energy is None else free_energy
    solver = Automatic() if solver is None else solver
    check_model(model)
    check_instance(free_energy, AbstractFreeEnergy, "free_energy", "plefka.TAP()")
    check_instance(solver, AbstractSolver, "solver", "plefka.Anderson()")
    check_temperature(temperature)
    dtype = model.fields.dtype
    plan = _plan(tol, max_steps, history, adjoint, dtype)
    conditions = cast(temperature, dtype), as_clamp(clamp, model)
    setting = Setting(prepared(free_energy, model, conditions), *conditions)
    start = _Start(None if init is None else as_means(init, model, "init"))
    if not is_concrete((model, setting, start, solver, plan)):  # under jit, `plan` is traced
        return _solve(model, setting, start, solver, plan)

    # In an eager call, one program serves with and without `init`.
    start = _Start(model.fields if init is None else start.means, np.asarray(init is not None))
    solution = _solve(model, setting, start, solver, plan)
    status = concrete(solution.status)
    if status == Status.INVALID_INPUT:  # a model edited as a pytree has passed no constructor
        check_model(model, values=True)
    elif status == Status.NO_DISTRIBUTION and system_of(model).law.offers("states"):
        raise ValueError(IMPOSSIBLE)
    return solution


def _plan(tol: Any, max_steps: Any, history: bool, adjoint: Any, dtype: np.dtype) -> Plan:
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
    return Plan(*limits, False, count if history else None, count if unrolled else None)


def check_max_steps(value: Any) -> None:
    """Refuse what is no count of steps."""
    rule = "a whole number from 0 to 2³¹ - 1"
    check_scalar(value, "max_steps", rule, lambda x: 0 <= x < 2**31 and x == np.floor(x))


class _Start(NamedTuple):
    means: Array | None
    is_given: Any = None  # False if the means only hold the place of some


class _Found(NamedTuple):
    root: Root
    status: Array
    steps: Array
    residual: Array
    history: History | None
    trusted: Bool[Array, ""]  # whether the point is fit to differentiate


@eqx.filter_jit
@on_any_mesh
def _solve(
    model: AbstractModel, setting: Setting, start: _Start, solver: AbstractSolver, plan: Plan
) -> Solution:
    parameters, _ = prepare(model, setting)
    plan = stop_gradient(plan)
    if plan.unrolled is None:
        workspace = workspace_of(setting.whole, model)
        frozen = stop_gradient((model, setting, start, solver))
        found = in_chunks(_find, *frozen, plan, workspace=workspace)
        root = differentiable(bind, parameters, found.root, found.trusted, workspace)
    else:
        found = _find(model, setting, start, solver, plan)
        root = found.root
    finite = functools.reduce(jnp.logical_and, (found.status != x.value for x in WITHOUT_MEANS))
    (mask, values), law = parameters[1].clamp, system_of(model).law
    local = jnp.where(mask, law.held_fields(stop_gradient(values)), root.beliefs.local_fields)
    logits = (
        root.beliefs.logits
        if law.offers("states")
        else jnp.zeros_like(local, shape=(len(local), 0))
    )
    means, log_z, local, logits = jax.tree.map(
        functools.partial(nan_unless, finite), (root.output, -root.value, local, logits)
    )
    parts = (found.status, found.steps, found.residual, stop_gradient(root.x), setting)
    return Solution(means, log_z, *parts, local, logits, found.history)


def _find(
    model: AbstractModel, setting: Setting, start: _Start, solver: AbstractSolver, plan: Plan
) -> _Found:
    """Solve, and judge the result."""
    parameters, valid = prepare(model, setting)
    frozen = stop_gradient(parameters)
    if start.means is not None:
        sound = system_of(frozen[0]).law.are_means(start.means)
        valid &= sound if start.is_given is None else sound | ~start.is_given
    valid = are_valid(frozen, valid)
    exists = system_of(frozen[0]).has_distribution(frozen[1].clamp)
    reachable = reachable_tolerance(frozen)
    plan = eqx.tree_at(lambda x: x.tol, plan, jnp.where(jnp.isnan(plan.tol), reachable, plan.tol))
    is_cold = start.means is None if start.is_given is None else ~start.is_given
    plan = dataclasses.replace(plan, is_cold=is_cold)
    if plan.unrolled is not None:  # bad input must leave finite numbers for the way back
        parameters, start = jax.tree.map(finite_part, (parameters, start))

    def at_temperature(temperature: Array) -> AbstractProblem:
        return bind(eqx.tree_at(lambda p: p[1].temperature, parameters, temperature))

    equations = bind(parameters)
    exists &= equations.is_possible()
    starts = (lambda: equations.start(start.means), lambda: equations.start(None))
    x = starts[0]() if start.is_given is None else jax.lax.cond(start.is_given, *starts)
    if plan.unrolled is None:
        x = jnp.where(valid & exists, x, jnp.nan)  # which ends the loop at once
    found = equations.run(solver, at_temperature, x, plan)
    failures = {
        Status.INVALID_INPUT: ~valid,
        Status.NO_DISTRIBUTION: jnp.logical_not(exists),
        Status.NOT_FINITE: ~jnp.isfinite(found.residual + found.value),
        Status.OUT_OF_STEPS: ~(found.residual <= plan.tol),
        Status.UNSTABLE: found.unstable,
        Status.OUTSIDE_VALIDITY: ~found.valid,
    }
    status: Any = np.int32(Status.CONVERGED)
    for code, failed in reversed(failures.items()):
        status = jnp.where(failed, np.int32(code), status)
    # A tolerance too tight to reach still leaves a point that is fit to differentiate.
    trusted = (found.residual <= jnp.maximum(plan.tol, reachable)) & ~found.unstable
    root = Root(found.x, found.output, found.value, equations.beliefs(found.x))
    return _Found(root, status, found.steps, stop_gradient(found.residual), found.history, trusted)
