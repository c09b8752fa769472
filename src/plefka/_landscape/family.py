"""A family of models with one scalar parameter, together with a free energy and a clamp."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._fixed_point.automatic import Automatic
from .._fixed_point.driver import Outcome, Plan
from .._fixed_point.problem import Point
from .._fixed_point.root_finder import Examiner
from .._free_energy.base import AbstractFreeEnergy, as_means
from .._free_energy.equations import AbstractEquations
from .._free_energy.plefka import TAP
from .._models.clamp import as_clamp, has_distribution
from .._models.model import AbstractModel, check_model
from .._solve.setting import Parameters, Setting, bind, prepare, reachable_tolerance, run_checks
from .._support.arrays import cast, epsilon, fixed_noise, inner, with_members
from .._support.checks import check_instance, check_scalar, check_temperature
from .._support.fingerprint import fingerprint

_MINIMISING_STEPS = 1000


@dataclasses.dataclass(frozen=True)
class _Code:
    """The traced code of a user's function. Families with equal code share a compiled search."""

    digest: str
    jaxpr: Any = dataclasses.field(compare=False)
    structure: Any
    others: tuple  # the leaves of the result that are not arrays, with None for each array


class Family(eqx.Module):
    """A user's function from a parameter to a model, stored as a pytree.

    The arrays that the function closes over are leaves. A search can therefore be compiled once,
    and differentiated with respect to those arrays like any other solve.
    """

    constants: list[Array]
    setting: Setting  # The temperature is a placeholder, which the family's function replaces.
    code: _Code = eqx.field(static=True)

    def at(self, parameter: Array) -> Parameters:
        """Return the model and the setting at one value of the parameter, as `bind` takes them."""
        return self._prepared(parameter)[0]

    def equations(self, parameter: Array) -> AbstractEquations:
        """Return the equations at one value of the parameter."""
        return bind(self.at(parameter))

    def evaluate(self, x: Array, parameter: Array) -> Point:
        """Evaluate the equations at the solver state `x`. The residual is NaN unless T > 0."""
        parameters = self.at(parameter)
        point = bind(parameters).evaluate(x)
        residual = jnp.where(parameters[1].temperature > 0, point.residual, jnp.nan)
        return point._replace(residual=residual)

    def is_valid_input(self, parameter: Array, means: Array | None = None) -> Bool[Array, ""]:
        """Return whether the model at this parameter, and `means` if given, pass all checks."""
        (model, setting), clamp_is_valid = self._prepared(parameter)
        means_are_valid = means is None or model.units.are_means(means, model.beta)
        passed = run_checks((model, setting), clamp_is_valid, means_are_valid)[0]
        return passed & has_distribution(model, setting.clamp) & jnp.isfinite(parameter)

    def tolerance(self, parameter: Array, tol: Array) -> Float[Array, ""]:
        """Return `tol`, or the default tolerance if `tol` is NaN."""
        return jnp.where(jnp.isnan(tol), reachable_tolerance(self.at(parameter)), tol)

    def minimum(self, parameter: Array, means: Array | None) -> Outcome:
        """Minimise the free energy as `solve` does, from `means` or from the default start."""
        equations, tol = self.equations(parameter), reachable_tolerance(self.at(parameter))
        plan = Plan(tol, jnp.full_like(tol, _MINIMISING_STEPS, jnp.int32), is_cold=means is None)
        return equations.run(Automatic(), self._heated(parameter), equations.start(means), plan)

    def examine(self, x: Array, parameter: Array, needed: Array) -> Outcome:
        """Test a solution for stability and validity, but skip the tests unless `needed`."""
        tol = jnp.where(needed, jnp.inf, -jnp.ones_like(parameter))
        plan = Plan(tol, jnp.zeros_like(tol, jnp.int32))
        return self.equations(parameter).run(Examiner(), self._heated(parameter), x, plan)

    def turns_unstable(self, x: Array, parameter: Array, mode: Array) -> Bool[Array, ""]:
        """Return whether a small change of T or `x` makes the curvature along `mode` negative.

        `mode` is a unit vector. This test distinguishes an eigenvalue that crosses zero from one
        that only approaches zero, as happens when a ring of spins is cooled.
        """
        heated, temperature = self._heated(parameter), self.at(parameter)[1].temperature
        noise = fixed_noise(mode)

        def is_negative(factors: Array) -> Bool[Array, ""]:
            hessian = heated(factors[0] * temperature).hessian(factors[1] * x)
            along, across = jax.vmap(hessian)(jnp.stack([mode, noise]))
            size = 1 + jnp.linalg.norm(across) / jnp.linalg.norm(noise)
            return inner(mode, along) < -8 * epsilon(mode.dtype) * size

        # A user-defined interaction need not depend on T. A fold then shows only when `x` changes.
        trials = [(0.9, 1), (0.99, 1), (1.01, 1), (1.1, 1), (1, 0.99), (1, 1.01)]
        return jax.lax.map(is_negative, np.array(trials, mode.dtype)).any()

    def _heated(self, parameter: Array) -> Callable[[Array], AbstractEquations]:
        model, setting = self.at(parameter)
        return lambda temperature: bind((model, with_members(setting, temperature=temperature)))

    def _prepared(self, parameter: Array) -> tuple[Parameters, Array]:
        arrays = iter(jax.core.eval_jaxpr(self.code.jaxpr, self.constants, parameter))
        leaves = [next(arrays) if leaf is None else leaf for leaf in self.code.others]
        model, temperature = jax.tree.unflatten(self.code.structure, leaves)
        return prepare(model, with_members(self.setting, temperature=temperature))


