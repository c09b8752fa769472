"""The Bethe free energy."""

from typing import Any

from jaxtyping import Array, Float

from .._models.base import AbstractModel, system_of
from .._models.system import System
from ..units._clamp import Clamp
from .base import AbstractFreeEnergy, inherits_interaction
from .bethe_categories import CategoryMessages
from .bethe_spins import SpinMessages
from .bethe_states import StateMessages
from .equations import AbstractEquations


class Bethe(AbstractFreeEnergy):
    """Each coupled pair is treated exactly, so the whole is exact on a tree.

    The units need a list of states. `solve` passes messages in the log domain, at O(couplings) a
    step, and its residual is the largest change of a message. With strong, frustrated loops the
    messages may never settle, or settle at a negative entropy, which `solve` flags.
    """

    def interaction(self, model: AbstractModel, m: Float[Array, " n *q"]) -> Float[Array, ""]:
        """The sum over pairs of their mutual information minus their mean coupling."""
        system = _on_graph(model)
        return _messages(system).interaction(system, m)

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        if not inherits_interaction(self, Bethe):
            return super()._equations(model, beta, clamp)
        system = _on_graph(model)
        return _messages(system).of(system.scaled(beta), clamp)


def _on_graph(model: AbstractModel) -> System:
    system = system_of(model)
    system.law.require("states", "Bethe")
    return system.replace(links=system.graph)


def _messages(system: System) -> Any:
    if system.law.is_spin:
        return SpinMessages
    return CategoryMessages if system.law.is_categorical else StateMessages
