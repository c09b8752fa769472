"""The part of `assess` that handles Potts models."""

import dataclasses
from typing import Any

import numpy as np

from ..._data.labels import as_labelled, recode_states
from ..._data.table import CategoricalTable, Table
from ..._support.summary import indented
from ..data.inputs import Inputs, as_categories, as_inputs, grid_of
from ..data.moments import Moments
from ..data.rows import Fold, centres_of
from ..data.states import log_where_possible
from ..kinds.categorical import CATEGORICAL
from ..methods.table import make_options
from ..result import Fit
from ..selection.held_out import held_out_scores
from .correlations import Correlations, compare_correlations, correlation_warnings
from .generated import is_unlike
from .refit import options_of, with_memory_of
from .warnings import convergence_warnings, fit_warnings, score_warnings


@dataclasses.dataclass(frozen=True, eq=False)
class PottsReport:
    """The result of `assess` for a Potts fit. Scores are in nats per row, and higher is better.

    Attributes:
        measure: The name of the held-out score, which is always "log-pseudolikelihood".
        held_out: On the training data, this is the cross-validated score, for which the model is
            refitted in each fold with the same method and settings. On new data, it is the score of
            the fitted model.
        held_out_independent: The corresponding score of a model with independent columns.
        correlations: A comparison of the frequencies and connected correlations of samples from the
            model with those of the data.
        warnings: The problems that were found, and what to do about them.
    """

    measure: str
    held_out: float
    held_out_independent: float
    correlations: Correlations
    warnings: tuple[str, ...]

    def __repr__(self) -> str:
        return (
            f"<PottsReport: held-out {self.measure} {self.held_out:.6g} nats per row (independent "
            f"model: {self.held_out_independent:.6g}); connected correlations have Pearson r = "
            f"{self.correlations.pearson:.3f} and slope {self.correlations.slope:.2f}"
            f"{indented(self.warnings)}>"
        )


def assess_potts(fit: Fit, data: Any, key: Any, weights: Any, block_length: Any) -> PottsReport:
    """Assess a Potts fit on its training data, or on new data with the same columns and levels."""
    table = _coded_like(data, fit)
    inputs = as_inputs(table, weights, fit.model.fields.dtype, categorical=True)
    frequencies = np.asarray(centres_of(inputs.rows))
    # A file from an earlier release may not hold the frequencies that were fitted.
    fitted = next(x for x in (fit._signature, fit._centres, frequencies) if x is not None)
    is_training = np.allclose(frequencies, fitted, rtol=0, atol=1e-5)
    is_training = is_training and np.allclose(*np.array([inputs.n_samples, fit.n_samples]))
    if is_training:
        inputs = with_memory_of(fit, inputs, block_length)
        options = options_of(fit, inputs, key).starting_from(fit.model)
        scores = held_out_scores(fit.method, inputs, options, fit.model)
    else:
        inputs = inputs.with_memory(block_length)
        options = make_options(inputs, CATEGORICAL.independent, key=key)
        scores = _scores(fit, inputs, fitted)
    found = compare_correlations(fit.model, inputs, options.key)
    warnings = correlation_warnings(found, fit.method, is_training=is_training)
    # Every alignment has too few rows for its parameters, so warnings about its data would tell the
    # user nothing.
    if inputs.is_alignment or not is_training:
        warnings += [*filter(is_unlike, fit._warnings), *convergence_warnings(fit, CATEGORICAL)]
    else:
        warnings += fit_warnings(fit, inputs, options.key)
    warnings += score_warnings(fit, scores)
    return PottsReport(**scores, correlations=found, warnings=tuple(warnings))


def _scores(fit: Fit, inputs: Inputs, frequencies: Any) -> dict[str, Any]:
    """Score new rows. The independent model gets the training frequencies, plus a pseudocount."""
    rows: Any = inputs.rows
    p = rows.smoothed(frequencies, 1 / (np.asarray(fit.n_samples) + 1))
    fields = np.where(rows.levels, log_where_possible(p), -np.inf)
    alone = CATEGORICAL.model(0 * fit.model.couplings, inputs.scalar(fields))
    held_out, independent = (CATEGORICAL.score(x, Fold(rows, rows)) for x in (fit.model, alone))
    measure = CATEGORICAL.measure(rows)
    return {"measure": measure, "held_out": held_out, "held_out_independent": independent}


def _coded_like(data: Any, fit: Fit) -> CategoricalTable:
    """Return the fitted columns of the data, with their states numbered as in the fit."""
    is_table = isinstance(data, Table | CategoricalTable | Moments)
    table = as_categories(data) if is_table else as_labelled(grid_of(data))
    states = recode_states(table, fit.names, fit.coding, ordinal=False).astype(np.int8)
    return dataclasses.replace(table, states=states, names=fit.names, coding=fit.coding, _scores=())
