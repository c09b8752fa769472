"""Coupling operators, which say which units of a `plefka.Model` interact and how strongly."""

from ._base import AbstractOperator
from ._convolution import Convolution
from ._dense import Dense
from ._gaussian_kernel import GaussianKernel
from ._kronecker import Kronecker
from ._layered import Layered
from ._low_rank import LowRank, NegativeLowRank
from ._sparse import Sparse

__all__ = [
    "AbstractOperator",
    "Convolution",
    "Dense",
    "GaussianKernel",
    "Kronecker",
    "Layered",
    "LowRank",
    "NegativeLowRank",
    "Sparse",
]
