"""The mean-field equations of any free energy that is written as a function of the means."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._fixed_point.driver import AbstractSolver, Outcome, Plan
from .._fixed_point.linear import Operator, conjugate_gradients, probe, solve_spd
from .._fixed_point.minimise import change_or_estimate
from .._fixed_point.problem import AbstractProblem, Point
from .._models.model import AbstractModel
from .._support.arrays import epsilon, fixed_noise, full_precision, once, peak, with_members
from .._support.batching import only_if
from .._support.linalg import inverse_spd
from ..units._base import AbstractUnits, Hint, fields_give_marginals, uniform_field
from ..units._clamp import Clamp
from ..units._covariance_root import CovarianceRoot
from .equations import AbstractEquations, Beliefs


class Terms(NamedTuple):
    """The intermediate results that `MeanField.evaluate` caches in `Point.saved`."""

    interaction: Array
    reaction: Any = None  # the Onsager coefficient W²v/T², under TAP for spins


class MeanField(AbstractProblem, AbstractEquations):
    """The equations x = h/T + f(m), with m = means(x) and f = -∂interaction/∂m.

    The state x is the local fields rather than the means: any x is allowed, so extrapolation
    needs no clipping, and nothing is lost where the means round to ±1. With K the Jacobian of f
    and S the `CovarianceRoot`, all linear algebra uses the symmetric operator I - SᵀKS,
    which is G's Hessian scaled to stay finite. Clamped entries have x = 0 and S = 0.

    This class gets f and K by autodiff. Its subclasses give closed forms, which multiply vectors
    by 1/T and never the couplings, so that a batch of temperatures shares one matrix.
    """

    model: AbstractModel  # at T = 1
    beta: Float[Array, ""]
    clamp: Clamp
    free_energy: Any
    operator: Any  # the model's operator, prepared for use in a loop
    fields: Array  # the model's fields, cached because an RBM would concatenate them at each step
    # This factor multiplies the terms beyond first order. It is 1, except while the solver looks
    # for a second starting point with the Weiss equations, when it is 0.
    strength: Any
    has_limits: bool = eqx.field(static=True)  # whether the approximation can be invalid
    hessian_is_smooth: ClassVar[bool] = True
    has_objective: ClassVar[bool] = True
    # A lagged step is a cheap update that computes neither G nor the residual. Under TAP, its
    # Onsager term uses the means of the previous step. `n_lagged` is the number of such updates per
    # solver step, of which the last is a full evaluation. It is 0 if an evaluation is so expensive
    # that conjugate gradients are faster from the start.
    n_lagged: ClassVar[int] = 0

    def __init__(
        self, model: AbstractModel, beta: Array, clamp: Clamp, free_energy: Any, *, has_limits: bool
    ) -> None:
        self.model, self.beta, self.clamp, self.free_energy = model, beta, clamp, free_energy
        self.operator, self.fields = model.operator.for_loops(), model.fields
        self.strength, self.has_limits = 1, has_limits

    @property
    def base_beta(self) -> Array:
        """The inverse temperature that multiplies the log of the units' base measure."""
        return self.beta * self.model.beta

    def means_at(self, x: Array) -> Array:
        """Return the means for the local fields x, with clamped units set to their values.

        The units convert fields to means. For spins this is `Spin.means_at`, which is tanh.
        """
        fields = self.model.units.restrict(x, self.clamp)
        return self.clamp.impose(self.model.units.means_at(fields, self.base_beta))

    def interaction_and_field(self, means: Array, x: Array) -> tuple[Array, Array]:
        """Return the interaction, as a scalar or as one term per unit, and the field f.

        x holds the local fields of these means, so that they need not be found by inversion.
        Subclasses with closed forms override this method, `unit_field` and `stiffness_matrix`.
        """

        def interaction(means: Array) -> Float[Array, ""]:
            model = self._scaled_model(means, x)
            with full_precision():
                # A Python integer means that the problem is never relaxed to the Weiss equations.
                if isinstance(self.strength, int):
                    return self.free_energy.interaction(model, means)
                return self.free_energy._toward_weiss(model, means, self.strength)

        value, slope = jax.value_and_grad(interaction)(means)
        return value, -slope

    def unit_field(self, means: Array, x: Array, unit: Array) -> Array:
        """Return one unit's entry of the field f."""
        return self.interaction_and_field(means, x)[1][unit]

    def stiffness_matrix(self, means: Array, x: Array) -> Float[Array, "n n"]:
        """Return K as a dense matrix.

        It is computed a few rows at a time, because from order 3 each row needs O(n²) memory.
        """
        n = means.size
        basis = jnp.eye(n, dtype=means.dtype).reshape(n, *means.shape)
        rows = jax.lax.map(self._stiffness(means, x), basis, batch_size=max(1, 2**22 // n**2))
        return rows.reshape(n, n)

    def start(self, means: Array | None) -> Array:
        if means is None:
            return self.clamp.free(self.beta * self.fields)
        return self.clamp.free(
            self.model.units.fields_for(means, self.base_beta, Hint(self.clamp.mask))
        )

    def run(
        self, solver: AbstractSolver, at_temperature: Callable, x: Array, plan: Plan
    ) -> Outcome:
        return solver._run(self, at_temperature, x, plan)

    def evaluate(self, x: Array) -> Point:
        means = self.means_at(x)
        interaction, induced = self.interaction_and_field(means, x)
        image = self.clamp.free(self.beta * self.fields + induced)
        step, value = image - x, self._value(x, means, interaction)
        fixed_x, fixed_step = jax.lax.stop_gradient((x, step))
        moved = once(jax.lax.stop_gradient(self.means_at(image) - means))
        change = jnp.abs(moved) / self.model.units.scale_of(means)
        # A non-finite step or value makes the residual non-finite. With lagged steps the value is
        # left out, so that it need not be computed.
        residual = peak(change, step if self.n_lagged else step + value)
        # The second term gives weight to a unit that is saturated at the wrong value.
        weight = self._deviation(fixed_x) + jnp.sqrt(change / (1 + jnp.abs(fixed_step)))
        saved = self._terms(means, interaction)
        return Point(x, step, weight, means, value, residual, saved, change=moved)

    def finished(self, point: Point) -> Point:
        return point._replace(value=self._value(point.x, point.output, point.saved.interaction))

    def beliefs(self, x: Array) -> Beliefs:
        units = self.model.units
        if fields_give_marginals(units) or (table := units.state_table(x, self.base_beta)) is None:
            return Beliefs(x)
        return Beliefs(x, table.within(self.clamp).logits(x))

    def hessian(self, x: Array) -> Operator:
        return self._linearised(x)[2]

    def improves(self, old: Point, new: Point) -> Bool[Array, ""]:
        # The gradient of G with respect to x is -SSᵀ·step. The trapezoid rule then gives an
        # estimate of the change of G.
        roots = ((self._root(point.x), point.step) for point in (old, new))
        slopes = sum(root(root.transposed(step)) for root, step in roots)
        estimate = -jnp.sum(slopes * (new.x - old.x)) / 2
        size: Any = old.x.size
        if type(self.model.units).entropies_at is AbstractUnits.entropies_at:
            # The default entropy is a difference of larger terms, so its rounding error is larger.
            size += jnp.sum(jnp.abs(old.x * old.output))
        change = change_or_estimate(old.value, new.value, estimate, size)
        return (change <= 0) & jnp.isfinite(new.residual + new.value)

    def lagged_steps(self, point: Point, x: Array, count: Array) -> tuple[Array, Array]:
        """Take `count` lagged steps from x, the state after `point`, with no convergence test.

        Return the final state, and the means of the step before it, which `lag` needs.
        """
        x = jax.lax.fori_loop(0, count, lambda _, x: x + self.evaluate(x).step, x)
        return x, point.output

    def rises(self, old: Point, new: Point) -> tuple[Array, Array]:
        """Return two per-unit estimates of the increase of G from `old` to `new`.

        The first is the difference of the two values of G, which is lost in rounding for a short
        move. The second is the trapezoid rule, using that the gradient of G with respect to the
        means is minus the step. It is inaccurate for a long move. An allowance for rounding error
        is subtracted from each estimate.
        """
        eps = epsilon(new.x.dtype)
        slope, move = old.step + new.step, new.output - old.output
        rounding = jnp.abs(slope * new.output) + jnp.abs(move) * (1 + jnp.abs(new.x))

        def interaction(point: Point) -> Array:
            return point.saved.interaction / (1 if point.saved.interaction.ndim else new.x.size)

        before, after = (
            interaction(p) - self._single_unit_terms(p.x, p.output) for p in (old, new)
        )
        size = 1 + jnp.abs(after) + jnp.abs(new.x * new.output)
        return after - before - eps**0.5 * size, -slope * move - eps * rounding

    def sweep(self, x: Array) -> Array:
        def update(unit: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            x, means = carry
            local = self.beta * self.fields[unit] + self.unit_field(means, x, unit)
            x = x.at[unit].set(jnp.where(self.clamp.mask[unit], 0, local))
            return x, means.at[unit].set(self.means_at(x)[unit])

        return jax.lax.fori_loop(0, len(x), update, (x, self.means_at(x)))[0]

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
        # For the direction d, `away` is SᵀKSd. Dividing by the deviation gives the change of the
        # fields, KSd. Saturated units barely move at first, and follow the other units later.
        away = descent.direction - descent.image
        return saddle, away / (root.deviation + epsilon(away.dtype) ** 0.5)

    def covariance(self, x: Array) -> Array:
        root = self._root(x)
        scaled = root.inside(self.stiffness_matrix(self.means_at(x), x))
        return root.outside(inverse_spd(jnp.eye(x.size, dtype=x.dtype) - scaled))

    def within_validity(self, point: Point, needed: Array) -> Bool[Array, ""]:
        if not self.has_limits:
            return needed | True

        def test() -> Array:
            model = self._scaled_model(point.output, point.x)
            with full_precision():
                return jnp.asarray(self.free_energy.is_valid(model, point.output), bool)

        return only_if(needed & (self.strength == 1), test, otherwise=needed | True)

    def relaxed(self, flag: Array) -> Self | None:
        """Return equations that reduce to Weiss's if `flag` is true. Those are always valid."""
        if not self.has_limits or self.operator.pair_operator is None:
            return None
        return with_members(self, strength=1 - flag.astype(self.beta.dtype))

    def hint(self, x: Array) -> Hint:
        """Return a `Hint` that gives x as the exact local fields of its means."""
        return Hint(self.clamp.mask, jax.lax.stop_gradient(x), is_exact=True)

    def _scaled_model(self, means: Array, x: Array) -> AbstractModel:
        """Return the model divided by T, in the form that a free energy's methods expect."""
        return self.model.scaled(self.beta, (means, self.hint(x)))

    def _single_unit_terms(self, x: Array, means: Array) -> Array:
        """Return each entry's contribution to -G from its entropy and its field."""
        units = self.model.units
        entropy = units.entropies_at(units.restrict(x, self.clamp), self.base_beta, self.clamp)
        return entropy + self.beta * self.fields * means

    def _value(self, x: Array, means: Array, interaction: Array) -> Float[Array, ""]:
        single = self._single_unit_terms(x, means)
        total = jnp.sum(interaction - single) if interaction.ndim else interaction - jnp.sum(single)
        return total - self.beta * self.model.offset

    def _terms(self, means: Array, interaction: Array) -> Terms:
        return Terms(interaction)

    def _deviation(self, x: Array) -> Array:
        units = self.model.units
        return self.clamp.free(units.deviations_at(units.restrict(x, self.clamp), self.base_beta))

    def _root(self, x: Array) -> CovarianceRoot:
        units = self.model.units
        return units.covariance_root(units.restrict(x, self.clamp), self.base_beta, self.clamp)

    def _noise(self, x: Array) -> Array:
        # The uniform part makes a ferromagnet leave its saddle point as a single domain.
        return self.clamp.free(fixed_noise(x) + uniform_field(x) / 2)

    def _stiffness(self, means: Array, x: Array, saved: Terms | None = None) -> Operator:
        """Return the product with K, restricted to the entries that are not clamped."""

        def field(means: Array) -> Array:
            return self.clamp.free(self.interaction_and_field(means, x)[1])

        return jax.linearize(field, means)[1]

    def _linearised(
        self, x: Array, saved: Terms | None = None
    ) -> tuple[CovarianceRoot, Operator, Operator]:
        """Return S, and the products with K and with I - SᵀKS."""
        root, stiffness = self._root(x), self._stiffness(self.means_at(x), x, saved)
        return root, stiffness, lambda y: y - root.transposed(stiffness(root(y)))
