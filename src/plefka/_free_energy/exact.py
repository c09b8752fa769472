"""The exact Gibbs free energy."""

from math import inf
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._exact.elimination import tables_for
from .._exact.program import EliminationProgram
from .._exact.sums import Sums, cheapest, enumeration_seconds, exact_sums
from .._fixed_point.driver import Outcome, Plan, begin
from .._fixed_point.implicit import nan_unless, stop_gradient
from .._fixed_point.linear import Operator
from .._fixed_point.minimise import Quadratic, differentiable_minimum, trust_region
from .._fixed_point.problem import Point
from .._models.model import AbstractModel, check_model
from .._support.arrays import default_tolerance, inner, with_members
from ..units._base import Hint
from ..units._clamp import NEVER, Clamp
from .base import AbstractFreeEnergy
from .equations import AbstractEquations, Beliefs, beliefs_of, hessian_from_covariance


class Exact(AbstractFreeEnergy):
    """The exact free energy, computed by variable elimination or enumeration, whichever is cheaper.

    With q states per unit, the cost of elimination grows as q to the power of the graph's
    treewidth. It is limited to 2³² table entries. Enumeration is limited to 30 spins with pairwise
    couplings, and otherwise to 2²⁶ states. In a model with two layers, such as an RBM, only the
    smaller layer is enumerated, so only that layer needs a finite list of states and counts towards
    the limit.

    `solve` takes no steps with this free energy. Evaluating the free energy at means of your choice
    needs the Legendre transform of log Z, which is found by Newton's method at the cost of one
    enumeration per step.

    Examples:
        Two spins with coupling 0.5 have Z = 4 cosh(0.5).

        >>> model = pf.Ising([[0.0, 0.5], [0.5, 0.0]])
        >>> print(f"{pf.solve(model, pf.Exact()).log_z:.3f}, {np.log(4 * np.cosh(0.5)):.3f}")
        1.506, 1.506
    """

    _program: EliminationProgram | None = eqx.field(
        static=True, repr=False, init=False, default=None
    )

    @staticmethod
    def for_graph(model: AbstractModel) -> "Exact":
        """Return `Exact()` with its elimination order chosen in advance, for use under `jit`.

        Under `jit` the edges are traced, so an elimination order cannot be chosen there. Call this
        method outside `jit`.

        Args:
            model: A model on the graph to prepare for. The edges of a dense model are its non-zero
                couplings. If a dense model is too large to enumerate, derivatives with respect to
                its zero couplings are NaN.

        Returns:
            A free energy for any model with the same edges. For a model with other edges, `solve`
                reports `Status.NOT_FINITE`.
        """
        check_model(model)
        return Exact()._planned(model, None)

    def interaction(self, model: AbstractModel, m: Float[Array, " n *q"]) -> Float[Array, ""]:
        """Return the exact interaction at the means `m`.

        The couplings and fields of `model` must already be divided by the temperature.

        This is the maximum over the fields θ of θ·m - log Z(W, θ), plus the entropy of independent
        units. The result is NaN if the maximisation does not converge.
        """
        units, hint = model.units, model.hint_for(m)
        clamp = units.saturated(m, hint)
        free = clamp.free(jnp.ones_like(m))
        level = free / jnp.sqrt(jnp.maximum(jnp.sum(free, axis=-1, keepdims=True), 1))

        def idle(theta: Array) -> Array:
            """Return the part of θ that does not affect any mean, and is therefore kept at zero."""
            theta = theta.reshape(m.shape)
            return (theta - units.project(level, clamp.free(theta))).ravel()

        def expand(model: AbstractModel, target: Array, theta: Array) -> Quadratic:
            fields = (theta - idle(theta)).reshape(m.shape)
            log_z, means, covariance, _ = exact_sums(model.replace(fields=fields), clamp)
            gap = (means - target).ravel()
            hessian = covariance().reshape(m.size, m.size) + jax.jacfwd(idle)(theta)
            value = log_z - inner(fields, target) + inner(theta, idle(theta)) / 2
            return Quadratic(value, gap + idle(theta - gap), hessian)

        (frozen, goal), tol = stop_gradient((model, m)), default_tolerance(m)
        start = frozen.units.fields_for(goal, frozen.beta, stop_gradient(hint)).ravel()
        theta, found = trust_region(lambda x: expand(frozen, goal, x), start - idle(start), tol)
        theta = differentiable_minimum(lambda theta: expand(model, m, theta).gradient, theta)
        entropy = units.entropy_of(m, model.beta, Hint(clamp.mask))
        value = entropy + model.offset - expand(model, m, theta).value
        return nan_unless(jnp.max(jnp.abs(found.gradient)) <= 100 * tol, value)

    def is_valid(self, model: AbstractModel, m: Float[Array, " n *q"]) -> bool:
        """Return True for any `model` and means `m`, because nothing is approximated."""
        return True

    def _prepared(self, model: AbstractModel, conditions: tuple[Array, Clamp] | None = None) -> Any:
        if conditions is not None:
            return self._planned(model, conditions[1])
        # Do not fix an elimination order for a dense matrix. Training changes which couplings are
        # zero, and may clamp enough units for the rest to be enumerated.
        return self if model.operator.couples_all_pairs else self._planned(model, None)

    def _planned(self, model: AbstractModel, clamp: Clamp | None) -> "Exact":
        """Return this free energy with an elimination program, if that beats enumeration."""
        if self._program is not None:
            return self
        # Elimination would omit the derivatives with respect to a dense matrix's zero couplings.
        if model.operator.couples_all_pairs and enumeration_seconds(model) < inf:
            return self
        return with_members(self, _program=cheapest(model, clamp)[0])

    def _workspace(self, model: AbstractModel) -> int:
        if self._program is not None:
            return self._program.size
        return 2 ** min(model.fields.size, 24)  # roughly the number of states enumerated at once

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        sums = exact_sums(scaled := model.scaled(beta), clamp, self._program)
        if self._program is not None:
            tables = tables_for(model)
            mismatch = tables.left_out(model.fields, self._program.structure.scopes)
            sums = sums._replace(log_z=sums.log_z + mismatch, means=sums.means + mismatch)
        return _Solved(scaled, clamp, sums)


