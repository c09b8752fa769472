"""Warnings about a finished fit of any kind, each with a remedy."""

from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from ..._data.table import Table, listed, listed_pairs
from ..data.inputs import Inputs
from ..data.rows import Rows, overlaps
from ..kinds.kind import Degeneracies, Kind
from ..methods.elasso import is_regressed
from ..methods.table import METHODS, kind_of
from ..result import Fit
from .generated import as_warning, how_unlike, is_unlike
from .observed import observe


def fit_warnings(fit: Fit, inputs: Inputs, key: PRNGKeyArray | None) -> list[str]:
    """Return the warnings that need no refit. With no key, no further samples are drawn."""
    warnings = [*filter(is_unlike, fit._warnings)]
    if key is not None and fit._unchecked is not None:
        fault = how_unlike(fit.model, observe(fit.model, inputs, key), key)
        warnings += [as_warning(fault)] if fault else []
    return warnings + data_warnings(fit, inputs)


def data_warnings(fit: Fit, inputs: Inputs, found: Degeneracies | None = None) -> list[str]:
    """What the rows cannot determine, and whether the method finished."""
    rows, names, n, warnings = inputs.data, fit.names, len(fit.names), []
    assert isinstance(rows, Rows)
    kind, size = kind_of(rows), rows.counts.sum()
    found = kind.degeneracies(inputs) if found is None else found
    flags = regularising_flags(kind, fit.method)
    warnings += convergence_warnings(fit, kind)
    if constant := [repr(names[i]) for i in found.constant]:
        warnings.append(f"Constant columns say nothing of couplings: {listed(constant)}.")
    if len(found.duplicates):
        warnings.append(
            f"Some columns are duplicates or opposites: {listed_pairs(names, found.duplicates, 3)}."
            " Leave one of each pair out with --exclude."
        )
    if len(found.unseen) and fit.method != kind.independent:
        pairs = n * n if kind.is_directed else n * (n - 1) // 2
        regularised = any(float(x) > 0 for x in (fit.pseudocount, fit.l2, fit.l1))
        regularised |= METHODS[kind][fit.method].selects  # by a lasso of its own
        origin = "the regularisation" if regularised else f"the method; add {flags}"
        warnings.append(
            f"In {len(found.unseen):,} of {pairs:,} pairs, two values {kind.never_together}, "
            f"as in {listed_pairs(names, found.unseen[:1])}. The size of such a coupling "
            f"comes from {origin}."
        )
    if rows.has_missing_predictors and fit.method != "independent":
        warnings += _gap_warnings(fit, rows)
    free = n if kind.parameters == "columns" else sum(len(labels) - 1 for labels in fit.coding)
    if (effective := size / inputs.memory.time_of_pairs) < 10 * free:
        worth = f", worth {effective:,.0f} independent ones," if effective < size else ""
        warnings.append(
            f"Too few rows: {size:,.0f}{worth} for {free:,} {kind.parameters}, where ten for "
            "each is a low bar. Do not read much into single couplings."
        )
    if fit.method == "elasso":
        warnings += _unregressed(fit, rows, found.constant)
    warnings += [note for note in fit.notes if note.startswith("elasso uses")]
    if fit.rootless:
        warnings.append(no_root(kind, fit.method, fit.rootless))
    return warnings


def convergence_warnings(fit: Fit, kind: Kind) -> list[str]:
    """Return a warning if the fit did not converge."""
    if fit.converged:
        return []
    return [
        f"The fit did not converge (residual {float(fit.residual):.2g}). Add "
        f"{regularising_flags(kind, fit.method)}, or use another method."
    ]


def regularising_flags(kind: Kind, method: str) -> str:
    """Name the options that keep a fit by this method finite."""
    return "--pseudocount" + " or --l2" * ("l2" in METHODS[kind][method].penalties)


def complete_rows_only(table: Table) -> str:
    """Say how many rows elasso can use of a table with missing cells, or refuse if none."""
    if not (count := int(table.spins.all(axis=1).sum())):
        raise ValueError("elasso has no complete row to use. Use pseudolikelihood with l1.")
    return f"elasso uses only the {count:,} complete rows of {len(table.spins):,}."


def _unregressed(fit: Fit, rows: Rows, constant: Any) -> list[str]:
    cells = np.asarray(rows.cells).reshape(rows.weights.size, -1)
    counts = rows.counts * cells.all(axis=1)
    rare = np.flatnonzero(~is_regressed(counts @ (cells > 0), counts @ (cells < 0)))
    if not (names := [repr(fit.names[i]) for i in np.setdiff1d(rare, constant)]):
        return []
    return [f"A column whose rarer value occurs only once gets no edges: {listed(names)}."]


def no_root(kind: Kind, method: str, count: Any) -> str:
    """Return the warning for a closed form that could not be solved for so many pairs or spins."""
    return (
        f"The equations of {method} have no root for {int(count):,} "
        f"{'spins' if kind.is_directed else 'pairs'}: the data is too strongly coupled for it. Use "
        f"the method {kind.auto}."
    )


def _gap_warnings(fit: Fit, rows: Rows) -> list[str]:
    warnings, shares = [], overlaps(rows) / rows.counts.sum()
    if len(apart := np.argwhere(np.triu((shares == 0) & np.asarray(fit._mask)))):
        warnings.append(
            f"Some columns are never observed in the same row: {listed_pairs(fit.names, apart, 3)}."
            " The data says nothing of their coupling, so do not read it."
        )
    return warnings


def score_warnings(fit: Fit, scores: dict[str, Any]) -> list[str]:
    """What `held_out_scores` say."""
    if not np.isfinite(scores["held_out"]):
        return [
            "No held-out score: without some rows the data is singular, or lacks a value. Add "
            "--pseudocount."
        ]
    if scores["held_out"] < scores["held_out_independent"] and not fit.method.endswith(
        "independent"
    ):
        return [
            "On held-out rows the model is worse than one with no couplings. Use the method auto."
        ]
    return []
