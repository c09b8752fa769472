"""A sum over the states of a few units, with an approximation for the rest in each."""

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
    """Clamp the `k` most influential units in each of their states, solve, and mix the results.

    That finds the modes that one solution misses, at the cost of a `vmap` over up to 65,536
    branches. Under `Weiss` the bound on log Z can only tighten. A solve has converged once all its
    branches have, but for those whose weight is below the default tolerance.
    """

    free_energy: AbstractFreeEnergy
    k: int = eqx.field(static=True)
    _units: Any = eqx.field(repr=False)  # once they are chosen

    def __init__(self, free_energy: AbstractFreeEnergy, k: int) -> None:
        check_instance(free_energy, AbstractFreeEnergy, "free_energy", "plefka.Bethe()")
        self.free_energy, self.k, self._units = free_energy, check_count(k, "k"), None

    def interaction(self, model: AbstractModel, m: Array) -> NoReturn:
        """Raise `ValueError`: this G is a function of each branch's means, not of their mixture."""
        raise ValueError("Conditioned is no function of the means alone. Use solve for its log_z.")

    def is_valid(self, model: AbstractModel, m: Array) -> Any:
        """Return whether the approximation within each branch holds at these means."""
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
        own, units = table.of(self._units), self._units

        def branch(states: Array) -> tuple[Clamp, Any]:
            held = Clamp(clamp.mask.at[units].set(True), clamp.values.at[units].set(states))
            return held, has_distribution(model, held)

        clamps, exist = jax.vmap(branch, -1)(stop_gradient(own.pick(jnp.asarray(digits))))
        exist &= jnp.all(jnp.take_along_axis(own.log_weights, digits, 1) > NEVER / 2, axis=0)
        stand_ins = jnp.where(exist, np.arange(len(exist)), jnp.argmax(exist))
        clamps = Clamp(*(x[stand_ins] for x in clamps))
        return _Branches(self.free_energy, model, beta, clamps, exist, clamp)


@eqx.filter_jit
def hubs(model: AbstractModel, temperature: Array, clamp: Clamp, k: int) -> Int[Array, " k"]:
    """Choose k free units in turn, each the largest entry of the top eigenvector of tanh² W."""
    free = ~by_unit(with_infinite_fields(model, clamp)[0].mask)
    couplings = model.operator.scaled(1 / temperature)
    noise = 1 + fixed_noise(free.astype(model.fields.dtype)) / 1000  # it breaks ties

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
    """The equations of all branches. The state stacks theirs, and each is solved alone."""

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
        return self._each(lambda own: own.start(means))

    def evaluate(self, x: Array) -> Point:
        return self._mixed(self._each(lambda own, x: own.evaluate(x), x))

    def solve_linear(self, x: Array, rhs: Array, *, transpose: bool) -> Array:
        found = self._each(lambda own, *x: own.solve_linear(*x, transpose=transpose), x, rhs)
        return jnp.where(self._matters(x, found), found, rhs)

    def beliefs(self, x: Array) -> Beliefs:
        def logs(clamp: Clamp, x: Array) -> Array:
            return log_marginals_of(self._scaled_model, clamp, self._branch(clamp).beliefs(x))

        points = self._each(lambda own, x: own.evaluate(x), x)
        terms = self._logits(points)[:, None, None] + jax.vmap(logs)(self.clamps, x)
        logits = jax.nn.logsumexp(terms - stop_gradient(self._logits(points)).max(), axis=0)
        return beliefs_of(self._scaled_model, self.clamp, self._mixed(points).output, logits)

    def covariance(self, x: Array) -> Array:
        points = self._each(lambda own, x: own.evaluate(x), x)
        mixed = self._mixed(points)
        within = self._each(lambda own, x: own.covariance(x), x)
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
        """Combine the branches' points into one, which saves their weights."""
        weights, means, value, residual = self._mixture(points)
        return Point(points.x, points.step, jnp.ones_like(value), means, value, residual, weights)

    def _mixture(self, points: Point | Outcome) -> tuple[Array, Array, Array, Array]:
        """Return the branches' weights, and their mixture's means, free energy and residual."""
        logits = self._logits(points)
        weights = jax.nn.softmax(logits)
        means = self.clamp.impose(jnp.sum(aligned(weights, points.output) * points.output, axis=0))
        residual = jnp.max(jnp.where(weights <= default_tolerance(weights), 0, points.residual))
        return weights, means, -jax.nn.logsumexp(logits), residual
