"""Filling in rows with a fit, or with a trained machine."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._data.grid import as_grid
from .._data.labels import as_labelled, recode_states
from .._data.table import BLANK, CategoricalTable, Table
from .._free_energy.base import AbstractFreeEnergy
from .._infer.gaps import conditional_means
from .._models.model import AbstractModel, check_model
from .._support.arrays import concrete, is_concrete, is_eager
from .._support.checks import check_key
from .._train.reconstruct import solve_rows
from ..units._base import are_categories, are_spins
from .data.inputs import as_categories, coded_like
from .result import Fit


def reconstruct(
    model: AbstractModel | Fit,
    data: ArrayLike | Table | CategoricalTable,
    free_energy: AbstractFreeEnergy | None = None,
    *,
    noise: ArrayLike = 0.0,
    key: PRNGKeyArray | None = None,
) -> Float[Array, "rows visible *q"]:
    """Return each missing cell's mean given the rest of its row, to fill in or to denoise rows.

    The mean of a spin lies between -1 and +1, that of a rating is on its scale, and that of a
    category is the probability of each of its states. An observed cell keeps its state.

    A fit takes rows with the names and labels that it was fitted to, and returns its columns in
    the order of `fit.names`. A row is exact if its gaps can be filled in at most 65,536 ways, as 16
    spins can. Other rows are sampled by parallel tempering, which leaves an error of about 0.01 in
    a probability. This cannot be traced.

    A model takes rows of its own states, and runs one mean-field solve for each. It can be traced.

    Args:
        model: A `Fit` of spins, ratings or categories; or a machine whose first units are the
            columns of `data`.
        data: Rows, of shape `(rows, visible)`, with NaN for a missing cell; or a table.
        free_energy: For a model, `Weiss()` by default, which holds at any coupling. A fit uses one
            only if it is given. A row whose solve does not converge is NaN.
        noise: For a model, the probability, below ½, that a spin was flipped. With 0, cells are
            clamped.
        key: For the rows that are sampled; fixed by default.
    """
    check_key(key := jax.random.key(0) if key is None else key)
    if not isinstance(fit := model, Fit):
        return solve_rows(fit, data, free_energy, noise)
    _check_fit(fit, data, noise)
    numbers = _state_numbers(fit, data)
    if free_energy is None:
        return conditional_means(fit.model, numbers, key)
    values = fit.model.state_table("reconstruct").states
    states = numbers if values is None else np.asarray(values)[0][numbers]
    return solve_rows(fit.model, np.where(numbers < 0, np.nan, states), free_energy, noise)


def _check_fit(fit: Fit, data: Any, noise: ArrayLike) -> None:
    if not (is_eager() and is_concrete((fit, data))):
        raise ValueError("reconstruct cannot be traced for a fit. Pass its .model.")
    if not isinstance(fit.model, AbstractModel):
        raise ValueError(
            "reconstruct does not take a kinetic fit, in which a missing cell also depends on the "
            "rows before and after it. To use only its own row, fit without a kinetic method."
        )
    check_model(fit.model, values=True)
    if fit.model.operator.stored_layers:
        raise ValueError(
            "This fit has hidden units, so its rows are reconstructed by mean field. Pass its "
            ".model, and rows of ±1 in the order of its .names."
        )
    if concrete(noise) != 0:
        raise ValueError("noise is for a model. Pass the fit's .model, and rows of ±1.")


def _with_empty_cells(table: Any) -> Table | CategoricalTable:
    """Let the fit say what a blank means: among a few new rows, gaps can look like a tick box."""
    coding = tuple(tuple("" if x == BLANK else x for x in labels) for labels in table.coding)
    return dataclasses.replace(table, coding=coding)


def _state_numbers(fit: Fit, data: Any) -> np.ndarray:
    """Return each cell as an index into the fit's coding, with -1 for a missing one."""
    if isinstance(data, str | bytes) or hasattr(data, "__fspath__"):
        raise ValueError("data is a path. Read the file with plefka.io.read_table first.")
    rows = _with_empty_cells(data) if isinstance(data, Table | CategoricalTable) else as_grid(data)
    if are_spins(fit.model.units) and not isinstance(rows, CategoricalTable):
        return as_categories(coded_like(rows, fit.names, fit.coding, trusted=True)).states
    table = as_categories(rows) if isinstance(rows, Table | CategoricalTable) else as_labelled(rows)
    ordinal = not (are_spins(fit.model.units) or are_categories(fit.model.units))
    return recode_states(table, fit.names, fit.coding, ordinal=ordinal)
