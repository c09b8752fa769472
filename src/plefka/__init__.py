"""Mean-field inference and learning in Boltzmann machines."""

from ._fixed_point.anderson import Anderson
from ._fixed_point.annealed import Annealed
from ._fixed_point.damped import Damped
from ._fixed_point.flow import Flow
from ._fixed_point.newton import Newton
from ._fixed_point.sequential import Sequential
from ._free_energy.base import AbstractFreeEnergy
from ._free_energy.exact import Exact
from ._free_energy.plefka import TAP, Plefka, Weiss
from ._models.ensembles import sherrington_kirkpatrick
from ._models.ising import Ising
from ._solve.response import covariance, response
from ._solve.solution import Solution
from ._solve.solve import solve
from ._status import Status

__version__ = "0.1.0"

__all__ = [
    "TAP",
    "AbstractFreeEnergy",
    "Anderson",
    "Annealed",
    "Damped",
    "Exact",
    "Flow",
    "Ising",
    "Newton",
    "Plefka",
    "Sequential",
    "Solution",
    "Status",
    "Weiss",
    "covariance",
    "response",
    "sherrington_kirkpatrick",
    "solve",
]
