"""The index arrays that locate each number in the Kikuchi equations, computed in NumPy.

Each unit has q states. The outer regions of one size share a tensor, with an axis for each of their
units and a last axis for the regions. There are three types of tensor.

- A *table* has q entries along each axis, one for each state.
- An *extended table* has one more entry along each axis, which stands for a unit that is summed
  out. It thus holds a table for every subset of the region. Its entries are called *cells*.
- *Coefficients* have q entries along each axis. They expand a table in products of one basis
  function per unit. Entry 0 is the constant function, so each coefficient belongs to a subset of
  the region.

When regions share a subset, each has a copy of that subset's cells and coefficients. The copies of
one cell form a *pool*, and the copies of one coefficient form a *term*. Pools and terms are
numbered.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._support.memory import check_device_memory
from ..._support.options import in_command
from ...operators._couplings import Scopes
from ...operators._factors import layout_of
from .regions import Regions, find_regions, loops_of

_BYTES_PER_CELL = 200  # roughly the peak memory of a solve with its gradient, in float64


class CellIndex(NamedTuple):
    """The cells of some chosen subsets, in all the outer regions that contain those subsets."""

    cells: Any  # indices into the flattened extended tables
    pools: Any  # the pool of each of those cells
    pool_sizes: Any  # the number of cells in each pool


class Indices(NamedTuple):
    """The index arrays of a `RegionLayout`."""

    units: tuple[Any, ...]  # for each region size, the units, with shape (size, regions)
    inner: CellIndex  # the cells of the inner regions
    counts: Any  # the counting number of each pool of `inner`
    rates: Any  # for each pool of `inner`, how far a step moves its cells towards their mean
    factors: CellIndex  # the cells of the subsets on which factors act
    entries: Any  # for each entry of the factors' tables, its pool in `factors`
    singles: Any  # each unit's cells in one region that contains it, with shape (n, q)
    terms: Any  # each coefficient's term: 0 for the constant, followed by the single units' terms
    multiplicities: Any  # for each term, the number of its coefficients
    shared: Any  # the indices of the coefficients that several regions share


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RegionLayout:
    """The regions and index arrays for one graph.

    A layout is static under `jit`, and equal layouts share compiled code.
    """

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
def build_layout(
    scopes: Scopes, cardinalities: tuple[int, ...], chosen: Scopes | None, q: int
) -> RegionLayout:
    """Return the layout for these factors. If `chosen` is None, the regions are the short loops."""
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
    inner, _ = _cell_index(regions, regions.is_inner, subsets, ranks, q)
    of_pools = np.repeat(np.flatnonzero(regions.is_inner), q ** regions.sizes[regions.is_inner])
    is_scope = np.bincount(regions.of_scopes, minlength=len(regions.sizes)) > 0
    scoped, starts = _cell_index(regions, is_scope, subsets, ranks, q)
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
        multiplicities=np.repeat(regions.multiplicities, widths),
        shared=np.flatnonzero((regions.multiplicities[subsets] > 1) & (subsets > 0)),
    )
    narrow = jax.tree.map(lambda x: x.astype(f"{x.dtype.kind}4"), indices)
    return RegionLayout(scopes, cardinalities, chosen, narrow, cells)


def _check_size(sizes: list[int], q: int, *, at_least: bool = False) -> int:
    """Return the number of cells in the extended tables, or raise an error if they would not fit.

    Set `at_least` if some of the regions may lie within others. Only the largest region is then
    counted, which gives a lower bound.
    """
    largest = max(sizes, default=1)
    cells = np.sum((q + 1.0) ** np.minimum([largest] if at_least else sizes, 64))
    job = f"Kikuchi, with regions of up to {largest:,} units of {q} states,"
    in_python = "" if in_command() else ", or pass fewer or smaller regions, as in Kikuchi(regions)"
    remedy = f"Use Bethe{in_python}."
    check_device_memory(_BYTES_PER_CELL * cells, job, remedy)
    if cells >= 2**31:
        raise ValueError(f"{job} needs more than 2³¹ numbers in its tables. {remedy}")
    return int(cells)


def _entries(regions: Regions, side: int, absent: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the subset of each entry of the flattened tensors, and its index within that subset.

    Each axis has length `side`, and the index `absent` on an axis leaves that unit out of the
    subset.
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


def _cell_index(
    regions: Regions, is_chosen: np.ndarray, subsets: np.ndarray, ranks: np.ndarray, q: int
) -> tuple[CellIndex, np.ndarray]:
    """Return the `CellIndex` of the chosen subsets, and the first pool of each subset."""
    widths, cells = is_chosen * q**regions.sizes, np.flatnonzero(is_chosen[subsets])
    starts = np.cumsum(widths) - widths
    pools = starts[subsets[cells]] + ranks[cells]
    return CellIndex(cells, pools, np.repeat(regions.multiplicities, widths)), starts


def _rates(regions: Regions) -> np.ndarray:
    """Return a step size for each inner region. Within an outer region they sum to at most 1.5.

    The steps towards agreement would overshoot and diverge if that sum exceeded 2. A region with a
    non-negative counting number gets a smaller step size, because it mostly agrees once the regions
    around it do.
    """
    priorities = np.where(regions.counts < 0, 1, 0.1) * regions.is_inner
    loads = np.ones(len(priorities))
    for _, subsets in regions.groups:
        total = np.broadcast_to(priorities[subsets].sum(axis=0), subsets.shape)
        np.maximum.at(loads, subsets.ravel(), total.ravel())
    return 1.5 * priorities / loads
