"""Plefka's expansion of the Gibbs free energy in powers of the couplings."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arrays import inner, matmul
from .._checks import check_count
from .._models.base import AbstractModel
from .._models.clamp import Clamp
from .base import AbstractFreeEnergy
from .equations import AbstractEquations
from .plefka_equations import SeriesEquations, TAPEquations, WeissEquations


class Plefka(AbstractFreeEnergy):
    """The expansion through `order` in the couplings: 1 is `Weiss`, 2 is `TAP`, and 4 the limit.

    G and its gradient cost O(n²) through order 2, and O(n³) beyond. From order 2, `solve`
    flags a solution that breaks Plefka's condition for the series to converge.
    """

    order: int = eqx.field(static=True)

    def __init__(self, order: int) -> None:
        self.order = check_count(order, "order")
        if self.order > len(_TERMS):
            raise ValueError(f"order is {order}. Choose an order from 1 to {len(_TERMS)}.")

    def interaction(self, model: AbstractModel, m: Float[Array, " n"]) -> Float[Array, ""]:
        """G₁ + … + G_order."""
        return sum((term(model, m) for term in _TERMS[1 : self.order]), _first(model, m))

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        closed_form = self._inherits_interaction(Plefka)
        if self.order == 1:
            if closed_form:
                return WeissEquations(model, beta, clamp, self)
            return super()._equations(model, beta, clamp)
        kind = TAPEquations if self.order == 2 and closed_form else SeriesEquations
        return kind(model, beta, clamp, self, model._raised(2))


class Weiss(Plefka):
    """Naive mean field, G₁ = -½ mᵀWm. Its log Z is never above the true one."""

    def __init__(self) -> None:
        self.order = 1


class TAP(Plefka):
    """Weiss plus Onsager's reaction term, -¼ Σ W²ᵢⱼ(1 - mᵢ²)(1 - mⱼ²): Kappen-Rodríguez, eq. 3."""

    def __init__(self) -> None:
        self.order = 2


# In the terms, v = 1 - m², k = m·v and A = W diag(v). Powers of W are elementwise.
def _first(model: AbstractModel, m: Array) -> Array:
    return -inner(m, model._product(m)) / 2


def _second(model: AbstractModel, m: Array) -> Array:
    v = 1 - m**2
    return -inner(v, model._raised(2)._product(v)) / 4


def _third(model: AbstractModel, m: Array) -> Array:
    w, v = model.to_dense().couplings, 1 - m**2
    k, paths = m * v, matmul(w * v[None], w)
    triangles = inner(v, matmul(w * paths, v))  # tr AAA
    return -inner(k, matmul(w**3, k)) / 3 - triangles / 6


def _fourth(model: AbstractModel, m: Array) -> Array:
    w, v = model.to_dense().couplings, 1 - m**2
    k, q, paths = m * v, m**2 * v, matmul(w * v[None], w)
    pairs = inner(v + 6 * q, matmul(w**4, v)) - 15 * inner(q, matmul(w**4, q))
    triangles = inner(k, matmul(w**2 * paths, k))
    # tr AAAA counts closed walks; those that visit a spin twice are taken out again.
    walks = inner(v, matmul(paths**2, v))
    repeats = 2 * jnp.sum((v * matmul(w**2, v)) ** 2) - inner(v**2, matmul(w**4, v**2))
    return pairs / 24 - triangles - (walks - repeats) / 8


_TERMS = (_first, _second, _third, _fourth)
