"""The posterior probability that each unit with a sparse prior is non-zero."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._fixed_point.implicit import nan_unless
from .._models.model import AbstractModel
from .._support.arrays import with_members
from .._support.device import on_any_mesh
from ..units import Gaussian, SpikeAndSlab, Stacked
from ..units._self_coupled import SelfCoupled
from .response import check_arguments, explain_failure, recheck
from .solution import Solution, conditions_of


def inclusion_probabilities(model: AbstractModel, solution: Solution) -> Float[Array, " n"]:
    """Return the probability that each `SpikeAndSlab` unit is non-zero.

    The probability comes from the derivative of log Z with respect to the unit's `density`, and
    costs about as much as a few solver steps.

    Args:
        model: The model that was solved. Its units must be `SpikeAndSlab`, or a `Stacked`
            combination of `SpikeAndSlab` and `Gaussian` units.
        solution: The result of `solve` on this model. A saddle point from `solve` with
            `stable=False` is also accepted.

    Returns:
        An array of `n` probabilities. The entries of `Gaussian` units are 1.

    Raises:
        ValueError: If `solution` is not a stable solution of `model`. Under `jit` or `vmap`, the
            result is NaN instead.
    """
    check_arguments(model, solution)
    return explain_failure(model, solution, *_inclusion_probabilities(model, solution))


def _densities(units: Any, like: Array) -> Float[Array, " n"]:
    """Return the prior probability that each unit is non-zero, in the shape of `like`."""
    if isinstance(units, Stacked):
        return units._joined(lambda part, run: _densities(part, like[run]))
    if isinstance(units, SelfCoupled):
        return _densities(units.units, like)
    if not isinstance(units, SpikeAndSlab | Gaussian):
        raise ValueError(
            f"inclusion_probabilities needs SpikeAndSlab units, and these are "
            f"{type(units).__name__}. For units with a list of states, use log_marginals."
        )
    return jnp.full_like(like, units.density if isinstance(units, SpikeAndSlab) else 1)


def _with_densities(units: Any, densities: Float[Array, " n"]) -> Any:
    """Return the units with their densities replaced. Gaussian units are left unchanged."""
    if isinstance(units, Stacked):
        parts = tuple(_with_densities(part, densities[run]) for part, run in units._runs())
        return with_members(units, parts=parts)
    if isinstance(units, SelfCoupled):
        return with_members(units, units=_with_densities(units.units, densities))
    return with_members(units, density=densities) if isinstance(units, SpikeAndSlab) else units


@eqx.filter_jit
@on_any_mesh
def _inclusion_probabilities(model: AbstractModel, solution: Solution) -> tuple[Array, Array]:
    def log_z(density: Array) -> tuple[Array, Array]:
        changed = model.replace(units=_with_densities(model.units, density))
        _, root, trusted, _ = recheck(changed, solution)
        return -conditions_of(solution)[0] * root.value, trusted

    density = _densities(model.units, model.fields)
    slopes, trusted = jax.grad(log_z, has_aux=True)(density)
    # The slope is p/density - (1 - p)/(1 - density). Rounding can take p just past 0 or 1.
    return nan_unless(trusted, jnp.clip(density * (1 + (1 - density) * slopes), 0, 1)), trusted
