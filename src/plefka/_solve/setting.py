"""Everything but the model that decides which equations are solved."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._arrays import epsilon
from .._fixed_point.problem import default_tolerance
from .._free_energy.base import AbstractFreeEnergy
from .._free_energy.equations import AbstractEquations
from .._models.base import AbstractModel
from .._models.clamp import Clamp, absorb_infinite_fields


class Setting(eqx.Module):
    """A free energy, a temperature and a clamp."""

    free_energy: AbstractFreeEnergy
    temperature: Float[Array, ""]
    clamp: Clamp


def prepare(
    model: AbstractModel, setting: Setting
) -> tuple[tuple[AbstractModel, Setting], Bool[Array, ""]]:
    """The parameters to `bind`, and whether they are valid."""
    model, clamp, valid = absorb_infinite_fields(model._constrained(), setting.clamp)
    valid &= model._is_valid() & (setting.temperature > 0)
    return (model, Setting(setting.free_energy, setting.temperature, clamp)), valid


def reachable_tolerance(parameters: tuple[AbstractModel, Setting]) -> Float[Array, ""]:
    """The dtype's default, or more where the local fields are so large that they round coarsely."""
    model, setting = parameters
    eps = epsilon(model.fields.dtype)
    rounding = 4 * eps * jnp.max(jnp.abs(model._row_sums())) / setting.temperature
    return jnp.fmax(jnp.minimum(rounding, eps**0.5), default_tolerance(model.fields))


def bind(parameters: tuple[AbstractModel, Setting]) -> AbstractEquations:
    """The equations. A bad temperature is swapped for a harmless one; `prepare` reports it."""
    model, setting = parameters
    temperature = setting.temperature + jnp.where(setting.temperature > 0, 0, jnp.inf)
    return setting.free_energy._equations(model, 1 / temperature, setting.clamp)
