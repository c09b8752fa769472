"""Checks that training, prediction and the likelihood share."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from .._models.base import AbstractModel, check_model
from .._models.binary import AbstractBinaryModel
from .._models.rbm import RBM
from .._support.arrays import concrete
from .._support.checks import as_spins, check_count, check_instance


def as_patterns(
    data: Any, model: AbstractModel, name: str = "data"
) -> Float[Array, "rows visible"]:
    """Rows of ±1 for the model's first units."""
    check_model(model, values=True)
    check_instance(model, AbstractBinaryModel, "model", "plefka.Ising(...), with ±1 units")
    patterns = as_spins(data, name, model.fields.dtype)
    if patterns.ndim != 2 or len(patterns) == 0 or patterns.shape[1] > model.fields.size:
        raise ValueError(
            f"{name} has shape {patterns.shape}. Pass a row for each pattern, with a column for "
            f"each of the first units of the model, which has {model.fields.size}."
        )
    if isinstance(model, RBM) and name == "data" and patterns.shape[1] != len(model.weights):
        raise ValueError(
            f"data has {patterns.shape[1]} columns. Pass one for each of the RBM's "
            f"{len(model.weights)} visible units."
        )
    fields = concrete(model.fields)
    if fields is not None and np.isinf(fields).any():
        raise ValueError("The model has an infinite field. Make that unit an input instead.")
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
