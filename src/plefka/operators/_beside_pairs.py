"""The base class of couplings that add higher-order terms to dense pairwise couplings."""

import dataclasses
from typing import ClassVar, Self

import equinox as eqx
from jaxtyping import Array

from ._couplings import AbstractCouplings
from ._dense import Dense


class AbstractBesidePairs(AbstractCouplings):
    """Higher-order terms in addition to the pairwise term ½ sᵀWs, whose W is stored in `pairs`."""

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
