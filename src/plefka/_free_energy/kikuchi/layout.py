"""Where Kikuchi's equations find each number: arrays of indices, planned on the host.

Each unit has q states. The outer regions of one size share a tensor, with an axis for each of their
units and a last axis for the regions. There are three kinds of tensor.

- A *table* has q entries along each axis, one for each state.
- An *extended table* has one more, which stands for a unit that is summed out. It thus holds a
  table for every subset of the region. Its entries are called cells.
- *Coefficients* have q entries, which expand a table in products of one function for each unit.
  Entry 0 is the constant function, so each coefficient belongs to a subset of the region.

Regions that share a subset have cells and coefficients that mean the same. Those get one number,
which is called a pool for cells, and a term for coefficients.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._support.memory import check_device_memory
from ...operators._couplings import Scopes
from ...operators._factors import layout_of
from .regions import REMEDY, Regions, find_regions, loops_of

_BYTES_A_CELL = 200  # about the peak of a solve with its gradient, in float64


class Links(NamedTuple):
    """The cells of some chosen subsets, in all the outer regions that hold them."""

    cells: Any  # as places in the flattened extended tables
    pools: Any  # for each of those cells
    shares: Any  # for each pool, the number of its cells; the equations invert it


class Indices(NamedTuple):
    """The arrays of a `RegionLayout`."""

    units: tuple[Any, ...]  # for each size, of shape (size, regions)
    inner: Links  # of the inner regions
    counts: Any  # the counting number of each pool of `inner`
    rates: Any  # for each of those pools, how far a step moves its cells toward their mean
    factors: Links  # of the factors' scopes
    entries: Any  # for each entry of the factors' tables, its pool in `factors`
    singles: Any  # of shape (n, q): each unit's cells in one region that holds it
    terms: Any  # of each coefficient. The constant is 0, and the single units' terms come next
    holders: Any  # for each term, the number of its coefficients
    shared: Any  # the places of the coefficients that several regions have


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RegionLayout:
    """The plan for one graph. It is static under `jit`, and equal plans share compiled code."""

    scopes: Scopes
    cardinalities: tuple[int, ...]
    regions: Scopes | None
    indices: Indices
    cells: int

    @functools.cached_property
    def _key(self) -> tuple:
        graph = self.scopes, self.cardinalities, self.regions
        return hash(graph), *graph

    def __hash__(self) -> int:
        return self._key[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RegionLayout) and self._key == other._key


@functools.lru_cache(4)
def plan(
    scopes: Scopes, cardinalities: tuple[int, ...], chosen: Scopes | None, q: int
) -> RegionLayout:
    """Return the layout of these factors, for the `chosen` regions or else the short loops."""
    n = len(cardinalities)
    _check_size([len(x) for x in (*scopes, *(chosen or ()))], q, at_least=True)
    factors = layout_of(cardinalities, scopes)
    if chosen is None:
        rows = loops_of(factors.units.T, n)
    else:
        rows = [np.array([x for x in chosen if len(x) == k]) for k in {*map(len, chosen)}]
    regions = find_regions(factors.units.T, rows, n)
    cells = _check_size([len(x.units) for x in regions.groups for _ in x.units.T], q)

    subsets, ranks = _entries(regions, q + 1, absent=q)
    inner, _ = _links(regions, regions.is_inner, subsets, ranks, q)
    of_pools = np.repeat(np.flatnonzero(regions.is_inner), q ** regions.sizes[regions.is_inner])
    is_scope = np.bincount(regions.of_scopes, minlength=len(regions.sizes)) > 0
    scoped, starts = _links(regions, is_scope, subsets, ranks, q)
    later = np.sum((factors.units[:, None] < factors.units) & (factors.units < n), axis=1)
    entries = np.sum(factors.states * q ** later[:, factors.factors], axis=0)
    entries += starts[regions.of_scopes][factors.factors]
    singles, alone = np.zeros((n, q), int), np.flatnonzero((subsets > 0) & (subsets <= n))
    singles[subsets[alone] - 1, ranks[alone]] = alone

    subsets, ranks = _entries(regions, q, absent=0)
    widths = (q - 1) ** regions.sizes
    indices = Indices(
        units=tuple(group.units for group in regions.groups),
        inner=inner,
        counts=regions.counts[of_pools].astype(int),
        rates=_rates(regions)[of_pools],
        factors=scoped,
        entries=entries,
        singles=singles,
        terms=(np.cumsum(widths) - widths)[subsets] + ranks,
        holders=np.repeat(regions.holders, widths),
        shared=np.flatnonzero((regions.holders[subsets] > 1) & (subsets > 0)),
    )
    narrow = jax.tree.map(lambda x: x.astype(f"{x.dtype.kind}4"), indices)
    return RegionLayout(scopes, cardinalities, chosen, narrow, cells)


def _check_size(sizes: list[int], q: int, *, at_least: bool = False) -> int:
    """Refuse regions whose extended tables would not fit. Otherwise return their number of cells.

    Regions that may yet turn out to lie within others count only `at_least` as the largest one.
    """
    largest = max(sizes, default=1)
    cells = np.sum((q + 1.0) ** np.minimum([largest] if at_least else sizes, 64))
    job = f"Kikuchi, with regions of up to {largest:,} units of {q} states,"
    check_device_memory(_BYTES_A_CELL * cells, job, REMEDY)
    if cells >= 2**31:
        raise ValueError(f"{job} needs more than 2³¹ numbers in its tables. {REMEDY}")
    return int(cells)


def _entries(regions: Regions, side: int, absent: int) -> tuple[np.ndarray, np.ndarray]:
    """Return for each entry of the flattened tensors its subset, and its place within that subset.

    Along an axis of length `side`, the index `absent` leaves that unit out of the subset.
    """
    subsets, ranks = [], []
    is_present, digits = np.arange(side) != absent, np.arange(side) - (absent == 0)
    for group in regions.groups:
        masks, rank = np.zeros(1, int), np.zeros(1, int)
        for bit in 2 ** np.arange(len(group.units)):
            masks = (masks[:, None] + bit * is_present).ravel()
            rank = np.where(is_present, rank[:, None] * (side - 1) + digits, rank[:, None]).ravel()
        subsets.append(group.subsets.astype(np.int32)[masks].ravel())
        ranks.append(np.repeat(rank.astype(np.int32), group.units.shape[1]))
    return np.concatenate(subsets), np.concatenate(ranks)


def _links(
    regions: Regions, is_chosen: np.ndarray, subsets: np.ndarray, ranks: np.ndarray, q: int
) -> tuple[Links, np.ndarray]:
    """Return the links of the chosen subsets, and each subset's first pool."""
    widths, cells = is_chosen * q**regions.sizes, np.flatnonzero(is_chosen[subsets])
    starts = np.cumsum(widths) - widths
    pools = starts[subsets[cells]] + ranks[cells]
    return Links(cells, pools, np.repeat(regions.holders, widths)), starts


def _rates(regions: Regions) -> np.ndarray:
    """Return a rate for each inner region. Within an outer region they sum to 1.5 at most.

    Steps toward agreement would overshoot and diverge if that sum passed 2. A region whose
    count is not negative mostly agrees once those around it do, and gets less.
    """
    priorities = np.where(regions.counts < 0, 1, 0.1) * regions.is_inner
    loads = np.ones(len(priorities))
    for _, subsets in regions.groups:
        total = np.broadcast_to(priorities[subsets].sum(axis=0), subsets.shape)
        np.maximum.at(loads, subsets.ravel(), total.ravel())
    return 1.5 * priorities / loads
