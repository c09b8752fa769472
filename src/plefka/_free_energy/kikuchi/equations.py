"""The stationarity conditions of the Kikuchi free energy. `layout.py` defines the terms used here.

The log-belief of an outer region is the sum of its fields, all the factors within it, and a table
of Lagrange multipliers. The state x holds the coefficients of the multipliers, but only for subsets
that several regions share, so no two states give the same beliefs. A solution has two properties.

1. *Agreement.* The outer regions have the same marginals on each inner region.
2. *Balance.* The regions' log-beliefs, times their counting numbers, sum to the model's log-weight.

A step has two parts. The first moves each region's log-marginals towards their mean over the
regions, which leaves the sum of the multipliers unchanged. The second subtracts the imbalance from
that sum. The step is therefore zero only if both parts are zero. The parts are the inner and the
outer step of the double loop of Heskes, Albers and Kappen (2003), taken at the same time. Unlike
that double loop, this iteration is not guaranteed to converge.

The log-marginals of a subset exclude the fields of its units, like the cavity fields of belief
propagation. They therefore stay finite at a state that a clamp rules out, so a clamp can be treated
as an extreme field.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.nn import log_softmax, logsumexp
from jaxtyping import Array, Bool, Float

from ..._fixed_point.arnoldi import growing_mode
from ..._fixed_point.automatic import Automatic
from ..._fixed_point.driver import AbstractSolver, Outcome, Plan
from ..._fixed_point.gmres import linearised
from ..._fixed_point.implicit import stop_gradient
from ..._fixed_point.linear import Operator
from ..._fixed_point.nonsymmetric import solve_by_runs, stays_near
from ..._fixed_point.problem import AbstractProblem, Point
from ..._fixed_point.strided import STRIDE, Strided
from ..._models.model import AbstractModel
from ..._support.arrays import epsilon, fixed_noise, matmul, once, peak, with_members
from ..._support.batching import only_if
from ...operators._factors import Factors
from ...units._base import Hint
from ...units._clamp import NEVER, Clamp
from ...units._table import StateTable
from ..bethe.messages import has_entropy
from ..equations import AbstractEquations, Beliefs, beliefs_of
from .bethe_start import bethe_cavities
from .layout import CellIndex, Indices, RegionLayout
from .response import SOFTNESS, linear_response, softened_hessian
from .tensors import Tensors, contrasts

_FITTING_STEPS = 60  # the number of steps that `start` takes to match given means
_DRIFT = 0.01  # If the next step is still larger than this, no minimum has those means.


class Marginals(NamedTuple):
    """The beliefs of the outer regions, and their marginals."""

    log_beliefs: Array  # as tables
    log_z: Float[Array, ""]  # the sum of the regions' log normalisers
    cells: Array  # extended tables of each subset's log-marginals, without its units' fields
    cavities: Float[Array, "n q"]  # the cells of the single units


class RegionEquations(AbstractProblem, AbstractEquations):
    """The Kikuchi equations, for a model whose units have a list of states."""

    model: AbstractModel  # divided by T
    clamp: Clamp
    table: StateTable
    at: Indices
    fields: Float[Array, "n q"]  # each unit's log-probabilities without couplings
    coefficients: Array  # the coefficients of the factors within each region
    excess: Array  # the part of `coefficients` that a sum over the regions would overcount
    constant: Float[Array, ""]  # the offset plus the log normalisers of `fields`
    mismatch: Any  # zero, or NaN if the layout belongs to another graph
    hessian_is_smooth: ClassVar[bool] = True
    hessian_softness: ClassVar[float] = SOFTNESS
    default_rule: ClassVar[Any] = Strided()

    @classmethod
    def of(cls, layout: RegionLayout, model: AbstractModel, clamp: Clamp, mismatch: Any) -> Self:
        """Return the equations of a model that is divided by T."""
        table = model.state_table("Kikuchi").within(clamp)
        logits = jnp.where(table.log_weights <= NEVER / 2, NEVER, table.logits(model.fields))
        model = model.replace(operator=model.operator.softened(model.fields))
        terms: Any = model.operator.as_tables(model.fields)
        entries = terms.log_tables(model.fields, table, layout.scopes) + stop_gradient(mismatch)
        # Without `once`, XLA would spend seconds on constant folding.
        at = once(jax.tree.map(jnp.asarray, layout.indices))
        tensors, index = Tensors(at.units, logits.shape[1]), at.factors
        pooled = jax.ops.segment_sum(entries, at.entries, len(index.pool_sizes))
        coefficients, excess = (
            _coefficients(tensors, index, x[index.pools])
            for x in (pooled, pooled - pooled / index.pool_sizes.astype(pooled.dtype))
        )
        constant = logsumexp(logits, axis=1).sum() + model.offset
        return cls(
            model, clamp, table, at, log_softmax(logits), coefficients, excess, constant, mismatch
        )

    @property
    def tensors(self) -> Tensors:
        return Tensors(self.at.units, self.fields.shape[1])

    def run(
        self, solver: AbstractSolver, at_temperature: Callable, x: Array, plan: Plan
    ) -> Outcome:
        if isinstance(solver, Automatic) and plan.unrolled is None:
            x = self._better_start(x, plan)
        return solver._run(self, at_temperature, x, plan)

    def start(self, means: Array | None) -> Array:
        x = jnp.zeros_like(self.coefficients, shape=self.at.shared.shape)
        if means is None:
            return x
        local = self.model.units.fields_for(means, self.model.beta, Hint(self.clamp.mask))
        # The means cannot resolve log-probabilities below this.
        rarest = math.log(epsilon(x.dtype))
        goal = jnp.maximum(log_softmax(self.table.logits(local)), rarest)
        alone, rate = jnp.maximum(self.fields, rarest), 1 / max(map(len, self.at.units))
        basis = jnp.asarray(contrasts(self.tensors.q)[:, 1:].T, x.dtype)

        def fit(_: Array, x: Array) -> Array:
            # For single units, a step towards the given means replaces the balance step.
            marginals = self._marginals(x)
            agreement, imbalance = self._conditions(x, marginals)
            logs = self._log_marginals(marginals)
            pulls = rate * (goal - jnp.maximum(logs, rarest))
            # A state that is ruled out has no mean to match, so it keeps the balance step.
            excess = matmul(imbalance[1 : 1 + logs[:, 1:].size].reshape(len(logs), -1), basis)
            excess -= jnp.sum(jnp.exp(logs) * excess, axis=1, keepdims=True)
            pulls = jnp.where(self.fields > NEVER / 2, pulls, -excess)
            return x + agreement + self._with_singles(-imbalance, pulls)

        return jax.lax.fori_loop(0, _FITTING_STEPS, fit, self._polarised(goal - alone))

    def evaluate(self, x: Array) -> Point:
        at, marginals = self.at, self._marginals(x)
        agreement, imbalance = self._conditions(x, marginals)
        step = agreement - imbalance[at.terms[at.shared]]
        # G is the mean of the imbalance minus the log normalisers. This form is stationary in x.
        beliefs = jnp.exp(marginals.log_beliefs)
        mean = jnp.sum(beliefs * self.tensors.tables_of(imbalance[at.terms]))
        value = mean - marginals.log_z - self.constant + self.mismatch
        means = self._means(self._log_marginals(marginals))
        # The second term propagates NaN even if the state is empty.
        residual = peak(step) + 0 * stop_gradient(marginals.log_z)
        return Point(x, step, jnp.ones_like(residual), means + self.mismatch, value, residual)

    def finished(self, point: Point) -> Point:
        # Because the value is recomputed here, the loop does not need it, and the compiler removes
        # it from every step.
        return self.evaluate(point.x)._replace(residual=point.residual)

    def improves(self, old: Point, new: Point) -> Bool[Array, ""]:
        return stays_near(old, new)

    def solve_linear(self, x: Array, rhs: Array, *, transpose: bool) -> Array:
        return solve_by_runs(linearised(self, x, transpose=transpose), rhs)

    def beliefs(self, x: Array) -> Beliefs:
        logits = self._log_marginals(self._marginals(x)) + self.mismatch
        return beliefs_of(self.model, self.clamp, self._means(logits), logits)

    def instability(self, point: Point, needed: Array) -> tuple[Bool[Array, ""], Array]:
        # The step goes downhill, so a perturbation grows under it if G has negative curvature.
        if not point.x.size:
            return needed & False, point.x
        shrink = linearised(self, point.x)

        def ahead(v: Array) -> Array:
            return jax.lax.fori_loop(0, STRIDE, lambda _, v: v - shrink(v), v)

        ordered = self._polarised(jnp.zeros_like(self.fields).at[:, -1].set(2))
        return growing_mode(ahead, fixed_noise(point.x) + ordered, needed)

    def within_validity(self, point: Point, needed: Array) -> Bool[Array, ""]:
        logs = self._marginals(point.x).cells + self.tensors.sums(_extended(self.fields))
        entropy = -jnp.sum(self._counts() * jnp.exp(logs) * logs)
        valid = has_entropy(-point.value, -point.value - entropy)
        if not isinstance(factors := self.model.operator, Factors):
            return valid
        index = self.at.factors
        zeros = jax.ops.segment_max(factors.zeros, self.at.entries, len(index.pool_sizes))
        return valid & (jnp.sum(zeros[index.pools] * jnp.exp(logs[index.cells])) < 1e-6)

    def hessian(self, x: Array) -> Operator:
        def local_at(push: Array, x: Array) -> tuple[Array, Array]:
            pushed = self._pushed(push)
            return pushed.evaluate(x).step, pushed.beliefs(x).local_fields

        return softened_hessian(local_at, x, self.model, self.clamp)

    def covariance(self, x: Array) -> Array:
        def means_at(push: Array, x: Array) -> tuple[Array, Array]:
            point = self._pushed(push).evaluate(x)
            return point.step, point.output

        return linear_response(means_at, x, self.clamp)

    def _pushed(self, push: Array) -> Self:
        """Return the equations with `push` added to the fields. Their value G is not correct."""
        logits = self.table._replace(log_weights=self.fields).logits(push)
        return with_members(self, fields=log_softmax(logits))

    def _better_start(self, x: Array, plan: Plan) -> Array:
        """Replace x by the Bethe solution if x is the default start or is far from a minimum."""
        marginals = self._marginals(x)
        agreement, imbalance = self._conditions(x, marginals)
        drift = peak(agreement - self._with_singles(imbalance, 0 * self.fields))

        def from_bethe() -> Array:
            means = self._means(self._log_marginals(marginals))
            cavities = bethe_cavities(self.model, self.clamp, self.fields, means, plan.tol)
            return self._polarised(cavities) + 0 * x  # The last term keeps a NaN start NaN.

        return only_if(plan.is_cold | (drift > _DRIFT), from_bethe, otherwise=x)

    def _means(self, log_marginals: Array) -> Array:
        return self.clamp.impose(self.table.average(jnp.exp(log_marginals)))

    def _marginals(self, x: Array) -> Marginals:
        tensors, fields = self.tensors, self.tensors.sums(self.fields)
        tables = tensors.tables_of(self.coefficients.at[self.at.shared].add(x))
        tables, log_z = tensors.normalised(tables, fields)
        cells = tensors.log_sums(tables, self.fields)
        return Marginals(tables + fields, log_z, cells, cells[self.at.singles])

    def _log_marginals(self, marginals: Marginals) -> Float[Array, "n q"]:
        return log_softmax(self.fields + marginals.cavities)

    def _conditions(self, x: Array, marginals: Marginals) -> tuple[Array, Array]:
        """Return the step of x towards agreement, and each term's imbalance per region."""
        at, index, tensors = self.at, self.at.inner, self.tensors
        pool_sizes, counts, rates = (
            y.astype(x.dtype) for y in (index.pool_sizes, at.counts, at.rates)
        )
        logs = marginals.cells[index.cells]
        mean = jax.ops.segment_sum(logs, index.pools, len(pool_sizes)) / pool_sizes
        pulls = rates[index.pools] * (mean[index.pools] - logs)
        inner = _coefficients(tensors, index, (counts / pool_sizes * mean)[index.pools])
        total = (inner + self.excess).at[at.shared].add(x)
        imbalance = jax.ops.segment_sum(total, at.terms, len(at.multiplicities))
        imbalance /= at.multiplicities.astype(x.dtype)
        return _coefficients(tensors, index, pulls)[at.shared], imbalance

    def _polarised(self, cavities: Float[Array, "n q"]) -> Array:
        """Return a rough state in which each region gets half of these cavity fields."""
        return self._with_singles(
            jnp.zeros_like(cavities, shape=len(self.at.multiplicities)), cavities / 2
        )

    def _with_singles(self, terms: Array, tables: Float[Array, "n q"]) -> Array:
        """Return the state with these `terms`, but with the single-unit terms from `tables`."""
        q = self.tensors.q
        singles = matmul(tables, jnp.asarray(contrasts(q)[:, 1:] / q, tables.dtype)).ravel()
        return terms.at[1 : 1 + singles.size].set(singles)[self.at.terms[self.at.shared]]

    def _counts(self) -> Array:
        """Return each cell's counting number, divided equally among the cells of its pool."""
        index, dtype = self.at.inner, self.fields.dtype
        is_summed = self.tensors.sums(_extended(0 * self.fields, 1))
        parts = self.at.counts.astype(dtype) / index.pool_sizes.astype(dtype)
        return (is_summed == 0).astype(dtype).at[index.cells].set(parts[index.pools])


def _coefficients(tensors: Tensors, index: CellIndex, values: Array) -> Array:
    """Put `values` in the cells of `index`, and return the coefficients of each region's sum."""
    cells = jnp.zeros_like(values, shape=tensors.size(tensors.q + 1))
    cells = cells.at[index.cells].set(values, indices_are_sorted=True, unique_indices=True)
    return tensors.coefficients_of_sum(cells)


def _extended(fields: Array, last: float = 0) -> Array:
    """Return the fields with one more entry, for a unit that is summed out."""
    return jnp.pad(fields, [(0, 0), (0, 1)], constant_values=last)
