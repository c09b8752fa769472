"""Warnings about a finished fit, for every kind of data."""

from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from ..._data.table import Table, listed, listed_pairs
from ..._support.options import in_command, option
from ..data.inputs import Inputs
from ..data.rows import Rows, overlaps
from ..kinds.kind import Degeneracies, Kind
from ..methods.elasso import is_regressed
from ..methods.table import METHODS, kind_for, kind_of
from ..methods.titles import method_title
from ..result import Fit
from .generated import as_warning, how_unlike, is_unlike
from .observed import observe


def fit_warnings(fit: Fit, inputs: Inputs, key: PRNGKeyArray | None) -> list[str]:
    """Return the warnings that need no refit. If `key` is None, no new samples are drawn."""
    warnings = [*filter(is_unlike, fit._warnings)]
    if key is not None and fit._unchecked is not None:
        fault = how_unlike(fit.model, observe(fit.model, inputs, key), key)
        warnings += [as_warning(fault)] if fault else []
    return warnings + data_warnings(fit, inputs)


def data_warnings(fit: Fit, inputs: Inputs, found: Degeneracies | None = None) -> list[str]:
    """Return warnings about parameters that the data cannot determine, and about convergence."""
    rows, names, n, warnings = inputs.data, fit.names, len(fit.names), []
    assert isinstance(rows, Rows)
    kind, size = kind_of(rows), rows.counts.sum()
    found = kind.degeneracies(inputs) if found is None else found
    flags = regularising_flags(kind, fit.method)
    warnings += convergence_warnings(fit, kind)
    if constant := [repr(names[i]) for i in found.constant]:
        warnings.append(
            f"Constant columns carry no information about their couplings: {listed(constant)}."
        )
    if len(found.duplicates):
        how = f" with {option('exclude')}" if in_command() else ""
        warnings.append(
            f"Some columns are duplicates or opposites: {listed_pairs(names, found.duplicates, 3)}."
            f" Leave out one column of each pair{how}."
        )
    if len(found.unseen) and fit.method != kind.independent:
        pairs = n * n if kind.is_directed else n * (n - 1) // 2
        regularised = any(float(x) > 0 for x in (fit.pseudocount, fit.l2, fit.l1))
        regularised |= METHODS[kind][fit.method].selects  # eLasso has a built-in L1 penalty.
        origin = "the regularisation" if regularised else "the method"
        remedy = "" if regularised else f" Regularise the fit with {flags}."
        warnings.append(
            f"In {len(found.unseen):,} of {pairs:,} pairs of columns, two values "
            f"{kind.never_together} (for example, in {listed_pairs(names, found.unseen[:1])}). "
            f"The size of such a coupling is set by {origin}, not by the data.{remedy}"
        )
    if rows.has_missing_predictors and fit.method != "independent":
        warnings += _gap_warnings(fit, rows)
    free = n if kind.parameters == "columns" else sum(len(labels) - 1 for labels in fit.coding)
    if (effective := size / inputs.memory.time_of_pairs) < 10 * free:
        worth = (
            f" The rows are autocorrelated, and equivalent to {effective:,.0f} independent rows."
        )
        warnings.append(
            f"Too few rows: {size:,.0f} for {free:,} {kind.parameters}."
            f"{worth if effective < size else ''} Individual couplings are unreliable with fewer "
            f"than {10 * free:,} independent rows, and may need many more."
        )
    if fit.method == "elasso":
        warnings += _unregressed(fit, rows, found.constant)
    warnings += [note for note in fit.notes if note.lower().startswith("elasso uses")]
    if fit.rootless:
        warnings.append(no_root(kind, fit.method, fit.rootless))
    return warnings


def convergence_warnings(fit: Fit, kind: Kind) -> list[str]:
    """Return a warning if the fit did not converge."""
    if fit.converged:
        return []
    return [
        f"The fit did not converge (residual {float(fit.residual):.2g}). Regularise it more "
        f"strongly with {regularising_flags(kind, fit.method)}, or use another method."
    ]


def regularising_flags(kind: Kind, method: str) -> str:
    """Return the names of the options that can regularise this method, for a message."""
    return option("pseudocount") + f" or {option('l2')}" * ("l2" in METHODS[kind][method].penalties)


def complete_rows_only(table: Table) -> str:
    """Return a note on how many complete rows eLasso can use. Raise an error if there are none."""
    if not (count := int(table.spins.all(axis=1).sum())):
        raise ValueError(
            "eLasso cannot handle missing values, and the data has no complete row. Use "
            f"{option('method', 'pseudolikelihood')} with {option('l1', 'ebic')} instead."
        )
    return (
        f"eLasso uses only the {count:,} complete rows of {len(table.spins):,}, because it cannot "
        "handle missing values."
    )


def _unregressed(fit: Fit, rows: Rows, constant: Any) -> list[str]:
    cells = np.asarray(rows.cells).reshape(rows.weights.size, -1)
    counts = rows.counts * cells.all(axis=1)
    rare = np.flatnonzero(~is_regressed(counts @ (cells > 0), counts @ (cells < 0)))
    if not (names := [repr(fit.names[i]) for i in np.setdiff1d(rare, constant)]):
        return []
    return [
        "eLasso gives no edges to these columns, because their rarer value occurs at most once in "
        f"the complete rows: {listed(names)}."
    ]


def no_root(kind: Kind, method: str, count: Any) -> str:
    """Return the warning for equations that have no solution for `count` pairs or spins."""
    return (
        f"The equations of {method_title(method)} have no solution for {int(count):,} of the "
        f"{'spins' if kind.is_directed else 'pairs'}, because the data is too strongly coupled for "
        f"this method. Use {kind.auto_option}."
    )


def _gap_warnings(fit: Fit, rows: Rows) -> list[str]:
    warnings, fractions = [], overlaps(rows) / rows.counts.sum()
    if len(apart := np.argwhere(np.triu((fractions == 0) & np.asarray(fit._mask)))):
        warnings.append(
            f"Some columns are never observed in the same row: {listed_pairs(fit.names, apart, 3)}."
            " The data does not determine the coupling of such a pair, so do not interpret it."
        )
    return warnings


def score_warnings(fit: Fit, scores: dict[str, Any]) -> list[str]:
    """Return warnings about the result of `held_out_scores`."""
    if not np.isfinite(scores["held_out"]):
        return [
            "There is no held-out score, because holding out rows made the training data singular "
            "or removed all examples of some value. Regularise the fit with "
            f"{option('pseudocount')}."
        ]
    if scores["held_out"] < scores["held_out_independent"] and not fit.method.endswith(
        "independent"
    ):
        return [
            "The model predicts held-out rows worse than a model with no couplings does. "
            + cross_validation_remedy(fit.method)
        ]
    return []


def cross_validation_remedy(method: str) -> str:
    """Return the advice to replace this method by one that is chosen by cross-validation."""
    auto = kind_for(False, False, method).auto_option
    return f"Use {auto} to choose the method and regularisation by cross-validation."
