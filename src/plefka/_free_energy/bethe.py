"""The Bethe free energy."""

from typing import Any

from jaxtyping import Array, Float

from .._models.base import AbstractModel
from .._models.clamp import Clamp
from .._models.potts import Potts
from .._models.spins import AbstractSpinModel
from .base import AbstractFreeEnergy
from .bethe_potts import PottsMessages
from .bethe_spins import SpinMessages
from .equations import AbstractEquations


class Bethe(AbstractFreeEnergy):
    """Each coupled pair is treated exactly, so the whole is exact on a tree.

    `solve` passes messages in the log domain, at O(couplings) a step, and its residual is the
    largest change of a message. With strong, frustrated loops the messages may never settle, or
    settle at a negative entropy, which `solve` flags.
    """

    def interaction(self, model: AbstractModel, m: Float[Array, " n *q"]) -> Float[Array, ""]:
        """The sum over pairs of their mutual information minus their mean coupling."""
        return _messages(model).interaction(model, m)

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        if not self._inherits_interaction(Bethe):
            return super()._equations(model, beta, clamp)
        return _messages(model).of(model._scaled(beta), clamp)


def _messages(model: AbstractModel) -> Any:
    if not isinstance(model, AbstractSpinModel | Potts):
        raise ValueError(
            f"Bethe is defined for units that are coupled in pairs. Use {model._free_energies}."
        )
    return PottsMessages if isinstance(model, Potts) else SpinMessages
