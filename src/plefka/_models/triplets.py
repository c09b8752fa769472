"""The Ising model with three-spin terms."""

from typing import ClassVar

import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from .._support.arrays import as_array, as_indices, cast, float_dtype
from .._support.memory import check_device_memory
from .._support.summary import span
from ..operators._triplets import TRIPLETS, Triplets
from .ising import Ising
from .model import Model


class TripletIsing(Model):
    """Spins with terms of three: p(s) ∝ exp(Σₜ Kₜ sᵢsⱼsₖ + ½ sᵀWs + hᵀs), for t = (i, j, k).

    Args:
        triplets: Spin numbers from 0, of shape `(T, 3)`. Each triplet appears once, in any order.
        strengths: K, of shape `(T,)`, or one number for all.
        couplings: W, of shape `(n, n)`, as for `Ising`; zero by default.
        fields: h, of shape `(n,)`. By default zero, up to the highest spin that is named.
        offset: A constant log-weight. It is part of log Z.

    The triplets are integers, so differentiate a whole model with `equinox.filter_grad`.
    """

    _unnamed_part: ClassVar[str] = "operator"

    def __init__(
        self,
        triplets: ArrayLike,
        strengths: ArrayLike,
        couplings: ArrayLike | None = None,
        fields: ArrayLike | None = None,
        offset: ArrayLike = 0.0,
    ) -> None:
        dtype = float_dtype(strengths, couplings, fields)
        members, values = TRIPLETS.read(triplets, strengths)
        if couplings is None:
            n = TRIPLETS.count_spins(members, fields)
            check_device_memory(3 * n**2 * dtype.itemsize, f"Coupling {n:,} spins", "Use fewer.")
            couplings = np.zeros((n, n), dtype)
        pairs = Ising(as_array(couplings, "couplings"), fields, offset)
        TRIPLETS.check_values(members, values, len(pairs.fields))
        members = as_indices(members)
        values = TRIPLETS.unless_repeated(members, cast(values, dtype))
        terms = Triplets(triplets=members, strengths=values, pairs=pairs.operator)
        super().__init__(pairs.units, terms, cast(pairs.fields, dtype), offset)

    @property
    def triplets(self) -> Int[Array, "T 3"]:
        """The three spins of each triplet."""
        return self.operator.triplets

    @property
    def strengths(self) -> Float[Array, " T"]:
        """The strength K of each triplet."""
        return self.operator.strengths

    @property
    def couplings(self) -> Float[Array, "n n"]:
        """The matrix W of the pairs."""
        return self.operator.pairs.couplings

    def _size(self, batch_axes: int) -> str:
        spins, count = self.fields.shape[batch_axes], self.strengths.shape[-1]
        return f"{spins:,} spins, {count:,} triplets of {span(self.strengths)}"
