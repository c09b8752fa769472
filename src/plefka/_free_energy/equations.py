"""The interface that `solve` uses for a free energy at a given model, temperature and clamp."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._fixed_point.driver import AbstractSolver, Outcome, Plan
from .._fixed_point.linear import Operator
from .._fixed_point.problem import Point
from .._models.model import AbstractModel
from .._support.arrays import epsilon, matmul
from .._support.linalg import inverse
from ..units._base import Hint, are_spins, fields_give_marginals
from ..units._clamp import NEVER, Clamp


class Beliefs(NamedTuple):
    """The single-unit marginals of a solution, in the form that `Solution` stores."""

    # In these fields, independent units would have the solution's means, except where clamped.
    local_fields: Array
    # These are the unnormalised log marginals. They are None if the units have no list of states,
    # or if the marginals follow from the local fields.
    logits: Any = None


class AbstractEquations(eqx.Module):
    """The stationarity conditions of a free energy, written as x = F(x) for some state x.

    In each `Point`, `output` is the means and `value` is the free energy G. Equations that a solver
    iterates must also subclass `AbstractProblem`.
    """

    hessian_is_smooth: ClassVar[bool] = False  # whether `hessian` has correct derivatives
    # If this is δ, `hessian` multiplies by H/(1 + δH), which has the same eigenvectors as H.
    hessian_softness: ClassVar[float] = 0.0
    is_possible: ClassVar[Any] = True  # false if the equations show that no state is possible

    @abc.abstractmethod
    def start(self, means: Array | None) -> Array:
        """Return a state with approximately these means, or the default start if they are None."""

    @abc.abstractmethod
    def run(
        self, solver: AbstractSolver, at_temperature: Callable, x: Array, plan: Plan
    ) -> Outcome:
        """Solve the equations from x. `at_temperature` gives the same equations at another T."""

    @abc.abstractmethod
    def evaluate(self, x: Array) -> Point:
        """Apply F once."""

    @abc.abstractmethod
    def solve_linear(self, x: Array, rhs: Array, *, transpose: bool) -> Array:
        """Return (I - J)⁻¹ rhs for the Jacobian J of F, or for its transpose; NaN on failure."""

    @abc.abstractmethod
    def beliefs(self, x: Array) -> Beliefs:
        """Return the local fields and marginals of the units at the solver state x."""

    @abc.abstractmethod
    def covariance(self, x: Array) -> Array:
        """Return the linear-response covariance at a stable solution, of shape `2 * m.shape`."""

    @abc.abstractmethod
    def hessian(self, x: Array) -> Operator:
        """Return the map y → SᵀHSy, where H is the Hessian of G and S the `CovarianceRoot`."""


def beliefs_of(model: AbstractModel, clamp: Clamp, means: Array, logits: Array) -> Beliefs:
    """Return the `Beliefs` for the given means and unnormalised log marginals."""
    never = model.state_table("log_marginals").within(clamp).log_weights <= NEVER / 2
    if not fields_give_marginals(model.units):
        fields = model.units.fields_for(means, model.beta, Hint(clamp.mask))
        return Beliefs(fields, jnp.where(never, NEVER, logits))
    logits = jnp.where(never, 0, logits)
    return Beliefs((logits[:, 1] - logits[:, 0]) / 2 if are_spins(model.units) else logits)


def log_marginals_of(model: AbstractModel, clamp: Clamp, beliefs: Beliefs) -> Float[Array, "n k"]:
    """Return the log marginals of the beliefs, with NEVER for states that the clamp rules out."""
    table = model.state_table("log_marginals").within(clamp)
    logits = table.logits(beliefs.local_fields) if beliefs.logits is None else beliefs.logits
    return jax.nn.log_softmax(logits, axis=1)


def hessian_from_covariance(
    model: AbstractModel, clamp: Clamp, local: Array, covariance: Array
) -> Operator:
    """Invert the scaled covariance, and return a function that multiplies by that Hessian.

    This is the fallback for equations with no better form of `hessian`. A saturated unit is treated
    as uncoupled, because its entries of the covariance are only rounding error.
    """
    units, size = model.units, local.size
    root = units.covariance_root(units.restrict(local, clamp), model.beta, clamp)
    known = root.deviation**2 > epsilon(local.dtype) ** 0.5 * jnp.max(root.deviation**2)
    scale = jnp.where(known, 1 / jnp.where(known, root.deviation, 1), 0)
    excess = covariance - root.outside(jnp.eye(size, dtype=local.dtype))

    def fixed(y: Array) -> Array:
        return y - units.project(root.deviation, y)

    alone = jax.jacfwd(lambda y: root.mix(root.mix_transposed(y)) + fixed(y))(local)
    matrix = inverse(alone.reshape(size, -1) + excess.reshape(size, -1) * jnp.outer(scale, scale))

    def hessian(y: Array) -> Array:
        mixed = matmul(matrix, root.mix(y).ravel()).reshape(y.shape)
        return root.mix_transposed(mixed) + fixed(y)

    return hessian
