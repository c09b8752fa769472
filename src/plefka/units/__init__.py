"""What one variable of a `plefka.Model` is."""

from ._base import AbstractUnits
from ._categorical import Categorical
from ._discrete import Binary, Discrete
from ._gaussian import Gaussian
from ._sphere import Sphere
from ._spin import Spin
from ._stacked import Stacked

__all__ = [
    "AbstractUnits",
    "Binary",
    "Categorical",
    "Discrete",
    "Gaussian",
    "Sphere",
    "Spin",
    "Stacked",
]
