"""Plefka's expansion of the Gibbs free energy in powers of the couplings."""

import functools
import operator

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._models.base import AbstractModel, check_model, constrained, system_of
from .._models.system import System
from .._support.arrays import inner, matmul
from .._support.checks import check_count
from ..units._clamp import Clamp
from .base import AbstractFreeEnergy, as_means, inherits_interaction
from .contraction import multiplications, order_term
from .diagrams import Diagram, diagrams
from .equations import AbstractEquations, MeanField
from .fluctuations import fluctuation
from .plefka_equations import (
    PairSeriesEquations,
    SeriesEquations,
    SpinSeriesEquations,
    SpinTAPEquations,
    TAPEquations,
    WeissEquations,
)

MAX_ORDER = 9  # each order has three times the diagrams of the last, and compiles accordingly
MAX_MULTIPLICATIONS = 1e12


class Plefka(AbstractFreeEnergy):
    """The expansion through `order` in the couplings: 1 is `Weiss`, 2 is `TAP`, and 9 the limit.

    G and its gradient cost O(n²) through order 2, O(n³) through order 5, and O(n⁴) beyond. A G
    of over 10¹² multiplications is refused. From order 2, `solve` flags a solution that breaks
    Plefka's condition for the series to converge. Vector units and triplets go to order 2.
    """

    order: int = eqx.field(static=True)

    def __init__(self, order: int) -> None:
        self.order = check_count(order, "order")
        if self.order > MAX_ORDER:
            raise ValueError(
                f"order is {order}, with over {len(diagrams(6)) * 3 ** min(order - 6, 30):,} "
                f"diagrams to compile. Choose an order from 1 to {MAX_ORDER}."
            )

    def interaction(self, model: AbstractModel, m: Float[Array, " n"]) -> Float[Array, ""]:
        """G₁ + … + G_order."""
        return functools.reduce(operator.add, self._terms(system_of(model), m))

    def terms(self, model: AbstractModel, m: ArrayLike) -> Float[Array, " order"]:
        """G₁ to G_order at the `(n,)` means `m`, at T = 1."""
        check_model(model)
        return jnp.stack(self._terms(system_of(constrained(model)), as_means(m, model, "m")))

    def error_estimate(self, model: AbstractModel, m: ArrayLike) -> Float[Array, ""]:
        """The size of the last two terms, since one can vanish by symmetry. It is no bound."""
        return jnp.sum(jnp.abs(self.terms(model, m)[-2:]))

    def diagrams(self) -> tuple[Diagram, ...]:
        """The highest term's diagrams for spins, with an exact `weight`, `edges` and `vertices`."""
        return diagrams(self.order)

    def latex(self) -> str:
        """The highest term for spins, where v = 1 - m² and each index runs over all of them."""
        lines = " \\\\\n  &".join(diagram.latex() for diagram in self.diagrams())
        return f"\\begin{{aligned}}\nG_{{{self.order}}} = &{lines}\n\\end{{aligned}}"

    def _first_order_and_rest(self, model: AbstractModel, m: Array) -> tuple[Array, Array]:
        """Split the interaction into Weiss's term and all that is added to it."""
        if inherits_interaction(self, Plefka):
            first, *rest = self._terms(system_of(model), m)
            return first, functools.reduce(operator.add, rest)
        first = -system_of(model).coupled_weight(m)
        return first, self.interaction(model, m) - first

    def _terms(self, system: System, m: Array) -> list[Array]:
        if self.order == 1:
            return [-system.coupled_weight(m)]
        terms = [-system.links.estimated_weight(m), -fluctuation(system, m) / 2]
        if self.order == 2:
            return terms
        check_scalar_pairs(system, "An order above 2")
        links, generated = system.links, range(5, self.order + 1)
        is_bipartite = bool(links.layers)  # and so without triangles
        cost = links.size**1.5 if is_bipartite and self.order == 3 else float(m.size) ** 3
        cost += sum(multiplications(k, m.size) for k in generated)
        if cost > MAX_MULTIPLICATIONS:
            raise ValueError(
                f"Order {self.order} on {m.size:,} units takes about {cost:.1e} multiplications a "
                f"step, and the limit is {MAX_MULTIPLICATIONS:.0e}. Lower the order."
            )
        v, *ratios = cumulants = system.law.cumulants(m, self.order)
        third = -inner(v * ratios[0], links.raised(3).product(v * ratios[0])) / 12
        if is_bipartite and self.order == 3:
            return [*terms, third]
        w = system.couplings
        paths = matmul(w * v[None], w)
        terms.append(third - inner(v, matmul(w * paths, v)) / 6)
        if self.order > 3:
            terms.append(_fourth(w, paths, v, *ratios[:2]))
        return terms + [_generated(k, w, cumulants) for k in generated]

    def _workspace(self, model: AbstractModel) -> int:
        links = system_of(model).links
        if self.order > 2:
            return model.fields.size**2
        has_closed_form = links.is_pairwise and (self.order == 1 or not links.has_blocks)
        return (
            0
            if has_closed_form and inherits_interaction(self, Plefka)
            else super()._workspace(model)
        )

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        system, closed_form = system_of(model), inherits_interaction(self, Plefka)
        kind: type[MeanField]
        if self.order == 1:
            kind = WeissEquations if closed_form and system.links.is_pairwise else MeanField
        elif system.links.has_blocks or not system.links.is_pairwise:
            kind = SeriesEquations
        elif self.order == 2 and closed_form:
            kind = SpinTAPEquations if system.law.is_spin else TAPEquations
        else:
            kind = SpinSeriesEquations if system.law.is_spin else PairSeriesEquations
        return kind(model, beta, clamp, self)


class Weiss(Plefka):
    """Naive mean field, G₁ = -½ mᵀWm. Its log Z is never above the true one."""

    def __init__(self) -> None:
        self.order = 1


class TAP(Plefka):
    """Weiss plus Onsager's term, -¼ Σ W²ᵢⱼvᵢvⱼ for variances v: Kappen-Rodríguez, eq. 3."""

    def __init__(self) -> None:
        self.order = 2


def check_scalar_pairs(system: System, user: str) -> None:
    """Refuse vector units, and terms of more than two."""
    if system.fields.ndim > 1 or not system.links.is_pairwise:
        others = "Weiss, TAP, Bethe or Exact" if system.links.is_pairwise else "Weiss, TAP or Exact"
        raise ValueError(
            f"{user} is defined for scalar units that are coupled in pairs. Use "
            f"{others if system.law.offers('states') else 'Weiss or TAP'}."
        )


def _fourth(w: Array, paths: Array, v: Array, r3: Array, r4: Array) -> Array:
    """`paths` is W diag(v) W, and rₖ = κₖ/v. Powers of W are elementwise."""
    k3, k4 = v * r3, v * r4
    pairs, triangles = inner(k4, matmul(w**4, k4)), inner(k3, matmul(w**2 * paths, k3))
    squares, echoes = inner(v, matmul(paths**2, v)), inner(k4 - k3 * r3, matmul(w**2, v) ** 2)
    return -pairs / 48 - triangles / 4 - (squares + echoes) / 8


_generated = jax.jit(order_term, static_argnums=0)  # so that a solve traces it once
