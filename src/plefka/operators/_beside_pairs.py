"""What the couplings share that add terms of higher order to dense pairs."""

import dataclasses
from typing import ClassVar, Self

import equinox as eqx
from jaxtyping import Array

from ._couplings import AbstractCouplings
from ._dense import Dense


class AbstractBesidePairs(AbstractCouplings):
    """Terms of higher order, beside the pair couplings ½ sᵀWs that `pairs` holds."""

    pairs: eqx.AbstractVar[Dense]
    _unnamed_part: ClassVar[str] = "pairs"

    @property
    def pair_operator(self) -> Dense:
        return self.pairs

    @property
    def stored_couplings(self) -> Array:
        return self.pairs.couplings

    @property
    def couples_all_pairs(self) -> bool:
        return True

    def with_valid_tangents(self) -> Self:
        return dataclasses.replace(self, pairs=self.pairs.with_valid_tangents())
