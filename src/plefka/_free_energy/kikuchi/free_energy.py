"""The Kikuchi free energy."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from ..._models.model import AbstractModel, check_model
from ..._support.arrays import concrete, is_concrete, with_members
from ..._support.checks import check_instance
from ..._support.options import in_command
from ...operators import Sparse
from ...operators._couplings import Scopes
from ...operators._factors import Factors
from ...units._clamp import Clamp
from ..base import AbstractFreeEnergy
from ..equations import AbstractEquations
from .equations import RegionEquations
from .layout import RegionLayout, build_layout

_NEEDS_ALL_BELIEFS = (
    "The Kikuchi free energy is a function of the beliefs of all its regions, and not of the means "
    "alone. Use solve, whose log_z is -G at its minimum."
)


class _KeepsRegions(staticmethod):
    """A static method whose argument `regions` defaults to the instance's, if called on one."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        function = super().__get__(instance, owner)
        if instance is None:
            return function
        return lambda model, regions=instance.regions: function(model, regions)


class Kikuchi(AbstractFreeEnergy):
    """The cluster variation method, which treats overlapping regions of units exactly.

    The entropy is the sum of the entropies of the regions, with those of their intersections added
    or subtracted so that each is counted once. On a lattice this is far more accurate than `Bethe`,
    and it is exact on a tree and on a ladder graph. The units must have a finite list of states.
    With q states per unit, a region of k units costs O((q + 1)ᵏ) time and memory per step.

    The residual of `solve` is the largest change of a Lagrange multiplier. A solution with negative
    entropy is reported as `Status.OUTSIDE_VALIDITY`.

    Args:
        regions: The regions, each a list of unit numbers. The default is all loops of three or four
            coupled units. An edge or a factor that lies in no region becomes a region itself, so an
            empty list gives the Bethe free energy of a pairwise model.
    """

    regions: Scopes | None = eqx.field(static=True)
    _layout: RegionLayout | None = eqx.field(static=True, repr=False)

    def __init__(self, regions: Iterable[Sequence[int]] | None = None) -> None:
        self.regions, self._layout = None if regions is None else _checked(regions), None

    @_KeepsRegions
    def for_graph(  # type: ignore[misc]
        model: AbstractModel, regions: Iterable[Sequence[int]] | None = None
    ) -> "Kikuchi":
        """Return `Kikuchi(regions)` prepared for a graph, for use under `jit`.

        Under `jit` the edges are traced, so the regions cannot be found there. Call this method
        outside `jit`. `Kikuchi.for_graph(model, regions)` and `Kikuchi(regions).for_graph(model)`
        are equivalent.

        Args:
            model: A model on the graph to prepare for. The edges of a dense model are its non-zero
                couplings, and derivatives with respect to its zero couplings are NaN.
            regions: The regions, each a list of unit numbers, as in the constructor.

        Returns:
            A free energy for any model with the same edges. Using it with other edges raises
                `ValueError` or gives `Status.NOT_FINITE`.
        """
        check_model(model)
        return Kikuchi(regions)._prepared(model)

    def interaction(self, model: AbstractModel, m: Array) -> NoReturn:
        """Raise `ValueError` for any `model` and means `m`.

        This free energy is a function of the beliefs of all regions, and not of the means alone.
        """
        raise ValueError(_NEEDS_ALL_BELIEFS)

    def is_valid(self, model: AbstractModel, m: Array) -> NoReturn:
        """Raise `ValueError` for any `model` and means `m`.

        Validity depends on the entropy, which the means do not determine. `solve` tests the entropy
        itself.
        """
        raise ValueError(_NEEDS_ALL_BELIEFS)

    def _prepared(self, model: AbstractModel, conditions: tuple[Array, Clamp] | None = None) -> Any:
        table = jax.eval_shape(lambda: model.state_table("Kikuchi"))
        (n, q), sides = table.log_weights.shape, model.operator.state_counts(table)
        if self._layout is not None:
            if self._layout.cardinalities != sides:
                raise ValueError(_OTHER_MODEL)
            return self
        if (last := max(map(max, self.regions or [(0,)]))) >= n:
            raise ValueError(
                f"A region contains unit {last}, but the units are numbered from 0 to {n - 1}."
            )
        return with_members(self, _layout=build_layout(_scopes(model), sides, self.regions, q))

    def _workspace(self, model: AbstractModel) -> int:
        return self._prepared(model)._layout.cells

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        layout, terms = self._prepared(model)._layout, _terms(model)
        if (isinstance(terms, Sparse) and len(terms.edges) != len(layout.scopes)) or (
            isinstance(terms, Factors) and terms.factor_scopes != layout.scopes
        ):
            raise ValueError(_OTHER_MODEL)
        mismatch = terms.left_out(model.fields, layout.scopes)
        return RegionEquations.of(layout, model.scaled(beta), clamp, mismatch)


_OTHER_MODEL = "This Kikuchi was prepared for another model. Call Kikuchi.for_graph again."


def _checked(regions: Any) -> Scopes:
    """Check regions given by the user, and return them as tuples of distinct unit numbers."""
    check_instance(regions, Iterable, "regions", "[(0, 1, 4, 3), (1, 2, 5, 4)]")
    if not is_concrete(regions):
        raise ValueError("The regions are being traced. Construct Kikuchi outside jit and vmap.")
    found = []
    for number, region in enumerate(np.asarray(regions) if eqx.is_array(regions) else regions):
        units = np.asarray([*region] if isinstance(region, set | frozenset) else region)
        is_list = units.ndim == 1 and units.size and units.dtype.kind in "iu"
        if not is_list or min(listed := units.tolist()) < 0 or len({*listed}) < len(listed):
            raise ValueError(
                f"Region {number} is {region!r}, but a region must be a non-empty list of distinct "
                "unit numbers, counted from 0."
            )
        found.append(tuple(listed))
    return tuple(found)


def _terms(model: AbstractModel) -> Any:
    """Return the couplings as one table per term, or raise an error if that is not possible."""
    if (terms := model.operator.as_tables(model.fields)) is None:
        in_python = "" if in_command() else ", or list the edges in a Sparse operator"
        raise ValueError(
            "Kikuchi needs couplings that are the edges of a sparse graph, or factors. Use Bethe "
            f"or TAP{in_python}."
        )
    return terms


def _scopes(model: AbstractModel) -> Scopes:
    """Return the units of each term of the log-weight, ignoring the zeros of a dense matrix."""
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
