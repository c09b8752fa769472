"""Kikuchi's free energy."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from ..._models.model import AbstractModel, check_model
from ..._support.arrays import concrete, is_concrete, with_members
from ..._support.checks import check_instance
from ...operators import Sparse
from ...operators._couplings import Scopes
from ...operators._factors import Factors
from ...units._clamp import Clamp
from ..base import AbstractFreeEnergy
from ..equations import AbstractEquations
from .equations import RegionEquations
from .layout import RegionLayout, plan

_OF_ALL_BELIEFS = (
    "Kikuchi's G is a function of the beliefs of all its regions, and not of the means alone. Use "
    "solve, whose log_z is -G at its minimum."
)


class _KeepsRegions(staticmethod):
    """A static method with an argument `regions`. Called on an instance, it gets that one's."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        function = super().__get__(instance, owner)
        if instance is None:
            return function
        return lambda model, regions=instance.regions: function(model, regions)


class Kikuchi(AbstractFreeEnergy):
    """Overlapping regions of units are each treated exactly: the cluster variation method.

    The entropy is the sum of the regions' entropies, with those of their intersections added or
    subtracted so that each is counted once. On a lattice it is far closer than `Bethe`, and it is
    exact on a tree and on a ladder. The units need a list of states. With q states, a region of k
    units costs (q + 1)ᵏ in time and memory at each step. The residual of `solve` is the largest
    change of a Lagrange multiplier, and a negative entropy is flagged.

    Args:
        regions: Lists of unit numbers. By default they are all loops of three or four coupled
            units. An edge or a factor that lies in no region becomes a region itself, so an empty
            list gives the Bethe free energy of a pairwise model.
    """

    regions: Scopes | None = eqx.field(static=True)
    _layout: RegionLayout | None = eqx.field(static=True, repr=False)

    def __init__(self, regions: Iterable[Sequence[int]] | None = None) -> None:
        self.regions, self._layout = None if regions is None else _checked(regions), None

    @_KeepsRegions
    def for_graph(  # type: ignore[misc]
        model: AbstractModel, regions: Iterable[Sequence[int]] | None = None
    ) -> "Kikuchi":
        """Return `Kikuchi(regions)` planned for a graph, for models that will pass through `jit`.

        There the edges are traced, and cannot be looked at. The result serves any model with these
        edges, and gives `Status.NOT_FINITE` for others. The edges of a dense model are its non-zero
        couplings, and derivatives by its zeros are NaN. `Kikuchi(regions).for_graph(model)` gives
        the same result.
        """
        check_model(model)
        return Kikuchi(regions)._prepared(model)

    def interaction(self, model: AbstractModel, m: Array) -> NoReturn:
        """Raise `ValueError`: this G is a function of all the regions' beliefs."""
        raise ValueError(_OF_ALL_BELIEFS)

    def is_valid(self, model: AbstractModel, m: Array) -> NoReturn:
        """Raise `ValueError`: the means do not give the entropy, which `solve` tests."""
        raise ValueError(_OF_ALL_BELIEFS)

    def _prepared(self, model: AbstractModel, conditions: tuple[Array, Clamp] | None = None) -> Any:
        table = jax.eval_shape(lambda: model.state_table("Kikuchi"))
        (n, q), sides = table.log_weights.shape, model.operator.state_counts(table)
        if self._layout is not None:
            if self._layout.cardinalities != sides:
                raise ValueError(_OTHER_MODEL)
            return self
        if (last := max(map(max, self.regions or [(0,)]))) >= n:
            raise ValueError(f"A region holds unit {last}. Number the units from 0 to {n - 1}.")
        return with_members(self, _layout=plan(_scopes(model), sides, self.regions, q))

    def _workspace(self, model: AbstractModel) -> int:
        return self._prepared(model)._layout.cells

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        layout, terms = self._prepared(model)._layout, _terms(model)
        if (isinstance(terms, Sparse) and len(terms.edges) != len(layout.scopes)) or (
            isinstance(terms, Factors) and terms.factor_scopes != layout.scopes
        ):
            raise ValueError(_OTHER_MODEL)
        flaw = terms.left_out(model.fields, layout.scopes)
        return RegionEquations.of(layout, model.scaled(beta), clamp, flaw)


_OTHER_MODEL = "This Kikuchi was planned for another model. Call Kikuchi.for_graph again."


def _checked(regions: Any) -> Scopes:
    """Return a user's regions as tuples of different units, or refuse them."""
    check_instance(regions, Iterable, "regions", "[(0, 1, 4, 3), (1, 2, 5, 4)]")
    if not is_concrete(regions):
        raise ValueError("The regions are being traced. Make the Kikuchi outside jit and vmap.")
    found = []
    for number, region in enumerate(np.asarray(regions) if eqx.is_array(regions) else regions):
        units = np.asarray([*region] if isinstance(region, set | frozenset) else region)
        is_list = units.ndim == 1 and units.size and units.dtype.kind in "iu"
        if not is_list or min(listed := units.tolist()) < 0 or len({*listed}) < len(listed):
            raise ValueError(f"Region {number} is {region!r}. List different unit numbers, from 0.")
        found.append(tuple(listed))
    return tuple(found)


def _terms(model: AbstractModel) -> Any:
    """Return the couplings as a table for each term, or refuse those that cannot be."""
    if (terms := model.operator.as_tables(model.fields)) is None:
        raise ValueError(
            "Kikuchi needs couplings that are the edges of a sparse graph, or factors. Use Bethe "
            "or TAP, or list the edges in a Sparse operator."
        )
    return terms


def _scopes(model: AbstractModel) -> Scopes:
    """Return the units of each term of the log-weight. A matrix's zeros are no terms."""
    with jax.ensure_compile_time_eval():
        terms = _terms(model)
    matrix = None if terms.pair_operator is None else terms.pair_operator.stored_matrix
    numbers = eqx.filter(terms, lambda x: eqx.is_array(x) and not eqx.is_inexact_array(x))
    if not is_concrete((matrix, numbers)):
        raise ValueError(
            "Kikuchi cannot find its regions, because the graph is being traced. Call "
            "Kikuchi.for_graph(model) outside jit, vmap and grad, and pass its result."
        )
    if (scopes := terms.term_scopes(model.fields)) is None:
        raise ValueError("The graph has too many edges for Kikuchi's regions. Use Bethe or TAP.")
    if (known := None if matrix is None else concrete(matrix)) is None:
        return scopes
    coupled = np.asarray(known.any(axis=(1, 3)) if known.ndim == 4 else known != 0)
    return tuple(x for x in scopes if len(x) != 2 or coupled[x])
