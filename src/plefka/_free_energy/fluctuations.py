"""The second order of Plefka's expansion, for any units on any couplings."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._fixed_point.linear import Operator
from .._models.system import System
from .._support.arrays import inner, matmul
from ..units._covariance_root import CovarianceRoot
from ..units._law import Law

# Plefka's condition is tested by conjugate gradients from unit variances. The feedback maps
# variances to variances, so its leading eigenvector overlaps them by at least 1. A tolerance below
# 1 thus makes the test exact.
VALIDITY_TOLERANCE = 0.9


def variance_entries(law: Law, means: Array) -> Float[Array, " n *entries"]:
    """For each unit, numbers whose inner product with another's is tr(CᵢCⱼ)."""
    if means.ndim == 1:
        return law.variances(means)
    (i, j), identity = np.triu_indices(means.shape[1]), np.eye(means.shape[1], dtype=means.dtype)
    weights = np.where(i == j, 1, 2**0.5).astype(means.dtype)[None]  # one triangle of two
    if not law.is_categorical:
        return law.variances(means)[:, i, j] * weights
    # A product picks columns four times faster than a gather or slices do.
    first, second = (
        matmul(means, jnp.asarray(x)) for x in (identity[:, i] * weights, identity[:, j])
    )
    return first * (identity[i, j][None] - second)


def fluctuation(system: System, means: Array) -> Float[Array, ""]:
    """The variance of the log-weight of independent units, less its part linear in each."""
    law, links = system.law, system.links.at_means(means)
    if not links.has_blocks:
        entries = variance_entries(law, means)
        pairs = inner(entries, links.raised(2).product(entries)) / 2
        return pairs + system.links.variance_beyond_pairs(means)
    # Σ tr(Wᵢⱼ Cⱼ Wᵢⱼᵀ Cᵢ) over the pairs. For categories, C = diag(p) - ppᵀ saves a factor q.
    graph = system.graph
    if law.is_categorical:
        p = graph.at_sources(means)[:, :, None]
        half = p * (graph.arcs() - jnp.sum(graph.arcs() * p, axis=3, keepdims=True))
    else:
        half = matmul(graph.arcs(), graph.at_sources(law.variances(means)))
    return inner(half, graph.reversed(half).mT) / 2


def feedback(system: System, means: Array, root: CovarianceRoot) -> tuple[Operator, Array]:
    """How the couplings pass variance between units, and a unit variance at each.

    The map is symmetric. Plefka's condition is that its spectral radius is below 1.
    """
    links = system.links.at_means(means)
    if means.ndim == 1:
        v, squared = root.deviation**2, links.raised(2)
        return lambda y: v * squared.product(v * y), jnp.ones_like(v)
    roots = root.blocks()
    ones = jnp.broadcast_to(jnp.eye(means.shape[1], dtype=means.dtype), roots.shape)
    if not links.has_blocks:
        squared = links.raised(2)
        return lambda y: _around(roots.mT, squared.product(_around(roots, y))), ones
    graph = system.graph
    scaled = matmul(graph.at_targets(roots).mT, matmul(graph.arcs(), graph.at_sources(roots)))
    return lambda y: graph.into_targets(_around(scaled, graph.at_sources(y))), ones


def _around(outer: Array, middle: Array) -> Array:
    return matmul(outer, matmul(middle, outer.mT))
