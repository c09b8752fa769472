"""Checks that training, prediction and the likelihood share."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._models.model import AbstractModel, check_model
from .._support.arrays import as_array, concrete
from .._support.checks import as_spins, check_count
from ..operators._directed import Directed
from ..units._base import are_spins


def as_patterns(
    data: Any, model: AbstractModel, name: str = "data"
) -> Float[Array, "rows visible *d"]:
    """Rows of states of the model's first units, in the form of means."""
    check_model(model, values=True)
    n = len(model.fields)
    if getattr(data, "n_missing", 0):
        raise ValueError(f"{name} has missing cells. Pass its complete rows.")
    rows = as_array(getattr(data, "spins", getattr(data, "states", data)), name)
    if hasattr(data, "spins") and isinstance(model.operator, Directed):
        rows = rows > 0
    own = model.state_shape[1:]
    if rows.ndim < 2 or rows.shape[2:] != own or len(rows) == 0 or rows.shape[1] > n:
        raise ValueError(
            f"{name} has shape {rows.shape}. Pass a row for each pattern, with a column for each "
            f"of the first units of the model, which has {n}."
        )
    layers = model.operator.stored_layers
    if len(layers) == 1 and name == "data" and rows.shape[1] != len(layers[0]):
        raise ValueError(
            f"data has {rows.shape[1]} columns. Pass one for each of the RBM's {len(layers[0])} "
            "visible units."
        )
    if isinstance(model.operator, Directed):
        widths = [n - layer.start for layer in model.operator.slices]
        if rows.shape[1] not in widths:
            raise ValueError(
                f"{name} has {rows.shape[1]} columns. Pass one for each of the {widths[-1]} units "
                "of the BeliefNetwork's last layer."
            )
    fields = concrete(model.fields)
    # A category that is ruled out stays so, with no gradient.
    if fields is not None and np.any(
        (fields == np.inf) | np.isinf(fields) & are_spins(model.units)
    ):
        raise ValueError("The model has an infinite field. Make that unit an input instead.")
    if are_spins(model.units):  # which spares a large table two transpositions
        return as_spins(rows, name, model.fields.dtype)
    patterns = jnp.moveaxis(model.units.as_columns(rows, model.fields, name), -1, 0)
    if fields is not None and (known := concrete(patterns)) is not None:
        never = np.isinf(fields[: rows.shape[1]])
        if never.any() and known[:, never].any():
            raise ValueError(
                f"{name} holds a state that a field of -inf rules out. Make it finite."
            )
    return patterns


def check_inputs(n_inputs: int, n_visible: int) -> int:
    """The number of input units, which must leave an output."""
    n_inputs = check_count(n_inputs, "n_inputs", minimum=0)
    if n_inputs >= n_visible:
        raise ValueError(
            f"n_inputs is {n_inputs}, but data has {n_visible} columns. Put the outputs after the "
            "inputs in each row."
        )
    return n_inputs
