"""The Bethe free energy."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._models.model import AbstractModel
from ...operators._factors import Factors
from ...units._base import are_categories, are_spins
from ...units._clamp import Clamp
from ..base import AbstractFreeEnergy
from .categories import CategoryMessages, category_interaction
from .factors import FactorMessages
from .messages import has_entropy
from .spins import SpinMessages, spin_interaction
from .states import StateMessages


class Bethe(AbstractFreeEnergy):
    """Each coupled pair, or factor, is treated exactly, so the whole is exact on a tree.

    The units need a list of states. `solve` passes messages in the log domain, at O(couplings) a
    step, and its residual is the largest change of a message. With strong, frustrated loops the
    messages may never settle, or settle at a negative entropy, which `solve` flags.
    """

    def interaction(self, model: AbstractModel, m: Float[Array, " n *q"]) -> Float[Array, ""]:
        """Return the sum over pairs of their mutual information minus their mean coupling."""
        return bethe_interaction(on_graph(model, "Bethe"), m)

    def is_valid(self, model: AbstractModel, m: Float[Array, " n *q"]) -> Bool[Array, ""]:
        """Return whether the Bethe entropy is not negative."""
        one, entropy = np.ones((), model.fields.dtype), model.entropy(m)
        value, slope = jax.jvp(lambda x: self.interaction(model.scaled(x), m), (one,), (one,))
        return has_entropy(entropy - value, -slope)

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> Any:
        return messages_for(on_graph(model, "Bethe").scaled(beta), clamp)


def on_graph(model: AbstractModel, user: str) -> AbstractModel:
    """Return the model with its couplings as edges or factors, along which messages can pass."""
    model.units.require("states", user)
    is_ready = isinstance(model.operator, Factors)
    return model if is_ready else model.replace(operator=model.as_graph())


def messages_for(model: AbstractModel, clamp: Clamp) -> Any:
    """Return the equations of belief propagation, for a model `on_graph` that is divided by T."""
    if isinstance(model.operator, Factors):
        return FactorMessages.of(model, clamp)
    if are_spins(model.units):
        return SpinMessages.of(model, clamp)
    if are_categories(model.units):
        return CategoryMessages(model, clamp)
    return StateMessages.of(model, clamp)


def bethe_interaction(model: AbstractModel, m: Array) -> Float[Array, ""]:
    """Return Bethe's interaction at the means m, for a model `on_graph`."""
    if isinstance(model.operator, Factors):
        softened = model.replace(operator=model.operator.softened(0 * m))
        return category_interaction(FactorMessages, softened, m)
    if are_spins(model.units):
        return spin_interaction(model.operator, m)
    if are_categories(model.units):
        return category_interaction(CategoryMessages, model, m)
    raise ValueError(
        f"For {type(model.units).__name__} units, Bethe's G is a function of all the marginals, "
        "and not of the means alone. Use solve, whose log_z is -G at its minimum."
    )
