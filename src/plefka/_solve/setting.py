"""The free energy, temperature and clamp, which together with a model define the equations."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._free_energy.base import AbstractFreeEnergy
from .._free_energy.equations import AbstractEquations
from .._models.clamp import with_infinite_fields
from .._models.model import AbstractModel, tolerance_for
from .._support.arrays import maxima, with_members
from ..units._clamp import Clamp
from .status import InvalidInput


class Setting(eqx.Module):
    """A free energy, a temperature and a clamp.

    All its pytree leaves are numbers, so a result that contains it can be returned from `jit` and
    `vmap`. Any other leaves of the free energy, such as a network's activation function, are stored
    in the static field `others`.
    """

    free_energy: AbstractFreeEnergy
    temperature: Float[Array, ""]
    clamp: Clamp
    others: tuple = eqx.field(static=True)
    stable: bool = eqx.field(static=True)  # false if a solution may be a saddle

    def __init__(
        self, free_energy: AbstractFreeEnergy, temperature: Array, clamp: Clamp, stable: bool = True
    ) -> None:
        self.free_energy, others = eqx.partition(free_energy, eqx.is_array_like)
        self.temperature, self.clamp, self.stable = temperature, clamp, stable
        leaves, structure = jax.tree.flatten(others)
        self.others = (structure, *leaves) if leaves else ()

    @property
    def whole(self) -> AbstractFreeEnergy:
        """The original free energy, with its non-numeric leaves restored."""
        if not self.others:
            return self.free_energy
        return eqx.combine(self.free_energy, jax.tree.unflatten(self.others[0], self.others[1:]))


Parameters = tuple[AbstractModel, Setting]


def prepare(model: AbstractModel, setting: Setting) -> tuple[Parameters, Bool[Array, " n"]]:
    """Turn infinite fields into clamps.

    Return the argument for `bind`, and for each unit whether its clamp is valid.
    """
    model = model.with_valid_tangents()
    clamp, valid = with_infinite_fields(model, setting.clamp)
    finite = model.with_fields(model.finite_fields)
    return (finite, with_members(setting, clamp=clamp)), valid


def run_checks(
    parameters: Parameters, clamp: Array, init: Any = True
) -> tuple[Bool[Array, ""], Int[Array, ""]]:
    """Return whether the input is valid, and the highest `InvalidInput` code that applies.

    `clamp` and `init` are flags that say which entries of the clamp and of the starting means are
    valid.
    """
    model, setting = parameters
    units, couplings = model.validity()
    passed = {
        InvalidInput.INIT: init,
        InvalidInput.CLAMP: clamp,
        InvalidInput.UNITS_OR_FIELDS: units,
        InvalidInput.COUPLINGS: couplings,
        InvalidInput.TEMPERATURE: setting.temperature > 0,
    }
    codes: Any = np.int32(InvalidInput.NONE)
    for code, flags in passed.items():
        codes = codes if flags is True else jnp.where(flags, codes, np.int32(code))
    failed, highest = maxima(jnp.sign(codes), codes)
    return failed == 0, highest


def reachable_tolerance(parameters: Parameters) -> Float[Array, ""]:
    """Return the default tolerance of a solve."""
    model, setting = parameters
    return tolerance_for(model, setting.temperature)


def bind(parameters: Parameters) -> AbstractEquations:
    """Return the equations for a model and a setting.

    A temperature that is not positive is replaced by infinity. `run_checks` reports it as invalid.
    """
    model, setting = parameters
    temperature = setting.temperature + jnp.where(setting.temperature > 0, 0, jnp.inf)
    return setting.whole._equations(model, 1 / temperature, setting.clamp)
