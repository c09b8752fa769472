"""The types of variable that a `plefka.Model` can have, such as spins or categories."""

from ._base import AbstractUnits, Hint
from ._categorical import Categorical
from ._clamp import Clamp
from ._discrete import Binary, Discrete
from ._gaussian import Gaussian
from ._sphere import Sphere
from ._spike_and_slab import SpikeAndSlab
from ._spin import Spin
from ._stacked import Stacked

__all__ = [
    "AbstractUnits",
    "Binary",
    "Categorical",
    "Clamp",
    "Discrete",
    "Gaussian",
    "Hint",
    "Sphere",
    "SpikeAndSlab",
    "Spin",
    "Stacked",
]
