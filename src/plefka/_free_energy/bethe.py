"""The Bethe free energy."""

from typing import Any

from jaxtyping import Array, Float

from .._models.base import AbstractModel, system_of
from .._models.system import System
from ..units._clamp import Clamp
from .base import AbstractFreeEnergy, inherits_interaction
from .bethe_categories import CategoryMessages
from .bethe_factors import FactorMessages
from .bethe_spins import SpinMessages
from .bethe_states import StateMessages
from .equations import AbstractEquations


class Bethe(AbstractFreeEnergy):
    """Each coupled pair, or factor, is treated exactly, so the whole is exact on a tree.

    The units need a list of states. `solve` passes messages in the log domain, at O(couplings) a
    step, and its residual is the largest change of a message. With strong, frustrated loops the
    messages may never settle, or settle at a negative entropy, which `solve` flags.
    """

    def interaction(self, model: AbstractModel, m: Float[Array, " n *q"]) -> Float[Array, ""]:
        """The sum over pairs of their mutual information minus their mean coupling."""
        kind, system = messages_for(system_of(model), "Bethe")
        return kind.interaction(system, m)

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> AbstractEquations:
        if not inherits_interaction(self, Bethe):
            return super()._equations(model, beta, clamp)
        kind, system = messages_for(system_of(model), "Bethe")
        return kind.of(system.scaled(beta), clamp)


def messages_for(system: System, user: str) -> tuple[Any, System]:
    """The kind of messages that suits a system, and the system with links to pass them on."""
    system.law.require("states", user)
    system = system.replace(links=system.links.for_messages(system.fields))
    if not system.links.is_pairwise:
        return FactorMessages, system
    if system.law.is_spin:
        return SpinMessages, system
    return CategoryMessages if system.law.is_categorical else StateMessages, system
