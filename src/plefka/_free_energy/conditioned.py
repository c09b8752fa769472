"""An exact sum over the states of a few units, with an approximation for the other units."""

from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._fixed_point.driver import Outcome, Plan
from .._fixed_point.implicit import stop_gradient
from .._fixed_point.linear import Operator, largest
from .._fixed_point.problem import Point
from .._models.clamp import has_distribution, with_infinite_fields
from .._models.model import AbstractModel
from .._support.arrays import aligned, by_unit, default_tolerance, fixed_noise, with_members
from .._support.batching import in_chunks
from .._support.checks import check_count, check_instance
from .._support.device import mark_varying, varying_axes
from .._support.memory import check_device_memory
from ..units._clamp import NEVER, Clamp
from .base import AbstractFreeEnergy
from .equations import (
    AbstractEquations,
    Beliefs,
    beliefs_of,
    hessian_from_covariance,
    log_marginals_of,
)

_MAX_BRANCHES = 2**16


class Conditioned(AbstractFreeEnergy):
    """A free energy that sums exactly over `k` influential units, and approximates the others.

    `solve` picks the `k` units with the most influence through the couplings, and clamps them to
    each of their joint states in turn. It solves each of these branches with `free_energy`, and
    mixes the results, weighted by each branch's Z. This finds modes of the distribution that a
    single solution misses. Under `Weiss`, the lower bound on log Z can only get tighter.

    The branches run in a `vmap`. A solve has converged when all its branches have, ignoring any
    branch whose fraction of the total Z is below 2e-6 (1e-12 in float64).

    Args:
        free_energy: The approximation to use in each branch, such as `Bethe()`.
        k: The number of units to clamp. They may have at most 65,536 joint states.
    """

    free_energy: AbstractFreeEnergy
    k: int = eqx.field(static=True)
    _units: Any = eqx.field(repr=False)  # the units to clamp, or None until they are chosen

    def __init__(self, free_energy: AbstractFreeEnergy, k: int) -> None:
        check_instance(free_energy, AbstractFreeEnergy, "free_energy", "plefka.Bethe()")
        self.free_energy, self.k, self._units = free_energy, check_count(k, "k"), None

    def interaction(self, model: AbstractModel, m: Array) -> NoReturn:
        """Raise `ValueError` for any `model` and means `m`.

        This free energy is a function of the means in each branch, and not of their mixture.
        """
        raise ValueError(
            "The free energy of Conditioned is not a function of the means alone. Use solve, whose "
            "log_z is -G at the solution."
        )

    def is_valid(self, model: AbstractModel, m: Array) -> Any:
        """Return whether the inner `free_energy` is valid for `model` at the means `m`."""
        return self.free_energy.is_valid(model, m)

    def _prepared(self, model: AbstractModel, conditions: tuple[Array, Clamp] | None = None) -> Any:
        n, states = jax.eval_shape(lambda: model.state_table("Conditioned")).log_weights.shape
        if self.k > n or states**self.k > _MAX_BRANCHES:
            raise ValueError(
                f"Conditioning on {self.k} of {n} units takes {states}^{self.k} solves, and the "
                f"limit is {_MAX_BRANCHES:,}. Lower k."
            )
        each = 20 * (model.product_cost + model.fields.size) * model.fields.dtype.itemsize
        check_device_memory(states**self.k * each, f"Conditioning on {self.k} units", "Lower k.")
        units = self._units
        if units is None and conditions is not None:
            frozen, (temperature, clamp) = stop_gradient((model, conditions))
            units = hubs(frozen, temperature, clamp, self.k)
        inner = self.free_energy._prepared(model, conditions)
        return with_members(self, free_energy=inner, _units=units)

    def _workspace(self, model: AbstractModel) -> int:
        return self.free_energy._workspace(model)

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        table = model.state_table("Conditioned").within(clamp)
        digits = np.indices(self.k * table.log_weights.shape[1:]).reshape(self.k, -1)
        chosen, units = table.of(self._units), self._units

        def branch(states: Array) -> tuple[Clamp, Any]:
            extended = Clamp(clamp.mask.at[units].set(True), clamp.values.at[units].set(states))
            return extended, has_distribution(model, extended)

        clamps, exist = jax.vmap(branch, -1)(stop_gradient(chosen.pick(jnp.asarray(digits))))
        exist &= jnp.all(jnp.take_along_axis(chosen.log_weights, digits, 1) > NEVER / 2, axis=0)
        substitutes = jnp.where(exist, np.arange(len(exist)), jnp.argmax(exist))
        clamps = Clamp(*(x[substitutes] for x in clamps))
        return _Branches(self.free_energy, model, beta, clamps, exist, clamp)


