"""The second order of Plefka's expansion and its limit, for any units on any couplings."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._fixed_point.linear import PROBE_STEPS, Operator, conjugate_gradients
from .._models.model import AbstractModel
from .._support.arrays import full_precision, inner, matmul, peak
from .._support.batching import only_if
from .._support.device import mark_varying, varying_axes
from ..operators import AbstractOperator
from ..units._base import AbstractUnits, Hint, are_categories
from ..units._covariance_root import CovarianceRoot

# Plefka's condition is tested by conjugate gradients from unit variances. The feedback maps
# variances to variances, so its leading eigenvector overlaps them by at least 1. A tolerance below
# 1 thus makes the test exact.
VALIDITY_TOLERANCE = 0.9


def variance_entries(units: AbstractUnits, means: Array, beta: Array, hint: Hint) -> Array:
    """Return a vector for each unit's covariance C, such that their inner products are tr(CᵢCⱼ)."""
    if means.ndim == 1:
        return units.variances_of(means, beta, hint)
    (i, j), identity = np.triu_indices(means.shape[1]), np.eye(means.shape[1], dtype=means.dtype)
    weights = np.where(i == j, 1, 2**0.5).astype(means.dtype)[None]  # one triangle of two
    if not are_categories(units):
        return units.variances_of(means, beta, hint)[:, i, j] * weights
    # A product picks columns four times faster than a gather or slices do.
    first, second = (
        matmul(means, jnp.asarray(x)) for x in (identity[:, i] * weights, identity[:, j])
    )
    return first * (identity[i, j][None] - second)


def covariance_map(operator: Any) -> Operator | None:
    """Return the extra `field_covariances` of an operator with blocks, or None if it has none."""
    if not operator.block_shape or not (own := getattr(operator, "field_covariances", None)):
        return None

    def passed(covariances: Array) -> Array:
        with full_precision():
            result = jnp.asarray(own(covariances), covariances.dtype)
        if result.shape != covariances.shape:
            raise ValueError(
                f"field_covariances gave shape {result.shape} for covariances of shape "
                f"{covariances.shape}. Return a matrix for each unit."
            )
        return result

    return passed


def fluctuation(model: AbstractModel, means: Array) -> Float[Array, ""]:
    """Return the variance of the log-weight for independent units, less its linear part."""
    pairs = model.operator.pairs_at(means) or model.pairwise_operator()
    if not pairs.block_shape:
        entries = variance_entries(model.units, means, model.beta, model.hint_for(means))
        from_pairs = inner(entries, pairs.multiply(entries, 2)) / 2
        return from_pairs + model.operator.variance_beyond_pairs(means)
    if passed := covariance_map(pairs):
        covariances = model.variances(means)
        return inner(covariances, passed(covariances)) / 2
    # Σ tr(Wᵢⱼ Cⱼ Wᵢⱼᵀ Cᵢ) over the pairs. For categories, C = diag(p) - ppᵀ saves a factor q.
    graph = model.as_graph()
    if are_categories(model.units):
        p = graph.at_sources(means)[:, :, None]
        half = p * (
            graph.edge_couplings() - jnp.sum(graph.edge_couplings() * p, axis=3, keepdims=True)
        )
    else:
        half = matmul(graph.edge_couplings(), graph.at_sources(model.variances(means)))
    return inner(half, graph.reversed(half).mT) / 2


def meets_plefka_condition(
    model: AbstractModel, means: Array, root: CovarianceRoot, beta: Any = 1, needed: Any = True
) -> Bool[Array, ""]:
    """Return whether the expansion converges at these means, for the model's couplings times beta.

    It does if the couplings pass less variance between the units than they take in. Unless it is
    `needed`, the test is skipped and passes.
    """
    if (pairs := model.operator.pairs_at(means)) is None:
        return jnp.asarray(needed) | True
    if not pairs.block_shape:  # the row sums bound the spectral radius, which often settles it
        v = root.deviation**2
        if v.ndim > 1:  # the largest eigenvalue of a unit's covariance is at most this
            v = jnp.minimum(v.max(axis=1), 0.5) if are_categories(model.units) else v.sum(axis=1)
        needed &= ~(peak(beta**2 * v * pairs.multiply(v, 2)) < 1)
    needed = mark_varying(jnp.asarray(needed), varying_axes(means))

    def test() -> Array:
        passed, ones = _feedback(pairs, means, root)
        descent = conjugate_gradients(
            lambda y: y - beta**2 * passed(y),
            ones,
            VALIDITY_TOLERANCE,
            PROBE_STEPS,
            needed,
            solves=False,
        )
        return ~descent.indefinite

    # For vector units, even the start of the test takes several matrices a unit.
    return test() if means.ndim == 1 else only_if(needed, test, otherwise=needed | True)


def _feedback(
    pairs: AbstractOperator, means: Array, root: CovarianceRoot
) -> tuple[Operator, Array]:
    """Return the symmetric map by which couplings pass on variance, and unit variances."""
    if means.ndim == 1:
        v, squared = root.deviation**2, pairs.raised(2)
        return lambda y: v * squared.multiply(v * y), jnp.ones_like(v)
    roots = root.blocks()
    ones = jnp.broadcast_to(jnp.eye(means.shape[1], dtype=means.dtype), roots.shape)
    if passed := covariance_map(pairs) if pairs.block_shape else pairs.raised(2).multiply:
        return lambda y: _around(roots.mT, passed(_around(roots, y))), ones
    graph = pairs.as_graph(means)
    scaled = matmul(
        graph.at_targets(roots).mT, matmul(graph.edge_couplings(), graph.at_sources(roots))
    )
    return lambda y: graph.into_targets(_around(scaled, graph.at_sources(y))), ones


def _around(outer: Array, middle: Array) -> Array:
    return matmul(outer, matmul(middle, outer.mT))
