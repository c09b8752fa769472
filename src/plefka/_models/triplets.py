"""The Ising model with three-spin terms."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._fixed_point.linear import Operator
from .._support.arrays import as_array, cast, float_dtype, inner, matmul, unchecked
from .._support.memory import check_device_memory
from .._support.summary import span
from .binary import AbstractBinaryModel
from .groups import Groups
from .ising import Ising

_TRIPLETS = Groups(3, "triplets", "strengths")


class TripletIsing(AbstractBinaryModel):
    """p(s) ∝ exp(Σₜ Kₜ sᵢsⱼsₖ + ½ sᵀWs + hᵀs) over triplets t = (i, j, k), for s = ±1.

    Args:
        triplets: Spin numbers from 0, of shape `(T, 3)`. Each triplet appears once, in any order.
        strengths: K, of shape `(T,)`, or one number for all.
        couplings: W, of shape `(n, n)`, as for `Ising`; zero by default.
        fields: h, of shape `(n,)`. By default zero, up to the highest spin that is named.
        offset: A constant log-weight. It is part of log Z.

    The triplets are integers, so differentiate a whole model with `equinox.filter_grad`.
    """

    triplets: Int[Array, "T 3"]
    strengths: Float[Array, " T"]
    couplings: Float[Array, "n n"]
    fields: Float[Array, " n"]
    offset: Float[Array, ""]
    _entries_a_pair: ClassVar[int] = 2
    _free_energies: ClassVar[str] = "Weiss, TAP or Exact"

    def __init__(
        self,
        triplets: ArrayLike,
        strengths: ArrayLike,
        couplings: ArrayLike | None = None,
        fields: ArrayLike | None = None,
        offset: ArrayLike = 0.0,
    ) -> None:
        dtype = float_dtype(strengths, couplings, fields)
        members, values = _TRIPLETS.read(triplets, strengths)
        if couplings is None:
            n = len(_TRIPLETS.zero_fields(members)) if fields is None else np.size(fields)
            check_device_memory(3 * n**2 * dtype.itemsize, f"Coupling {n:,} spins", "Use fewer.")
            couplings = np.zeros((n, n), dtype)
        pairs = Ising(as_array(couplings, "couplings"), fields, offset)
        _TRIPLETS.check_values(members, values, len(pairs.fields))
        self.triplets = cast(members, np.int32)
        self.strengths = cast(values, dtype)
        self.couplings = cast(pairs.couplings, dtype)
        self.fields = cast(pairs.fields, dtype)
        self.offset = cast(offset, dtype)

    def _size(self, batch_axes: int) -> str:
        count = self.strengths.shape[-1]
        return f"{super()._size(batch_axes)}, {count:,} triplets of {span(self.strengths)}"

    def _pairs(self) -> Ising:
        return unchecked(Ising, self.couplings, self.fields, self.offset)

    def _members(self, x: Array) -> Array:
        """For each place in a triplet, and each triplet, that spin's entry of x."""
        return x.at[self.triplets.T].get(mode="clip", wrap_negative_indices=False)

    def _effective(self, means: Array) -> Ising:
        """The pairs, with what each triplet adds to them when its third spin is at its mean."""
        rows, columns = (jnp.roll(self.triplets.T, shift, axis=0) for shift in (1, 2))
        added = self.strengths[None] * self._members(means)
        half = jnp.zeros_like(added, shape=self.couplings.shape).at[rows, columns].add(added)
        return self._pairs()._with_couplings(self.couplings + half + half.T)

    def _product(self, x: Array) -> Array:
        return matmul(self.couplings, x)

    def _coupled_weight(self, x: Array) -> Array:
        first, second, third = self._members(x)
        return super()._coupled_weight(x) + matmul(self.strengths, first * second * third)

    def _fluctuation(self, means: Array) -> Array:
        first, second, third = self._members(1 - means**2)
        own = inner(self.strengths**2, first * second * third)
        return self._effective(means)._fluctuation(means) + own

    def _feedback(self, means: Array) -> tuple[Operator, Array]:
        return self._effective(means)._feedback(means)

    def _pair_tables(self, slopes: Array, means: Array) -> Array:
        return self._pairs()._pair_tables(slopes, means)

    def _row_sums(self) -> Array:
        return jax.grad(self._coupled_weight)(self._row_weights())

    def _constrained(self) -> Self:
        return self._with_couplings(self._pairs()._constrained().couplings)

    def _valid_units(self) -> Bool[Array, " n"]:
        sound = _TRIPLETS.are_valid(self.triplets, self.strengths, self.fields.size)
        return sound & self._pairs()._valid_units()

    def _check(self, *, values: bool = True) -> None:
        _TRIPLETS.check_shapes(self.triplets, self.strengths)
        self._pairs()._check(values=values)
        if values:
            _TRIPLETS.check_values(self.triplets, self.strengths, self.fields.size)
