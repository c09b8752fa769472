"""Checking and converting the data for `train`, `predict` and `log_likelihood`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._models.model import AbstractModel, check_model
from .._support.arrays import as_array, concrete
from .._support.checks import as_spins, check_count
from ..units._base import are_spins


def as_patterns(
    data: Any, model: AbstractModel, name: str = "data"
) -> Float[Array, "rows visible *d"]:
    """Check that each row holds states of the visible units, and convert the rows to means.

    The conversion matters for units such as categories, whose means are one-hot vectors.
    """
    check_model(model, values=True)
    n = len(model.fields)
    if getattr(data, "n_missing", 0):
        raise ValueError(f"{name} has missing values. Pass only its complete rows.")
    if hasattr(data, "spins"):
        data = in_coding_of(model, data.spins)
    rows = as_array(getattr(data, "states", data), name)
    if (
        rows.ndim < 2
        or rows.shape[2:] != model.state_shape[1:]
        or not len(rows)
        or rows.shape[1] > n
    ):
        raise ValueError(
            f"{name} has shape {rows.shape}. Pass a row for each pattern and a column for each "
            f"visible unit. The model has {n} units in all."
        )
    layers = model.operator.stored_layers
    if len(layers) == 1 and name == "data" and rows.shape[1] != len(layers[0]):
        raise ValueError(
            f"data has {rows.shape[1]} columns. Pass one for each of the RBM's {len(layers[0])} "
            "visible units."
        )
    visible, fields = model.visible_units(rows.shape[1]), concrete(model.fields)
    # In a vector unit, a field of -inf is allowed. It rules out one category and gets no gradient.
    if fields is not None and np.any(np.isinf(fields) if fields.ndim == 1 else fields == np.inf):
        raise ValueError(
            "The model has an infinite field, which clamps a unit. Make the field finite, and "
            "make that unit an input instead."
        )
    if are_spins(model.units):  # this saves transposing a large table twice
        return as_spins(rows, name, model.fields.dtype)
    patterns = jnp.moveaxis(model.units.as_columns(rows, model.fields, name), -1, 0)
    if fields is not None and (known := concrete(patterns)) is not None:
        ruled_out = np.isinf(fields[visible])
        if ruled_out.any() and known[:, ruled_out].any():
            raise ValueError(
                f"{name} contains a state that a field of -inf rules out. Make that field finite."
            )
    return patterns


def in_coding_of(model: AbstractModel, spins: Any) -> Any:
    """Convert a table's ±1 values to 0 and 1 if those are the states of the model's units."""
    states: Any = concrete(getattr(model.units, "states", None))
    return spins > 0 if np.array_equal(states, [0, 1]) else spins


def check_inputs(n_inputs: int, n_visible: int) -> int:
    """Return the number of input units, or raise an error if it leaves no column as an output."""
    n_inputs = check_count(n_inputs, "n_inputs", minimum=0)
    if n_inputs >= n_visible:
        raise ValueError(
            f"n_inputs is {n_inputs}, but data has only {n_visible} columns, which leaves no "
            "output. Put the outputs after the inputs in each row."
        )
    return n_inputs
