"""The K-pairwise model: an Ising model with a potential on the number of active spins."""

from typing import Any, ClassVar

from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import as_array, cast, float_dtype, unchecked
from .._support.summary import span
from ..operators._counts import Counts
from ..operators._dense import Dense
from ..units import Spin
from .ising import Ising
from .model import Model, as_fields


class KPairwise(Model):
    """The K-pairwise model: an Ising model with a potential on the number K of spins at +1.

    The distribution is p(s) ∝ exp(½ sᵀWs + hᵀs + V[K]). The potential V lets the model match the
    distribution of the total activity K, which pairwise couplings alone often miss (Tkačik et al.
    2014). Use `plefka.fit(rows, "k-pairwise")` to fit this model to data.

    Args:
        couplings: The matrix W, of shape `(n, n)`. It must be symmetric and finite, with a zero
            diagonal.
        fields: The fields h, of shape `(n,)`. They are zero by default.
        potential: The potential V, of shape `(n + 1,)`, with a finite log-weight for each K from 0
            to n. It is zero by default.
        offset: A constant that is added to the log-weight of every state, and so to log Z.
    """

    _unnamed_part: ClassVar[str] = "operator"

    def __init__(
        self,
        couplings: ArrayLike,
        fields: ArrayLike | None = None,
        potential: ArrayLike | None = None,
        offset: ArrayLike = 0.0,
    ) -> None:
        dtype = float_dtype(couplings, fields, potential)
        pairs = Ising(as_array(couplings, "couplings"), fields, offset)
        values = as_fields(potential, (len(pairs.fields) + 1,), dtype, "potential")
        terms = Counts(Dense.of_matrix(cast(pairs.couplings, dtype)), cast(values, dtype))
        terms.check_shape(pairs.fields.shape)
        terms.check_values()
        super().__init__(pairs.units, terms, cast(pairs.fields, dtype), offset)

    @property
    def couplings(self) -> Float[Array, "n n"]:
        """The matrix W of pairwise couplings, of shape `(n, n)`."""
        return self.operator.pairs.couplings

    @property
    def potential(self) -> Float[Array, " n+1"]:
        """The potential V: the log-weight of each number of spins at +1, from 0 to n."""
        return self.operator.potential

    def _size(self, batch_axes: int) -> str:
        return f"{self.fields.shape[batch_axes]:,} spins, potential {span(self.potential)}"


def spin_model(couplings: Array, fields: Array, potential: Array | None, offset: Any) -> Any:
    """Build a `KPairwise`, or an `Ising` if `potential` is None, skipping the checks."""
    if potential is None:
        return Ising.of_arrays(couplings, fields, offset)
    terms = Counts(Dense.of_matrix(couplings), potential)
    return unchecked(KPairwise, Spin(), terms, fields, offset)


def potential_of(model: Any) -> Array | None:
    """Return a model's potential on the number of spins at +1, or None if it has none."""
    return model.potential if isinstance(model, KPairwise) else None


def without_potential(model: Any) -> Any:
    """Return a `KPairwise` model as an `Ising` without its potential. Leave others unchanged."""
    if isinstance(model, KPairwise):
        return Ising.of_arrays(model.couplings, model.fields, model.offset)
    return model
