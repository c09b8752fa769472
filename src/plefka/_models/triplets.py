"""The Ising model with three-spin interactions."""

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
    """The Ising model with additional three-spin interactions.

    The distribution is p(s) ∝ exp(Σₜ Kₜ sᵢsⱼsₖ + ½ sᵀWs + hᵀs), where the sum is over the triplets
    t = (i, j, k). The triplets are an integer array, so use `equinox.filter_grad` to differentiate
    with respect to the whole model.

    Args:
        triplets: The three spins of each triplet, numbered from 0, of shape `(T, 3)`. Each triplet
            appears once, in any order.
        strengths: The strength K of each triplet, of shape `(T,)`, or one number for all triplets.
        couplings: The matrix W, of shape `(n, n)`. It must be symmetric and finite, with a zero
            diagonal. It is zero by default.
        fields: The fields h, of shape `(n,)`. They are zero by default. Without `couplings` or an
            array of fields, the number of spins is the highest index in `triplets` plus one.
        offset: A constant that is added to the log-weight of every state, and so to log Z.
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
            job = f"The coupling matrix of {n:,} spins"
            check_device_memory(3 * n**2 * dtype.itemsize, job, "Use fewer spins.")
            couplings = np.zeros((n, n), dtype)
        pairs = Ising(as_array(couplings, "couplings"), fields, offset)
        TRIPLETS.check_values(members, values, len(pairs.fields))
        members = as_indices(members)
        values = TRIPLETS.unless_repeated(members, cast(values, dtype))
        terms = Triplets(triplets=members, strengths=values, pairs=pairs.operator)
        super().__init__(pairs.units, terms, cast(pairs.fields, dtype), offset)

    @property
    def triplets(self) -> Int[Array, "T 3"]:
        """The three spins of each triplet, of shape `(T, 3)`."""
        return self.operator.triplets

    @property
    def strengths(self) -> Float[Array, " T"]:
        """The strength K of each triplet, of shape `(T,)`."""
        return self.operator.strengths

    @property
    def couplings(self) -> Float[Array, "n n"]:
        """The matrix W of pairwise couplings, of shape `(n, n)`."""
        return self.operator.pairs.couplings

    def _size(self, batch_axes: int) -> str:
        spins, count = self.fields.shape[batch_axes], self.strengths.shape[-1]
        return f"{spins:,} spins, {count:,} triplets of {span(self.strengths)}"
