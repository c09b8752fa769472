"""Plefka's expansion of the Gibbs free energy in powers of the couplings."""

import functools
import math
import operator

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from .._models.model import AbstractModel, check_model
from .._support.arrays import inner, matmul
from .._support.checks import check_count
from ..units._base import are_spins
from ..units._clamp import Clamp
from .base import AbstractFreeEnergy, as_means
from .closed_forms import TAPEquations, WeissEquations
from .contraction import multiplications, order_term
from .diagrams import Diagram, diagrams
from .equations import AbstractEquations
from .fluctuations import fluctuation
from .mean_field import MeanField
from .spin_tap import SpinTAPEquations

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
        """Return G₁ + … + G_order."""
        return functools.reduce(operator.add, self._terms(model, m))

    def is_valid(self, model: AbstractModel, m: Float[Array, " n"]) -> Bool[ArrayLike, ""]:
        """Return whether Plefka's condition holds. Order 1 is a bound, and so is always valid."""
        return self.order == 1 or super().is_valid(model, m)

    def terms(self, model: AbstractModel, m: ArrayLike) -> Float[Array, " order"]:
        """Return G₁ to G_order at the `(n,)` means `m`, at T = 1."""
        check_model(model)
        return jnp.stack(self._terms(model.with_valid_tangents(), as_means(m, model, "m")))

    def error_estimate(self, model: AbstractModel, m: ArrayLike) -> Float[Array, ""]:
        """Return the size of the last two terms, as one can vanish by symmetry. It is no bound."""
        return jnp.sum(jnp.abs(self.terms(model, m)[-2:]))

    def diagrams(self) -> tuple[Diagram, ...]:
        """Return the last term's diagrams for spins, each with `weight`, `edges` and `vertices`."""
        return diagrams(self.order)

    def latex(self) -> str:
        """Return the last term for spins, where v = 1 - m² and each index runs over all spins."""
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
        pairs, generated = model.pairwise_operator(), range(5, self.order + 1)
        is_bipartite = bool(pairs.stored_layers)  # and so without triangles
        cost = model.product_cost**1.5 if is_bipartite and self.order == 3 else float(m.size) ** 3
        cost += sum(multiplications(k, m.size) for k in generated)
        if cost > MAX_MULTIPLICATIONS:
            raise ValueError(
                f"Order {self.order} on {m.size:,} units takes about {cost:.1e} multiplications a "
                f"step, and the limit is {MAX_MULTIPLICATIONS:.0e}. Lower the order."
            )
        v, *ratios = cumulants = model.units.cumulants_of(
            m, model.beta, model.hint_for(m), self.order
        )
        third = -pair_term(3, v * ratios[0], pairs.multiply(v * ratios[0], 3)).sum() / 2
        if is_bipartite and self.order == 3:
            return [*terms, third]
        w = model.as_matrix()
        paths = matmul(w * v[None], w)
        terms.append(third - inner(v, matmul(w * paths, v)) / 6)
        if self.order > 3:
            terms.append(_fourth(w, paths, v, *ratios[:2]))
        return terms + [_generated(k, w, cumulants) for k in generated]

    def _workspace(self, model: AbstractModel) -> int:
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
        return model.is_pairwise and self.order <= (1 if model.operator.block_shape else 2)


class Weiss(Plefka):
    """Naive mean field, G₁ = -½ mᵀWm. Its log Z is never above the true one."""

    def __init__(self) -> None:
        self.order = 1


class TAP(Plefka):
    """Weiss plus Onsager's term, -¼ Σ W²ᵢⱼvᵢvⱼ for variances v: Kappen-Rodríguez, eq. 3."""

    def __init__(self) -> None:
        self.order = 2


def pair_term(order: int, first: Array, rest: Array) -> Array:
    """Return what one pair of scalar units adds to -G at order k: Wᵢⱼᵏ κₖ(i) κₖ(j) / k!.

    Here κₖ is a unit's cumulant, and κ₁ its mean. `first` is one of the three factors, and `rest`
    is the product of the other two, or a sum of such products. Both may be arrays. A sum over both
    i and j counts each pair twice. Without triangles, these are all of the terms through order 3.
    """
    return first * rest / math.factorial(order)


def check_scalar_pairs(model: AbstractModel, user: str) -> None:
    """Refuse vector units, and terms of more than two."""
    if model.fields.ndim > 1 or not model.is_pairwise:
        others = "Weiss, TAP, Bethe or Exact" if model.is_pairwise else "Weiss, TAP or Exact"
        raise ValueError(
            f"{user} is defined for scalar units that are coupled in pairs. Use "
            f"{others if model.units.offers('states') else 'Weiss or TAP'}."
        )


def _fourth(w: Array, paths: Array, v: Array, r3: Array, r4: Array) -> Array:
    """Return G₄. `paths` is W diag(v) W, and rₖ = κₖ/v. Powers of W are elementwise."""
    k3, k4 = v * r3, v * r4
    pairs = pair_term(4, k4, matmul(w**4, k4)).sum()
    triangles = inner(k3, matmul(w**2 * paths, k3))
    squares, echoes = inner(v, matmul(paths**2, v)), inner(k4 - k3 * r3, matmul(w**2, v) ** 2)
    return -pairs / 2 - triangles / 4 - (squares + echoes) / 8


_generated = jax.jit(order_term, static_argnums=0)  # so that a solve traces it once
