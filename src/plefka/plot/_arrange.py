"""The layout of a network: the positions of its units, their communities, and its edges' paths."""

import numpy as np
from scipy.cluster import hierarchy
from scipy.linalg import cho_factor, cho_solve, eigh
from scipy.sparse import csgraph, csr_array
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist, pdist

_NEIGHBOURS = 6  # the layout uses this many of each unit's strongest couplings of each sign
_CLEARED = 30  # units are moved off this many of the strongest edges
_BENDS = np.array([0, 2, -2, 4, -4, 6, -6, 9, -9, 13, -13]) / 100  # fractions of an edge's length
_MOST_AVOIDED = 60  # with more units than this, edges stay straight, since no bend avoids them all
_OPTIMAL_ORDER = 300  # optimal leaf ordering takes cubic time, so it is used up to this many units


def positions_of(couplings: np.ndarray) -> np.ndarray:
    """Place the units in [-1, 1]², close if positively coupled and far apart if negatively.

    Units with no coupling are placed in rows below the others.
    """
    signed = _symmetric(couplings)
    coupled, places = signed.any(axis=1), np.zeros((len(signed), 2))
    if coupled.any():
        core = signed[np.ix_(coupled, coupled)]
        places[coupled] = _upright(_spread_out(_least_stress(*_distances(core)), core))
    if count := np.count_nonzero(~coupled):
        width = max(int(1.2 * len(signed) ** 0.5), 2)
        rows, columns = np.divmod(np.arange(count), width)
        middles = (np.bincount(rows)[rows] - 1) / 2
        below = np.c_[columns - middles, -0.6 * (rows + 1.2)] * 2 / width
        places[~coupled] = below + np.array([0, places[:, 1].min()])
    places -= (places.max(axis=0) + places.min(axis=0)) / 2
    return places / (np.abs(places).max() or 1)


def communities_of(couplings: np.ndarray) -> list[list[int]]:
    """Return the communities that the Louvain method finds in the positive couplings.

    The largest community comes first. Within each, units with similar couplings are next to each
    other. A unit with no positive coupling forms a community by itself.
    """
    import networkx

    signed = _symmetric(couplings)
    graph = networkx.from_scipy_sparse_array(csr_array(_strongest(signed, 10 * _NEIGHBOURS)))
    found = sorted(map(sorted, networkx.community.louvain_communities(graph, seed=0)))
    profiles = signed + np.diag(np.abs(signed).max(axis=1))
    for members in found:
        if len(members) > 2:
            gaps = pdist(profiles[members], "cosine")
            tree = hierarchy.linkage(
                gaps, "average", optimal_ordering=len(members) <= _OPTIMAL_ORDER
            )
            members[:] = [members[k] for k in hierarchy.leaves_list(tree)]
    return sorted(found, key=len, reverse=True)


def routes_of(places: np.ndarray, pairs: np.ndarray) -> list[np.ndarray]:
    """Return the points along each edge: straight, or bent just enough to miss the other nodes."""
    routes = [*places[pairs]]
    if len(places) > _MOST_AVOIDED:
        return routes
    margin, along = 0.03 * np.ptp(places, axis=0).max(), np.linspace(0, 1, 41)[:, None]
    for k, (start, stop) in enumerate(places[pairs]):
        bulge = 4 * along * (1 - along) * (stop - start)[::-1] * [-1, 1]
        curves = start + along * (stop - start) + _BENDS[:, None, None] * bulge
        gaps = cdist(curves.reshape(-1, 2), np.delete(places, pairs[k], axis=0))
        gaps = gaps.reshape(len(_BENDS), len(along), -1).min(axis=1)
        costs = np.maximum(margin - gaps, 0).sum(axis=1) + 2 * margin * np.abs(_BENDS)
        if best := np.argmin(costs):
            routes[k] = curves[best]
    return routes


def _symmetric(couplings: np.ndarray) -> np.ndarray:
    signed = np.asarray(couplings + couplings.T, float)
    np.fill_diagonal(signed, 0)
    return signed / (np.abs(signed).max() or 1)


def _strongest(signed: np.ndarray, count: int) -> np.ndarray:
    """Keep the positive entries that are among the `count` largest of their row or column."""
    floors = np.sort(signed, axis=1)[:, -min(count, len(signed))]
    return np.where((signed > 0) & (signed >= np.minimum.outer(floors, floors)), signed, 0)


