"""The Kikuchi regions and their counting numbers, computed in NumPy.

An outer region is a region that no other region contains. An inner region is an intersection of
outer regions. Both are found among the subsets of the outer regions, which are numbered by size and
then by their units. The units of a region are sorted, and a subset of the region is written as a
bit mask, with bit k for the k-th unit.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ..._support.options import in_command
from ...operators._loops import short_loops

# This is the limit on short loops per unit. A cubic lattice has 3, and a complete graph of nine
# units has 51.
_LOOPS_PER_UNIT = 50


class Group(NamedTuple):
    """The outer regions of one size."""

    units: Int[np.ndarray, "size regions"]
    subsets: Int[np.ndarray, "masks regions"]  # the number of the subset that each mask picks


class Regions(NamedTuple):
    """The outer regions, and arrays indexed by their subsets.

    Subset 0 is the empty set, and subset 1 + i contains only unit i.
    """

    groups: list[Group]
    sizes: Int[np.ndarray, " subsets"]
    multiplicities: Int[np.ndarray, " subsets"]  # how many outer regions contain each subset
    counts: Float[np.ndarray, " subsets"]  # counting numbers; zero if a subset is not a region
    is_inner: Bool[np.ndarray, " subsets"]
    of_scopes: Int[np.ndarray, " factors"]  # the subset that each factor's units form


def loops_of(scopes: Int[np.ndarray, "factors arity"], n: int) -> list[np.ndarray]:
    """Return the triangles and squares of the graph that joins units which share a factor.

    `scopes` lists the units of each factor, padded with n.
    """
    slots = np.array([*itertools.combinations(range(scopes.shape[1]), 2)], int).reshape(-1, 2)
    pairs = np.sort(scopes, axis=1).astype(np.int64)[:, slots].reshape(-1, 2)
    edges = np.stack(np.divmod(np.unique(pairs[pairs[:, 1] < n] @ (n, 1)), n), axis=1)
    arities = np.bincount(np.sum(scopes < n, axis=1)).tolist()
    within = sum(x * (math.comb(k, 3) + 3 * math.comb(k, 4)) for k, x in enumerate(arities))
    job, limit = f"On {n:,} units, Kikuchi", _LOOPS_PER_UNIT * n + within
    in_python = "" if in_command() else ", or choose the regions, as in Kikuchi(regions)"
    remedy = f"Use Bethe or TAP on so dense a graph{in_python}."
    return [loops.units for loops in short_loops(edges, job, remedy, limit=limit)]


def find_regions(scopes: np.ndarray, chosen: list[np.ndarray], n: int) -> Regions:
    """Return the `chosen` regions and their intersections, with a region for each other factor.

    `scopes` and each array in `chosen` have one row of units per set. Rows may be padded with n.
    """
    blocks = [scopes, np.arange(n)[:, None], *chosen]
    width = max(block.shape[1] for block in blocks)
    padded = [np.pad(x, [(0, 0), (0, width - x.shape[1])], constant_values=n) for x in blocks]
    rows = np.sort(np.concatenate(padded), axis=1)
    lengths = np.sum(rows < n, axis=1)
    candidates, sizes = _numbered([rows[lengths == k, :k].T for k in np.unique(lengths)], n)

    numbers, is_covered = np.zeros(len(rows), int), np.zeros(len(sizes), bool)
    for units, subsets in candidates:
        numbers[lengths == len(units)] = subsets[-1]
        is_covered[subsets[:-1]] = True
    groups = []
    for units, subsets in candidates:
        whole, first = np.unique(subsets[-1], return_index=True)
        if len(kept := first[~is_covered[whole]]):
            groups.append(Group(units[:, kept], subsets[:, kept]))
    multiplicities = sum(
        np.bincount(group.subsets.ravel(), minlength=len(sizes)) for group in groups
    )
    counts, is_inner = _counted(groups, np.asarray(multiplicities))
    return Regions(
        groups, sizes, np.asarray(multiplicities), counts, is_inner, numbers[: len(scopes)]
    )


def _numbered(sets: list[np.ndarray], n: int) -> tuple[list[Group], np.ndarray]:
    """Number the distinct subsets of each column of units, and also return their sizes."""
    groups = [Group(units, np.zeros((2 ** len(units), units.shape[1]), int)) for units in sets]
    sizes = np.zeros(1, int)
    for size in range(1, len(sets[-1]) + 1):
        # A subset is identified by its last unit and the number of the subset without that unit.
        places, keys = [], []
        for units, subsets in groups:
            masks = np.flatnonzero(np.bitwise_count(np.arange(len(subsets))) == size)
            last = np.log2(masks).astype(int)
            places.append(masks)
            keys.append(subsets[masks - 2**last] * n + units[last])
        distinct = np.unique(np.concatenate([key.ravel() for key in keys]))
        for group, masks, key in zip(groups, places, keys, strict=True):
            group.subsets[masks] = len(sizes) + np.searchsorted(distinct, key)
        sizes = np.concatenate([sizes, np.full(len(distinct), size)])
    return groups, sizes


def _counted(groups: list[Group], multiplicities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each subset's counting number, and whether it is an inner region.

    For any subset, the counting numbers of the regions that contain it sum to 1. By Möbius
    inversion, the counting number of S is then the sum of (-1)^(|T| - |S|) over all subsets T that
    contain S. A subset of several outer regions is an intersection, unless those same regions all
    contain a larger subset.
    """
    counts, is_inner = np.zeros(len(multiplicities)), multiplicities > 1
    for units, subsets in groups:
        masks, weights = np.arange(len(subsets)), 1 / multiplicities[subsets]
        for bit in 2 ** np.arange(len(units)):
            lower = masks[masks & bit == 0]
            weights[lower] -= weights[lower + bit]
            smaller, larger = subsets[lower], subsets[lower + bit]
            is_inner[smaller[multiplicities[smaller] == multiplicities[larger]]] = False
        counts += np.bincount(subsets.ravel(), weights.ravel(), len(multiplicities))
    counts[0], is_inner[0] = 0, False
    return np.round(counts), is_inner
