"""The stationarity conditions of a free energy, as a fixed-point problem."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._fixed_point.driver import Outcome, Plan, run_solver
from .._fixed_point.linear import Descent, Operator, conjugate_gradients, solve_spd
from .._fixed_point.minimise import change_or_estimate
from .._fixed_point.problem import AbstractProblem, Point
from .._models.base import AbstractModel, system_of
from .._models.model import at_temperature
from .._models.system import System
from .._support.arrays import epsilon, fixed_noise, full_precision, matmul, once, peak
from .._support.linalg import inverse, inverse_spd
from ..units._clamp import Clamp
from ..units._covariance_root import CovarianceRoot
from ..units._law import Law
from .beliefs import Beliefs, has_own_marginals

# The probe misses an unstable direction only if its overlap with unit noise is below this.
PROBE_TOLERANCE = 1e-3
PROBE_STEPS = 300


def probe(hessian: Operator, start: Array, needed: Array) -> tuple[Bool[Array, ""], Descent]:
    """Whether a scaled Hessian has negative curvature. Zero to rounding is a critical point."""
    descent = conjugate_gradients(
        hessian, start, PROBE_TOLERANCE, PROBE_STEPS, needed, solves=False
    )
    return descent.curvature < -100 * epsilon(start.dtype) * descent.length, descent


class AbstractEquations(AbstractProblem):
    """A free energy bound to a model, a temperature and a clamp.

    The state x is the free energy's own affair. A point's output is the means, and its value G.
    """

    hessian_is_smooth: ClassVar[bool] = False  # whether its own derivatives are right

    @abc.abstractmethod
    def start(self, means: Array | None) -> Array:
        """A state with about these means, or a cold start."""

    @abc.abstractmethod
    def covariance(self, x: Array) -> Array:
        """The linear-response covariance at a stable fixed point, in the means' shape twice."""

    @abc.abstractmethod
    def beliefs(self, x: Array) -> Beliefs:
        """Those of the state x."""

    @abc.abstractmethod
    def hessian(self, x: Array) -> Operator:
        """G's Hessian by the means, between two roots of the covariance of independent units."""

    def run(self, solver: Any, at_temperature: Any, x: Array, plan: Plan) -> Outcome:
        """Solve them from x."""
        return run_solver(solver, self, at_temperature, x, plan)

    def is_possible(self) -> Any:
        """False if they have found that no state is possible."""
        return True


def hessian_from_covariance(law: Law, clamp: Clamp, local: Array, covariance: Array) -> Operator:
    """`hessian` as the scaled covariance's inverse. Beside a saturated unit that is rounding."""
    root, size = law.covariance_root(law.restricted(local, clamp), clamp), local.size
    known = root.deviation**2 > epsilon(local.dtype) ** 0.5 * jnp.max(root.deviation**2)
    scale = jnp.where(known, 1 / jnp.where(known, root.deviation, 1), 0)
    excess = covariance - root.outside(jnp.eye(size, dtype=local.dtype))

    def fixed(y: Array) -> Array:
        return y - law.project(root.deviation, y)

    alone = jax.jacfwd(lambda y: root.mix(root.mix_transposed(y)) + fixed(y))(local)
    matrix = inverse(alone.reshape(size, -1) + excess.reshape(size, -1) * jnp.outer(scale, scale))

    def hessian(y: Array) -> Array:
        mixed = matmul(matrix, root.mix(y).ravel()).reshape(y.shape)
        return root.mix_transposed(mixed) + fixed(y)

    return hessian


class Saved(NamedTuple):
    """What a point of `MeanField` keeps."""

    interaction: Array
    reaction: Any = None  # W²v/T², for pairs of spins from order 2


