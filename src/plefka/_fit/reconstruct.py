"""Filling in missing values with a fitted or trained model."""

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
    """Return the conditional mean of each missing value, given the rest of its row.

    Use this to fill in or to denoise rows. The mean of a spin lies between -1 and +1, and the mean
    of a rating is on the scale of the ratings. For a category, the result is the probability of
    each state. Observed values are kept, unless `noise` is set.

    If `model` is a `Fit`, the data must have the column names and labels that were fitted, and the
    columns of the result are in the order of `fit.names`. The result for a row is exact if its
    missing values can be filled in at most 65,536 ways, which allows 16 missing spins. Other rows
    are sampled by parallel tempering, which leaves an error of about 0.01 in each probability. With
    a `Fit`, the function cannot run under `jit`, `vmap` or `grad`.

    If `model` is not a `Fit` but a model such as an `RBM`, the data must hold states of its units,
    such as ±1 for spins. The mean-field equations are then solved once per row, and the function
    can run under `jit`, `vmap` and `grad`.

    Args:
        model: A `Fit` of binary, ordinal or categorical data, or a model whose first units
            correspond to the columns of `data`.
        data: A table, or an array of shape `(rows, visible)` with NaN for each missing value, where
            `visible` is the number of columns.
        free_energy: The mean-field approximation. For a model the default is `Weiss()`, which has a
            minimum at any coupling strength. For a `Fit`, mean field is used only if you pass this
            argument. A row whose solve does not converge is NaN.
        noise: The probability that noise has flipped an observed spin, which must be below ½. With
            0, the observed values are clamped. It applies only to a model, and not to a `Fit`.
        key: The random key for the rows that are sampled. By default a fixed key is used.

    Returns:
        The means, of shape `(rows, visible)`. For categorical units they are probabilities, of
            shape `(rows, visible, q)`.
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
        raise ValueError(
            "reconstruct cannot be traced when it is given a Fit. Call it outside jit, vmap and "
            "grad, or pass fit.model."
        )
    if not isinstance(fit.model, AbstractModel):
        raise ValueError(
            "reconstruct does not take a kinetic fit, because there a missing value also depends "
            "on the rows before and after it. To fill in each row separately, fit the data with a "
            "method that is not kinetic."
        )
    check_model(fit.model, values=True)
    if fit.model.operator.stored_layers:
        raise ValueError(
            "This fit has hidden units, so rows must be reconstructed by mean field. Pass "
            "fit.model, and rows of ±1 with their columns in the order of fit.names."
        )
    if concrete(noise) != 0:
        raise ValueError(
            "noise applies only to a model, not to a Fit. Pass fit.model and rows of ±1."
        )


def _with_empty_cells(table: Any) -> Table | CategoricalTable:
    """Return the table with its blank labels cleared, so that the fit decides what they mean.

    In a few new rows, a column with missing values can be mistaken for a tick box, in which a blank
    means "no".
    """
    coding = tuple(tuple("" if x == BLANK else x for x in labels) for labels in table.coding)
    return dataclasses.replace(table, coding=coding)


def _state_numbers(fit: Fit, data: Any) -> np.ndarray:
    """Return each value as an index into the coding of the fit, or -1 if it is missing."""
    if isinstance(data, str | bytes) or hasattr(data, "__fspath__"):
        raise ValueError("data is a file path. Read the file with plefka.io.read_table first.")
    rows = _with_empty_cells(data) if isinstance(data, Table | CategoricalTable) else as_grid(data)
    if are_spins(fit.model.units) and not isinstance(rows, CategoricalTable):
        return as_categories(coded_like(rows, fit.names, fit.coding, trusted=True)).states
    table = as_categories(rows) if isinstance(rows, Table | CategoricalTable) else as_labelled(rows)
    ordinal = not (are_spins(fit.model.units) or are_categories(fit.model.units))
    return recode_states(table, fit.names, fit.coding, ordinal=ordinal)