def _distances(signed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the target distance of each pair of units, and the weight of that target.

    The distance is the length of the shortest path along positive couplings, where a stronger
    coupling is a shorter step. A negative coupling lengthens the distance in proportion to its
    size. Many weak couplings together can also split the units into two groups, so the distance
    grows as the correlation that the couplings imply falls.
    """
    typical = np.median(np.abs(signed).max(axis=1))
    attract, repel = (_strongest(x, _NEIGHBOURS) / typical for x in (signed, -signed))
    lengths = csr_array(attract)
    lengths.data = np.clip(lengths.data**-0.5, 0.7, 3)
    paths = csgraph.shortest_path(lengths, directed=False)
    far = max(paths[np.isfinite(paths)].max(), 2)
    paths = np.where(np.isfinite(paths), paths, max(0.6 * far, 2))
    repel = np.minimum(repel, 1)
    weights = np.maximum(paths, 0.7) ** -2.0 + repel / far
    np.fill_diagonal(weights, 0)
    return (paths + repel * (1.3 * far - paths)) * (1 - 0.8 * _correlations(signed)), weights


def _correlations(signed: np.ndarray) -> np.ndarray:
    """Return the correlations of Gaussian units with these couplings, near their critical point."""
    values, vectors = np.linalg.eigh(signed)
    covariance = (vectors / (1.02 * values[-1] - values)) @ vectors.T
    return covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))


def _least_stress(distances: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Minimise Σ weight (|xᵢ − xⱼ| − distance)² by majorisation, starting from classical scaling.

    This is the layout of Kamada and Kawai. The version in networkx cannot weight the terms, which
    is needed for negative couplings.
    """
    n, squares = len(distances), distances**2
    inner = (squares.mean(axis=0) + squares.mean(axis=1)[:, None] - squares - squares.mean()) / 2
    values, vectors = eigh(inner, subset_by_index=(n - 2, n - 1))
    # The noise separates units that start at the same position.
    places = vectors * np.abs(values) ** 0.5 + np.random.default_rng(0).normal(0, 0.01, (n, 2))
    laplacian = cho_factor(np.diag(weights.sum(axis=1)) - weights + 1 / n)
    wanted = weights * distances
    for _ in range(int(np.clip(5e7 / n**2, 5, 300))):
        pulls = wanted / np.maximum(cdist(places, places), 1e-9)
        places = cho_solve(laplacian, pulls.sum(axis=1)[:, None] * places - pulls @ places)
    return places


def _spread_out(places: np.ndarray, signed: np.ndarray) -> np.ndarray:
    """Push apart units that are much closer than they would be if they filled a disc evenly.

    Outlying units are first pulled in, since they would squeeze the rest. Units are also pushed off
    the strongest edges between other units, since such an edge would seem to end at them.
    """
    places = places - places.mean(axis=0)
    places /= np.mean(np.sum(places**2, axis=1)) ** 0.5
    radii = np.linalg.norm(places, axis=1, keepdims=True)
    places *= np.minimum(1.3 / np.maximum(radii, 1e-9), 1) ** 0.8
    # A large network is spread less evenly, which leaves room for gaps between its clusters.
    evenness = np.interp(len(places), [20, 100], [0.85, 0.7])
    least = evenness * (2 * np.pi / len(places)) ** 0.5
    edges = np.argwhere(np.triu(signed))
    edges = edges[np.argsort(-np.abs(signed[tuple(edges.T)]))[: min(len(places), _CLEARED)]]
    for step in range(100):
        if step < 70:
            places += 0.5 * _off_edges(places, edges, 0.35 * least)
        first, second = KDTree(places).query_pairs(least, output_type="ndarray").T
        steps = places[first] - places[second]
        steps *= 0.4 * (least / np.maximum(np.linalg.norm(steps, axis=1), 1e-9) - 1)[:, None]
        np.add.at(places, first, steps)
        np.add.at(places, second, -steps)
    return places


def _off_edges(places: np.ndarray, edges: np.ndarray, margin: float) -> np.ndarray:
    """Return the shift that moves each unit `margin` away from the edges that pass near it."""
    starts, ways = places[edges[:, 0]], places[edges[:, 1]] - places[edges[:, 0]]
    lengths = np.maximum(np.linalg.norm(ways, axis=1), 1e-9)
    normals, offsets = ways[:, ::-1] * [-1, 1] / lengths[:, None], places[:, None] - starts
    along, across = np.sum(offsets * ways, axis=2) / lengths**2, np.sum(offsets * normals, axis=2)
    passes = (along > 0.01) & (along < 0.99)
    return (passes * np.copysign(np.maximum(margin - np.abs(across), 0), across)) @ normals


def _upright(places: np.ndarray) -> np.ndarray:
    """Rotate the layout so that its longest axis is horizontal, with unit 0 at the upper left."""
    places = places - places.mean(axis=0)
    places = places @ np.linalg.svd(places, full_matrices=False)[2].T
    places *= np.where(places[0] * [-1, 1] < 0, -1, 1)
    places -= (places.max(axis=0) + places.min(axis=0)) / 2
    return places / np.abs(places).max()
