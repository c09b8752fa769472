"""Kikuchi's regions and their counting numbers, found on the host.

An outer region is one that no other contains, and an inner region is an intersection of outer ones.
Both are found among the subsets of the outer regions, which are numbered by size and then by their
units. Within a region, whose units are sorted, a subset is a mask with bit k for the k-th unit.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ...operators._loops import short_loops

REMEDY = "Pass fewer or smaller regions, as in Kikuchi(regions), or use Bethe."
_LOOPS_A_UNIT = 50  # a cubic lattice has 3, and a complete graph of nine units has 51


class Group(NamedTuple):
    """The outer regions of one size."""

    units: Int[np.ndarray, "size regions"]
    subsets: Int[np.ndarray, "masks regions"]  # the number of the subset that each mask picks


class Regions(NamedTuple):
    """The outer regions, and arrays over their subsets. 0 is the empty set, and 1 + i is unit i."""

    groups: list[Group]
    sizes: Int[np.ndarray, " subsets"]
    holders: Int[np.ndarray, " subsets"]  # how many outer regions contain each
    counts: Float[np.ndarray, " subsets"]  # the counting numbers; zero for what is no region
    is_inner: Bool[np.ndarray, " subsets"]
    of_scopes: Int[np.ndarray, " factors"]  # the subset that each factor's units form


def loops_of(scopes: Int[np.ndarray, "factors arity"], n: int) -> list[np.ndarray]:
    """Return the triangles and the squares of units that share a factor. n pads the scopes."""
    slots = np.array([*itertools.combinations(range(scopes.shape[1]), 2)], int).reshape(-1, 2)
    pairs = np.sort(scopes, axis=1).astype(np.int64)[:, slots].reshape(-1, 2)
    edges = np.stack(np.divmod(np.unique(pairs[pairs[:, 1] < n] @ (n, 1)), n), axis=1)
    arities = np.bincount(np.sum(scopes < n, axis=1)).tolist()
    within = sum(x * (math.comb(k, 3) + 3 * math.comb(k, 4)) for k, x in enumerate(arities))
    job, limit = f"On {n:,} units, Kikuchi", _LOOPS_A_UNIT * n + within
    remedy = "Use Bethe or TAP on so dense a graph, or choose the regions, as in Kikuchi(regions)."
    return [loops.units for loops in short_loops(edges, job, remedy, limit=limit)]


def find_regions(scopes: np.ndarray, chosen: list[np.ndarray], n: int) -> Regions:
    """Return the regions that the `chosen` rows of units give, with the factors outside them.

    All arrays have a row of units for each set, which may be padded with n.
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
    holders = sum(np.bincount(group.subsets.ravel(), minlength=len(sizes)) for group in groups)
    counts, is_inner = _counted(groups, np.asarray(holders))
    return Regions(groups, sizes, np.asarray(holders), counts, is_inner, numbers[: len(scopes)])


def _numbered(sets: list[np.ndarray], n: int) -> tuple[list[Group], np.ndarray]:
    """Number the distinct subsets of these columns of units. Also return each subset's size."""
    groups = [Group(units, np.zeros((2 ** len(units), units.shape[1]), int)) for units in sets]
    sizes = np.zeros(1, int)
    for size in range(1, len(sets[-1]) + 1):
        # A subset is known by its last unit and the number of the rest.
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


def _counted(groups: list[Group], holders: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each subset's counting number, and whether it is an inner region.

    The counts of the regions that contain any subset sum to 1. By Möbius inversion, the count of S
    is then the sum of (-1)^(|T| - |S|) over all subsets T that contain S. A shared subset is an
    intersection unless one more unit can be added to it without losing a holder.
    """
    counts, is_inner = np.zeros(len(holders)), holders > 1
    for units, subsets in groups:
        masks, shares = np.arange(len(subsets)), 1 / holders[subsets]
        for bit in 2 ** np.arange(len(units)):
            lower = masks[masks & bit == 0]
            shares[lower] -= shares[lower + bit]
            smaller, larger = subsets[lower], subsets[lower + bit]
            is_inner[smaller[holders[smaller] == holders[larger]]] = False
        counts += np.bincount(subsets.ravel(), shares.ravel(), len(holders))
    counts[0], is_inner[0] = 0, False
    return np.round(counts), is_inner
