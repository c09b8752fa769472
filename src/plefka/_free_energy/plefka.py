"""Plefka's expansion of the Gibbs free energy in powers of the couplings."""

import functools
import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._models.base import AbstractModel, check_model
from .._models.clamp import Clamp
from .._models.spins import AbstractSpinModel
from .._support.arrays import inner, matmul
from .._support.checks import check_count
from .base import AbstractFreeEnergy, as_means
from .contraction import multiplications, order_term
from .diagrams import Diagram, diagrams
from .equations import AbstractEquations, MeanField
from .plefka_equations import SeriesEquations, SpinSeriesEquations, TAPEquations, WeissEquations

MAX_ORDER = 9  # each order has three times the diagrams of the last, and compiles accordingly
MAX_MULTIPLICATIONS = 1e12


class Plefka(AbstractFreeEnergy):
    """The expansion through `order` in the couplings: 1 is `Weiss`, 2 is `TAP`, and 9 the limit.

    G and its gradient cost O(n²) through order 2, O(n³) through order 5, and O(n⁴) beyond. A G
    of over 10¹² multiplications is refused. From order 2, `solve` flags a solution that breaks
    Plefka's condition for the series to converge. Potts and triplet models go to order 2.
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
        return functools.reduce(operator.add, self._terms(model, m))

    def terms(self, model: AbstractModel, m: ArrayLike) -> Float[Array, " order"]:
        """G₁ to G_order at the `(n,)` means `m`, at T = 1."""
        check_model(model)
        return jnp.stack(self._terms(model._constrained(), as_means(m, model, "m")))

    def error_estimate(self, model: AbstractModel, m: ArrayLike) -> Float[Array, ""]:
        """The size of the last two terms, since one can vanish by symmetry. It is no bound."""
        return jnp.sum(jnp.abs(self.terms(model, m)[-2:]))

    def diagrams(self) -> tuple[Diagram, ...]:
        """The diagrams of the highest term, each with an exact `weight`, `edges` and `vertices`."""
        return diagrams(self.order)

    def latex(self) -> str:
        """The formula of the highest term, where v = 1 - m² and each index runs over all spins."""
        lines = " \\\\\n  &".join(diagram.latex() for diagram in self.diagrams())
        return f"\\begin{{aligned}}\nG_{{{self.order}}} = &{lines}\n\\end{{aligned}}"

    def _terms(self, model: Any, m: Array) -> list[Array]:
        terms = [-model._coupled_weight(m)]
        if self.order > 1:
            terms.append(-model._fluctuation(m) / 2)
        if self.order > 2:
            generated = range(5, self.order + 1)
            cost = model.couplings.size**1.5 + sum(multiplications(k, m.size) for k in generated)
            if cost > MAX_MULTIPLICATIONS:
                raise ValueError(
                    f"Order {self.order} on {m.size:,} spins takes about {cost:.1e} "
                    f"multiplications a step, and the limit is {MAX_MULTIPLICATIONS:.0e}. "
                    "Lower the order."
                )
            terms.append(_third(model, m))
        if self.order > 3:
            w = model._dense_for(f"Order {self.order}").couplings
            terms += [_fourth(w, m), *(_generated(k, w, m) for k in generated)]
        return terms

    def _needs_dense(self) -> bool:
        return self.order > 2

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        parts = (beta, clamp, self)
        if not isinstance(model, AbstractSpinModel):
            return (MeanField if self.order == 1 else SeriesEquations)(model, *parts)
        closed_form = self._inherits_interaction(Plefka)
        if self.order == 1:
            return (WeissEquations if closed_form else MeanField)(model, *parts)
        kind = TAPEquations if self.order == 2 and closed_form else SpinSeriesEquations
        return kind(model, *parts, model._raised(2))


class Weiss(Plefka):
    """Naive mean field, G₁ = -½ mᵀWm. Its log Z is never above the true one."""

    def __init__(self) -> None:
        self.order = 1


class TAP(Plefka):
    """Weiss plus Onsager's reaction term, -¼ Σ W²ᵢⱼ(1 - mᵢ²)(1 - mⱼ²): Kappen-Rodríguez, eq. 3."""

    def __init__(self) -> None:
        self.order = 2


# In the terms, v = 1 - m², k = m·v and A = W diag(v). Powers of W are elementwise.
def _third(model: AbstractSpinModel, m: Array) -> Array:
    v = 1 - m**2
    return -model._triangles(v) / 6 - inner(m * v, model._raised(3)._product(m * v)) / 3


def _fourth(w: Array, m: Array) -> Array:
    v = 1 - m**2
    k, q, paths = m * v, m**2 * v, matmul(w * v[None], w)
    pairs = inner(v + 6 * q, matmul(w**4, v)) - 15 * inner(q, matmul(w**4, q))
    triangles = inner(k, matmul(w**2 * paths, k))
    # tr AAAA counts closed walks; those that visit a spin twice are taken out again.
    walks = inner(v, matmul(paths**2, v))
    repeats = 2 * jnp.sum((v * matmul(w**2, v)) ** 2) - inner(v**2, matmul(w**4, v**2))
    return pairs / 24 - triangles - (walks - repeats) / 8


_generated = jax.jit(order_term, static_argnums=0)  # so that a solve traces it once
