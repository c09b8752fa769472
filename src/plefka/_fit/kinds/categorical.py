"""Categorical data, which is fitted by a Potts model in the zero-sum gauge."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._fixed_point.implicit import finite_part, stop_gradient
from ..._models.potts import Potts
from ..._support.arrays import epsilon, matmul
from ..._support.linalg import inverse_spd
from ..._support.options import option
from ..data.inputs import Inputs
from ..data.rows import Fold, soundest
from ..data.states import States, allowed, apply, log_where_possible, outer, zero_sum
from ..methods.estimate import Estimate, FitOptions, Method
from ..methods.masks import COMPLETE, constrained_precision
from ..methods.scoring import pseudo_score
from .kind import Candidate, Degeneracies, Kind


class CategoricalKind(Kind):
    """The kind for categorical data, which is stored as `States`."""

    name, model, units = "categorical", Potts, "{:,} columns of up to {} states"
    parameters = "levels (not counting the first level of each column)"
    small_coupling = 0.0  # The gauge spreads a large coupling over its block, which can hide it.

    @property
    def if_too_large(self) -> str:
        return f"Fit fewer columns, merge rare levels, or use {option('method', 'nmf')}."

    def estimate(
        self, method: Method, data: States, options: FitOptions, valid: Any, *extra: Any
    ) -> tuple[Estimate, Any]:
        frequencies = data.frequencies()
        found = method.run(data, frequencies, options)
        possible = data.smoothed(frequencies, options.pseudocount) > 0
        fields = jnp.where(possible, zero_sum(finite_part(found.fields), possible), -jnp.inf)
        return found._replace(fields=fields), valid & found.is_finite

    def measure(self, rows: States) -> str:
        return "log-pseudolikelihood"

    def score(self, model: Any, fold: Fold, *, pseudo: bool = False) -> float:
        return pseudo_score(*self.parts(model), fold)

    def candidates(self, rows: States, given: dict[str, Any]) -> list[Candidate]:
        return [
            Candidate("pseudolikelihood", "l2", 1024),
            Candidate("independent"),
            Candidate("nmf", "pseudocount", (0.8, 0.5, 0.2, 0.05, 0.01)),
        ]

    def degeneracies(self, inputs: Inputs, mask: Any = True) -> Degeneracies:
        constant = [i for i, labels in enumerate(inputs.coding) if len(labels) == 1]
        unseen = np.asarray(_unseen(inputs.data)[0]) & mask
        return Degeneracies(constant, np.argwhere(np.triu(unseen, 1)))

    def why_singular(self, inputs: Inputs) -> str:
        return (
            "its covariance matrix has no inverse, perhaps because other columns determine a "
            "level, or because there are fewer rows than levels in total. Regularise the fit, for "
            f"example with {option('pseudocount', 0.2)}."
        )


CATEGORICAL = CategoricalKind()


def independent(data: States, frequencies: Array, options: FitOptions) -> Estimate:
    """Fit the fields of a Potts model with no couplings."""
    p = data.smoothed(frequencies, options.pseudocount)
    return Estimate(jnp.zeros(2 * p.shape, p.dtype), log_where_possible(p))


def nmf(data: States, frequencies: Array, options: FitOptions) -> Estimate:
    """Fit a Potts model by naive mean field, W = -C⁻¹.

    Here p holds the frequencies and C is the covariance of the indicators. The most common state of
    each column is left out of C, because its indicator is determined by the others. As for spins,
    the fields include diagonal weights: Dᵢ = -Σⱼ Wᵢⱼ Cⱼᵢ Cᵢᵢ⁻¹ adds ½ (x - p)ᵀ Dᵢ (x - p) to the
    log-weight of the indicator x.
    """
    pseudocount, p = options.pseudocount, data.smoothed(frequencies, options.pseudocount)
    (n, q), shift = p.shape, frequencies - data.uniform
    within = p[:, :, None] * (jnp.eye(q, dtype=p.dtype)[None] - p[:, None])
    itself = np.eye(n, dtype=bool)[:, None, :, None]
    kept = ((p > 0) & (np.arange(q)[None] != p.argmax(axis=1, keepdims=True))).ravel()
    identity = jnp.eye(p.size, dtype=p.dtype)

    def smoothed(products: Array) -> Array:
        between = (1 - pseudocount) * (products + pseudocount * outer(shift))
        return jnp.where(itself, within[:, :, None], between)

    def reduce(covariance: Array) -> Array:
        return jnp.where(kept[:, None] & kept[None], covariance.reshape(p.size, -1), identity)

    products = data.products(frequencies)
    if not data.complete:
        fractions = (data.overlaps() / data.weights.sum())[:, None, :, None]
        pairwise = products / jnp.where(fractions > 0, fractions, 1)
        products = soundest(pairwise, products, lambda x: reduce(smoothed(x)))
    reduced = reduce(covariance := smoothed(products))
    precision = inverse_spd(stop_gradient(reduced))
    regular = jnp.all(jnp.diagonal(precision) * jnp.diagonal(reduced) < 0.01 / epsilon(p.dtype))
    if options.traced:
        # In a batch, the NaN of a singular member must not reach the gradient of shared options.
        precision = inverse_spd(jnp.where(regular, reduced, identity))
    if options.mask_shape != COMPLETE:
        blocks = jnp.broadcast_to(options.mask[:, None, :, None] | itself, (n, q, n, q))
        safe = jnp.where(regular, reduced, identity)
        precision = constrained_precision(safe, blocks.reshape(p.size, -1), options.mask_shape)

    couplings = allowed(-precision.reshape(n, q, n, q), p > 0, options.mask)
    relative = couplings - jnp.sum(couplings * p[:, :, None, None], axis=1, keepdims=True)
    correction = jnp.sum(relative * covariance, axis=(2, 3)) / jnp.where(p > 0, 2 * p, 1)
    fields = log_where_possible(p) - apply(couplings, p) - correction
    return Estimate(couplings, jnp.where(regular, fields, jnp.nan))


@eqx.filter_jit
def _unseen(data: Any) -> tuple[Array]:
    """Return, for each pair of columns, whether two of their levels never occur together."""

    def gram(chunk: Array, weights: Array) -> Array:
        x = data.indicators(chunk).reshape(data.levels.size, -1)
        return matmul(x * weights[None], x.T)

    together = data.total(gram) > 0
    apart = ~together & together.diagonal()[:, None] & together.diagonal()[None]
    return (apart.reshape(2 * data.levels.shape).any(axis=(1, 3)),)
