"""The front door: from a model and a free energy to means and log Z."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._arrays import concrete
from .._checks import check_instance, check_non_negative, check_scalar, check_temperature
from .._fixed_point.anderson import Anderson
from .._fixed_point.driver import AbstractSolver
from .._fixed_point.implicit import differentiable, nan_unless, stop_gradient
from .._fixed_point.problem import AbstractProblem
from .._free_energy.base import AbstractFreeEnergy, as_means
from .._free_energy.plefka import TAP
from .._models.base import AbstractModel, check_model
from .._models.clamp import as_clamp
from .._sharding import on_any_mesh
from .._status import Status
from .setting import Setting, bind, prepare, reachable_tolerance
from .solution import Solution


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
) -> Solution:
    """Find a stable stationary point of a free energy: the means, and an estimate of log Z.

    Works under `jit`, `vmap` and derivatives of any order, which are implicit and so need no
    memory for the steps. Concrete bad input raises `ValueError`; traced bad input shows in
    `status`. Check `converged` before you use the result. At strong coupling it is one local
    minimum of many, and `minima` looks for the best.

    Args:
        model: The model, such as an `Ising`.
        free_energy: The approximation; `TAP()` by default.
        temperature: T > 0. The whole log-weight is divided by it.
        clamp: `(mask, values)`, each of shape `(n,)`. Spins where `mask` is true are held at
            their value, and keep their energy in `log_z`. A value is ±1, or a Potts state.
        init: Means in the shape of the fields, or an earlier solution, to start from.
        solver: The update rule; `Anderson()` by default.
        tol: The residual to reach; by default 2e-6 in float32 and 1e-12 in float64, or more
            where couplings far above T make the local fields round coarsely.
        max_steps: The most steps to take.
    """
    free_energy = TAP() if free_energy is None else free_energy
    solver = Anderson() if solver is None else solver
    check_model(model)
    check_instance(free_energy, AbstractFreeEnergy, "free_energy", "plefka.TAP()")
    check_instance(solver, AbstractSolver, "solver", "plefka.Anderson()")
    check_temperature(temperature)
    if tol is not None:
        check_non_negative(tol, "tol")
    check_scalar(max_steps, "max_steps", "a whole number from 0 to 2³¹ - 1", _is_step_count)
    dtype = model.fields.dtype
    solution = _solve(
        model,
        Setting(free_energy, jnp.asarray(temperature, dtype), as_clamp(clamp, model)),
        None if init is None else as_means(init, model, "init"),
        solver,
        jnp.asarray(jnp.nan if tol is None else tol, dtype),
        jnp.asarray(max_steps, jnp.int32),
    )
    if concrete(solution.status) == Status.INVALID_INPUT:
        model._check()  # a model edited as a pytree has not been through its constructor
    return solution


def _is_step_count(value: Any) -> bool:
    return bool(0 <= value < 2**31 and value == np.floor(value))


@eqx.filter_jit
@on_any_mesh
def _solve(
    model: AbstractModel,
    setting: Setting,
    init: Array | None,
    solver: AbstractSolver,
    tol: Array,
    max_steps: Array,
) -> Solution:
    parameters, valid = prepare(model, setting)
    frozen, init, solver, tol = stop_gradient((parameters, init, solver, tol))
    if init is not None:
        valid &= jnp.all(model._are_means(init))

    def at_temperature(temperature: Array) -> AbstractProblem:
        return bind(eqx.tree_at(lambda p: p[1].temperature, frozen, temperature))

    equations, reachable = bind(frozen), reachable_tolerance(frozen)
    tol = jnp.where(jnp.isnan(tol), reachable, tol)
    start = jnp.where(valid, equations.start(init), jnp.nan)  # NaN ends the loop at once
    point, steps, unstable = solver._run(equations, at_temperature, start, tol, max_steps)
    point = equations.finished(point)._replace(residual=point.residual)
    finite = valid & jnp.isfinite(point.residual)
    failures = {
        Status.INVALID_INPUT: ~valid,
        Status.NOT_FINITE: ~finite,
        Status.OUT_OF_STEPS: ~(point.residual <= tol),
        Status.UNSTABLE: unstable,
        Status.OUTSIDE_VALIDITY: ~equations.within_validity(point),
    }
    status = jnp.select(list(failures.values()), [np.int32(code) for code in failures], np.int32(0))
    # A tolerance too tight to reach still leaves a point that is fit to differentiate.
    settled = point.residual <= jnp.maximum(tol, reachable)
    root = differentiable(bind, parameters, point, settled & ~unstable)
    means, log_z = nan_unless(finite, root.output), nan_unless(finite, -root.value)
    return Solution(means, log_z, status, steps, point.residual, point.x, setting)
