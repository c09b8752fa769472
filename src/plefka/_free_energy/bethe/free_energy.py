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
    """The Bethe approximation, which is solved by belief propagation and is exact on a tree.

    It treats each coupled pair or factor exactly. The units must have a finite list of states.
    `solve` passes messages in the log domain, at a cost per step proportional to the number of
    couplings. Its residual is the largest change of a message.

    On a graph with strongly coupled, frustrated loops, the messages may never converge. They may
    also converge to a point with negative entropy, which `solve` reports as
    `Status.OUTSIDE_VALIDITY`.

    Examples:
        A chain is a tree, so the result is exact. Here the last mean is tanh(1)³ = 0.44.

        >>> chain = pf.SparseIsing([[0, 1], [1, 2]], [1.0, 1.0], [1.0, 0.0, 0.0])
        >>> print(f"{pf.solve(chain, pf.Bethe()).means[2]:.2f}")
        0.44
    """

    def interaction(self, model: AbstractModel, m: Float[Array, " n *q"]) -> Float[Array, ""]:
        """Return the Bethe interaction at the means `m`.

        The couplings and fields of `model` must already be divided by the temperature.

        This is the sum over coupled pairs of their mutual information plus their mean coupling
        energy. It is defined for spins and categorical units, and raises `ValueError` for other
        units.
        """
        return bethe_interaction(on_graph(model, "Bethe"), m)

    def is_valid(self, model: AbstractModel, m: Float[Array, " n *q"]) -> Bool[Array, ""]:
        """Return whether the Bethe entropy at the means `m` is non-negative.

        The couplings and fields of `model` must already be divided by the temperature.
        """
        one, entropy = np.ones((), model.fields.dtype), model.entropy(m)
        value, slope = jax.jvp(lambda x: self.interaction(model.scaled(x), m), (one,), (one,))
        return has_entropy(entropy - value, -slope)

    def _equations(self, model: AbstractModel, beta: Array, clamp: Clamp) -> Any:
        return messages_for(on_graph(model, "Bethe").scaled(beta), clamp)


def on_graph(model: AbstractModel, user: str) -> AbstractModel:
    """Return the model with its couplings stored as edges or factors, for message passing."""
    model.units.require("states", user)
    is_ready = isinstance(model.operator, Factors)
    return model if is_ready else model.replace(operator=model.as_graph())


def messages_for(model: AbstractModel, clamp: Clamp) -> Any:
    """Return the belief propagation equations for a model from `on_graph`, divided by T."""
    if isinstance(model.operator, Factors):
        return FactorMessages.of(model, clamp)
    if are_spins(model.units):
        return SpinMessages.of(model, clamp)
    if are_categories(model.units):
        return CategoryMessages(model, clamp)
    return StateMessages.of(model, clamp)


def bethe_interaction(model: AbstractModel, m: Array) -> Float[Array, ""]:
    """Return the Bethe interaction at the means m, for a model from `on_graph`."""
    if isinstance(model.operator, Factors):
        softened = model.replace(operator=model.operator.softened(0 * m))
        return category_interaction(FactorMessages, softened, m)
    if are_spins(model.units):
        return spin_interaction(model.operator, m)
    if are_categories(model.units):
        return category_interaction(CategoryMessages, model, m)
    raise ValueError(
        f"For {type(model.units).__name__} units, the Bethe free energy is a function of all the "
        "marginals, and not of the means alone. Use solve, whose log_z is -G at its minimum."
    )