class _Solved(AbstractEquations):
    """Equations that are already solved: the state is the means, and F returns the exact means."""

    model: AbstractModel  # divided by T
    clamp: Clamp
    sums: Sums

    @property
    def means(self) -> Array:
        return self.sums.means

    def run(self, solver: Any, at_temperature: Any, x: Array, plan: Plan) -> Outcome:
        blank, point = begin(self, x, plan), self.evaluate(x)
        return Outcome.of(
            blank._replace(point=point), unstable=blank.steps > 0, valid=blank.steps == 0
        )

    @property
    def is_possible(self) -> Array:  # type: ignore[override]
        return ~(self.sums.log_z <= NEVER / 2)

    def start(self, means: Array | None) -> Array:
        return self.means

    def evaluate(self, x: Array) -> Point:
        step = self.means - x
        return Point(x, step, jnp.ones_like(x), x, -self.sums.log_z, jnp.max(jnp.abs(step)))

    def solve_linear(self, x: Array, rhs: Array, *, transpose: bool) -> Array:
        return rhs

    def beliefs(self, x: Array) -> Beliefs:
        model = self.model
        if not model.units.offers("states"):
            return Beliefs(model.units.fields_for(x, model.beta, Hint(self.clamp.mask)))
        return beliefs_of(model, self.clamp, x, self.sums.logits())

    def hessian(self, x: Array) -> Operator:
        local = self.beliefs(x).local_fields
        return hessian_from_covariance(self.model, self.clamp, local, self.sums.covariance())

    def covariance(self, x: Array) -> Array:
        return self.sums.covariance()