@eqx.filter_jit
def hubs(model: AbstractModel, temperature: Array, clamp: Clamp, k: int) -> Int[Array, " k"]:
    """Choose the k unclamped units with the most influence, one at a time.

    Each is the unit with the largest entry in the leading eigenvector of tanh²(W), restricted to
    the units that remain.
    """
    free = ~by_unit(with_infinite_fields(model, clamp)[0].mask)
    couplings = model.operator.scaled(1 / temperature)
    noise = 1 + fixed_noise(free.astype(model.fields.dtype)) / 1000  # The noise breaks ties.

    def choose(unused: Array, _: None) -> tuple[Array, Array]:
        def step(_: int, x: Array) -> Array:
            image = jnp.where(unused & free, couplings.influence(model.fields, x), 0)
            return (image / largest(image) + x) / 2

        x = jax.lax.fori_loop(0, 30, step, jnp.where(unused & free, noise, 0))
        best = jnp.argmax(jnp.where(unused, x * noise, -1))
        return unused.at[best].set(False), best

    unused = mark_varying(free | True, varying_axes((couplings, free)))
    return jax.lax.scan(choose, unused, length=k)[1]


class _Branches(AbstractEquations):
    """The equations of all branches, which are solved independently. Their states are stacked."""

    free_energy: AbstractFreeEnergy
    model: AbstractModel
    beta: Array
    clamps: Clamp
    exist: Bool[Array, " branches"]
    clamp: Clamp
    hessian_is_smooth: ClassVar[bool] = True

    def run(self, solver: Any, at_temperature: Callable, x: Array, plan: Plan) -> Outcome:
        def alone(clamp: Clamp, x: Array) -> Outcome:
            return self._branch(clamp).run(
                solver, lambda t: at_temperature(t)._branch(clamp), x, plan
            )

        workspace = self.free_energy._workspace(self.model)
        found = jax.vmap(lambda *x: in_chunks(alone, *x, workspace=workspace))(self.clamps, x)
        weights, means, value, residual = self._mixture(found)
        matters = weights > default_tolerance(x)
        return Outcome(
            x=found.x,
            output=means,
            value=value,
            residual=residual,
            steps=found.steps.max(),
            history=jax.tree.map(lambda x: x[jnp.argmax(weights)], found.history),
            unstable=jnp.any(found.unstable & matters),
            valid=jnp.all(found.valid | ~matters),
        )

    @property
    def is_possible(self) -> Array:  # type: ignore[override]
        return jnp.any(self.exist)

    def start(self, means: Array | None) -> Array:
        return self._each(lambda branch: branch.start(means))

    def evaluate(self, x: Array) -> Point:
        return self._mixed(self._each(lambda branch, x: branch.evaluate(x), x))

    def solve_linear(self, x: Array, rhs: Array, *, transpose: bool) -> Array:
        found = self._each(lambda branch, *x: branch.solve_linear(*x, transpose=transpose), x, rhs)
        return jnp.where(self._matters(x, found), found, rhs)

    def beliefs(self, x: Array) -> Beliefs:
        def logs(clamp: Clamp, x: Array) -> Array:
            return log_marginals_of(self._scaled_model, clamp, self._branch(clamp).beliefs(x))

        points = self._each(lambda branch, x: branch.evaluate(x), x)
        terms = self._logits(points)[:, None, None] + jax.vmap(logs)(self.clamps, x)
        logits = jax.nn.logsumexp(terms - stop_gradient(self._logits(points)).max(), axis=0)
        return beliefs_of(self._scaled_model, self.clamp, self._mixed(points).output, logits)

    def covariance(self, x: Array) -> Array:
        points = self._each(lambda branch, x: branch.evaluate(x), x)
        mixed = self._mixed(points)
        within = self._each(lambda branch, x: branch.covariance(x), x)
        gaps = points.output - mixed.output[None]
        terms = jnp.where(self._matters(x, within), within, 0)
        terms += jax.vmap(lambda gap: jnp.tensordot(gap, gap, 0, precision="highest"))(gaps)
        return jnp.sum(aligned(mixed.saved, terms) * terms, axis=0)

    def hessian(self, x: Array) -> Operator:
        local = self.beliefs(x).local_fields
        return hessian_from_covariance(self._scaled_model, self.clamp, local, self.covariance(x))

    @property
    def _scaled_model(self) -> AbstractModel:
        return self.model.scaled(self.beta)

    def _branch(self, clamp: Clamp) -> AbstractEquations:
        return self.free_energy._equations(self.model, self.beta, clamp)

    def _each(self, function: Callable, *arrays: Array) -> Any:
        return jax.vmap(lambda clamp, *x: function(self._branch(clamp), *x))(self.clamps, *arrays)

    def _logits(self, points: Point | Outcome) -> Float[Array, " branches"]:
        return jnp.where(self.exist, -points.value, NEVER)

    def _matters(self, x: Array, like: Array) -> Array:
        return aligned(self.evaluate(x).saved > default_tolerance(x), like)

    def _mixed(self, points: Point) -> Point:
        """Combine the points of the branches into one point, with the branch weights in `saved`."""
        weights, means, value, residual = self._mixture(points)
        return Point(points.x, points.step, jnp.ones_like(value), means, value, residual, weights)

    def _mixture(self, points: Point | Outcome) -> tuple[Array, Array, Array, Array]:
        """Return the branch weights, and the means, free energy and residual of the mixture."""
        logits = self._logits(points)
        weights = jax.nn.softmax(logits)
        means = self.clamp.impose(jnp.sum(aligned(weights, points.output) * points.output, axis=0))
        residual = jnp.max(jnp.where(weights <= default_tolerance(weights), 0, points.residual))
        return weights, means, -jax.nn.logsumexp(logits), residual
