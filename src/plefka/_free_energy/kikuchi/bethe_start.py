"""The default starting point of the Kikuchi equations, computed by belief propagation.

Far below a lattice's critical temperature, the Kikuchi free energy is almost flat along mixtures of
the ground states. An iteration that does not start from a well-ordered state drifts along those
mixtures and never converges. The Bethe free energy has a clear saddle point there, so its solution
lies in one of the ordered phases.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._fixed_point.damped import Damped
from ..._fixed_point.driver import Plan, settle
from ..._models.model import AbstractModel
from ...operators._factors import Factors
from ...units._clamp import NEVER, Clamp
from ..bethe.free_energy import messages_for, on_graph
from ..equations import log_marginals_of

_STEPS = 200


def bethe_cavities(
    model: AbstractModel, clamp: Clamp, fields: Float[Array, "n q"], means: Array, tol: Array
) -> Float[Array, "n q"]:
    """Return the sum of the Bethe messages into each unit, whether or not they have converged.

    `fields` holds the log-probabilities of the uncoupled units, to which the result is to be added.
    The messages start from `means`. The result is zero if `Bethe` does not support the model.
    """
    if not (model.is_pairwise or isinstance(model.operator, Factors)):
        return jnp.zeros_like(fields)
    messages: Any = messages_for(on_graph(model, "Kikuchi"), clamp)
    plan = Plan(tol, jnp.full_like(tol, _STEPS, jnp.int32))
    found = settle(Damped(0.3), messages, messages.start(means), plan)
    gains = log_marginals_of(model, clamp, messages.beliefs(found.x)) - fields
    return jnp.where((fields > NEVER / 2) & jnp.isfinite(gains), gains, 0)
