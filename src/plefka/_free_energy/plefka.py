"""Plefka's expansion of the Gibbs free energy in powers of the couplings."""

import functools
import math
import operator
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from .._models.model import AbstractModel, check_model
from .._support.arrays import is_concrete, with_members
from .._support.checks import check_count
from .._support.options import in_command, option
from ..operators import Sparse
from ..units._base import are_spins
from ..units._clamp import Clamp
from .base import AbstractFreeEnergy, as_means
from .closed_forms import TAPEquations, WeissEquations
from .contraction import dense_terms, multiplications
from .diagrams import Diagram, diagrams
from .equations import AbstractEquations
from .fluctuations import covariance_map, fluctuation
from .mean_field import MeanField
from .sparse_series import MAX_SPARSE_ORDER, GraphLoops, list_loops, sparse_graph, sparse_terms
from .spin_tap import SpinTAPEquations

# Each order has about three times as many diagrams as the previous order, and compile time grows
# with their number.
MAX_ORDER = 9
MAX_MULTIPLICATIONS = 1e12


class Plefka(AbstractFreeEnergy):
    """Plefka's expansion of the free energy in powers of the couplings, up to a given order.

    The free energy G and its gradient cost O(n²) up to order 2, O(n³) up to order 5, and O(n⁴)
    beyond. On a sparse graph, the cost of orders 3 and 4 is proportional to the number of edges,
    triangles and squares. If G would take more than 10¹² multiplications, a `ValueError` is raised.

    From order 2, `solve` reports `Status.OUTSIDE_VALIDITY` if the solution violates Plefka's
    condition for the series to converge.

    Args:
        order: The highest power of the couplings to include, from 1 to 9. Order 1 is `Weiss`, and
            order 2 is `TAP`. Vector units and triplet couplings are supported up to order 2.
    """

    order: int = eqx.field(static=True)
    _loops: GraphLoops | None = eqx.field(default=None, kw_only=True, repr=False)

    def __init__(self, order: int) -> None:
        self.order, self._loops = check_count(order, "order"), None
        if self.order > MAX_ORDER:
            raise ValueError(
                f"The order is {order}, which has over "
                f"{len(diagrams(6)) * 3 ** min(order - 6, 30):,} diagrams to compile. "
                f"Choose an order from 1 to {MAX_ORDER}."
            )

    def for_graph(self, model: AbstractModel) -> Self:
        """Return this expansion prepared for a sparse graph, for use under `jit`.

        On a sparse graph, orders 3 and 4 sum over a list of its short loops. Under `jit` the edges
        are traced, so the loops cannot be listed and a dense matrix would be needed. Call this
        method outside `jit` to list them in advance.

        Args:
            model: A model on the graph to prepare for.

        Returns:
            A free energy for any model that has the same edges in the same order. Using it with
                other edges raises `ValueError`, or gives `Status.NOT_FINITE` if the edges are
                traced and equal in number.
        """
        check_model(model)
        if isinstance(model.operator, Sparse) and not is_concrete(model.operator.edges):
            raise ValueError("The model's edges are being traced. Call for_graph outside jit.")
        return with_members(self, _loops=self._list_loops(model))

    def interaction(self, model: AbstractModel, m: Float[Array, " n"]) -> Float[Array, ""]:
        """Return the sum of the expansion's terms of orders 1 to `order`, at the means `m`.

        The couplings and fields of `model` must already be divided by the temperature.
        """
        return functools.reduce(operator.add, self._terms(model, m))

    def is_valid(self, model: AbstractModel, m: Float[Array, " n"]) -> Bool[ArrayLike, ""]:
        """Return whether Plefka's condition holds at the means `m`.

        The couplings and fields of `model` must already be divided by the temperature.

        The condition says that the couplings are weak enough for the expansion to converge. Order 1
        is always valid, because it gives a lower bound on log Z.
        """
        return self.order == 1 or super().is_valid(model, m)

    def terms(self, model: AbstractModel, m: ArrayLike) -> Float[Array, " order"]:
        """Return the separate terms of the expansion, at temperature 1.

        Args:
            model: The model.
            m: The means, in the shape of the fields, or a `Solution`.

        Returns:
            An array of shape `(order,)` with the terms of orders 1 to `order`.
        """
        check_model(model)
        return jnp.stack(self._terms(model.with_valid_tangents(), as_means(m, model, "m")))

    def error_estimate(self, model: AbstractModel, m: ArrayLike) -> Float[Array, ""]:
        """Estimate the error from truncating the expansion, at temperature 1.

        The estimate uses the last two terms, because one of them can vanish by symmetry. It is not
        a bound on the error.

        Args:
            model: The model.
            m: The means, in the shape of the fields, or a `Solution`.

        Returns:
            The sum of the absolute values of the last two terms.
        """
        return jnp.sum(jnp.abs(self.terms(model, m)[-2:]))

    def diagrams(self) -> tuple[Diagram, ...]:
        """Return the highest-order term of the expansion for spins, as a tuple of `Diagram`."""
        return diagrams(self.order)

    def latex(self) -> str:
        """Return the highest-order term of the expansion for spins, as LaTeX source.

        In the formula, v stands for 1 - m², and each index runs over all spins.
        """
        lines = " \\\\\n  &".join(diagram.latex() for diagram in self.diagrams())
        return f"\\begin{{aligned}}\nG_{{{self.order}}} = &{lines}\n\\end{{aligned}}"

    def _toward_weiss(self, model: AbstractModel, m: Array, strength: Array) -> Float[Array, ""]:
        first, *rest = self._terms(model, m)
        return first + strength * functools.reduce(operator.add, rest)

    def _terms(self, model: AbstractModel, m: Array) -> list[Array]:
        if self.order == 1:
            return [-model.operator.mean_log_weight(m, m.ndim)]
        terms = [-model.operator.estimated_log_weight(m), -fluctuation(model, m) / 2]
        if self.order == 2:
            return terms
        check_scalar_pairs(model, "An order above 2")
        cumulants = model.units.cumulants_of(m, model.beta, model.hint_for(m), self.order)
        if self.order == 3 and model.operator.stored_layers:  # A layered graph has no triangles.
            return terms + sparse_terms(3, model.pairwise_operator(), None, cumulants)
        graph = sparse_graph(model)
        if graph is not None and (loops := self._loops or self._list_loops(model)) is not None:
            loops.check_graph(graph)
            return terms + sparse_terms(self.order, graph, loops, cumulants)
        self._check_dense_cost(m.size, is_sparse=graph is not None)
        return terms + dense_terms(self.order, model.as_matrix(), cumulants)

    def _check_dense_cost(self, n: int, *, is_sparse: bool) -> None:
        """Raise an error if the expansion would take too many multiplications on a dense matrix."""
        remedy = "Lower the order."
        if is_sparse and self.order > MAX_SPARSE_ORDER:
            remedy = f"Lower the order to {MAX_SPARSE_ORDER}, which needs no dense matrix."
        elif is_sparse:
            remedy = (
                "The graph's edges are being traced, so its loops cannot be listed. Call "
                f"Plefka({self.order}).for_graph(model) outside jit, and pass its result to solve."
            )
        job = f"Order {self.order} on {n:,} units"
        if (cost := multiplications(self.order, n)) > MAX_MULTIPLICATIONS:
            raise ValueError(
                f"{job} takes about {cost:.1e} multiplications per step, and the limit is "
                f"{MAX_MULTIPLICATIONS:.0e}. {remedy}"
            )

    def _list_loops(self, model: AbstractModel) -> GraphLoops | None:
        if not 3 <= self.order <= MAX_SPARSE_ORDER:
            return None
        matrix_fits = len(model.fields) ** 3 <= MAX_MULTIPLICATIONS
        return list_loops(model, self.order, matrix_fits=matrix_fits)

    def _prepared(self, model: AbstractModel, conditions: tuple[Array, Clamp] | None = None) -> Any:
        if self._loops is None:
            loops = self._list_loops(model)
            return self if loops is None else with_members(self, _loops=loops)
        if (graph := sparse_graph(model)) is not None:
            self._loops.check_graph(graph)
        return self

    def _workspace(self, model: AbstractModel) -> int:
        if self._loops is not None and not model.operator.couples_all_pairs:
            return max(x.size for x in jax.tree.leaves((self._loops, model.fields)))
        if self.order > 2:
            return model.fields.size**2
        return 0 if self._has_closed_form(model) else super()._workspace(model)

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        if not self._has_closed_form(model):
            return MeanField(model, beta, clamp, self, has_limits=self.order > 1)
        if self.order == 1:
            return WeissEquations(model, beta, clamp)
        return (SpinTAPEquations if are_spins(model.units) else TAPEquations)(model, beta, clamp)

    def _has_closed_form(self, model: AbstractModel) -> bool:
        needs_graph = model.operator.block_shape and not covariance_map(model.operator)
        return model.is_pairwise and self.order <= (1 if needs_graph else 2)


