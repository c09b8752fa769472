"""The one function that defines a kind of units."""

import abc
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from .._support.trees import offers
from ._law import Law


class AbstractUnits(eqx.Module):
    """A kind of variable s, with a log-weight own(s). Subclass it and write `log_partition`.

    A unit is a number if the model's fields have the shape `(n,)`, and a vector if `(n, d)`. Array
    fields of the subclass are parameters that can be differentiated, batched and trained. If they
    hold a value for each unit, its methods must broadcast, and are called for all n units at once.

    These extras are optional. A method that needs one names it.

    - `log_weight(state, beta)`: own(s)/T, and -inf for what is no state. For clamps.
    - `states`: an array of all k states, `(k,)` or `(k, d)`. With `log_weight`, for `Exact`,
      `Bethe` and sampling.
    - `sample(key, field, beta)`: a state drawn in this field. With `log_weight`, for sampling.
    """

    @abc.abstractmethod
    def log_partition(self, field: Float[Array, "*d"], beta: Float[Array, ""]) -> Float[Array, ""]:
        """log Σ exp(field·s + beta·own(s)) over one unit's states. `field` is already over T."""

    def _law(self, shape: tuple[int, ...], beta: Any) -> Law:
        """Override this to give closed forms."""
        return Law(self, shape, beta)

    def _check(self, shape: tuple[int, ...]) -> None:
        """Refuse fields of a shape that does not suit these units."""

    def _check_shape(self, shape: tuple[int, ...], own: tuple[int, ...] = ()) -> None:
        if shape[1:] != own:
            raise ValueError(
                f"fields has shape {shape}, but {type(self).__name__} units need "
                f"{f'(n, {own[0]})' if own else '(n,)'}. Pass a row for each unit, with an image "
                "flattened, or use jax.vmap for a batch."
            )


def law_of(units: AbstractUnits, shape: tuple[int, ...], dtype: Any) -> Law:
    """The units at T = 1, for fields of this shape. A subclass's own methods void closed forms."""
    inherited = offers(units, "_law", "log_partition", "log_weight", "states", "sample")
    return (type(units) if inherited else AbstractUnits)._law(units, shape, np.ones((), dtype))


def check_units(units: AbstractUnits, shape: tuple[int, ...]) -> None:
    """Refuse units that do not suit fields of this shape."""
    units._check(shape)


def state_arrays(tree: Any) -> list[Any]:
    """The lists of states among the parameters in a pytree."""

    def is_listed(node: Any) -> bool:
        return isinstance(node, AbstractUnits) and offers(node, "states", "log_partition")

    return [node.states for node in jax.tree.leaves(tree, is_listed) if is_listed(node)]


class Tempered(AbstractUnits):
    """The units of a model that has been divided by T."""

    law: Law

    def log_partition(self, field: Array, beta: Array) -> Array:
        return self.law.units.log_partition(field, beta * self.law.beta)

    def _law(self, shape: tuple[int, ...], beta: Any) -> Law:
        return self.law
