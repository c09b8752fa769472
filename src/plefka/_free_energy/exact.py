"""The exact Gibbs free energy."""

from math import inf
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._elimination.program import Program
from .._fixed_point.driver import Outcome, Plan, begin
from .._fixed_point.implicit import nan_unless, stop_gradient
from .._fixed_point.linear import Operator
from .._fixed_point.minimise import Quadratic, differentiable_minimum, trust_region
from .._fixed_point.problem import Point, default_tolerance
from .._models.base import AbstractModel, check_model, system_of
from .._models.exact_sums import Sums, cheapest, enumeration_seconds, exact_sums
from .._models.system import System
from .._support.arrays import inner
from ..units._clamp import NEVER, Clamp
from .base import AbstractFreeEnergy, inherits_interaction
from .beliefs import Beliefs, beliefs_of
from .equations import AbstractEquations, hessian_from_covariance


class Exact(AbstractFreeEnergy):
    """The true free energy, by variable elimination or by enumeration, whichever is cheaper.

    Elimination costs the number of states to the power of the graph's width, and visits up to 2³²
    entries. Enumeration goes to 30 spins in pairs, and otherwise to 2²⁶ states; of two layers, only
    the smaller needs a list of states, and only its states count. `solve` takes no steps. G at
    other means is the Legendre transform of log Z, which costs an enumeration for each Newton step.
    """

    @staticmethod
    def for_graph(model: AbstractModel) -> "Exact":
        """`Exact()` with its elimination planned, for models that will be passed through `jit`.

        There the edges are traced, and cannot be looked at. It serves any model with these edges,
        and gives `Status.NOT_FINITE` for others.
        """
        check_model(model)
        return Exact()._prepared(model, None)

    def interaction(self, model: AbstractModel, m: Float[Array, " n *q"]) -> Float[Array, ""]:
        """The maximum over θ of θ·m - log Z(W, θ), plus the entropy of independent units."""
        system = system_of(model)
        law, clamp = system.law, system.law.saturated(m)
        free = clamp.free(jnp.ones_like(m))
        level = free / jnp.sqrt(jnp.maximum(jnp.sum(free, axis=-1, keepdims=True), 1))

        def idle(theta: Array) -> Array:
            """The part of θ that moves no mean, which is held at zero."""
            theta = theta.reshape(m.shape)
            return (theta - law.project(level, clamp.free(theta))).ravel()

        def expand(system: System, target: Array, theta: Array) -> Quadratic:
            fields = (theta - idle(theta)).reshape(m.shape)
            log_z, means, covariance, _ = exact_sums(system.replace(fields=fields), clamp)
            gap = (means - target).ravel()
            hessian = covariance().reshape(m.size, m.size) + jax.jacfwd(idle)(theta)
            value = log_z - inner(fields, target) + inner(theta, idle(theta)) / 2
            return Quadratic(value, gap + idle(theta - gap), hessian)

        (frozen, goal), tol = stop_gradient((system, m)), default_tolerance(m)
        start = frozen.law.fields_of(goal).ravel()
        theta, found = trust_region(lambda x: expand(frozen, goal, x), start - idle(start), tol)
        theta = differentiable_minimum(lambda theta: expand(system, m, theta).gradient, theta)
        entropy = law.around(clamp.mask).entropy(m)
        value = entropy + system.offset - expand(system, m, theta).value
        return nan_unless(jnp.max(jnp.abs(found.gradient)) <= 100 * tol, value)

    def _prepared(self, model: AbstractModel, setting: tuple[Array, Clamp] | None) -> Any:
        if type(self) is not Exact:
            return self
        system = system_of(model)
        # A matrix's zeros have derivatives too, which elimination would leave out.
        if system.links.stores_zeros and (setting is None or enumeration_seconds(system) < inf):
            return self
        program = cheapest(system, setting and setting[1])[0]
        return self if program is None else _Eliminated(program)

    def _workspace(self, model: AbstractModel) -> int:
        return 2 ** min(model.fields.size, 24)  # about the states that are enumerated at once

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        if not inherits_interaction(self, Exact):
            return super()._equations(model, beta, clamp)
        system = system_of(model).scaled(beta)
        return _Solved(system, clamp, exact_sums(system, clamp))


class _Eliminated(Exact):
    program: Program = eqx.field(static=True, repr=False)

    def _workspace(self, model: AbstractModel) -> int:
        return self.program.size

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        system = system_of(model)
        flaw = system.links.left_out(system.fields, self.program.structure.scopes)
        sums = exact_sums(system := system.scaled(beta), clamp, self.program)
        sums = sums._replace(log_z=sums.log_z + flaw, means=sums.means + flaw)
        return _Solved(system, clamp, sums)


class _Solved(AbstractEquations):
    """Equations whose map is constant: the state is the means, and they are known."""

    system: System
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

    def is_possible(self) -> Array:
        return ~(self.sums.log_z <= NEVER / 2)

    def start(self, means: Array | None) -> Array:
        return self.means

    def evaluate(self, x: Array) -> Point:
        step = self.means - x
        return Point(x, step, jnp.ones_like(x), x, -self.sums.log_z, jnp.max(jnp.abs(step)))

    def solve_linear(self, x: Array, rhs: Array, *, transpose: bool) -> Array:
        return rhs

    def _unused(self, *_: Any) -> NoReturn:
        raise NotImplementedError("No solver is run.")

    improves = sweep = newton_step = instability = _unused  # type: ignore[assignment]

    def beliefs(self, x: Array) -> Beliefs:
        law = self.system.law.around(self.clamp.mask)
        if not law.offers("states"):
            return Beliefs(law.fields_of(x))
        return beliefs_of(law, self.clamp, x, self.sums.logits())

    def hessian(self, x: Array) -> Operator:
        local = self.beliefs(x).local_fields
        return hessian_from_covariance(self.system.law, self.clamp, local, self.sums.covariance())

    def covariance(self, x: Array) -> Array:
        return self.sums.covariance()