class Weiss(Plefka):
    """The naive mean-field approximation, which is Plefka's expansion to first order.

    Its interaction is G₁ = -½ mᵀWm, for means m and couplings W. Its estimate of log Z is a lower
    bound on the true value.
    """

    def __init__(self) -> None:
        self.order, self._loops = 1, None


class TAP(Plefka):
    """The Thouless-Anderson-Palmer approximation, which is Plefka's expansion to second order.

    It adds the Onsager term -¼ Σ W²ᵢⱼvᵢvⱼ to the naive mean-field free energy `Weiss`, where W is
    the couplings and v the variances of the units (Kappen and Rodríguez 1998, eq. 3). It is the
    default free energy of `solve`, which reports `Status.OUTSIDE_VALIDITY` if the couplings are so
    strong that the solution violates Plefka's condition for the expansion to converge.

    Examples:
        With weak couplings, TAP is close to the exact log Z.

        >>> model = pf.sherrington_kirkpatrick(jax.random.key(0), 12, scale=0.5, field_scale=0.3)
        >>> tap, exact = pf.solve(model, pf.TAP()), pf.solve(model, pf.Exact())
        >>> print(f"TAP {tap.log_z:.2f}, exact {exact.log_z:.2f}")
        TAP 10.21, exact 10.16
    """

    def __init__(self) -> None:
        self.order, self._loops = 2, None


def pair_term(order: int, first: Array, rest: Array) -> Array:
    """Return the contribution of one pair of scalar units to -G at order k: Wᵢⱼᵏ κₖ(i) κₖ(j) / k!.

    Here κₖ is a unit's k-th cumulant, so κ₁ is its mean. `first` is one of the three factors, and
    `rest` is the product of the other two, or a sum of such products. Both may be arrays. A sum
    over both i and j counts each pair twice. On a graph without triangles, these are the only terms
    up to order 3.
    """
    return first * rest / math.factorial(order)


def check_scalar_pairs(model: AbstractModel, user: str) -> None:
    """Raise an error if the model has vector units, or couples more than two units in one term."""
    if model.fields.ndim > 1 or not model.is_pairwise:
        others = "Weiss, TAP, Bethe or Exact" if model.is_pairwise else "Weiss, TAP or Exact"
        others = others if model.units.offers("states") else "Weiss or TAP"
        raise ValueError(
            f"{user} is defined only for scalar units that are coupled in pairs. Use "
            f"{option('method', 'auto') if in_command() else others}."
        )