def as_family(
    function: Any, value: ArrayLike, name: str, free_energy: Any, clamp: Any
) -> tuple[Family, AbstractModel]:
    """Check the user's arguments, and return the `Family` and its model at the parameter `value`.

    `name` is the name of that value in error messages.
    """
    free_energy = TAP() if free_energy is None else free_energy
    check_instance(free_energy, AbstractFreeEnergy, "free_energy", "plefka.Weiss()")
    if not callable(function) or isinstance(function, AbstractModel):
        raise ValueError(
            f"family is a {type(function).__name__}. Pass a function that takes a number and "
            "returns a model or a pair (model, temperature), such as lambda t: (model, t)."
        )
    check_scalar(value, name, "finite", np.isfinite)
    model, temperature = _called(function, 1.0 * value)
    check_temperature(temperature)
    dtype = model.fields.dtype
    conditions = cast(temperature, dtype), as_clamp(clamp, model)
    setting = Setting(free_energy._prepared(model, conditions), *conditions, stable=False)
    found: list = []

    def arrays_at(parameter: Array) -> list[Array]:
        model, temperature = _called(function, parameter)
        leaves, structure = jax.tree.flatten((model, jnp.asarray(temperature, dtype)))
        found.extend([structure, tuple(None if eqx.is_array(x) else x for x in leaves)])
        return [x for x in leaves if eqx.is_array(x)]

    try:
        traced = jax.make_jaxpr(arrays_at)(jax.ShapeDtypeStruct((), dtype))
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            f"family does not work under jit. {str(error).splitlines()[0]}\nCompute the model from "
            "the parameter with jax.numpy, and do not use a Python `if` on its value."
        ) from error
    code = _Code(fingerprint(traced.jaxpr), traced.jaxpr, *found)
    return Family([*map(jnp.asarray, traced.consts)], setting, code), model


def as_start(init: Any, model: AbstractModel, name: str = "init") -> Array | None:
    """Check and return the means that a search starts from, or return None if there are none."""
    return None if init is None else jax.lax.stop_gradient(as_means(init, model, name))


def _called(function: Callable, parameter: Any) -> tuple[AbstractModel, Any]:
    result = function(parameter)
    model, temperature = result if isinstance(result, tuple) and len(result) == 2 else (result, 1.0)
    if not isinstance(model, AbstractModel):
        raise ValueError(
            f"family returned a {type(model).__name__}. Return a model, or a pair "
            "(model, temperature)."
        )
    check_model(model)
    return model, temperature