class MeanField(AbstractEquations):
    """u = h/T + f(m) with m = mean(u), where the induced field f is minus the interaction's slope.

    The state is the local fields u rather than the means: any u is allowed, so extrapolation
    needs no clipping, and nothing is lost where the means round to ±1. With K the Jacobian of f
    and S the `CovarianceRoot`, all linear algebra uses the symmetric operator I - SᵀKS,
    which is G's Hessian scaled to stay finite. Held entries have u = 0 and S = 0.
    """

    model: AbstractModel
    beta: Float[Array, ""]
    clamp: Clamp
    free_energy: Any
    system: System  # the model's, at T = 1
    law: Law  # at T, and under the clamp
    hessian_is_smooth: ClassVar[bool] = True
    has_objective: ClassVar[bool] = True
    # How many lagged steps to take between two tests. It is 0 where an evaluation costs so much
    # that conjugate gradients pay from the start.
    stride: ClassVar[int] = 0

    def __init__(self, model: AbstractModel, beta: Array, clamp: Clamp, free_energy: Any) -> None:
        self.model, self.beta, self.clamp, self.free_energy = model, beta, clamp, free_energy
        system = system_of(model)
        self.system = system.replace(links=system.links.for_loops())
        self.law = self.system.law.tempered(beta).around(clamp.mask)

    def interaction_and_field(self, means: Array, x: Array) -> tuple[Array, Array]:
        """The interaction, or each unit's share of it, and minus its gradient by the means.

        x is their local fields, and only spares a search. Closed forms override this and the next
        two.
        """
        model = at_temperature(self.model, self.beta, self._law_near(x))
        value, slope = jax.value_and_grad(lambda m: self._interaction(model, m))(means)
        return value, -slope

    def unit_field(self, means: Array, x: Array, unit: Array) -> Array:
        """One entry of the induced field."""
        return self.interaction_and_field(means, x)[1][unit]

    def stiffness_matrix(self, means: Array, x: Array) -> Float[Array, "n n"]:
        """K in full, a few rows at a time: from order 3, each row needs n² memory."""
        n = means.size
        basis = jnp.eye(n, dtype=means.dtype).reshape(n, *means.shape)
        rows = jax.lax.map(self._stiffness(means, x), basis, batch_size=max(1, 2**22 // n**2))
        return rows.reshape(n, n)

    def start(self, means: Array | None) -> Array:
        if means is None:
            return self.clamp.free(self.beta * self.system.fields)
        return self.clamp.free(self.law.fields_of(means))

    def evaluate(self, x: Array) -> Point:
        means = self._means(x)
        interaction, induced = self.interaction_and_field(means, x)
        image = self.clamp.free(self.beta * self.system.fields + induced)
        step, value = image - x, self._value(x, means, interaction)
        fixed_x, fixed_step = jax.lax.stop_gradient((x, step))
        moved = once(jax.lax.stop_gradient(self._means(image) - means))
        change = jnp.abs(moved) / self.law.magnitude(means)
        residual = peak(change, step if self.stride else step + value)  # cheap steps need no value
        # The second term notices a unit that is saturated on the wrong side.
        weight = self._deviation(fixed_x) + jnp.sqrt(change / (1 + jnp.abs(fixed_step)))
        saved = self._saved(means, Saved(interaction))
        return Point(x, step, weight, means, value, residual, saved, change=moved)

    def finished(self, point: Point) -> Point:
        return point._replace(value=self._value(point.x, point.output, point.saved.interaction))

    def beliefs(self, x: Array) -> Beliefs:
        if not has_own_marginals(self.law):
            return Beliefs(x)
        return Beliefs(x, self.law.listed("log_marginals").within(self.clamp).logits(x))

    def hessian(self, x: Array) -> Operator:
        return self._linearised(x)[2]

    def improves(self, old: Point, new: Point) -> Bool[Array, ""]:
        # G's gradient by x is -SSᵀ·step, so the trapezoid rule estimates G's change.
        roots = ((self._root(point.x), point.step) for point in (old, new))
        slopes = sum(root(root.transposed(step)) for root, step in roots)
        estimate = -jnp.sum(slopes * (new.x - old.x)) / 2
        size: Any = old.x.size
        if not (self.law.is_spin or self.law.is_categorical):  # its entropy is a difference
            size += jnp.sum(jnp.abs(old.x * old.output))
        change = change_or_estimate(old.value, new.value, estimate, size)
        return (change <= 0) & jnp.isfinite(new.residual + new.value)

    def lagged_steps(self, point: Point, x: Array, count: Array) -> tuple[Array, Array]:
        """Take `count` untested steps from x, which follows `point`.

        Return the state that they reach, and the means of the step before it, which `lag` needs.
        """
        x = jax.lax.fori_loop(0, count, lambda _, x: x + self.evaluate(x).step, x)
        return x, point.output

    def rises(self, old: Point, new: Point) -> tuple[Array, Array]:
        """Return two measures of each unit's part in the rise of G, each less its rounding.

        The difference of the two values of G is lost in rounding for a short move. The trapezoid
        rule, with minus the step as the slope by the means, fails for a long one.
        """
        eps = epsilon(new.x.dtype)
        slope, move = old.step + new.step, new.output - old.output
        rounding = jnp.abs(slope * new.output) + jnp.abs(move) * (1 + jnp.abs(new.x))

        def interaction(point: Point) -> Array:
            return point.saved.interaction / (1 if point.saved.interaction.ndim else new.x.size)

        before, after = (interaction(p) - self._own(p.x, p.output) for p in (old, new))
        size = 1 + jnp.abs(after) + jnp.abs(new.x * new.output)
        return after - before - eps**0.5 * size, -slope * move - eps * rounding

    def sweep(self, x: Array) -> Array:
        def update(unit: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            x, means = carry
            local = self.beta * self.system.fields[unit] + self.unit_field(means, x, unit)
            x = x.at[unit].set(jnp.where(self.clamp.mask[unit], 0, local))
            return x, means.at[unit].set(self._means(x)[unit])

        return jax.lax.fori_loop(0, len(x), update, (x, self._means(x)))[0]

    def newton_step(self, point: Point) -> Array:
        root, stiffness, hessian = self._linearised(point.x)
        rhs = root.transposed(point.step)
        forcing = jnp.clip(point.residual, epsilon(rhs.dtype) ** 0.5, 0.1)
        descent = conjugate_gradients(hessian, rhs, forcing * jnp.linalg.norm(rhs))
        return point.step + stiffness(root(descent.solution))

    def solve_linear(self, x: Array, rhs: Array, *, transpose: bool) -> Array:
        # J = KSSᵀ, and (I - J)⁻¹ = I + KS (I - SᵀKS)⁻¹ Sᵀ.
        root, stiffness, hessian = self._linearised(x)
        if transpose:
            rest = root(solve_spd(hessian, root.transposed(stiffness(rhs))))
        else:
            rest = stiffness(root(solve_spd(hessian, root.transposed(rhs))))
        return rhs + rest

    def instability(self, point: Point, needed: Array) -> tuple[Bool[Array, ""], Array]:
        root, _, hessian = self._linearised(point.x, point.saved)
        saddle, descent = probe(hessian, self._noise(point.x), needed)
        # For the direction d this is KSd, but for saturated units, which follow the others.
        away = descent.direction - descent.image
        return saddle, away / (root.deviation + epsilon(away.dtype) ** 0.5)

    def covariance(self, x: Array) -> Array:
        root = self._root(x)
        scaled = root.inside(self.stiffness_matrix(self._means(x), x))
        return root.outside(inverse_spd(jnp.eye(x.size, dtype=x.dtype) - scaled))

    def _interaction(self, model: AbstractModel, means: Array) -> Float[Array, ""]:
        with full_precision():
            return self.free_energy.interaction(model, means)

    def _own(self, x: Array, means: Array) -> Array:
        """Return what each entry adds to -G apart from the interaction: entropy, and its field."""
        entropy = self.law.local_entropy(self.law.restricted(x, self.clamp), self.clamp)
        return entropy + self.beta * self.system.fields * means

    def _value(self, x: Array, means: Array, interaction: Array) -> Float[Array, ""]:
        own = self._own(x, means)
        total = jnp.sum(interaction - own) if interaction.ndim else interaction - jnp.sum(own)
        return total - self.beta * self.system.offset

    def _saved(self, means: Array, saved: Saved) -> Saved:
        return saved

    def _law_near(self, x: Array) -> Law:
        # Only our own interactions are known to ask about no means but those that they are given.
        is_ours = type(self.free_energy).interaction.__module__.startswith("plefka.")
        return self.law.around(self.clamp.mask, jax.lax.stop_gradient(x), is_ours)

    def _means(self, x: Array) -> Array:
        return self.clamp.impose(self.law.means(self.law.restricted(x, self.clamp)))

    def _deviation(self, x: Array) -> Array:
        return self.clamp.free(self.law.deviation(self.law.restricted(x, self.clamp)))

    def _root(self, x: Array) -> CovarianceRoot:
        return self.law.covariance_root(self.law.restricted(x, self.clamp), self.clamp)

    def _noise(self, x: Array) -> Array:
        # The uniform part makes a ferromagnet leave its saddle as one domain.
        return self.clamp.free(fixed_noise(x) + self.law.uniform_field(x) / 2)

    def _stiffness(self, means: Array, x: Array, saved: Saved | None = None) -> Operator:
        """x ↦ Kx, on the free entries."""
        return jax.linearize(lambda m: self.clamp.free(self.interaction_and_field(m, x)[1]), means)[
            1
        ]

    def _linearised(
        self, x: Array, saved: Saved | None = None
    ) -> tuple[CovarianceRoot, Operator, Operator]:
        """S, K and I - SᵀKS."""
        root, stiffness = self._root(x), self._stiffness(self._means(x), x, saved)
        return root, stiffness, lambda y: y - root.transposed(stiffness(root(y)))
