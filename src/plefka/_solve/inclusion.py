"""Which units of a sparse prior are not zero."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._fixed_point.implicit import nan_unless
from .._models.model import AbstractModel
from .._support.arrays import with_members
from .._support.device import on_any_mesh
from ..units import SpikeAndSlab
from ..units._self_coupled import SelfCoupled
from .response import check_arguments, explain_failure, recheck
from .solution import Solution, conditions_of


def inclusion_probabilities(model: AbstractModel, solution: Solution) -> Float[Array, " n"]:
    """Return the probability that each `SpikeAndSlab` unit is not zero.

    It follows from the derivative of log Z by that unit's density, at the cost of a few solver
    steps. If `solution` is not a stable solution of `model`, the call raises `ValueError`, or gives
    NaN under a trace.
    """
    check_arguments(model, solution)
    if not isinstance(_prior(model), SpikeAndSlab):
        raise ValueError(
            f"inclusion_probabilities needs SpikeAndSlab units, and these are "
            f"{type(_prior(model)).__name__}. For units with a list of states, use log_marginals."
        )
    return explain_failure(model, solution, *_inclusion_probabilities(model, solution))


def _prior(model: AbstractModel) -> Any:
    return model.units.units if isinstance(model.units, SelfCoupled) else model.units


@eqx.filter_jit
@on_any_mesh
def _inclusion_probabilities(model: AbstractModel, solution: Solution) -> tuple[Array, Array]:
    def log_z(density: Array) -> tuple[Array, Array]:
        changed = eqx.tree_at(_prior, model, with_members(_prior(model), density=density))
        _, root, trusted, _ = recheck(changed, solution)
        return -conditions_of(solution)[0] * root.value, trusted

    density = jnp.broadcast_to(_prior(model).density, model.fields.shape)
    slopes, trusted = jax.grad(log_z, has_aux=True)(density)
    # The slope is p/density - (1 - p)/(1 - density). Rounding can take p just past 0 or 1.
    return nan_unless(trusted, jnp.clip(density * (1 + (1 - density) * slopes), 0, 1)), trusted
