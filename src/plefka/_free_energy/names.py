"""The names of free energies, which results use to say which approximation produced them."""

import jax
import numpy as np

from .base import AbstractFreeEnergy
from .conditioned import Conditioned
from .plefka import Plefka


@jax.tree_util.register_static
class Name(str):
    """A string that JAX treats as a pytree with no leaves, so that it can be returned from `jit`.

    Unlike a static field, it lets `sweep` stack the arrays of results whose names differ.
    """


def name_of(free_energy: AbstractFreeEnergy | np.ndarray) -> Name:
    """Return a name such as "TAP" or "Plefka(3)".

    For an array of free energies from `sweep`, return their distinct names joined by "or".
    """
    if isinstance(free_energy, np.ndarray):
        return Name(" or ".join(dict.fromkeys(map(name_of, free_energy.flat))))
    if type(free_energy) is Plefka:
        return Name(f"Plefka({free_energy.order})")
    if type(free_energy) is Conditioned:
        return Name(f"Conditioned({name_of(free_energy.free_energy)}, {free_energy.k})")
    return Name(type(free_energy).__name__)
