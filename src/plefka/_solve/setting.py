"""Everything but the model that decides which equations are solved."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._fixed_point.problem import default_tolerance
from .._free_energy.base import AbstractFreeEnergy, equations_of
from .._free_energy.equations import AbstractEquations
from .._models.base import AbstractModel, constrained, system_of, with_fields
from .._models.clamp import with_infinite_fields
from .._support.arrays import epsilon, every, peak
from ..units._clamp import Clamp


class Setting(eqx.Module):
    """A free energy, a temperature and a clamp.

    Its leaves are all numbers, so that a result which holds it can leave `jit` and `vmap`. A free
    energy's other leaves, such as a network's activation, are kept apart.
    """

    free_energy: AbstractFreeEnergy
    temperature: Float[Array, ""]
    clamp: Clamp
    others: tuple = eqx.field(static=True)

    def __init__(self, free_energy: AbstractFreeEnergy, temperature: Array, clamp: Clamp) -> None:
        self.free_energy, others = eqx.partition(free_energy, eqx.is_array_like)
        self.temperature, self.clamp = temperature, clamp
        leaves, structure = jax.tree.flatten(others)
        self.others = (structure, *leaves) if leaves else ()

    @property
    def whole(self) -> AbstractFreeEnergy:
        """The free energy as it was given."""
        if not self.others:
            return self.free_energy
        return eqx.combine(self.free_energy, jax.tree.unflatten(self.others[0], self.others[1:]))


Parameters = tuple[AbstractModel, Setting]


def prepare(model: AbstractModel, setting: Setting) -> tuple[Parameters, Bool[Array, " n"]]:
    """The parameters to `bind`, and for each unit whether its clamp is valid."""
    system = system_of(model := constrained(model))
    clamp, valid = with_infinite_fields(system, setting.clamp)
    model = with_fields(model, system.finite_fields)
    return (model, Setting(setting.whole, setting.temperature, clamp)), valid


def are_valid(parameters: Parameters, units: Bool[Array, " n"]) -> Bool[Array, ""]:
    """Whether the model and the temperature are, and all these flags are true."""
    sound = units & system_of(parameters[0]).valid_units() & (parameters[1].temperature > 0)
    return every(sound)


def reachable_tolerance(parameters: Parameters) -> Float[Array, ""]:
    """The dtype's default, or more where the local fields are so large that they round coarsely."""
    model, setting = parameters
    eps = epsilon(model.fields.dtype)
    rounding = 4 * eps * peak(system_of(model).links.row_sums(model.fields)) / setting.temperature
    return jnp.fmax(jnp.minimum(rounding, eps**0.5), default_tolerance(model.fields))


def bind(parameters: Parameters) -> AbstractEquations:
    """The equations. A bad temperature is swapped for a harmless one; `are_valid` reports it."""
    model, setting = parameters
    temperature = setting.temperature + jnp.where(setting.temperature > 0, 0, jnp.inf)
    return equations_of(setting.whole, model, 1 / temperature, setting.clamp)
