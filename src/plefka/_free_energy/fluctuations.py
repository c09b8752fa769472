"""The second-order term of Plefka's expansion and Plefka's condition, for any units."""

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

# Plefka's condition is tested by running conjugate gradients on I - A, where A is the map from
# `_feedback`, with a right-hand side of ones. A preserves positivity, so its normalised leading
# eigenvector has an overlap of at least 1 with that right-hand side. If the condition fails, the
# residual therefore cannot fall below 1 before negative curvature is found. So any tolerance below
# 1 makes the test exact.
VALIDITY_TOLERANCE = 0.9


def variance_entries(units: AbstractUnits, means: Array, beta: Array, hint: Hint) -> Array:
    """Flatten each unit's covariance Cᵢ into a vector cᵢ, such that cᵢ·cⱼ = tr(CᵢCⱼ)."""
    if means.ndim == 1:
        return units.variances_of(means, beta, hint)
    (i, j), identity = np.triu_indices(means.shape[1]), np.eye(means.shape[1], dtype=means.dtype)
    # Only the upper triangle is kept, so its off-diagonal entries count twice.
    weights = np.where(i == j, 1, 2**0.5).astype(means.dtype)[None]
    if not are_categories(units):
        return units.variances_of(means, beta, hint)[:, i, j] * weights
    # Selecting columns by a matrix product is four times faster than by a gather or by slices.
    first, second = (
        matmul(means, jnp.asarray(x)) for x in (identity[:, i] * weights, identity[:, j])
    )
    return first * (identity[i, j][None] - second)


def covariance_map(operator: Any) -> Operator | None:
    """Return the optional `field_covariances` method of an operator with blocks, or None."""
    if not operator.block_shape or not (method := getattr(operator, "field_covariances", None)):
        return None

    def passed(covariances: Array) -> Array:
        with full_precision():
            result = jnp.asarray(method(covariances), covariances.dtype)
        if result.shape != covariances.shape:
            raise ValueError(
                f"field_covariances returned shape {result.shape} for covariances of shape "
                f"{covariances.shape}. Return a matrix for each unit."
            )
        return result

    return passed


def fluctuation(model: AbstractModel, means: Array) -> Float[Array, ""]:
    """Return the variance of the log-weight under independent units, without its linear part."""
    pairs = model.operator.pairs_at(means) or model.pairwise_operator()
    if not pairs.block_shape:
        entries = variance_entries(model.units, means, model.beta, model.hint_for(means))
        from_pairs = inner(entries, pairs.multiply(entries, 2)) / 2
        return from_pairs + model.operator.variance_beyond_pairs(means)
    if passed := covariance_map(pairs):
        covariances = model.variances(means)
        return inner(covariances, passed(covariances)) / 2
    # This is Σ tr(Wᵢⱼ Cⱼ Wᵢⱼᵀ Cᵢ) over the pairs. For q categories, using C = diag(p) - ppᵀ makes
    # it q times cheaper.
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
    """Return whether Plefka's expansion converges at these means, with the couplings times `beta`.

    It converges if the linear map by which the couplings pass variance between units has a spectral
    radius below 1. If `needed` is false, the test is skipped and the result is true.
    """
    if (pairs := model.operator.pairs_at(means)) is None:
        return jnp.asarray(needed) | True
    # The row sums bound the spectral radius, which often makes the full test unnecessary.
    if not pairs.block_shape:
        v = root.deviation**2
        # For vector units, use an upper bound on the largest eigenvalue of each covariance.
        if v.ndim > 1:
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

    # For vector units, even setting up the test takes several matrices per unit, so skip it if
    # possible.
    return test() if means.ndim == 1 else only_if(needed, test, otherwise=needed | True)


def _feedback(
    pairs: AbstractOperator, means: Array, root: CovarianceRoot
) -> tuple[Operator, Array]:
    """Return the linear map in Plefka's condition, and the right-hand side for testing it.

    For scalar units with variances v, the map is diag(v) W² diag(v), and the right-hand side is a
    vector of ones. For vector units, the right-hand side holds identity matrices.
    """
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
